"""The README.md of an exported model. It is meant for publishing, so it shows no local path."""

import json
import os
from statistics import fmean

from ppo_gym.escapes import for_markdown
from ppo_gym.runs.recorded import short_settings
from ppo_gym.settings import Values

_DATA = ("prompts", "eval_prompts")
_FOR_USE = ("system_prompt", "chat_template_kwargs", "stop_strings", "choices", "tools")


def model_card(config: Values, state: Values, is_adapter: bool) -> str:
    """`config` is the run's, and `state` that of the checkpoint."""
    settings: Values = {
        name: _public(name, value) for name, value in short_settings(config).items()
    }
    env, base = config["env"]["settings"], config["agent"]["settings"]["model"]
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
    }
    if not os.path.isabs(base):
        header["base_model"] = base
    rewards = [*env.get("rewards", ()), *filter(None, [env.get("dialogue")])]
    commit, steps = config["agent"].get("commit"), state.get("steps", 0)
    task = " ".join(filter(None, [settings["env_id"], settings.get("task")]))
    facts = {
        "base model": f"{_public('model', base)} at {commit}" if commit else _public("model", base),
        "task": task or "a script's own",
        "reward": ", ".join(rewards),
        "trained for": f"{state.get('iteration', 0):,} iterations, {steps:,} tokens",
    }
    metadata = "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items())
    sections = [
        f"---\n{metadata}tags: [ppo-gym]\n---",
        "# A language model trained by reinforcement learning",
        f"It was trained with ppo-gym {config['versions']['ppo-gym']}.",
        _listed(facts),
        "## Held-out result",
        _result(state, config["ppo"]["eval_episodes"]),
        "## Use",
        "Its generation config samples as training did, and stops at the same tokens.",
    ]
    if needed := {name: env[name] for name in _FOR_USE if env.get(name)}:
        sections += ["Training also had these, which you must supply yourself:", _listed(needed)]
    shown = {name: x for name, x in settings.items() if x not in (None, [], "")}
    return "\n\n".join([*sections, "## Settings", _listed(shown)]) + "\n"


def _result(state: Values, episodes: int) -> str:
    if state.get("eval_score") is None:
        return "This checkpoint was not evaluated."
    result = f"Its mean return over {episodes:,} held-out episodes is {state['eval_score']:.3g}."
    if before := state.get("before"):
        result += f" Before training it was {fmean(x[0] for x in before['episodes']):.3g}."
    return f"{result} That is by the reward that it was trained on."


def _listed(values: Values) -> str:
    return for_markdown("\n".join(f"{name}: {value}" for name, value in values.items()))


def _public(name: str, value: object) -> object:
    if "env_kwargs" in name and not isinstance(value, int | float | None):
        return "(not shown)"  # it may be a key to a service
    if isinstance(value, list | tuple):
        return f"{len(value):,} rows" if name in _DATA else [_public(name, x) for x in value]
    if name.startswith(tuple(f"{key}." for key in _DATA)):
        return None  # a column of rows that a script gave
    return os.path.basename(value) if isinstance(value, str) and os.path.isabs(value) else value
