"""Decodes a text file, whichever encoding and line ends it was saved with."""

import codecs
import warnings
from collections.abc import Iterator
from pathlib import Path

from ppo_gym.errors import InputError, InputWarning

LONGEST_LINE = 1_000_000  # characters
_BOMS = {  # UTF-32's begin with UTF-16's, so they come first
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}


def read_text(path: Path) -> str:
    data = path.read_bytes()
    encoding = _encoding_of(path, data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"Line {line} of {path} is not valid {encoding} like the rest. Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as UTF-8 text.")
    if encoding == "cp1252":
        message = f"{path} is not UTF-8, so it was read as Windows-1252."
        warnings.warn(message, InputWarning, stacklevel=1)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\n\ufeff", "\n").removesuffix("\x1a")  # joined files; DOS's end mark


def _encoding_of(path: Path, data: bytes) -> str:
    for marks, encoding in _BOMS.items():
        if data.startswith(marks):
            return encoding
    start = data[:4096]
    if start.count(0) > len(start) // 4 and start[::2].count(0) != start[1::2].count(0):
        return "utf-16-be" if start[::2].count(0) > start[1::2].count(0) else "utf-16-le"
    try:
        data.decode()
    except UnicodeDecodeError:
        # Some valid UTF-8 beyond ASCII means a damaged UTF-8 file, which another encoding garbles.
        return "cp1252" if data.decode(errors="ignore").isascii() else "utf-8"
    return "utf-8"


def lines_of(path: Path, text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) > LONGEST_LINE:
            raise InputError(
                f"Line {number} of {path} has {len(line):,} characters, and the limit is "
                f"{LONGEST_LINE:,}. Put one prompt on each line."
            )
        if line and not line.isspace():
            yield number, line
