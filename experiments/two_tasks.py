"""Draws the README's picture from the two runs of the demo.

ppo-gym train CartPole-v1 --run-dir runs/cartpole
ppo-gym train ppo_gym/Sentiment-v0 --run-dir runs/sentiment
python experiments/two_tasks.py
"""

import matplotlib.pyplot as plt

from ppo_gym import compare

PANELS = {
    "runs/cartpole": ("A small network balances a pole", "steps before it falls"),
    "runs/sentiment": ("distilgpt2 learns to praise a film", "chance that a reply is positive"),
}

figure, panels = plt.subplots(1, len(PANELS), figsize=(9, 2.6), layout="constrained")
for panel, (folder, (title, label)) in zip(panels, PANELS.items(), strict=True):
    comparison = compare([folder])
    for run in comparison.runs:
        curve = comparison.smoothed(run)
        panel.plot(curve.steps / 1000, curve.values)
    panel.set(title=title, xlabel="thousand steps", ylabel=label)
    panel.spines[["top", "right"]].set_visible(False)
figure.savefig("two_tasks.png")
print("The plot is in two_tasks.png")
