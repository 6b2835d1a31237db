"""The state of one text episode, and how it reads to a reward and to a person."""

from dataclasses import dataclass, field

from ppo_gym.data.messages import Conversation, Messages, Prompt, as_messages, as_text
from ppo_gym.data.rows import Row
from ppo_gym.envs.dialogue import Dialogue
from ppo_gym.envs.info import ReplyInfo


@dataclass
class TextEpisode:
    row: Row
    columns: dict[str, object]  # the rest of the prompt's row
    dialogue: Dialogue | None
    tokens: list[int]  # all so far: the prompt, replies and answers
    shown: Conversation | None  # what the tokens before the newest reply render, in a template
    limit: int  # of len(tokens)
    seed: int  # episodes of one group have the same
    start_id: str
    reply: list[int] = field(default_factory=list)  # the newest, which may be under way
    turns: Messages = field(default_factory=list)  # replies and answers, as text
    waiting: bool = False  # the reply is complete, and has not had its answer or score
    ended: bool = False  # the newest reply stopped by itself, not for lack of tokens
    earned: float = 0.0  # by the newest reply, before the rewards have scored the episode
    is_complete: bool = False  # no turn follows, and it may be `waiting` for the rest of its group
    has_failed: bool = False  # a call of its dialogue failed, so it is left out
    done: bool = False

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

    @property
    def reply_count(self) -> int:
        return sum(turn["role"] == "assistant" for turn in self.turns)

    def completion(self) -> str | Messages:
        """In the form of the prompt: the last reply as text, or all that followed as messages."""
        if isinstance(self.prompt, str):
            return self.last_reply
        return [dict(turn) for turn in self.turns]

    def info(self) -> ReplyInfo:
        return ReplyInfo(
            prompt=_as_text(as_messages(self.prompt, "user")),
            completion=_as_text(self.turns),
            ended=self.ended,
            start_id=self.start_id,
        )


def _as_text(messages: Messages) -> str:
    if len(messages) == 1:
        return as_text(messages[0])
    return "\n".join(f"[{message['role']}] {as_text(message)}" for message in messages)
