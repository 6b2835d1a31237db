"""TRL 1.12's PPO, the last that it had."""

import os
import tempfile
import time
from types import SimpleNamespace

import torch
import transformers
import work
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl.experimental.ppo import PPOConfig, PPOTrainer

case, options = work.options()
torch.set_num_threads(options["threads"])
os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16" if options["precision"] == "bf16" else "no"
tokenizer = AutoTokenizer.from_pretrained(work.POLICY, padding_side="left")
tokenizer.pad_token = tokenizer.convert_ids_to_tokens(188)  # a control byte, never sampled


class Sentiment(torch.nn.Module):
    """TRL wants a reward model with the policy's tokenizer. This one looks like one."""

    base_model_prefix = "judge"

    def __init__(self):
        super().__init__()
        self.classifier = AutoModelForSequenceClassification.from_pretrained(work.CLASSIFIER)
        self.tokenizer = AutoTokenizer.from_pretrained(work.CLASSIFIER)
        self.score = torch.nn.Identity()

    def judge(self, input_ids, attention_mask, **_):
        rows = [ids[mask] for ids, mask in zip(input_ids, attention_mask, strict=True)]
        texts = tokenizer.batch_decode(rows, skip_special_tokens=True)
        logits = self.classifier(**self.tokenizer(texts, padding=True, return_tensors="pt")).logits
        scores = logits.float().softmax(-1)[:, 1]
        return SimpleNamespace(hidden_states=[scores[:, None, None].expand(*input_ids.shape, 1)])


class Watch(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        clock.append(time.perf_counter())
        scores.append(logs["objective/scores"]), kls.append(logs["objective/kl"])
        if case == "sentiment" and (work.is_positive(scores, kls) or work.is_lost(kls)):
            work.report_sentiment(scores, kls)
            raise SystemExit


def training_only(policy, critic, train_blocks, lora_rank=None):
    """The top of the policy, and the critic's head at a rate that suits it. With a lambda of 1 the
    critic is a mere baseline, and its trunk is not worth a backward pass."""
    if lora_rank:
        from peft import LoraConfig, get_peft_model

        adapter = LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear")
        policy = get_peft_model(policy, adapter)
        policy.transformer.h[:-train_blocks].requires_grad_(False)
    else:
        policy.requires_grad_(False).transformer.h[-train_blocks:].requires_grad_(True)
    critic.transformer.requires_grad_(False)
    groups = [
        {"params": [weight for weight in policy.parameters() if weight.requires_grad]},
        {"params": critic.score.parameters(), "lr": 1e-4},
    ]
    return policy, torch.optim.Adam(groups, settings["learning_rate"], eps=1e-5, fused=True)


transformers.set_seed(options["seed"])
policy = AutoModelForCausalLM.from_pretrained(work.POLICY)
critic = AutoModelForSequenceClassification.from_pretrained(work.POLICY, num_labels=1)
torch.nn.init.zeros_(critic.score.weight)
if case == "sentiment":
    replies, iterations = 32, work.MOST_ITERATIONS
    settings = {"response_length": 16, "stop_token": "eos", "num_ppo_epochs": 1}
    settings |= work.RATE_AND_BETA | {"lam": 1.0}
    policy, optimizer = training_only(policy, critic, **work.SMALL_ADAPTER)
else:
    replies, iterations, optimizer = 64, 2, None
    settings = {"response_length": 24, "num_ppo_epochs": 2, "learning_rate": 3e-5, "kl_coef": 0.02}

clock, scores, kls = [], [], []
prompts = Dataset.from_dict({"input_ids": tokenizer(work.OPENINGS).input_ids})
with tempfile.TemporaryDirectory() as folder:
    config = PPOConfig(
        total_episodes=replies * iterations,
        per_device_train_batch_size=16,
        gradient_accumulation_steps=replies // 16,
        num_mini_batches=replies // 16,
        local_rollout_forward_batch_size=options.get("rollout_batch", replies),
        temperature=1.0,
        num_sample_generations=0,
        **work.trainer_options(folder),
        **settings,
    )
    trainer = PPOTrainer(
        config,
        tokenizer,
        policy,
        None,
        Sentiment(),
        prompts,
        critic,
        eval_dataset=prompts,
        optimizers=(optimizer, None),
        callbacks=[Watch()],
    )
    # Left alone, it adds up all the minibatches of an epoch, and takes one step.
    trainer.accelerator.gradient_accumulation_steps = 1
    trainer.train()
if case == "sentiment":
    work.report_sentiment(scores, kls)
else:
    work.report(seconds=clock[1] - clock[0])
