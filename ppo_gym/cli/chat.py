"""`ppo-gym chat`."""

import sys
from dataclasses import dataclass

from ppo_gym.cli.flags import REQUIRED, Group, parse
from ppo_gym.config.fields import Settings, setting
from ppo_gym.escapes import for_terminal

_DESCRIPTION = """\
Talk to a language model, a line at a time. A run replies as it did in training, with its system \
prompt, stops, temperature and tools. /clear forgets the conversation, and Ctrl-D ends it."""


@dataclass(frozen=True, kw_only=True)
class _Flags(Settings):
    source: str = setting(REQUIRED, metavar="RUN_DIR_OR_MODEL")
    """A run's folder, or a model: a name on huggingface.co, or a folder."""
    checkpoint: str = "last"
    """Of a run: last, best (by evaluation), start, or the number of an iteration."""
    system_prompt: str | None = None
    """In place of the run's."""
    max_new_tokens: int | None = None
    """The longest reply. None takes the run's, or 256."""
    deterministic: bool = False
    """Take the most likely token instead of sampling."""
    device: str = setting("auto", metavar="DEVICE")
    """A torch device."""
    trust_code: bool = False
    """Import the run's tools, which the model may then call."""


def run(args: list[str]) -> None:
    typed = parse("chat", args, _DESCRIPTION, [Group("chat", _Flags)], ["source"])

    from ppo_gym.api.chat import ChatSession

    session = ChatSession(**typed)
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip() == "/clear":
            session.clear()
        elif line.strip():
            print(for_terminal(session.say(line)), flush=True)
