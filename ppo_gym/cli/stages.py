"""`ppo-gym sft`, `reward-model` and `dpo`: the stages before PPO."""

from dataclasses import dataclass

from ppo_gym.cli.flags import ConfigFile, Group, parse
from ppo_gym.config.fields import Settings, setting
from ppo_gym.config.layers import given_settings
from ppo_gym.config.spec import flags_of
from ppo_gym.config.stages import STAGES
from ppo_gym.errors import InputError, flag
from ppo_gym.runs.paths import check_empty
from ppo_gym.writing import user_path

_PAIRS = 'the columns "chosen" and "rejected", with or without "prompt"'
_DESCRIPTIONS = {
    "sft": 'Fine-tune a model on the columns "prompt" and "completion", "messages" or "text".',
    "reward-model": f"Train a reward model on {_PAIRS}.",
    "dpo": f"Train a causal model on {_PAIRS}.",
}


@dataclass(frozen=True, kw_only=True)
class Output(Settings):
    out: str | None = setting(None, metavar="OUT_DIR")
    """A new or empty folder for the model. Curves and checkpoints go in its folder "run"."""
    preview: bool = False
    """Print a few rows as the model will read them, with the learned tokens marked. It trains
    nothing, and needs no --out."""


def run(args: list[str], stage: str) -> None:
    kind = STAGES[stage]
    groups = [
        Group("stage", kind, lambda x: x.flag_type is not None),
        Group("stage", Output),
        Group("file", ConfigFile),
        Group("training", kind),
    ]
    example = f"ppo-gym {stage} --model MODEL --data FILE --out OUT_DIR"
    typed = parse(stage, args, f"{_DESCRIPTIONS[stage]}\n\nexample:\n  {example}", groups)
    given = given_settings(typed, flags_of(Output, kind))
    if given.get("preview"):
        given.setdefault("out", ".")
    if missing := [flag(name) for name in ("model", "data", "out") if not given.get(name)]:
        raise InputError(f"{stage} needs {' and '.join(missing)}. See --help.")
    if not given.get("preview"):
        check_empty(user_path(given["out"]))

    from ppo_gym.supervised.stages import run_stage

    run_stage(kind, **given)
