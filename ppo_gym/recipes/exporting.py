"""A language run becomes a plain transformers folder, and a control run one file."""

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
from ppo_gym.runs.paths import check_empty, check_new_file, user_path


def export(
    run_dir: str | os.PathLike,
    out_dir: str | os.PathLike,
    checkpoint: str | int = "last",
    adapter: bool = False,
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32",
) -> str:
    """Says what it wrote."""
    out = user_path(out_dir)
    folder = RunFolder.open(run_dir)
    config = folder.config
    if config.get("agent", {}).get("class") == MLP_AGENT:
        if adapter or dtype != "fp32":
            raise InputError("--adapter and --dtype are for language models. Leave them out.")
        return _export_control(folder, out, checkpoint)
    if out.suffix.lower() in (".onnx", ".pt2"):
        raise InputError("Only a run of MLPAgent is exported as one file. Name a folder.")
    check_empty(out)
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
    return f"Exported to {out}. Load it with AutoModelForCausalLM.from_pretrained."


def _export_control(folder: RunFolder, out: Path, checkpoint: str | int) -> str:
    from ppo_gym.agents.control import deployment

    suffix = out.suffix.lower()
    if suffix not in deployment.SUFFIXES:
        raise InputError(
            f"{folder.path} trained no language model, and its policy is exported as one file. "
            "Name it OUT.onnx or OUT.pt2."
        )
    out = check_new_file(out, "export", deployment.SUFFIXES)
    deployment.check_can_write(suffix)
    policy = load(folder.path, checkpoint=checkpoint)
    assert isinstance(policy.agent, agents.MLPAgent)
    with writing.new_file(out) as partial:
        spaces = policy.observation_space, policy.action_space
        signature = deployment.write_program(policy.agent, *spaces, partial, suffix)
    return f"Exported to {out}. {signature}"
