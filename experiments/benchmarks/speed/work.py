"""The work that every side does, and how it reports. It imports no library of any side."""

import json
import sys
from pathlib import Path
from statistics import fmean

# Each has an actor and a critic of 64 x 64 tanh units. The first two iterations are not timed.
CONTROL = {
    #                  env, envs, steps, minibatches, epochs, timed iterations
    "cartpole-small": ("CartPole-v1", 4, 128, 4, 4, 60),
    "cartpole-wide": ("CartPole-v1", 256, 32, 4, 4, 20),
    "cheetah": ("HalfCheetah-v5", 1, 2048, 32, 10, 4),
}
WARM_UP = 2

POLICY = "distilbert/distilgpt2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENINGS = (
    (Path(__file__).parents[3] / "envs/text/review_openings.txt").read_text("utf-8").splitlines()
)
QUESTIONS = [
    [{"role": "user", "content": question}]
    for question in (
        "What is the capital of France?",
        "Name a fruit.",
        "Why is the sky blue?",
        "Say hello in Spanish.",
        "How do I boil an egg?",
        "What is 2 + 2?",
        "Give me one tip for sleeping well.",
        "Who wrote Hamlet?",
    )
]
SHORT, LONG = 64, 256  # tokens in each reply of the long cases: to warm up, and to be timed
# The same for both sides. Higher rates are sooner on some seeds, and pass the KL limit on most.
SMALL_ADAPTER = {"lora_rank": 2, "train_blocks": 4}
RATE_AND_BETA = {"learning_rate": 3e-3, "kl_coef": 0.02}
MOST_ITERATIONS = 48  # on the way to a sentiment score


def brevity(completion_ids, **_):
    return [-len(ids) / 64 for ids in completion_ids]


def is_solved(returns):
    return len(returns) >= 100 and fmean(returns[-100:]) >= 475


def is_positive(scores, kls):
    """Given the means of each iteration of 32 replies: over the last 128."""
    return len(scores) >= 4 and fmean(scores[-4:]) >= 0.85 and fmean(kls[-4:]) <= 10


def is_lost(kls):
    return fmean(kls[-4:]) > 13


def options():
    """The case, and the seed, threads, precision and whatever else run.py has chosen."""
    return sys.argv[1], json.loads(sys.argv[2])


def trainer_options(folder):
    """For both of TRL's trainers: nothing is saved, logged or computed twice."""
    chosen = options()[1]
    return {
        "output_dir": folder,
        "gradient_checkpointing": False,
        "bf16": chosen["precision"] == "bf16",
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "seed": chosen["seed"],
    }


def report(**results):
    print("RESULT", json.dumps(results), flush=True)


def report_sentiment(scores, kls):
    last = {"score": round(fmean(scores[-4:]), 3), "kl": round(fmean(kls[-4:]), 1)}
    report(reached=is_positive(scores, kls), iterations=len(scores), **last)
