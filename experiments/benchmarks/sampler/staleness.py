"""What staleness costs in steps, and what it saves in time.

python experiments/benchmarks/sampler/staleness.py [steps | speed]

`steps` counts those to a score over three seeds. `speed` trains against the tests' stand-in for a
server, which is made to take as long over a rollout as the trainer takes over the rest.
"""

import math
import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean, median

import torch

import ppo_gym
from ppo_gym.agents import LanguageAgent

sys.path.append(str(Path(__file__).parents[3] / "tests"))
from stand_in import StandIn

from helpers import letter_tokenizer, make_ppo, text_envs, tiny_agent, tiny_model


def cartpole(seed, staleness):
    return ppo_gym.make(
        "CartPole-v1", seed=seed, max_staleness=staleness, total_timesteps=200_000
    ), 475


def letters(seed, staleness):
    """Say "a" six times."""
    settings = {
        "seed": seed,
        "max_staleness": staleness,
        "learning_rate": 3e-3,
        "num_iterations": 200,
    }
    return make_ppo(text_envs(32), tiny_agent(), kl_coef=0, **settings), 0.9


def steps_to_score(ppo, score):
    """Until the last 64 episodes average it."""
    scores = []
    for report in ppo.iterate():
        scores += [episode.score for episode in report.episodes]
        if len(scores) >= 64 and fmean(scores[-64:]) >= score:
            return report.steps
    return math.inf


def steps():
    holds = True
    for task in (cartpole, letters):
        fresh, stale = (
            [steps_to_score(*task(seed, most)) for seed in (1, 2, 3)] for most in (0, 4)
        )
        ratio = fmean(stale) / fmean(fresh)
        print(f"{task.__name__}: {fresh} steps at 0, and {stale} at 4: {ratio:.2f}x", flush=True)
        holds &= ratio <= 1.5
    return holds


def serve(pipe):
    """In a process of its own, as a server is. It is told how long a reply is to take."""
    torch.set_num_threads(1)
    with StandIn("m") as server, suppress(EOFError):
        while True:
            pipe.send(server.url)
            server.seconds = pipe.recv()


def seconds_an_iteration(url, staleness):
    """And those of an update. The first and the last overlap nothing."""
    agent = LanguageAgent("m", sampler=url, lora_rank=8, precision="fp32")
    envs = text_envs(8, prompts=["abc" * 16], max_prompt_tokens=48, max_new_tokens=2)
    settings = {"update_epochs": 160, "max_staleness": staleness, "num_threads": 1}
    ppo = make_ppo(envs, agent, num_iterations=6, **settings)
    times = [(time.perf_counter(), report.metrics["time/update"]) for report in ppo.iterate()]
    ppo.actor.release()
    return (times[-2][0] - times[0][0]) / 4, median(update for _, update in times)


def speed():
    tiny_model("llama", hidden_size=64, intermediate_size=256).save_pretrained("m")
    letter_tokenizer().save_pretrained("m")
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=[theirs], daemon=True).start()
    ours.send(seconds := seconds_an_iteration(ours.recv(), 0)[1])
    url = ours.recv()
    rounds = [[seconds_an_iteration(url, most)[0] for most in (0, 1)] for _ in range(3)]
    ratio = median(after / beside for after, beside in rounds)
    print(f"With {seconds:.1f} s for each half, a staleness of 1 is {ratio:.2f}x as fast.")
    return ratio >= 1.7


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        results = [x() for x in (steps, speed) if x.__name__ in sys.argv[1:] or not sys.argv[1:]]
    sys.exit(0 if all(results) else "A figure misses its target.")
