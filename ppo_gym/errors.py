"""What we say when the user has something to fix."""

import sys
import warnings
from typing import Any


class InputError(ValueError):
    """Bad input. The message names the cause and the way out, and needs no traceback."""


class RankError(ConnectionError):
    """Another of the processes that train together has stopped."""


class InputWarning(UserWarning):
    """Input that was usable only after a change, such as a prompt that had to be cut."""


class TrainingWarning(UserWarning):
    """The monitor has seen a sign that training is going wrong."""


def brief(error: BaseException) -> str:
    """The first line of another library's error, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0].rstrip('.')}" if lines else type(error).__name__


def excerpt(value: object, width: int = 80) -> str:
    """The `repr` of a user's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= width else text[: width - 3] + "..."


def show_warnings_plainly() -> None:
    """For a command: ours come as one line, without the place in our source."""
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, InputWarning | TrainingWarning):
            from tqdm import tqdm

            tqdm.write(f"ppo-gym: warning: {message}", file=sys.stderr)  # above the progress bar
        else:
            show_others(message, category, *args, **kwargs)

    warnings.showwarning = show
    warnings.simplefilter("always", TrainingWarning)  # once a run, and there may be several
