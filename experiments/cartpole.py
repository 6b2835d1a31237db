"""Does PPO balance the pole? The quick check before any slower experiment.

python experiments/cartpole.py
"""

import gymnasium as gym

from ppo_gym import PPO, PPOConfig
from ppo_gym.agents import MLPAgent

config = PPOConfig(
    total_timesteps=100_000,
    num_steps=32,
    update_epochs=8,
    learning_rate=2e-3,
    gae_lambda=0.9,
    norm_reward=True,
    ent_coef=0.0,
    clip_vloss=False,
    seed=1,
)

envs = gym.make_vec("CartPole-v1", 64)
eval_envs = gym.make_vec("CartPole-v1", 20)
agent = MLPAgent(envs.single_observation_space, envs.single_action_space, seed=config.seed)

PPO(envs, agent, config, eval_envs=eval_envs).train()
