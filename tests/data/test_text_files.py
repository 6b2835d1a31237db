import codecs
import gzip
from pathlib import Path

import pytest

from ppo_gym import InputError, InputWarning
from ppo_gym.data.text_files import TextFile

pytestmark = pytest.mark.filterwarnings("error::ppo_gym.errors.InputWarning")


def read(data):
    Path("p.txt").write_bytes(data)
    return TextFile(Path("p.txt")).read()


@pytest.mark.parametrize("text", ["", "a", "2×3=?", "é", "你好\n", "one page\fthe next"])  # noqa: RUF001
def test_utf8_is_read_as_it_is_without_a_warning(text):
    assert read(text.encode()) == text


def test_the_whole_file_decides_the_encoding():
    text = "plain line\n" * 50_000 + "café\n"
    assert read(text.encode()) == text


def test_windows_1252_is_read_with_a_warning():
    with pytest.warns(InputWarning, match=r"p\.txt .* read as Windows-1252"):
        assert read("Un café, “noir”.\n".encode("cp1252")) == "Un café, “noir”.\n"


def test_joined_files_lose_their_marks():
    first, second = "café\r\n".encode("utf-8-sig"), "thé\r\n".encode("utf-8-sig")
    assert read(first + second + b"\x1a") == "café\nthé\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("text", ["Café, or “tea”?\n", "Привет\n", "你好世界\n"])
def test_a_damaged_byte_is_refused_or_warned_of_wherever_it_is(text, encoding):
    data = (text * 2).encode(encoding)
    for place in range(len(data)):
        with pytest.raises((InputError, InputWarning), match=r"p\.txt"):
            read(data[:place] + b"\xff" + data[place + 1 :])


@pytest.mark.parametrize(
    "data",
    [
        b"PK\3\4" + b"x" * 40 + b"\0",
        gzip.compress(b"prompt\n" * 50, mtime=0),
        bytes(range(256)),
        b"mostly text\n" * 20 + b"\0",
        codecs.BOM_UTF16_LE + b"a",
        "é\n".encode() + b"\xe9",
    ],
    ids=["zip", "gzip", "every byte", "one zero", "cut UTF-16", "cut UTF-8"],
)
def test_what_is_not_text_is_refused_by_name(data):
    with pytest.raises(InputError, match=r"p\.txt cannot be read as text"):
        read(data)
