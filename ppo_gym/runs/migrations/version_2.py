"""From format version 2 to 3.

Version 2 stored the arguments of `gymnasium.make_vec`, and a description of each part beside them.
"""

import re
from typing import Any

from ppo_gym.config.envs import from_make_vec
from ppo_gym.config.fields import Values

# Settings that came later, each with the value that runs had without it.
_PPO: Values = {
    **dict.fromkeys(("stop_at_return", "dual_clip", "critic_lambda", "adaptive_lambda")),
    **{"recompute_advantages": False, "mask_truncated": False, "surrogate": "clip"},
    **{"warmup_iterations": 0, "refill_groups": 0, "weight_decay": 0.0, "reward_bound": None},
    **{"adam_epsilon": 1e-5, "critic_rate_factor": 1.0},
}
_NO_CUTS: Values = {"episodes": 0, "cut": 0}
_ANSWER_TOKENS = 128  # that an episode had room for in each answer
_MLP: Values = {"grids": False, "action_mask": False, "scale_actions": False}
_SUITES: dict[str, Values] = {  # among their env_kwargs
    "ppo_gym/ReasoningGym-v0": {"strict": False, "instruction": "", "held_out_share": 0},
    "ppo_gym/GEM-v0": {"strict": False, "instruction": "", "held_out_share": 0},
    "ppo_gym/TextArena-v0": {"held_out_share": 0},
    "ppo_gym/Gymnasium-v0": {"action_mask": False},
}

_AGENTS = ("ppo_gym.agents.mlp.MLPAgent", "ppo_gym.agents.language.LanguageAgent")
_LOSSES = {
    "clipped_loss": "clip",
    "gspo_loss": "gspo",
    "sequence_loss": "sequence",
    "cispo_loss": "cispo",
}
_MOVED = {
    "ppo_gym.envs.wrappers:": "ppo_gym.envs:",
    "ppo_gym.envs.games.": "ppo_gym.envs.suites.",
    "ppo_gym.envs.puzzles:": "ppo_gym.envs.text.puzzles:",
    "ppo_gym.envs.suites:": "ppo_gym.envs.control.families:",
}
_OF_TEXT_ENV = re.compile(
    r"rewards|dialogue|chat_template|tools|end_tokens|.*fingerprints?|(training|held_out)_prompts"
)
_KEPT = ("ranks", "parent", "changes", "location", "inputs", "versions", "git_commit")


def record(old: Values) -> Values:
    new = {"format_version": 3, "spec": {}, "built": {}, "custom": {}, "assumed": []}
    for migrate in [_stage] if "stage" in old else [_ppo, _env, _agent]:
        migrate(old, new)
    return new | {name: old[name] for name in _KEPT if name in old}


def state(old: Values, stored: Values) -> Values:
    """Of a PPO run, whose migrated record is `stored`."""
    ppo = old["ppo"]
    later = [x for x in stored.get("changes", ()) if x["iteration"] >= old["iteration"]]
    set_to = [x["from"] for x in later if x["setting"] == "kl_coef"]
    kl = {"coef": ppo["kl_coef"], "set_to": [*set_to, stored["spec"]["ppo"]["kl_coef"]][0]}
    ranks = [
        {
            "collector": {"states": None, "cuts": _NO_CUTS} | own["collector"],
            "kl": kl | {"episode_kls": own["episode_kls"]},
            "reward_scaler": own["reward_scaler"],
        }
        for own in ppo["ranks"]
    ]
    return old | {
        "seconds": ppo["seconds"],
        "ranks": ranks,
        "action_log": [own["collector"]["action_log"] for own in ppo["ranks"]],
        "recent_returns": old.get("recent_returns", []),
        "before": old["before"] and {"left_out": 0, "cut": 0} | old["before"],
        "checksums": {name: old.get(f"{name}_checksum") for name in ("start", "reference")},
    }


def _ppo(old: Values, new: Values) -> None:
    """It stored the schedule and the critic's rate under two names each, and functions by name."""
    ppo = _PPO | old["ppo"]
    anneals, critic_rate = ppo.pop("anneal_lr", True), ppo.pop("critic_learning_rate", None)
    ppo["lr_schedule"] = ppo.get("lr_schedule") or ("linear" if anneals else "constant")
    if critic_rate:
        ppo["critic_rate_factor"] = critic_rate / ppo["learning_rate"]
    module, _, name = old["advantage"].rpartition(".")
    if module == "ppo_gym.algorithm.advantages":
        ppo["advantage"] = name
    else:
        new["custom"]["advantage"] = old["advantage"]
    module, _, name = old["policy_loss"].rpartition(".")
    if module == "ppo_gym.algorithm.losses":
        ppo["surrogate"] = _LOSSES[name]
    else:
        new["custom"]["policy_loss"] = old["policy_loss"]
    if ppo.get("episode_step_limit") == 10_000:  # the default, which cut longer episodes
        ppo["episode_step_limit"] = None
    has_turns = "tokenizer" in old["env"]["settings"] | old["env"]["kwargs"]
    new["spec"]["ppo"] = {"kind": "ppo", "discount_by": "step" if has_turns else "turn", **ppo}


