"""At ten times the work, are time and memory at most ten times as much?

python experiments/benchmarks/growth.py

The two sizes take turns for three rounds, each time in a new process, and a factor is the median of
the rounds. An iteration's time is the least of the last three, and memory is the growth of the peak
resident size from just before the envs are made. The language model is small and random, so that
the framework's own costs show.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from statistics import median

import gymnasium as gym
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from ppo_gym import PPO, PPOConfig
from ppo_gym.agents import LanguageAgent, MLPAgent
from ppo_gym.envs import TextVectorEnv


def control(envs=256, steps=64):
    made = gym.make_vec("CartPole-v1", envs)
    agent = MLPAgent(made.single_observation_space, made.single_action_space)
    return made, agent, {"num_steps": steps}


def small_agent(vocabulary=1000, **settings):
    words = {"END": 0} | {str(i): i for i in range(1, vocabulary)}
    core = Tokenizer(models.WordLevel(words, unk_token="END"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="END")
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, num_hidden_layers=2, **shape))
    return LanguageAgent(model, tokenizer, precision="fp32", **settings)


def text(envs=16, prompt=32, reply=32, prompts=100_000, **settings):
    agent = small_agent(**settings)
    made = TextVectorEnv(
        envs,
        tokenizer=agent.tokenizer,
        prompts=[f"{i // 1000} " + f"{i % 1000} " * (prompt - 1) for i in range(prompts)],
        reward=lambda completions: [len(reply) for reply in completions],
        max_prompt_tokens=prompt,
        max_new_tokens=reply,
        end_tokens=[],
    )
    return made, agent, {}


class Rambler:
    def start(self, rng):
        self.rng = rng
        return "1 2 3"

    def respond(self, reply):
        return " 7" * self.rng.integers(1, 9), len(reply) / 100


def dialogue(turns=4):
    """Replies and answers are of unequal length, so the rows are answered at different steps."""
    agent = small_agent()
    made = TextVectorEnv(
        16,
        tokenizer=agent.tokenizer,
        dialogue=Rambler,
        max_turns=turns,
        max_new_tokens=8,
        max_episode_tokens=1024,
        end_tokens=list(range(200)),
    )
    return made, agent, {}


def top_block(**sizes):
    return text(**sizes, train_blocks=1)


def peak_mb():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def run(make, iterations, sizes):
    """Seconds to set up, seconds per iteration, and MB."""
    before, started = peak_mb(), time.perf_counter()
    envs, agent, settings = make(**sizes)
    ppo = PPO(envs, agent, PPOConfig(num_iterations=iterations, device="cpu", **settings))
    clock = [time.perf_counter(), *(time.perf_counter() for _ in ppo.iterate())]
    return clock[0] - started, min(b - a for a, b in pairwise(clock[-4:])), peak_mb() - before


def measure(make, iterations=4, **sizes):
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as process:
        return process.submit(run, make, iterations, sizes).result()


def factors(make, **sizes):
    """A shared machine's speed drifts, so each timing has the usual size's just before it."""
    rounds = [
        [b / a for a, b in zip(measure(make), measure(make, **sizes), strict=True)]
        for _ in range(3)
    ]
    return [median(column) for column in zip(*rounds, strict=True)]


TENFOLD = {
    control: {"envs": 2560, "steps": 640, "iterations": 40},
    text: {"envs": 160, "prompt": 320, "reply": 320, "prompts": 1_000_000, "iterations": 40},
    top_block: {"reply": 320, "iterations": 40},
    dialogue: {"turns": 40},
}
NOISE = 1.25  # between two timings of the same work

if __name__ == "__main__":
    print("| task | ten times the | set-up | an iteration | memory |\n|---|---|---|---|---|")
    missed = []
    for make, sizes in TENFOLD.items():
        for name, size in sizes.items():
            growth = factors(make, **{name: size})
            cells = [make.__name__, name, *(f"{factor:.1f}x" for factor in growth)]
            print(f"| {' | '.join(cells)} |", flush=True)
            if max(growth[1:]) > NOISE * (1 if name == "iterations" else 10):
                missed.append(f"{make.__name__} by {name}")
    *_, memory = measure(text, 1, envs=32, reply=256, vocabulary=150_000)
    logits = 32 * 256 * 150_000 * 4 / 1e6
    print(f"\n32 replies of 256 tokens from 150,000: {memory:,.0f} MB, of {logits:,.0f} in logits.")
    missed += ["logits"] if memory > logits / 2 else []
    sys.exit(f"Grew too fast: {', '.join(missed)}" if missed else 0)
