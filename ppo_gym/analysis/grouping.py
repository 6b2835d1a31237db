"""Groups the runs that are repeats of one experiment over seeds, and says how the groups differ."""

import json
import os
import re
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ppo_gym.config.fields import Values
from ppo_gym.runs.history import CLOCK, History

# Any run may have these, or lack them.
_OPTIONAL = (
    "changes",
    "init_from",
    "stop_at_return",
    "unfinished",
    "bonus",
    "auxiliary_loss",
    "optimizer",
    "reference",
)


@dataclass(frozen=True)
class Group:
    settings: Values
    """Those in which the groups differ."""
    runs: list[History]

    def label(self, beside: list["Group"]) -> str:
        """The settings in which it differs from those."""
        names = _differing([group.settings for group in beside])
        named = ", ".join(f"{name}={shown(self.settings[name])}" for name in names)
        return named or str(self.runs[0].settings.get("env_id") or self.runs[0].path)

    def runs_with(self, tag: str) -> list[History]:
        return [run for run in self.runs if tag in run.curves]


def shown(value: object) -> str:
    """A run records a file by its whole path, and people name it from the working folder."""
    here = re.escape(os.path.join(Path.cwd(), ""))
    return re.sub(rf"""(?<![^\s'"=]){here}""", "", str(value))


def group_runs(runs: list[History]) -> tuple[list[Group], list[str]]:
    """The groups, and notes on the runs that were not pooled though they seem alike."""
    notes: list[str] = []
    runs = [x for same in _by(_clock, runs) for x in _without_duplicates(same, notes)]
    groups = []
    for alike in _by(lambda run: _as_text(run.settings | run.details), runs):
        seeds = _by(lambda run: _as_text(run.seed), alike)
        distinct = [run for same in seeds for run in _without_duplicates(same, notes)]
        for repeats in _each_seed_once([run for run in alike if run in distinct], notes):
            groups += _by(lambda run: run.is_finished or -run.steps, repeats)
    return _labelled(groups), notes


def _without_duplicates(runs: list[History], notes: list[str]) -> list[History]:
    """A copy of a run, or its seed trained again to the same numbers, is no new sample."""
    kept: list[History] = []
    for run in sorted(runs, key=lambda run: -run.steps):
        if longer := next((other for other in kept if _retraces(run, other)), None):
            notes.append(
                f"{run.path} has the curves of {longer.path}, and is counted with it once."
            )
        else:
            kept.append(run)
    return kept


def _retraces(run: History, longer: History) -> bool:
    tags = [x for x in run.curves if x.startswith(("losses/", "charts/episodic"))]
    return bool(tags) and all(
        tag in longer.curves
        and np.array_equal(
            values := run.curves[tag].values, longer.curves[tag].values[: len(values)]
        )
        for tag in tags
    )


def _each_seed_once(runs: list[History], notes: list[str]) -> list[list[History]]:
    """One seed with two results shows a difference that the runs did not record. Only their
    folders can then tell which belong together."""
    twice = [same for same in _by(lambda run: _as_text(run.seed), runs) if len(same) > 1]
    if not twice:
        return [runs]
    notes.append(
        f"{twice[0][0].path} and {twice[0][1].path} record the same settings and seed, and yet "
        "differ. Runs like them are pooled only within a folder that has each seed once."
    )
    groups = []
    for together in _by(lambda run: run.path.absolute().parent, runs):
        is_clear = len({_as_text(run.seed) for run in together}) == len(together)
        groups += [together] if is_clear else [[run] for run in together]
    return groups


def _labelled(groups: list[list[History]]) -> list[Group]:
    """With the settings that differ, and with just the details that tell the rest apart."""
    shown = [runs[0].settings | _progress(runs[0]) for runs in groups]
    names = _differing(shown)
    labels = [{name: one.get(name, "-") for name in names} for one in shown]
    details = [runs[0].details for runs in groups]
    common = [name for name in details[0] if all(name in one for one in details)]
    # A number says more than a checksum.
    candidates = sorted(common, key=lambda name: "#" in str(details[0][name]))
    needs_folder = False
    for name in candidates:
        longer = [x | {name: one[name]} for x, one in zip(labels, details, strict=True)]
        if _count(longer) > _count(labels):
            labels, needs_folder = longer, needs_folder or "#" in str(details[0][name])
    if needs_folder or _count(labels) < len(labels):
        labels = [x | {"folder": _folder(runs)} for x, runs in zip(labels, groups, strict=True)]
    return list(map(Group, labels, groups))


def _progress(run: History) -> Values:
    return {} if run.is_finished else {"unfinished": f"at {run.steps:,} steps"}


def _differing(settings: list[Values]) -> list[str]:
    """A setting that only some kinds of run have counts only if it differs among those."""
    names = dict.fromkeys(name for one in settings for name in one)
    values = {
        name: {_as_text(one.get(name)) for one in settings if name in one or name in _OPTIONAL}
        for name in names
    }
    if differing := [name for name in names if len(values[name]) > 1 or name == "unfinished"]:
        return differing
    return [name for name in names if not all(name in one for one in settings)]


def _folder(runs: list[History]) -> str:
    """The one that holds them all."""
    with suppress(ValueError):  # some paths are absolute
        return os.path.commonpath([run.path for run in runs]) or "."
    return f"{runs[0].path}, ..."


def _clock(run: History) -> Hashable:
    """Only a copy has the same."""
    return run.curves[CLOCK].values.tobytes() if CLOCK in run.curves else run


def _by(key: Callable[[History], Hashable], runs: list[History]) -> list[list[History]]:
    groups: dict[Hashable, list[History]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return list(groups.values())


def _count(labels: Iterable[Values]) -> int:
    return len(set(map(_as_text, labels)))


def _as_text(value: object) -> str:
    return json.dumps(value, sort_keys=True)
