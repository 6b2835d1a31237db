"""One PPO call, three tasks: Blackjack as numbers, Blackjack as words, and a suite's puzzle.

pip install ".[lora,plots,reasoning-gym]"
python experiments/swap_envs.py
"""

import gymnasium as gym
import matplotlib.pyplot as plt

from ppo_gym import PPO, PPOConfig, compare, preset
from ppo_gym.agents import LanguageAgent, MLPAgent

SMALL, CHAT = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def mlp_on_blackjack():
    envs, held_out = gym.make_vec("Blackjack-v1", 128), gym.make_vec("Blackjack-v1", 128)
    agent = MLPAgent(envs.single_observation_space, envs.single_action_space)
    config = PPOConfig(num_iterations=150, num_steps=None, learning_rate=3e-3, eval_episodes=10_000)
    return envs, held_out, agent, config


def distilgpt2_on_blackjack():
    envs = gym.make_vec("ppo_gym/Gymnasium-v0", 128, task="Blackjack-v1", tokenizer=SMALL)
    tuned = preset("few-replies")
    return envs, envs.held_out(), LanguageAgent(SMALL, **tuned.agent), tuned.config


def smollm2_on_needle_haystack():
    """Who likes what? One of three statements says. Only the exact name is paid."""
    envs = gym.make_vec(
        "ppo_gym/ReasoningGym-v0",
        32,
        task="needle_haystack",
        env_kwargs={"min_num_statements": 3, "max_num_statements": 3, "instruction": ""},
        tokenizer=CHAT,
        system_prompt="Be brief.",
        max_new_tokens=6,
        stop_strings=[" ", ".", ",", ":"],  # the reply is its first word
    )
    config = PPOConfig(
        num_iterations=16,
        num_minibatches=4,
        learning_rate=1e-3,
        kl_coef=0.0,
        log_kl=False,
        eval_episodes=128,
        eval_every=16,
    )
    return envs, envs.held_out(), LanguageAgent(CHAT, lora_rank=8), config


if __name__ == "__main__":
    tasks = {
        "An MLP plays Blackjack": mlp_on_blackjack,
        "distilgpt2 plays it in words": distilgpt2_on_blackjack,
        "SmolLM2 answers a puzzle": smollm2_on_needle_haystack,
    }
    figure, panels = plt.subplots(1, len(tasks), figsize=(10, 3.2), layout="constrained")
    for (title, task), panel in zip(tasks.items(), panels, strict=True):
        envs, held_out, agent, config = task()
        result = PPO(envs, agent, config, eval_envs=held_out).train()  # the same for all three

        comparison = compare([result.run_dir])
        curve = comparison.smoothed(comparison.runs[0])
        panel.plot(curve.steps / 1000, curve.values)
        panel.set(title=title, xlabel="thousand steps", ylabel="return")
    figure.savefig("swap_envs.png")
    print("The plot is in swap_envs.png")
