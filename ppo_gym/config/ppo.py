"""PPO's settings. Where CleanRL has a setting, ours has its name, meaning and default."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ppo_gym import limits
from ppo_gym.config.fields import Values, checked, overridable, scheduled, setting
from ppo_gym.config.needs import (
    ESTIMATOR_NEEDS,
    SURROGATE_NEEDS,
    EstimatorName,
    Needs,
    SurrogateName,
)
from ppo_gym.config.runner import RunnerSettings
from ppo_gym.errors import InputError, name_and_flag

ScheduleName = Literal["linear", "cosine", "constant", "adaptive"]
if TYPE_CHECKING:  # a script may give a function, and `PPOConfig.at` gives the number
    Coefficient = float | Any
    Schedule = ScheduleName | Any
else:
    Coefficient, Schedule = float, ScheduleName

BUDGETS = ("total_timesteps", "num_iterations")
BETWEEN_TURNS = "between_turns"
"""In a layer of defaults: those that suit gamma and lambda only where they act between turns."""
_GROUP_SIZE = 4
_WITHOUT_CRITIC = {
    "critic_learning_rate": None,
    "critic_lambda": None,
    "critic_epochs": None,
    "adaptive_lambda": None,
    "recompute_advantages": False,
}


@dataclass(frozen=True, kw_only=True)
class PPOConfig(RunnerSettings):
    """How to train. A setting that is left out is `Unset` here. `PPO` takes it from the agent's
    `defaults`, or else from the default below, and `ppo.config` has the result.

    `learning_rate`, `lr_schedule`, `clip_coef`, `clip_coef_high`, `ent_coef`, `vf_coef` and
    `kl_coef` also take a function of the progress, which rises from 0 to 1.
    """

    total_timesteps: int | None = overridable(500_000, at_least=1, resume="budget")
    """Stop after the iteration that reaches this many environment steps."""
    num_iterations: int | None = overridable(None, at_least=1, resume="budget")
    """Stop after this many iterations: the easier budget when episodes change length."""
    stop_at_return: float | None = overridable(None, resume="budget")
    """Save and stop once the mean return of the last 32 training episodes reaches this."""

    num_steps: int | None = overridable(128, at_least=1)
    """Steps per env in a rollout. None collects one whole episode from every env."""
    group_size: int = overridable(1, at_least=1)
    """Whole episodes that share one start."""
    episode_step_limit: int | None = overridable(None, at_least=1, resume="tunable")
    """A whole episode, in training or evaluation, ends after this many steps. None leaves that to
    the env, and truncates at 100,000 where it names no limit."""
    async_rollouts: bool = overridable(False, resume="incidental")
    """Go on with each episode as soon as its env has answered, and not once all have. A run then
    no longer repeats exactly."""
    max_staleness: int = overridable(0, at_least=0, resume="tunable")
    """Above 0, the next rollout is sampled while the update runs, by a policy that is at most this
    many iterations behind. The sampler gets new weights once in so many."""
    refill_groups: int = overridable(0, at_least=0, resume="tunable")
    """Drop groups whose scores are all equal, and play up to this many more rollouts for others."""
    mask_truncated: bool = overridable(False, resume="tunable")
    """Episodes that ran into a limit on their length count in baselines, and in no loss."""

    advantage: EstimatorName = overridable("gae")
    """What a return is compared with: a critic's value (gae), nothing (reinforce), or the rest of
    its group. Groups default to 4 whole episodes, and ignore gamma. none ignores the rewards."""
    gamma: float = overridable(0.99, at_least=0, at_most=1)
    """The discount from one turn to the next. In control, each step is a turn."""
    gae_lambda: float = overridable(0.95, at_least=0, at_most=1, resume="tunable")
    """GAE's trade between trusting the critic (0) and trusting the rewards (1)."""
    discount_by: Literal["turn", "step"] = overridable("turn", resume="tunable")
    """Where gamma and lambda act: between turns, so that credit passes through a reply
    undiminished, or between all steps."""
    critic_lambda: float | None = overridable(None, at_least=0, at_most=1, resume="tunable")
    """A separate lambda for the critic's targets. None takes that of the advantages."""
    adaptive_lambda: float | None = overridable(None, above=0, resume="tunable")
    """Alpha: an episode's lambda is 1 - 1 / (alpha x its length), and at least gae_lambda."""
    recompute_advantages: bool = overridable(False, resume="tunable")
    """Estimate them again before each epoch, with the critic as it is then."""
    norm_adv: bool = overridable(True, resume="tunable")
    """Normalise advantages: per minibatch, or per rollout if minibatches hold whole episodes."""
    reward_bound: float | None = overridable(None, above=0)
    """Learn from rewards clipped to plus or minus this. Logged returns stay the env's own."""
    norm_reward: bool = overridable(False)
    """Divide rewards by the running standard deviation of their discounted sum."""

    surrogate: SurrogateName = overridable("clip")
    """The policy loss: PPO's, that with an episode's mean or whole log-ratio, CISPO's or DPPO's."""
    clip_coef: Coefficient = scheduled(0.2, above=0, below=1)
    """Epsilon: how far the probability ratio may leave 1 and still be rewarded."""
    clip_coef_high: Coefficient | None = scheduled(None, above=0)
    """A separate epsilon for the upper bound, as in DAPO. None takes clip_coef."""
    dual_clip: float | None = overridable(None, above=1, resume="tunable")
    """Where the advantage A is negative, the loss is at most this times -A."""
    clip_vloss: bool = overridable(True, resume="tunable")
    """Clip the change in value by clip_coef too."""
    ent_coef: Coefficient = scheduled(0.01, at_least=0)
    """Weight of the entropy bonus."""
    vf_coef: Coefficient = scheduled(0.5, at_least=0)
    """Weight of the value loss, which is half the squared error."""
    loss_reduction: Literal["step", "episode", "constant"] = overridable("step")
    """What counts equally in the loss: each step, or each episode. constant divides the sum by the
    episodes and by the most steps that the env allows one."""

    update_epochs: int = overridable(4, at_least=1, resume="tunable")
    """Passes over each rollout."""
    critic_epochs: int | None = overridable(None, at_least=1, resume="tunable")
    """The critic's passes over each rollout. Those beyond update_epochs train it alone. None takes
    update_epochs."""
    num_minibatches: int = overridable(4, at_least=1, resume="tunable")
    """Optimiser steps per pass."""
    micro_batch_size: int | None = overridable(None, at_least=1, resume="incidental")
    """Most episodes (or steps, in a minibatch of single steps) in memory at once. Changes no
    gradient."""
    micro_batch_tokens: int | None = overridable(None, at_least=1, resume="incidental")
    """Most tokens in memory at once, though an episode is never split. Changes no gradient."""
    learning_rate: Coefficient = scheduled(2.5e-4, above=0)
    """Adam's step size."""
    lr_schedule: Schedule = scheduled("linear")
    """How the learning rate falls to 0 over the budget, if it does. adaptive raises or lowers it
    after each update, to keep the KL of one near target_kl."""
    anneal_lr: bool = overridable(True, resume="tunable", alias_of="lr_schedule")
    """CleanRL's way to choose lr_schedule: on is linear, and off is constant."""
    warmup_iterations: int = overridable(0, at_least=0, resume="tunable")
    """The learning rate rises linearly over this many iterations at the start."""
    critic_rate_factor: float = overridable(1.0, above=0, resume="tunable")
    """The rate of the weights that only the value depends on, as a multiple of learning_rate."""
    critic_learning_rate: float | None = overridable(
        None, above=0, resume="tunable", alias_of="critic_rate_factor"
    )
    """Sets critic_rate_factor so that those weights start at this rate."""
    weight_decay: float = overridable(0.0, at_least=0, resume="tunable")
    """AdamW's, of matrices only. It pulls towards 0, and not towards the starting weights."""
    adam_epsilon: float = overridable(1e-5, above=0, resume="tunable")
    """Adam's epsilon. A gradient much smaller than this moves its weight less."""
    max_grad_norm: float = overridable(0.5, above=0, resume="tunable")
    """A gradient longer than this is scaled down to it."""
    target_kl: float | None = overridable(None, above=0, resume="tunable")
    """Skip the remaining epochs once the KL per step from the rollout's policy exceeds this.
    Under the adaptive schedule none is skipped, and None takes 0.01."""
    critic_warmup: int = overridable(0, at_least=0)
    """Iterations at the start that train the critic alone."""

    kl_coef: Coefficient = scheduled(0.0, at_least=0)
    """Beta: the penalty per nat of KL from the reference, which is usually the starting policy."""
    kl_in: Literal["reward", "loss", "advantage"] = overridable("reward")
    """Where that penalty goes. grpo defaults to the loss, as its paper does. In the advantage, it
    falls on its own step and on no earlier one."""
    adaptive_kl: float | None = overridable(None, above=0, resume="tunable")
    """Adjust kl_coef as training goes, aiming at this KL per episode."""
    log_kl: bool = overridable(False)
    """Measure the KL from the reference even if kl_coef is 0."""

    eval_episodes: int = overridable(100, at_least=0, at_most=limits.EVAL_EPISODES.most)
    """Held-out episodes in an evaluation. 0 skips evaluation."""
    eval_every: int | None = overridable(None, at_least=1, resume="incidental")
    """Iterations between evaluations, besides the first and the last. None: each quarter of the
    budget."""
    eval_deterministic: bool = overridable(False)
    """Evaluate the most likely action instead of sampling."""
    num_threads: int | None = overridable(
        None, at_least=1, at_most=limits.THREADS.most, resume="incidental"
    )
    """CPU threads for torch. None leaves torch's choice. A small critic may take one more, unless
    OMP_NUM_THREADS is 1."""

    seed: int = setting(1, at_least=0, below=2**63)
    """Fixes the episodes, the sampled actions and the minibatches."""
    run_dir: str | Path | None = setting(None, resume="implied", metavar="RUN_DIR")
    """Where the run is written. None picks a new folder under runs/."""
    init_from: str | Path | None = setting(None, resume="implied", metavar="RUN_DIR")
    """Start from the weights and normalisers of this run, or of this folder in its checkpoints."""

    @property
    def uses_critic(self) -> bool:
        return ESTIMATOR_NEEDS[self.advantage].critic

    def schedules(self) -> Values:
        """The settings that are functions of the progress."""
        return {name: x for name in _SCHEDULED if callable(x := getattr(self, name))}

    def at(self, progress: float) -> "PPOConfig":
        """With what each of those functions gives then."""
        now = copy.copy(self)
        for name, function in self.schedules().items():
            value = function(progress)
            value = value.item() if getattr(value, "shape", None) == () else value
            try:  # unlike a setting, a schedule may pass through 0
                object.__setattr__(now, name, checked(name, value, float, at_least=0))
            except InputError as error:
                error.add_note(f"Its function gave that at a progress of {progress:.3g}.")
                raise
        return now

    def resolved(
        self,
        *defaults: Mapping[str, object],
        estimator: Needs | None = None,
        loss: Needs | None = None,
        has_turns: bool = True,
    ) -> "PPOConfig":
        """A copy with plain values throughout, checked for settings that contradict each other.

        What was left out comes from the layers of `defaults`, of which the last counts most.
        `estimator` stands in for the one that `advantage` names.
        """
        by_turn = merge_layers([*defaults, self.given()]).get("discount_by") != "step"
        defaults = tuple(_flat(layer, has_turns and by_turn) for layer in defaults)
        layers = [*defaults, self.given()]
        chosen = PPOConfig.of(self.defaults() | merge_layers(layers))
        estimator = estimator or ESTIMATOR_NEEDS[chosen.advantage]
        loss = loss or SURROGATE_NEEDS[chosen.surrogate]
        layers.insert(-1, _ruled_out(merge_layers(defaults), estimator, loss))
        budget = {"total_timesteps": self.defaults()["total_timesteps"]}
        given = merge_layers([budget, _suited_to(estimator), _suited_to(loss), *layers])
        config = PPOConfig.of(self.defaults() | given)
        _check_needs(config, estimator, loss)
        _check_consistent(config)
        return _without_aliases(config, given)


