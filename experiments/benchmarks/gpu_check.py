"""Times sampling and an update on a random model of Qwen2.5-0.5B's shape, beside `generate`.

python experiments/benchmarks/gpu_check.py [--device cpu --blocks 1 --rows 4 --tokens 4]
"""

import argparse
import time

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

from ppo_gym import PPO, PPOConfig
from ppo_gym.agents import LanguageAgent
from ppo_gym.envs import TextVectorEnv

WORDS, PROMPT_TOKENS = 151_936, 64

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--device", default="cuda")
parser.add_argument("--blocks", type=int, default=24)
parser.add_argument("--rows", type=int, default=64)
parser.add_argument("--tokens", type=int, default=128, help="in each reply")
args = parser.parse_args()
if args.device == "cuda" and not torch.cuda.is_available():
    parser.error("torch finds no CUDA device. Install its CUDA build, or pass --device.")

core = Tokenizer(models.WordLevel({str(i): i for i in range(WORDS)}, "0"))
core.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
shape = Qwen2Config(
    vocab_size=WORDS,
    hidden_size=896,
    intermediate_size=4864,
    num_hidden_layers=args.blocks,
    num_attention_heads=14,
    num_key_value_heads=2,
    tie_word_embeddings=True,
)
model = AutoModelForCausalLM.from_config(shape).eval()
ids = torch.randint(WORDS, (args.rows, PROMPT_TOKENS))


def seconds_to_generate(dtype):
    """The quicker of two tries."""
    plain = AutoModelForCausalLM.from_config(shape, dtype=dtype).to(args.device).eval()
    prompts, times = ids.to(args.device), []
    for _ in range(2):
        started = time.perf_counter()
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": args.tokens}
        plain.generate(prompts, attention_mask=torch.ones_like(prompts), **options).cpu()
        times.append(time.perf_counter() - started)
    return min(times)


envs = TextVectorEnv(
    args.rows,
    tokenizer=tokenizer,
    prompts=[" ".join(map(str, row)) for row in ids.tolist()],
    reward=lambda completions: [len(reply) / 100 for reply in completions],
    max_prompt_tokens=PROMPT_TOKENS,
    max_new_tokens=args.tokens,
    end_tokens=[],
)
agent = LanguageAgent(model, tokenizer, lora_rank=8)
*_, report = PPO(envs, agent, PPOConfig(num_iterations=2, device=args.device)).iterate()
ours = report.metrics["time/collect"]
theirs = seconds_to_generate(torch.bfloat16 if agent.precision == "bf16" else torch.float32)
print(f"{args.rows} replies of {args.tokens} tokens on {args.device}, in {agent.precision}")
print(
    f"sampling: {ours:.2f} s, and generate without an adapter {theirs:.2f} s ({theirs / ours:.2f}x)"
)
print(f"update: {report.metrics['time/update']:.2f} s")
print(f"sampler gap: {report.metrics['losses/sampler_gap']:.1e}")
