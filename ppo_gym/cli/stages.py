"""`ppo-gym sft`, `reward-model` and `dpo`: the stages before PPO."""

from dataclasses import dataclass, fields

from ppo_gym.cli.flags import ConfigFile, Group, parse
from ppo_gym.config.layers import with_config_file
from ppo_gym.config.stages import SETTINGS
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
class Sources:
    model: str | None = None
    """The model to start from: a name on huggingface.co, or a folder."""
    data: str | None = None
    """A .jsonl, .json, .csv, .tsv, .xlsx, .parquet or .txt file, a pattern or a folder of such
    files, or a dataset on huggingface.co as OWNER/NAME#SPLIT."""
    out: str | None = None
    """A new or empty folder for the model. Curves and checkpoints go in its folder "run"."""
    eval_data: float | str = 0.05
    """Held-out rows: a share or a count of --data, or a file, or 0 for none. It is 0.05 unless you
    set it."""
    preview: bool = False
    """Print a few rows as the model will read them, with the learned tokens marked. It trains
    nothing, and needs no --out."""


def run(args: list[str], stage: str) -> None:
    groups = [
        Group("stage", Sources, defaults=None),
        Group("file", ConfigFile, defaults=None),
        Group("training", SETTINGS[stage]),
    ]
    example = f"ppo-gym {stage} --model MODEL --data FILE --out OUT_DIR"
    typed = parse(stage, args, f"{_DESCRIPTIONS[stage]}\n\nexample:\n  {example}", groups)
    declared = {x.name: x for kind in (Sources, SETTINGS[stage]) for x in fields(kind)}
    from_file, from_flags = with_config_file(typed, declared)
    given = from_file | from_flags
    if given.get("preview"):
        given.setdefault("out", ".")
    if missing := [flag(name) for name in ("model", "data", "out") if not given.get(name)]:
        raise InputError(f"{stage} needs {' and '.join(missing)}. See --help.")
    if not given.get("preview"):
        check_empty(user_path(given["out"]))

    from ppo_gym.supervised.stages import run_stage

    run_stage(stage, **given)
