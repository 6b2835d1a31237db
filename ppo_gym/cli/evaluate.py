"""`ppo-gym eval`: plays held-out episodes with the agent of a run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import tyro

from ppo_gym.algorithm.config import PPOConfig
from ppo_gym.cli import flags
from ppo_gym.errors import InputError
from ppo_gym.recipes.environments import held_out_envs
from ppo_gym.recipes.rebuilding import recorded_envs
from ppo_gym.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class Eval(Settings):
    """Play held-out episodes with a run's checkpoint. The run is not changed."""

    run_dir: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="RUN_DIR")]
    """The folder that training printed."""
    checkpoint: str = "last"
    """last, best (by evaluation), or the number of an iteration."""
    episodes: int | None = setting(None, at_least=1)
    """How many to play. None takes the run's eval_episodes."""
    seed: int = setting(0, at_least=0)
    """0 plays the episodes of the run's own summary, and any other number fresh ones."""
    deterministic: bool = False
    """Take the most likely action instead of sampling. Left out, it does as the run did."""
    video: Path | None = None
    """Film one more episode, to this .gif or .mp4 file."""
    device: str = "auto"
    """A torch device."""
    trust_code: bool = False
    """Import the Python code that the run names."""


def run(args: list[str]) -> None:
    command = flags.parse(Eval, "eval", args)

    from ppo_gym.algorithm.agent import device_of
    from ppo_gym.algorithm.evaluation import evaluate
    from ppo_gym.algorithm.reference import Reference
    from ppo_gym.analysis.video import Camera
    from ppo_gym.compute.seeding import seeded
    from ppo_gym.recipes.loading import load
    from ppo_gym.runs.folder import RunFolder
    from ppo_gym.runs.storage import read_tensors
    from ppo_gym.training.console import summary

    folder = RunFolder.open(command.run_dir)
    with folder.reading():
        advice = "Evaluate there, with ppo_gym.load(run_dir).predict(observation)."
        training_envs = recorded_envs(folder, command.trust_code, advice)
        env, config = folder.config["env"], PPOConfig(**folder.config["ppo"]).resolved({})
    episodes = command.episodes or config.eval_episodes or 100
    config = replace(config, eval_episodes=episodes)
    if "deterministic" in flags.typed(command, args):
        config = replace(config, eval_deterministic=command.deterministic)
    envs = held_out_envs(training_envs, episodes)
    if envs is None:
        raise InputError(f"{folder.path} held out no prompts. Train with --eval-prompts.")

    camera = command.video and Camera(command.video, env["id"], env["kwargs"])

    policy = load(folder.path, device=command.device, checkpoint=command.checkpoint)
    agent = policy.agent
    reference = Reference(agent) if config.kl_coef or config.log_kl else None
    if reference is not None:
        read_tensors(reference.tensors, folder.reference)
    print(summary({"trained": evaluate(envs, agent, config, reference, command.seed)}).lstrip())
    if camera:
        with seeded(command.seed, device_of(agent), config.num_threads):
            camera.film(policy, command.seed, config.eval_deterministic, config.episode_step_limit)
        print(f"Filmed one episode to {command.video}")