def _env(old: Values, new: Values) -> None:
    env, held_out = old["env"], old["eval_env"]
    kwargs, described = _with_moved_modules(env["kwargs"]), env["settings"]
    facts = {kind: env[kind] for kind in ("observation_space", "action_space")}
    if "tokenizer" in described:
        facts |= {name: x for name, x in described.items() if _OF_TEXT_ENV.fullmatch(name)}
        own = _text_env(env, kwargs, new["assumed"])
    else:
        facts |= described
        own = {"kind": "control", **from_make_vec(kwargs)}
    counts = {"num_envs": env["num_envs"], "num_eval_envs": held_out["num_envs"] if held_out else 0}
    new["spec"]["env"], new["built"]["env"] = {**own, "env_id": env["id"], **counts}, facts
    are_single_text_envs = own["kind"] == "control" and "tokenizer" in kwargs
    if not env["rebuildable"] or are_single_text_envs:
        new["custom"]["env"] = "unknown"
    if held_out and not held_out["follows_from_env"]:
        new["custom"]["eval_envs"] = "unknown"


def _text_env(env: Values, kwargs: Values, assumed: list[str]) -> Values:
    described = env["settings"]
    own = {name: x for name, x in described.items() if not _OF_TEXT_ENV.fullmatch(name)}
    for name in ("prompts", "eval_prompts", "reward", "dialogue", "tools", "environment_factory"):
        own[name] = kwargs.get(name)
    own["dialogue_workers"] = kwargs.get("dialogue_workers")
    own |= {
        "end_tokens": kwargs.get("end_tokens"),
        "chat_template": kwargs.get("chat_template", True),
    }
    if "data_version" not in described:
        own["data_version"] = 1
        assumed.append("env.env_kwargs.action_mask")
        if env["id"] in _SUITES:
            own["env_kwargs"] = _SUITES[env["id"]] | _suite_arguments(described)
    if not (described.get("dialogue") or described.get("tools") or own["environment_factory"]):
        own["max_turns"] = None
    elif own.get("history", True) and not own.get("max_episode_tokens"):
        turns = own["max_turns"]
        own["max_episode_tokens"] = turns * own["max_new_tokens"] + (turns - 1) * _ANSWER_TOKENS
    own["call_retries"] = own.get("call_retries") or None
    if "close" in described.get("tools", ()):  # it now closes the environment
        assumed.append("built.env.tools")
    return {"kind": "text", **own}


def _suite_arguments(described: Values) -> Values:
    given = described["env_kwargs"] or {}
    if not described["task"].startswith("rg:"):
        return given
    taken = given.keys() & {"name", "size", "seed"}  # GEM's own env took no others
    return {"size": 500, "seed": 42} | {name: given[name] for name in taken}


def _agent(old: Values, new: Values) -> None:
    facts = dict(old["agent"])
    name, settings = facts.pop("class"), facts.get("settings", {})
    if name not in _AGENTS:
        new["custom"]["agent"] = name
    if "log_std_init" in settings:  # of MLPAgent, or of a subclass
        new["spec"]["agent"] = {"kind": "mlp", **_MLP, **facts.pop("settings")}
    elif "train_blocks" in settings:
        names = {key: settings[key] or None for key in ("model", "tokenizer")}
        own = {"kind": "language", "lora_targets": "all-linear", **facts.pop("settings"), **names}
        new["spec"]["agent"] = own | _revision(facts, settings, "agent", new["assumed"])
        new["assumed"].append("agent.lora_targets")
    new["built"]["agent"] = facts


def _stage(old: Values, new: Values) -> None:
    facts, data, settings = dict(old["stage"]), old["data"], old["settings"]
    own = {"kind": facts.pop("name"), "model": facts.pop("model"), **settings}
    own |= {"data": data["data"], "eval_data": data["eval_data"]}
    own["data_version"] = 2 if "lora_targets" in facts else 1
    targets = facts.pop("lora_targets", "all-linear")
    if own["kind"] != "reward-model":
        own["lora_targets"] = targets
    new["spec"]["stage"] = own | _revision(facts, settings, "stage", new["assumed"])
    new["built"]["stage"] = facts | {"data_fingerprint": data["fingerprint"]}


def _revision(facts: Values, settings: Values, part: str, assumed: list[str]) -> Values:
    """The commit stood beside the revision that was asked for."""
    if "commit" not in facts:
        assumed.append(f"{part}.revision")
    return {"revision": facts.pop("commit", None) or settings.get("revision")}


def _with_moved_modules(kwargs: Values) -> Values:
    def moved(name: Any) -> Any:
        for then, now in _MOVED.items():
            if isinstance(name, str) and name.startswith(then):
                return now + name.removeprefix(then)
        return name

    names = (
        {"wrappers": list(map(moved, kwargs["wrappers"]))}
        if isinstance(kwargs.get("wrappers"), list)
        else {}
    )
    return (
        kwargs | names | ({"dialogue": moved(kwargs["dialogue"])} if "dialogue" in kwargs else {})
    )
