"""Does each of two sharded ranks hold only its share? It needs 15 GB of memory and 20 GB of disk.

python experiments/benchmarks/shards.py

A random model of Qwen2.5-0.5B's shape, saved in bf16, trains all weights for two iterations
with a checkpoint: once whole in one process, and once sharded over two on gloo. The figure is each
process's peak resident size, from its start.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

WORDS = 151_936


def save():
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

    core = Tokenizer(models.WordLevel({str(i): i for i in range(WORDS)}, "0"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained("words")
    shape = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
    shape |= {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True}
    config = Qwen2Config(vocab_size=WORDS, **shape)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained("m")


def train():
    from ppo_gym import PPO, PPOConfig
    from ppo_gym.agents import LanguageAgent
    from ppo_gym.envs import TextVectorEnv

    agent = LanguageAgent("m", "words", shard=True, precision="fp32")
    print(f"loaded {peak():.2f}", flush=True)
    envs = TextVectorEnv(
        4,
        tokenizer=agent.tokenizer,
        prompts=[f"{i} " * 16 for i in range(8)],
        reward=lambda completions: [hash(reply) % 2 for reply in completions],
        max_new_tokens=2,
    )
    settings = {"num_iterations": 2, "num_minibatches": 1, "checkpoint_every": 2, "quiet": True}
    PPO(envs, agent, PPOConfig(shard=True, run_dir="run", device="cpu", **settings)).train()
    print(f"trained {peak():.2f}", flush=True)


def peak():
    return (
        int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text(encoding="utf-8"))[1])
        * 1024
        / 1e9
    )


def peaks(*launcher):
    shutil.rmtree("run", ignore_errors=True)
    command = [sys.executable, *launcher, os.path.abspath(__file__), "train"]
    said = subprocess.check_output(
        command, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    return [
        list(map(float, re.findall(rf"{when} ([\d.]+)", said))) for when in ("loaded", "trained")
    ]


if __name__ == "__main__" and sys.argv[1:]:
    {"save": save, "train": train}[sys.argv[1]]()
elif __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"--master-addr 127.0.0.1 --master-port {free.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        subprocess.run([sys.executable, __file__, "save"], check=True)
        [loaded], [whole] = peaks()
        print(f"whole: {loaded} GB once loaded, and {whole} GB in all", flush=True)
        loaded, shards = peaks(*f"-m torch.distributed.run --nproc-per-node 2 {address}".split())
        print(
            f"sharded: {loaded} GB once loaded, and {shards} GB in all: {max(shards) / whole:.3f}x"
        )
    sys.exit(0 if max(shards) <= 0.65 * whole else "A rank holds more than 0.65 of the whole.")
