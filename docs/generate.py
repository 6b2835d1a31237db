"""Writes the pages that follow from other files: python docs/generate.py"""

import json
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

from ppo_gym.cli.flags import ConfigFile, meaning
from ppo_gym.cli.stages import Output
from ppo_gym.config.fields import alternatives
from ppo_gym.config.spec import FOR_CONTROL, FOR_TEXT, SHARED, flags_of
from ppo_gym.config.stages import STAGES
from ppo_gym.errors import flag

DOCS = Path(__file__).parent
SECTIONS = {
    "Any run": [ConfigFile, *SHARED],
    "Control tasks": FOR_CONTROL,
    "Text tasks": FOR_TEXT,
    "`sft`, `reward-model` and `dpo`": [Output, *STAGES.values()],
}
INTRODUCTION = """\
# Every setting

Each flag is also a keyword and a key of a config file, with underscores. A switch has an opposite,
such as `--no-anneal-lr`. These are the plain defaults, which [an agent, a preset or a
recipe](settings-and-api.md#settings) may override. `ppo-gym train ENV_ID --help` shows them as they
are for that env. `python docs/generate.py` writes this page from the dataclasses.
"""


def settings_page():
    lines, shared = [INTRODUCTION], set()
    for title, kinds in SECTIONS.items():
        rows = {}
        for kind in kinds:
            for name, row in rows_of(kind):
                if title.startswith("`sft`") or name not in shared:
                    rows.setdefault(name, row)
        shared = shared or set(rows)
        lines += [f"## {title}\n", "| flag | default | meaning |", "|---|---|---|"]
        for name, row in rows.items():
            stages = [stage for stage, kind in STAGES.items() if name in kind.declared()]
            is_of_some = "sft" in title and 0 < len(stages) < len(STAGES)
            lines.append(f"{row} For {' and '.join(stages)}. |" if is_of_some else f"{row} |")
        lines.append("")
    return "\n".join(lines)


def rows_of(kind):
    for declared in flags_of(kind).values():
        literals = [x for x in alternatives(declared.type) if get_origin(x) is Literal]
        is_choice = literals and int not in alternatives(declared.type)
        choices = f" {{{','.join(get_args(literals[0]))}}}" if is_choice else ""
        default = declared.default
        if isinstance(default, tuple):
            default = " ".join(map(str, default)) or None
        text = meaning(kind, declared.name).replace("|", "\\|").replace("<", "\\<")
        typed = "ENV_ID" if declared.name == "env_id" else flag(declared.name)
        yield declared.name, f"| `{typed}{choices}` | {default} | {text}"


def notebook():
    parts = re.split(r"^```(?:python)?\n", (DOCS / "tutorial.md").read_text("utf-8"), flags=re.M)
    cells = []
    for i, part in enumerate(parts):
        cell = {"cell_type": "markdown", "id": f"cell-{i}", "metadata": {}}
        if i % 2:
            cell |= {"cell_type": "code", "execution_count": None, "outputs": []}
        if part.strip():
            cells.append(cell | {"source": part.strip().splitlines(keepends=True)})
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    whole = {"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(whole, indent=1, ensure_ascii=False) + "\n"


PAGES = {"settings.md": settings_page, "tutorial.ipynb": notebook}

if __name__ == "__main__":
    for name, make in PAGES.items():
        (DOCS / name).write_text(make(), "utf-8")
