"""Do the presets reach the published scores? Prints the table of docs/results.md.

python experiments/benchmarks/control_scores.py [ENV_ID ...]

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
# The target, the most steps allowed for it, and any flags.
TARGETS = {
    "CartPole-v1": (495, 150_000, {}),
    "CartPole-v1+memory": (475, 100_000, _BLIND),
    "Acrobot-v1": (-85, 500_000, {}),
    "MountainCar-v0": (-120, 1_000_000, {}),
    "Pendulum-v1": (-200, 300_000, {}),
    "LunarLander-v3": (240, 1_000_000, {}),
    "Taxi-v4+masks": (7, 500_000, {"action_mask": True}),
    "MiniGrid-DoorKey-5x5-v0": (0.95, 100_000, {}),
    "HalfCheetah-v5": (5000, 1_000_000, {}),
    "Hopper-v5": (2400, 1_000_000, {}),
    "Walker2d-v5": (3400, 1_000_000, {}),
}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("env_ids", nargs="*", metavar="ENV_ID", help=", ".join(TARGETS))
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
parser.add_argument("--jobs", type=int, default=2, help="seeds side by side")
parser.add_argument("--keep", type=Path, help="a folder to keep the runs in")
args = parser.parse_args()
if unknown := set(args.env_ids) - set(TARGETS):
    parser.error(f"{min(unknown)} has no target. Choose from {', '.join(TARGETS)}.")

print("| env | steps | return by seed | median | target |\n|---|---|---|---|---|")
missed = []
with tempfile.TemporaryDirectory() as scratch:
    for env_id in args.env_ids or TARGETS:
        target, budget, flags = TARGETS[env_id]
        run_dir = Path(args.keep or scratch, env_id)
        settings = {"jobs": args.jobs, "run_dir": run_dir, "quiet": True, **flags}
        runs = ppo_gym.make(env_id.partition("+")[0], seed=args.seeds, **settings).train()
        scores = [ppo_gym.evaluate(run.run_dir, seed=1, episodes=100).mean_return for run in runs]
        median, steps = statistics.median(scores), max(run.steps for run in runs)
        by_seed = ", ".join(f"{score:.4g}" for score in scores)
        print(f"| {env_id} | {steps:,} | {by_seed} | {median:.4g} | {target} |", flush=True)
        if median < target or steps > budget:
            missed.append(env_id)
sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)
