"""The runner's callbacks that only PPO has. `ppo_run.py` lines them up."""

import warnings
from collections import deque
from collections.abc import Mapping
from statistics import fmean
from typing import TYPE_CHECKING

from gymnasium import spaces
from torch import Tensor

from ppo_gym import writing
from ppo_gym.algorithm.agent import module_of
from ppo_gym.algorithm.reference import Reference
from ppo_gym.analysis import trace
from ppo_gym.analysis.evaluation import Evaluation, NothingScoredError
from ppo_gym.config.fields import Values
from ppo_gym.distributed import ranks
from ppo_gym.errors import InputError, InputWarning
from ppo_gym.escapes import for_markdown
from ppo_gym.rollout.buffer import Episode
from ppo_gym.runs import storage
from ppo_gym.runs.paths import ADVANTAGES, EPISODES, REFERENCE, START
from ppo_gym.secrets import hidden
from ppo_gym.tensors import trained_tensors
from ppo_gym.training import replies
from ppo_gym.training.callbacks import RunnerCallback
from ppo_gym.training.monitor import Memory, Monitor
from ppo_gym.training.report import Report, episode_metrics, success_rate
from ppo_gym.training.runner import Runner

if TYPE_CHECKING:
    from ppo_gym.ppo import PPO

_EVALUATIONS, _TRACES = 4, 8
_RECENT_EPISODES, _FEWEST_EPISODES = 32, 10
_KEPT_INFO = ("prompt", "completion", "start_id", "task", "player", "outcome")


class ReplyLog(RunnerCallback):
    """Keeps the episodes that have a reply, and adds their statistics to the metrics."""

    def __init__(self, ppo: "PPO", runner: Runner) -> None:
        self._ppo, self._runner = ppo, runner
        space = ppo.envs.single_observation_space
        self._has_choices = isinstance(space, spaces.Dict) and "allowed_ids" in space.spaces

    def on_iteration(self, report: Report) -> None:
        if episodes := replies.with_replies(report.all_episodes):
            report.metrics.update(replies.reply_metrics(episodes, self._has_choices))
            self._write(episodes, "train")

    def on_evaluation(self, evaluation: Evaluation) -> None:
        if episodes := replies.with_replies(evaluation.episodes):
            self._write(episodes, "eval")

    def on_end(self, report: Report) -> None:
        if replies.with_replies(report.episodes) and ranks.rank() == 0:
            traces = [report.inspect(i) for i in range(min(_TRACES, len(report.episodes)))]
            writing.write_bytes(trace.page(traces), self._runner.folder.path / ADVANTAGES)

    def _write(self, episodes: list[Episode], split: str) -> None:
        iteration, steps = self._ppo.iteration, self._ppo.steps
        self._runner.curves.add_markdown(f"samples/{split}", replies.samples(episodes), steps)
        lines = replies.json_lines(episodes, split=split, iteration=iteration, steps=steps)
        self._runner.journal.append(EPISODES, lines)


class MonitorCallback(RunnerCallback):
    """Shows the monitor each iteration and evaluation, and logs its warnings."""

    def __init__(self, ppo: "PPO", runner: Runner) -> None:
        self.monitor = Monitor(
            ppo.config,
            ppo.envs.single_action_space,
            not isinstance(ppo.reference, Reference | None),
        )
        self._ppo, self._runner = ppo, runner

    def on_iteration(self, report: Report) -> None:
        self._log(
            self.monitor.after_iteration(report.metrics, report.all_episodes, report.progress)
        )

    def on_evaluation(self, evaluation: Evaluation) -> None:
        self._log(self.monitor.after_evaluation(evaluation))

    def state_dict(self) -> Values:
        return {"monitor": self.monitor.memory.as_json()}

    def load_state_dict(self, state: Values) -> None:
        self.monitor.memory = Memory(**state["monitor"])

    def _log(self, messages: list[str]) -> None:
        if messages:
            text = for_markdown("\n".join(messages))
            self._runner.curves.add_markdown("warnings", text, self._ppo.steps)


class Evaluator(RunnerCallback):
    """Plays the held-out episodes first, last and on a schedule, and logs the result."""

    def __init__(
        self, ppo: "PPO", runner: Runner, readers: list[ReplyLog | MonitorCallback]
    ) -> None:
        self.before: Evaluation | None = None
        self.latest: Evaluation | None = None
        self._before_as_json: Values | None = None
        self._ppo, self._runner, self._readers = ppo, runner, readers

    def on_start(self) -> None:
        self.before = self._play_and_log()
        self._before_as_json = _evaluation_to_json(self.before) if self.before else None

    def on_marked(self, report: Report) -> None:
        is_due = self._runner.is_due(report, self._ppo.config.eval_every, _EVALUATIONS)
        if is_due or report.progress >= 1:
            self._add_to(report)

    def on_end(self, report: Report) -> None:
        """A run that a callback stops is evaluated as it stands."""
        if not self._runner.is_evaluated:
            self._add_to(report)

    def without_training(self) -> None:
        """For a finished run. It may have been stopped during its last evaluation."""
        self.latest = self._play() if self._runner.is_evaluated else self._play_and_log()

    def state_dict(self) -> Values:
        return {"before": self._before_as_json}

    def load_state_dict(self, state: Values) -> None:
        self._before_as_json = state["before"]
        self.before = _evaluation_from_json(state["before"]) if state["before"] else None

    def _play(self) -> Evaluation | None:
        """A judge that is down during one evaluation does not end the run."""
        if self._ppo.eval_envs is None or self._ppo.config.eval_episodes == 0:
            return None
        try:
            return self._ppo.evaluate()
        except NothingScoredError as error:
            warnings.warn(f"An evaluation is skipped. {error}", InputWarning, stacklevel=1)
            return None

    def _play_and_log(self) -> Evaluation | None:
        if evaluation := self._play():
            self._runner.log(_metrics_of(evaluation), self._ppo.steps)
            for reader in self._readers:
                reader.on_evaluation(evaluation)
        return evaluation

    def _add_to(self, report: Report) -> None:
        self.latest = self._play_and_log()
        if self.latest:
            report.metrics.update(_metrics_of(self.latest))
            self._runner.mark(self.latest.mean_return)


