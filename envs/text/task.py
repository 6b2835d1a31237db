"""The rules of a text episode, written once for `TextEnv` and `TextVectorEnv`."""

import copy
import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from gymnasium import spaces
from transformers import PreTrainedTokenizerBase

from ppo_gym.config.envs import TextSettings
from ppo_gym.data import preview
from ppo_gym.data.chat.messages import Conversation, Messages, with_reply
from ppo_gym.data.columns import Columns
from ppo_gym.data.prompts import Prompts
from ppo_gym.data.rows import Row
from ppo_gym.envs.text.arguments import check_arguments, load_prompts
from ppo_gym.envs.text.calls.caller import Caller, Job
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
from ppo_gym.envs.text.lengths import Lengths
from ppo_gym.envs.text.observations import Observer
from ppo_gym.envs.text.programs import Programs
from ppo_gym.envs.text.prompt_checks import PromptChecker, Warner
from ppo_gym.envs.text.rewards import Rewards
from ppo_gym.envs.text.tools import ToolUse
from ppo_gym.errors import InputError
from ppo_gym.models.hub import portable_name, repository
from ppo_gym.models.pretrained import context_beside, load_tokenizer
from ppo_gym.rollout.chunks import Request
from ppo_gym.rollout.env import ResetOptions


@dataclass
class Outcome:
    """What the last reply of an episode comes to."""

    reward: float
    info: ReplyInfo


