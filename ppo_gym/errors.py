"""What we say when the user has something to fix."""

import difflib
import re
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ppo_gym.escapes import for_terminal
from ppo_gym.secrets import hidden

STEP_RULE = (
    "A step must give an observation of its space, one number as in float(reward), and two bools."
)
_OTHER_NAMES = {"lr": "learning_rate", "n_epochs": "update_epochs", "beta": "kl_coef"}
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class _Message(Exception):
    """It may quote anyone's text, and ends up in a terminal."""

    def __str__(self) -> str:
        return for_terminal(super().__str__())


class InputError(_Message, ValueError):
    """Bad input. The message names the cause and the way out, and needs no traceback."""


class RankError(ConnectionError):
    """Another of the processes that train together has stopped."""


class InputWarning(_Message, UserWarning):
    """Input that was usable only after a change, such as a prompt that had to be cut."""


class TrainingWarning(_Message, UserWarning):
    """The monitor has seen a sign that training is going wrong."""


def brief(error: BaseException) -> str:
    """The first line of another library's error, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0].rstrip('.')}" if lines else type(error).__name__


def excerpt(value: object, width: int = 80) -> str:
    """The `repr` of a user's value, short enough for a message."""
    text = hidden(repr(value))  # half a secret would no longer be recognised
    return text if len(text) <= width else text[: width - 3] + "..."


def in_users_code(error: BaseException) -> str | None:
    """The error with the last line of the user's own code that led to it, if there is one."""
    ours = Path(__file__).parent
    libraries = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
    not_theirs = [x.resolve() for x in (*libraries, ours, ours / "envs", ours / "agents")]
    place = None
    for frame in traceback.extract_tb(error.__traceback__):
        file = Path(frame.filename).resolve()
        is_library = "site-packages" in file.parts or any(map(file.is_relative_to, not_theirs))
        if file.is_file() and not is_library:
            place = f"{brief(error)} at line {frame.lineno} of {file}, in {frame.name}"
    return place


def explain_batching_error(error: Exception) -> None:
    """Raises if it was Gymnasium's vector env that failed, on what an env's step gave it."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if "numpy" not in x.filename]
    is_relayed = frames[-1].name == "_raise_if_errors"  # from the process of an async env
    if "gymnasium/vector/" in Path(frames[-1].filename).as_posix() and not is_relayed:
        raise InputError(
            f"The envs' steps cannot be batched ({brief(error)}). {STEP_RULE}"
        ) from error


def show_warnings_plainly() -> None:
    """For a command: ours come as one line, without the place in our source."""
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, InputWarning | TrainingWarning):
            from tqdm import tqdm

            tqdm.write(f"ppo-gym: warning: {message}", file=sys.stderr)  # above the progress bar
        else:
            show_others(for_terminal(_COLOUR.sub("", str(message))), category, *args, **kwargs)

    warnings.showwarning = show
    warnings.simplefilter("always", TrainingWarning)  # once a run, and there may be several


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def name_and_flag(name: str) -> str:
    """A setting's name in both spellings, for a message that scripts and commands share."""
    return f"{name} ({flag(name)})"


def nearest_name(typed: str, known: Collection[str]) -> str | None:
    typed = typed.lower()
    nearest = difflib.get_close_matches(_OTHER_NAMES.get(typed, typed), known, n=1)
    return nearest[0] if nearest else None
