"""`ppo-gym resume`: continues a run from its last whole checkpoint, or extends it."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

import ppo_gym
from ppo_gym.algorithm.config import BUDGETS, PPOConfig
from ppo_gym.cli import flags
from ppo_gym.cli.environments import held_out_envs
from ppo_gym.cli.rebuilding import recorded_envs
from ppo_gym.errors import InputError
from ppo_gym.settings import Settings, setting

if TYPE_CHECKING:
    from ppo_gym.runs.folder import RunFolder

_IN_A_SCRIPT = "Resume it there, with .train(resume=True)."


@dataclass(frozen=True, kw_only=True)
class Resume(Settings):
    """Continue a run from its last whole checkpoint. What is left out stays as the run had it."""

    run_dir: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="RUN_DIR")]
    """The folder that training printed."""
    total_timesteps: int | None = setting(None, at_least=1)
    """A new budget, the steps so far included."""
    num_iterations: int | None = setting(None, at_least=1)
    """A new budget, the iterations so far included."""
    checkpoint_every: int | None = setting(None, at_least=1)
    """Iterations between checkpoints."""
    micro_batch_size: int | None = setting(None, at_least=1)
    """Lower it if the run ran out of memory."""
    device: str | None = None
    """A torch device."""
    trust_code: bool = False
    """Import the Python code that the run names."""


def run(args: list[str]) -> None:
    command = flags.parse(Resume, "resume", args)

    from ppo_gym.loading import rebuild_agent
    from ppo_gym.runs.folder import RunFolder

    folder = RunFolder.open(command.run_dir)
    folder.lock()  # only to refuse before a large model loads
    folder.close()
    changes = {k: v for k, v in vars(command).items() if v is not None and k != "trust_code"}
    if changes.keys() & BUDGETS:
        changes = dict.fromkeys(BUDGETS) | changes
    with ExitStack() as opened:
        with folder.reading():
            config = PPOConfig(**folder.config["ppo"] | changes | {"quiet": False}).resolved({})
            _check_built_in(folder, config)
            envs = recorded_envs(folder, command.trust_code, _IN_A_SCRIPT)
            opened.callback(envs.close)
            held_out = folder.config["eval_env"]
            eval_envs = held_out and held_out_envs(envs, config.eval_episodes, held_out["num_envs"])
            if eval_envs:
                opened.callback(eval_envs.close)
            agent = rebuild_agent(folder, _IN_A_SCRIPT)
        ppo_gym.PPO(envs, agent, config, eval_envs=eval_envs).train(resume=True)


def _check_built_in(folder: "RunFolder", config: PPOConfig) -> None:
    built_in = {
        "policy_loss": "ppo_gym.algorithm.losses.clipped_loss",
        "advantage": f"ppo_gym.algorithm.advantages.{config.advantage}",
    }
    for name, function in built_in.items():
        if folder.config[name] != function:
            raise InputError(
                f"The {name} of {folder.path} ({folder.config[name]}) is from a script, and a run "
                f"folder holds no code. {_IN_A_SCRIPT}"
            )
    held_out = folder.config["eval_env"]
    if held_out and not held_out["follows_from_env"]:
        raise InputError(f"The eval_envs of {folder.path} were built in a script. {_IN_A_SCRIPT}")