class FirstWeights(RunnerCallback):
    """Saves the start and the reference once, and keeps their checksums in every checkpoint.

    Neither a parent nor a base model need stay as it is, and a script may have set weights.
    """

    def __init__(self, ppo: "PPO", runner: Runner) -> None:
        self._ppo, self._runner = ppo, runner
        self._files = {
            "start": runner.folder.path / START,
            "reference": runner.folder.path / REFERENCE,
        }
        self._checksums: dict[str, int | None] = {}

    def on_start(self) -> None:
        ppo = self._ppo
        if ppo.iteration:
            raise InputError(
                f"{self._runner.folder.path} has no checkpoint for this PPO. Make a new one."
            )
        if ppo.parent:
            self._runner.say(
                "Starting from {run_dir}, iteration {iteration}".format_map(ppo.parent)
            )
        self._write("start", trained_tensors(module_of(ppo.agent)))
        if isinstance(ppo.reference, Reference):
            self._write("reference", ppo.reference.tensors)
        self._checksums = ranks.on_rank_zero(self._with_missing_checksums)

    def state_dict(self) -> Values:
        return {"checksums": self._checksums}

    def load_state_dict(self, state: Values) -> None:
        if isinstance(self._ppo.reference, Reference):
            self._runner.folder.load_reference(self._ppo.reference.tensors)
        self._checksums = state["checksums"]
        self._checksums = ranks.on_rank_zero(self._with_missing_checksums)

    def _write(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        storage.from_all_ranks(lambda x: storage.write_tensors(x, self._files[name]), tensors)

    def _with_missing_checksums(self) -> dict[str, int | None]:
        return {
            name: self._checksums.get(name) or (storage.checksum(file) if file.is_file() else None)
            for name, file in self._files.items()
        }


class RecentReturn(RunnerCallback):
    """The mean return of the last episodes, for the progress bar and for `stop_at_return`."""

    def __init__(self, target: float | None) -> None:
        self._scores: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self._target = target

    def on_iteration(self, report: Report) -> bool:
        # A rollout's last few episodes are its longest, so each stands in with their mean.
        if count := len(report.all_episodes):
            self._scores.extend([report.metrics["charts/episodic_return"]] * count)
        return self.has_reached_target

    def state_dict(self) -> Values:
        return {"recent_returns": list(self._scores)}

    def load_state_dict(self, state: Values) -> None:
        self._scores.extend(state["recent_returns"])

    @property
    def mean(self) -> float | None:
        return fmean(self._scores) if self._scores else None

    @property
    def has_reached_target(self) -> bool:
        if self._target is None or len(self._scores) < _FEWEST_EPISODES:
            return False
        return fmean(self._scores) >= self._target


def _metrics_of(evaluation: Evaluation) -> dict[str, float]:
    metrics = {"eval/episodic_return": evaluation.mean_return}
    if evaluation.kl is not None:
        metrics["eval/kl"] = evaluation.kl
    if (rate := success_rate(evaluation.episodes)) is not None:
        metrics["eval/success_rate"] = rate
    for tag, mean in episode_metrics(evaluation.episodes).items():
        if tag.startswith("rewards/"):
            metrics[f"eval/{tag}"] = mean
    metrics |= {f"eval/{name}": share for name, share in evaluation.outcomes.items()}
    for name, own in evaluation.by_task.items():
        of_task = {k.removeprefix("eval/"): x for k, x in _metrics_of(own).items()}
        metrics |= {f"eval/{name}/{k}": x for k, x in of_task.items() if k != "left_out"}
    metrics["eval/left_out"] = evaluation.left_out / (
        evaluation.left_out + len(evaluation.episodes)
    )
    return metrics


def _evaluation_to_json(evaluation: Evaluation) -> Values:
    episodes = [
        (e.score, e.length, {k: hidden(str(e.info[k])) for k in _KEPT_INFO if k in e.info})
        for e in evaluation.episodes
    ]
    counts = {"left_out": evaluation.left_out, "cut": evaluation.cut, "tasks": evaluation.tasks}
    return {"episodes": episodes, "kl": evaluation.kl, **counts}


def _evaluation_from_json(data: Values) -> Evaluation:
    episodes = [Episode(*episode) for episode in data["episodes"]]
    return Evaluation(
        episodes, data["kl"], data["left_out"], cut=data["cut"], tasks=tuple(data.get("tasks", ()))
    )
