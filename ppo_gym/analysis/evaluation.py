"""Plays held-out episodes: the same ones every time, whatever the run's seed."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from gymnasium.vector import VectorEnv

from ppo_gym.algorithm import passes
from ppo_gym.algorithm.agent import Agent, AgentHooks, device_of
from ppo_gym.algorithm.reference import Reference
from ppo_gym.algorithm.teacher import Teacher
from ppo_gym.analysis.statistics import Estimate, estimate, expected_best
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.distributed import ranks
from ppo_gym.distributed.devices import derive_seed, seeded
from ppo_gym.errors import InputError
from ppo_gym.rollout.buffer import Episode
from ppo_gym.rollout.collector import Collector
from ppo_gym.rollout.cuts import Cuts
from ppo_gym.rollout.env import EnvHooks
from ppo_gym.rollout.stores import NoStore

OUTCOMES = {"win": "wins", "draw": "draws", "loss": "losses"}
_FIRST_SEED = 2**31  # above the seeds of training episodes


class NothingScoredError(InputError): ...


@dataclass(frozen=True, repr=False)
class Evaluation:
    """How an agent did on held-out episodes."""

    episodes: list[Episode]
    kl: float | None
    """The mean over episodes of the summed log pi - log pi_ref, if there is a reference."""
    left_out: int = 0
    """Episodes that were played and got no score. They are not among `episodes`."""
    samples: int = 1
    """How many episodes were played from each start."""
    against: "Evaluation | None" = None
    """Of another model or checkpoint, from the same starts."""
    deterministic: "Evaluation | None" = None
    """Of a control policy's most likely actions, which `predict` and an export take."""
    cut: int = 0
    """Episodes in which a limit cut a reply short, whether they were scored or left out."""
    tasks: tuple[str, ...] = ()
    """The names of those in a mix."""

    def __repr__(self) -> str:
        kl = "" if self.kl is None else f", KL {self.kl:z.2f}"
        margin = f"{self.mean_return:.4g} +/- {self.standard_error:.3g}"
        return f"Evaluation({len(self.episodes)} episodes, mean return {margin}{kl})"

    @property
    def mean_return(self) -> float:
        return float(np.mean([episode.score for episode in self.episodes]))

    @property
    def standard_error(self) -> float:
        """Repeats of a prompt are not independent, so it is clustered by `info["start_id"]`."""
        starts = self._starts()
        _, cluster = np.unique(starts, return_inverse=True)
        if not cluster.any():  # with a single prompt, it is the error on that prompt
            cluster = np.arange(len(starts))
        deviations = np.array([episode.score for episode in self.episodes]) - self.mean_return
        sums = np.bincount(cluster, deviations)
        if len(sums) == 1:
            return 0.0
        return float(np.sqrt(len(sums) / (len(sums) - 1) * np.square(sums).sum()) / len(starts))

    @property
    def by_task(self) -> dict[str, "Evaluation"]:
        """Of a mix: each task's own episodes."""
        return {name: x for name, x in self._split("task").items() if name in self.tasks}

    @property
    def by_player(self) -> dict[str, "Evaluation"]:
        """Of a game: each seat's own episodes."""
        return self._split("player")

    @property
    def outcomes(self) -> dict[str, float]:
        """Of games against an opponent: the shares of `wins`, `draws` and `losses`."""
        counts = Counter(str(episode.info.get("outcome")) for episode in self.episodes)
        games = sum(counts[name] for name in OUTCOMES)
        return {plural: counts[name] / games for name, plural in OUTCOMES.items() if games}

    def pass_at(self, k: int, success_at: float = 1.0) -> Estimate:
        """The chance that one of `k` tries succeeds: the unbiased estimate of Chen et al. (2021).

        An episode succeeds if its `info["is_success"]` says so or, without that, at this score.
        """
        return self._best_of(k, lambda x: float(x.info.get("is_success", x.score >= success_at)))

    def best_of(self, k: int) -> Estimate:
        """The expected highest score of `k` tries."""
        return self._best_of(k, lambda episode: episode.score)

    @property
    def most_tries(self) -> int:
        """The most scored episodes that any start has."""
        return max(Counter(self._starts()).values())

    @property
    def difference(self) -> Estimate | None:
        """This mean return less that of `against`, paired by start."""
        if self.against is None:
            return None
        ours, theirs = (x._by_start(lambda episode: episode.score) for x in (self, self.against))
        gaps = [fmean(ours[start]) - fmean(theirs[start]) for start in ours if start in theirs]
        if not gaps:
            raise InputError("The two evaluations share no start. Play both on the same prompts.")
        return estimate(gaps)

    def _split(self, key: str) -> dict[str, "Evaluation"]:
        own = defaultdict(list)
        for episode in self.episodes:
            if key in episode.info:
                own[str(episode.info[key])].append(episode)
        return {name: Evaluation(own[name], None, samples=self.samples) for name in sorted(own)}

    def _best_of(self, k: int, measure: Callable[[Episode], float]) -> Estimate:
        tries = [x for x in self._by_start(measure).values() if len(x) >= k]
        if k < 1 or not tries:
            raise InputError(f"No start was played {k} times. Raise samples (--samples).")
        return estimate([expected_best(values, k) for values in tries])

    def _by_start(self, measure: Callable[[Episode], float]) -> dict[str, list[float]]:
        values = defaultdict(list)
        for start, episode in zip(self._starts(), self.episodes, strict=True):
            values[start].append(measure(episode))
        return values

    def _starts(self) -> list[str]:
        return [str(x.info.get("start_id", number)) for number, x in enumerate(self.episodes)]


