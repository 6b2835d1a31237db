"""Why clip? Seven ways to use the same rollouts on CartPole, five seeds each.

python experiments/why_clip.py
"""

from dataclasses import replace

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ppo_gym import PPO, PPOConfig
from ppo_gym.agents import MLPAgent
from ppo_gym.algorithm.advantages import gae, normalize
from ppo_gym.algorithm.losses import clipped_loss

SEEDS, ITERATIONS = (1, 2, 3, 4, 5), 40
config = PPOConfig(
    num_iterations=ITERATIONS, num_steps=32, update_epochs=10, learning_rate=3e-3, gamma=0.98
)
config = replace(config, gae_lambda=0.8, ent_coef=0.0, clip_vloss=False, device="cpu")


def unclipped(batch):
    return -(batch.log_prob - batch.old_log_prob).exp() * batch.advantage


def kl(log_ratio):
    """Its mean over the old policy's steps is KL(old, new)."""
    return log_ratio.expm1() - log_ratio


def kl_penalty(batch, beta=1.0):
    return unclipped(batch) + beta * kl(batch.log_prob - batch.old_log_prob)


class Remembering(MLPAgent):
    """Keeps a rollout's observations and actions, which come in the order of its valid steps."""

    def act(self, obs, env_ids, cache, deterministic):
        self.seen = cache.setdefault("seen", [])
        choice = super().act(obs, env_ids, cache, deterministic)
        self.seen.append((obs, choice[0]))
        return choice


def trpo_step(agent, rollout, most_kl=0.01):
    """A natural gradient by conjugate gradients, and a line search (Schulman et al., 2015)."""
    obs, actions = map(torch.cat, zip(*agent.seen, strict=True))
    advantage = normalize(gae(rollout)[0][rollout.valid])
    weights = [w for w in agent.parameters() if all(w is not c for c in agent.critic.parameters())]
    old = agent.evaluate(obs, actions)[0].detach()

    def gain_and_kl():
        new = agent.evaluate(obs, actions)[0]
        return ((new - old).expm1() * advantage).mean(), kl(new - old).mean()

    def gradient(number, **options):
        parts = torch.autograd.grad(number, weights, retain_graph=True, **options)
        return torch.cat([part.flatten() for part in parts])

    gain, distance = gain_and_kl()
    kl_slope = gradient(distance, create_graph=True)
    step, residual = 0, (direction := gradient(gain))
    for _ in range(10):
        curved = gradient(kl_slope @ direction) + 0.1 * direction  # the damped Fisher matrix
        size = residual @ residual / (direction @ curved)
        step, previous, residual = step + size * direction, residual, residual - size * curved
        direction = residual + residual @ residual / (previous @ previous) * direction
    step *= (2 * most_kl / (step @ gradient(kl_slope @ step))).sqrt()
    start = parameters_to_vector(weights).detach()
    for share in 0.8 ** np.arange(15):
        vector_to_parameters(start + share * step, weights)
        gain, distance = gain_and_kl()
        if gain > 0 and distance <= most_kl:
            return
    vector_to_parameters(start, weights)


METHODS = {  # the policy loss, and what changes in the settings
    "policy gradient": (unclipped, {"update_epochs": 1, "num_minibatches": 1}),
    "unclipped reuse": (unclipped, {}),
    "KL penalty": (kl_penalty, {}),
    "TRPO": (lambda batch: 0 * batch.log_prob, {}),  # so the loop trains only the critic
    **{f"clip {epsilon}": (clipped_loss, {"clip_coef": epsilon}) for epsilon in (0.1, 0.2, 0.3)},
}


def returns(method, seed):
    """The mean return of the last 64 episodes, after each iteration."""
    loss, changes = METHODS[method]
    envs = gym.make_vec("CartPole-v1", 64)
    agent = Remembering(envs.single_observation_space, envs.single_action_space, seed=seed)
    scores, curve = [], []
    for report in PPO(
        envs, agent, replace(config, seed=seed, **changes), policy_loss=loss
    ).iterate():
        if method == "TRPO":
            trpo_step(agent, report.rollout)
        scores += [episode.score for episode in report.episodes]
        curve.append(np.mean(scores[-64:]))
    return curve


if __name__ == "__main__":
    figure, axes = plt.subplots(figsize=(8, 3.8), layout="constrained")
    print("| method | mean return over training | at the end | worst seed |\n|---|---|---|---|")
    for method in METHODS:
        curves = np.array([returns(method, seed) for seed in SEEDS])
        axes.plot(np.arange(1, ITERATIONS + 1), curves.mean(0), label=method)
        cells = [
            f"{x.mean():.0f} ± {x.std(ddof=1) / len(x) ** 0.5:.0f}"
            for x in (curves.mean(1), curves[:, -1])
        ]
        print(f"| {method} | {' | '.join(cells)} | {curves[:, -1].min():.0f} |", flush=True)
    axes.set(xlabel="iterations of 64 envs x 32 steps", ylabel="return, mean of the seeds")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig("why_clip.png")
