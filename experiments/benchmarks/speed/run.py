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
    "TRL 1.20", "trl-grpo", "trl_grpo.py", [x | {"micro_batch": n} for x in _TEXT for n in (4, 16)]
)
# The peers step a list of Python envs, and we take CartPole's batched version unless told not to.
CONTROL = replace(OURS, options=[{"threads": n} for n in {1, CORES}])
CONTROL_SYNC = replace(OURS, options=[x | {"vectorization_mode": "sync"} for x in CONTROL.options])
# The same for both. Higher rates are sooner on some seeds, and pass the KL limit on most.
_SMALL_ADAPTER = {"lora_rank": 2, "train_blocks": 4}
_RATE_AND_BETA = {"learning_rate": 3e-3, "kl_coef": 0.02}
_OUR_BEST = _RATE_AND_BETA | {"gae_lambda": 1.0, "micro_batch_size": 16}
_THEIR_BEST = _RATE_AND_BETA | {"lam": 1.0}
OURS_TUNED = replace(OURS, options=[{"agent": _SMALL_ADAPTER, "settings": _OUR_BEST}])
TRL_TUNED = replace(
    TRL_PPO, options=[x | {"agent": _SMALL_ADAPTER, "settings": _THEIR_BEST} for x in _TEXT]
)
RELEASE = replace(OURS, name="release", environment="release")
RELEASE_TUNED = replace(RELEASE, options=OURS_TUNED.options)
OURS_IN_HALF = replace(OURS, options=[{"agent": {"frozen_dtype": "bf16"}}])


@dataclass(frozen=True)
class Against:
    """A row of the table: the best of `sides` over ours, in `measure`, should be `must` or more."""

    sides: list[Side]
    must: float = 0
    measure: str = "seconds"


@dataclass(frozen=True)
class Case:
    ours: Side
    rows: list[Against]
    rounds: int = 3


CASES = {
    "cartpole-small": Case(CONTROL, [Against([SB3, SBX], 4)]),
    "cartpole-wide": Case(CONTROL, [Against([SB3, SBX], 2.3)]),
    "cartpole-wide-sync": Case(CONTROL_SYNC, [Against([SB3, SBX])]),
    "cheetah": Case(CONTROL, [Against([SB3, SBX], 4)]),
    "solve": Case(OURS, [Against([SB3], 2)], rounds=5),
    "ppo": Case(
        OURS, [Against([RELEASE], 1), Against([TRL_PPO], 2), Against([TRL_PPO], 1 / 0.85, "gb")]
    ),
    "grpo": Case(OURS, [Against([RELEASE], 1.5), Against([TRL_GRPO], 1.5)]),
    "dialogue": Case(OURS, [Against([RELEASE], 3, "collecting"), Against([TRL_GRPO], 2)]),
    "sentiment": Case(OURS_TUNED, [Against([RELEASE_TUNED], 1), Against([TRL_TUNED], 3)], rounds=5),
    "memory": Case(OURS_IN_HALF, [Against([RELEASE], 1 / 0.6, "gb")]),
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


def shown(results, key):
    figure = middle(results, key)
    if key == "gb":
        return f"{figure:.2f} GB"
    if math.isinf(figure):
        return "not reached"
    tokens = f" for {middle(results, 'tokens'):,} tokens" if "tokens" in results[0] else ""
    return f"{1 / figure:,.0f} steps/s" if figure < 0.1 else f"{figure:.1f} s{tokens}"


def share_of_limit(side, work, ours):
    if "of_limit" in ours[0]:
        return f"{middle(ours, 'of_limit'):.0%} of the env alone"
    if work not in ("ppo", "grpo"):
        return ""
    counted = measure(side, work, ours[0]["options"] | {"count": True})
    rate = counted["flops"] / ours[0]["seconds"]  # the same iteration
    return f"{rate / 1e9:.0f} of {counted['peak'] / 1e9:.0f} GFLOP/s"


def run(name, case):
    """Prints the case's rows, and says whether all met their targets."""
    work, met = name.removesuffix("-sync"), True
    peers = {side.name: side for row in case.rows for side in row.sides}.values()
    results = take_turns(work, [case.ours, *peers], case.rounds)
    ours = results[case.ours.name]
    limit = share_of_limit(case.ours, work, ours)
    for row in case.rows:
        key, theirs = row.measure, {side.name: results[side.name] for side in row.sides}
        best = [min(x, key=itemgetter(key)) for x in zip(*theirs.values(), strict=True)]
        pairs = zip(ours, best, strict=True)
        ratios = [b.get("spent", b[key]) / a[key] for a, b in pairs]
        ratio = median(ratios)
        met &= ratio >= row.must
        cells = [
            name + (", collecting" if key == "collecting" else ""),
            shown(ours, key),
            ", ".join(f"{peer} {shown(result, key)}" for peer, result in theirs.items()),
            f"**{ratio:.2f}x** ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{row.must:.3g}x" + ("" if ratio >= row.must else ", missed") if row.must else "",
            f"{middle(ours, 'gb'):.2f} and {middle(best, 'gb'):.2f} GB",
            limit,
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, help="in place of each case's own")
    parser.add_argument("--without", help='a peer to leave out, such as "release"')
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"There is no case {min(unknown)}. Choose from {', '.join(CASES)}.")
    print("| case | ppo-gym | peers | ratio (range) | target | peak memory | of the limit |")
    print("|---|---|---|---|---|---|---|")
    missed = []
    for name in args.cases or CASES:
        case = CASES[name]
        rows = [row for row in case.rows if args.without not in [x.name for x in row.sides]]
        if rows and not run(name, replace(case, rows=rows, rounds=args.rounds or case.rounds)):
            missed.append(name)
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)
