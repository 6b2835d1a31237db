"""TRL's GRPO."""

import tempfile
import time

import torch
import transformers
import work
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

case, options = work.options()
torch.set_num_threads(options["threads"])
clock = []


class Watch(transformers.TrainerCallback):
    def on_step_begin(self, *_, **__):
        sampling = trainer.generation_config
        sampling.min_new_tokens = sampling.max_new_tokens = work.LONG if clock else work.SHORT

    def on_step_end(self, *_, **__):
        clock.append(time.perf_counter())


model = transformers.AutoModelForCausalLM.from_pretrained(work.CHAT_MODEL, dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(work.CHAT_MODEL)

with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        max_steps=2,
        num_generations=4,
        per_device_train_batch_size=options["micro_batch"],
        gradient_accumulation_steps=32 // options["micro_batch"],
        learning_rate=1e-5,
        beta=0.0,
        max_completion_length=work.LONG,
        **work.trainer_options(folder),
    )
    trainer = GRPOTrainer(
        model,
        processing_class=tokenizer,
        reward_funcs=work.brevity,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": work.QUESTIONS}),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        callbacks=[Watch()],
    )
    trainer.train()
work.report(seconds=clock[1] - clock[0])
