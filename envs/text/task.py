"""The rules of a text episode, written once for `TextEnv` and `TextVectorEnv`."""

import copy
import os
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from gymnasium import spaces
from transformers import PreTrainedTokenizerBase

from ppo_gym import limits
from ppo_gym.config.envs import TextSettings
from ppo_gym.data import preview
from ppo_gym.data.chat.messages import Conversation, Messages, with_reply
from ppo_gym.data.columns import Columns
from ppo_gym.data.prompts import Prompts
from ppo_gym.data.rows import Row
from ppo_gym.envs.text.arguments import check_arguments, load_prompts
from ppo_gym.envs.text.calls import Caller
from ppo_gym.envs.text.codec import Codec
from ppo_gym.envs.text.dialogue import Dialogues
from ppo_gym.envs.text.episode import (
    Choices,
    ReplyInfo,
    Responder,
    Response,
    TextEpisode,
    transcript,
)
from ppo_gym.envs.text.observations import (
    SHORTER_EPISODES,
    Observer,
    fit_prompts_to,
    tokens_after_prompt,
)
from ppo_gym.envs.text.prompt_checks import PromptChecker, Warner
from ppo_gym.envs.text.rewards import Rewards
from ppo_gym.envs.text.tools import ToolUse, load_response_template
from ppo_gym.errors import InputError
from ppo_gym.models.hub import portable_name, repository
from ppo_gym.models.pretrained import context_beside, load_tokenizer


@dataclass
class Outcome:
    """What the last reply of an episode comes to."""

    reward: float
    info: ReplyInfo


