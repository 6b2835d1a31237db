"""Can distilgpt2 learn to continue a review positively, and still write English?

python experiments/sentiment.py
"""

import gymnasium as gym

from ppo_gym import PPO, PPOConfig
from ppo_gym.agents import LanguageAgent

config = PPOConfig(
    num_iterations=32,
    num_steps=None,
    learning_rate=3.5e-4,
    kl_coef=0.007,
    eval_episodes=64,
    seed=1,
)

envs = gym.make_vec("ppo_gym/Sentiment-v0", 32)
eval_envs = envs.held_out()
agent = LanguageAgent("distilbert/distilgpt2", train_blocks=2, seed=config.seed)

PPO(envs, agent, config, eval_envs=eval_envs).train()
