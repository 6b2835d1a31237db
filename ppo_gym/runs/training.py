"""`PPO.train()`: the loop with logging, evaluation and saving around it."""

import time
import warnings
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ppo_gym.algorithm.evaluation import Evaluation
from ppo_gym.errors import InputError, InputWarning
from ppo_gym.runs.console import ProgressBar, summary
from ppo_gym.runs.curves import Curves
from ppo_gym.runs.description import describe_run
from ppo_gym.runs.folder import RunFolder

if TYPE_CHECKING:
    from ppo_gym.algorithm.ppo import PPO


@dataclass(frozen=True)
class Result:
    run_dir: Path
    before: Evaluation | None
    """The held-out episodes before training, if there are `eval_envs`."""
    after: Evaluation | None


def train(ppo: "PPO") -> Result:
    if ppo.iteration:
        raise InputError("This PPO has already trained. Make a new one for a new run.")
    started = time.perf_counter()
    folder = RunFolder.create(ppo.config.run_dir, describe_run(ppo))
    try:
        with closing(Curves(folder.path)) as curves:
            before = _evaluate(ppo, curves)
            if ppo.reference is not None:
                folder.save_reference(ppo.reference.tensors)
            _iterate(ppo, folder, curves)
            after = _evaluate(ppo, curves)
    except BaseException as error:
        if ppo.iteration == 0:
            folder.discard()  # nothing was learned, and the corrected command needs the name
        elif folder.checkpoints():
            error.add_note(f"The weights so far ({ppo.iteration} iterations) are in {folder.path}.")
        raise
    if ppo.iteration <= ppo.config.critic_warmup:
        message = "The budget ran out during critic_warmup, so the policy has not changed."
        warnings.warn(message, InputWarning, stacklevel=1)
    if not ppo.config.quiet:
        print(
            f"Trained for {ppo.steps:,} steps ({ppo.iteration} iterations) in "
            f"{time.perf_counter() - started:.0f} s. The run is in {folder.path}"
        )
        if before and after:
            print(summary({"before": before, "after": after}))
    return Result(folder.path, before, after)


def _iterate(ppo: "PPO", folder: RunFolder, curves: Curves) -> None:
    """Run the loop, and save what it has learned however it ends."""
    try:
        with closing(ProgressBar(ppo.config.quiet)) as bar:
            for report in ppo.iterate():
                curves.add_report(report)
                bar.show(report)
    finally:
        if ppo.iteration:
            state = {"iteration": ppo.iteration, "steps": ppo.steps, "kl_coef": ppo.kl_coef}
            folder.save_checkpoint(ppo.agent, state)


def _evaluate(ppo: "PPO", curves: Curves) -> Evaluation | None:
    if ppo.eval_envs is None or ppo.config.eval_episodes == 0:
        return None
    evaluation = ppo.evaluate()
    curves.add_evaluation(evaluation, ppo.steps)
    return evaluation
