"""Proximal policy optimisation: the one training loop."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from ppo_gym.algorithm.advantages import ESTIMATORS, AdvantageEstimator, Rollout
from ppo_gym.algorithm.agent import Agent, prepare
from ppo_gym.algorithm.collect import Collector
from ppo_gym.algorithm.config import PPOConfig
from ppo_gym.algorithm.evaluation import Evaluation, evaluate
from ppo_gym.algorithm.kl_control import KLControl
from ppo_gym.algorithm.losses import PolicyLoss, clipped_loss
from ppo_gym.algorithm.normalizers import RewardScaler
from ppo_gym.algorithm.reference import Reference, shape_rewards
from ppo_gym.algorithm.update import Learner
from ppo_gym.compute import ranks
from ppo_gym.compute.devices import choose_device, explaining_memory
from ppo_gym.compute.seeding import derive_seed, seeded
from ppo_gym.errors import InputError
from ppo_gym.settings import name_and_flag
from ppo_gym.training.ppo_run import Result, train
from ppo_gym.training.report import Report, Steps, Stopwatch, critic_metrics, episode_metrics


class PPO:
    """Trains `agent` on `envs`, any Gymnasium vector env.

    `eval_envs` are held-out envs, which `train()` plays at intervals. `policy_loss` and
    `advantage` replace the clipped loss and the config's estimator with functions of the same form.
    """

    def __init__(
        self,
        envs: VectorEnv,
        agent: Agent,
        config: PPOConfig | None = None,
        *,
        eval_envs: VectorEnv | None = None,
        policy_loss: PolicyLoss = clipped_loss,
        advantage: AdvantageEstimator | None = None,
    ) -> None:
        config = _naming(advantage, config or PPOConfig())
        self.config = config = config.resolved(getattr(agent, "defaults", {}))
        if eval_envs is envs:
            raise InputError("Evaluating resets eval_envs, so they must be other envs than envs.")
        self.envs, self.eval_envs, self.agent = envs, eval_envs, agent
        self.policy_loss, self.advantage = policy_loss, advantage or ESTIMATORS[config.advantage]
        self._device = choose_device(config.device)
        ranks.join(self._device)
        needs_critic = self.advantage is ESTIMATORS["gae"] or config.critic_warmup > 0
        with self._explaining_memory():
            prepare(agent, self._device, needs_critic, config.shard)
            self.reference = Reference(agent) if config.kl_coef or config.log_kl else None
            self.collector = Collector(envs, agent, config)
            self.learner = Learner(agent, config, policy_loss)
        self.iteration = self.steps = 0
        self._kl = KLControl(config, envs.num_envs)
        self._reward_scaler = RewardScaler(envs.num_envs, config.gamma)
        self._seconds = 0.0

    def train(self, resume: bool = False) -> Result:
        """`iterate()` to the end, with a run folder, checkpoints, evaluation and the monitor.

        With `resume`, it continues the run in `run_dir`, or starts one if there is none yet.
        """
        return train(self, resume)

    def iterate(self) -> Iterator[Report]:
        """Train until the budget is spent, pausing after each iteration. Writes nothing."""
        while self.progress < 1:
            seed = derive_seed(self.config.seed, self.iteration, 1 + ranks.rank())
            with seeded(seed, self._device, self.config.num_threads), self._explaining_memory():
                report = self._iteration(np.random.default_rng(seed))
            yield report

    def evaluate(self) -> Evaluation:
        """Play the held-out episodes. This changes nothing about training."""
        if self.eval_envs is None:
            raise InputError("There is nothing to evaluate on: pass eval_envs to PPO.")
        with self._explaining_memory():
            return evaluate(self.eval_envs, self.agent, self.config, self.reference)

    def _iteration(self, rng: np.random.Generator) -> Report:
        config, watch = self.config, Stopwatch()

        experience = self.collector.next_rollout(self.iteration, self.progress)
        watch.lap("collect")

        rewards, reference = experience.rewards, None
        if self.reference is not None:
            reference = self.reference.log_probs(experience)
            if config.kl_in == "reward":
                rewards = shape_rewards(rewards, experience.log_probs, reference, self.kl_coef)
        if config.norm_reward:
            rewards = self._reward_scaler(rewards, experience.ends, experience.valid)
        watch.lap("reference")

        values, next_values = experience.values(config.uses_critic)
        rollout = Rollout(
            rewards=rewards,
            values=values,
            next_values=next_values,
            ends=experience.ends,
            valid=experience.valid,
            group=torch.arange(self.envs.num_envs) // config.group_size,
            gamma=config.gamma,
            gae_lambda=config.gae_lambda,
        )
        targets = self.learner.targets(experience, self.advantage(rollout), values, reference)
        watch.lap("advantages")

        learning_rate = config.learning_rate * (1 - self.progress if config.anneal_lr else 1)
        warming_up = self.iteration < config.critic_warmup
        metrics = self.learner.update(
            experience, targets, rng, learning_rate, self.kl_coef, critic_only=warming_up
        )
        if hasattr(self.agent, "update_statistics") and not warming_up:
            self.agent.update_statistics(experience.store.batch(experience.rows))
            ranks.broadcast(self.agent.buffers())  # a user's statistics may not be joint
        watch.lap("update")

        if reference is not None:
            metrics |= self._kl.track(experience, reference, adapt=not warming_up)
        metrics |= critic_metrics(targets.old_value, targets.returns)
        metrics |= {"charts/learning_rate": learning_rate, "time/envs": experience.env_seconds}
        return self._report(metrics, watch, rollout, Steps(experience, targets, self.agent))

    def _report(
        self, metrics: dict[str, float], watch: Stopwatch, rollout: Rollout, steps: Steps
    ) -> Report:
        self.iteration += 1
        self.steps += sum(ranks.all_gather(int(rollout.valid.sum())))
        episodes = ranks.all_gather_list(steps.episodes)
        self._seconds += sum(watch.laps.values())
        speed = {"charts/SPS": self.steps / self._seconds, "time/total": self._seconds}
        return Report(
            iteration=self.iteration,
            steps=self.steps,
            progress=self.progress,
            metrics=metrics | episode_metrics(episodes) | watch.laps | speed,
            episodes=steps.episodes,
            rollout=rollout,
            all_episodes=episodes,
            _steps=steps,
        )

    def _explaining_memory(self) -> AbstractContextManager[None]:
        advice = f"Lower {name_and_flag('micro_batch_size')}, {name_and_flag('num_envs')} or {name_and_flag('num_steps')}."
        return explaining_memory(f"{advice} {getattr(self.agent, 'memory_advice', '')}".strip())

    @property
    def kl_coef(self) -> float:
        return self._kl.coef

    @property
    def progress(self) -> float:
        """The share of the budget that is spent."""
        steps, iterations = self.config.total_timesteps, self.config.num_iterations
        by_steps = self.steps / steps if steps else 0.0
        return min(1.0, max(by_steps, self.iteration / iterations if iterations else 0.0))

    def state(self) -> dict[str, Any]:
        """For a checkpoint, as JSON: all that goes on between iterations but weights and Adam."""
        own = {
            "episode_kls": self._kl.totals.running.tolist(),
            "reward_scaler": {k: v.tolist() for k, v in self._reward_scaler.state_dict().items()},
            "collector": self.collector.state(),
        }
        counters = {"iteration": self.iteration, "steps": self.steps, "seconds": self._seconds}
        return counters | {"kl_coef": self._kl.coef, "ranks": ranks.all_gather(own)}

    def restore(self, state: dict[str, Any], actions: bytes) -> None:
        self.iteration, self.steps, self._seconds, self._kl.coef = (
            state[name] for name in ("iteration", "steps", "seconds", "kl_coef")
        )
        as_many = len(state["ranks"]) == ranks.world_size()
        own = state["ranks"][ranks.rank() if as_many else 0]
        scaler = {name: torch.tensor(value) for name, value in own["reward_scaler"].items()}
        self._reward_scaler.load_state_dict(scaler)
        if self.collector.restore(own["collector"], actions if as_many else None):
            self._kl.totals.running = np.array(own["episode_kls"])
        else:
            self._kl.totals.running[:] = 0
            self._reward_scaler.discounted.zero_()


def _naming(advantage: Any, config: PPOConfig) -> PPOConfig:
    """A built-in estimator that is passed as a function brings its defaults, as its name does."""
    if advantage is not None and not callable(advantage):
        raise InputError(f"advantage= takes a function. Use PPOConfig(advantage={advantage!r}).")
    for name, estimator in ESTIMATORS.items():
        if advantage is estimator:
            return replace(config, advantage=name)  # type: ignore[arg-type]
    return config
