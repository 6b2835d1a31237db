"""`ppo_gym.evaluate`: plays held-out episodes with the agent of a run."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from ppo_gym import limits
from ppo_gym.algorithm.agent import device_of
from ppo_gym.algorithm.config import PPOConfig
from ppo_gym.algorithm.reference import Reference
from ppo_gym.analysis.evaluation import Evaluation, play_held_out
from ppo_gym.analysis.video import Camera
from ppo_gym.compute.seeding import seeded
from ppo_gym.errors import InputError
from ppo_gym.recipes.environments import closing_envs, held_out_envs, make_renderer
from ppo_gym.recipes.loading import load
from ppo_gym.recipes.rebuilding import rebuild_envs
from ppo_gym.runs.checkpoints import STATE
from ppo_gym.runs.folder import RunFolder
from ppo_gym.settings import checked

_IN_A_SCRIPT = "Evaluate there, with ppo_gym.load(run_dir).predict(observation)."


def evaluate(
    run_dir: str | os.PathLike,
    *,
    episodes: int | None = None,
    checkpoint: str | int = "last",
    seed: int = 0,
    deterministic: bool | None = None,
    video: str | os.PathLike | None = None,
    device: str = "auto",
    trust_code: bool = False,
) -> Evaluation:
    """Play held-out episodes as `ppo-gym eval` does. The run is not changed.

    `episodes` and `deterministic` default to the run's. Seed 0 plays the episodes of the run's own
    summary, and any other seed fresh ones. `video` films one more, to a .gif or .mp4 file. Code
    that the run names is imported only with `trust_code`.
    """
    episodes = checked(
        "episodes", episodes, int | None, at_least=1, at_most=limits.EVAL_EPISODES.most
    )
    seed = checked("seed", seed, int, at_least=0)
    folder = RunFolder.open(run_dir)
    with folder.reading():
        training_envs = rebuild_envs(folder, trust_code, _IN_A_SCRIPT)
        env, config = folder.config["env"], PPOConfig(**folder.config["ppo"]).resolved()
        folder.warn_of_changed_files(folder.config)
    config = replace(config, eval_episodes=episodes or config.eval_episodes or 100)
    if deterministic is not None:
        config = replace(config, eval_deterministic=deterministic)

    envs = held_out_envs(training_envs, config.eval_episodes)
    with closing_envs(training_envs, envs):
        if envs is None:
            raise InputError(f"{folder.path} held out no prompts. Train with --eval-prompts.")
        camera = None
        if video is not None:
            camera = Camera(Path(video), lambda: make_renderer(env["id"], env["kwargs"]))
        policy = load(folder.path, device=device, checkpoint=checkpoint)
        reference = None
        if config.kl_coef or config.log_kl:
            reference = Reference(policy.agent)
            state = folder.checkpoints.choose(checkpoint, STATE).state()
            folder.load_reference(reference.tensors, state)
        evaluation = play_held_out(envs, policy.agent, config, reference, seed)
    if camera:
        act = partial(policy.predict, deterministic=config.eval_deterministic)
        try:
            with seeded(seed, device_of(policy.agent), config.num_threads):
                camera.film(act, seed, config.episode_step_limit)
        except BaseException as error:
            error.add_note(f"Only the video is lost: {evaluation}")
            raise
    return evaluation
