"""The state of one text episode, and how it reads to a reward and to a person."""

from dataclasses import dataclass, field
from typing import Any

from ppo_gym.data.prompts import Prompt
from ppo_gym.envs.codec import Messages
from ppo_gym.envs.dialogue import Dialogue


@dataclass
class TextEpisode:
    prompt: Prompt
    columns: dict[str, Any]
    dialogue: Dialogue | None
    tokens: list[int]  # all so far: the prompt, replies and answers
    limit: int  # of len(tokens)
    reply: list[int] = field(default_factory=list)  # the newest, which may be under way
    turns: Messages = field(default_factory=list)  # replies and answers, as text
    waiting: bool = False  # the reply is complete, and has not had its answer or score
    ended: bool = False  # the newest reply stopped by itself, not for lack of tokens
    done: bool = False

    @property
    def last_reply(self) -> str:
        return self.turns[-1]["content"]

    def completion(self) -> str | Messages:
        """In the form of the prompt: the last reply as text, or all that followed as messages."""
        return self.last_reply if isinstance(self.prompt, str) else [dict(t) for t in self.turns]

    def info(self) -> dict[str, Any]:
        return {
            "prompt": self.prompt if isinstance(self.prompt, str) else _as_text(self.prompt),
            "completion": _as_text(self.turns),
            "ended": self.ended,
        }


def _as_text(messages: Messages) -> str:
    if len(messages) == 1:
        return messages[0]["content"]
    return "\n".join(f"[{message['role']}] {message['content']}" for message in messages)
