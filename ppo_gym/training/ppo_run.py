"""`PPO.train()`: the loop with logging, evaluation, the monitor and saving around it."""

import time
import warnings
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppo_gym.algorithm.evaluation import Evaluation
from ppo_gym.algorithm.experience import Episode
from ppo_gym.analysis import trace
from ppo_gym.compute import ranks
from ppo_gym.compute.sharding import full_tensors
from ppo_gym.errors import InputError, InputWarning
from ppo_gym.runs import storage
from ppo_gym.runs.curves import Curves, literal
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.paths import ACTIONS, ADVANTAGES, EPISODES
from ppo_gym.runs.recorded import short_settings
from ppo_gym.training import replies
from ppo_gym.training.console import ProgressBar, summary
from ppo_gym.training.description import describe_run
from ppo_gym.training.monitor import Memory, Monitor
from ppo_gym.training.report import Report
from ppo_gym.training.session import Session, is_due, open_session

if TYPE_CHECKING:
    from ppo_gym.ppo import PPO

_EVALUATIONS, _TRACES = 4, 8


@dataclass(frozen=True)
class Result:
    run_dir: Path
    before: Evaluation | None
    """The held-out episodes before training, if there are `eval_envs`."""
    after: Evaluation | None
    warnings: list[str]
    """The topics on which the monitor warned."""


def train(ppo: "PPO", resume: bool) -> Result:
    config, started = ppo.config, time.perf_counter()
    if ppo.iteration and not resume:
        raise InputError("This PPO has already trained. Make a new one, or pass resume=True.")
    folder = RunFolder.claim(config.run_dir, describe_run(ppo), resume)
    with open_session(folder, ppo.agent, ppo.learner.optimizer, config) as session:
        run = _Run(ppo, session)
        was_finished = ppo.progress >= 1
        if not was_finished:
            folder.record_changes()
        run.to_the_end()
    if ppo.iteration <= config.critic_warmup:
        message = "The budget ran out during critic_warmup, so the policy has not changed."
        warnings.warn(message, InputWarning, stacklevel=1)
    if not config.quiet and ranks.rank() == 0:
        took = f" in {time.perf_counter() - started:.0f} s" if folder.is_new else " in all"
        print(
            f"Trained for {ppo.steps:,} steps ({ppo.iteration} iterations){took}. "
            f"The run is in {folder.path}"
        )
        if was_finished:
            print("Its budget was already spent. To extend it, give a budget above those counts.")
        if run.after:
            print(summary(({"before": run.before} if run.before else {}) | {"after": run.after}))
    return Result(folder.path, run.before, run.after, run.monitor.memory.warned)


