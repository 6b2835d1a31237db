"""What collecting text costs beside the model: by length, by limit, and with slow answers.

python experiments/benchmarks/rollouts.py

Each measurement is made in a new process, the sides take turns for three rounds, and a figure is
the median. It fails if one misses the least that the project accepts.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import numpy as np
import torch
from growth import small_agent

from ppo_gym import PPO, PPOConfig
from ppo_gym.envs import TextVectorEnv
from ppo_gym.rollout.chunks import Chunk

ROUNDS = 3


class FreeSampler:
    """Says any tokens at once, until the limit."""

    def sample(self, requests):
        return [
            Chunk(x, np.arange(x.limit) % 999 + 1, *np.zeros((2, x.limit), np.float32))
            for x in requests
        ]


class SlowOnce:
    """Eight turns, and the answer to one of them takes a second."""

    def start(self, rng):
        self.turn, self.slow_turn = 0, rng.integers(8)
        return "1 2 3"

    def respond(self, reply):
        time.sleep(int(self.turn == self.slow_turn))
        self.turn += 1
        return (" 4 5" if self.turn < 8 else None), 0.0


def ppo_on(agent, envs, task, **settings):
    made = TextVectorEnv(envs, tokenizer=agent.tokenizer, **task)
    return PPO(made, agent, PPOConfig(num_threads=1, **settings))


def prompts(agent, **limits):
    agent.longest_sequence = agent.tokenizer.model_max_length = 2**15
    return {"prompts": ["1 2 3"], "reward": lambda completions: [*map(len, completions)], **limits}


def seconds_of(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def tokens_a_second(length):
    agent = small_agent()
    agent.new_sampler = lambda deterministic: FreeSampler()
    collector = ppo_on(agent, 256, prompts(agent, max_new_tokens=length)).collector
    return [256 * length / min(seconds_of(lambda: collector.next_rollout(0, 0)) for _ in range(3))]


def short_replies(limit):
    """One token in twenty ends a reply. Gives an iteration's seconds, and the memory it adds."""
    torch.manual_seed(0)
    agent = small_agent()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    task = prompts(agent, max_new_tokens=limit, end_tokens=list(range(50)))
    reports = ppo_on(agent, 256, task).iterate()
    seconds = min(seconds_of(lambda: next(reports)) for _ in range(4))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before


def slow_dialogues(as_they_come):
    task = {"dialogue": SlowOnce, "max_new_tokens": 4}
    reports = ppo_on(small_agent(), 32, task, async_rollouts=as_they_come).iterate()
    return [min(next(reports).metrics["time/collect"] for _ in range(2))]


def in_turns(measure, *sides):
    """The median of each figure of each side."""
    results = {side: [] for side in sides}
    for side in sides * ROUNDS:
        with ProcessPoolExecutor(1) as process:
            results[side].append(process.submit(measure, side).result())
    return [np.array([*map(median, zip(*x, strict=True))]) for x in results.values()]


if __name__ == "__main__":
    [long], [short] = in_turns(tokens_a_second, 4096, 410)
    print(f"256 envs, a free sampler: {long:,.0f} tokens/s at 4,096 tokens, {short:,.0f} at 410")
    low, high = in_turns(short_replies, 256, 16_384)
    print(
        "A limit of 16,384 for one of 256: {:.2f}x the time, {:.2f}x the memory".format(*high / low)
    )
    [together], [apart] = in_turns(slow_dialogues, False, True)
    print(f"32 slow dialogues: {together:.1f} s, and {apart:.1f} s under async_rollouts")
    holds = long >= 300_000, short / long < 1.25, max(high / low) < 1.2, together / apart >= 4
    sys.exit(0 if all(holds) else "A figure misses its target.")
