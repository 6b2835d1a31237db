"""`ppo-gym export`: a language run becomes a plain transformers folder."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from ppo_gym.cli import flags
from ppo_gym.errors import InputError
from ppo_gym.runs.paths import check_empty, user_path


@dataclass(frozen=True, kw_only=True)
class Export:
    """Write a trained language model and its tokenizer as a plain transformers folder."""

    run_dir: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="RUN_DIR")]
    """The folder that training printed."""
    out_dir: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="OUT_DIR")]
    """A new or empty folder."""
    checkpoint: str = "last"
    """last, best (by evaluation), or the number of an iteration."""
    adapter: bool = False
    """Write a LoRA run's adapter alone, for peft to load, instead of merging it in."""


def run(args: list[str]) -> None:
    command = flags.parse(Export, "export", args)
    out_dir = user_path(command.out_dir)
    check_empty(out_dir)

    from ppo_gym.recipes.loading import MLP_AGENT, load
    from ppo_gym.runs.folder import RunFolder

    if RunFolder.open(command.run_dir).config.get("agent", {}).get("class") == MLP_AGENT:
        raise InputError(
            f"{command.run_dir} trained no language model, so there is nothing to export. Use its "
            "agent with ppo_gym.load(run_dir).predict(observation)."
        )
    agent: Any = load(command.run_dir, checkpoint=command.checkpoint).agent
    out_dir.parent.mkdir(parents=True, exist_ok=True)
    beside = out_dir if out_dir.exists() else out_dir.parent
    with tempfile.TemporaryDirectory(dir=beside) as partial:  # a failure leaves no half model
        agent.export(partial, command.adapter)
        out_dir.mkdir(exist_ok=True)
        for file in Path(partial).iterdir():
            file.rename(out_dir / file.name)
    print(f"Exported to {out_dir}. Load it with AutoModelForCausalLM.from_pretrained.")
