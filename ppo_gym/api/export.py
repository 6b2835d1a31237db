"""A language run becomes a plain transformers folder, and a control run one file."""

import os
from pathlib import Path
from typing import Literal

from ppo_gym import agents, writing
from ppo_gym.analysis.model_card import model_card
from ppo_gym.api.load import load
from ppo_gym.config.agents import MLPSettings
from ppo_gym.errors import InputError
from ppo_gym.runs.checkpoints import STATE, WEIGHTS
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.paths import check_empty, check_new_file
from ppo_gym.writing import user_path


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
    spec = folder.spec
    if isinstance(spec.agent, MLPSettings) and "agent" not in folder.record.custom:
        if adapter or dtype != "fp32":
            raise InputError("--adapter and --dtype are for language models. Leave them out.")
        return _export_control(folder, out, checkpoint)
    if out.suffix.lower() in (".onnx", ".pt2"):
        raise InputError("Only a run of MLPAgent is exported as one file. Name a folder.")
    check_empty(out)
    if adapter and not spec.flags().get("lora_rank"):
        raise InputError(f"{folder.path} was trained without LoRA, so it has no adapter to export.")
    policy = load(run_dir, checkpoint=checkpoint)
    agent = policy.agent
    assert isinstance(agent, agents.LanguageAgent)
    # A failure leaves no half model.
    with writing.scratch_folder(out if out.exists() else out.parent) as partial:
        ends = folder.record.built["env"].get("end_tokens")
        agent.export(partial, adapter, end_tokens=ends, dtype=dtype)
        state = (
            {}
            if checkpoint == "start"
            else folder.checkpoints.choose(checkpoint, WEIGHTS, STATE).state()
        )
        card = model_card(folder.record, state, adapter, agent.is_masked)
        writing.write_bytes(card.encode(errors="replace"), partial / "README.md")
        out.mkdir(exist_ok=True)
        for file in partial.iterdir():
            writing.rename(file, out / file.name)
    if adapter:
        return f"Exported to {out}. Its README.md shows how to load it."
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
    spaces = policy.observation_space, policy.action_space
    data, signature = deployment.serialize(policy.agent, *spaces, suffix)
    with writing.new_file(out) as partial:
        partial.write_bytes(data)
    return f"Exported to {out}. {signature}"