def with_deterministic(
    sampled: Evaluation, envs: VectorEnv, agent: Agent, config: PPOConfig, seed: int = 0
) -> Evaluation:
    """A control policy is trained by sampling and deployed without, and the two can score far
    apart. A language model is deployed with sampling, so it is played once."""
    if config.eval_deterministic or sampled.samples > 1 or "completion" in sampled.episodes[0].info:
        return sampled
    config = replace(config, eval_deterministic=True)
    return replace(sampled, deterministic=play_held_out(envs, agent, config, None, seed))


def play_held_out(
    envs: VectorEnv,
    agent: Agent,
    config: PPOConfig,
    reference: Reference | Teacher | None,
    seed: int = 0,
    samples: int = 1,
    actor: Agent | None = None,
) -> Evaluation:
    """Play `config.eval_episodes` episodes. Each env plays whole ones, so none is favoured.

    An `actor` plays them in the agent's place.
    """
    actor = actor or agent
    compares_groups = EnvHooks.of(envs.unwrapped).compares_groups
    group = config.group_size if compares_groups and samples == 1 else samples
    collector = Collector(envs, actor, replace(config, num_steps=None, group_size=group))
    first_seed = _FIRST_SEED + derive_seed(seed)
    episodes: list[Episode] = []
    kls: list[float] = []
    cuts, store = Cuts(group), None if reference else NoStore()
    own = ranks.rank() * envs.num_envs  # each rank plays its share of a round
    with (
        seeded(first_seed + own, device_of(agent), config.num_threads),
        AgentHooks.of(agent).kernel_settings(),
    ):
        for played in range(own, config.eval_episodes + own, ranks.world_size() * envs.num_envs):
            buffer = collector.collect(
                first_seed + played // group, config.eval_deterministic, store
            )
            # Trajectories are listed as they ended. Going by env instead keeps the long ones too.
            by_env = sorted(buffer.trajectories, key=lambda trajectory: trajectory.env)
            wanted = by_env[: max(0, config.eval_episodes - played)]
            cuts.add([trajectory.info or {} for trajectory in wanted])
            cuts.check()
            scored = {x.env: x.episode for x in wanted if x.episode}
            for env, episode in scored.items():
                episode.info.setdefault("start_id", f"start {(played + env) // group}")
            episodes += ranks.all_gather_list(list(scored.values()))
            if reference is not None:
                own_log_probs = (
                    buffer.log_probs if actor is agent else passes.log_probs(agent, buffer, config)
                )
                kl = own_log_probs - reference.log_probs(buffer, config)
                kls += ranks.all_gather_list(kl.sum(0)[list(scored)].tolist())
    if not episodes:
        cuts.check(none_was_scored=True)
        raise NothingScoredError("No held-out episode was scored. Check the reward.")
    return Evaluation(
        episodes,
        float(np.mean(kls)) if kls else None,
        config.eval_episodes - len(episodes),
        samples,
        cut=cuts.cut,
        tasks=tuple(EnvHooks.of(envs.unwrapped).task_weights or ()),
    )
