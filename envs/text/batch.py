"""One episode for each of many envs: their replies are taken now, and answered later."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from gymnasium.utils import seeding

from ppo_gym.envs.text.episode import TextEpisode
from ppo_gym.envs.text.task import TextTask
from ppo_gym.rollout.chunks import Outcome, Request
from ppo_gym.rollout.env import ResetOptions

PROGRAMS_PATIENCE = 10.0
"""Seconds. Programs may share a lock, so that one cannot ask until another has had its reply."""
_STALLED = (
    "Some programs have made no request for {:g} s, and may be waiting for others. From here on "
    "each is answered as it comes, as under --async-rollouts, so the run may not repeat exactly."
)


class EpisodeBatch:
    """The `ChunkedEnv` of `TextVectorEnv`, whose `step` sends it one token at a time.

    A reply's calls start as soon as it is complete. The answers are taken once the agent has
    nothing else to do, so that no result depends on how long they took, or else `as_they_come`.
    """

    seats = 1  # the envs that one game takes

    def __init__(self, task: TextTask, num_envs: int) -> None:
        self.playing: dict[int, TextEpisode] = {}  # by env
        self.options = ResetOptions()
        self._task = task
        self._rngs = [np.random.default_rng() for _ in range(num_envs)]
        self._answers: dict[int, Future[Any]] = {}  # by env: a `Response`, or None for an opening
        self._has_stalled = False

    @property
    def episodes(self) -> list[TextEpisode]:
        return list(self.playing.values())

    def start(self, seeds: Sequence[int | None], options: ResetOptions) -> None:
        self.start_in(dict(enumerate(seeds)), options)

    def start_in(self, seeds: Mapping[int, int | None], options: ResetOptions) -> None:
        """In some of the envs, where other tasks of a mix have the rest."""
        self._task.caller.cancel()
        self._task.release(self.episodes)
        self.playing, self.options, self._answers = {}, options, {}
        for env, seed in seeds.items():
            self.restart(env, seed, may_wait=True)
        if self._answers:
            self._take_answers(may_wait=True)

    def restart(self, env: int, seed: int | None = None, may_wait: bool = False) -> None:
        if seed is not None:
            self._rngs[env] = seeding.np_random(seed)[0]
        self.playing[env] = episode = self._task.start(
            seed, self._rngs[env], env, self.options, may_wait
        )
        if episode.waiting and episode.opening:
            self._answers[env] = self._task.caller.start(episode.opening)

    def request(self, env: int) -> Request | None:
        episode = self.playing[env]
        return None if episode.waiting else self._task.request(episode)

    def send(self, env: int, actions: list[int]) -> None:
        episode = self.playing[env]
        self._task.add_tokens(episode, actions)
        if episode.waiting:
            self._answers[env] = self._task.caller.start(self._task.answer(episode))

    def recv(self, may_wait: bool) -> list[Outcome]:
        outcomes = self._take_answers(may_wait)
        return outcomes + self._finish() if may_wait else outcomes

    def _take_answers(self, may_wait: bool) -> list[Outcome]:
        answers, caller = self._answers, self._task.caller
        may_idle = self.options.get("may_idle", False)
        as_they_come = may_idle and (self.options.get("as_they_come") or self._has_stalled)
        caller.wait(lambda: not (may_wait and answers) or any(x.done() for x in answers.values()))
        if may_wait and not as_they_come:
            patience = PROGRAMS_PATIENCE if may_idle and self._task.settings.program else None
            caller.wait(lambda: all(x.done() for x in answers.values()), patience)
            if not all(x.done() for x in answers.values()):
                self._has_stalled = True
                caller.warn_once("programs", "stalled", _STALLED.format(patience))
        if not (may_wait or as_they_come):
            return []
        outcomes = []
        for env in sorted(env for env, answer in answers.items() if answer.done()):
            episode, response = self.playing[env], answers.pop(env).result()
            if response is None:
                self._task.begin(episode)
            else:
                self._task.take_answer(episode, response)
            if not episode.is_complete:
                outcomes.append(Outcome(env, episode.earned, False, self._task.turn_info()))
        return outcomes

    def _finish(self) -> list[Outcome]:
        """Where each env plays one episode, the rewards get them all at once, in whole groups."""
        waits_for_all = self.options.get("may_idle") and self._task.rewards is not None
        if waits_for_all and not all(x.is_complete or x.done for x in self.episodes):
            return []
        complete = [x for x in self.episodes if x.is_complete and not x.done]
        scored = zip(complete, self._task.finish(complete), strict=True)
        return [Outcome(episode.env, x.reward, True, dict(x.info)) for episode, x in scored]
