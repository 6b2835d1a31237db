"""`ppo-gym eval`."""

from dataclasses import dataclass
from pathlib import Path

import ppo_gym
from ppo_gym.cli.flags import REQUIRED, Group, parse
from ppo_gym.config.agents import LanguageSettings, SamplingSettings
from ppo_gym.config.envs import ControlEnvSettings, EnvSettings, TextSettings
from ppo_gym.config.fields import Settings, checked, setting
from ppo_gym.escapes import for_json_line

_DESCRIPTION = """\
Play held-out episodes with a run's checkpoint, or with any model. The run is not changed.

examples:
  ppo-gym eval runs/a --episodes 1000
  ppo-gym eval runs/a --against start --samples 8 --json
  ppo-gym eval runs/a --prompts new.csv --replies replies.jsonl
  ppo-gym eval ppo_gym/Text-v0 --model MODEL --prompts qa.csv --reward check.py:score"""


@dataclass(frozen=True, kw_only=True)
class _Flags(Settings):
    run_dir: Path = setting(REQUIRED, metavar="RUN_DIR")
    """The folder that training printed or, with --model, the id of an env."""
    checkpoint: str = "last"
    """last, best (by evaluation), start, or the number of an iteration."""
    episodes: int | None = None
    """How many to play. None takes the run's eval_episodes, or each of --prompts."""
    seed: int = 0
    """0 plays the episodes of the run's own summary, and any other number fresh ones."""
    deterministic: bool = False
    """Take the most likely action instead of sampling. Left out, it does as the run did."""
    samples: int = 1
    """Play each this many times, for pass@k and the best of k."""
    success_at: float = 1.0
    """The score that counts as a pass, where the env does not say."""
    against: str | None = setting(None, metavar="CHECKPOINT_RUN_OR_MODEL")
    """Play this too, from the same starts, and give the difference: a checkpoint, a run or a
    model."""
    json: bool = False
    """Print one line of JSON."""
    replies: Path | None = setting(None, metavar="FILE")
    """Keep every episode in this .jsonl file."""
    video: Path | None = setting(None, metavar="FILE")
    """Film one more episode, to this .gif or .mp4 file."""
    device: str = setting("auto", metavar="DEVICE")
    """A torch device."""
    trust_code: bool = False
    """Run the code that the run or its task names, and read files that may not be its own."""


def run(args: list[str]) -> None:
    groups = [
        Group("evaluation", _Flags),
        Group("model", LanguageSettings, lambda x: x.name in ("model", "revision")),
        Group("text task: for a run, only its prompts and env_kwargs", TextSettings),
        Group(
            "a run's wrappers, if they hold a secret",
            ControlEnvSettings,
            lambda x: x.name == "wrap",
        ),
        Group("sampling, for an env's id", SamplingSettings),
        Group("speed, for an env's id", EnvSettings, lambda x: x.name == "num_envs"),
    ]
    typed = parse("eval", args, _DESCRIPTION, groups, ["run_dir"], defaults=_Flags.defaults())
    as_json, success_at = typed.pop("json", False), typed.pop("success_at", _Flags.success_at)
    checked("success_at", success_at, float)
    evaluation = ppo_gym.evaluate(**typed)

    from ppo_gym.analysis import verdict
    from ppo_gym.training.console import summary

    if as_json:
        print(for_json_line(verdict.as_json(evaluation, success_at)), end="")
        return
    name = "start" if typed.get("checkpoint") == "start" else "trained"
    name = "model" if "model" in typed else name
    sides = {name: evaluation} | ({"against": evaluation.against} if evaluation.against else {})
    print(summary(sides).lstrip(), *verdict.lines(evaluation, success_at), sep="\n")
    if typed.get("video"):
        print(f"Filmed one episode to {typed['video']}")
