"""PettingZoo's games as a vector env, in which each seat that the policy plays is one env."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, create_empty_array

from ppo_gym.envs.games.petting_zoo import PettingZooGame
from ppo_gym.envs.games.table import (
    RANDOM,
    SELF,
    Table,
    Turn,
    check_enough_envs,
    checked_opponent,
    seating,
)
from ppo_gym.errors import InputError
from ppo_gym.spaces import Tree, map_leaves, space_to_json


class PettingZooVectorEnv(VectorEnv):
    """It plays one whole game after each reset. A seat is `info["waiting"]` while others move, and
    its action's outcome comes with its next turn.

    `opponent` is "self", "random" or a policy. None is self-play whose `held_out()` plays "random".
    """

    metadata = {  # noqa: RUF012
        "autoreset_mode": AutoresetMode.NEXT_STEP,
        "can_idle": True,
        "must_idle": True,
    }
    held_out_of: "PettingZooVectorEnv | None" = None

    def __init__(
        self, num_envs: int, task: Any = None, opponent: Any = None, **env_kwargs: Any
    ) -> None:
        self.num_envs, self._opponent = num_envs, checked_opponent(opponent)
        self._new_game = partial(PettingZooGame, task, **env_kwargs)
        self._tables = [Table(game := self._new_game())]
        self.single_observation_space = game.observation_space
        self.single_action_space = game.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        theirs = getattr(opponent, "observation_space", game.observation_space)
        if space_to_json(theirs) != space_to_json(game.observation_space):
            raise InputError(f"The opponent was trained on another game than {task}. Name another.")
        self.envs = [game.env]  # whose packages a run records

    def held_out(self) -> "PettingZooVectorEnv":
        """Self-play's return says nothing of how well it plays, so this has a fixed opponent."""
        envs = copy.copy(self)
        envs.spec, envs.held_out_of, envs._opponent = None, self, self._opponent or RANDOM
        envs._tables = [Table(self._new_game())]
        return envs

    def reset(
        self, *, seed: int | Sequence[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Tree, dict[str, Any]]:
        first = int(self.np_random.integers(2**30)) if seed is None else seed
        seeds = dict(
            enumerate(first if isinstance(first, Sequence) else range(first, first + self.num_envs))
        )
        seats, is_self_play = len(self._tables[0].game.players), self._opponent in (None, SELF)
        seated = seating(seeds, seats) if is_self_play else [[env] * seats for env in seeds]
        check_enough_envs(seated, seats)
        self._tables += [Table(self._new_game()) for _ in range(len(self._tables), len(seated))]
        self._playing = dict(zip(self._tables, seated, strict=False))
        self._obs = create_empty_array(self.single_observation_space, self.num_envs)
        self._waiting = np.ones(self.num_envs, bool)
        self._sitting_out = sorted(seeds.keys() - {env for envs in seated for env in envs})
        self._begin_step()
        for table, envs in list(self._playing.items()):
            if is_self_play:
                self._take(table, table.start(seeds[envs[0]]))
            else:
                self._take(table, [table.start_against(self._opponent, seeds[envs[0]])])
        self._sitting_out += np.flatnonzero(self._terminated | self._truncated).tolist()
        self._waiting[self._sitting_out] = True
        return map_leaves(np.copy, self._obs), self._with_waiting({})

    def step(self, actions: Tree) -> tuple[Tree, np.ndarray, np.ndarray, np.ndarray, dict]:
        self._begin_step()
        self._terminated[self._sitting_out], self._waiting[self._sitting_out] = True, False
        self._sitting_out = []
        for table, envs in list(self._playing.items()):
            env = envs[table.to_move]
            self._waiting[env] = True
            self._take(table, table.play(map_leaves(lambda x, row=env: x[row], actions)))
        outcome = self._rewards, self._terminated, self._truncated, self._with_waiting(self._infos)
        return map_leaves(np.copy, self._obs), *outcome

    def describe(self) -> dict[str, Any]:
        return {"opponent_fingerprint": getattr(self._opponent, "fingerprint", None)}

    def close_extras(self, **kwargs: Any) -> None:
        for table in getattr(self, "_tables", ()):
            table.game.close()

    def _begin_step(self) -> None:
        self._rewards, self._infos = np.zeros(self.num_envs), dict[str, Any]()
        self._terminated, self._truncated = np.zeros((2, self.num_envs), bool)

    def _take(self, table: Table, turns: list[Turn]) -> None:
        envs = self._playing[table]
        for turn in turns:
            env = envs[turn.seat]
            if turn.observation is not None:  # a seat that has left may see nothing
                map_leaves(
                    lambda x, own, row=env: x.__setitem__(row, own), self._obs, turn.observation
                )
            self._rewards[env], self._waiting[env] = turn.reward, False
            self._terminated[env], self._truncated[env] = turn.terminated, turn.truncated
            if turn.is_last:
                self._infos = self._add_info(self._infos, table.final_info(turn.seat), env)
        if not turns or turns[-1].is_last:
            del self._playing[table]
            # A seat that never came into the game would wait for ever.
            self._sitting_out += [env for env in set(envs) if self._waiting[env]]

    def _with_waiting(self, infos: dict[str, Any]) -> dict[str, Any]:
        return infos | {"waiting": self._waiting.copy(), "_waiting": self._waiting.copy()}
