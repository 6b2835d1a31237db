"""TRL's GRPO, in one turn or with a tool."""

import random
import tempfile
import time

import torch
import transformers
import work
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import grpo_trainer

case, options = work.options()
torch.set_num_threads(options["threads"])
clock, sampled = [], [0]


class Watch(transformers.TrainerCallback):
    def on_step_begin(self, *_, **__):
        if tools:  # two turns are enough to warm up
            trainer.max_tool_calling_iterations = work.TURNS - 1 if clock else 1

    def on_step_end(self, *_, **__):
        clock.append(time.perf_counter())
        sampled.append(0)


def ask() -> str:
    """Gives the next question."""
    return random.choice(work.ANSWERS)


def as_a_call(tokenizer, ids, **_):
    """An untrained model calls no tool, so every reply counts as a call."""
    sampled[-1] += len(ids)
    call = {"type": "function", "function": {"name": "ask", "arguments": {}}}
    return {"role": "assistant", "content": tokenizer.decode(ids), "tool_calls": [call]}


model = transformers.AutoModelForCausalLM.from_pretrained(work.CHAT_MODEL, dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(work.CHAT_MODEL)
tools, lengths = None, {"max_completion_length": 64}
if case == "dialogue":
    grpo_trainer.parse_response, tools = as_a_call, [ask]
    tokenizer.chat_template, tokenizer.response_template = work.TEMPLATE, {}
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(work.CLAUSE_ENDS)
    lengths = {
        "max_completion_length": 512,
        "generation_kwargs": {"max_new_tokens": work.TURN_TOKENS},
    }

with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        max_steps=2,
        num_generations=4,
        per_device_train_batch_size=options["micro_batch"],
        gradient_accumulation_steps=32 // options["micro_batch"],
        learning_rate=1e-5,
        beta=0.0,
        **lengths,
        **work.trainer_options(folder),
    )
    trainer = GRPOTrainer(
        model,
        processing_class=tokenizer,
        reward_funcs=work.brevity,
        tools=tools,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": work.QUESTIONS}),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        callbacks=[Watch()],
    )
    trainer.train()
work.report(seconds=clock[1] - clock[0], **{"tokens": sampled[1]} if tools else {})
