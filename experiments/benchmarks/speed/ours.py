"""ppo-gym and its first release, through the public API that they share."""

import sys
import time
from contextlib import suppress
from dataclasses import replace

import gymnasium as gym
import torch
import work

from ppo_gym import PPO, PPOConfig, agents, preset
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
        num_threads=options["threads"],
        seed=seed,
        device="cpu",
    )
    reports = PPO(envs, agent, replace(config, num_iterations=work.WARM_UP + iterations)).iterate()
    warm = [next(reports) for _ in range(work.WARM_UP)][-1]
    started = time.perf_counter()
    timed = max(report.steps for report in reports) - warm.steps  # real transitions only
    seconds = (time.perf_counter() - started) / timed

    actions = [envs.action_space.sample() for _ in range(1000)]
    started = time.perf_counter()
    for action in actions:
        envs.step(action)
    work.report(
        seconds=seconds, of_limit=(time.perf_counter() - started) / (1000 * count) / seconds
    )


def solve():
    tuned, returns = preset("CartPole-v1"), []
    envs = gym.make_vec("CartPole-v1", tuned.num_envs)
    agent = agents.MLPAgent(envs.single_observation_space, envs.single_action_space, seed=seed)
    for report in PPO(
        envs, agent, replace(tuned.config, total_timesteps=100_000, seed=seed, device="cpu")
    ).iterate():
        returns += [episode.score for episode in report.episodes]
        if work.is_solved(returns):
            break
    work.report(reached=work.is_solved(returns), steps=report.steps)


def sentiment():
    scores, kls = [], []
    envs = gym.make_vec("ppo_gym/Sentiment-v0", 32, eval_prompts=0)
    agent = agents.LanguageAgent(work.POLICY, seed=seed, **options["agent"])
    config = PPOConfig(
        num_iterations=work.MOST_ITERATIONS, seed=seed, device="cpu", **options["settings"]
    )
    for report in PPO(envs, agent, config).iterate():
        scores.append(report.metrics["objective/scores"])
        kls.append(report.metrics["objective/kl"])
        if work.is_positive(scores, kls) or work.is_lost(kls):
            break
    work.report_sentiment(scores, kls)


def ppo():
    envs = gym.make_vec("ppo_gym/Sentiment-v0", 64, max_new_tokens=24, end_tokens=[])
    agent = agents.LanguageAgent(work.POLICY, critic="separate")
    one_iteration(envs, agent, update_epochs=2, num_minibatches=4, micro_batch_size=16)


def grpo():
    envs = text.TextVectorEnv(
        32,
        tokenizer=work.CHAT_MODEL,
        prompts=work.QUESTIONS,
        reward=work.brevity,
        max_new_tokens=64,
    )
    agent = agents.LanguageAgent(work.CHAT_MODEL, critic="none", lora_rank=8)
    one_iteration(envs, agent, **GRPO)


class Questioner:
    def start(self, rng):
        self.rng = rng
        return work.QUESTIONS[rng.integers(len(work.QUESTIONS))]

    def respond(self, reply):
        return str(self.rng.choice(work.ANSWERS)), -len(reply) / 100


def dialogue():
    agent = agents.LanguageAgent(work.CHAT_MODEL, critic="none", lora_rank=8)
    agent.tokenizer.chat_template = work.TEMPLATE
    for count, turns in [(4, 2), (32, work.TURNS)]:  # the first is to warm up
        envs = text.TextVectorEnv(
            count,
            tokenizer=agent.tokenizer,
            dialogue=Questioner,
            max_turns=turns,
            max_new_tokens=work.TURN_TOKENS,
            end_tokens=agent.tokenizer.convert_tokens_to_ids(work.CLAUSE_ENDS),
        )
        ppo = PPO(envs, agent, PPOConfig(num_iterations=1, seed=seed, device="cpu", **GRPO))
        started = time.perf_counter()
        [report] = ppo.iterate()
    work.report(
        seconds=time.perf_counter() - started,
        collecting=report.metrics["time/collect"],
        tokens=report.steps,
    )


def memory():
    model = str(work.LARGE_MODEL)
    envs = text.TextVectorEnv(
        8, tokenizer=model, prompts=work.QUESTIONS, reward=work.brevity, max_new_tokens=16
    )
    agent = agents.LanguageAgent(model, lora_rank=8, **options.get("agent", {}))
    list(PPO(envs, agent, PPOConfig(num_iterations=1, seed=seed, device="cpu")).iterate())
    work.report()


def one_iteration(envs, agent, **settings):
    """Times the second. With the option "count", counts its arithmetic instead."""
    reports = PPO(
        envs, agent, PPOConfig(num_iterations=2, seed=seed, device="cpu", **settings)
    ).iterate()
    next(reports)
    if options.get("count"):
        return work.report(flops=count_flops(reports), peak=peak_flops(agent.precision))
    started = time.perf_counter()
    next(reports)
    work.report(seconds=time.perf_counter() - started)


def count_flops(reports):
    from torch.utils.flop_counter import FlopCounterMode

    def linear(x, weight, *_, out_shape, **__):
        return 2 * out_shape.numel() * x[-1]

    with FlopCounterMode(
        display=False, custom_mapping={torch.ops.mkldnn._linear_pointwise: linear}
    ) as counter:
        next(reports)
    return counter.get_total_flops()


def peak_flops(precision):
    """Of large square products, by the faster of torch's two libraries."""
    x, best = (
        torch.randn(2048, 2048).to(torch.bfloat16 if precision == "bf16" else torch.float32),
        0.0,
    )
    for product in [
        lambda: x @ x,
        lambda: torch.ops.mkldnn._linear_pointwise(x, x, None, "none", [], ""),
    ] * 8:
        with suppress(AttributeError):
            started = time.perf_counter()
            product()
            best = max(best, 2 * len(x) ** 3 / (time.perf_counter() - started))
    return best


{x.__name__: x for x in (solve, sentiment, ppo, grpo, dialogue, memory)}.get(case, control)()
