"""A script's bonus, auxiliary loss, optimiser and schedules."""

from collections import Counter, defaultdict, deque
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import ppo_gym
from control_envs import Doors
from helpers import Countdown, make_ppo, mlp_for, text_envs, tiny_agent, vector, weights_of
from ppo_gym import InputError, InputWarning


def cartpole(**settings):
    return make_ppo(gym.make_vec("CartPole-v1", 4), **{"num_steps": 16} | settings)


def text(**settings):
    return make_ppo(text_envs(4), tiny_agent(), **{"learning_rate": 1e-2} | settings)


def trained(ppo):
    reports = list(ppo.iterate())
    return weights_of(ppo.agent), reports[-1]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_each_step_has_its_observation_action_and_true_next_observation(mode, truncate, recurrent):
    games = [Countdown(length, truncate) for length in (2, 3)]
    envs = vector(*games, mode=mode)
    [report] = make_ppo(envs, mlp_for(envs, recurrent=recurrent), num_steps=8).iterate()
    rollout, valid = report.rollout, report.rollout.valid
    assert rollout.observations.shape == (8, 2, 1)
    assert torch.equal(rollout.next_observations[valid], rollout.observations[valid] + 10)
    assert not rollout.next_observations[~valid].any()
    for env, game in enumerate(games):
        assert rollout.actions[:, env][valid[:, env]].tolist() == game.actions
        assert set(rollout.next_observations[:, env][rollout.ends[:, env]].flatten().tolist()) == {
            10 * game.length
        }


@pytest.mark.parametrize("wrap", [lambda x: x, gym.vector.VectorWrapper], ids=["chunks", "steps"])
def test_a_text_observation_is_followed_by_itself_and_its_token(wrap):
    [report] = make_ppo(wrap(text_envs(4)), tiny_agent()).iterate()
    rollout = report.rollout

    def tokens(obs, t, env):
        return obs["input_ids"][t, env][obs["attention_mask"][t, env] == 1].tolist()

    for t, env in rollout.valid.nonzero().tolist():
        expected = [*tokens(rollout.observations, t, env), int(rollout.actions[t, env])]
        assert tokens(rollout.next_observations, t, env) == expected


def test_observations_keep_their_dicts_and_only_the_newest_report_keeps_them():
    envs = vector(Doors("observation"), Doors("observation"))
    older, newest = make_ppo(envs, num_steps=6, num_iterations=2).iterate()
    assert newest.rollout.next_observations["action_mask"].shape == (6, 2, 4)
    with pytest.raises(InputError, match="only until the next iteration"):
        _ = older.rollout.observations


@pytest.mark.parametrize("build", [cartpole, text])
def test_a_bonus_is_learned_from_and_leaves_the_logged_return_alone(build):
    def bonus(rollout):
        return 5.0 * (rollout.actions == 1)

    (_, plain), (_, report) = (
        trained(build(num_steps=None, extend=x)) for x in ({}, {"bonus": bonus})
    )
    assert report.metrics["charts/episodic_return"] == plain.metrics["charts/episodic_return"]
    added = (report.rollout.rewards - plain.rollout.rewards)[plain.rollout.valid]
    assert added.tolist() == pytest.approx(bonus(plain.rollout)[plain.rollout.valid].tolist())
    assert report.metrics["charts/bonus"] == pytest.approx(float(added.mean()))


@pytest.mark.parametrize(
    ("hook", "function", "message"),
    [
        ("bonus", lambda rollout: rollout.rewards[0], r"shape \[16, 4\], not \[4\]"),
        ("bonus", lambda rollout: rollout.rewards / 0, "not finite"),
        ("bonus", 0.1, "takes a function"),
        ("bonus", lambda obs, action: 0, r"a function of \(rollout\)"),
        ("auxiliary_loss", nn.Identity, r"a function of \(agent, observations, actions\)"),
        ("auxiliary_loss", lambda agent, batch, actions: batch, "one number, or one per step"),
        ("optimizer", lambda groups: torch.optim.SGD(groups[:1]), "trains .* 0 times"),
        ("optimizer", torch.optim.Muon, "an optimiser that suits it"),
        ("optimizer", lambda groups: None, "give a torch optimiser"),
    ],
)
def test_a_hook_of_the_wrong_form_is_refused(hook, function, message):
    with pytest.raises(InputError, match=message):
        trained(cartpole(extend={hook: function}))


class Predictor(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, agent, batch, actions):
        error = (self.scale * agent.value(batch) - 3).square()
        return error, {"scale": self.scale}


