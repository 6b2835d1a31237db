"""A language run becomes a plain transformers folder."""

import os
from pathlib import Path

from ppo_gym import agents, writing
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
    config = RunFolder.open(run_dir).config
    if config.get("agent", {}).get("class") == MLP_AGENT:
        raise InputError(
            f"{run_dir} trained no language model, so there is nothing to export. Use its agent "
            "with ppo_gym.load(run_dir).predict(observation)."
        )
    agent = load(run_dir, checkpoint=checkpoint).agent
    assert isinstance(agent, agents.LanguageAgent)
    with writing.scratch_folder(out if out.exists() else out.parent) as partial:
        ends = config["env"]["settings"].get("end_tokens")
        agent.export(partial, adapter, end_tokens=ends)  # a failure leaves no half model
        out.mkdir(exist_ok=True)
        for file in partial.iterdir():
            writing.rename(file, out / file.name)
    return out
