"""Proximal policy optimisation: the one training loop. Read `PPO._iteration` first."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from ppo_gym.algorithm import off_policy, own_parts, passes
from ppo_gym.algorithm.advantages import ESTIMATORS, AdvantageEstimator, Rollout, length_lambda
from ppo_gym.algorithm.agent import Agent, AgentHooks, check_agent, place
from ppo_gym.algorithm.learning_rate import LearningRate
from ppo_gym.algorithm.losses import SURROGATES, PolicyBatch, PolicyLoss
from ppo_gym.algorithm.normalizers import RewardScaler
from ppo_gym.algorithm.own_optimizer import OptimizerFactory
from ppo_gym.algorithm.reference import KLController, Reference, shape_rewards
from ppo_gym.algorithm.teacher import Teacher
from ppo_gym.algorithm.update import Learner
from ppo_gym.analysis.evaluation import Evaluation, play_held_out
from ppo_gym.config.fields import Values
from ppo_gym.config.needs import needs_of
from ppo_gym.config.own import OwnSettings
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.distributed import ranks
from ppo_gym.distributed.devices import choose_device, derive_seed, explaining_memory, seeded
from ppo_gym.errors import InputError
from ppo_gym.rollout.actor import Actor
from ppo_gym.rollout.arrays import device_of_envs
from ppo_gym.rollout.buffer import RolloutBuffer
from ppo_gym.rollout.collector import Collector
from ppo_gym.rollout.env import EnvHooks
from ppo_gym.rollout.observed import Observed
from ppo_gym.rollout.pacer import Pacer
from ppo_gym.runs.parent import start_from
from ppo_gym.training.callbacks import Callback
from ppo_gym.training.ppo_run import Result, train
from ppo_gym.training.report import Report, Stopwatch, report_on, tally_of

if TYPE_CHECKING:
    from ppo_gym.api.policy import Policy

_MEMORY_ADVICE = (
    "Lower micro_batch_size (--micro-batch-size), num_envs (--num-envs) or num_steps (--num-steps)."
)

# The collector and the learner are made from these, and would not follow a change.
_FIXED = ("config", "envs", "agent", "policy_loss", "advantage", "bonus", "auxiliary_loss")


class PPO:
    """Trains `agent` on `envs`, any Gymnasium vector env.

    `eval_envs` are held-out envs, which `train()` plays at intervals. `policy_loss` and
    `advantage` replace the config's surrogate and estimator with functions of the same form.
    `bonus` adds to the rewards that are learned from, and `auxiliary_loss` to the loss. Any of
    these four that has a `state_dict` is checkpointed. `optimizer` makes one from parameter groups,
    in Adam's place. `reference` is a teacher, in place of the policy that training starts from.
    """

    named = OwnSettings()
    """The names by which `make` found such parts, which the run records."""

    def __init__(
        self,
        envs: VectorEnv,
        agent: Agent,
        config: PPOConfig | None = None,
        *,
        eval_envs: VectorEnv | None = None,
        policy_loss: PolicyLoss | None = None,
        advantage: AdvantageEstimator | None = None,
        bonus: own_parts.Bonus | None = None,
        auxiliary_loss: own_parts.AuxiliaryLoss | None = None,
        optimizer: OptimizerFactory | None = None,
        reference: "Agent | Policy | None" = None,
    ) -> None:
        if eval_envs is envs:
            raise InputError("Evaluating resets eval_envs, so they must be other envs than envs.")
        if advantage is not None and not callable(advantage):
            raise InputError(
                f"advantage= takes a function. Use PPOConfig(advantage={advantage!r})."
            )
        self.config = config = (config or PPOConfig()).resolved(
            AgentHooks.of(agent).defaults,
            estimator=needs_of(advantage),
            loss=needs_of(policy_loss),
            has_turns=getattr(envs, "metadata", {}).get("has_turns", False),
        )
        policy_loss = policy_loss or SURROGATES[config.surrogate]
        self.envs, self.eval_envs, self.agent = envs, eval_envs, agent
        self.policy_loss, self.advantage = policy_loss, advantage or ESTIMATORS[config.advantage]
        self.bonus, self.auxiliary_loss, self.new_optimizer = bonus, auxiliary_loss, optimizer
        self.iteration = self.steps = 0
        self._reported: Observed | None = None
        self.seconds = 0.0

        if self.advantage is ESTIMATORS["none"] and (
            bonus is not None or reference is auxiliary_loss is None
        ):
            raise InputError(
                'The advantage "none" ignores the rewards and any bonus, and learns from a '
                "teacher. Give a reference (--reference) and no bonus, or choose another advantage."
            )

        # An estimator that declares nothing gets values if there is a critic to give them.
        declared = needs_of(self.advantage)
        check_agent(agent, needs_critic=declared.critic if declared else config.critic_warmup > 0)
        wants_values = declared.critic if declared else config.uses_critic
        self._uses_critic = wants_values and agent.critic is not None

        device = (config.device == "auto" and device_of_envs(envs)) or config.device
        self._device = choose_device(device, AgentHooks.of(agent).prefers_cpu)
        ranks.join(self._device)
        with self._explaining_memory():
            place(agent, self._device, config.shard)
            self.actor = Actor(agent, config.max_staleness)
            self.collector = Collector(envs, self.actor.agent, config)
            self.reward_scaler = RewardScaler(envs.num_envs, config.gamma)
            self.parent = start_from(config.init_from, envs, agent, self.reward_scaler)
            self.reference: Reference | Teacher | None = None
            if reference is not None:
                self.reference = Teacher(reference, agent, envs)
            elif config.kl_coef or config.log_kl:
                self.reference = Reference(agent)
            self.kl, self.rate = KLController(config, envs.num_envs), LearningRate(config)
            self._with_state = own_parts.set_up(
                agent,
                bonus=bonus,
                auxiliary_loss=auxiliary_loss,
                policy_loss=policy_loss,
                advantage=advantage,
            )
            longest, actions = self.collector.longest_episode, envs.single_action_space
            self_trained = own_parts.self_trained(self._with_state.values())
            self.learner = Learner(
                agent,
                config,
                policy_loss,
                longest,
                actions,
                auxiliary_loss,
                optimizer,
                self_trained,
            )
            self._pacer = Pacer(self.collector, self.actor, self.learner.optimizer)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED and name in vars(self):
            raise AttributeError(
                f"A PPO keeps the {name} that it was built with. Build a new one or, to go on with "
                "other settings, resume the run with them."
            )
        super().__setattr__(name, value)

    def train(
        self,
        resume: bool = False,
        *,
        callbacks: Sequence[Callback[Report]] = (),
        allow_changes: bool = False,
    ) -> Result:
        """`iterate()` to the end, with a run folder, checkpoints, evaluation and the monitor.

        Each of `callbacks` gets every iteration's `Report`, and returns True to save and stop.
        With `resume`, it continues the run in `run_dir`, or starts one if there is none yet.
        `allow_changes` lets the learning rate and the like differ from that run's.
        """
        return train(self, resume, callbacks, allow_changes)

    def iterate(self) -> Iterator[Report]:
        """Train until the budget is spent, pausing after each iteration. Writes nothing."""
        while self.progress < 1:
            seed = derive_seed(self.config.seed, self.iteration, 1 + ranks.rank())
            with seeded(seed, self._device, self.config.num_threads), self._at_work():
                report = self._iteration(np.random.default_rng(seed))
            yield report
        self.actor.release()

    def evaluate(self) -> Evaluation:
        """Play the held-out episodes. This changes nothing about training, except that a server
        that was behind is now less so."""
        if self.eval_envs is None:
            raise InputError("There is nothing to evaluate on: pass eval_envs to PPO.")
        with self._at_work():
            actor = self.actor.up_to_date(self.iteration)
            return play_held_out(
                self.eval_envs, self.agent, self.config, self.reference, actor=actor
            )

    def _iteration(self, rng: np.random.Generator) -> Report:
        watch = Stopwatch()
        if self._reported:
            self._reported.release()  # a script may keep every report

        # 1. Run the policy in the envs.
        buffer = self._pacer.next_rollout(self.iteration, self.progress)
        watch.lap("collect")
        tally, steps = tally_of(self.collector, buffer), int(buffer.valid.sum())
        steps = self.steps + sum(ranks.all_gather(steps))

        # 2 to 4. Learn from that, and under `max_staleness` play the next rollout meanwhile.
        learn = partial(self._learn, buffer, rng, watch)
        progress = self._progress_at(self.iteration + 1, steps)
        if self.config.max_staleness and progress < 1:
            rollout, batch, metrics = self._pacer.while_collecting(learn, self.iteration, progress)
            watch.lap("ahead")
        else:
            rollout, batch, metrics = learn()

        self.iteration, self.steps = self.iteration + 1, steps
        self.seconds += sum(watch.laps.values())
        self._reported = copy.copy(rollout.observed)
        rollout = replace(rollout, observed=self._reported)
        return report_on(self, buffer, rollout, batch, tally | metrics | watch.laps)

    def _learn(
        self, buffer: RolloutBuffer, rng: np.random.Generator, watch: Stopwatch
    ) -> tuple[Rollout, PolicyBatch, dict[str, float]]:
        self.learner.config = config = self.config.at(self.progress)
        self.kl.follow(config.kl_coef)
        if self._with_state:
            self.learner.optimizer.steps += 1  # they may change now, so no earlier state is saved
        importance, metrics = None, dict[str, float]()
        if self.actor.is_apart:
            importance, metrics = off_policy.rescore(self.agent, buffer, config, self._uses_critic)
            metrics["sampler/staleness"] = self.iteration - buffer.trajectories[0].policy_version
        rollout = self._rollout_of(buffer)
        watch.lap("advantages")

        # 2. Add any bonus to the rewards, charge them for leaving the reference, and scale them.
        rewards, reference = rollout.rewards, None
        if self.bonus is not None:
            rewards = rewards + (bonus := own_parts.bonus_of(self.bonus, rollout))
            metrics["charts/bonus"] = float(ranks.all_gather_cat(bonus[buffer.valid]).mean())
        if self.reference is not None:
            reference = self.reference.log_probs(buffer, config)
            if config.kl_in == "reward":
                rewards = shape_rewards(rewards, buffer.log_probs, reference, self.kl_coef)
        if config.norm_reward:
            rewards = self.reward_scaler(rewards, buffer.ends, buffer.valid)
        rollout = replace(rollout, rewards=rewards)
        watch.lap("reference")

        # 3. Estimate the advantages.
        def batch_of(rollout: Rollout) -> PolicyBatch:
            values = rollout.values if self._uses_critic else None
            return self.learner.batch_of(
                buffer, self.advantage(rollout), values, reference, importance, self.kl_coef
            )

        batch = batch_of(rollout)
        watch.lap("advantages")

        # 4. Optimise the loss, for some epochs of minibatches.
        learning_rate = self.rate.at(config, self.progress, self.iteration)
        warming_up = self.iteration < config.critic_warmup
        metrics |= self.learner.update(
            buffer,
            batch,
            rng,
            learning_rate,
            self.kl_coef,
            warming_up,
            lambda: batch_of(replace(self._rollout_of(buffer, anew=True), rewards=rewards)),
        )
        if self.rate.is_adaptive and not warming_up and self.iteration >= config.warmup_iterations:
            metrics |= self.rate.adapt(self.agent, buffer, config)
        if not warming_up:
            self.learner.update_statistics(buffer)
        watch.lap("update")

        if reference is not None:
            metrics |= self.kl.track(buffer, reference, adapt=not warming_up)
        metrics |= {f"charts/{name}": getattr(config, name) for name in self.config.schedules()}
        metrics["charts/learning_rate"] = learning_rate
        return rollout, batch, metrics

    def _rollout_of(self, buffer: RolloutBuffer, anew: bool = False) -> Rollout:
        """With the env's own rewards and the critic's values, which `anew` computes again."""
        config, alpha, rewards = self.config, self.config.adaptive_lambda, buffer.rewards.float()
        if config.reward_bound is not None:
            rewards = rewards.clamp(-config.reward_bound, config.reward_bound)
        values, next_values = torch.zeros(2, *rewards.shape)
        if self._uses_critic:
            values, next_values = passes.values(self.agent, buffer, config, anew)
        gae_lambda: Tensor | float = config.gae_lambda
        if alpha is not None:
            gae_lambda = length_lambda(buffer.episode, buffer.valid, alpha, config.gae_lambda)
        return Rollout(
            rewards=rewards,
            values=values,
            next_values=next_values,
            ends=buffer.ends,
            valid=buffer.valid,
            group=buffer.group,
            gamma=config.gamma,
            gae_lambda=gae_lambda,
            critic_lambda=config.critic_lambda,
            discounts=buffer.discounts,
            mid_turn=buffer.mid_turn if config.discount_by == "turn" else None,
            observed=Observed(buffer, self.agent),
        )

    def own_state(self) -> dict[str, Any]:
        """By name: the script's parts that a checkpoint must hold."""
        optimizer = self.learner.optimizer.own
        return self._with_state | ({"optimizer": optimizer} if optimizer else {})

    def state_dict(self) -> Values:
        """All that an iteration carries over, but for the weights and Adam's moments, as JSON."""
        own = {name: part.state_dict() for name, part in self._parts().items()}
        counters = {"iteration": self.iteration, "steps": self.steps, "seconds": self.seconds}
        return counters | {"ranks": ranks.all_gather(own)}

    def load_state_dict(self, state: Values) -> None:
        self.iteration, self.steps, self.seconds = (
            state["iteration"],
            state["steps"],
            state["seconds"],
        )
        has_as_many = len(state["ranks"]) == ranks.world_size()
        own = state["ranks"][ranks.rank() if has_as_many else 0]
        for name, part in self._parts().items():
            if name in own:  # a resume may be the first to adapt the rate
                part.load_state_dict(own[name])

    def drop_episodes(self) -> None:
        """Forget those under way, for when a resume cannot bring the envs back to them."""
        for part in self._parts().values():
            if hasattr(part, "drop_episodes"):
                part.drop_episodes()

    def _parts(self) -> dict[str, Any]:
        parts = {"collector": self._pacer, "kl": self.kl, "reward_scaler": self.reward_scaler}
        optional = {
            "teacher": self.reference if isinstance(self.reference, Teacher) else None,
            "learning_rate": self.rate if self.rate.is_adaptive else None,
            "task_weights": EnvHooks.of(self.envs.unwrapped).task_weights,
        }
        return parts | {name: part for name, part in optional.items() if part is not None}

    @property
    def kl_coef(self) -> float:
        return self.kl.coef

    @property
    def progress(self) -> float:
        """The share of the budget that is spent."""
        return self._progress_at(self.iteration, self.steps)

    def _progress_at(self, iteration: int, steps: int) -> float:
        most_steps, iterations = self.config.total_timesteps, self.config.num_iterations
        by_steps = steps / most_steps if most_steps else 0.0
        return min(1.0, max(by_steps, iteration / iterations if iterations else 0.0))

    @contextmanager
    def _at_work(self) -> Iterator[None]:
        with self._explaining_memory(), AgentHooks.of(self.agent).kernel_settings():
            yield

    def _explaining_memory(self) -> AbstractContextManager[None]:
        advice = f"{_MEMORY_ADVICE} {AgentHooks.of(self.agent).memory_advice}"
        return explaining_memory(advice.strip())
