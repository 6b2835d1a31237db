"""A language run becomes a plain transformers folder."""

import os
from pathlib import Path
from typing import Literal

from ppo_gym import agents, writing
from ppo_gym.analysis.model_card import model_card
from ppo_gym.errors import InputError
from ppo_gym.recipes.loading import load
from ppo_gym.runs.checkpoints import STATE, WEIGHTS
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.names import MLP_AGENT
from ppo_gym.runs.paths import check_empty, user_path


def export(
    run_dir: str | os.PathLike,
    out_dir: str | os.PathLike,
    checkpoint: str | int = "last",
    adapter: bool = False,
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32",
) -> Path:
    out = user_path(out_dir)
    check_empty(out)
    folder = RunFolder.open(run_dir)
    config = folder.config
    if config.get("agent", {}).get("class") == MLP_AGENT:
        raise InputError(
            f"{run_dir} trained no language model, so there is nothing to export. Use its agent "
            "with ppo_gym.load(run_dir).predict(observation)."
        )
    agent = load(run_dir, checkpoint=checkpoint).agent
    assert isinstance(agent, agents.LanguageAgent)
    with writing.scratch_folder(out if out.exists() else out.parent) as partial:
        ends, longest = map(config["env"]["settings"].get, ("end_tokens", "max_new_tokens"))
        # A failure leaves no half model.
        agent.export(partial, adapter, end_tokens=ends, max_new_tokens=longest, dtype=dtype)
        state = (
            {}
            if checkpoint == "start"
            else folder.checkpoints.choose(checkpoint, WEIGHTS, STATE).state()
        )
        card = model_card(config, state, adapter)
        writing.write_bytes(card.encode(errors="replace"), partial / "README.md")
        out.mkdir(exist_ok=True)
        for file in partial.iterdir():
            writing.rename(file, out / file.name)
    return out
