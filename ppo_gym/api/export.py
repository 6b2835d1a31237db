"""A language run becomes a plain transformers folder, and a control run one file."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

from ppo_gym import agents, writing
from ppo_gym.analysis.model_card import model_card
from ppo_gym.api.load import load
from ppo_gym.api.policy import Policy
from ppo_gym.config.agents import LanguageSettings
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
    *,
    agent: object = None,
    trust_code: bool = False,
) -> str:
    """Write a run's policy as `ppo-gym export` does, and say what was written.

    A language model becomes a transformers folder, or with `adapter` its LoRA adapter alone. Any
    other policy becomes one `.onnx` or `.pt2` file, which gives the likeliest action. `agent` and
    `trust_code` are as in `load`.
    """
    out = user_path(out_dir)
    folder = RunFolder.open(run_dir)
    spec = folder.spec
    load_policy = partial(load, folder.path, agent, checkpoint=checkpoint, trust_code=trust_code)
    if not isinstance(spec.agent, LanguageSettings):
        if adapter or dtype != "fp32":
            raise InputError("--adapter and --dtype are for language models. Leave them out.")
        return _export_control(folder, out, load_policy)
    if out.suffix.lower() in (".onnx", ".pt2"):
        raise InputError("A language model is not exported as one file. Name a folder.")
    check_empty(out)
    if adapter and not spec.flags().get("lora_rank"):
        raise InputError(f"{folder.path} was trained without LoRA, so it has no adapter to export.")
    agent = load_policy().agent
    assert isinstance(agent, agents.LanguageAgent)
    # A failure leaves no half model.
    with writing.scratch_folder(out if out.exists() else out.parent) as unfinished:
        ends = folder.record.built["env"].get("end_tokens")
        agent.export(unfinished, adapter, end_tokens=ends, dtype=dtype)
        state = (
            {}
            if checkpoint == "start"
            else folder.checkpoints.choose(checkpoint, WEIGHTS, STATE).state()
        )
        card = model_card(folder.record, state, adapter, agent.is_masked)
        writing.write_bytes(card.encode(errors="replace"), unfinished / "README.md")
        out.mkdir(exist_ok=True)
        for file in unfinished.iterdir():
            writing.rename(file, out / file.name)
    if adapter:
        return f"Exported to {out}. Its README.md shows how to load it."
    return f"Exported to {out}. Load it with AutoModelForCausalLM.from_pretrained."


def _export_control(folder: RunFolder, out: Path, load_policy: Callable[[], Policy]) -> str:
    from ppo_gym.agents.control import deployment

    suffix = out.suffix.lower()
    if suffix not in deployment.SUFFIXES:
        raise InputError(
            f"{folder.path} trained no language model, and its policy is exported as one file. "
            "Name it OUT.onnx or OUT.pt2."
        )
    out = check_new_file(out, "export", deployment.SUFFIXES)
    deployment.check_can_write(suffix)
    policy = load_policy()
    spaces = policy.observation_space, policy.action_space
    data, signature = deployment.serialize(policy.agent, *spaces, suffix)
    with writing.new_file(out) as unfinished:
        unfinished.write_bytes(data)
    return f"Exported to {out}. {signature}"
