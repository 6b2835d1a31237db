"""The rules of a text episode, written once for `TextEnv` and `TextVectorEnv`."""

import copy
import os
import warnings
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import spaces

from ppo_gym.data.prompts import Prompts
from ppo_gym.envs.codec import Codec
from ppo_gym.envs.dialogue import Dialogues
from ppo_gym.envs.episode import TextEpisode
from ppo_gym.envs.registration import BUILT_IN_PROMPTS
from ppo_gym.envs.rewards import Rewards
from ppo_gym.envs.settings import TextSettings
from ppo_gym.errors import InputError, InputWarning
from ppo_gym.models.pretrained import context_beside, load_tokenizer, portable_name
from ppo_gym.settings import name_and_flag

Outcome = tuple[float, dict[str, Any]]  # reward and info

_ANSWER_TOKENS = 128
_PROMPTS_MEASURED = 1000  # at the start; the others are tokenised when their turn comes


class TextTask:
    def __init__(
        self,
        *,
        tokenizer: Any = None,
        prompts: Any = None,
        reward: Any = None,
        eval_prompts: Any = None,
        dialogue: Any = None,
        **options: Any,
    ) -> None:
        self.settings = settings = TextSettings.of(options)
        has_reward = reward is not None and reward not in ([], (), {})
        _check_sources(tokenizer, prompts, has_reward, dialogue)
        given = {
            name for name, value in (options | {"eval_prompts": eval_prompts}).items() if value
        }
        _check_all_apply(given, has_reward, is_dialogue=dialogue is not None)
        self._dialogues = (
            None if dialogue is None else Dialogues(dialogue, settings.dialogue_workers)
        )
        self._prompts, self._held_out = _load_prompts(prompts, eval_prompts, settings.prompt_column)
        self.rewards = Rewards(reward, settings) if has_reward else None
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(tokenizer, "tokenizer")
        self.tokenizer = tokenizer
        self._budget = settings.max_new_tokens
        if self._dialogues is not None:
            usual = settings.max_turns * (settings.max_new_tokens + _ANSWER_TOKENS) - _ANSWER_TOKENS
            self._budget = settings.max_episode_tokens or usual
        if "max_prompt_tokens" not in options:
            room = context_beside(tokenizer) - self._budget
            if 0 < room < settings.max_prompt_tokens:
                self.settings = settings = replace(settings, max_prompt_tokens=room)
        self._codec = Codec(tokenizer, settings)
        self._warned: set[str] = set()
        for rows in filter(None, (self._prompts, self._held_out)):
            self._count_long_prompts(
                rows, "prompts" if rows is self._prompts else "held-out prompts"
            )
            if self.rewards is not None:
                self.rewards.check_columns(rows.column_names)

        self._length = settings.max_prompt_tokens + self._budget
        self.action_space = spaces.Discrete(len(tokenizer))
        self.observation_space = spaces.Dict(
            input_ids=spaces.Box(0, len(tokenizer) - 1, (self._length,), np.int64),
            attention_mask=spaces.Box(0, 1, (self._length,), np.int8),
        )

    def held_out(self) -> "TextTask":
        """A dialogue needs no prompts of its own for that: evaluation gives it other seeds."""
        if self._held_out is None and self._dialogues is None:
            raise InputError("No prompts are held out. Pass eval_prompts: a share, count or file.")
        task = copy.copy(self)
        task._prompts, task._held_out = self._held_out, None
        return task

    def start(self, seed: int | None, rng: np.random.Generator) -> TextEpisode:
        """A seed is an episode number: consecutive ones go through the prompts without repeats."""
        dialogue = None
        columns: dict[str, Any] = {}
        if self._dialogues is not None:
            dialogue, prompt = self._dialogues.start(np.random.default_rng(rng.integers(2**63)))
        else:
            assert self._prompts is not None
            prompt, columns = self._prompts[int(rng.integers(2**63)) if seed is None else seed]
        tokens, was_cut = self._codec.encode_prompt(prompt)
        if was_cut:
            self._warn_of_cut("A prompt is")
        return TextEpisode(prompt, columns, dialogue, tokens, limit=len(tokens) + self._budget)

    def add_token(self, episode: TextEpisode, token: int) -> None:
        """If the token completes the reply, the episode is `waiting` for `settle`."""
        if not 0 <= token < self.action_space.n:
            raise InputError(f"The action {token} is no token: ids are in {self.action_space}.")
        episode.tokens.append(token)
        episode.reply.append(token)
        episode.ended = self._codec.has_ended(episode.reply)
        at_cap = len(episode.reply) == self.settings.max_new_tokens
        episode.waiting = episode.ended or at_cap or len(episode.tokens) == episode.limit

    def settle(self, episodes: list[TextEpisode]) -> list[Outcome]:
        """Answer and score the complete replies of `episodes`, all together."""
        for episode in episodes:
            text = self._codec.decode_reply(episode.tokens[: -len(episode.reply)], episode.reply)
            episode.turns.append({"role": "assistant", "content": text})
        responses: list[tuple[str | None, float]] = [(None, 0.0)] * len(episodes)
        if self._dialogues is not None:
            responses = self._dialogues.respond([(e.dialogue, e.last_reply) for e in episodes])
        outcomes = []
        for episode, (answer, reward) in zip(episodes, responses, strict=True):
            reward -= self.settings.length_penalty * len(episode.reply)
            reward -= 0.0 if episode.ended else self.settings.no_end_penalty
            episode.waiting, episode.done = False, not self._next_turn(episode, answer)
            outcomes.append((reward, episode.info() if episode.done else {}))
        return self._add_scores(episodes, outcomes)

    def observe(self, episodes: list[TextEpisode]) -> dict[str, np.ndarray]:
        """The tokens so far, padded on the right: `[episodes, length]`."""
        ids = np.zeros((len(episodes), self._length), np.int64)
        mask = np.zeros(ids.shape, np.int8)
        for i, episode in enumerate(episodes):
            ids[i, : len(episode.tokens)], mask[i, : len(episode.tokens)] = episode.tokens, 1
        return {"attention_mask": mask, "input_ids": ids}

    def render(self, episode: TextEpisode) -> str:
        return self.tokenizer.decode(episode.tokens)

    def describe(self) -> dict[str, Any]:
        return {
            **vars(self.settings),
            "end_tokens": sorted(self._codec.end_tokens),
            "chat_template": self._codec.chat,
            "tokenizer": portable_name(self.tokenizer.name_or_path),
            "rewards": list(self.rewards.functions) if self.rewards else [],
            "reward_fingerprints": self.rewards.fingerprints() if self.rewards else [],
            "dialogue": self._dialogues and self._dialogues.name,
            "training_prompts": len(self._prompts or ()),
            "training_fingerprint": self._prompts and self._prompts.fingerprint(),
            "held_out_prompts": len(self._held_out or ()),
            "held_out_fingerprint": self._held_out and self._held_out.fingerprint(),
        }

    def _next_turn(self, episode: TextEpisode, answer: str | None) -> bool:
        """Show the answer, if there is one and both a turn and a token are left to reply to it."""
        if answer is None or (len(episode.turns) + 1) // 2 == self.settings.max_turns:
            return False
        ids = self._codec.encode_answer(answer, last_token=episode.reply[-1])
        if len(episode.tokens) + len(ids) >= episode.limit:
            self._warn(
                "overflow",
                f"An answer of {len(ids)} tokens left no room in max_episode_tokens "
                f"({self._budget}). Such an episode ends there, and keeps its rewards so far.",
            )
            return False
        episode.tokens += ids
        episode.turns.append({"role": "user", "content": answer})
        episode.reply = []
        return True

    def _add_scores(self, episodes: list[TextEpisode], outcomes: list[Outcome]) -> list[Outcome]:
        finished = [i for i, episode in enumerate(episodes) if episode.done]
        if self.rewards is None or not finished:
            return outcomes
        scores = self.rewards(self._reward_arguments([episodes[i] for i in finished]))
        for i, score in zip(finished, scores, strict=True):
            reward, info = outcomes[i]
            info |= {"metrics": score.metrics, "extra": score.extra}
            if score.total is None and self._dialogues is None:
                info["exclude_episode"] = True
            outcomes[i] = (reward + (score.total or 0.0), info)
        return outcomes

    def _reward_arguments(self, episodes: list[TextEpisode]) -> dict[str, list[Any]]:
        is_chat = self._codec.chat or self._dialogues is not None
        columns = {name: [e.columns[name] for e in episodes] for name in episodes[0].columns}
        columns |= {
            "prompts": [episode.prompt for episode in episodes],
            "completions": [episode.completion() for episode in episodes],
            "completion_ids": [episode.reply for episode in episodes],
            "conversations": [
                self._codec.messages(e.prompt) + e.turns if is_chat else None for e in episodes
            ],
        }
        return columns

    def _count_long_prompts(self, prompts: Prompts, name: str) -> None:
        measured = min(len(prompts), _PROMPTS_MEASURED)
        if cut := sum(self._codec.encode_prompt(prompts[i][0])[1] for i in range(measured)):
            count = f"About {cut * len(prompts) // measured:,}" if measured < len(prompts) else cut
            self._warned.discard("cut")
            self._warn_of_cut(f"{count} of {len(prompts):,} {name} are")

    def _warn_of_cut(self, subject: str) -> None:
        limit = self.settings.max_prompt_tokens
        self._warn("cut", f"{subject} over max_prompt_tokens ({limit}): the beginning is cut off.")

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, InputWarning, stacklevel=1)


