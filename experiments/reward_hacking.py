"""What is the KL penalty for? The same reward, without one and with one.

python experiments/reward_hacking.py
"""

import gymnasium as gym
import matplotlib.pyplot as plt

from ppo_gym import PPO, PPOConfig, compare
from ppo_gym.agents import LanguageAgent

CURVES = {
    "objective/scores": "score",
    "objective/kl": "KL from the start, per reply",
    "text/distinct_word_pairs": "share of word pairs that are distinct",
}

figure, panels = plt.subplots(1, len(CURVES), figsize=(10, 3.2), layout="constrained")
for kl_coef in (0.0, 0.05):
    config = PPOConfig(
        num_iterations=36, learning_rate=8e-4, anneal_lr=False, kl_coef=kl_coef, eval_episodes=32
    )
    envs = gym.make_vec("ppo_gym/Sentiment-v0", 32)
    agent = LanguageAgent("distilbert/distilgpt2", train_blocks=2)
    result = PPO(envs, agent, config, eval_envs=envs.held_out()).train()
    print(f"\nWith kl_coef {kl_coef:g} the monitor warned of: {result.warnings or 'nothing'}\n")

    [run] = compare([result.run_dir]).runs
    for panel, (tag, title) in zip(panels, CURVES.items(), strict=True):
        panel.plot(run.curves[tag].steps, run.curves[tag].values, label=f"β = {kl_coef:g}")
        panel.set(title=title, xlabel="steps")

panels[0].legend(frameon=False)
figure.savefig("reward_hacking.png")
print("The plot is in reward_hacking.png")
