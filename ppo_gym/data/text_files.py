"""Decodes a text file, whichever encoding and line ends it was saved with."""

import io
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from ppo_gym import limits
from ppo_gym.errors import InputError, InputWarning

# Given every encoding to choose from, chardet takes short Windows-1252 files for other code pages.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


class TextFile:
    """Read line by line, so that a large one is never in memory as text. May raise `OSError`."""

    def __init__(
        self, path: Path, suffix: str = "", open_bytes: Callable[[], BinaryIO] | None = None
    ) -> None:
        """`suffix` and `open_bytes` are for text that is packed inside the file at `path`."""
        import chardet  # here, so that a command that reads no file does not wait for it

        self.path, self.suffix = path, suffix or path.suffix.lower()
        self._open_bytes = open_bytes or (lambda: path.open("rb"))
        with self._open_bytes() as file:
            data = file.read()
        whole_file = max(1, len(data))  # chardet refuses a limit of 0
        detected = chardet.detect(data, max_bytes=whole_file, include_encodings=_ENCODINGS)
        if detected["encoding"] is None:
            raise self._not_text()
        self._encoding = detected["encoding"]
        # Other code pages and damaged UTF-8 often decode as Windows-1252 too, to the wrong letters.
        self._is_doubtful = self._encoding == "Windows-1252" and not data.isascii()

    def __iter__(self) -> Iterator[str]:
        """Every line, with `\\n` for its end."""
        try:
            with io.TextIOWrapper(self._open_bytes(), self._encoding) as file:
                for line in file:
                    if "\0" in line:
                        raise self._not_text()
                    # Each of several joined files had a byte-order mark, and DOS marks the end.
                    yield line.removeprefix("\ufeff").removesuffix("\x1a")
        except UnicodeError as error:
            raise self._not_text() from error
        if self._is_doubtful:
            self._is_doubtful = False
            message = (
                f"{self.path} is not valid UTF-8, so it was read as Windows-1252. If it is in "
                "another encoding or is damaged, its letters are now wrong: save it as UTF-8."
            )
            warnings.warn(message, InputWarning, stacklevel=1)

    def read(self) -> str:
        return "".join(self)

    def filled_lines(self) -> Iterator[tuple[int, str]]:
        """The lines that are not blank, with their numbers and without their ends."""
        for number, line in enumerate(self, 1):
            line = line.removesuffix("\n")
            if len(line) > limits.LINE.most:
                subject = f"Line {number} of {self.path} has"
                limits.LINE.check(len(line), subject, "Put one prompt on each line.")
            if line and not line.isspace():
                yield number, line

    def _not_text(self) -> InputError:
        return InputError(
            f"{self.path} cannot be read as text: it is binary, damaged or in an unknown encoding. "
            "Save it as UTF-8 text."
        )
