"""Finds the groups of runs that are one arm of an experiment on several envs, and sums each up."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

from ppo_gym.analysis import grouping
from ppo_gym.analysis.aggregates import Interval, interquartile_mean, probability_of_improvement
from ppo_gym.analysis.grouping import Group
from ppo_gym.config.fields import Values
from ppo_gym.errors import InputError
from ppo_gym.escapes import for_one_line

Ranges = Mapping[str, tuple[float, float]]
"""By the env's id or its task: the returns that count as 0 and as 1."""


class Result(NamedTuple):
    """Of one group on one env."""

    group: Group
    finals: list[float]


@dataclass(frozen=True)
class Arm:
    name: str
    scores: dict[str, np.ndarray]
    """By env: each run's final return, normalised."""
    iqm: Interval
    beats: dict[str, Interval]
    """By another arm's name: the probability that a run of this one beats one of that."""


def find_arms(by_env: list[list[Result]], ranges: Ranges) -> tuple[list[Arm], list[str]]:
    """Those that ran on every env, and notes. There are none with fewer than two envs."""
    env_names = _env_names(by_env)
    if unknown := ranges.keys() - set(env_names):
        raise InputError(f"No run is of {min(unknown)}. Give ranges for: {', '.join(env_names)}.")
    if len(by_env) < 2:
        return [], []
    named = [
        dict(zip(names, x, strict=True))
        for names, x in zip(_arm_names(by_env), by_env, strict=True)
    ]
    scores: dict[str, dict[str, np.ndarray]] = {}
    tied: list[str] = []
    for env, results in zip(env_names, named, strict=True):
        known = [x for result in results.values() for x in result.finals if math.isfinite(x)]
        low, high = ranges.get(env) or (min(known, default=0), max(known, default=0))
        if low == high:
            tied.append(env)
            continue
        for name, result in results.items():
            if np.isfinite(result.finals).all():
                scores.setdefault(name, {})[env] = (np.array(result.finals) - low) / (high - low)
    whole = {name: x for name, x in scores.items() if len(x) == len(by_env) - len(tied)}
    arms = [Arm(name, x, interquartile_mean(list(x.values())), {}) for name, x in whole.items()]
    for first, second in combinations(arms, 2):
        chance = probability_of_improvement(*(list(x.scores.values()) for x in (first, second)))
        first.beats[second.name] = chance
        second.beats[first.name] = Interval(1 - chance.value, 1 - chance.high, 1 - chance.low)
    partial = [name for name in scores if name not in whole]
    notes = [f"{name} has no result on some envs, and so no IQM." for name in partial]
    notes += [
        f"All runs of {x} tie, so it is in no IQM. Give its range with --ranges." for x in tied
    ]
    return arms, notes


def arms_table(arms: list[Arm], ranges: Ranges) -> list[str]:
    if not arms:
        return []

    def shown(x: Interval | None, has_spread: bool) -> str:
        if x is None:
            return "-"
        return f"{x.value:.3f}" + f" [{x.low:.3f}, {x.high:.3f}]" * has_spread

    others = arms if len(arms) > 1 else []
    lines = [["", "arm", "IQM", *(f"P(beats {i})" for i, _ in enumerate(others, 1))]]
    for number, arm in enumerate(arms, 1):
        has_spread = any(len(x) > 1 for x in arm.scores.values())
        figures = [arm.iqm, *(arm.beats.get(other.name) for other in others)]
        lines.append(
            [str(number), for_one_line(arm.name), *(shown(x, has_spread) for x in figures)]
        )
    own = "its range, or else " if ranges else ""
    return [
        "",
        tabulate(lines, tablefmt="plain", disable_numparse=True),
        "",
        f"Over {len(arms[0].scores)} envs, with 95% intervals by a stratified bootstrap. IQM is",
        f"the interquartile mean of the final returns, each scaled by {own}its env's",
        "lowest (0) and highest (1) here. P is the probability that a run beats one of that arm.",
    ]


def _env_names(by_env: list[list[Result]]) -> list[str]:
    settings = [results[0].group.runs[0].settings for results in by_env]
    names = [str(x.get("task") or x.get("env_id") or "env") for x in settings]
    return [
        x if names.count(x) == 1 else f"{x} {names[: i + 1].count(x)}" for i, x in enumerate(names)
    ]


def _arm_names(by_env: list[list[Result]]) -> list[list[str]]:
    """An arm is named by the settings that differ within an env. A value that not every env has is
    that env's own, as its preset's learning rate is."""
    described = [[_described(x.group) for x in results] for results in by_env]
    for kind in range(3):  # settings say the most, and checksums the least
        values = [[x[kind] for x in env] for env in described]
        differing = dict.fromkeys(
            name
            for env in values
            for one in env
            for name in one
            if len({x.get(name) for x in env}) > 1
        )
        names = [[_name(one, list(differing), values) for one in env] for env in values]
        if all(len(set(env)) == len(env) for env in names):
            return names
    return [[x.group.label([y.group for y in results]) for x in results] for results in by_env]


def _described(group: Group) -> tuple[dict[str, str], ...]:
    run = group.runs[0]
    settings: Values = run.settings | {k: x for k, x in group.settings.items() if k == "unfinished"}
    folder = {"folder": (run.path.parent if len(group.runs) > 1 else run.path).name}
    return tuple(
        {name: x if isinstance(x, str) else json.dumps(x) for name, x in values.items()}
        for values in (settings, folder, run.details)
    )


def _name(own: dict[str, str], differing: list[str], values: list[list[dict[str, str]]]) -> str:
    def is_on_all(name: str) -> bool:
        return all(any(x.get(name) == own.get(name) for x in env) for env in values)

    words = [f"{name}={own[name]}" for name in differing if name in own and is_on_all(name)]
    return grouping.shown(", ".join(words)) or "each env's own settings"