_SCHEDULED = [x.name for x in PPOConfig.declared().values() if x.may_follow_progress]
_ALIASES = {x.name: x.alias_of for x in PPOConfig.declared().values() if x.alias_of}


def merge_layers(layers: Sequence[Mapping[str, object]]) -> Values:
    """Later layers count more. One that gives a budget drops the other kind of budget below it,
    and so it is with a setting and its alias."""
    merged: Values = {}
    for layer in layers:
        if any(layer.get(budget) for budget in BUDGETS):
            merged |= dict.fromkeys(BUDGETS)
        for pair in _ALIASES.items():
            if any(layer.get(name) is not None for name in pair):
                merged = {name: value for name, value in merged.items() if name not in pair}
        merged |= layer
    return merged


def _flat(layer: Mapping[str, object], between_turns: bool) -> Values:
    flat: Values = dict(layer)
    own = flat.pop(BETWEEN_TURNS, {})
    return flat | own if between_turns else flat


def _without_aliases(config: PPOConfig, given: Values) -> PPOConfig:
    schedule, factor = config.lr_schedule, config.critic_rate_factor
    if config.anneal_lr == (schedule == "constant") and "anneal_lr" in given:
        _refuse_both("anneal_lr", given)
        schedule = "constant"
    if callable(config.learning_rate) and schedule == "linear":
        schedule = "constant"  # the function is the whole schedule
    if config.critic_learning_rate is not None:
        factor = config.critic_learning_rate / config.learning_rate
        if not math.isclose(factor, config.critic_rate_factor):
            _refuse_both("critic_learning_rate", given)
    aliases: Values = {"anneal_lr": schedule != "constant", "critic_learning_rate": None}
    return replace(config, lr_schedule=schedule, critic_rate_factor=factor, **aliases)


