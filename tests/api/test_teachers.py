"""`reference`, and distillation."""

from pathlib import Path

import gymnasium as gym
import pytest
import torch

import ppo_gym
from control_envs import Doors
from helpers import (
    PROMPTS,
    byte_tokenizer,
    letter_tokenizer,
    make_ppo,
    mlp_for,
    text_envs,
    tiny_agent,
    tiny_model,
    vector,
    weights_of,
)
from ppo_gym import InputError

QUICK = {"num_envs": 4, "num_steps": 16, "num_iterations": 2, "eval_episodes": 2, "quiet": True}


def test_the_advantage_is_the_teacher_s_log_prob_less_the_pupil_s():
    seen, envs = [], gym.make_vec("CartPole-v1", 2)
    teacher = mlp_for(envs, hidden_sizes=(3,))
    torch.nn.init.normal_(teacher.actor.mlp[-1].weight)

    def loss(batch):
        seen.append(batch.advantage - (batch.reference_log_prob - batch.old_log_prob))
        return batch.log_prob

    settings = {"advantage": "none", "kl_in": "advantage", "kl_coef": 1, "norm_adv": False}
    extend = {"reference": teacher, "policy_loss": loss}
    [report] = make_ppo(envs, **settings, num_steps=None, extend=extend).iterate()
    assert not torch.cat(seen).any()
    rollout, own = report.rollout, report.rollout.ends[:, 0].nonzero().item() + 1
    expected = teacher.evaluate(rollout.observations[:own, 0], rollout.actions[:own, 0])[0]
    index = rollout.ends.nonzero()[:, 1].tolist().index(0)
    kl = sum(row["kl"] for row in report.inspect(index).rows)
    assert kl == pytest.approx(float((-0.6931 - expected.detach()).sum()), abs=0.1)


@pytest.mark.parametrize("pupil_s", [None, "lstm"])
@pytest.mark.parametrize("teacher_s", [None, "gru"])
def test_a_teacher_scores_with_its_own_memory_across_rollouts(pupil_s, teacher_s):
    envs = vector(Doors("observation"), Doors("observation"))
    teacher = mlp_for(envs, recurrent=teacher_s, seed=5)
    torch.nn.init.normal_(teacher.actor.mlp[-1].weight)
    found, batches = [], []

    def estimator(rollout):
        found.append(rollout)
        return torch.zeros_like(rollout.rewards)

    def loss(batch):
        batches.append(batch.reference_log_prob)
        return batch.log_prob

    extend = {"reference": teacher, "advantage": estimator, "policy_loss": loss}
    settings = {"num_steps": 3, "num_iterations": 3, "update_epochs": 1, "num_minibatches": 1}
    list(make_ppo(envs, mlp_for(envs, recurrent=pupil_s), **settings, extend=extend).iterate())
    states = [None if teacher_s is None else teacher.initial_state[None]] * 2
    for rollout, given in zip(found, batches, strict=True):
        expected = []
        for t, env in rollout.valid.nonzero().tolist():
            obs = {key: x[t, env][None] for key, x in rollout.observations.items()}
            logits, _, state = teacher.step(obs, states[env])
            states[env] = (
                teacher.initial_state[None] if teacher_s and rollout.ends[t, env] else state
            )
            expected.append(logits.log_softmax(1)[0, rollout.actions[t, env]].item())
        assert given.tolist() == pytest.approx(expected, abs=1e-5)


def test_a_control_run_is_distilled_resumed_and_evaluated(cli, refusal):
    ppo_gym.make("CartPole-v1", **QUICK, learning_rate=0.02, run_dir="teacher").train()
    settings = {**QUICK, "recipe": "distill", "reference": "teacher", "hidden_sizes": 8}
    settings |= {"lr_schedule": "constant", "num_envs": 16, "eval_episodes": 20}
    unbroken = ppo_gym.make("CartPole-v1", **settings | {"num_iterations": 4})
    result = unbroken.train()
    assert result.after.kl < result.before.kl / 2
    assert unbroken.agent.critic is None
    ppo_gym.make("CartPole-v1", **settings, run_dir="pupil").train()
    cli("resume pupil --num-iterations 4")
    assert torch.equal(weights_of(ppo_gym.load("pupil").agent), weights_of(unbroken.agent))
    cli("resume teacher --num-iterations 3")
    assert "its teacher has changed" in refusal("resume pupil --num-iterations 5")
    assert ppo_gym.evaluate("pupil").mean_return == result.after.mean_return

    assert "whose observation space" in refusal("train Acrobot-v1 --reference teacher")
    assert "needs a teacher" in refusal("train CartPole-v1 --recipe distill")
    assert "is no run" in refusal("train CartPole-v1 --reference nowhere")
    assert "would teach nothing" in refusal("train CartPole-v1 --reference teacher")


def test_a_model_is_distilled_without_a_reward(model_dir, cli):
    tiny_model("llama").save_pretrained("teacher"), letter_tokenizer().save_pretrained("teacher")
    settings = {"model": model_dir, "prompts": PROMPTS, "eval_prompts": 2, "max_new_tokens": 4}
    settings |= {"num_iterations": 16, "learning_rate": 1e-2, "eval_episodes": 32, "run_dir": "run"}
    result = ppo_gym.make(
        "ppo_gym/Text-v0", recipe="distill", reference="teacher", **settings
    ).train()
    assert result.after.kl < result.before.kl / 2
    assert not result.warnings
    assert not Path("run/reference.safetensors").exists()
    assert "17 iterations" in cli("resume run --num-iterations 17")


def test_a_teacher_with_other_words_for_the_same_ids_is_refused(model_dir):
    other = letter_tokenizer()
    other.add_tokens(["h"])
    tiny_model(vocab_size=9).save_pretrained("teacher"), other.save_pretrained("teacher")
    settings = {"model": model_dir, "prompts": PROMPTS, "recipe": "distill"}
    with pytest.raises(InputError, match="another vocabulary"):
        ppo_gym.make("ppo_gym/Text-v0", reference="teacher", **settings)
    teacher = tiny_agent(tokenizer=byte_tokenizer(), config={"vocab_size": 300})
    with pytest.raises(InputError, match="another vocabulary"):
        make_ppo(text_envs(), tiny_agent(), extend={"reference": teacher})
    with pytest.raises(InputError, match="Pass a copy"):
        make_ppo(text_envs(), agent := tiny_agent(), extend={"reference": agent})
