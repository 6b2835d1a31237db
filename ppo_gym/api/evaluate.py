"""`ppo_gym.evaluate`: plays held-out episodes with the agent of a run, or with any model."""

import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import gymnasium as gym
from gymnasium.vector import VectorEnv

from ppo_gym import limits
from ppo_gym.algorithm.agent import device_of
from ppo_gym.analysis import verdict
from ppo_gym.analysis.evaluation import Evaluation, play_held_out, with_deterministic
from ppo_gym.analysis.video import Camera
from ppo_gym.api.contestants import Contestant, EnvTask, RunTask, Task, contestant
from ppo_gym.config.fields import check_names, checked
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.config.spec import DECLARED, gather_settings
from ppo_gym.distributed.seeding import seeded
from ppo_gym.envs.factory import closing_envs
from ppo_gym.errors import InputError
from ppo_gym.rollout.env import EnvHooks
from ppo_gym.runs.paths import check_new_file
from ppo_gym.secrets import hidden_in_errors
from ppo_gym.writing import user_path

Location = str | os.PathLike


@hidden_in_errors()
def evaluate(
    run_dir: Location,
    *,
    episodes: int | None = None,
    checkpoint: str | int = "last",
    seed: int = 0,
    deterministic: bool | None = None,
    video: Location | None = None,
    device: str = "auto",
    trust_code: bool = False,
    samples: int = 1,
    model: Location | None = None,
    against: Location | int | None = None,
    replies: Location | None = None,
    **settings: object,
) -> Evaluation:
    """Play held-out episodes as `ppo-gym eval` does. The run is not changed.

    `episodes` and `deterministic` default to the run's. Seed 0 plays the episodes of the run's own
    summary, and any other seed fresh ones. Each is played `samples` times. `video` films one more,
    to a .gif or .mp4 file, and `replies` keeps all in a .jsonl file. Code that the run names is
    imported only with `trust_code`.

    `model` plays in place of the run's agent, and `against` beside it: a checkpoint, a run or a
    model. `settings` may replace the run's `prompts` and `env_kwargs`. With a `model`, an env's id
    may stand for the run, and `settings` are then the env's, as in `make`.
    """
    play = _Play(
        checked("episodes", episodes, int | None, at_least=1, at_most=limits.EVAL_EPISODES.most),
        checked("samples", samples, int, at_least=1, at_most=limits.COPIED_ENVS.most),
        checked("seed", seed, int, at_least=0),
        deterministic,
    )
    file = None if replies is None else check_new_file(replies, "--replies", (".jsonl",))
    check_names(settings, DECLARED)
    task: Task
    if model is None and not user_path(run_dir).exists() and str(run_dir) in gym.registry:
        raise InputError(f"{run_dir} is an env. Name a run's folder, or add a model with --model.")
    if model is None or user_path(run_dir).is_dir():
        task = RunTask(run_dir, gather_settings(settings), trust_code)
    else:
        task = EnvTask(str(run_dir), gather_settings(settings), trust_code)
    first = contestant(task, model or checkpoint, model is not None, str(checkpoint))
    second = None if against is None else contestant(task, against, is_model=None)
    camera = None if video is None else Camera(Path(video), task.renderer)

    evaluation = play(task, first, device, camera)
    if second is not None:
        evaluation = replace(evaluation, against=play(task, second, device, None))
    if file is not None:
        verdict.write_episodes(evaluation, file)
    return evaluation


@dataclass(frozen=True)
class _Play:
    episodes: int | None
    samples: int
    seed: int
    deterministic: bool | None

    def __call__(
        self, task: Task, player: Contestant, device: str, camera: Camera | None
    ) -> Evaluation:
        if self.samples > 1 and self.deterministic:
            raise InputError("The likeliest action is always the same. Leave out --samples.")
        envs = task.envs(player.tokenizer, self.samples, self.episodes)
        with closing_envs(envs):
            config = self._config(task, envs)
            policy, reference = player.load(device)
            evaluation = play_held_out(
                envs, policy.agent, config, reference, self.seed, self.samples
            )
            evaluation = with_deterministic(evaluation, envs, policy.agent, config, self.seed)
        if camera:
            act = partial(policy.predict, deterministic=config.eval_deterministic)
            try:
                with seeded(self.seed, device_of(policy.agent), config.num_threads):
                    camera.film(act, self.seed, config.episode_step_limit)
            except BaseException as error:
                error.add_note(f"Only the video is lost: {evaluation}")
                raise
        return evaluation

    def _config(self, task: Task, envs: VectorEnv) -> PPOConfig:
        config, prompts = task.config, EnvHooks.of(envs).describe().get("training_prompts")
        starts = config.eval_episodes or 100
        if prompts and (task.plays_every_prompt or self.samples > 1):
            starts = prompts if task.plays_every_prompt else min(prompts, starts)
        total = (self.episodes or starts) * self.samples
        plays_groups = self.samples == 1 and EnvHooks.of(envs).compares_groups
        if task.plays_every_prompt and plays_groups and not self.episodes:
            total *= config.group_size
        limits.EVAL_EPISODES.check(
            total, "With its samples, the evaluation has", "Lower --episodes."
        )
        deterministic = config.eval_deterministic and self.samples == 1
        if self.deterministic is not None:
            deterministic = self.deterministic
        return replace(config, eval_episodes=total, eval_deterministic=deterministic)
