"""What this folder reads of a `PPO`, which stands above it and so cannot be imported here."""

from typing import Protocol

from gymnasium.vector import VectorEnv

from ppo_gym.algorithm.advantages import AdvantageEstimator
from ppo_gym.algorithm.agent import Agent
from ppo_gym.algorithm.collect import Collector
from ppo_gym.algorithm.config import PPOConfig
from ppo_gym.algorithm.kl_control import KLController
from ppo_gym.algorithm.losses import PolicyLoss
from ppo_gym.algorithm.reference import Reference
from ppo_gym.algorithm.update import Learner
from ppo_gym.analysis.evaluation import Evaluation
from ppo_gym.compute.normalizers import RewardScaler
from ppo_gym.settings import Values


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
