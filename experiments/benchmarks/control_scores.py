"""Do the presets reach the published scores? Prints the table of docs/results.md.

python experiments/benchmarks/control_scores.py [ENV_ID ...]

Each run is `ppo-gym train ID --seed S`. Its score is the mean return of 100 episodes that neither
training nor its summary has played: `ppo-gym eval RUN_DIR --seed 1 --episodes 100`.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The target, the most steps allowed for it, and the seeds.
TARGETS = {
    "CartPole-v1": (495, 150_000, (1, 2, 3)),
    "Acrobot-v1": (-85, 500_000, (1, 2, 3)),
    "MountainCar-v0": (-120, 1_000_000, (1, 2, 3)),
    "Pendulum-v1": (-200, 300_000, (1, 2, 3)),
    "LunarLander-v3": (240, 1_000_000, (1, 2, 3)),
    "HalfCheetah-v5": (1500, 1_000_000, (1,)),
    "Hopper-v5": (2000, 1_000_000, (1,)),
}


def ppo_gym(*args: object) -> str:
    command = [sys.executable, "-m", "ppo_gym", *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    print(*re.findall(r"ppo-gym: warning.*\n", done.stderr), end="", file=sys.stderr)
    return done.stdout


def score_and_steps(env_id: str, seed: int, folder: Path) -> tuple[float, int]:
    run_dir = folder / f"{env_id}-seed{seed}"
    trained = ppo_gym("train", env_id, "--seed", seed, "--run-dir", run_dir)
    evaluated = ppo_gym("eval", run_dir, "--seed", 1, "--episodes", 100)
    steps = trained.partition("Trained for ")[2].split()[0]
    return float(evaluated.partition("trained")[2].split()[0]), int(steps.replace(",", ""))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("env_ids", nargs="*", metavar="ENV_ID", help=", ".join(TARGETS))
    parser.add_argument("--jobs", type=int, default=2, help="runs side by side")
    parser.add_argument("--keep", type=Path, help="a folder to keep the runs in")
    args = parser.parse_args()
    if unknown := set(args.env_ids) - set(TARGETS):
        parser.error(f"{min(unknown)} has no target. Choose from {', '.join(TARGETS)}.")

    print("| env | steps | return by seed | median | target |\n|---|---|---|---|---|")
    missed = []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as jobs:
        folder = args.keep or Path(scratch)
        runs = {
            env_id: [jobs.submit(score_and_steps, env_id, s, folder) for s in TARGETS[env_id][2]]
            for env_id in args.env_ids or TARGETS
        }
        for env_id, results in runs.items():
            scores, steps = zip(*(run.result() for run in results), strict=True)
            median, (target, budget, _) = statistics.median(scores), TARGETS[env_id]
            cells = [env_id, f"{max(steps):,}", ", ".join(map(str, scores)), median, target]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            if median < target or max(steps) > budget:
                missed.append(env_id)
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
