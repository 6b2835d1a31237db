"""Decodes a text file, whichever encoding and line ends it was saved with."""

import warnings
from collections.abc import Iterator
from pathlib import Path

from ppo_gym.errors import InputError, InputWarning

LONGEST_LINE = 1_000_000  # characters

# Given every encoding to choose from, chardet takes short Windows-1252 files for other code pages.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def read_text(path: Path) -> str:
    """The file's text, with `\\n` for every line end. Raises `OSError` if it cannot be opened."""
    import chardet  # here, so that a command that reads no file does not wait for it

    data = path.read_bytes()
    whole_file = max(1, len(data))  # chardet refuses a limit of 0
    detected = chardet.detect(data, max_bytes=whole_file, include_encodings=_ENCODINGS)
    encoding = detected["encoding"]
    if encoding is None:
        raise _not_text(path)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise _not_text(path) from error
    if "\0" in text:
        raise _not_text(path)
    # Other code pages and damaged UTF-8 often decode as Windows-1252 too, to the wrong letters.
    if encoding == "Windows-1252" and not text.isascii():
        message = (
            f"{path} is not valid UTF-8, so it was read as Windows-1252. If it is in another "
            "encoding or is damaged, its letters are now wrong: save it as UTF-8."
        )
        warnings.warn(message, InputWarning, stacklevel=1)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace("\n\ufeff", "\n")  # each of several joined files had a byte-order mark
    return text.removesuffix("\x1a")  # DOS's end-of-file mark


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


def _not_text(path: Path) -> InputError:
    return InputError(
        f"{path} cannot be read as text: it is binary, damaged or in an unknown encoding. Save "
        "it as UTF-8 text."
    )
