"""All that PPO carries from one iteration to the next, but for the weights and Adam's state."""

import warnings

import numpy as np
import torch

from ppo_gym.config.fields import Values
from ppo_gym.distributed import ranks
from ppo_gym.errors import InputWarning
from ppo_gym.runs.journal import Journal
from ppo_gym.runs.paths import ACTIONS
from ppo_gym.training.action_log import ActionLog
from ppo_gym.training.trainer import Trainer


class PPOState:
    """As a callback, it writes each iteration's actions, which a run by steps needs to resume."""

    def __init__(self, ppo: Trainer, journal: Journal) -> None:
        self._ppo, self._journal = ppo, journal
        self.action_log = ActionLog(ppo.collector.stepper, ppo.config.num_steps or 0)

    def __call__(self, report: object) -> None:
        for rank, actions in enumerate(ranks.all_gather(self.action_log.take_unwritten())):
            if actions:
                self._journal.append(ACTIONS.format(rank=rank), actions)

    def to_json(self) -> Values:
        ppo, collector = self._ppo, self._ppo.collector
        own = {
            "episode_kls": ppo.kl.totals.running.tolist(),
            "reward_scaler": {k: x.tolist() for k, x in ppo.reward_scaler.state_dict().items()},
            "collector": {
                "starts": collector.starts,
                "scores": collector.scores.running.tolist(),
                "lengths": collector.lengths.running.tolist(),
                "states": collector.states.to_json(),
                "action_log": self.action_log.state,
            },
        }
        counters = {"iteration": ppo.iteration, "steps": ppo.steps, "seconds": ppo.seconds}
        return counters | {"kl_coef": ppo.kl.coef, "ranks": ranks.all_gather(own)}

    def restore(self, state: Values, keep_kl_coef: bool) -> None:
        ppo, collector = self._ppo, self._ppo.collector
        ppo.iteration, ppo.steps, ppo.seconds = state["iteration"], state["steps"], state["seconds"]
        if keep_kl_coef:
            ppo.kl.coef = state["kl_coef"]
        as_many = len(state["ranks"]) == ranks.world_size()
        own = state["ranks"][ranks.rank() if as_many else 0]
        ppo.reward_scaler.load_state_dict(
            {k: torch.tensor(x) for k, x in own["reward_scaler"].items()}
        )
        collector.starts = own["collector"]["starts"]
        collector.scores.running = np.array(own["collector"]["scores"])
        collector.lengths.running = np.array(own["collector"]["lengths"])
        collector.states.restore(own["collector"].get("states"))
        ppo.kl.totals.running = np.array(own["episode_kls"])

        actions = self._journal.read(ACTIONS.format(rank=ranks.rank()))
        if ppo.config.num_steps is None:
            if not as_many:
                _warn("The number of ranks has changed, and with it the episodes in an iteration.")
        elif not as_many:
            self._drop_episodes("The number of ranks has changed.")
        elif not self.action_log.replay(own["collector"]["action_log"], actions):
            self._drop_episodes(
                "Playing the run's actions again did not bring the envs back to where they were: "
                "they are not deterministic, or have changed."
            )

    def _drop_episodes(self, cause: str) -> None:
        ppo = self._ppo
        ppo.collector.stepper.obs = None
        for totals in (ppo.collector.scores, ppo.collector.lengths, ppo.kl.totals):
            totals.running[:] = 0
        ppo.reward_scaler.discounted.zero_()
        _warn(
            f"{cause} Training carries on from fresh episodes, so it will differ from an unbroken "
            "run."
        )


def _warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=2)
