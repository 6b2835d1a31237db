"""Can a small chat model learn to use a tool? It must look a password up, then say it.

python experiments/lookup.py

The env is the `Lookup` class in envs/text/puzzles.py. A policy that ignores the tool's answer gets
at most 0.265, so a return above that shows that the model reads it.
"""

import gymnasium as gym

from ppo_gym import PPO, PPOConfig
from ppo_gym.agents import LanguageAgent

config = PPOConfig(
    num_iterations=12, num_minibatches=4, learning_rate=1e-3, eval_episodes=64, seed=1
)

envs = gym.make_vec("ppo_gym/Lookup-v0", 32)
eval_envs = envs.held_out()
agent = LanguageAgent("HuggingFaceTB/SmolLM2-135M-Instruct", lora_rank=8, seed=config.seed)

PPO(envs, agent, config, eval_envs=eval_envs).train()
