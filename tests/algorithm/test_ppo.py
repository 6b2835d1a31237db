from itertools import count

import gymnasium as gym
import numpy as np
import pytest
import torch

from helpers import (
    Countdown,
    KnownValues,
    make_ppo,
    mlp_for,
    text_envs,
    tiny_agent,
    vector,
    weights_of,
)
from ppo_gym import InputError
from ppo_gym.agents.control.compiled.adam import CompiledAdam
from ppo_gym.algorithm import reference
from ppo_gym.algorithm.advantages import gae
from ppo_gym.algorithm.losses import clipped_loss
from ppo_gym.algorithm.optimizer import Optimizer


def cartpole(num_envs=8):
    return gym.make_vec("CartPole-v1", num_envs)


def batches_of(envs, agent=None, advantage=gae, **settings):
    """Every batch that the policy loss sees."""
    batches = []

    def loss(batch):
        batches.append(batch)
        return clipped_loss(batch)

    extend = {"policy_loss": loss, "advantage": advantage}
    list(make_ppo(envs, agent, extend=extend, **settings).iterate())
    return batches


def test_whole_episodes_and_a_kl_penalty_work_on_cartpole():
    def last_metrics(kl_coef):
        settings = {"num_steps": None, "num_iterations": 12, "learning_rate": 3e-3, "log_kl": True}
        reports = list(make_ppo(cartpole(16), kl_coef=kl_coef, **settings).iterate())
        assert reports[0].metrics["objective/kl"] == pytest.approx(0, abs=1e-4)
        return reports[-1].metrics

    free, held = last_metrics(0.0), last_metrics(30.0)
    assert free["charts/episodic_return"] > 80
    assert held["objective/kl"] < free["objective/kl"] / 4
    assert held["objective/non_score_reward"] == pytest.approx(-30 * held["objective/kl"])


def test_the_reference_stays_the_starting_policy():
    envs = cartpole()
    batch = batches_of(
        vector(Countdown(5)), KnownValues(), kl_coef=0.1, num_iterations=3, learning_rate=0.1
    )[-1]
    assert batch.reference_log_prob.exp().tolist() == pytest.approx([0.5] * len(batch.log_prob))
    assert not torch.allclose(batch.old_log_prob, batch.reference_log_prob)
    assert all(name.startswith("actor") for name in make_ppo(envs, log_kl=True).reference.tensors)


@pytest.mark.parametrize("swapped", [3, 9], ids=["going in", "coming back"])
def test_an_interrupt_in_mid_swap_mixes_no_weights(swapped, monkeypatch):
    ppo = make_ppo(cartpole(), log_kl=True, learning_rate=0.01)
    started_from = {name: x.clone() for name, x in ppo.reference.tensors.items()}
    list(ppo.iterate())
    trained, calls = weights_of(ppo.agent), count()

    def interrupting(tensor):
        if next(calls) == len(started_from) + swapped:
            raise KeyboardInterrupt
        return False

    monkeypatch.setattr(reference, "is_dtensor", interrupting)
    with pytest.raises(KeyboardInterrupt), ppo.reference.swapped_in():
        assert not torch.equal(weights_of(ppo.agent), trained)
    assert torch.equal(weights_of(ppo.agent), trained)
    torch.testing.assert_close(ppo.reference.tensors, started_from, rtol=0, atol=0)


@pytest.mark.parametrize(("target", "factor"), [(1e-6, 1.1), (1e6, 0.9)])
def test_an_adaptive_penalty_moves_towards_its_target(target, factor):
    settings = {"kl_coef": 0.1, "adaptive_kl": target, "num_iterations": 5, "learning_rate": 3e-3}
    *_, before, last = make_ppo(cartpole(), **settings).iterate()
    assert last.metrics["objective/kl_coef"] == pytest.approx(
        factor * before.metrics["objective/kl_coef"]
    )


def test_old_log_probs_stay_the_same_through_every_epoch():
    first, *_, last = batches_of(cartpole(), num_minibatches=1, learning_rate=0.01)
    assert torch.equal(first.old_log_prob, last.old_log_prob)
    assert not torch.allclose(first.log_prob, last.log_prob)


