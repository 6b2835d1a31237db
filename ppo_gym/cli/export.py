"""`ppo-gym export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ppo_gym.cli.flags import REQUIRED, Group, parse
from ppo_gym.config.fields import Settings, setting

_DESCRIPTION = """\
Write a trained language model as a plain transformers folder with a model card, or a control \
policy as one file that runs without ppo-gym."""


@dataclass(frozen=True, kw_only=True)
class _Flags(Settings):
    run_dir: Path = setting(REQUIRED, metavar="RUN_DIR")
    """The folder that training printed."""
    out_dir: Path = setting(REQUIRED, metavar="OUT_DIR")
    """A new or empty folder or, for a control run, a new .onnx or .pt2 file."""
    checkpoint: str = "last"
    """last, best (by evaluation), or the number of an iteration."""
    adapter: bool = False
    """Write a LoRA run's adapter alone, for peft to load, instead of merging it in."""
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """Of the weights. The last two take half the space."""


def run(args: list[str]) -> None:
    typed = parse("export", args, _DESCRIPTION, [Group("export", _Flags)], ["run_dir", "out_dir"])

    from ppo_gym.api.export import export

    print(export(**typed))
