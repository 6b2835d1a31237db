"""What does clipping do to a policy of three actions? No env and no network: just the objective.

python experiments/clipping_by_hand.py
"""

import matplotlib.pyplot as plt
import torch

from ppo_gym.algorithm.losses import clipped_objective

OLD = torch.tensor([0.5, 0.3, 0.2])
ADVANTAGE = torch.tensor([-1.0, 0.5, 2.0])


def unclipped_objective(log_prob, old_log_prob, advantage):
    return (log_prob - old_log_prob).exp() * advantage


def ascend(objective, steps=60, rate=0.05):
    """The probabilities after each step of gradient ascent on the logits, `[steps + 1, 3]`."""
    logits, path = OLD.log().requires_grad_(), [OLD]
    for _ in range(steps):
        expected = OLD @ objective(logits.log_softmax(0), OLD.log(), ADVANTAGE)
        logits = logits + rate * torch.autograd.grad(expected, logits)[0]
        path.append(logits.detach().softmax(0))
    return torch.stack(path)


figure, (shape, course) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
ratio = torch.linspace(0.2, 1.8, 161)
for name, objective, style in [
    ("clipped", clipped_objective, "-"),
    ("unclipped", unclipped_objective, ":"),
]:
    path = ascend(objective)
    print(f"{name:>9}: " + ", ".join(f"{p:.3f}" for p in path[-1]))
    for action, advantage in enumerate(ADVANTAGE):
        values = objective(ratio.log(), torch.zeros_like(ratio), advantage.expand_as(ratio))
        shape.plot(ratio, values, style, color=f"C{action}", label=f"A = {advantage:g}, {name}")
        course.plot(path[:, action], style, color=f"C{action}")

shape.axvspan(0.8, 1.2, color="0.93")
shape.set(xlabel="ratio of the new probability to the old", ylabel="objective")
course.set(xlabel="gradient steps on the same data", ylabel="probability of each action")
figure.legend(loc="outside right center", frameon=False)
figure.savefig("clipping_by_hand.png")
print("The plot is in clipping_by_hand.png")
