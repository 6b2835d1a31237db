"""The rules of a text episode, written once for `TextEnv` and `TextVectorEnv`."""

import copy
import os
import warnings
from dataclasses import dataclass, replace
from typing import Unpack, cast

import numpy as np
from gymnasium import spaces
from transformers import PreTrainedTokenizerBase

from ppo_gym import limits
from ppo_gym.data import preview
from ppo_gym.data.columns import Columns
from ppo_gym.data.messages import Conversation, Messages, as_messages, with_reply
from ppo_gym.data.prompts import Prompts
from ppo_gym.data.rows import Row
from ppo_gym.data.sources import DataSource
from ppo_gym.envs.arguments import HeldOutSource, TokenizerSource, check_arguments, load_prompts
from ppo_gym.envs.calls import Caller
from ppo_gym.envs.codec import Codec
from ppo_gym.envs.dialogue import Dialogues, DialogueSource, Response
from ppo_gym.envs.episode import TextEpisode
from ppo_gym.envs.info import ReplyInfo
from ppo_gym.envs.rewards import Rewards, RewardSources
from ppo_gym.envs.settings import TextKeywords, TextSettings
from ppo_gym.errors import InputError, InputWarning
from ppo_gym.models.pretrained import context_beside, load_tokenizer, portable_name
from ppo_gym.models.revisions import repository

Observation = dict[str, np.ndarray]

SHORTER_EPISODES = (
    "Lower max_new_tokens (--max-new-tokens) or max_prompt_tokens (--max-prompt-tokens) or, in a "
    "dialogue, max_turns (--max-turns) or max_episode_tokens (--max-episode-tokens)."
)
_ANSWER_TOKENS = 128
_PROMPTS_MEASURED = 1000  # at the start; the others are tokenised when their turn comes


@dataclass
class Outcome:
    """What the last reply of an episode comes to."""

    reward: float
    info: ReplyInfo


