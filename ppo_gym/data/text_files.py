"""Decodes a text file, whichever encoding and line ends it was saved with."""

import io
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from ppo_gym import limits
from ppo_gym.data import version_1
from ppo_gym.data.options import DEFAULTS, ReadOptions
from ppo_gym.errors import InputError, InputWarning

# Given every encoding to choose from, chardet takes short Windows-1252 files for other code pages.
_ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp932", "gb18030", "cp949", "big5"),
]
# Text in Latin letters is mostly ASCII, so chardet's confidence is low even where it is right.
_LATIN = ("Windows-1250", "Windows-1252", "Windows-1254")
_LEAST_CONFIDENCE = 0.04


class TextFile:
    """Read line by line, so that a large one is never in memory as text. May raise `OSError`."""

    def __init__(
        self,
        path: Path,
        suffix: str = "",
        open_bytes: Callable[[], BinaryIO] | None = None,
        options: ReadOptions = DEFAULTS,
    ) -> None:
        """`suffix` and `open_bytes` are for text that is packed inside the file at `path`."""
        self.path, self.suffix = path, suffix or path.suffix.lower()
        self._open_bytes = open_bytes or (lambda: path.open("rb"))
        self._options = options
        self._is_guess = False
        self._encoding = options.encoding or self._detect()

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
        if self._is_guess:
            self._is_guess = False
            message = (
                f"{self.path} is not UTF-8, and was read as {self._encoding}. To name another "
                "encoding, use --encoding."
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

    def _detect(self) -> str:
        import chardet  # here, so that a command that reads no file does not wait for it

        with self._open_bytes() as file:
            data = file.read()
        whole_file = max(1, len(data))  # chardet refuses a limit of 0
        among = version_1.ENCODINGS if self._options.version == 1 else _ENCODINGS
        found = chardet.detect(data, max_bytes=whole_file, include_encodings=among)
        encoding = found["encoding"]
        if encoding is None or (encoding not in _LATIN and found["confidence"] < _LEAST_CONFIDENCE):
            raise self._not_text()
        self._is_guess = not (data.isascii() or encoding.lower().startswith("utf"))
        if self._is_guess and self._options.version > 1 and _is_damaged_utf8(data):
            raise self._not_text()
        return encoding

    def _not_text(self) -> InputError:
        if named := self._options.encoding:
            return InputError(
                f"{self.path} cannot be read as text in {named}. Name its own encoding with "
                "--encoding, or leave that out."
            )
        return InputError(
            f"{self.path} cannot be read as text: it is binary, damaged or in an unknown encoding. "
            "Save it as UTF-8 text or, for a data file, name its encoding with --encoding."
        )


def _is_damaged_utf8(data: bytes) -> bool:
    """As a code page, all its good letters would be wrong for the sake of a few bad bytes."""
    text = data.decode(errors="replace")
    bad = text.count("\ufffd")
    return len(text) - len(text.encode("ascii", "ignore")) - bad > 4 * bad