def _check_sources(tokenizer: Any, prompts: Any, has_reward: bool, dialogue: Any) -> None:
    if tokenizer is None:
        raise InputError("A text env needs tokenizer=, which can be the model's name.")
    if dialogue is None and (prompts is None or not has_reward):
        raise InputError("A text env needs prompts= and reward=, or else dialogue=.")
    if dialogue is not None and prompts is not None:
        raise InputError("A dialogue writes its own prompts. Leave out prompts (--prompts).")


def _check_all_apply(given: set[str], has_reward: bool, is_dialogue: bool) -> None:
    for applies, needs, names in [
        (is_dialogue, "a dialogue", {"max_turns", "max_episode_tokens", "dialogue_workers"}),
        (not is_dialogue, "prompts", {"eval_prompts", "prompt_column"}),
        (
            has_reward,
            "a reward",
            {"reward_weights", "clip_reward", "reward_workers", "reward_device"},
        ),
    ]:
        if not applies and given & names:
            raise InputError(f"{name_and_flag(min(given & names))} needs {needs}. Leave it out.")


def _load_prompts(source: Any, held_out: Any, column: str) -> tuple[Prompts | None, Prompts | None]:
    if source is None:
        return None, None
    prompts = _open_prompts(source, column)
    if not isinstance(held_out, Real | None):
        return prompts, _open_prompts(held_out, column)
    return prompts.split(float(held_out)) if held_out else (prompts, None)


def _open_prompts(source: Any, column: str) -> Prompts:
    if isinstance(source, str):
        source = BUILT_IN_PROMPTS.get(source, source)
    return Prompts(source, column)
