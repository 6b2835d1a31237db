"""`ppo-gym resume`: continues a run from its last whole checkpoint, or extends it."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

import ppo_gym
from ppo_gym.algorithm.config import BUDGETS, PPOConfig
from ppo_gym.cli import flags
from ppo_gym.errors import InputError
from ppo_gym.recipes.environments import close, held_out_envs
from ppo_gym.recipes.rebuilding import recorded_envs
from ppo_gym.runs.paths import user_path
from ppo_gym.settings import Settings, setting

if TYPE_CHECKING:
    from ppo_gym.runs.folder import RunFolder

_IN_A_SCRIPT = "Resume it there, with .train(resume=True)."


@dataclass(frozen=True, kw_only=True)
class Resume(Settings):
    """Continue a run from its last whole checkpoint. What is left out stays as the run had it."""

    run_dir: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="RUN_DIR")]
    """The folder that training printed, or one with a run for each seed."""
    total_timesteps: int | None = setting(None, at_least=1)
    """A new budget, the steps so far included."""
    num_iterations: int | None = setting(None, at_least=1)
    """A new budget, the iterations so far included."""
    epochs: int | None = setting(None, at_least=1)
    """A new budget for sft, reward-model or dpo."""
    checkpoint_every: int | None = setting(None, at_least=1)
    """Iterations between checkpoints."""
    micro_batch_size: int | None = setting(None, at_least=1)
    """Lower it if the run ran out of memory."""
    device: str | None = None
    """A torch device."""
    shard: bool = False
    """Under torchrun, split the weights over the ranks. Left out, it does as the run did."""
    trust_code: bool = False
    """Import the Python code that the run names."""


def run(args: list[str]) -> None:
    command = flags.parse(Resume, "resume", args)
    path = user_path(command.run_dir)
    seeds = [] if (path / "config.json").exists() else sorted(path.glob("seed*/config.json"))
    for run_dir in [file.parent for file in seeds] or [command.run_dir]:
        changes = flags.typed(command, args) | {"run_dir": run_dir}
        changes = {k: v for k, v in changes.items() if v is not None and k != "trust_code"}
        _resume(changes, command.trust_code)


def _resume(changes: dict[str, Any], trust_code: bool) -> None:
    from ppo_gym.runs.folder import RunFolder

    folder = RunFolder.open(changes["run_dir"])
    if os.environ.get("RANK", "0") == "0":
        folder.lock()  # only to refuse before a large model loads
        folder.close()
    is_ppo = "ppo" in folder.config
    for name in changes.keys() & ({"epochs"} if is_ppo else set(BUDGETS)):
        own = "--total-timesteps or --num-iterations" if is_ppo else "--epochs"
        raise InputError(f"{flags.flag(name)} is no budget of {folder.path}. Use {own}.")
    if is_ppo:
        _resume_ppo(folder, changes, trust_code)
    else:
        _resume_stage(folder, changes)


def _resume_stage(folder: "RunFolder", changes: dict[str, Any]) -> None:
    from ppo_gym.supervised.commands import run_stage
    from ppo_gym.supervised.settings import SETTINGS

    changes = {name: x for name, x in changes.items() if name not in ("run_dir", "shard")}
    with folder.reading():
        name, model = (folder.config["stage"][key] for key in ("name", "model"))
        data, eval_data = (folder.config["data"][key] for key in ("data", "eval_data"))
        settings = vars(SETTINGS[name].of(folder.config["settings"] | changes | {"quiet": False}))
    if data is None or eval_data is None:
        raise InputError(
            f"The data of {folder.path} was built in a script. Resume it there, with resume=True."
        )
    out = folder.path.resolve().parent
    run_stage(name, model, data, out, eval_data=eval_data, resume=True, **settings)


def _resume_ppo(folder: "RunFolder", changes: dict[str, Any], trust_code: bool) -> None:
    from ppo_gym.recipes.loading import rebuild_agent

    if changes.keys() & BUDGETS:
        changes = dict.fromkeys(BUDGETS) | changes
    with ExitStack() as opened:
        with folder.reading():
            config = PPOConfig(**folder.config["ppo"] | changes | {"quiet": False}).resolved({})
            _check_built_in(folder, config)
            envs = recorded_envs(folder, trust_code, _IN_A_SCRIPT)
            opened.callback(close, envs)
            held_out = folder.config["eval_env"]
            eval_envs = held_out and held_out_envs(envs, config.eval_episodes, held_out["num_envs"])
            if eval_envs:
                opened.callback(close, eval_envs)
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
