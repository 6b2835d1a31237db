"""At ten times the work, are time and memory at most ten times as much?

python experiments/benchmarks/growth.py

Each size runs in a process of its own. Time is of the quickest iteration, and memory is the growth
of the peak resident size from just before the envs are made. The language model is small and
random, so that the framework's own costs show.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise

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


def text(envs=16, prompt=32, reply=32, prompts=100_000, vocabulary=1000):
    words = {"END": 0} | {str(i): i for i in range(1, vocabulary)}
    core = Tokenizer(models.WordLevel(words, unk_token="END"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="END")
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, num_hidden_layers=2, **shape))
    different = [f"{i} " * prompt for i in range(1000)]
    made = TextVectorEnv(
        envs,
        tokenizer=tokenizer,
        prompts=different * (prompts // 1000),
        reward=lambda completions: [len(reply) for reply in completions],
        max_prompt_tokens=prompt,
        max_new_tokens=reply,
        end_tokens=[],
    )
    return made, LanguageAgent(model, tokenizer, precision="fp32"), {}


def peak_mb():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def run(make, iterations, sizes):
    before = peak_mb()
    envs, agent, settings = make(**sizes)
    reports = PPO(
        envs, agent, PPOConfig(num_iterations=iterations, device="cpu", **settings)
    ).iterate()
    clock = [time.perf_counter(), *(time.perf_counter() for _ in reports)]
    return min(b - a for a, b in pairwise(clock)), peak_mb() - before


def measure(make, iterations=4, **sizes):
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as process:
        return process.submit(run, make, iterations, sizes).result()


TENFOLD = {
    control: {"envs": 2560, "steps": 640, "iterations": 40},
    text: {"envs": 160, "prompt": 320, "reply": 320, "prompts": 1_000_000, "iterations": 40},
}

if __name__ == "__main__":
    print("| task | ten times the | time per iteration | memory |\n|---|---|---|---|")
    for make, sizes in TENFOLD.items():
        seconds, memory = measure(make)
        for name, size in sizes.items():
            longer, larger = measure(make, **{name: size})
            cells = [make.__name__, name, f"{longer / seconds:.1f}x", f"{larger / memory:.1f}x"]
            print(f"| {' | '.join(cells)} |", flush=True)
    _, memory = measure(text, 1, envs=32, reply=256, vocabulary=150_000)
    print(f"\n32 replies of 256 tokens from 150,000: {memory:.0f} MB. Their logits are 4,915 MB.")
