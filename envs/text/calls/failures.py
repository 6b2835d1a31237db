"""What a failed call says of its cause."""

import re
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ppo_gym.errors import brief

# Clients share no base class for these, but they do share the words.
_OUTAGES = re.compile(
    r"Connect(ion|or)?(Error|Timeout)|RateLimit|RemoteProtocolError|ServerDisconnected|ReadError"
    r"|RetryError|ChunkedEncodingError|IncompleteRead"
)
_MAIN_THREAD_ONLY = re.compile(r"only works in main thread|support threaded environment")


@dataclass(frozen=True)
class Failure:
    """Stands for the result of a call that raised or ran out of time."""

    error: BaseException | None  # None if it ran out of time
    goes_on: bool = False  # in a thread that has not stopped yet

    @property
    def is_outage(self) -> bool:
        """A service cannot be reached, is overloaded or broken, or has refused our key."""
        error = self.error
        while error is not None and not _is_outage(error):
            # With a ValueError, a tool says that the model is at fault.
            error = None if isinstance(error, ValueError) else error.__cause__
        return error is not None

    @property
    def is_in_wrong_thread(self) -> bool:
        said = str(self.error)
        return bool(_MAIN_THREAD_ONLY.search(said)) or "created in thread id" in said

    @property
    def is_time_out(self) -> bool:
        """Ours, or one that the function has set itself."""
        return self.error is None or _has_name(re.compile("Timeout"), self.error)

    @property
    def needs_main_thread(self) -> bool:
        """It has used a signal, or a connection of sqlite's that the main thread opened."""
        if not isinstance(self.error, Exception):
            return False
        opened_there = f"created in thread id {threading.main_thread().ident} "
        return bool(_MAIN_THREAD_ONLY.search(str(self.error))) or opened_there in str(self.error)

    @property
    def retry_after(self) -> float:
        """The seconds that an HTTP error asks its client to wait."""
        # requests and httpx have a response, and urllib's error is one.
        response = getattr(self.error, "response", self.error)
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            return float(response.headers["Retry-After"])  # type: ignore[union-attr]
        return 0.0


def where_raised(error: BaseException) -> str:
    """The error with its line in the user's code, which stands in for a traceback."""
    our_folder = Path(__file__).parents[2].resolve()
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = Path(frame.f_code.co_filename)
        if not file.resolve().is_relative_to(our_folder):
            return f"{brief(error)} at line {line} of {file.name}"
    return brief(error)


def _is_outage(error: BaseException) -> bool:
    if _has_name(_OUTAGES, error) or isinstance(getattr(error, "reason", None), OSError):
        return True
    holders = error, getattr(error, "response", None)
    codes = [getattr(x, name, None) for x in holders for name in ("status_code", "status")]
    return any(isinstance(x, int) and (x in (401, 429) or 500 <= x < 600) for x in codes)


def _has_name(pattern: re.Pattern[str], error: object) -> bool:
    return any(pattern.search(kind.__name__) for kind in type(error).__mro__)