@pytest.mark.parametrize("build", [cartpole, text])
def test_an_auxiliary_loss_trains_the_agent_and_its_own_weights(build):
    loss = Predictor()
    weights, report = trained(build(extend={"auxiliary_loss": loss}))
    assert not torch.allclose(weights, trained(build())[0])
    assert loss.scale != 1
    assert {"losses/auxiliary_loss", "losses/scale"} <= report.metrics.keys()


def test_one_number_is_the_mean_over_micro_batches_too():
    def each(agent, batch, actions):
        return agent.value(batch).square()

    whole, _ = trained(cartpole(extend={"auxiliary_loss": each}))
    mean = {"auxiliary_loss": lambda *arguments: each(*arguments).mean()}
    assert torch.allclose(trained(cartpole(extend=mean, micro_batch_size=5))[0], whole, atol=1e-6)


def test_a_loss_may_read_weights_that_its_own_optimiser_trains():
    class Adversarial(nn.Module):
        def __init__(self):
            super().__init__()
            self.judge = nn.Linear(4, 1)
            self.optimizer = torch.optim.SGD(self.judge.parameters())

        def forward(self, agent, batch, actions):
            return self.judge(batch)[:, 0] * agent.value(batch)

    _, report = trained(cartpole(extend={"auxiliary_loss": Adversarial()}))
    assert "losses/auxiliary_loss" in report.metrics


def test_weights_that_nothing_would_train_are_refused():
    head = nn.Linear(4, 1)
    with pytest.raises(InputError, match="does not train"):
        trained(cartpole(extend={"auxiliary_loss": lambda agent, batch, _: head(batch).mean()}))


@pytest.mark.parametrize(("build", "epsilon"), [(cartpole, 1e-5), (text, 1e-8)])
def test_torch_s_adamw_as_the_optimiser_gives_the_weights_of_ours(build, epsilon):
    settings = {"num_iterations": 2, "critic_rate_factor": 2, "weight_decay": 0.1}
    settings |= {"adam_epsilon": epsilon * 100}
    own = {"optimizer": partial(torch.optim.AdamW, eps=epsilon * 100)}
    expected, _ = trained(build(**settings))
    assert torch.allclose(trained(build(**settings, extend=own))[0], expected, atol=1e-4)


def test_a_rate_that_the_optimiser_would_not_use_is_pointed_out():
    with pytest.raises(InputError, match=r"lr=0.001, and would train at PPO's learning_rate"):
        cartpole(extend={"optimizer": partial(torch.optim.SGD, lr=1e-3)})


class Counts:
    """No module, and its state is of every kind."""

    def __init__(self):
        self.seen, self.recent, self.mean = Counter(), deque(maxlen=2), np.zeros(1)
        self.calls = defaultdict(int)

    def __call__(self, rollout):
        keys = [(int(x), "action") for x in rollout.actions.flatten()]
        self.seen.update(keys)
        self.calls[len(self.calls)] += 1
        self.recent.append(float(torch.rand(())))
        self.mean += sum(self.recent)
        counts = torch.tensor([self.seen[key] for key in keys]).view_as(rollout.rewards)
        return float(self.mean[0]) / counts.sqrt()

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


class SelfTaught(nn.Module):
    def __init__(self):
        super().__init__()
        self.guess = nn.Parameter(torch.zeros(()))
        self.optimizer = torch.optim.Adam(self.parameters(), 0.1)

    def bonus(self, rollout):
        error = (rollout.actions - self.guess).square()
        self.optimizer.zero_grad(), error.mean().backward(), self.optimizer.step()
        return error


def halved(module):
    return lambda rollout: module.bonus(rollout) / 2


def muon(groups):
    matrices = [x for x in groups if x["params"][0].ndim == 2]
    return torch.optim.Muon(matrices), torch.optim.Adam(
        [x for x in groups if x["params"][0].ndim != 2]
    )


@pytest.mark.parametrize("build", [cartpole, text])
@pytest.mark.parametrize(
    "parts",
    [
        lambda: {"extend": {"bonus": Counts(), "optimizer": muon}, "lr_schedule": "adaptive"},
        lambda: {
            "extend": {"bonus": SelfTaught().bonus, "auxiliary_loss": Predictor()},
            "ent_coef": lambda progress: progress / 10,
            "kl_coef": lambda progress: progress,
        },
        lambda: {"extend": {"bonus": halved(SelfTaught())}},
    ],
    ids=["counts", "modules", "closure"],
)
def test_parts_with_a_state_resume_exactly(build, parts):
    unbroken, _ = trained(build(num_iterations=4, **parts()))
    for callbacks in ([lambda report: report.iteration == 2], []):
        resumed = build(num_iterations=4, run_dir="run", **parts())
        resumed.train(resume=True, callbacks=callbacks)
    assert torch.equal(weights_of(resumed.agent), unbroken)
    with pytest.raises(InputError, match="built in a script"):
        ppo_gym.resume("run")


