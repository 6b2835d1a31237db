"""Random network distillation (Burda et al., 2019) gets a car up a hill where plain PPO fails.

python experiments/curiosity.py

The flag pays 100 and every push costs a little, so a policy that has never seen the flag learns to
stand still. Here the car has 200 steps. The bonus is a network's error at imitating a fixed random
one, which is largest in the states that it has seen least.
"""

import torch
from torch import nn

import ppo_gym

SEEDS, SOLVED = [1, 2, 3, 4, 5], 80  # standing still scores 0


def network(inputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16)
    )


class Curiosity(nn.Module):
    """As a module, it is checkpointed with the run, and so is its optimiser."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        low, high = torch.tensor(observation_space.low), torch.tensor(observation_space.high)
        self.register_buffer("middle", (high + low) / 2)
        self.register_buffer("scale", 10 / (high - low))
        self.target, self.predictor = network(len(low)).requires_grad_(False), network(len(low))
        self.optimizer = torch.optim.Adam(self.predictor.parameters(), 1e-3)

    def error(self, observations):
        scaled = (observations - self.middle) * self.scale
        return (self.predictor(scaled) - self.target(scaled)).square().mean(-1)

    def forward(self, rollout):
        novelty = self.error(rollout.next_observations).detach()
        for _ in range(4):
            self.optimizer.zero_grad()
            self.error(rollout.next_observations[rollout.valid]).mean().backward()
            self.optimizer.step()
        # Bounded, so that it never pays to stay away from the flag.
        return (0.3 * novelty / novelty[rollout.valid].mean()).clamp(max=0.9)


if __name__ == "__main__":
    settings = {"preset": "continuous", "total_timesteps": 150_000, "seed": SEEDS, "quiet": True}
    settings["env_kwargs"] = {"max_episode_steps": 200}
    for name, bonus in (("plain PPO", None), ("with curiosity", Curiosity)):
        results = ppo_gym.make("MountainCarContinuous-v0", bonus=bonus, **settings).train()
        returns = [round(result.after.mean_return) for result in results]
        print(f"{name}: {sum(x > SOLVED for x in returns)} of 5 seeds solve it, with {returns}")
