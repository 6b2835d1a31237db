"""Refuses data whose meaning depends on a column that training would ignore."""

import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from numbers import Real

from ppo_gym.data.chat.messages import Prompt
from ppo_gym.data.columns import Columns, cells_of, normalized_name, shown_names
from ppo_gym.data.layouts import Layout, is_media
from ppo_gym.errors import InputError, InputWarning, excerpt

_ROWS_SAMPLED = 1000
_LABEL_COLUMNS = ("label", "kto_tag", "correct", "is_correct", "weight")
_NEGATIVE_LABEL = re.compile(
    r"false|0(\.0)?|-1(\.0)?|no|bad|wrong|incorrect|negative|rejected|undesirable"
)

Texts = list[str]  # a row's message texts, from the system prompt to the last reply


def check_shown(
    column: str, cells: Sequence[object], rows: Iterable[Texts], name: str, way_out: str
) -> None:
    """Refuses a column that the model is not shown, unless its text is in the row's messages."""
    for number, (cell, texts) in enumerate(zip(cells_of(cells), rows, strict=True), 1):
        if all(any(part in text for text in texts) for part in _texts_in(cell)):
            continue
        remedy = "Only text can be trained on." if is_media(column) else "Put it into the prompt."
        raise InputError(
            f'Record {number} of {name} has {excerpt(cell, 40)} under "{column}", which the model '
            f"would not be shown. {remedy} {way_out}"
        )


def check_text_only(parts: Iterable[Prompt], where: str) -> None:
    """Refuses messages with media keys, such as Ollama's "images"."""
    messages = (message for part in parts if isinstance(part, list) for message in part)
    if key := next((key for x in messages for key in x if is_media(key) and x[key]), None):
        raise InputError(f'{where} has a message with "{key}". Only text can be trained on.')


def check_unused_columns(columns: Columns, layout: Layout, rows: list[Texts], name: str) -> None:
    """Refuses or warns of the columns of demonstrations or pairs that the layout leaves out."""
    lettered = [key for key in columns if normalized_name(key) in ("a", "b", "c", "d")]
    options = [key for key in lettered if key not in layout.columns and len(lettered) > 1]
    for column in (*layout.unshown, *options):
        way_out = "If no reply depends on it, remove or rename the column."
        prompts = (x[: -len(layout.completions)] if layout.prompt else x for x in rows)
        check_shown(column, columns[column], prompts, name, way_out)
    unused = [key for key in columns if key not in (*layout.columns, *layout.unshown, *options)]
    for column in unused:
        if len(layout.completions) == 1 and normalized_name(column) in _LABEL_COLUMNS:
            _check_no_negative_labels(column, columns[column], layout, name)
    with_text = [key for key in unused if _has_text(key, columns[key])]
    if with_text and len(layout.completions) == 2 and not layout.prompt and _lack_prompts(rows):
        raise InputError(
            f"The pairs of {name} have no prompt (other columns: {shown_names(with_text)}). Name "
            "it with --prompt-column or, if there is none, remove those columns."
        )
    if with_text:
        message = f"These columns of {name} are left out of training: {shown_names(with_text)}."
        warnings.warn(message, InputWarning, stacklevel=1)


def _check_no_negative_labels(
    column: str, cells: Sequence[object], layout: Layout, name: str
) -> None:
    """Refuses rows that a label marks as bad, because SFT would imitate them too."""
    is_document = not layout.prompt and normalized_name(layout.completions[0]) == "text"
    for number, cell in enumerate(cells_of(cells), 1):
        word = normalized_name(cell)
        # Beside a document, a label such as 0 is a class and not a rating.
        if word == "false" or (_NEGATIVE_LABEL.fullmatch(word) and not is_document):
            raise InputError(
                f'Record {number} of {name} has {excerpt(cell)} under "{column}", and sft learns '
                "every row. Remove the bad rows or, if that is no verdict, rename the column."
            )


def _lack_prompts(rows: list[Texts]) -> bool:
    """Whether most pairs are two bare replies, which do not begin with the same two words."""
    starts = (x[-2].split()[:2] == x[-1].split()[:2] for x in rows if not any(x[:-2]))
    return sum(not is_shared for is_shared in starts) > len(rows) / 2


def _texts_in(cell: object) -> Iterator[str]:
    if isinstance(cell, Mapping):
        cell = [part for key, part in cell.items() if key not in ("role", "from")]
    if isinstance(cell, list | tuple):
        for part in cell:
            yield from _texts_in(part)
    elif not (cell is None or (isinstance(cell, float) and math.isnan(cell))):  # pandas' empty cell
        text = str(cell).strip()
        yield "" if text in ("[]", "{}") else text  # as a table spells an empty list


def _has_text(name: str, column: Sequence[object]) -> bool:
    if re.search(r"(^|_)(id|idx|index|label)$", normalized_name(name)):
        return False
    cells = islice(cells_of(column), _ROWS_SAMPLED)
    words = (str(cell) for cell in cells if not isinstance(cell, Real | None))
    return any(re.search(r"[^\W\d_]", text) for text in words)
