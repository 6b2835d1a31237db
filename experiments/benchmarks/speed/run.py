"""How much faster than the peers? Prints the table of docs/results.md. Keep the machine idle.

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
from pathlib import Path
from statistics import median

import torch

from ppo_gym.compute.devices import has_fast_bf16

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
CASES = {  # the work, our side, the peers, the rounds, and the ratio that we must reach
    "cartpole-small": ("cartpole-small", CONTROL, [SB3, SBX], 3, 2.0),
    "cartpole-wide": ("cartpole-wide", CONTROL, [SB3, SBX], 3, 1.5),
    "cartpole-wide-sync": ("cartpole-wide", CONTROL_SYNC, [SB3, SBX], 3, None),
    "cheetah": ("cheetah", CONTROL, [SB3, SBX], 3, 1.5),
    "solve": ("solve", OURS, [SB3], 5, 2.0),
    "ppo": ("ppo", OURS, [TRL_PPO], 3, 2.0),
    "grpo": ("grpo", OURS, [TRL_GRPO], 3, 1.5),
    "sentiment": ("sentiment", OURS_TUNED, [TRL_TUNED], 5, 3.0),
}
MOST_MEMORY = {"ppo": 0.85}  # of the peer's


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
    return result if result.get("reached", True) else result | {"seconds": math.inf}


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


def speed(results):
    seconds = middle(results)
    if math.isinf(seconds):
        return "not reached"
    tokens = f" for {middle(results, 'tokens'):,} tokens" if "tokens" in results[0] else ""
    return f"{1 / seconds:,.0f} steps/s" if seconds < 0.1 else f"{seconds:.1f} s{tokens}"


def row(case):
    work, side, peers, rounds, must = CASES[case]
    results = take_turns(work, [side, *peers], rounds)
    ours = results.pop(side.name)
    best = min(results.values(), key=middle)
    ratios = [b["seconds"] / a["seconds"] for a, b in zip(ours, best, strict=True)]
    if "reached" in ours[0]:  # the seeds of two libraries have nothing in common
        ratio, limit = middle(best) / middle(ours), ""
    elif "of_limit" in ours[0]:
        ratio, limit = median(ratios), f"{middle(ours, 'of_limit'):.0%} of the env alone"
    else:
        counted = measure(side, work, ours[0]["options"] | {"count": True})
        rate = counted["flops"] / ours[0]["seconds"]  # the same iteration
        ratio, limit = median(ratios), f"{rate / 1e9:.0f} of {counted['peak'] / 1e9:.0f} GFLOP/s"
    memory, finite = (
        middle(ours, "gb") / middle(best, "gb"),
        [x for x in ratios if 0 < x < math.inf],
    )
    cells = [
        case,
        speed(ours),
        ", ".join(f"{name} {speed(theirs)}" for name, theirs in results.items()),
        f"**{ratio:.2f}x** ({min(finite):.1f} to {max(finite):.1f})"
        if 0 < ratio < math.inf
        else "none",
        f"{must:g}x" + ("" if must <= ratio < math.inf else ", missed") if must else "",
        f"{middle(ours, 'gb'):.2f} GB, {memory:.2f}x"
        + (", missed" if memory > MOST_MEMORY.get(case, math.inf) else ""),
        limit,
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    cases = parser.parse_args().cases or CASES
    if unknown := set(cases) - set(CASES):
        parser.error(f"There is no case {min(unknown)}. Choose from {', '.join(CASES)}.")
    print("| case | ppo-gym | peers | ratio (range) | target | peak memory | of the limit |")
    print("|---|---|---|---|---|---|---|")
    for case in cases:
        print(row(case), flush=True)