@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_a_better_episode_stays_ahead_even_alone_in_its_minibatch(micro_batch_size):
    def score_of_env(rollout):
        return torch.tensor([1.0, 5.0]).expand(3, 2)

    settings = {"num_steps": None, "update_epochs": 1, "micro_batch_size": micro_batch_size}
    batches = batches_of(vector(Countdown(3), Countdown(3)), advantage=score_of_env, **settings)
    signs = {batch.episode[0].item(): batch.advantage.sign().tolist() for batch in batches}
    assert signs == {0: [-1] * 3, 1: [1] * 3}


def test_single_steps_are_normalised_per_minibatch():
    for batch in batches_of(cartpole(), update_epochs=1):
        assert batch.advantage.mean() == pytest.approx(0, abs=1e-5)
        assert batch.advantage.std() == pytest.approx(1)


@pytest.mark.parametrize("reduction", ["step", "episode"])
def test_micro_batches_add_up_to_the_same_gradient(reduction):
    def gradient(micro_batch_size):
        settings = {"num_minibatches": 1, "update_epochs": 1, "ent_coef": 0.1, "max_grad_norm": 1e9}
        agent = tiny_agent()
        ppo = make_ppo(
            text_envs(5),
            agent,
            micro_batch_size=micro_batch_size,
            loss_reduction=reduction,
            **settings,
        )
        [report] = ppo.iterate()
        found = [x.flatten() for k, x in ppo.learner.optimizer.tensors().items() if "mean" in k]
        assert len({episode.length for episode in report.episodes}) > 1
        return 10 * torch.cat(found)  # after one step, Adam's mean is a tenth of the gradient

    whole = gradient(5)
    assert whole.norm() > 0.01
    torch.testing.assert_close(gradient(3), whole)
    torch.testing.assert_close(gradient(1), whole)


@pytest.mark.parametrize("num_steps", [1, 5])
def test_tiny_minibatches_and_equal_rewards_give_no_nan(num_steps):
    ppo = make_ppo(vector(Countdown(1), mode="SameStep"), num_steps=num_steps, num_iterations=2)
    for report in ppo.iterate():
        assert np.isfinite(list(report.metrics.values())).all()
    assert weights_of(ppo.agent).isfinite().all()


def test_target_kl_skips_the_remaining_epochs():
    assert len(batches_of(cartpole(), learning_rate=0.01, target_kl=1e-9)) == 4
    assert len(batches_of(cartpole(), learning_rate=0.01, target_kl=1e9)) == 16


@pytest.mark.parametrize("max_grad_norm", [0.01, 1e3])
def test_a_step_equals_torch_s_clipping_and_adam(max_grad_norm):
    ours, plain = mlp_for(cartpole()), mlp_for(cartpole())
    optimizer, adam = (
        Optimizer(ours, max_grad_norm),
        torch.optim.Adam(plain.parameters(), 0.01, eps=1e-5),
    )
    for obs in torch.randn(3, 5, 4):
        for agent in (ours, plain):
            agent.value(obs).square().sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), max_grad_norm)
        adam.step(), adam.zero_grad()
        assert optimizer.step(0.01) == pytest.approx(float(norm), rel=1e-4)
    torch.testing.assert_close(weights_of(ours), weights_of(plain))


def test_the_entropy_bonus_raises_entropy():
    agent = KnownValues()
    agent.logits.data = torch.tensor([2.0, 0.0])
    extend = {"policy_loss": lambda batch: batch.log_prob * 0}
    list(make_ppo(vector(Countdown(5)), agent, learning_rate=0.05, extend=extend).iterate())
    assert agent.logits[0] - agent.logits[1] < 1.9


@pytest.mark.parametrize(("anneal", "rates"), [(True, [1, 0.75, 0.5, 0.25]), (False, [1] * 4)])
def test_the_learning_rate_anneals_over_the_budget(anneal, rates, monkeypatch):
    ppo = make_ppo(vector(Countdown(9)), num_iterations=4, anneal_lr=anneal, learning_rate=1e-3)
    used, step = [], CompiledAdam.step
    monkeypatch.setattr(
        CompiledAdam, "step", lambda x, rate: used.append(1000 * rate) or step(x, rate)
    )
    list(ppo.iterate())
    assert used[::16] == pytest.approx(rates)


