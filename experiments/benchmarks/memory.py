"""How much memory does a model need? A formula, its check on small models, and what it says of
larger ones. Prints the tables of docs/devices.md.

python experiments/benchmarks/memory.py

It measures the peak of live tensors in an iteration, as a GPU's allocator would count it.
"""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ppo_gym import PPO, PPOConfig
from ppo_gym.agents import LanguageAgent
from ppo_gym.envs import TextVectorEnv

WAYS = {"all weights": {}, "top 2 blocks": {"train_blocks": 2}, "LoRA, rank 8": {"lora_rank": 8}}
SMALL = ("HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m")
# The shapes of Qwen2.5: blocks, width, the MLP's width, heads, key-value heads, tied embeddings.
LARGE = {
    "0.5B": (24, 896, 4864, 14, 2, True),
    "1.5B": (28, 1536, 8960, 12, 2, True),
    "7B": (28, 3584, 18944, 28, 4, False),
}


@dataclass(frozen=True)
class Work:
    envs: int
    micro_batch: int
    prompt: int
    reply: int


def calculated(config, work, train_blocks=None, lora_rank=None, ranks=1, checkpointing=False):
    """GB per rank, in fp32, with a shared critic and a reference."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    block = model.base_model.layers[0]
    linear = [x for x in block.modules() if isinstance(x, torch.nn.Linear)]
    depth, width, vocabulary = config.num_hidden_layers, config.hidden_size, config.vocab_size
    weights, per_block = model.num_parameters(), sum(x.numel() for x in block.parameters())
    trained = train_blocks * per_block if train_blocks else weights
    if lora_rank:
        trained = depth * lora_rank * sum(x.in_features + x.out_features for x in linear)

    tokens = work.prompt + work.reply
    kv_width = (
        width
        * getattr(config, "num_key_value_heads", config.num_attention_heads)
        / config.num_attention_heads
    )
    cache = work.envs * tokens * depth * 2 * kv_width
    per_token, kept = sum(x.in_features + x.out_features for x in linear), train_blocks or depth
    per_token = per_token + kept * width if checkpointing else kept * per_token
    logits = 4 * min(2**25, work.micro_batch * work.reply * vocabulary)
    update = trained / ranks + work.micro_batch * tokens * per_token + logits
    update += (
        2 * width * vocabulary * (trained == weights)
    )  # the embeddings' gradient, in the making
    gathered = (weights - (depth - 2) * per_block) * (ranks > 1)  # embeddings, head and two blocks
    replayed = work.envs * tokens * width * bool(train_blocks and ranks == 1 and not checkpointing)
    return 4 * ((weights + 3 * trained) / ranks + gathered + replayed + max(cache, update)) / 1e9


def measured(name, work, settings):
    envs = TextVectorEnv(
        work.envs,
        tokenizer=name,
        prompts=[letter + " the" * (work.prompt - 1) for letter in "abcdefgh"],
        chat_template=False,
        reward=lambda completions: [len(reply) for reply in completions],
        max_new_tokens=work.reply,
        end_tokens=[],
    )
    agent = LanguageAgent(name, precision="fp32", **settings)
    ppo = PPO(
        envs, agent, PPOConfig(micro_batch_size=work.micro_batch, num_minibatches=1, device="cpu")
    )
    held = [
        *agent.parameters(),
        *ppo.reference.tensors.values(),
        *ppo.learner.optimizer.tensors().values(),
    ]
    with torch.profiler.profile(profile_memory=True) as profile:
        next(ppo.iterate())
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    changes = torch.tensor([x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())])
    return (sum(x.nbytes for x in held) + int(changes.cumsum(0).max())) / 1e9


if __name__ == "__main__":
    small = Work(envs=8, micro_batch=4, prompt=112, reply=16)
    print("| model | trained | calculated | measured |\n|---|---|---|---|")
    for name in SMALL:
        for way, settings in WAYS.items():
            with ProcessPoolExecutor(1, max_tasks_per_child=1) as process:
                peak = process.submit(measured, name, small, settings).result()
            expected = calculated(AutoConfig.from_pretrained(name), small, **settings)
            print(f"| {name.split('/')[1]} | {way} | {expected:.2f} | {peak:.2f} |", flush=True)

    usual = Work(envs=32, micro_batch=2, prompt=256, reply=256)
    ways = WAYS | {"LoRA, gradient checkpointing": {"lora_rank": 8, "checkpointing": True}}
    ways |= {f"all weights, sharded over {n}": {"ranks": n} for n in (2, 8)}
    print(f"\n| trained | {' | '.join(LARGE)} |\n|---|---|---|---|")
    names = (
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
        "tie_word_embeddings",
    )
    for way, settings in ways.items():
        shapes = [dict(zip(names, shape, strict=True)) for shape in LARGE.values()]
        cells = [
            calculated(AutoConfig.for_model("qwen2", vocab_size=152_000, **x), usual, **settings)
            for x in shapes
        ]
        print(f"| {way} | {' | '.join(f'{x:.1f}' for x in cells)} |")
    largest = AutoConfig.for_model("qwen2", vocab_size=152_000, **shapes[-1])
    with_a_server = Work(envs=0, micro_batch=8, prompt=256, reply=768)
    planned = calculated(largest, with_a_server, ranks=6, checkpointing=True)
    print(f"\n7B on six trainers, with a server: {planned:.0f} GB each")
