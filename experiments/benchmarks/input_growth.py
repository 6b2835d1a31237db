"""At ten times the input, are time and memory at most ten times as much?

python experiments/benchmarks/input_growth.py

Each size runs in a process of its own. Time is the least of three tries, and memory is the growth
of the peak resident size.
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from growth import NOISE, peak_mb
from transformers import AutoTokenizer

import ppo_gym
from ppo_gym.config.stages import SFTSettings
from ppo_gym.data.prompts import Prompts
from ppo_gym.envs import TextEnv
from ppo_gym.supervised.examples import read_examples

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # only its tokenizer is loaded


def prompts(folder, count):
    path = folder / "prompts.jsonl"
    with path.open("w", encoding="utf-8") as file:
        for i in range(count):
            row = {"prompt": f"Question {i}: what is the sum of these two numbers?", "answer": i}
            file.write(json.dumps(row) + "\n")
    print(f"({count:,} prompts are {path.stat().st_size / 1e6:.0f} MB)", file=sys.stderr)
    return lambda: Prompts(path, "prompt").split(0.1)[0].rows_fingerprint()


def checkpoints_kept(folder, count):
    settings = {
        "num_envs": 2,
        "num_steps": 8,
        "update_epochs": 1,
        "eval_episodes": 0,
        "quiet": True,
    }
    settings |= {"num_iterations": count, "checkpoint_every": 1, "keep_checkpoints": count}
    return lambda: ppo_gym.make(
        "CartPole-v1", run_dir=tempfile.mkdtemp(dir=folder), **settings
    ).train()


def chat(turns):
    return [{"role": x, "content": "A few words."} for x in ["user", "assistant"] * turns]


def turns_of_a_prompt(folder, count):
    tokenizer, rows = AutoTokenizer.from_pretrained(MODEL), [chat(count)[:-1]] * 10
    return lambda: TextEnv(tokenizer=tokenizer, prompts=rows, reward=lambda prompts: [0])


def turns_of_a_demonstration(folder, count):
    rows = [{"messages": chat(count)}] * 100
    return lambda: read_examples(MODEL, SFTSettings(data=rows, eval_data=0, max_tokens=8192))


def run(case, count):
    with tempfile.TemporaryDirectory() as folder:
        work, before, seconds = case(Path(folder), count), peak_mb(), []
        for _ in range(3):
            started = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - started)
        return min(seconds), peak_mb() - before


def measure(case, count):
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as process:
        return process.submit(run, case, count).result()


USUAL = {
    prompts: 100_000,
    checkpoints_kept: 50,
    turns_of_a_prompt: 200,
    turns_of_a_demonstration: 30,
}

if __name__ == "__main__":
    print("| ten times the | from | time | memory at the larger size |\n|---|---|---|---|")
    missed = []
    for case, count in USUAL.items():
        (usual, _), (seconds, memory) = measure(case, count), measure(case, 10 * count)
        name = case.__name__.replace("_", " ")
        print(f"| {name} | {count:,} | {seconds / usual:.1f}x | {memory:.0f} MB |", flush=True)
        missed += [name] if seconds / usual > 10 * NOISE else []
    sys.exit(f"Grew too fast: {', '.join(missed)}" if missed else 0)
