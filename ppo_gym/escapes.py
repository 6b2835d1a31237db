"""Users' text stays text, and shows no secret, wherever it is written.

Each destination has its function here.
"""

import html
import json
import math
import re
import unicodedata

from ppo_gym.secrets import hidden

_JOINERS = "\u200c\u200d"  # invisible, and part of ordinary spelling and of emoji
_ODD_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029]")  # valid there, but commands or line ends


def for_terminal(text: str) -> str:
    """With an escape for each character that would command a terminal. Line feeds stay."""
    return "\n".join(map(for_one_line, hidden(text).split("\n")))


def for_one_line(text: str) -> str:
    """`for_terminal`, for a cell of a table: line feeds are escaped too."""
    text = hidden(text)
    if text.isprintable():
        return text
    return "".join(c if _is_harmless(c) else c.encode("unicode_escape").decode() for c in text)


def for_spreadsheet(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    text = for_terminal(text)
    return f"'{text}" if text != "-" and text.lstrip().startswith(tuple("=+-@")) else text


def for_markdown(text: object) -> str:
    """TensorBoard renders Markdown. Indented by four spaces, text stays text."""
    return "\n".join("    " + line for line in re.split(r"\r\n|\r|\n", hidden(str(text))))


def for_html(text: str) -> str:
    return html.escape(hidden(text))


def for_plot(text: str) -> str:
    """Matplotlib reads dollar signs as mathematics, and hides a label that starts with "_"."""
    return " " + for_terminal(text).replace("$", r"\$")


def for_json_line(row: dict[str, object]) -> str:
    """JSON has no NaN and no infinity, so they become null."""
    text = json.dumps(_plain(row), ensure_ascii=False)
    return _ODD_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def for_utf8(text: str) -> str:
    """A lone surrogate, which JSON and file names can hold, becomes a question mark."""
    return text.encode(errors="replace").decode()


def _is_harmless(character: str) -> bool:
    is_space = unicodedata.category(character) == "Zs"
    return character.isprintable() or is_space or character in _JOINERS


def _plain(value: object) -> object:
    if hasattr(value, "tolist"):  # an array or a tensor
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | None) else hidden(str(value))
