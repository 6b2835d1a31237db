"""ppo-gym, through its public API."""

import sys
import tempfile
import time
import timeit
from collections import deque
from dataclasses import replace
from itertools import islice

import gymnasium as gym
import torch
import work
from switches import switched_off

from ppo_gym import PPO, PPOConfig, agents, make
from ppo_gym import envs as text

# Only the tests' extras bring these. peft and transformers would import them for our side alone.
sys.modules.update(bitsandbytes=None, scipy=None)

case, options = work.options()
seed = options["seed"]
GRPO = {
    "advantage": "grpo",
    "num_minibatches": 1,
    "learning_rate": 1e-5,
    "kl_coef": 0,
    "log_kl": False,
}


def timed(reports):
    """The last report, and how long they took. fast_paths.py reads when that was."""
    started = time.monotonic()
    [last] = deque(reports, maxlen=1)
    ended = time.monotonic()
    return last, {"seconds": ended - started, "between": [started, ended]}


def control():
    env_id, count, steps, minibatches, epochs, iterations = work.CONTROL[case]
    envs = gym.make_vec(env_id, count, vectorization_mode=options.get("vectorization_mode"))
    agent = agents.MLPAgent(envs.single_observation_space, envs.single_action_space, seed=seed)
    config = PPOConfig(
        num_steps=steps,
        num_minibatches=minibatches,
        update_epochs=epochs,
        clip_vloss=False,
        ent_coef=0.0,
        seed=seed,
        device="cpu",
    )
    reports = PPO(envs, agent, replace(config, num_iterations=work.WARM_UP + iterations)).iterate()
    warm = [next(reports) for _ in range(work.WARM_UP)][-1]
    last, times = timed(reports)
    seconds = times["seconds"] / (last.steps - warm.steps)  # real transitions only

    actions = [envs.action_space.sample() for _ in range(1000)]
    started = time.perf_counter()
    for action in actions:
        envs.step(action)
    of_env = (time.perf_counter() - started) / (1000 * count) / seconds
    work.report(**times | {"seconds": seconds, "of_env": of_env})


def solve():
    """All that `ppo-gym train CartPole-v1` does, with its run folder and its evaluations."""
    returns = []

    def is_solved(report):
        returns.extend(episode.score for episode in report.episodes)
        return work.is_solved(returns)

    with tempfile.TemporaryDirectory() as folder:
        ppo = make("CartPole-v1", seed=seed, run_dir=f"{folder}/run")
        ppo.train(callbacks=[is_solved])
        work.report(reached=work.is_solved(returns), steps=ppo.steps)


def sentiment():
    envs = gym.make_vec("ppo_gym/Sentiment-v0", 32, eval_prompts=0)
    agent = agents.LanguageAgent(work.POLICY, seed=seed, **work.SMALL_ADAPTER)
    settings = work.RATE_AND_BETA | {"gae_lambda": 1.0, "num_iterations": work.MOST_ITERATIONS}
    scores, kls = [], []
    for report in PPO(envs, agent, PPOConfig(seed=seed, device="cpu", **settings)).iterate():
        scores.append(report.metrics["objective/scores"])
        kls.append(report.metrics["objective/kl"])
        if work.is_positive(scores, kls) or work.is_lost(kls):
            break
    work.report_sentiment(scores, kls)


def ppo():
    envs = gym.make_vec("ppo_gym/Sentiment-v0", 64, max_new_tokens=24, end_tokens=[])
    agent = agents.LanguageAgent(work.POLICY, critic="separate")
    config = PPOConfig(update_epochs=2, num_minibatches=4, seed=seed, device="cpu")
    some_iterations(PPO(envs, agent, config), 1)


def long(agent_options, **settings):
    agent = agents.LanguageAgent(work.CHAT_MODEL, lora_rank=8, **agent_options)
    for tokens in (work.SHORT, work.LONG):
        envs = text.TextVectorEnv(
            32,
            tokenizer=agent.tokenizer,
            prompts=work.QUESTIONS,
            reward=work.brevity,
            max_new_tokens=tokens,
            end_tokens=[],
        )
        ppo = PPO(envs, agent, PPOConfig(num_iterations=1, seed=seed, device="cpu", **settings))
        report, times = timed(ppo.iterate())
    parts = {x: round(report.metrics[f"time/{x}"], 1) for x in ("collect", "reference", "update")}
    # Each pass multiplies every token by every weight once. With LoRA the backward pass does too.
    passes = 3 + ("objective/kl" in report.metrics)
    flops = 2 * passes * report.steps * sum(x.numel() for x in agent.parameters())
    work.report(**times, **parts, of_peak=flops / times["seconds"] / peak_flops(agent.precision))


def some_iterations(ppo, count):
    """After one to warm up."""
    reports = ppo.iterate()
    next(reports)
    work.report(**timed(islice(reports, count))[1])


def peak_flops(precision):
    """Of large square products."""
    x = torch.randn(2048, 2048).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    return 2 * len(x) ** 3 / min(timeit.repeat(lambda: x @ x, number=1, repeat=8))


CASES = {x.__name__: x for x in (solve, sentiment, ppo)} | {
    "ppo-long": lambda: long({}),
    "grpo-long": lambda: long({"critic": "none"}, **GRPO),
    "demo": lambda: some_iterations(make("ppo_gym/Sentiment-v0"), 4),
    "blackjack": lambda: some_iterations(make("Blackjack-v1", model=work.POLICY), 3),
}
with switched_off(options.get("without")):
    CASES.get(case, control)()
