import codecs
import gzip
from pathlib import Path

import pytest

from ppo_gym import InputError, InputWarning
from ppo_gym.data.options import ReadOptions
from ppo_gym.data.text_files import TextFile

pytestmark = pytest.mark.filterwarnings("error::ppo_gym.errors.InputWarning")


def read(data, encoding=None):
    Path("p.txt").write_bytes(data)
    return TextFile(Path("p.txt"), options=ReadOptions(encoding)).read()


@pytest.mark.parametrize("text", ["", "a", "2×3=?", "é", "你好\n", "one page\fthe next"])  # noqa: RUF001
def test_utf8_is_read_as_it_is_without_a_warning(text):
    assert read(text.encode()) == text


def test_the_whole_file_decides_the_encoding():
    text = "plain line\n" * 50_000 + "café\n"
    assert read(text.encode()) == text


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Un café, “noir”.\n"),
        ("cp1252", "Où est la gare ? Merci à vous.\n"),
        ("cp1250", "Kde je nádraží? Děkuji za pomoc, příteli.\n"),
        ("cp1251", "Сколько будет дважды два?\n"),
        ("cp1253", "Πού είναι το ξενοδοχείο;\n"),
        ("gbk", "法国的首都是哪里\n"),
        ("cp932", "今日はいい天気ですね。\n"),
        ("cp949", "기차역이 어디에 있습니까?\n"),
    ],
)
def test_a_code_page_is_detected_and_named(encoding, text):
    with pytest.warns(InputWarning, match=r"p\.txt is not UTF-8, and was read as"):
        assert read(text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("encoding", "text"), [("koi8-r", "Где вокзал?"), ("cp1256", "أين المحطة")]
)
def test_another_code_page_is_refused_until_it_is_named(encoding, text):
    with pytest.raises(InputError, match="--encoding"):
        read(text.encode(encoding))
    assert read(text.encode(encoding), encoding) == text


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("klingon", "no text encoding"), ("zip", "no text encoding"), ("utf-8", "as text in utf-8")],
)
def test_a_wrong_encoding_is_refused(encoding, message):
    with pytest.raises(InputError, match=message):
        read(b"caf\xe9 noir", encoding)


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


def test_one_damaged_byte_does_not_turn_a_utf8_file_into_a_code_page():
    with pytest.raises(InputError, match="damaged"):
        read("Où est le café ?\n".encode() * 200 + b"caf\xe9\n")