def test_a_budget_smaller_than_a_rollout_still_trains_once():
    [report] = make_ppo(cartpole(), total_timesteps=1, num_iterations=None).iterate()
    assert report.progress == 1


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_warm_up_trains_the_critic_alone(critic):
    agent = tiny_agent(critic=critic)
    policy, values = weights_of(agent.model), weights_of(agent.critic)
    reports = make_ppo(text_envs(), agent, critic_warmup=1, num_iterations=2).iterate()
    next(reports)
    assert torch.equal(weights_of(agent.model), policy)
    assert not torch.equal(weights_of(agent.critic), values)
    next(reports)
    assert not torch.equal(weights_of(agent.model), policy)


def test_a_seed_fixes_the_run_whatever_happens_between_iterations():
    def final_weights(seed, meddle=False):
        ppo = make_ppo(cartpole(), eval_envs=cartpole(), seed=seed, num_iterations=2, num_steps=16)
        for _ in ppo.iterate():
            if meddle:
                ppo.evaluate(), torch.rand(3)
        return weights_of(ppo.agent)

    assert torch.equal(final_weights(1), final_weights(1, meddle=True))
    assert not torch.equal(final_weights(1), final_weights(2))


def test_evaluation_counts_long_episodes_as_often_as_short_ones():
    eval_envs = vector(Countdown(9), Countdown(1), Countdown(2))
    evaluation = make_ppo(vector(Countdown()), eval_envs=eval_envs, eval_episodes=4).evaluate()
    assert [episode.length for episode in evaluation.episodes] == [9, 1, 2, 9]


def test_a_script_can_pass_its_own_loss_and_estimator():
    def prefer_nothing(rollout):
        return torch.full_like(rollout.rewards, 3.0)

    def loss(batch):
        return -batch.log_prob * batch.advantage, {"advantage": batch.advantage.mean()}

    envs = cartpole()
    agent = mlp_for(envs)
    critic = weights_of(agent.critic)
    extend = {"policy_loss": loss, "advantage": prefer_nothing}
    [report] = make_ppo(envs, agent, norm_adv=False, extend=extend).iterate()
    assert report.metrics["losses/advantage"] == 3
    assert torch.equal(weights_of(agent.critic), critic)


@pytest.mark.parametrize(
    ("extend", "message"),
    [
        ({"policy_loss": lambda batch: batch.log_prob.mean()}, "one number per step"),
        ({"advantage": lambda rollout: rollout.rewards.flatten()}, r"\[steps, envs\]"),
        ({"policy_loss": lambda batch: batch.log_prob * torch.nan}, "gradient is not finite"),
    ],
)
def test_a_faulty_extension_is_named_and_leaves_the_weights_alone(extend, message):
    ppo = make_ppo(cartpole(), extend=extend)
    before = weights_of(ppo.agent)
    with pytest.raises(InputError, match=message):
        next(ppo.iterate())
    assert torch.equal(weights_of(ppo.agent), before)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_both_agents_train_on_cuda():
    for envs, agent in [(cartpole(), None), (text_envs(), tiny_agent())]:
        [report] = make_ppo(envs, agent, device="cuda", kl_coef=0.1).iterate()
        assert report.metrics["losses/sampler_gap"] < 1e-3


def test_a_misspelt_hook_is_named():
    class Careless(KnownValues):
        def check_space(self, observation_space, action_space):
            raise AssertionError

    envs = vector(Countdown())
    envs.set_progres = print
    with pytest.warns(UserWarning, match="does not read") as caught:
        make_ppo(envs, Careless())
    assert [str(x.message).split()[-3] for x in caught] == ["check_spaces,", "set_progress,"]


@pytest.mark.filterwarnings("error:PPO does not read")
def test_our_own_agents_and_envs_have_no_misspelt_hook():
    assert make_ppo(text_envs(), tiny_agent()).config.gamma == 1
    assert make_ppo(cartpole()).config.num_threads == 1


@pytest.mark.parametrize("name", ["config", "envs", "agent", "policy_loss", "advantage"])
def test_what_a_ppo_was_built_from_cannot_be_replaced(name):
    ppo = make_ppo(vector(Countdown(9)))
    with pytest.raises(AttributeError, match=f"keeps the {name}"):
        setattr(ppo, name, getattr(ppo, name))