def _refuse_both(alias: str, given: Values) -> None:
    if (name := _ALIASES[alias]) in given:
        raise InputError(
            f"{name_and_flag(alias)} is {given[alias]} and {name_and_flag(name)} is "
            f"{given[name]}, which contradict each other. Give one of them."
        )


def _suited_to(needs: Needs) -> Values:
    # A group's baseline has already centred the advantages.
    for_groups = {"group_size": _GROUP_SIZE, "norm_adv": False} if needs.groups else {}
    return {**for_groups, **needs.defaults}


def _ruled_out(defaults: Values, estimator: Needs, loss: Needs) -> Values:
    """What overrides `defaults`, which may have been tuned for another estimator."""
    values: Values = {}
    if estimator.groups and defaults.get("group_size") == 1:
        values["group_size"] = _GROUP_SIZE
    if estimator.whole_episodes or loss.whole_episodes:
        values["num_steps"] = None
    if not estimator.critic:
        values |= {"critic_warmup": 0, "norm_reward": False, **_WITHOUT_CRITIC}
    if not estimator.groups:
        values["refill_groups"] = 0
    return values


def _check_needs(config: PPOConfig, estimator: Needs, loss: Needs) -> None:
    for needs in (estimator, loss):
        if needs.groups and config.group_size == 1:
            raise InputError(
                f"{needs.name} compares episodes that share a start. Set "
                f"{name_and_flag('group_size')} above 1."
            )
        if needs.whole_episodes and config.num_steps is not None:
            raise InputError(
                f"{needs.name} needs whole episodes: set {name_and_flag('num_steps')} to None."
            )
    if loss.critic and not estimator.critic:
        raise InputError(f"{loss.name} needs a critic, and {estimator.name} has none. Use gae.")
    if config.critic_warmup and not estimator.critic:
        raise InputError(
            f"{estimator.name} has no critic to warm up. Set {name_and_flag('critic_warmup')} to 0."
        )
    for name, off in _WITHOUT_CRITIC.items():
        if getattr(config, name) is not off and not estimator.critic:
            raise InputError(f"{estimator.name} has no critic. Leave out {name_and_flag(name)}.")
    if config.refill_groups and (estimator.critic or config.group_size == 1 or config.norm_reward):
        raise InputError(
            f"{name_and_flag('refill_groups')} needs groups, and no critic or norm_reward."
        )


