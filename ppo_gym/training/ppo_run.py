"""`PPO.train()`: opens the run, and lines up the callbacks around the loop."""

import time
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ppo_gym.algorithm.agent import module_of
from ppo_gym.analysis.evaluation import Evaluation, with_deterministic
from ppo_gym.config.fields import Values
from ppo_gym.distributed import ranks
from ppo_gym.distributed.sharding import full_tensors
from ppo_gym.errors import InputError, InputWarning, name_and_flag
from ppo_gym.rollout.buffer import Episode
from ppo_gym.runs import storage
from ppo_gym.runs.folder import RunFolder
from ppo_gym.secrets import hidden, hidden_in_errors
from ppo_gym.tensors import trained_tensors
from ppo_gym.training import console
from ppo_gym.training.callbacks import (
    Callback,
    LogMetrics,
    SaveCheckpoints,
    UserCallbacks,
    checked_callbacks,
    run_loop,
)
from ppo_gym.training.description import describe_run
from ppo_gym.training.monitor import Memory
from ppo_gym.training.ppo_callbacks import Evaluate, LogReplies, RecentReturn, Watch
from ppo_gym.training.ppo_state import PPOState
from ppo_gym.training.report import Report
from ppo_gym.training.runner import Session, open_session
from ppo_gym.training.trainer import Trainer

_CHECKPOINTS = 10
_KEPT_INFO = ("prompt", "completion", "start_id")


@dataclass(frozen=True)
class Result:
    """What a run came to."""

    run_dir: Path
    before: Evaluation | None
    """The held-out episodes before training, if there are `eval_envs`."""
    after: Evaluation | None
    warnings: list[str]
    """The topics on which the monitor warned."""
    steps: int = 0
    """Valid environment steps, since the run began."""
    iterations: int = 0
    stopped_early: bool = False
    """A callback or `stop_at_return` ended it before its budget was spent."""


@hidden_in_errors()
def train(
    ppo: Trainer,
    reports: Iterable[Report],
    resume: bool,
    callbacks: Sequence[Callback[Report]],
    allow_changes: bool,
) -> Result:
    config, started = ppo.config, time.perf_counter()
    callbacks = checked_callbacks(callbacks)
    if ppo.iteration and not resume:
        raise InputError("This PPO has already trained. Make a new one, or pass resume=True.")
    folder = RunFolder.claim(config.run_dir, describe_run(ppo, callbacks), resume, allow_changes)
    with open_session(folder, module_of(ppo.agent), ppo.learner.optimizer, config) as session:
        run = _Run(ppo, session)
        has_work = ppo.progress < 1 and not run.recent.has_reached_target
        result = run.finish(reports, callbacks) if has_work else run.as_it_stands()

    if ppo.iteration <= config.critic_warmup:
        message = "Training ended during critic_warmup, so the policy has not changed."
        warnings.warn(message, InputWarning, stacklevel=1)
    took = f"in {time.perf_counter() - started:.0f} s" if folder.is_new else "in all"
    session.say(
        f"Trained for {ppo.steps:,} steps ({ppo.iteration} iterations) {took}. "
        f"The run is in {folder.path}"
    )
    if result.stopped_early and run.recent.has_reached_target:
        session.say(
            f"It has reached a return of {config.stop_at_return:g}. To go on, resume with a higher "
            f"{name_and_flag('stop_at_return')}, or with None."
        )
    elif result.stopped_early:
        session.say("A callback stopped it.")
    elif not has_work:
        session.say("Its budget was already spent. To extend it, give a budget above those counts.")
    if not has_work and folder.has_new_settings:
        session.say("Nothing was trained, so the run keeps the settings that it had.")
    if result.after:
        before = {"before": result.before} if result.before else {}
        session.say(console.summary(before | {"after": result.after}))
    return result


