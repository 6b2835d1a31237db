"""Each recipe is the published algorithm: it agrees with TRL, learns, and resumes exactly."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM

import ppo_gym
from helpers import PROMPTS, letter_tokenizer, share_of_a, weights_of
from ppo_gym.algorithm.losses import PolicyBatch
from ppo_gym.config.recipes import RECIPES

TASK = {"prompts": PROMPTS, "eval_prompts": 0, "max_new_tokens": 6, "max_prompt_tokens": 12}
TASK |= {"precision": "fp32", "quiet": True}
IN_TRL = {
    "grpo": {"loss_type": "grpo", "beta": 0.04, "use_bias_correction_kl": False},
    "dr-grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
    },
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "rloo": {},
}


def make(model_dir, recipe, **settings):
    settings = {"reward": share_of_a, "num_envs": 16} | TASK | settings
    return ppo_gym.make("ppo_gym/Text-v0", model=model_dir, recipe=recipe, **settings)


def trl_trainer(recipe, model_dir, scores):
    kind = "RLOO" if recipe == "rloo" else "GRPO"
    config = getattr(trl, f"{kind}Config")(
        **{"beta": 0.0} | IN_TRL[recipe],
        max_completion_length=6,
        per_device_train_batch_size=len(scores),
        num_generations=4,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
    )
    return getattr(trl, f"{kind}Trainer")(
        AutoModelForCausalLM.from_pretrained(model_dir),
        reward_funcs=lambda **_: scores,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": "a"}] * len(scores)),
        processing_class=letter_tokenizer(padding_side="left"),
    )


def padded(rows, side):
    rows = [torch.tensor(row) for row in rows]
    ones = [torch.ones_like(row) for row in rows]
    return (torch.nn.utils.rnn.pad_sequence(x, True, padding_side=side) for x in (rows, ones))


@pytest.mark.parametrize("recipe", IN_TRL)
def test_loss_and_gradient_are_trls(recipe, model_dir, monkeypatch):
    """One rollout of ours, and weights that have moved since, so that some ratios are clipped."""
    # TRL takes a batch as it is, and gives every row's first token the same position.
    same_batch = {"refill_groups": 0, "prompts": ["ab", "cd", "ga"], "fast_paths": False}
    without_kl = {"kl_coef": 0.0} if recipe == "rloo" else {}
    once = {"update_epochs": 1, "num_minibatches": 1, "micro_batch_size": None, "log_kl": True}
    ppo = make(model_dir, recipe, num_iterations=1, **same_batch, **once, **without_kl)
    seen, update = {}, ppo.learner.update

    def moved_first(buffer, batch, *rest):
        with torch.no_grad():
            for weight in ppo.agent.parameters():
                weight += 0.04 * torch.randn_like(weight)
        seen.update(buffer=buffer, batch=batch, weights=copy.deepcopy(ppo.agent.model.state_dict()))
        return update(buffer, batch, *rest)

    def keep_gradient(*_, **__):
        seen["gradient"] = {name: x.grad for name, x in ppo.agent.model.named_parameters()}
        return 1.0

    backward = torch.Tensor.backward
    with monkeypatch.context() as patch:
        patch.setattr(ppo.learner, "update", moved_first)
        patch.setattr(ppo.learner.optimizer, "step", keep_gradient)
        patch.setattr(torch.Tensor, "backward", lambda x: (seen.update(loss=x), backward(x)))
        [report] = ppo.iterate()
    assert report.metrics["losses/clipfrac"] > 0

    buffer, valid = seen["buffer"], seen["buffer"].valid

    def by_reply(flat):
        return torch.zeros(valid.shape, dtype=flat.dtype).masked_scatter(valid, flat).T

    trainer = trl_trainer(recipe, model_dir, buffer.rewards.sum(0).tolist())
    trainer.model.train()
    rows = [{"prompt": "a"}] * valid.shape[1]
    advantages = trainer._generate_and_score_completions(rows)["advantages"]
    trainer.model.eval().load_state_dict(seen["weights"])
    firsts = buffer.batch(np.arange(valid.shape[1]))
    prompts = [
        firsts.input_ids[number, : position + 1].tolist()
        for number, position in zip(firsts.sequence, firsts.position, strict=True)
    ]
    prompt_ids, prompt_mask = padded(prompts, "left")
    old = by_reply(seen["batch"].old_log_prob)
    loss = trainer._compute_loss(
        trainer.model,
        {
            "prompt_ids": prompt_ids,
            "prompt_mask": prompt_mask,
            "completion_ids": by_reply(buffer.actions),
            "completion_mask": valid.T.long(),
            "advantages": advantages,
            "old_per_token_logps": old,
            "old_logps": old.sum(1),
            "ref_per_token_logps": by_reply(seen["batch"].reference_log_prob),
            "num_items_in_batch": valid.sum(),
        },
    )
    loss.backward()
    theirs = {name: weight.grad for name, weight in trainer.model.named_parameters()}
    assert max(x.abs().max() for x in theirs.values()) > 1e-3
    torch.testing.assert_close(seen["loss"], loss, atol=1e-5, rtol=0)
    torch.testing.assert_close(seen["gradient"], theirs, atol=1e-5, rtol=0)


def test_dual_clip_by_hand():
    log_ratio = torch.tensor([5.0, 2.0, 5.0]).log()
    batch = PolicyBatch(
        log_prob=log_ratio,
        old_log_prob=torch.zeros(3),
        reference_log_prob=None,
        advantage=torch.tensor([-2.0, -2.0, 1.0]),
        episode=torch.arange(3),
        clip_coef=0.2,
        dual_clip=3.0,
    )
    assert ppo_gym.algorithm.clipped_loss(batch).tolist() == pytest.approx([6, 4, -1.2])


@pytest.mark.parametrize("recipe", [x for x in RECIPES if x != "distill"])
def test_it_learns(recipe, model_dir):
    ppo = make(model_dir, recipe, num_iterations=14, learning_rate=1e-2, anneal_lr=False)
    returns = [report.metrics["charts/episodic_return"] for report in ppo.iterate()]
    assert max(returns[-3:]) > returns[0] + 0.35


@pytest.mark.parametrize("recipe", ["vapo", "grpo", "dapo", "reinforce++"])
def test_it_resumes_exactly_from_the_command_line(recipe, cli, train_text):
    Path("check.py").write_text(
        "def score(completions): return [x.count('a') for x in completions]", "utf-8"
    )
    train = f"{train_text} --reward check.py:score --recipe {recipe} --lr-schedule constant --quiet"
    cli(f"{train} --num-iterations 3 --run-dir whole")
    cli(train)
    cli("resume run --num-iterations 3 --trust-code")
    whole, resumed = (weights_of(ppo_gym.load(x).agent) for x in ("whole", "run"))
    assert torch.equal(whole, resumed)


def test_a_flag_overrides_a_recipe_and_a_recipe_the_preset():
    config = ppo_gym.make("CartPole-v1", recipe="dapo", clip_coef_high=0.3).config
    assert (config.advantage, config.clip_coef_high, config.num_steps) == ("grpo", 0.3, None)
