"""Is PPO worth its critic? PPO, GRPO, RLOO and DPO on one task, from as many scored replies.

python experiments/ppo_vs_alternatives.py

Each runs in a process of its own, so that its memory can be measured (on Linux and macOS).
"""

import resource
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import gymnasium as gym
import matplotlib.pyplot as plt
from transformers import AutoModelForCausalLM

from ppo_gym import PPO, preset
from ppo_gym.agents import LanguageAgent
from ppo_gym.supervised import dpo

TASK = "ppo_gym/Sentiment-v0"
tuned = preset(TASK)
config = replace(tuned.config, num_iterations=48, eval_episodes=192)


def online(ppo):
    """Trains, and pauses after each third."""
    yield from (x for x in ppo.iterate() if x.iteration % (config.num_iterations // 3) == 0)


def offline(ppo):
    """The starting model answers each prompt a few times: the best against the worst."""
    count = config.num_iterations * tuned.num_envs
    sampling = replace(ppo.config, eval_episodes=count, kl_coef=0, log_kl=False)
    sampler = PPO(ppo.eval_envs, ppo.agent, sampling, eval_envs=ppo.envs)
    replies = defaultdict(list)
    for episode in sorted(sampler.evaluate().episodes, key=lambda episode: episode.score):
        replies[episode.info["prompt"]].append(episode.info["completion"])
    pairs = [{"prompt": key, "chosen": x[-1], "rejected": x[0]} for key, x in replies.items()]
    with tempfile.TemporaryDirectory() as out:
        dpo(
            tuned.agent["model"],
            pairs,
            out,
            train_blocks=2,
            epochs=2,
            eval_data=0,
            quiet=True,
            learning_rate=2e-4,
        )
        ppo.agent.model.load_state_dict(AutoModelForCausalLM.from_pretrained(out).state_dict())
    yield


def measure(method):
    """Evaluations along the way, seconds without them, and the peak memory in GB."""
    envs = gym.make_vec(TASK, tuned.num_envs)
    agent = LanguageAgent(**tuned.agent, critic="shared" if method == "PPO" else "none")
    advantage = {"PPO": "gae", "GRPO": "grpo"}.get(method, "rloo")
    ppo = PPO(envs, agent, replace(config, advantage=advantage), eval_envs=envs.held_out())
    evaluations, seconds, started = [ppo.evaluate()], 0.0, time.perf_counter()
    for _ in (offline if method == "DPO" else online)(ppo):
        seconds += time.perf_counter() - started
        evaluations.append(ppo.evaluate())
        started = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return evaluations, seconds, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


if __name__ == "__main__":
    figure, axes = plt.subplots(figsize=(6, 3.8), layout="constrained")
    print("| method | score | KL | seconds | GB |\n|---|---|---|---|---|")
    for method in sys.argv[1:] or ("DPO", "RLOO", "GRPO", "PPO"):
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as process:
            path, seconds, peak = process.submit(measure, method).result()
        axes.plot([x.kl for x in path], [x.mean_return for x in path], "o-", label=method)
        score = f"{path[-1].mean_return:.2f} ± {path[-1].standard_error:.2f}"
        print(
            f"| {method} | {score} | {path[-1].kl:.1f} | {seconds:.0f} | {peak:.1f} |", flush=True
        )
    print(f"\nAll start from {path[0].mean_return:.2f}. The plot is in ppo_vs_alternatives.png")
    axes.set(xlabel="KL from the start, per reply", ylabel="held-out score")
    axes.legend(frameon=False)
    figure.savefig("ppo_vs_alternatives.png")