class TextTask:
    """Starts, extends and scores episodes, which the env keeps."""

    def __init__(self, asked: TextSettings, num_envs: int = 1) -> None:
        check_arguments(asked)
        self.caller, self._dialogues, self._tools = Caller(asked), None, None
        defaults = TextSettings.defaults()
        if asked.dialogue is not None:
            self._dialogues = Dialogues(asked, self.caller, num_envs)
            defaults |= self._dialogues.hooks.env_defaults
        given = {name: x for name, x in asked.given().items() if x is not None}
        settings = TextSettings.of(
            defaults | given | {"choices": asked.choices or defaults["choices"]}
        )
        Lengths(settings)  # refuses absurd limits before anything is read

        self._prompts, self._held_out = load_prompts(settings)
        self.first_seed: int | None = None  # of the run, from which passes over the prompts count
        self.tokenizer = _as_tokenizer(settings.tokenizer)
        self.lengths = Lengths(settings, context_beside(self.tokenizer))
        self._codec = Codec(self.tokenizer, settings, self.lengths)
        name = portable_name(repository(self.tokenizer.name_or_path))
        self.settings = replace(settings, tokenizer=name)

        if settings.has_tools:
            self._codec.read_calls()
            self._tools = ToolUse(settings, self.caller, num_envs)
        self._responders: list[Responder] = [x for x in (self._tools, self._dialogues) if x]
        if settings.program is not None:
            self._responders = [Programs(settings, self.caller, self._codec)]
        self.self_play = self._dialogues.hooks.self_play if self._dialogues else None
        self._warner = Warner()
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.rewards = self._load_rewards()
            longest_prompt = self._check_prompts()
            on_failure.pop_all()

        has_choices = settings.choices or (self._dialogues and self._dialogues.hooks.legal_replies)
        length = self.lengths.observed(None if self._responders else longest_prompt)
        self.observe = Observer(len(self.tokenizer), length, bool(has_choices))
        self.action_space = spaces.Discrete(len(self.tokenizer))

    def held_out(self) -> "TextTask":
        """Episodes that a seed makes need no prompts for that: evaluation has other seeds."""
        if self._held_out is None and self._prompts is not None:
            raise InputError("No prompts are held out. Pass eval_prompts: a share, count or file.")
        task = copy.copy(self)
        task._prompts = self._held_out
        task._held_out = task.first_seed = None
        if self._dialogues:
            task._dialogues = self._dialogues.held_out()
            task._responders = [x for x in (task._tools, task._dialogues) if x]
        if self.self_play and not self.self_play.is_held_out_too:
            task.self_play = None  # its return says nothing of how well the policy plays
        return task

    def without_responders(self) -> "TextTask":
        """For episodes that answer each other. They `begin` once they have a prompt."""
        task = copy.copy(self)
        task._responders = []
        return task

    def begin(self, episode: TextEpisode, prompt: str | None = None) -> None:
        episode.row, episode.waiting = replace(episode.row, prompt=prompt or episode.prompt), False
        self._show(episode, episode.row)

    def start(
        self,
        seed: int | None,
        rng: np.random.Generator,
        env: int = 0,
        options: ResetOptions | None = None,
        may_wait: bool = False,
    ) -> TextEpisode:
        """A seed is an episode number: consecutive ones go through the prompts without repeats.

        With `may_wait`, one that has an `opening` is `waiting`, and is to `begin` after that.
        """
        own_seed = int(rng.integers(2**63)) if seed is None or self._responders else seed
        first_seed, seed = (None, own_seed) if seed is None else (self.first_seed, seed)
        row, columns, start_id = Row("", [], f"Episode {seed}"), dict[str, object](), f"seed {seed}"
        if self._prompts is not None:
            number = seed if first_seed is None else self._prompts.in_pass(seed, first_seed)
            row, columns = self._prompts.row(number, as_chat=self._codec.chat is not None)
            # What answers a reply may read the other columns, so then each row is its own task.
            start_id = row.where if self._responders else str(row.prompt)
        episode = TextEpisode(row, columns, seed, own_seed, start_id, env)
        if options:
            episode.max_steps, episode.max_length = (
                options.get("max_steps"),
                options.get("max_length"),
            )
        for responder in reversed(self._responders):  # a dialogue's prompt gets the tools
            if not episode.has_failed:
                responder.start(episode)
        if episode.opening and may_wait:
            episode.waiting = True
            return episode
        self.caller.run(filter(None, [episode.opening]))
        self._show(episode, episode.row)
        return episode

    def request(self, episode: TextEpisode) -> Request:
        """The next reply, as `add_tokens` will see it end."""
        prompt, room = np.array(episode.tokens, np.int64), self._room(episode)
        if choices := episode.choices:
            return Request(episode.env, prompt, room, is_stop=choices.spells, legal=choices.allowed)
        codec = self._codec.of(episode)
        is_stop = codec.has_stop_string if codec.stops else None
        return Request(episode.env, prompt, room, self._codec.end_tokens, is_stop)

    def add_tokens(self, episode: TextEpisode, tokens: list[int]) -> None:
        """Only the last may complete the reply. The episode is then `waiting` for `answer`."""
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.action_space.n:
                raise InputError(f"The action {token} is no token: ids are in {self.action_space}.")
        is_full, choices = len(tokens) >= self._room(episode), episode.choices
        if choices and tokens[-1] not in choices.allowed(episode.reply + tokens[:-1]):
            episode.has_failed = True
            message = 'An action was not in the observation\'s "allowed_ids".'
            self._warner.once("illegal", f"{message} Such an episode ends, and is left out.")
        episode.tokens += tokens
        episode.reply += tokens
        episode.steps += len(tokens)
        has_ended = choices.spells if choices else self._codec.of(episode).has_ended
        episode.ended = has_ended(episode.reply)
        if is_full and not episode.ended and not episode.has_failed:
            is_users = (
                episode.steps == episode.max_steps or len(episode.reply) == episode.most_tokens
            )
            episode.cut(None if is_users else self.lengths.reply_cut_by(len(episode.reply)))
        episode.waiting = episode.ended or is_full or episode.has_failed

    def answer(self, episode: TextEpisode) -> Job[Response]:
        """Fetches what its complete reply is answered with."""
        choice = episode.choices and episode.choices.spelled_by(episode.reply)
        codec = self._codec.of(episode)
        text = choice or codec.decode_reply(episode.context, episode.reply)
        episode.said, turn = codec.read(episode, text)
        episode.turns.append({"role": "assistant", "content": choice} if choice else turn)
        episode.texts.append(text)
        for responder in self._responders:
            if not episode.has_failed and (response := (yield from responder.answer(episode))):
                return response
        return Response([])

    def take_answer(self, episode: TextEpisode, response: Response) -> None:
        """The episode has then `earned` something, and either goes on or `is_complete`."""
        episode.score += response.reward
        episode.earned = response.reward - _penalty(episode, self.settings, self.lengths.reply)
        episode.is_complete = episode.waiting = not self._next_turn(episode, response)

    def finish(self, episodes: list[TextEpisode]) -> list[Outcome]:
        """Score complete episodes, all together."""
        outcomes = []
        for episode in episodes:
            for responder in self._responders:
                responder.finish(episode)
            outcomes.append(Outcome(episode.earned, episode.info()))
            outcomes[-1].info["task_score"] = episode.score
            if episode.has_failed:
                outcomes[-1].info["exclude_episode"] = True
        self._add_scores(episodes, outcomes)
        self.release(episodes)
        return outcomes

    def release(self, episodes: Iterable[TextEpisode]) -> None:
        """They are over, so their dialogues and environments are free for others."""
        for episode in episodes:
            for responder in self._responders if not episode.done else ():
                responder.release(episode)
            episode.waiting, episode.done = False, True

    def close(self) -> None:
        self.caller.cancel()
        for responder in self._responders:
            responder.close()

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
            self.release([episode])
        return preview.page(shown, has_marks=True)

    def describe(self) -> dict[str, object]:
        return {
            "chat_template": self._codec.chat is not None,
            "end_tokens": sorted(self._codec.end_tokens),
            "rewards": self.rewards.names if self.rewards else [],
            "reward_fingerprints": self.rewards.fingerprints() if self.rewards else [],
            "dialogue": self._dialogues.name if self._dialogues else None,
            "tools": self._tools.names if self._tools else [],
            **(self._dialogues.hooks.facts if self._dialogues else {}),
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
            self._warner.of_cut("A prompt is", self.lengths)
            if setting := self.lengths.prompt_cut_by:
                episode.cut(setting)
        ends = (
            len(episode.tokens) + self.lengths.after_prompt,
            self.observe.length,
            episode.max_length,
        )
        episode.limit = min(filter(None, ends))
        episode.reply, episode.choices = [], self._choices(episode, episode.tokens)

    def _room(self, episode: TextEpisode) -> int:
        """The tokens that its reply may still have. An episode ends on a step, so at least one."""
        if episode.has_failed:
            return 1
        most = min(self.lengths.reply, episode.most_tokens or self.lengths.reply)
        room = min(most - len(episode.reply), episode.limit - len(episode.tokens))
        return max(1, min(room, episode.max_steps - episode.steps) if episode.max_steps else room)

    def _choices(self, episode: TextEpisode, context: list[int]) -> Choices | None:
        texts = episode.legal_replies or self.settings.choices
        return (
            self._codec.encode_choices(context, texts) if texts and not episode.has_failed else None
        )

    def _next_turn(self, episode: TextEpisode, response: Response) -> bool:
        """Show the answer, if there is one and both a turn and room are left to reply to it."""
        if not response.messages or episode.steps == episode.max_steps:
            return False
        if len(episode.answers) + 1 == self.lengths.turns:
            if setting := self.lengths.turns_cut_by:
                episode.cut(setting)
            return False
        if response.anew or not self.settings.history:
            setting = self.lengths.prompt_cut_by
            if setting and not self._codec.may_fit(response.messages, self.lengths.prompt):
                episode.cut(setting)
                return False
            episode.earlier_ids += episode.reply
            alone = replace(episode.row, prompt=transcript(response.messages))
            self._show(episode, response.anew or alone)
        elif not self._append(episode, response):
            return False
        episode.turns += response.messages
        episode.answers.append((episode.steps, transcript(response.messages)))
        return True

    def _append(self, episode: TextEpisode, response: Response) -> bool:
        if not self._codec.may_fit(response.messages, episode.limit):
            return self._overflow(episode)
        if (encoded := self._codec.encode_answer(episode, response.messages)) is None:
            return False
        ids, shown = encoded
        choices = self._choices(episode, ids)
        if len(ids) + (choices.longest if choices else 1) > episode.limit:
            return self._overflow(episode)
        if self.rewards:
            answer = ids[len(episode.tokens) :]
            if self._codec.chat and shown and ids[: len(episode.tokens)] != episode.tokens:
                answer = self._codec.chat.after_reply(shown, response.messages)
            episode.earlier_ids += episode.reply + answer
        episode.tokens, episode.shown, episode.reply, episode.choices = ids, shown, [], choices
        return True

    def _overflow(self, episode: TextEpisode) -> bool:
        episode.cut(self.lengths.episode_cut_by)
        fate = "is left out" if episode.has_failed else "keeps its rewards so far"
        self._warner.once(
            "overflow",
            "An answer left no room for a reply, in max_episode_tokens or in the model's context. "
            f"Such an episode ends there, and {fate}.",
        )
        return False

    def _add_scores(self, episodes: list[TextEpisode], outcomes: list[Outcome]) -> None:
        whole = {i: episode for i, episode in enumerate(episodes) if not episode.has_failed}
        if self.rewards is None or not whole:
            return
        arguments = _reward_arguments(list(whole.values()), self._codec.parts_replies)
        groups = [episode.seed for episode in whole.values()]
        chats = [self._conversation(episode.row, episode.turns) for episode in whole.values()]
        own = map(self._tools.own_reward, whole.values()) if self._tools else ()
        scores = self.rewards(arguments, chats, groups, own)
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

    def _load_rewards(self) -> Rewards | None:
        own = self._tools.rewards if self._tools else []
        if self.settings.has_reward or own:
            given = [] if self.settings.reward is None else self.settings.reward
            rewards = Rewards(given, own, self.settings, self.caller)
            if self._prompts is not None and len(rewards.names) > 1:
                rewards.task_columns = self._prompts.task_columns()
            return rewards
        if not (self._dialogues or self.settings.program) and self.settings.needs_reward:
            raise InputError(
                "Nothing scores an episode. Pass reward=, or add get_reward to your class."
            )
        return None

    def _check_prompts(self) -> int | None:
        """Gives the length of the longest, if it is known."""
        checker = PromptChecker(self._codec, self.rewards, self._conversation, self._warner)
        others = ["environments"] if self.settings.environment_factory else []
        checker.check_columns(self._prompts, others, all_are_used=self.settings.makes_prompts)
        if self._held_out is not None:
            checker.check_columns(self._held_out, others, all_are_used=self.settings.makes_prompts)
        if self._prompts is None:
            checker.check_judges(Row("Hello.", [], "A dialogue"))
        tools = self._tools.longest_list if self._tools else None
        longest = [
            checker.check_rows(prompts, name, self.lengths, tools) or 0
            for name, prompts in (("prompts", self._prompts), ("held-out prompts", self._held_out))
            if prompts is not None
        ]
        return max(longest) if longest and all(longest) else None


def _as_tokenizer(source: object) -> PreTrainedTokenizerBase:
    if isinstance(source, str | os.PathLike):
        return load_tokenizer(source, "tokenizer")
    return cast(PreTrainedTokenizerBase, source)


def _penalty(episode: TextEpisode, settings: TextSettings, limit: int) -> float:
    """For the newest reply."""
    penalty = settings.length_penalty * len(episode.reply)
    if not episode.ended:
        penalty += settings.no_end_penalty
    if not episode.choices and (stretch := settings.overlong_share * limit):
        penalty += max(0, 1 - (limit - len(episode.reply)) / stretch)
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