def test_a_damaged_state_of_a_part_falls_back_on_the_checkpoint_before():
    cartpole(num_iterations=2, run_dir="run", extend={"bonus": Counts()}).train()
    Path("run/checkpoints/00000002/parts.json").write_bytes(b"{")
    with pytest.warns(InputWarning, match="Damaged"):
        cartpole(num_iterations=2, run_dir="run", extend={"bonus": Counts()}).train(resume=True)


def test_a_state_that_only_a_pickle_could_hold_is_refused_before_training():
    bonus = Counts()
    bonus.rng = np.random.default_rng()
    with pytest.raises(InputError, match="holds a Generator"):
        cartpole(run_dir="run", extend={"bonus": bonus}).train()
    assert not Path("run").exists()


@pytest.mark.parametrize("name", ["learning_rate", "clip_coef", "ent_coef", "vf_coef", "kl_coef"])
def test_a_coefficient_follows_its_function_of_the_progress(name):
    settings = {"num_iterations": 2, "lr_schedule": "constant", "learning_rate": 1e-2}
    fixed, _ = trained(cartpole(**settings | {name: 0.05}))
    assert torch.equal(trained(cartpole(**settings | {name: lambda _: 0.05}))[0], fixed)
    weights, report = trained(cartpole(**settings | {name: lambda progress: 0.05 + progress}))
    assert report.metrics[f"charts/{name}"] == 0.55
    assert not torch.equal(weights, fixed)


def test_a_function_is_the_whole_schedule_or_its_factor():
    for settings in (
        {"learning_rate": lambda progress: 1e-3 * progress},
        {"learning_rate": 1e-3, "lr_schedule": lambda progress: progress},
    ):
        reports = cartpole(num_iterations=4, **settings).iterate()
        assert [x.metrics["charts/learning_rate"] for x in reports] == [0, 2.5e-4, 5e-4, 7.5e-4]
    with pytest.raises(InputError, match=r"ent_coef .* must be a number"):
        trained(cartpole(num_iterations=2, ent_coef=lambda progress: 0.1 - progress))
    with pytest.raises(InputError, match="needs no lr_schedule"):
        cartpole(learning_rate=lambda _: 1e-3, lr_schedule="adaptive")


@pytest.mark.parametrize("build", [cartpole, text])
@pytest.mark.parametrize(("target", "factor"), [(10, 1.5), (1e-9, 1 / 1.5)])
def test_the_adaptive_rate_moves_towards_the_target_kl(build, target, factor):
    ppo = build(lr_schedule="adaptive", learning_rate=1e-3, target_kl=target, num_iterations=3)
    rates = [report.metrics["charts/learning_rate"] for report in ppo.iterate()]
    assert rates == pytest.approx([1e-3, 1e-3 * factor, 1e-3 * factor**2])
    assert ppo.learner.optimizer.steps == 3 * ppo.config.update_epochs * ppo.config.num_minibatches


def test_control_logs_its_spread_and_how_much_is_clipped():
    envs = gym.make_vec("Pendulum-v1", 8)  # its bounds are 2
    [report] = make_ppo(envs, mlp_for(envs, log_std_init=-0.5), learning_rate=1e-9).iterate()
    assert report.metrics["charts/action_std"] == pytest.approx(2 * np.exp(-0.5), rel=1e-4)
    beyond = report.rollout.actions[report.rollout.valid].abs() > 2
    assert report.metrics["charts/clipped_actions"] == pytest.approx(float(beyond.float().mean()))
    assert beyond.any()


def test_each_reward_has_a_held_out_curve():
    rewards = {"one": lambda completions: [1] * len(completions)}
    rewards["two"] = lambda completions: [2] * len(completions)
    envs, metrics = text_envs(2, reward=rewards, eval_prompts=2), {}
    ppo = make_ppo(envs, tiny_agent(), eval_envs=envs.held_out(), eval_episodes=2)
    ppo.train(callbacks=[lambda report: metrics.update(report.metrics)])
    assert (metrics["eval/rewards/one"], metrics["eval/rewards/two"]) == (1, 2)
