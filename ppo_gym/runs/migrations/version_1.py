"""From format version 1 to 2."""

import os
from collections.abc import Callable
from itertools import product
from pathlib import Path

from ppo_gym.config.fields import Values
from ppo_gym.runs.inputs import paths_in


def record(stored: Values, run_dir: Path) -> Values:
    """It recorded neither where it was written, nor checksums of the files that it names."""
    location = _guess_location(stored, Path(os.path.abspath(run_dir)))
    return stored | {"format_version": 2, "location": location, "inputs": []}


def exported(stored: object, fingerprint: Callable[[], int | None]) -> object:
    """A stage's `exported.json` held the iteration alone, so any model in its folder will do."""
    if not isinstance(stored, int):
        return stored
    return {"iteration": stored, "files": [], "fingerprint": fingerprint()}


def _guess_location(config: Values, run_dir: Path) -> str | None:
    """Where a run stood that did not record it, if the end of a path that is gone is found in a
    folder above the run."""
    for path in map(Path, paths_in(config)):
        if path.is_absolute() and not os.path.exists(path):
            for old_root, new_root in product(reversed(path.parents), run_dir.parents[:-1]):
                if os.path.exists(new_root / path.relative_to(old_root)):
                    return str(old_root / run_dir.relative_to(new_root))
    return None
