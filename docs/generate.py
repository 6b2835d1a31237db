"""Writes what follows from other files: the tables of settings.md, and the tutorial's notebook.

python docs/generate.py          after a change to a setting or to the tutorial's text
python docs/generate.py --run    also runs the tutorial, for its output and its figure
"""

import argparse
import base64
import contextlib
import io
import json
import re
import shutil
import tempfile
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Literal, get_args, get_origin

from ppo_gym.cli.flags import ConfigFile, meaning
from ppo_gym.cli.stages import Output
from ppo_gym.cli.topics import by_topic
from ppo_gym.config.fields import alternatives
from ppo_gym.config.spec import FOR_CONTROL, FOR_TEXT, SHARED, flags_of
from ppo_gym.config.stages import STAGES
from ppo_gym.errors import flag

DOCS = Path(__file__).resolve().parent
FIGURE = "images/tutorial_episode.png"
CELL = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.M | re.S)
HEADER = "| flag | default | meaning |\n|---|---|---|"


def settings_page():
    lines = []
    groups = by_topic([ConfigFile, *SHARED, *FOR_CONTROL, *FOR_TEXT])
    for title, own in groupby(groups, attrgetter("title")):
        lines += [f"\n### {title[0].upper()}{title[1:]}\n", HEADER]
        for group in own:
            flags = filter(group.only, flags_of(group.settings).values())
            lines += [f"{row_of(group.settings, declared)} |" for declared in flags]
    lines += ["\n### `sft`, `reward-model` and `dpo`\n", HEADER]
    kinds = [Output, *STAGES.values()]
    for name, declared in flags_of(*kinds).items():
        stages = [stage for stage, kind in STAGES.items() if name in kind.declared()]
        only = f" For {' and '.join(stages)}." if 0 < len(stages) < len(STAGES) else ""
        lines.append(f"{row_of(next(x for x in kinds if name in flags_of(x)), declared)}{only} |")
    page = (DOCS / "settings.md").read_text("utf-8")
    before, _, after = re.split(r"(?<=generate.py -->\n)(.*)(?=<!-- end)", page, flags=re.S)
    return before + "\n".join(lines) + "\n\n" + after


def row_of(kind, declared):
    literals = [x for x in alternatives(declared.type) if get_origin(x) is Literal]
    is_choice = literals and int not in alternatives(declared.type)
    choices = f"One of {', '.join(get_args(literals[0]))}. " if is_choice else ""
    default = declared.default
    if isinstance(default, tuple):
        default = " ".join(map(str, default)) or None
    text = meaning(kind, declared.name).replace("|", "\\|").replace("<", "&lt;")
    typed = "ENV_ID" if declared.name == "env_id" else flag(declared.name)
    return f"| `{typed}` | {default} | {choices}{text}"


def run_tutorial():
    """Puts what each cell prints below it."""
    page, names = DOCS / "tutorial.md", {}

    def with_output(cell):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(cell[1], names)
        output = f"\n```text\n{printed.getvalue()}```\n" if printed.getvalue() else ""
        return f"```python\n{cell[1]}```\n{output}"

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        page.write_text(CELL.sub(with_output, page.read_text("utf-8")), "utf-8")
        shutil.copy("episode.png", DOCS / FIGURE)


def notebook():
    parts, cells = CELL.split((DOCS / "tutorial.md").read_text("utf-8")), []

    def add(kind, source, **more):
        cell = {"cell_type": kind, "id": f"cell-{len(cells)}", "metadata": {}, **more}
        cells.append(cell | {"source": source.strip().splitlines(keepends=True)})

    for count, first in enumerate(range(0, len(parts), 3), 1):
        text, *cell = parts[first : first + 3]
        text = text.replace("It is also a\n[notebook](tutorial.ipynb). ", "")
        if text := re.sub(rf"!\[.*\]\({FIGURE}\)", "", text).strip():  # it is a cell's output
            add("markdown", text)
        if cell:
            add("code", cell[0], execution_count=count, outputs=outputs_of(*cell))
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    whole = {"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(whole, indent=1, ensure_ascii=False) + "\n"


def outputs_of(code, printed):
    if "savefig" in code:
        picture = base64.b64encode((DOCS / FIGURE).read_bytes()).decode()
        return [{"output_type": "display_data", "data": {"image/png": picture}, "metadata": {}}]
    if printed:
        return [{"output_type": "stream", "name": "stdout", "text": printed.splitlines(True)}]
    return []


PAGES = {"settings.md": settings_page, "tutorial.ipynb": notebook}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--run", action="store_true", help="run the tutorial for its output")
    if parser.parse_args().run:
        run_tutorial()
    for name, make in PAGES.items():
        (DOCS / name).write_text(make(), "utf-8")
