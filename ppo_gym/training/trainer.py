"""What this folder reads of a `PPO`, which stands above it and so cannot be imported here."""

from typing import Protocol

from gymnasium.vector import VectorEnv

from ppo_gym.algorithm.advantages import AdvantageEstimator
from ppo_gym.algorithm.agent import Agent
from ppo_gym.algorithm.losses import PolicyLoss
from ppo_gym.algorithm.normalizers import RewardScaler
from ppo_gym.algorithm.reference import KLController, Reference
from ppo_gym.algorithm.update import Learner
from ppo_gym.analysis.evaluation import Evaluation
from ppo_gym.config.fields import Values
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.rollout.collector import Collector


class Trainer(Protocol):
    config: PPOConfig
    envs: VectorEnv
    eval_envs: VectorEnv | None
    agent: Agent
    policy_loss: PolicyLoss
    advantage: AdvantageEstimator
    parent: Values | None

    collector: Collector
    reward_scaler: RewardScaler
    reference: Reference | None
    kl: KLController
    learner: Learner

    iteration: int
    steps: int
    seconds: float

    @property
    def progress(self) -> float: ...

    def evaluate(self) -> Evaluation: ...
