"""One text episode: its state, and the protocol of whatever answers its replies."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypedDict, cast

from ppo_gym.data.chat.messages import Conversation, Messages, Prompt, as_messages, as_text
from ppo_gym.data.chat.replies import Reply
from ppo_gym.data.rows import Row
from ppo_gym.distributed.devices import derive_seed
from ppo_gym.envs.randomness import OwnRandomness
from ppo_gym.envs.text.calls.caller import Job
from ppo_gym.errors import InputError, excerpt


class Choices:
    """A reply is complete once it spells a choice. One that another begins with needs `end` too."""

    def __init__(self, spellings: Mapping[str, list[int]], end: int | None) -> None:
        beginnings = {tuple(ids[:n]) for ids in spellings.values() for n in range(len(ids))}
        self._texts: dict[tuple[int, ...], str] = {}
        self._next: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for text, ids in spellings.items():
            if tuple(ids) in beginnings or not ids:
                if end is None:
                    raise InputError(
                        f"Another legal reply begins with {excerpt(text)}, and there is no end "
                        "token to tell them apart. Reword one."
                    )
                ids = [*ids, end]
            if (other := self._texts.setdefault(tuple(ids), text)) != text:
                raise InputError(
                    f"The legal replies {excerpt(other)} and {excerpt(text)} are the same tokens "
                    "to this model. Reword one."
                )
            for n, token in enumerate(ids):
                if token not in self._next[tuple(ids[:n])]:
                    self._next[tuple(ids[:n])].append(token)
        self.longest = max(map(len, self._texts))

    def allowed(self, reply: list[int]) -> list[int]:
        return self._next.get(tuple(reply), [])

    def spells(self, reply: list[int]) -> bool:
        return tuple(reply) in self._texts

    def spelled_by(self, reply: list[int]) -> str | None:
        return self._texts.get(tuple(reply))


class ReplyInfo(TypedDict, total=False):
    """The `info` of a text episode's last step."""

    prompt: str
    """The whole prompt, even if the model saw less. Several messages read `[role] content`."""
    completion: str
    """The reply, without its end token or stop string. In a dialogue of several turns, all replies
    and answers as `[role] content`."""
    messages: list[dict[str, Any]]
    """With a dialogue or tools: the whole conversation, with its tool calls."""
    answers: list[tuple[int, str]]
    """With a dialogue or tools: what was answered, each with the number of steps before it."""
    is_success: bool
    """If the dialogue has one."""
    task_score: float
    """The return without the penalties for length."""
    ended: bool
    """The last reply stopped on an end token or a stop string, and not for lack of tokens."""
    ran_out: bool
    """The opposite, under the name that PPO knows."""
    was_cut: bool
    """A limit cut one of its replies short, or left no room for an answer."""
    cut_by: str
    """There if that limit was not the user's: the setting. The episode is then left out."""
    extra: dict[str, str]
    """Text that rewards passed to `log_extra`, by column. Only in an env with a reward."""
    metrics: dict[str, float]
    """Each reward's unweighted score as `rewards/<name>`, and what rewards passed to `log_metric`
    as `logged/<name>`. With tools, `tools/calls` and `tools/errors` too."""
    exclude_episode: bool
    """There, and True, if the episode has no score: a reward gave none, a call failed and was
    skipped, or a default limit cut it. It then stays out of the update."""
    start_id: str
    """The same for episodes on one prompt or, in a dialogue, from one seed."""


