"""TRL's GRPO."""

import tempfile
import time

import torch
import transformers
import work
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

_, options = work.options()
torch.set_num_threads(options["threads"])
clock = []


class Watch(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        clock.append(time.perf_counter())


with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        max_steps=2,
        num_generations=4,
        per_device_train_batch_size=options["micro_batch"],
        gradient_accumulation_steps=32 // options["micro_batch"],
        max_completion_length=64,
        learning_rate=1e-5,
        beta=0.0,
        model_init_kwargs={"dtype": torch.float32},
        **work.trainer_options(folder),
    )
    GRPOTrainer(
        work.CHAT_MODEL,
        reward_funcs=work.brevity,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": work.QUESTIONS}),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        callbacks=[Watch()],
    ).train()
work.report(seconds=clock[1] - clock[0])
