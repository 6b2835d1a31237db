"""A language run becomes a plain transformers folder."""

import os
import tempfile
from pathlib import Path

from ppo_gym import agents
from ppo_gym.errors import InputError
from ppo_gym.recipes.loading import load
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.names import MLP_AGENT
from ppo_gym.runs.paths import check_empty, user_path


def export(
    run_dir: str | os.PathLike,
    out_dir: str | os.PathLike,
    checkpoint: str | int = "last",
    adapter: bool = False,
) -> Path:
    out = user_path(out_dir)
    check_empty(out)
    if RunFolder.open(run_dir).config.get("agent", {}).get("class") == MLP_AGENT:
        raise InputError(
            f"{run_dir} trained no language model, so there is nothing to export. Use its agent "
            "with ppo_gym.load(run_dir).predict(observation)."
        )
    agent = load(run_dir, checkpoint=checkpoint).agent
    assert isinstance(agent, agents.LanguageAgent)
    out.parent.mkdir(parents=True, exist_ok=True)
    beside = out if out.exists() else out.parent
    with tempfile.TemporaryDirectory(dir=beside) as partial:  # a failure leaves no half model
        agent.export(partial, adapter)
        out.mkdir(exist_ok=True)
        for file in Path(partial).iterdir():
            file.rename(out / file.name)
    return out
