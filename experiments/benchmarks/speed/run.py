"""How much faster than the peers? Prints a table, and fails on a miss. Keep the machine idle.

make bench [CASES="cartpole-small solve"]

Every measurement is a process of its own, and the sides take turns. In the first round a side tries
each of its options, and in the later ones it keeps the best.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from statistics import median

import torch

from ppo_gym.distributed.devices import has_fast_bf16

HERE = Path(__file__).parent
CORES = torch.get_num_threads()
PRECISIONS = ["fp32", "bf16"] if has_fast_bf16(torch.device("cpu")) else ["fp32"]


@dataclass(frozen=True)
class Side:
    name: str
    environment: str | None  # under .peers/; None is this one
    script: str
    options: list[dict]


OURS = Side("ppo-gym", None, "ours.py", [{}])
SB3 = Side(
    "SB3",
    "baselines",
    "baselines.py",
    [{"library": "stable_baselines3", "threads": n} for n in {1, CORES}],
)
SBX = Side(
    "SBX", "baselines", "baselines.py", [{"library": "sbx", "threads": 1}]
)  # JAX picks its own
_TEXT = [{"threads": CORES, "precision": precision} for precision in PRECISIONS]
TRL_PPO = Side(
    "TRL 1.12", "trl-ppo", "trl_ppo.py", [x | {"rollout_batch": n} for x in _TEXT for n in (16, 64)]
)
TRL_GRPO = Side(
    "TRL 1.20", "trl-grpo", "trl_grpo.py", [_TEXT[-1] | {"micro_batch": n} for n in (4, 16)]
)
REJAX = Side("rejax", "rejax", "compiled.py", [{}])
# The peers step a list of Python envs, and we take CartPole's batched version unless told not to.
OURS_SYNC = replace(OURS, options=[{"vectorization_mode": "sync"}])


@dataclass(frozen=True)
class Against:
    """A row of the table: the best time of `sides` over ours should be `must` or more."""

    sides: list[Side]
    must: float = 0


@dataclass(frozen=True)
class Case:
    ours: Side
    rows: list[Against]


CASES = {
    "cartpole-small": Case(OURS, [Against([SB3, SBX], 6), Against([REJAX])]),
    "cartpole-wide": Case(OURS, [Against([SB3, SBX]), Against([REJAX], 1)]),
    "cartpole-wide-sync": Case(OURS_SYNC, [Against([SB3, SBX])]),
    "cheetah": Case(OURS, [Against([SB3, SBX], 5.5)]),
    "solve": Case(OURS, [Against([SB3], 1), Against([REJAX], 1)]),
    "ppo": Case(OURS, [Against([TRL_PPO], 2.5)]),
    "sentiment": Case(OURS, [Against([TRL_PPO], 3)]),
    "ppo-long": Case(OURS, []),
    "grpo-long": Case(OURS, [Against([TRL_GRPO], 4)]),
}


def measure(side, case, options):
    """What the script reports, and its peak memory. Time to a score is from process start."""
    python = HERE.parents[2] / f".peers/{side.environment}/bin/python"
    command = [python if side.environment else sys.executable, HERE / side.script, case]
    result, started = None, time.perf_counter()
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            [*command, json.dumps(options)], stdout=subprocess.PIPE, stderr=errors, text=True
        )
        for line in process.stdout:
            if line.startswith("RESULT"):
                result = {"seconds": time.perf_counter() - started} | json.loads(line[6:])
        peak = os.wait4(process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        if result is None:
            errors.seek(0)
            sys.exit(f"{errors.read()}\n{side.name} failed on {case}.")
    result |= {"gb": peak / 1e9, "options": options}
    print(case, side.name, json.dumps(result), file=sys.stderr, flush=True)
    spent = {"spent": result["seconds"]}  # by a side that gave up: the least that it would need
    return result if result.get("reached", True) else result | spent | {"seconds": math.inf}


def take_turns(work, sides, rounds):
    results = {side.name: [] for side in sides}
    for seed in range(201, 201 + rounds):  # not those that settings were chosen on
        for side in sides:
            choices = [x["options"] for x in results[side.name][:1]] or side.options
            tried = [measure(side, work, options | {"seed": seed}) for options in choices]
            results[side.name].append(min(tried, key=lambda result: result["seconds"]))
    return results


def middle(results, key="seconds"):
    return median(result[key] for result in results)


def shown(results):
    figure = middle(results)
    if math.isinf(figure):
        return "not reached"
    return f"{1 / figure:,.0f} steps/s" if figure < 0.1 else f"{figure:.1f} s"


def share_of_limit(ours):
    limits = {"of_env": "the env alone", "of_peak": "the peak"}
    return "".join(f"{middle(ours, key):.0%} of {x}" for key, x in limits.items() if key in ours[0])


def run(name, case, rounds):
    """Prints the case's rows, and says whether all met their targets."""
    peers, met = [side for row in case.rows for side in row.sides], True
    results = take_turns(name.removesuffix("-sync"), [case.ours, *peers], rounds)
    ours = results[case.ours.name]
    own = f"| {name} | {shown(ours)} | {middle(ours, 'gb'):.2f} GB | {share_of_limit(ours)} |"
    if not case.rows:
        print(own, "| | |", flush=True)
    for row in case.rows:
        theirs = {side.name: results[side.name] for side in row.sides}
        best = [min(x, key=itemgetter("seconds")) for x in zip(*theirs.values(), strict=True)]
        pairs = zip(ours, best, strict=True)
        ratios = [b.get("spent", b["seconds"]) / a["seconds"] for a, b in pairs]
        ratio = median(ratios)
        met &= ratio >= row.must
        cells = [
            ", ".join(f"{peer} {shown(result)}" for peer, result in theirs.items()),
            f"**{ratio:.2f}x** ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{row.must:.3g}x" + ("" if ratio >= row.must else ", missed") if row.must else "",
        ]
        print(own, " | ".join(cells), "|", flush=True)
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"There is no case {min(unknown)}. Choose from {', '.join(CASES)}.")
    print("| case | ppo-gym | peak memory | of the limit | peers | ratio (range) | target |")
    print("|---|---|---|---|---|---|---|")
    missed = [name for name in args.cases or CASES if not run(name, CASES[name], args.rounds)]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)