class TextTask:
    """Starts, extends and scores episodes, which the env keeps. The arguments are `TextEnv`'s."""

    def __init__(
        self,
        *,
        tokenizer: TokenizerSource | None,
        prompts: DataSource | None,
        reward: RewardSources | None,
        eval_prompts: HeldOutSource | None,
        dialogue: DialogueSource | None,
        **given: Unpack[TextKeywords],
    ) -> None:
        settings = TextSettings.of(dict(given))
        if tokenizer is None:
            raise InputError("A text env needs tokenizer=, which can be the model's name.")
        if reward in ([], (), {}):
            reward = None
        check_arguments(
            {**given, "eval_prompts": eval_prompts},
            has_prompts=prompts is not None,
            has_reward=reward is not None,
            has_dialogue=dialogue is not None,
        )

        self._budget = _tokens_after_prompt(settings, is_dialogue=dialogue is not None)
        length = settings.max_prompt_tokens + self._budget
        limits.EPISODE_TOKENS.check(length, "An episode could have", SHORTER_EPISODES)

        caller, workers = Caller(settings), settings.dialogue_workers
        self._dialogues = None if dialogue is None else Dialogues(dialogue, caller, workers)
        self._prompts, self._held_out = load_prompts(prompts, eval_prompts, settings.prompt_column)
        self.rewards = None if reward is None else Rewards(reward, settings, caller)
        self.tokenizer = _as_tokenizer(tokenizer)

        if "max_prompt_tokens" not in given:
            settings = _fit_prompts_to_context(settings, self.tokenizer, self._budget)
        self.settings = settings
        self._codec = Codec(self.tokenizer, settings)
        self.length = settings.max_prompt_tokens + self._budget
        self.action_space = spaces.Discrete(len(self.tokenizer))
        self.observation_space = _observation_space(len(self.tokenizer), self.length)

        self._warned: set[str] = set()
        self._check_prompts(self._prompts, "prompts")
        self._check_prompts(self._held_out, "held-out prompts")
        if self._dialogues is not None:
            self._check_judges(Row("Hello.", [], "A dialogue"))

    def held_out(self) -> "TextTask":
        """A dialogue needs no prompts of its own for that: evaluation gives it other seeds."""
        if self._held_out is None and self._dialogues is None:
            raise InputError("No prompts are held out. Pass eval_prompts: a share, count or file.")
        task = copy.copy(self)
        task._prompts = self._held_out
        task._held_out = None
        return task

    def start(self, seed: int | None, rng: np.random.Generator) -> TextEpisode:
        """A seed is an episode number: consecutive ones go through the prompts without repeats."""
        dialogue = None
        columns: dict[str, object] = {}
        if self._dialogues is not None:
            seed = int(rng.integers(2**63))
            dialogue, prompt = self._dialogues.start(seed) or (None, "")
            row, start_id = Row(prompt, [], f"What {self._dialogues.name} asked"), f"seed {seed}"
        else:
            assert self._prompts is not None
            if seed is None:
                seed = int(rng.integers(2**63))
            row, columns = self._prompts.row(seed, as_chat=self._codec.chat is not None)
            start_id = str(row.prompt)
        tokens, shown, was_cut = self._codec.encode_prompt(row)
        if was_cut:
            self._warn_of_cut("A prompt is")
        limit = len(tokens) + self._budget
        episode = TextEpisode(row, columns, dialogue, tokens, shown, limit, seed, start_id)
        episode.has_failed = self._dialogues is not None and dialogue is None
        return episode

    def add_token(self, episode: TextEpisode, token: int) -> None:
        """If the token completes the reply, the episode is `waiting` for `answer`."""
        if not 0 <= token < self.action_space.n:
            raise InputError(f"The action {token} is no token: ids are in {self.action_space}.")
        episode.tokens.append(token)
        episode.reply.append(token)
        episode.ended = self._codec.has_ended(episode.reply)
        reply_is_full = len(episode.reply) == self.settings.max_new_tokens
        episode_is_full = len(episode.tokens) == episode.limit
        episode.waiting = episode.ended or reply_is_full or episode_is_full or episode.has_failed

    def answer(self, episodes: list[TextEpisode]) -> None:
        """Answer the complete replies of `episodes`, all together. Each then has `earned`
        something, and either goes on or `is_complete`."""
        for episode in episodes:
            text = self._codec.decode_reply(episode.context, episode.reply)
            episode.turns.append({"role": "assistant", "content": text})
        for episode, response in zip(episodes, self._respond(episodes), strict=True):
            answer, reward = response or (None, 0.0)
            reward -= self.settings.length_penalty * len(episode.reply)
            if not episode.ended:
                reward -= self.settings.no_end_penalty
            episode.earned, episode.has_failed = reward, response is None
            episode.is_complete = episode.waiting = not self._next_turn(episode, answer)

    def finish(self, episodes: list[TextEpisode]) -> list[Outcome]:
        """Score complete episodes, all together."""
        outcomes = [Outcome(episode.earned, episode.info()) for episode in episodes]
        for episode, outcome in zip(episodes, outcomes, strict=True):
            episode.waiting, episode.done = False, True
            if episode.has_failed:
                outcome.info["exclude_episode"] = True
        self._add_scores(episodes, outcomes)
        return outcomes

    def observe(self, episodes: list[TextEpisode]) -> Observation:
        """The tokens so far, padded on the right: `[episodes, length]`."""
        ids = np.zeros((len(episodes), self.length), np.int64)
        mask = np.zeros(ids.shape, np.int8)
        for i, episode in enumerate(episodes):
            ids[i, : len(episode.tokens)] = episode.tokens
            mask[i, : len(episode.tokens)] = 1
        return {"attention_mask": mask, "input_ids": ids}

    def render(self, episode: TextEpisode) -> str:
        return cast(str, self.tokenizer.decode(episode.tokens))

    def preview(self) -> str:
        shown = []
        for seed in range(min(preview.ROWS, len(self._prompts or range(preview.ROWS)))):
            episode = self.start(seed, np.random.default_rng(seed))
            text = preview.sequence(
                episode.row.where, self.tokenizer, np.array(episode.tokens), None
            )
            shown.append(f"{text}{preview.START}the reply{preview.END}")
        return preview.page(shown, has_marks=True)

    def describe(self) -> dict[str, object]:
        settings = dict(vars(self.settings))
        del settings["fast_paths"]  # it changes the speed, and not the task
        return {
            **settings,
            "end_tokens": sorted(self._codec.end_tokens),
            "chat_template": self._codec.chat is not None,
            "tokenizer": portable_name(repository(self.tokenizer.name_or_path)),
            "rewards": list(self.rewards.functions) if self.rewards else [],
            "reward_fingerprints": self.rewards.fingerprints() if self.rewards else [],
            "dialogue": self._dialogues.name if self._dialogues else None,
            **_describe_prompts(self._prompts, "training"),
            **_describe_prompts(self._held_out, "held_out"),
            "rows_fingerprint": [
                x.rows_fingerprint() for x in (self._prompts, self._held_out) if x
            ],
        }

    def _respond(self, episodes: list[TextEpisode]) -> list[Response | None]:
        if self._dialogues is None:
            return [(None, 0.0)] * len(episodes)
        dialogues = [episode.dialogue for episode in episodes if episode.dialogue is not None]
        replies = [episode.last_reply for episode in episodes if episode.dialogue is not None]
        responses = iter(self._dialogues.respond(dialogues, replies))
        return [None if episode.dialogue is None else next(responses) for episode in episodes]

    def _next_turn(self, episode: TextEpisode, answer: str | None) -> bool:
        """Show the answer, if there is one and both a turn and a token are left to reply to it."""
        if answer is None or episode.reply_count == self.settings.max_turns:
            return False
        messages = as_messages(answer, "user")
        ids, shown = self._codec.encode_answer(
            episode.shown, episode.context, episode.reply, messages
        )
        if len(ids) >= episode.limit:
            self._warn_once(
                "overflow",
                f"An answer of {len(ids) - len(episode.tokens)} tokens left no room in "
                f"max_episode_tokens ({self._budget}). Such an episode ends there, and keeps its "
                "rewards so far.",
            )
            return False
        episode.tokens, episode.shown, episode.reply = ids, shown, []
        episode.turns += messages
        return True

    def _add_scores(self, episodes: list[TextEpisode], outcomes: list[Outcome]) -> None:
        whole = {i: episode for i, episode in enumerate(episodes) if not episode.has_failed}
        if self.rewards is None or not whole:
            return
        groups = [episode.seed for episode in whole.values()]
        chats = [self._conversation(episode.row, episode.turns) for episode in whole.values()]
        scores = self.rewards(self._reward_arguments(list(whole.values())), chats, groups)
        for i, score in zip(whole, scores, strict=True):
            outcome = outcomes[i]
            outcome.reward += score.total or 0.0
            outcome.info["metrics"] = score.metrics
            outcome.info["extra"] = score.extra
            if score.total is None:
                outcome.info["exclude_episode"] = True

    def _reward_arguments(self, episodes: list[TextEpisode]) -> Columns:
        names = episodes[0].columns
        return {
            **{name: [episode.columns[name] for episode in episodes] for name in names},
            "prompts": [episode.prompt for episode in episodes],
            "completions": [episode.completion() for episode in episodes],
            "completion_ids": [episode.reply for episode in episodes],
        }

    def _conversation(self, row: Row, turns: Messages) -> Conversation | None:
        if self._codec.chat is None and self._dialogues is None and not row.system:
            return None
        prompt = row.conversation(self.settings.system_prompt)
        messages = with_reply(prompt.messages, turns[0]) + turns[1:]
        return Conversation(
            messages, row.tools, {**(self.settings.chat_template_kwargs or {}), **row.options}
        )

    def _check_prompts(self, prompts: Prompts | None, name: str) -> None:
        """Say at the start what would otherwise show in mid-run."""
        if prompts is None:
            return
        self._count_long_prompts(prompts, name)
        taken = self.rewards.check_columns(prompts.column_names) if self.rewards else set()
        if unseen := [column for column in prompts.unseen_columns if column not in taken]:
            message = f'The model is not shown the column "{unseen[0]}" of {prompts.name}.'
            self._warn_once("unseen", f"{message} If it is part of the prompt, join the two.")

    def _check_row(self, row: Row) -> bool:
        """Whether it must be cut. Raises if the policy's or a judge's template refuses it."""
        chat = self._codec.chat
        if chat is None and (row.tools or row.options):
            self._warn_once(
                "template",
                f"No chat template is in use, so the tools and the chat_template_kwargs of "
                f"{row.where} are left out.",
            )
        if chat is not None and row.options:
            try:
                chat.check_options(row.options)
            except InputError as error:
                self._warn_once("options", f"{row.where}: {error}")
        *_, was_cut = self._codec.encode_prompt(row)
        self._check_judges(row)
        return was_cut

    def _check_judges(self, row: Row) -> None:
        whole = self._conversation(row, as_messages("Yes.", "assistant"))
        if self.rewards is not None and whole is not None:
            self.rewards.check_conversation(whole)

    def _count_long_prompts(self, prompts: Prompts, name: str) -> None:
        measured, as_chat = min(len(prompts), _PROMPTS_MEASURED), self._codec.chat is not None
        too_long = sum(self._check_row(prompts.row(i, as_chat)[0]) for i in range(measured))
        if too_long == 0:
            return
        count = str(too_long)
        if measured < len(prompts):
            count = f"About {too_long * len(prompts) // measured:,}"
        self._warned.discard("cut")  # the held-out prompts get a warning of their own
        self._warn_of_cut(f"{count} of {len(prompts):,} {name} are")

    def _warn_of_cut(self, subject: str) -> None:
        limit = self.settings.max_prompt_tokens
        message = f"{subject} over max_prompt_tokens ({limit}): the beginning is cut off."
        self._warn_once("cut", message)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, InputWarning, stacklevel=1)


