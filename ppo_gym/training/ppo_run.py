"""`PPO.train()`: opens the run, and lines up its callbacks for the runner."""

import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ppo_gym.analysis.evaluation import Evaluation, with_deterministic
from ppo_gym.errors import InputError, InputWarning, name_and_flag
from ppo_gym.rollout.env import EnvHooks
from ppo_gym.runs.folder import RunFolder
from ppo_gym.secrets import hidden_in_errors
from ppo_gym.training import console
from ppo_gym.training.action_log import ActionLog
from ppo_gym.training.callbacks import (
    Callback,
    checked_callbacks,
)
from ppo_gym.training.description import describe_run
from ppo_gym.training.ppo_callbacks import (
    Evaluator,
    FirstWeights,
    MonitorCallback,
    RecentReturn,
    ReplyLog,
)
from ppo_gym.training.report import Report
from ppo_gym.training.runner import Runner

if TYPE_CHECKING:
    from ppo_gym.ppo import PPO

_CHECKPOINTS = 10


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
    ppo: "PPO",
    resume: bool,
    callbacks: Sequence[Callback[Report]],
    allow_changes: bool,
) -> Result:
    config, started = ppo.config, time.perf_counter()
    callbacks = checked_callbacks(callbacks)
    if ppo.iteration and not resume:
        raise InputError("This PPO has already trained. Make a new one, or pass resume=True.")
    folder = RunFolder.claim(config.run_dir, describe_run(ppo, callbacks), resume, allow_changes)
    runner = Runner(folder, ppo, ppo.learner.optimizer, config, ppo.own_state())
    with runner, ExitStack() as at_the_end:
        at_the_end.callback(ppo.actor.release)
        for envs in (ppo.envs, ppo.eval_envs):
            if envs is not None and (release := EnvHooks.of(envs.unwrapped).release):
                at_the_end.callback(release)
        actions, recent = ActionLog(ppo, runner.journal), RecentReturn(config.stop_at_return)
        replies, monitor = ReplyLog(ppo, runner), MonitorCallback(ppo, runner)
        evaluator = Evaluator(ppo, runner, readers=[replies, monitor])
        runner.start([FirstWeights(ppo, runner), actions, evaluator, replies, monitor, recent])
        if has_work := ppo.progress < 1 and not recent.has_reached_target:
            ppo.collector.on_rollout = actions.add_rollout
            try:
                runner.run(callbacks, lambda x: console.status(x, recent.mean), _CHECKPOINTS)
            finally:
                ppo.collector.on_rollout = None
        else:
            evaluator.without_training()
        after = evaluator.latest
        if after and ppo.eval_envs:
            after = with_deterministic(after, ppo.eval_envs, ppo.agent, config)
    result = Result(
        run_dir=folder.path,
        before=evaluator.before,
        after=after,
        warnings=monitor.monitor.memory.warned,
        steps=ppo.steps,
        iterations=ppo.iteration,
        stopped_early=ppo.progress < 1,
    )

    if ppo.iteration <= config.critic_warmup:
        message = "Training ended during critic_warmup, so the policy has not changed."
        warnings.warn(message, InputWarning, stacklevel=1)
    took = f"in {time.perf_counter() - started:.0f} s" if folder.is_new else "in all"
    iterations = f"{ppo.iteration:,} iteration{'s' * (ppo.iteration != 1)}"
    runner.say(
        f"Trained for {ppo.steps:,} steps ({iterations}) {took}. The run is in {folder.path}"
    )
    if (cuts := ppo.collector.cuts).cut:
        runner.say(f"A limit cut a reply short in {cuts.cut:,} of {cuts.episodes:,} episodes.")
    if result.stopped_early and recent.has_reached_target:
        runner.say(
            f"It has reached a return of {config.stop_at_return:g}. To go on, resume with a higher "
            f"{name_and_flag('stop_at_return')}, or with None."
        )
    elif result.stopped_early:
        runner.say("A callback stopped it.")
    elif not has_work:
        runner.say("Its budget was already spent. To extend it, give a budget above those counts.")
    if not has_work and folder.tuned:
        runner.say("Nothing was trained, so the run keeps the settings that it had.")
    if result.after:
        before = {"before": result.before} if result.before else {}
        runner.say(console.summary(before | {"after": result.after}))
    return result
