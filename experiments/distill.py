"""Distillation: how many episodes does a pupil need, beside the PPO that trained its teacher?

python experiments/distill.py [control | text]

A control policy is distilled into one under a third of its size, and a language model into its
untrained self. The pupil learns from no reward. Its scores are only counted. The control task
needs Box2D.
"""

import sys
from statistics import fmean

import ppo_gym

TASKS = {
    "control": ("LunarLander-v3", {"hidden_sizes": (32, 32)}),
    "text": ("ppo_gym/Fields-v0", {}),
}
RECENT = 32


class Scores(list):
    """A callback that keeps each training episode's score, and stops the run at a `goal`."""

    def __init__(self, goal=None):
        self.goal = goal

    def __call__(self, report):
        self += [episode.score for episode in report.episodes]
        return self.goal is not None and self.episodes_until(self.goal) is not None

    def episodes_until(self, goal):
        ends = range(RECENT, len(self) + 1)
        return next((end for end in ends if fmean(self[end - RECENT : end]) >= goal), None)


for task in sys.argv[1:] or TASKS:
    env_id, of_pupil = TASKS[task]
    for seed in (1, 2, 3):
        teacher = ppo_gym.make(env_id, seed=seed, quiet=True).train(callbacks=[by_ppo := Scores()])
        before, after = teacher.before.mean_return, teacher.after.mean_return
        goal = before + 0.9 * (after - before)

        pupil = ppo_gym.make(
            env_id, recipe="distill", reference=teacher.run_dir, seed=seed, quiet=True, **of_pupil
        ).train(callbacks=[by_pupil := Scores(goal)])
        print(
            f"{env_id}, seed {seed}: the teacher went from {before:.3g} to {after:.3g}. Reaching "
            f"{goal:.3g} took PPO {by_ppo.episodes_until(goal)} episodes of its {len(by_ppo)}, and "
            f"the pupil {by_pupil.episodes_until(goal)}. It then scores "
            f"{pupil.after.mean_return:.3g} on held-out ones.",
            flush=True,
        )