@dataclass(eq=False)
class TextEpisode:
    row: Row  # the prompt, with its system prompt and tools
    columns: dict[str, object]  # the rest of the prompt's record
    seed: int  # episodes of one group have the same
    own_seed: int  # of its dialogue's generator
    start_id: str
    env: int = 0  # its number in a vector env
    max_steps: int | None = None
    max_length: int | None = None  # that the agent can read
    legal_replies: Sequence[str] | None = None  # for the next reply; None allows any
    stops: tuple[str, ...] = ()  # for the next reply, besides the task's
    most_tokens: int | None = None  # likewise
    reads_calls: bool = False  # its dialogue or program offers tools

    tokens: list[int] = field(default_factory=list)  # what the model reads, with the newest reply
    shown: Conversation | None = None  # what the tokens before that reply render, in a template
    limit: int = 0  # of len(tokens)
    reply: list[int] = field(default_factory=list)  # the newest, which may be under way
    choices: Choices | None = None  # `legal_replies`, as tokens
    said: Reply = field(default_factory=lambda: Reply(""))  # the newest whole reply, in its parts
    turns: Messages = field(default_factory=list)  # replies and answers
    texts: list[str] = field(default_factory=list)  # each reply, with its reasoning left in it
    earlier_ids: list[int] = field(default_factory=list)  # from the prompt to the newest reply
    steps: int = 0
    answers: list[tuple[int, str]] = field(
        default_factory=list
    )  # each before the step of its number
    metrics: Counter[str] = field(default_factory=Counter)
    responders: dict[str, object] = field(default_factory=dict)  # what each keeps for this episode

    opening: Job[None] | None = None  # fetches the prompt, where that takes as long as an answer
    waiting: bool = False  # the reply is complete, and has not had its answer or score
    ended: bool = False  # the newest reply stopped by itself, not for lack of tokens
    earned: float = 0.0  # by the newest reply, before the rewards have scored the episode
    score: float = 0.0  # of the task so far, without the penalties for length
    is_success: bool | None = None
    final_info: Mapping[str, Any] = field(default_factory=dict)  # a game's player and outcome
    is_complete: bool = False  # no turn follows, and it may be `waiting` for the rest of its group
    has_failed: bool = False  # it is left out
    was_cut: bool = False
    cut_by: str | None = None
    done: bool = False

    def cut(self, by: str | None) -> None:
        """`by` is a setting that the user left out, or None for a limit of their own."""
        self.was_cut = True
        if by and not self.has_failed:
            self.cut_by, self.has_failed = by, True

    @property
    def is_intact(self) -> bool:
        """No call of it has failed or may still be running, so what it has used can be reused."""
        is_being_answered = self.waiting and not self.is_complete
        return not (is_being_answered or (self.has_failed and not self.cut_by))

    @cached_property
    def randomness(self) -> OwnRandomness:
        """For its tools and its dialogue, once it has started as the rest of its group."""
        return OwnRandomness(derive_seed(self.own_seed, self.env))

    @property
    def prompt(self) -> Prompt:
        return self.row.prompt

    @property
    def context(self) -> list[int]:
        """What the newest reply follows."""
        return self.tokens[: len(self.tokens) - len(self.reply)]

    @property
    def last_reply(self) -> str:
        return self.turns[-1]["content"]

    def completion(self, in_parts: bool) -> str | Messages:
        """In the form of the prompt: the last reply as text, or all that followed as messages."""
        if isinstance(self.prompt, str):
            return self.last_reply if "tools" in self.responders else self.texts[-1]
        texts = iter(self.texts)
        return [
            {"role": "assistant", "content": next(texts)}
            if turn["role"] == "assistant" and not in_parts
            else dict(turn)
            for turn in self.turns
        ]

    def info(self) -> ReplyInfo:
        prompt = as_messages(self.prompt, "user")
        info = ReplyInfo(
            prompt=transcript(prompt),
            completion=transcript(self.turns),
            ended=self.ended,
            ran_out=not self.ended,
            was_cut=self.was_cut,
            start_id=self.start_id,
        )
        if self.cut_by:
            info["cut_by"] = self.cut_by
        if self.responders:
            info.update({"messages": prompt + self.turns, "answers": self.answers})
        if self.metrics:
            info["metrics"] = dict(self.metrics)
        if self.is_success is not None:
            info["is_success"] = self.is_success
        return cast(ReplyInfo, info | dict(self.final_info))


@dataclass(frozen=True)
class Response:
    messages: Messages  # none end the episode
    reward: float = 0.0
    anew: Row | None = None  # the model then reads this alone, in place of all that came before


class Responder(Protocol):
    """The other side of an episode: dialogues, tools or a program. Games are dialogues."""

    def start(self, episode: TextEpisode) -> None:
        """It may replace the episode's `row`, and set `legal_replies` or `has_failed`. Or it
        leaves that to an `opening`."""

    def answer(self, episode: TextEpisode) -> Job[Response | None]:
        """For its last reply. None leaves that to the next responder."""

    def finish(self, episode: TextEpisode) -> None:
        """Before the episode is scored."""

    def release(self, episode: TextEpisode) -> None:
        """After it is scored, or abandoned."""

    def close(self) -> None:
        """Closes all that it has opened. It may be used again."""


def transcript(messages: Messages) -> str:
    if len(messages) == 1:
        return as_text(messages[0])
    return "\n".join(f"[{message['role']}] {as_text(message)}" for message in messages)
