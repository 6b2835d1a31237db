"""Are our losses and advantages TRL's? Both sides start from the same rows and weights.

    pip install trl==1.20.0
    python experiments/benchmarks/trl_agreement.py

Each side tokenises for itself, and TRL's numbers come out of its own trainers.
"""

import copy
import sys
import tempfile

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from ppo_gym.algorithm.advantages import Rollout, grpo, rloo
from ppo_gym.config.stages import DPOSettings, RewardModelSettings, SFTSettings
from ppo_gym.data import rows as data
from ppo_gym.supervised import encoding, objectives

POLICY, ENCODER = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"
CPU, TOLERANCE, GROUP = torch.device("cpu"), 1e-5, 4
PAIRS = [
    {"prompt": "The film was", "chosen": " a joy from start to end.", "rejected": " dull."},
    {"prompt": "Review:", "chosen": " Sharp and funny.", "rejected": " I left after an hour."},
    {"prompt": "As for the music, it", "chosen": " soars.", "rejected": " never once stops."},
]
DEMONSTRATIONS = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
scratch = tempfile.TemporaryDirectory()
COMMON = {"output_dir": scratch.name, "use_cpu": True, "bf16": False, "report_to": "none"}
COMMON |= {"gradient_checkpointing": False}


def their_loss(trainer):
    batch = trainer.data_collator(list(trainer.train_dataset))
    return trainer.compute_loss(trainer.model.eval(), batch)


def our_loss(objective, rows, layouts, encode):
    examples = [encode(row) for row in data.read_rows(rows, layouts)]
    return objective.terms(examples)["loss"].sum() / objective.count(examples)


def for_policy(row):
    return encoding.PolicyEncoder(AutoTokenizer.from_pretrained(POLICY), None, 1024)(row)


def sft():
    ours = objectives.SFT(POLICY, SFTSettings(precision="fp32"))
    theirs = trl.SFTTrainer(
        AutoModelForCausalLM.from_pretrained(POLICY),
        trl.SFTConfig(**COMMON),
        train_dataset=Dataset.from_list(DEMONSTRATIONS),
    )
    return our_loss(ours, DEMONSTRATIONS, "demonstrations", for_policy), their_loss(theirs)


def dpo():
    ours = objectives.DPO(POLICY, DPOSettings(precision="fp32"))
    ours.place(CPU, shard=False)  # which takes the reference
    for weight in ours.model.parameters():  # at the reference, any loss would be log 2
        weight += 2e-3 * torch.randn_like(weight)
    start, moved = (AutoModelForCausalLM.from_pretrained(POLICY) for _ in range(2))
    moved.load_state_dict(ours.model.model.state_dict())
    theirs = trl.DPOTrainer(
        moved, start, trl.DPOConfig(beta=0.1, **COMMON), train_dataset=Dataset.from_list(PAIRS)
    )
    return our_loss(ours, PAIRS, "pairs", for_policy), their_loss(theirs)


def reward_model():
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    ours = objectives.RewardModel(ENCODER, tokenizer, RewardModelSettings())
    ours.model.classifier.weight *= 20  # scores that are far enough apart to tell
    # TRL appends an end token unless the text has one. An encoder's tokenizer adds its own.
    rows = [{key: x["prompt"] + x[key] for key in ("chosen", "rejected")} for x in PAIRS]
    encoded = [{f"{key}_ids": tokenizer.encode(text) for key, text in x.items()} for x in rows]
    theirs = trl.RewardTrainer(
        copy.deepcopy(ours.model),
        trl.RewardConfig(center_rewards_coefficient=0.01, **COMMON),
        train_dataset=Dataset.from_list(encoded),
        processing_class=tokenizer,
    )
    loss = our_loss(ours, PAIRS, "pairs", encoding.RewardModelEncoder(tokenizer, None, 512))
    return loss, their_loss(theirs)


def advantages(estimator, trainer_class, config_class):
    scores = torch.cat([torch.randn(2 * GROUP), torch.full([GROUP], 0.5)])  # one group is level
    rows = [{"prompt": pair["prompt"]} for pair in PAIRS for _ in range(GROUP)]
    sizes = {"per_device_train_batch_size": len(rows), "num_generations": GROUP}
    trainer = trainer_class(
        POLICY,
        reward_funcs=lambda **_: scores.tolist(),
        args=config_class(max_completion_length=2, beta=0.0, **sizes, **COMMON),
        train_dataset=Dataset.from_list(rows),
    )
    trainer.model.train()
    theirs = trainer._generate_and_score_completions(rows)["advantages"]
    every = torch.ones(1, len(rows), dtype=torch.bool)
    rollout = Rollout(
        rewards=scores[None],
        values=0 * scores[None],
        next_values=0 * scores[None],
        ends=every,
        valid=every,
        group=torch.arange(len(rows)) // GROUP,
        gamma=1.0,
        gae_lambda=1.0,
    )
    return estimator(rollout)[0], theirs


CASES = {
    "SFT loss": sft,
    "reward loss": reward_model,
    "DPO loss": dpo,
    "GRPO advantages": lambda: advantages(grpo, trl.GRPOTrainer, trl.GRPOConfig),
    "RLOO advantages": lambda: advantages(rloo, trl.RLOOTrainer, trl.RLOOConfig),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        results = {name: case() for name, case in CASES.items()}
    gaps = {name: float((ours - theirs).abs().max()) for name, (ours, theirs) in results.items()}
    print(f"| | largest value | largest difference from TRL {trl.__version__} |\n|---|---|---|")
    for name, (ours, _) in results.items():
        print(f"| {name} | {ours.abs().max():.4f} | {gaps[name]:.1e} |")
    sys.exit(0 if all(gap <= TOLERANCE for gap in gaps.values()) else f"Over {TOLERANCE}.")