def _as_tokenizer(source: TokenizerSource) -> PreTrainedTokenizerBase:
    if isinstance(source, str | os.PathLike):
        return load_tokenizer(source, "tokenizer")
    return source


def _tokens_after_prompt(settings: TextSettings, is_dialogue: bool) -> int:
    """The most that an episode may have."""
    if not is_dialogue:
        return settings.max_new_tokens
    if settings.max_episode_tokens is not None:
        return settings.max_episode_tokens
    answers = settings.max_turns - 1
    return settings.max_turns * settings.max_new_tokens + answers * _ANSWER_TOKENS


def _fit_prompts_to_context(
    settings: TextSettings, tokenizer: PreTrainedTokenizerBase, budget: int
) -> TextSettings:
    """Lower `max_prompt_tokens` to what the model's context leaves beside `budget` tokens."""
    room = context_beside(tokenizer) - budget
    if 0 < room < settings.max_prompt_tokens:
        return replace(settings, max_prompt_tokens=room)
    return settings


def _observation_space(vocabulary_size: int, length: int) -> spaces.Dict:
    return spaces.Dict(
        input_ids=spaces.Box(0, vocabulary_size - 1, (length,), np.int64),
        attention_mask=spaces.Box(0, 1, (length,), np.int8),
    )


def _describe_prompts(prompts: Prompts | None, split: str) -> dict[str, object]:
    if prompts is None:
        return {f"{split}_prompts": 0, f"{split}_fingerprint": None}
    return {f"{split}_prompts": len(prompts), f"{split}_fingerprint": prompts.fingerprint()}