class _Run:
    def __init__(self, ppo: "PPO", session: Session) -> None:
        self._ppo, self._session = ppo, session
        self._evaluates = ppo.eval_envs is not None and ppo.config.eval_episodes > 0
        self._actions: list[bytes] = []  # of the iteration under way
        self.before: Evaluation | None = None
        self.after: Evaluation | None = None
        state, folder = session.restore(), session.folder
        memory = Memory(**state["monitor"]) if state else Memory()
        self.monitor = Monitor(ppo.config, ppo.envs.single_action_space, memory)
        self._curves = Curves(session.journal, state["steps"] if state else None)
        self._is_evaluated = bool(state and state["eval_score"] is not None)
        if state:
            if ppo.reference is not None:
                storage.read_tensors(ppo.reference.tensors, folder.reference)
            ppo.restore(state["ppo"], session.journal.read(ACTIONS.format(rank=ranks.rank())))
            self.before = state["before"] and _evaluation_from_json(state["before"])
        else:
            self._begin()
        self._before_as_json = self.before and _evaluation_to_json(self.before)

    def to_the_end(self) -> None:
        ppo = self._ppo
        ppo.collector.action_log.write = self._actions.append
        try:
            with closing(ProgressBar(ppo.config.quiet or ranks.rank() > 0, ppo.progress)) as bar:
                spent = ppo.progress
                for report in ppo.iterate():
                    bar.show(report)
                    self._after_iteration(report, spent)
                    spent = report.progress
        finally:
            ppo.collector.action_log.write = len
        if self._evaluates and self.after is None:  # it was stopped after its last iteration
            self.after = ppo.evaluate() if self._is_evaluated else self._evaluate()

    def _begin(self) -> None:
        ppo, folder = self._ppo, self._session.folder
        if ppo.iteration:
            raise InputError(f"{folder.path} has no checkpoint for this PPO. Make a new one.")
        self._curves.add_settings(short_settings(folder.config), folder.path)
        self.before = self._evaluate() if self._evaluates else None
        if ppo.reference is not None:
            tensors = full_tensors(ppo.reference.tensors)
            ranks.on_rank_zero(lambda: storage.write_tensors(tensors, folder.reference))

    def _after_iteration(self, report: Report, spent_before: float) -> None:
        metrics, progress = dict(report.metrics), report.progress
        for rank, actions in enumerate(ranks.all_gather(b"".join(self._actions))):
            if actions:
                self._session.journal.append(ACTIONS.format(rank=rank), actions)
        self._actions.clear()
        if texts := replies.with_replies(report.all_episodes):
            metrics |= replies.reply_metrics(texts)
            self._add_replies(texts, "train")
        self._curves.add_numbers(metrics, report.steps)
        self._add_warnings(self.monitor.after_iteration(metrics, report.all_episodes, progress))
        self._mark()
        every = self._ppo.config.eval_every
        if self._evaluates and is_due(
            report.iteration, every, spent_before, progress, _EVALUATIONS
        ):
            self.after = self._evaluate()
            self._mark(self.after.mean_return)
        if texts and progress >= 1 and ranks.rank() == 0:
            traces = [report.inspect(i) for i in range(len(report.episodes))[:_TRACES]]
            storage.write_bytes(trace.page(traces), self._session.folder.path / ADVANTAGES)
        self._session.save_if_due(spent_before, progress)

    def _evaluate(self) -> Evaluation:
        evaluation = self._ppo.evaluate()
        numbers = {"eval/episodic_return": evaluation.mean_return}
        numbers |= {} if evaluation.kl is None else {"eval/kl": evaluation.kl}
        self._curves.add_numbers(numbers, self._ppo.steps)
        if texts := replies.with_replies(evaluation.episodes):
            self._add_replies(texts, "eval")
        self._add_warnings(self.monitor.after_evaluation(evaluation))
        return evaluation

    def _add_replies(self, episodes: list[Episode], split: str) -> None:
        iteration, steps = self._ppo.iteration, self._ppo.steps
        self._curves.add_markdown(f"samples/{split}", replies.samples(episodes), steps)
        lines = replies.json_lines(episodes, split=split, iteration=iteration, steps=steps)
        self._session.journal.append(EPISODES, lines)

    def _add_warnings(self, messages: list[str]) -> None:
        if messages:
            self._curves.add_markdown("warnings", literal("\n".join(messages)), self._ppo.steps)

    def _mark(self, eval_score: float | None = None) -> None:
        state = {
            "iteration": self._ppo.iteration,
            "steps": self._ppo.steps,
            "ppo": self._ppo.state(),
            "monitor": self.monitor.memory.as_json(),
            "before": self._before_as_json,
        }
        self._session.mark(state, eval_score)


def _evaluation_to_json(evaluation: Evaluation) -> dict[str, Any]:
    episodes = [
        (e.score, e.length, {k: str(e.info[k]) for k in ("prompt", "completion") if k in e.info})
        for e in evaluation.episodes
    ]
    return {"episodes": episodes, "kl": evaluation.kl}


def _evaluation_from_json(data: dict[str, Any]) -> Evaluation:
    return Evaluation([Episode(*episode) for episode in data["episodes"]], data["kl"])
