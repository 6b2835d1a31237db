"""The rules of a text episode, written once for `TextEnv` and `TextVectorEnv`."""

import copy
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from ppo_gym.envs.prompts import Prompts, load_prompts
from ppo_gym.envs.rewards import Reward
from ppo_gym.envs.settings import TextSettings
from ppo_gym.errors import InputError, InputWarning
from ppo_gym.pretrained import generation_end_tokens, load_tokenizer, portable_name


@dataclass
class TextEpisode:
    row: Mapping[str, Any]
    prompt_ids: list[int]
    reply_ids: list[int] = field(default_factory=list)
    done: bool = False


class TextTask:
    def __init__(
        self,
        *,
        tokenizer: Any = None,
        prompts: Any = None,
        reward: Any = None,
        eval_prompts: Any = None,
        **settings: Any,
    ) -> None:
        for name, value in {"tokenizer": tokenizer, "prompts": prompts, "reward": reward}.items():
            if value is None:
                raise InputError(f"A text env needs {name}=...")
        self.settings = TextSettings(**settings)
        self.prompts = load_prompts(prompts)
        self._held_out: Prompts | None = None
        if not isinstance(eval_prompts, int | float | None):
            self._held_out = load_prompts(eval_prompts)
        elif eval_prompts:
            self.prompts, self._held_out = self.prompts.split(eval_prompts)
        self._reward = Reward(reward)
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(tokenizer, "tokenizer")
        self.tokenizer = tokenizer
        self._end_tokens = self._find_end_tokens()
        self._warned = False

        length = self.settings.max_prompt_tokens + self.settings.max_new_tokens
        self.action_space = spaces.Discrete(len(tokenizer))
        self.observation_space = spaces.Dict(
            input_ids=spaces.Box(0, len(tokenizer) - 1, (length,), np.int64),
            attention_mask=spaces.Box(0, 1, (length,), np.int8),
        )

    def held_out(self) -> "TextTask":
        if self._held_out is None:
            raise InputError("No prompts are held out. Pass eval_prompts: a share, count or file.")
        task = copy.copy(self)
        task.prompts, task._held_out = self._held_out, None
        return task

    def start(self, seed: int | None, rng: np.random.Generator) -> TextEpisode:
        """A seed is an episode number: consecutive ones go through the prompts without repeats."""
        row = self.prompts[int(rng.integers(len(self.prompts))) if seed is None else seed]
        return TextEpisode(row, self._encode(row["prompt"]))

    def step(
        self, episodes: list[TextEpisode], tokens: list[int]
    ) -> list[tuple[float, dict[str, Any]]]:
        """Add a token to each episode, and give its reward and info."""
        for episode, token in zip(episodes, tokens, strict=True):
            if not 0 <= token < self.action_space.n:
                raise InputError(f"The action {token} is no token: ids are in {self.action_space}.")
            episode.reply_ids.append(token)
            at_cap = len(episode.reply_ids) == self.settings.max_new_tokens
            episode.done = at_cap or token in self._end_tokens
        finished = [episode for episode in episodes if episode.done]
        outcomes = iter(self._score(finished) if finished else [])
        return [next(outcomes) if episode.done else (0.0, {}) for episode in episodes]

    def observe(self, episodes: list[TextEpisode]) -> dict[str, np.ndarray]:
        """The tokens so far, padded on the right: `[episodes, length]`."""
        obs = {
            key: np.zeros((len(episodes), *space.shape), space.dtype)  # type: ignore[misc]
            for key, space in self.observation_space.items()
        }
        for i, episode in enumerate(episodes):
            tokens = episode.prompt_ids + episode.reply_ids
            obs["input_ids"][i, : len(tokens)] = tokens
            obs["attention_mask"][i, : len(tokens)] = 1
        return obs

    def render(self, episode: TextEpisode) -> str:
        return self.tokenizer.decode(episode.prompt_ids + episode.reply_ids)

    def describe(self) -> dict[str, Any]:
        return {
            **vars(self.settings),
            "end_tokens": sorted(self._end_tokens),
            "tokenizer": portable_name(self.tokenizer.name_or_path),
            "reward": self._reward.name,
            "training_prompts": len(self.prompts),
            "held_out_prompts": len(self._held_out or ()),
        }

    def _score(self, episodes: list[TextEpisode]) -> list[tuple[float, dict[str, Any]]]:
        names = dict.fromkeys(name for episode in episodes for name in episode.row)
        columns = {name: [e.row.get(name) for e in episodes] for name in names if name != "prompt"}
        completions = [self._decode(episode) for episode in episodes]
        columns |= {
            "prompts": [episode.row["prompt"] for episode in episodes],
            "completions": list(completions),
            "completion_ids": [list(episode.reply_ids) for episode in episodes],
        }
        outcomes = []
        for episode, completion, score in zip(
            episodes, completions, self._reward(columns), strict=True
        ):
            ended = episode.reply_ids[-1] in self._end_tokens
            info = {"prompt": episode.row["prompt"], "completion": completion, "ended": ended}
            if score is None:
                outcomes.append((0.0, info | {"exclude_episode": True}))
            else:
                outcomes.append((score - (0 if ended else self.settings.no_end_penalty), info))
        return outcomes

    def _encode(self, prompt: str) -> list[int]:
        ids, limit = self.tokenizer.encode(prompt, verbose=False), self.settings.max_prompt_tokens
        if len(ids) > limit and not self._warned:
            self._warned = True
            message = f"Prompts longer than max_prompt_tokens ({limit}) lose their beginning."
            warnings.warn(message, InputWarning, stacklevel=1)
        return ids[-limit:] or [self.tokenizer.bos_token_id or self.tokenizer.eos_token_id or 0]

    def _decode(self, episode: TextEpisode) -> str:
        reply = episode.reply_ids
        reply = reply[:-1] if reply[-1] in self._end_tokens else reply
        return self.tokenizer.decode(reply, skip_special_tokens=True)

    def _find_end_tokens(self) -> frozenset[int]:
        tokenizer, given = self.tokenizer, self.settings.end_tokens
        if given is None:
            beside = generation_end_tokens(tokenizer.name_or_path) if tokenizer.name_or_path else []
            return frozenset({tokenizer.eos_token_id, *beside} - {None})
        if any(token >= len(tokenizer) for token in given):
            raise InputError(f"end_tokens must be ids below {len(tokenizer)}, not {list(given)}.")
        return frozenset(given)
