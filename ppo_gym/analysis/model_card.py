"""The README.md of an exported model.

It is meant for publishing, so it takes only the entries of a run that it knows, and none that may
hold a local path, training data or a key, as an env's arguments do.
"""

import json
import os
from statistics import fmean

from ppo_gym.config.fields import Values
from ppo_gym.escapes import for_markdown
from ppo_gym.runs.differences import entries, short_settings
from ppo_gym.runs.record import Record

_FOR_USE = ("system_prompt", "chat_template_kwargs", "stop_strings", "choices", "tools")
_OF_ENV = (
    *("training_prompts", "max_prompt_tokens", "max_new_tokens", "max_turns", "history"),
    *("reward_weights", "clip_reward", "length_penalty", "no_end_penalty", "overlong_share"),
    *("num_envs", "turn_gamma", "max_episode_tokens", "chat_template"),
)
_MODELS = ("model", "tokenizer", "critic_model")
_LOAD_ADAPTER = """\
transformers alone would take the base model's newest revision and its generation config, so load
the adapter with peft:

    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    model.generate(**inputs, generation_config=GenerationConfig.from_pretrained(folder))"""


def model_card(record: Record, state: Values, is_adapter: bool, is_masked: bool) -> str:
    """`state` is that of the checkpoint."""
    stored = record.to_json()  # which has no secrets
    agent, env = stored["spec"]["agent"], stored["spec"]["env"] | stored["built"]["env"]
    base = agent["model"]
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
    }
    if not os.path.isabs(base):
        header["base_model"] = base
    scorers = [
        [*x.get("rewards", ()), x.get("dialogue")] for x in (env.get("tasks") or {0: env}).values()
    ]
    rewards = [_without_folder(x) for own in [*scorers, [env.get("program")]] for x in own if x]
    commit, steps = agent["revision"], state.get("steps", 0)
    task = " ".join(map(_without_folder, filter(None, [env["env_id"], env.get("task")])))
    facts = {
        "base model": _without_folder(base) + (f" at {commit}" if commit else ""),
        "task": task or "a script's own",
        "reward": ", ".join(rewards),
        "trained for": f"{state.get('iteration', 0):,} iterations, {steps:,} tokens",
    }
    metadata = "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items())
    sections = [
        f"---\n{metadata}tags: [ppo-gym]\n---",
        "# A language model trained by reinforcement learning",
        f"It was trained with ppo-gym {record.versions.get('ppo-gym')}.",
        _listed(facts),
        "## Held-out result",
        _result(state, record.spec.ppo.eval_episodes),
        "## Use",
        *_use(env, is_adapter, is_masked),
        "## Settings",
        _listed(_settings(record, agent, env)),
    ]
    return "\n\n".join(sections) + "\n"


def _result(state: Values, episodes: int) -> str:
    if state.get("eval_score") is None:
        return "This checkpoint was not evaluated."
    result = f"Its mean return over {episodes:,} held-out episodes is {state['eval_score']:.3g}."
    if before := state.get("before"):
        result += f" Before training it was {fmean(x[0] for x in before['episodes']):.3g}."
    return f"{result} That is by the reward that it was trained on."


def _use(env: Values, is_adapter: bool, is_masked: bool) -> list[str]:
    sections = ["Its generation config samples as training did, and stops at the same tokens."]
    if is_masked:
        sections = [
            "It was trained to choose among legal replies, so restrict it to those. Its generation "
            "config samples as the base model's does, and stops at the same tokens as training."
        ]
    if is_adapter:
        sections.append(_LOAD_ADAPTER)
    # As JSON, so that white space can be seen and copied.
    needed = {x: json.dumps(env[x], ensure_ascii=False) for x in _FOR_USE if env.get(x)}
    if needed:
        sections += ["Training also had these, which you must supply yourself:", _listed(needed)]
    if "stop_strings" in needed:
        sections.append("`generate` takes `stop_strings` only together with `tokenizer`.")
    return sections


def _settings(record: Record, agent: Values, env: Values) -> Values:
    own = {
        name.partition(".")[2]: x
        for name, x in entries(record).items()
        if name.startswith(("ppo.", "agent.", "custom."))
    }
    settings = {name: x for name, x in own.items() if name not in ("kind", "revision")}
    settings["changes"] = short_settings(record).get("changes")
    settings |= {name: _without_folder(agent[name]) for name in _MODELS if agent.get(name)}
    settings |= {name: env.get(name) for name in _OF_ENV}
    return {name: x for name, x in settings.items() if x not in (None, [], "")}


def _listed(values: Values) -> str:
    return for_markdown("\n".join(f"{name}: {value}" for name, value in values.items()))


def _without_folder(name: str) -> str:
    """Of a model or an env. A run records one that is local by its absolute path."""
    return os.path.basename(name) if os.path.isabs(name) else name
