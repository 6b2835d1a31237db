"""Do the presets reach the published scores? Prints the tables of docs/results.md.

python experiments/benchmarks/control_scores.py [--held-out] [ENV_ID ...]

Each run is that of `ppo-gym train ID --seed S`. Its score is the mean return of 100 episodes that
neither training nor its summary has played.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import ppo_gym

_BLIND = {
    "wrap": ["ppo_gym.envs:KeepEntries(0, 2)"],
    "recurrent": "lstm",
    "total_timesteps": 99_000,
}


def until(score, **flags):
    """The run ends once its recent episodes average this, which saves most of its budget."""
    return {"stop_at_return": score, **flags}


# The target, the most steps allowed for it, and any flags.
TARGETS = {
    "CartPole-v1": (495, 150_000, {}),
    "CartPole-v1+memory": (475, 100_000, _BLIND),
    "Acrobot-v1": (-85, 500_000, {}),
    "MountainCar-v0": (-120, 1_000_000, {}),
    "MountainCarContinuous-v0": (90, 150_000, {}),
    "Pendulum-v1": (-200, 300_000, {}),
    "LunarLander-v3": (240, 1_000_000, {}),
    "Taxi-v4": (7, 500_000, {}),
    "MiniGrid-DoorKey-5x5-v0": (0.95, 100_000, until(0.96)),
    "MiniGrid-Unlock-v0": (0.9, 200_000, until(0.96)),
    "HalfCheetah-v5": (5000, 1_000_000, {}),
    "Hopper-v5": (2400, 1_000_000, {}),
    "Walker2d-v5": (3400, 1_000_000, {}),
}
# Envs that the presets "minigrid", "discrete" and "continuous" were not tuned on.
HELD_OUT = {
    "MiniGrid-LavaGapS5-v0": (0.8, 200_000, until(0.9)),
    "MiniGrid-DoorKey-6x6-v0": (0.9, 200_000, until(0.92)),
    "MiniGrid-SimpleCrossingS9N1-v0": (0.8, 200_000, until(0.9)),
    "FrozenLake-v1": (0.7, 510_000, {}),
    "CliffWalking-v1": (-20, 510_000, until(-15)),
    "Acrobot-v1+discrete": (-100, 510_000, until(-90, preset="discrete")),
    "InvertedDoublePendulum-v5": (8000, 1_010_000, until(9000)),
    "MountainCarContinuous-v0+continuous": (90, 1_010_000, until(92, preset="continuous")),
}
for low, high in [(-1.0, 1.0), (0.0, 100.0), (10.0, 30.0), (-0.01, 0.01)]:
    flags = until(950, wrap=[f"RescaleAction({low}, {high})"])
    HELD_OUT[f"InvertedPendulum-v5+{low:g}..{high:g}"] = (950, 1_010_000, flags)
CASES = TARGETS | HELD_OUT

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("env_ids", nargs="*", metavar="ENV_ID", help=", ".join(CASES))
parser.add_argument("--held-out", action="store_true", help="judge the shared presets")
parser.add_argument("--seeds", type=int, nargs="+", help="1 2 3, or 11 12 13 if held out")
parser.add_argument("--jobs", type=int, default=2, help="seeds side by side")
parser.add_argument("--keep", type=Path, help="a folder to keep the runs in")
args = parser.parse_args()
if unknown := set(args.env_ids) - set(CASES):
    parser.error(f"{min(unknown)} has no target. Choose from {', '.join(CASES)}.")

print("| env | steps | return by seed | median | target |\n|---|---|---|---|---|")
missed = []
with tempfile.TemporaryDirectory() as scratch:
    for env_id in args.env_ids or (HELD_OUT if args.held_out else TARGETS):
        target, budget, flags = CASES[env_id]
        seeds = args.seeds or ([11, 12, 13] if env_id in HELD_OUT else [1, 2, 3])
        run_dir = Path(args.keep or scratch, env_id)
        settings = {"jobs": args.jobs, "run_dir": run_dir, "quiet": True, **flags}
        runs = ppo_gym.make(env_id.partition("+")[0], seed=seeds, **settings).train()
        scores = [ppo_gym.evaluate(run.run_dir, seed=1, episodes=100).mean_return for run in runs]
        median, steps = statistics.median(scores), max(run.steps for run in runs)
        by_seed = ", ".join(f"{score:.4g}" for score in scores)
        print(f"| {env_id} | {steps:,} | {by_seed} | {median:.4g} | {target} |", flush=True)
        if median < target or steps > budget:
            missed.append(env_id)
sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)