class TextTask:
    """Starts, extends and scores episodes, which the env keeps."""

    def __init__(self, asked: TextSettings) -> None:
        check_arguments(asked)
        caller, self._dialogues, self._tools = Caller(asked), None, None
        defaults = TextSettings.defaults()
        if asked.dialogue is not None:
            self._dialogues = Dialogues(asked.dialogue, asked, caller)
            defaults |= self._dialogues.hooks.env_defaults
        settings = TextSettings.of(
            defaults | asked.given() | {"choices": asked.choices or defaults["choices"]}
        )
        self._budget = tokens_after_prompt(settings)
        length = settings.max_prompt_tokens + self._budget
        limits.EPISODE_TOKENS.check(length, "An episode could have", SHORTER_EPISODES)

        self._prompts, self._held_out = load_prompts(settings)
        self.tokenizer = _as_tokenizer(settings.tokenizer)
        self._context = context_beside(self.tokenizer)
        if settings.task:  # a game's own number of turns may be more than any model reads
            self._budget = min(
                self._budget, max(self._context // 2, self._context - settings.max_prompt_tokens)
            )
        if "max_prompt_tokens" not in asked.given():
            settings = fit_prompts_to(self._context, settings, self._budget)
        self._codec = Codec(self.tokenizer, settings)
        name = portable_name(repository(self.tokenizer.name_or_path))
        self.settings = replace(settings, tokenizer=name)

        if settings.has_tools:
            self._codec.read_calls(load_response_template(settings.response_template))
            self._tools = ToolUse(settings, caller)
        self._responders: list[Responder] = [x for x in (self._tools, self._dialogues) if x]
        self.rewards = self._load_rewards(caller)

        has_choices = settings.choices or (self._dialogues and self._dialogues.hooks.legal_replies)
        length = settings.max_prompt_tokens + self._budget
        self.observe = Observer(len(self.tokenizer), length, bool(has_choices))
        self.action_space = spaces.Discrete(len(self.tokenizer))
        self.max_episode_steps = settings.max_new_tokens * (
            settings.max_turns if self._responders else 1
        )
        self._warner = Warner()
        self._check_prompts()

    def held_out(self) -> "TextTask":
        """Episodes that a seed makes need no prompts for that: evaluation has other seeds."""
        if self._held_out is None and self._prompts is not None:
            raise InputError("No prompts are held out. Pass eval_prompts: a share, count or file.")
        task = copy.copy(self)
        task._prompts = self._held_out
        task._held_out = None
        if self._dialogues:
            task._dialogues = self._dialogues.held_out()
            task._responders = [x for x in (task._tools, task._dialogues) if x]
        return task

    def start(self, seed: int | None, rng: np.random.Generator) -> TextEpisode:
        """A seed is an episode number: consecutive ones go through the prompts without repeats."""
        own_seed = int(rng.integers(2**63)) if seed is None or self._responders else seed
        seed = own_seed if seed is None else seed
        if self._prompts is None:
            episode = TextEpisode(
                Row("", [], f"Episode {seed}"), {}, seed, own_seed, f"seed {seed}"
            )
        else:
            row, columns = self._prompts.row(seed, as_chat=self._codec.chat is not None)
            # What answers a reply may read the other columns, so then each row is its own task.
            start_id = row.where if self._responders else str(row.prompt)
            episode = TextEpisode(row, columns, seed, own_seed, start_id)
        for responder in reversed(self._responders):  # a dialogue's prompt gets the tools
            if not episode.has_failed:
                responder.start(episode)
        self._show(episode, episode.row)
        return episode

    def add_token(self, episode: TextEpisode, token: int) -> None:
        """If the token completes the reply, the episode is `waiting` for `answer`."""
        if not 0 <= token < self.action_space.n:
            raise InputError(f"The action {token} is no token: ids are in {self.action_space}.")
        choices = episode.choices
        if choices and token not in choices.allowed(episode.reply):
            episode.has_failed = True
            message = 'An action was not in the observation\'s "allowed_ids".'
            self._warner.once("illegal", f"{message} Such an episode ends, and is left out.")
        episode.tokens.append(token)
        episode.reply.append(token)
        episode.steps += 1
        if choices:
            episode.ended = choices.spelled_by(episode.reply) is not None
        else:
            episode.ended = self._codec.has_ended(episode.reply)
        reply_is_full = len(episode.reply) == self.settings.max_new_tokens
        episode_is_full = len(episode.tokens) == episode.limit
        episode.waiting = episode.ended or reply_is_full or episode_is_full or episode.has_failed

    def answer(self, episodes: list[TextEpisode]) -> None:
        """Answer the complete replies of `episodes`, all together. Each then has `earned`
        something, and either goes on or `is_complete`."""
        for episode in episodes:
            choice = episode.choices and episode.choices.spelled_by(episode.reply)
            text = choice or self._codec.decode_reply(episode.context, episode.reply)
            episode.said, turn = self._codec.read(episode, text)
            episode.turns.append({"role": "assistant", "content": choice} if choice else turn)
            episode.texts.append(text)
        responses: dict[TextEpisode, Response] = {}
        for responder in self._responders:
            unanswered = [x for x in episodes if x not in responses and not x.has_failed]
            answers = zip(unanswered, responder.answer(unanswered), strict=True)
            responses |= {episode: response for episode, response in answers if response}
        for episode in episodes:
            response = responses.get(episode, Response([]))
            episode.score += response.reward
            episode.earned = response.reward - _penalty(episode, self.settings)
            episode.is_complete = episode.waiting = not self._next_turn(episode, response)

    def finish(self, episodes: list[TextEpisode]) -> list[Outcome]:
        """Score complete episodes, all together."""
        outcomes = []
        for episode in episodes:
            for responder in self._responders:
                responder.finish(episode)
            episode.waiting, episode.done = False, True
            outcomes.append(Outcome(episode.earned, episode.info()))
            outcomes[-1].info["task_score"] = episode.score
            if episode.has_failed:
                outcomes[-1].info["exclude_episode"] = True
        self._add_scores(episodes, outcomes)
        return outcomes

    def turn_info(self) -> dict[str, float]:
        """Of a step after which another turn begins."""
        gamma = self.settings.turn_gamma
        return {"step_discount": gamma} if gamma < 1 else {}

    def render(self, episode: TextEpisode) -> str:
        return cast(str, self.tokenizer.decode(episode.tokens))

    def preview(self) -> str:
        shown = []
        for seed in range(min(preview.ROWS, len(self._prompts or range(preview.ROWS)))):
            episode = self.start(seed, np.random.default_rng(seed))
            text = preview.sequence(
                episode.row.where, self.tokenizer, np.array(episode.tokens), None
            )
            reply = " | ".join(episode.legal_replies or self.settings.choices or ["the reply"])
            shown.append(f"{text}{preview.START}{reply}{preview.END}")
        return preview.page(shown, has_marks=True)

    def describe(self) -> dict[str, object]:
        return {
            "chat_template": self._codec.chat is not None,
            "end_tokens": sorted(self._codec.end_tokens),
            "rewards": list(self.rewards.functions) if self.rewards else [],
            "reward_fingerprints": self.rewards.fingerprints() if self.rewards else [],
            "dialogue": self._dialogues.name if self._dialogues else None,
            "tools": self._tools.names if self._tools else [],
            **_describe_prompts(self._prompts, "training"),
            **_describe_prompts(self._held_out, "held_out"),
            "rows_fingerprint": [
                x.rows_fingerprint() for x in (self._prompts, self._held_out) if x
            ],
        }

    def _show(self, episode: TextEpisode, row: Row) -> None:
        """Begin a reply to a prompt that stands alone."""
        episode.tokens, episode.shown, was_cut = self._codec.encode_prompt(row)
        if was_cut:
            self._warner.of_cut("A prompt is", self.settings.max_prompt_tokens)
        episode.limit = len(episode.tokens) + self._budget
        if self._responders and len(episode.tokens) < self._context:
            episode.limit = min(episode.limit, self._context)
        episode.reply, episode.choices = [], self._choices(episode, episode.tokens)

    def _choices(self, episode: TextEpisode, context: list[int]) -> Choices | None:
        texts = episode.legal_replies or self.settings.choices
        return (
            self._codec.encode_choices(context, texts) if texts and not episode.has_failed else None
        )

    def _next_turn(self, episode: TextEpisode, response: Response) -> bool:
        """Show the answer, if there is one and both a turn and room are left to reply to it."""
        if not response.messages or len(episode.answers) + 1 == self.settings.max_turns:
            return False
        if not self.settings.history:
            episode.earlier_ids += episode.reply
            self._show(episode, replace(episode.row, prompt=transcript(response.messages)))
        elif not self._append(episode, response):
            return False
        episode.turns += response.messages
        episode.answers.append((episode.steps, transcript(response.messages)))
        return True

    def _append(self, episode: TextEpisode, response: Response) -> bool:
        if (encoded := self._codec.encode_answer(episode, response.messages)) is None:
            return False
        ids, shown = encoded
        choices = self._choices(episode, ids)
        if len(ids) + (choices.longest if choices else 1) > episode.limit:
            self._warner.once(
                "overflow",
                f"An answer of {len(ids) - len(episode.tokens)} tokens left no room in "
                f"max_episode_tokens ({self._budget}) or in the model's context. Such an episode "
                "ends there, and keeps its rewards so far.",
            )
            return False
        if self.rewards:
            answer = ids[len(episode.tokens) :]
            if self._codec.chat and shown and ids[: len(episode.tokens)] != episode.tokens:
                answer = self._codec.chat.after_reply(shown, response.messages)
            episode.earlier_ids += episode.reply + answer
        episode.tokens, episode.shown, episode.reply, episode.choices = ids, shown, [], choices
        return True

    def _add_scores(self, episodes: list[TextEpisode], outcomes: list[Outcome]) -> None:
        whole = {i: episode for i, episode in enumerate(episodes) if not episode.has_failed}
        if self.rewards is None or not whole:
            return
        arguments = _reward_arguments(list(whole.values()), self._codec.parts_replies)
        groups = [episode.seed for episode in whole.values()]
        chats = [self._conversation(episode.row, episode.turns) for episode in whole.values()]
        scores = self.rewards(arguments, chats, groups)
        for i, score in zip(whole, scores, strict=True):
            outcome = outcomes[i]
            outcome.reward += score.total or 0.0
            outcome.info["task_score"] += score.total or 0.0
            outcome.info["metrics"] = outcome.info.get("metrics", {}) | score.metrics
            outcome.info["extra"] = score.extra
            if score.total is None:
                outcome.info["exclude_episode"] = True

    def _conversation(self, row: Row, turns: Messages) -> Conversation | None:
        if self._codec.chat is None and not self._responders and not row.system:
            return None
        prompt = row.conversation(self.settings.system_prompt)
        options = {**(self.settings.chat_template_kwargs or {}), **row.options}
        return Conversation(with_reply(prompt.messages, turns[0]) + turns[1:], row.tools, options)

    def _load_rewards(self, caller: Caller) -> Rewards | None:
        own = self._tools.rewards if self._tools else {}
        if self.settings.has_reward or own:
            given = [] if self.settings.reward is None else self.settings.reward
            return Rewards(given, own, self.settings, caller)
        if self._dialogues is None:
            raise InputError(
                "Nothing scores an episode. Pass reward=, or add get_reward to your class."
            )
        return None

    def _check_prompts(self) -> None:
        checker = PromptChecker(self._codec, self.rewards, self._conversation, self._warner)
        others = ["environments"] if self.settings.environment_factory else []
        checker.check_columns(self._prompts, others, all_are_used=self.settings.makes_prompts)
        if self._held_out is not None:
            checker.check_columns(self._held_out, others, all_are_used=self.settings.makes_prompts)
        if self._prompts is None:
            checker.check_judges(Row("Hello.", [], "A dialogue"))
        tools = self._tools.longest_list if self._tools else None
        for name, prompts in (("prompts", self._prompts), ("held-out prompts", self._held_out)):
            if prompts is not None:
                checker.check_rows(prompts, name, self.settings.max_prompt_tokens, tools)


def _as_tokenizer(source: object) -> PreTrainedTokenizerBase:
    if isinstance(source, str | os.PathLike):
        return load_tokenizer(source, "tokenizer")
    return cast(PreTrainedTokenizerBase, source)


def _penalty(episode: TextEpisode, settings: TextSettings) -> float:
    """For the newest reply."""
    penalty = settings.length_penalty * len(episode.reply)
    if not episode.ended:
        penalty += settings.no_end_penalty
    if not episode.choices and (stretch := settings.overlong_share * settings.max_new_tokens):
        penalty += max(0, 1 - (settings.max_new_tokens - len(episode.reply)) / stretch)
    return penalty


def _reward_arguments(episodes: list[TextEpisode], in_parts: bool) -> Columns:
    return {
        **{name: [episode.columns[name] for episode in episodes] for name in episodes[0].columns},
        "prompts": [episode.prompt for episode in episodes],
        "completions": [episode.completion(in_parts) for episode in episodes],
        "completion_ids": [episode.earlier_ids + episode.reply for episode in episodes],
    }


def _describe_prompts(prompts: Prompts | None, split: str) -> dict[str, object]:
    if prompts is None:
        return {f"{split}_prompts": 0, f"{split}_fingerprint": None}
    return {f"{split}_prompts": len(prompts), f"{split}_fingerprint": prompts.fingerprint()}
