"""Does the whole pipeline work? SFT, a reward model, then PPO, judged by a classifier that took
no part in any of them.

python experiments/rlhf_pipeline.py [DEMONSTRATIONS PAIRS]

Without the two files it makes up reviews from a few templates.
"""

import random
import sys
import time
from pathlib import Path

import gymnasium as gym

from ppo_gym import PPO, PPOConfig
from ppo_gym.agents import LanguageAgent
from ppo_gym.supervised import reward_model, sft

PARTS = ["the plot", "the acting", "the script", "the ending", "the music", "every scene", "it all"]
GOOD = ["wonderful", "moving", "clever", "a delight", "beautiful", "funny", "superb", "charming"]
BAD = ["dull", "a mess", "clumsy", "tedious", "awful", "lifeless", "forgettable", "a waste of time"]
FORMS = ["I think {} is {}.", "For two hours, {} is {}.", "We sat down, and {} was {}."]
FORMS += ["In this film {} is {}, and often {}.", "Once again {} feels {} and {}."]
rng = random.Random(0)


def review(words):
    return rng.choice(FORMS).format(rng.choice(PARTS), *rng.sample(words, 2))


demonstrations, pairs = sys.argv[1:] or (
    [{"text": review(words)} for words in [GOOD, BAD] * 100],
    [{"chosen": review(GOOD), "rejected": review(BAD)} for _ in range(400)],
)
folder = Path("runs", time.strftime("rlhf-%Y%m%d-%H%M%S"))

tuned = sft("distilbert/distilgpt2", demonstrations, folder / "sft")
learned = reward_model("distilbert/distilbert-base-uncased", pairs, folder / "reward")

# The env's own reward is the SST-2 classifier. Training replaces it, and evaluation keeps it.
envs = gym.make_vec("ppo_gym/Sentiment-v0", 32, reward=learned.out)
judge = gym.make_vec("ppo_gym/Sentiment-v0", 32).held_out()
config = PPOConfig(num_iterations=20, eval_episodes=128, eval_every=20, run_dir=folder / "ppo")
result = PPO(envs, LanguageAgent(tuned.out, train_blocks=2), config, eval_envs=judge).train()

print(f"\nThe reward model got {learned.held_out['accuracy']:.0%} of its held-out pairs right.\n")
print("| model | the judge's score | KL from the SFT model |\n|---|---|---|")
for name, x in {"after SFT": result.before, "after PPO": result.after}.items():
    print(f"| {name} | {x.mean_return:.2f} ± {x.standard_error:.2f} | {abs(x.kl):.1f} |")
