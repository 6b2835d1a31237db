"""All that is known of older formats. Each is brought up to today's as it is read.

`version_1.py` and `version_2.py` each take that version to the next. `stage_data.py` and
`start_weights.py` make up for what the first two releases did not store.
"""

import json
from pathlib import Path

from ppo_gym.config.fields import Values
from ppo_gym.errors import InputError
from ppo_gym.runs.migrations import version_1, version_2

FORMAT_VERSION = 3


def check_version(stored: object, path: Path) -> None:
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path.parent} has format version {version}, and this ppo-gym reads up to "
            f"{FORMAT_VERSION}. Upgrade ppo-gym."
        )
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} is damaged or was not written by ppo-gym. Name the folder that training "
            "printed."
        )


def migrated_record(stored: Values, run_dir: Path) -> Values:
    """The contents of a `config.json`."""
    if stored["format_version"] == 1:
        stored = version_1.record(stored, run_dir)
    if stored["format_version"] == 2:
        stored = version_2.record(stored)
    return stored


def migrated_state(state: Values, run_dir: Path) -> Values:
    """The contents of a checkpoint's `state.json`, which versions 1 and 2 lay out alike."""
    if state["format_version"] >= FORMAT_VERSION or "ppo" not in state:
        return state
    stored = json.loads((run_dir / "config.json").read_bytes())
    return version_2.state(state, migrated_record(stored, run_dir))


def has_same_base(then: Values, now: Values) -> bool:
    """Whether two agents have equal frozen weights. The first two releases checked a sample."""
    name = "base_fingerprint" if "base_fingerprint" in then else "frozen_weights"
    return then.get(name) == now.get(name)