def _check_consistent(config: PPOConfig) -> None:
    if config.total_timesteps is None and config.num_iterations is None:
        budgets = " or ".join(map(name_and_flag, BUDGETS))
        raise InputError(f"Training needs a budget: set {budgets}.")
    if config.adaptive_kl is not None and config.kl_coef == 0:
        raise InputError(f"adaptive_kl scales {name_and_flag('kl_coef')}, so set that above 0.")
    for function, other, clashes in (
        ("kl_coef", "adaptive_kl", config.adaptive_kl is not None),
        ("learning_rate", "critic_learning_rate", config.critic_learning_rate is not None),
        ("learning_rate", "lr_schedule", config.lr_schedule not in ("linear", "constant")),
    ):
        if clashes and function in config.schedules():
            raise InputError(f"{function} is a function, and so needs no {other}. Leave one out.")
    if config.dual_clip is not None and config.surrogate == "cispo":
        raise InputError(f"cispo clips no loss. Leave out {name_and_flag('dual_clip')}.")
    if config.group_size > 1 and config.num_steps is not None:
        raise InputError(f"Groups are of whole episodes: set {name_and_flag('num_steps')} to None.")
    if config.num_iterations is not None and config.critic_warmup >= config.num_iterations:
        raise InputError(
            f"{name_and_flag('critic_warmup')} is {config.critic_warmup}, which leaves none of "
            f"the {config.num_iterations} iterations for the policy. Lower it."
        )
