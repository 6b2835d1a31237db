"""Proximal policy optimisation: the one training loop."""

import time
from collections.abc import Iterator

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor, nn

from ppo_gym.algorithm.advantages import AdvantageEstimator, Rollout, gae
from ppo_gym.algorithm.agent import Agent
from ppo_gym.algorithm.collector import Collector
from ppo_gym.algorithm.config import PPOConfig
from ppo_gym.algorithm.evaluation import Evaluation, evaluate
from ppo_gym.algorithm.experience import EpisodeTotals, Experience
from ppo_gym.algorithm.learner import Learner
from ppo_gym.algorithm.losses import PolicyLoss, clipped_loss
from ppo_gym.algorithm.normalizers import RewardScaler
from ppo_gym.algorithm.reference import Reference, adapt_kl_coef, shape_rewards
from ppo_gym.algorithm.report import Report, critic_metrics, episode_metrics
from ppo_gym.algorithm.runtime import choose_device, derive_seed, isolated
from ppo_gym.errors import InputError
from ppo_gym.runs.training import Result, train

_MOST_EMPTY_ROLLOUTS = 10


class PPO:
    """Trains `agent` on `envs`, any Gymnasium vector env.

    `eval_envs` are held-out envs, played before and after `train()`. `policy_loss` and
    `advantage` replace the clipped loss and GAE with functions of the same form.
    """

    def __init__(
        self,
        envs: VectorEnv,
        agent: Agent,
        config: PPOConfig | None = None,
        *,
        eval_envs: VectorEnv | None = None,
        policy_loss: PolicyLoss = clipped_loss,
        advantage: AdvantageEstimator = gae,
    ) -> None:
        self.config = config = (config or PPOConfig()).resolved(getattr(agent, "defaults", {}))
        if eval_envs is envs:
            raise InputError("Evaluating resets eval_envs, so they must be other envs than envs.")
        self._device = choose_device(config.device)
        _prepare(agent, self._device)
        self.envs, self.eval_envs, self.agent = envs, eval_envs, agent
        self.policy_loss, self.advantage = policy_loss, advantage
        self.reference = Reference(agent) if config.kl_coef or config.log_kl else None
        self.kl_coef = config.kl_coef
        self.iteration = self.steps = 0
        self._collector = Collector(envs, agent, config)
        self._learner = Learner(agent, config, policy_loss)
        self._episode_kls = EpisodeTotals(envs.num_envs)
        self._reward_scaler = RewardScaler(envs.num_envs, config.gamma)
        self._rollouts = 0
        self._seconds = 0.0

    def train(self) -> Result:
        """`iterate()` to the end, with a run folder, a progress bar and evaluation."""
        return train(self)

    def iterate(self) -> Iterator[Report]:
        """Train until the budget is spent, pausing after each iteration. Writes nothing."""
        while self._progress() < 1:
            seed = derive_seed(self.config.seed, self.iteration, 1)
            with isolated(seed, self._device, self.config.num_threads):
                report = self._iteration(np.random.default_rng(seed))
            yield report

    def evaluate(self) -> Evaluation:
        """Play the held-out episodes. This changes nothing about training."""
        if self.eval_envs is None:
            raise InputError("There is nothing to evaluate on: pass eval_envs to PPO.")
        return evaluate(self.eval_envs, self.agent, self.config, self.reference)

    def _iteration(self, rng: np.random.Generator) -> Report:
        config, started = self.config, time.perf_counter()

        experience = self._collect()
        rewards, reference = experience.rewards, None
        if self.reference is not None:
            reference = self.reference.log_probs(experience)
            rewards = shape_rewards(rewards, experience.log_probs, reference, self.kl_coef)
        if config.norm_reward:
            rewards = self._reward_scaler(rewards, experience.ends, experience.valid)

        values, next_values = experience.values(self.agent)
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
        targets = self._learner.targets(experience, self.advantage(rollout), values, reference)

        learning_rate = config.learning_rate * (1 - self._progress() if config.anneal_lr else 1)
        warming_up = self.iteration < config.critic_warmup
        metrics = self._learner.update(experience, targets, rng, learning_rate, warming_up)
        if hasattr(self.agent, "update_statistics") and not warming_up:
            self.agent.update_statistics(experience.store.batch(experience.rows))

        self.iteration += 1
        self.steps += len(experience.rows)
        self._seconds += time.perf_counter() - started
        metrics |= {"charts/learning_rate": learning_rate, "charts/SPS": self.steps / self._seconds}
        metrics |= episode_metrics(experience.episodes)
        metrics |= critic_metrics(targets.old_value, targets.returns)
        if reference is not None:
            metrics |= self._track_kl(experience, reference, adapt=not warming_up)
        return Report(
            iteration=self.iteration,
            steps=self.steps,
            progress=self._progress(),
            metrics=metrics,
            episodes=experience.episodes,
            rollout=rollout,
        )

    def _collect(self) -> Experience:
        """The next rollout with a valid step. Seeds count episodes, so none is played twice."""
        starts = self.envs.num_envs // self.config.group_size
        if hasattr(self.envs.unwrapped, "set_progress"):
            expected = round(self.iteration / self._progress()) if self.iteration else 1
            self.envs.unwrapped.set_progress(self.iteration, self.config.num_iterations or expected)
        for _ in range(_MOST_EMPTY_ROLLOUTS):
            first_seed = derive_seed(self.config.seed) + self._rollouts * starts
            experience = self._collector.collect(first_seed)
            self._rollouts += 1
            if experience.valid.any():
                return experience
        raise InputError(
            f"{_MOST_EMPTY_ROLLOUTS} rollouts in a row had no scored episode to learn from. Check "
            "that the reward gives numbers."
        )

    def _track_kl(self, experience: Experience, reference: Tensor, adapt: bool) -> dict[str, float]:
        """Metrics of the KL per episode, which also steers an adaptive `kl_coef`."""
        metrics = {"objective/kl_coef": self.kl_coef}
        ends = experience.ends.numpy()
        kls = self._episode_kls.add((experience.log_probs - reference).numpy(), ends)
        if experience.episodes:
            kl = float(kls[experience.valid.numpy()[ends]].mean())
            metrics["objective/kl"] = kl
            metrics["objective/non_score_reward"] = -self.kl_coef * kl
            metrics["objective/scores"] = float(np.mean([e.score for e in experience.episodes]))
            if adapt and self.config.adaptive_kl is not None:
                self.kl_coef = adapt_kl_coef(self.kl_coef, kl, self.config.adaptive_kl)
        return metrics

    def _progress(self) -> float:
        steps, iterations = self.config.total_timesteps, self.config.num_iterations
        by_steps = self.steps / steps if steps else 0.0
        return min(1.0, max(by_steps, self.iteration / iterations if iterations else 0.0))


def _prepare(agent: Agent, device: torch.device) -> None:
    missing = [name for name in ("act", "evaluate", "value", "critic") if not hasattr(agent, name)]
    if not isinstance(agent, nn.Module) or missing:
        raise InputError(
            f"{type(agent).__name__} is no agent: it must be an nn.Module with act, evaluate, "
            "value and critic. See ppo_gym.algorithm.Agent."
        )
    # Dropout would make the same action's probability differ between sampling and the update.
    agent.to(device).eval()
