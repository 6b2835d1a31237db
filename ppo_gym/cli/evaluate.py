"""`ppo-gym eval`."""

from dataclasses import dataclass
from pathlib import Path

import ppo_gym
from ppo_gym.cli.flags import Group, parse
from ppo_gym.cli.train import unescape_stop_strings
from ppo_gym.config.agents import LanguageSettings
from ppo_gym.config.envs import TextSettings
from ppo_gym.config.fields import checked
from ppo_gym.config.spec import EnvSettings, RunSettings, TextSources
from ppo_gym.escapes import for_json_line

_DESCRIPTION = """\
Play held-out episodes with a run's checkpoint, or with any model. The run is not changed.

examples:
  ppo-gym eval runs/a --episodes 1000
  ppo-gym eval runs/a --against start --samples 8 --json
  ppo-gym eval runs/a --prompts new.csv --replies replies.jsonl
  ppo-gym eval ppo_gym/Text-v0 --model MODEL --prompts qa.csv --reward check.py:score"""
_OF_SAMPLING = ("revision", "temperature", "top_k", "top_p", "precision")


@dataclass(frozen=True, kw_only=True)
class _Flags:
    run_dir: Path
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
    against: str | None = None
    """Play this too, from the same starts, and give the difference: a checkpoint, a run or a
    model."""
    json: bool = False
    """Print one line of JSON."""
    replies: Path | None = None
    """Keep every episode in this .jsonl file."""
    video: Path | None = None
    """Film one more episode, to this .gif or .mp4 file."""
    device: str = "auto"
    """A torch device."""
    trust_code: bool = False
    """Run the code that the run or its task names, and read files that may not be its own."""


def run(args: list[str]) -> None:
    groups = [
        Group("evaluation", _Flags),
        Group("model and task", TextSources, defaults=None, repeated={"reward": str, "tools": str}),
        Group("text episode, for an env's id", TextSettings, defaults=None),
        Group(
            "a run's wrappers, if they hold a secret", EnvSettings, ["wrap"], None, {"wrap": str}
        ),
        Group("sampling, for an env's id", LanguageSettings, _OF_SAMPLING, defaults=None),
        Group("speed, for an env's id", RunSettings, ["num_envs"], defaults=None),
    ]
    typed = parse("eval", args, _DESCRIPTION, groups, ["run_dir"])
    as_json, success_at = typed.pop("json", False), typed.pop("success_at", _Flags.success_at)
    checked("success_at", success_at, float)
    evaluation = ppo_gym.evaluate(**unescape_stop_strings(typed))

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