class _Run:
    def __init__(self, ppo: Trainer, session: Session) -> None:
        self._ppo, self._session = ppo, session
        self._state = PPOState(ppo, session.journal)
        self._replies, self._watch = LogReplies(ppo, session), Watch(ppo, session)
        self.recent = RecentReturn(ppo.config.stop_at_return)
        self._before: Evaluation | None = None
        self._before_as_json: Values | None = None
        saved = session.start(self._to_json)
        if saved:
            self._restore(saved)
        self._evaluate = Evaluate(ppo, session, [self._replies, self._watch])
        if not saved:
            self._begin()
        self._checksums = ranks.on_rank_zero(lambda: session.folder.checksums(saved))
        if self._before:
            self._before_as_json = _evaluation_to_json(self._before)

    def finish(self, reports: Iterable[Report], callbacks: Sequence[Callback[Report]]) -> Result:
        ppo, session = self._ppo, self._session
        session.record_changes()
        bar = console.ProgressBar(ppo.config.quiet or ranks.rank() > 0, ppo.progress)
        ppo.collector.on_rollout = self._state.action_log.add_rollout
        in_order: list[Callback[Report]] = [
            self._state,
            self._replies,
            LogMetrics(session),
            self._watch,
            self.recent,
            lambda report: bar.move(report.progress, console.status(report, self.recent.mean)),
            lambda report: session.mark(),  # from here on, an error loses nothing
            self._evaluate,
            UserCallbacks(session, callbacks),
            self._evaluate.if_ending,
            self._replies.trace_if_ending,
            SaveCheckpoints(session, _CHECKPOINTS, ppo.progress),
        ]
        try:
            run_loop(session, reports, in_order)
        finally:
            ppo.collector.on_rollout = None
            bar.close()
        return self._result(self._evaluate.latest)

    def as_it_stands(self) -> Result:
        if not self._evaluate.is_on:
            return self._result(None)
        if self._session.is_evaluated:
            return self._result(self._evaluate.play())
        return self._result(self._evaluate.now())  # it was stopped during its last evaluation

    def _begin(self) -> None:
        ppo, folder = self._ppo, self._session.folder
        if ppo.iteration:
            raise InputError(f"{folder.path} has no checkpoint for this PPO. Make a new one.")
        if ppo.parent:
            self._session.say(
                "Starting from {run_dir}, iteration {iteration}".format_map(ppo.parent)
            )
        if self._evaluate.is_on:
            self._before = self._evaluate.now()
        # Neither a parent nor a base model need stay as it is, and a script may have set weights.
        start = full_tensors(trained_tensors(module_of(ppo.agent)))
        ranks.on_rank_zero(lambda: storage.write_tensors(start, folder.start))
        if ppo.reference is not None:
            tensors = full_tensors(ppo.reference.tensors)
            ranks.on_rank_zero(lambda: storage.write_tensors(tensors, folder.reference))

    def _restore(self, saved: Values) -> None:
        ppo, folder = self._ppo, self._session.folder
        if ppo.reference is not None:
            folder.load_reference(ppo.reference.tensors, saved)
        has_new_kl_coef = folder.has_changed("kl_coef", since=saved["iteration"])
        is_adapted = ppo.config.adaptive_kl is not None and not has_new_kl_coef
        self._state.restore(saved["ppo"], keep_kl_coef=is_adapted)
        self._watch.monitor.memory = Memory(**saved["monitor"])
        self.recent.scores.extend(saved.get("recent_returns", ()))
        if saved["before"]:
            self._before = _evaluation_from_json(saved["before"])

    def _to_json(self) -> Values:
        return {
            "iteration": self._ppo.iteration,
            "steps": self._ppo.steps,
            "ppo": self._state.to_json(),
            "monitor": self._watch.monitor.memory.as_json(),
            "recent_returns": list(self.recent.scores),
            "before": self._before_as_json,
            **self._checksums,
        }

    def _result(self, after: Evaluation | None) -> Result:
        ppo = self._ppo
        if after and ppo.eval_envs:
            after = with_deterministic(after, ppo.eval_envs, ppo.agent, ppo.config)
        return Result(
            run_dir=self._session.folder.path,
            before=self._before,
            after=after,
            warnings=self._watch.monitor.memory.warned,
            steps=ppo.steps,
            iterations=ppo.iteration,
            stopped_early=ppo.progress < 1,
        )


def _evaluation_to_json(evaluation: Evaluation) -> Values:
    episodes = [
        (e.score, e.length, {k: hidden(str(e.info[k])) for k in _KEPT_INFO if k in e.info})
        for e in evaluation.episodes
    ]
    return {"episodes": episodes, "kl": evaluation.kl, "left_out": evaluation.left_out}


def _evaluation_from_json(data: Values) -> Evaluation:
    episodes = [Episode(*episode) for episode in data["episodes"]]
    return Evaluation(episodes, data["kl"], data.get("left_out", 0))
