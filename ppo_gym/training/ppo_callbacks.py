"""The callbacks that only PPO has: evaluation, the monitor, replies, and stopping at a return."""

import warnings
from collections import deque
from statistics import fmean

from gymnasium import spaces

from ppo_gym import writing
from ppo_gym.analysis import trace
from ppo_gym.analysis.evaluation import Evaluation, NothingScoredError
from ppo_gym.distributed import ranks
from ppo_gym.errors import InputWarning
from ppo_gym.escapes import for_markdown
from ppo_gym.rollout.buffer import Episode
from ppo_gym.runs.paths import ADVANTAGES, EPISODES
from ppo_gym.training import replies
from ppo_gym.training.callbacks import Schedule
from ppo_gym.training.monitor import Monitor
from ppo_gym.training.report import Report, success_rate
from ppo_gym.training.runner import Session
from ppo_gym.training.trainer import Trainer

_EVALUATIONS, _TRACES = 4, 8
_RECENT_EPISODES, _FEWEST_EPISODES = 32, 10


class LogReplies:
    """Keeps the episodes that have a reply, and adds their statistics to the metrics."""

    def __init__(self, ppo: Trainer, session: Session) -> None:
        self._ppo, self._session = ppo, session
        space = ppo.envs.single_observation_space
        self._has_choices = isinstance(space, spaces.Dict) and "allowed_ids" in space.spaces

    def __call__(self, report: Report) -> None:
        if episodes := replies.with_replies(report.all_episodes):
            report.metrics.update(replies.reply_metrics(episodes, self._has_choices))
            self._write(episodes, "train")

    def add_evaluation(self, evaluation: Evaluation) -> None:
        if episodes := replies.with_replies(evaluation.episodes):
            self._write(episodes, "eval")

    def trace_if_ending(self, report: Report) -> None:
        if self._session.is_ending and replies.with_replies(report.episodes) and ranks.rank() == 0:
            traces = [report.inspect(i) for i in range(min(_TRACES, len(report.episodes)))]
            writing.write_bytes(trace.page(traces), self._session.folder.path / ADVANTAGES)

    def _write(self, episodes: list[Episode], split: str) -> None:
        iteration, steps = self._ppo.iteration, self._ppo.steps
        self._session.curves.add_markdown(f"samples/{split}", replies.samples(episodes), steps)
        lines = replies.json_lines(episodes, split=split, iteration=iteration, steps=steps)
        self._session.journal.append(EPISODES, lines)


class Watch:
    """Shows the monitor each iteration and evaluation, and logs its warnings."""

    def __init__(self, ppo: Trainer, session: Session) -> None:
        self.monitor = Monitor(ppo.config, ppo.envs.single_action_space)
        self._ppo, self._session = ppo, session

    def __call__(self, report: Report) -> None:
        self._log(
            self.monitor.after_iteration(report.metrics, report.all_episodes, report.progress)
        )

    def add_evaluation(self, evaluation: Evaluation) -> None:
        self._log(self.monitor.after_evaluation(evaluation))

    def _log(self, messages: list[str]) -> None:
        if messages:
            text = for_markdown("\n".join(messages))
            self._session.curves.add_markdown("warnings", text, self._ppo.steps)


class Evaluate:
    """Plays the held-out episodes on a schedule, and adds the result to the metrics."""

    def __init__(self, ppo: Trainer, session: Session, readers: list[LogReplies | Watch]) -> None:
        self.is_on = ppo.eval_envs is not None and ppo.config.eval_episodes > 0
        self.latest: Evaluation | None = None
        self._ppo, self._session, self._readers = ppo, session, readers
        self._schedule = Schedule(ppo.config.eval_every, _EVALUATIONS, ppo.progress)

    def __call__(self, report: Report) -> None:
        if self._schedule.is_due(report):
            self._add_to(report)

    def if_ending(self, report: Report) -> None:
        """A run that a callback stops is evaluated as it stands."""
        if self._session.is_ending and not self._session.is_evaluated:
            self._add_to(report)

    def play(self) -> Evaluation | None:
        """A judge that is down during one evaluation does not end the run."""
        try:
            return self._ppo.evaluate()
        except NothingScoredError as error:
            warnings.warn(f"An evaluation is skipped. {error}", InputWarning, stacklevel=1)
            return None

    def now(self) -> Evaluation | None:
        """Plays and logs."""
        if evaluation := self.play():
            self._session.log(_metrics_of(evaluation), self._ppo.steps)
            for reader in self._readers:
                reader.add_evaluation(evaluation)
        return evaluation

    def _add_to(self, report: Report) -> None:
        self.latest = self.now() if self.is_on else None
        if self.latest:
            report.metrics.update(_metrics_of(self.latest))
            self._session.mark(self.latest.mean_return)


class RecentReturn:
    """The mean return of the last episodes, for the progress bar and for `stop_at_return`."""

    def __init__(self, target: float | None) -> None:
        self.scores: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self._target = target

    def __call__(self, report: Report) -> bool:
        # A rollout's last few episodes are its longest, so each stands in with their mean.
        if count := len(report.all_episodes):
            self.scores.extend([report.metrics["charts/episodic_return"]] * count)
        return self.has_reached_target

    @property
    def mean(self) -> float | None:
        return fmean(self.scores) if self.scores else None

    @property
    def has_reached_target(self) -> bool:
        if self._target is None or len(self.scores) < _FEWEST_EPISODES:
            return False
        return fmean(self.scores) >= self._target


def _metrics_of(evaluation: Evaluation) -> dict[str, float]:
    metrics = {"eval/episodic_return": evaluation.mean_return}
    if evaluation.kl is not None:
        metrics["eval/kl"] = evaluation.kl
    if (rate := success_rate(evaluation.episodes)) is not None:
        metrics["eval/success_rate"] = rate
    metrics["eval/left_out"] = evaluation.left_out / (
        evaluation.left_out + len(evaluation.episodes)
    )
    return metrics
