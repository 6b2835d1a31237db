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
_MIN_CONFIDENCE = 0.04


class TextFile:
    """A text file that is decoded line by line, to save memory. May raise `OSError`."""

    def __init__(
        self,
        path: Path,
        suffix: str = "",
        open_bytes: Callable[[], BinaryIO] | None = None,
        options: ReadOptions = DEFAULTS,
    ) -> None:
        """`suffix` and `open_bytes` are for text inside a compressed file or a workbook."""
        self.path, self.suffix = path, suffix or path.suffix.lower()
        self._open_bytes = open_bytes or (lambda: path.open("rb"))
        self._options = options
        self._is_guess = False
        self._encoding = options.encoding or self._detect_encoding()

    def __iter__(self) -> Iterator[str]:
        """Every line, with `\\n` for its end."""
        try:
            with io.TextIOWrapper(self._open_bytes(), self._encoding) as file:
                for line in file:
                    if "\0" in line:
                        raise self._decoding_error()
                    # Concatenated files each have a byte-order mark, and DOS files end in ^Z.
                    yield line.removeprefix("\ufeff").removesuffix("\x1a")
        except UnicodeError as error:
            raise self._decoding_error() from error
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
        """Yields (line number, line) for each non-blank line, without its line end."""
        for number, line in enumerate(self, 1):
            line = line.removesuffix("\n")
            if len(line) > limits.LINE.most:
                subject = f"Line {number} of {self.path} has"
                limits.LINE.check(len(line), subject, "Put one prompt on each line.")
            if line and not line.isspace():
                yield number, line

    def _detect_encoding(self) -> str:
        import chardet  # imported late, to keep commands that read no file fast

        with self._open_bytes() as file:
            data = file.read()
        whole_file = max(1, len(data))  # chardet refuses a limit of 0
        candidates = version_1.ENCODINGS if self._options.version == 1 else _ENCODINGS
        found = chardet.detect(data, max_bytes=whole_file, include_encodings=candidates)
        encoding = found["encoding"]
        if encoding is None or (encoding not in _LATIN and found["confidence"] < _MIN_CONFIDENCE):
            raise self._decoding_error()
        self._is_guess = not (data.isascii() or encoding.lower().startswith("utf"))
        if self._is_guess and self._options.version > 1 and _is_damaged_utf8(data):
            raise self._decoding_error()
        return encoding

    def _decoding_error(self) -> InputError:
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
    """Whether it is UTF-8 with a few bad bytes. A code page would garble all its valid letters."""
    text = data.decode(errors="replace")
    bad = text.count("\ufffd")
    return len(text) - len(text.encode("ascii", "ignore")) - bad > 4 * bad
