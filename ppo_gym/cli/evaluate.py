"""`ppo-gym eval`."""

from dataclasses import dataclass
from pathlib import Path

import ppo_gym
from ppo_gym.cli.flags import Group, parse

_DESCRIPTION = "Play held-out episodes with a run's checkpoint. The run is not changed."


@dataclass(frozen=True, kw_only=True)
class _Flags:
    run_dir: Path
    """The folder that training printed."""
    checkpoint: str = "last"
    """last, best (by evaluation), or the number of an iteration."""
    episodes: int | None = None
    """How many to play. None takes the run's eval_episodes."""
    seed: int = 0
    """0 plays the episodes of the run's own summary, and any other number fresh ones."""
    deterministic: bool = False
    """Take the most likely action instead of sampling. Left out, it does as the run did."""
    video: Path | None = None
    """Film one more episode, to this .gif or .mp4 file."""
    device: str = "auto"
    """A torch device."""
    trust_code: bool = False
    """Run the code that the run or its task names, and read files that may not be its own."""


def run(args: list[str]) -> None:
    typed = parse("eval", args, _DESCRIPTION, [Group("evaluation", _Flags)], ["run_dir"])
    evaluation = ppo_gym.evaluate(**typed)

    from ppo_gym.training.console import summary

    print(summary({"trained": evaluation}).lstrip())
    if typed.get("video"):
        print(f"Filmed one episode to {typed['video']}")
