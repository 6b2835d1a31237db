"""`ppo-gym train`, and a help page for each kind of task."""

from contextlib import suppress

from gymnasium.envs.registration import EnvSpec

from ppo_gym.cli.flags import ConfigFile, Group, parse
from ppo_gym.config import presets
from ppo_gym.config.agents import LanguageSettings, MLPSettings
from ppo_gym.config.envs import TextSettings
from ppo_gym.config.fields import Values
from ppo_gym.config.ppo import PPOConfig, merge_layers
from ppo_gym.config.recipes import RECIPES
from ppo_gym.config.spec import EnvSettings, RunSettings, TextSources, gather_settings
from ppo_gym.envs.control.families import preset_for
from ppo_gym.envs.factory import find_spec, is_text_env
from ppo_gym.errors import InputError

_DESCRIPTION = """\
Train an agent on {env}. {defaults}

examples:
{examples}

Where a flag's help speaks of None, it takes that word."""
_CONTROL_EXAMPLES = """\
  ppo-gym train {env} --total-timesteps 1e5 --run-dir runs/a
  ppo-gym train {env} --seed 1 2 3 --jobs 2 --config settings.toml
  ppo-gym train {env} --init-from runs/a --learning-rate 1e-4
  ppo-gym train {env} --model MODEL --help    (a language model plays it)"""
_TEXT_EXAMPLES = """\
  ppo-gym train {env}{sources} --run-dir runs/a
  ppo-gym train {env}{sources} --lora-rank 8 --advantage grpo
  ppo-gym train {env} --config settings.toml --log-to csv"""
_OWN_SOURCES = " --model MODEL --prompts qa.csv --reward check.py:score"


def run(args: list[str]) -> None:
    groups = [*_shared({}), *_for_control({}), *_for_text({})]
    typed = _tidied(parse("train", args, "", groups, ["env_id"], help_is_a_flag=True))
    if typed.pop("help"):
        _show_help(typed)
    given = gather_settings(typed)

    from ppo_gym.api.make import SeedRuns

    SeedRuns(given).train()


def _tidied(typed: Values) -> Values:
    """From the words of a command line to the keywords of `make`."""
    if "seed" in typed:
        typed["seed"], typed["env_id"] = _seeds_and_env(typed["seed"], typed["env_id"])
    if typed["env_id"] is None:
        del typed["env_id"]
    return unescape_stop_strings(typed)


def unescape_stop_strings(typed: Values) -> Values:
    if "stop_strings" in typed:  # a shell hands over \n as two characters
        typed["stop_strings"] = [stop.replace("\\n", "\n") for stop in typed["stop_strings"]]
    return typed


def _seeds_and_env(
    uses: list[tuple[int | str, ...]], env_id: str | None
) -> tuple[list[int | str], str | None]:
    """The last `--seed` counts. It takes every word up to the next flag, and so the env's id too
    in `--seed 1 2 CartPole-v1`."""
    for words in uses:
        if env_id is None and words and isinstance(words[-1], str):
            env_id = words[-1]
    return [word for word in uses[-1] if word != env_id], env_id


def _show_help(typed: Values) -> None:
    """With an env, its kind's flags and its own defaults. Exits."""
    spec = None
    with suppress(InputError):
        spec = find_spec(typed["env_id"]) if "env_id" in typed else None
    if spec is None:
        env, note = "any Gymnasium env", "Put its id before --help to see its flags and defaults."
        examples = [
            _CONTROL_EXAMPLES.format(env="CartPole-v1"),
            _TEXT_EXAMPLES.format(env="ppo_gym/Text-v0", sources=_OWN_SOURCES),
        ]
        groups = [*_shared({}), *_for_control({}), *_for_text({})]
    else:
        env, is_text = typed["env_id"], is_text_env(spec) or "model" in typed
        usual = preset_for(spec.id) or ("none" if is_text else "discrete")
        if is_text and not is_text_env(spec):
            usual = "few-replies"
        name = typed.get("preset") or usual
        note = "" if name == "none" else f'The defaults are those of the preset "{name}".'
        if name == "discrete":
            note += ' An env with Box actions takes "continuous".'
        preset = presets.preset(name)
        if typed.get("recurrent") and "preset" not in typed:
            preset = presets.with_memory(preset)
        recipe = RECIPES.get(typed.get("recipe", ""), {})
        defaults = preset.agent | {"num_envs": presets.usual_num_envs(preset, is_text)}
        if is_text:
            of_agent = LanguageSettings(**LanguageSettings.among(defaults)).ppo_defaults()
            defaults |= spec.kwargs | merge_layers([of_agent, preset.config.given(), recipe])
            sources = _sources_needed(spec)
            examples = [_TEXT_EXAMPLES.format(env=env, sources=sources)]
            groups = [*_shared(defaults), *_for_text(defaults)]
        else:
            defaults |= merge_layers([preset.config.given(), recipe])
            examples = [_CONTROL_EXAMPLES.format(env=env)]
            groups = [*_shared(defaults), *_for_control(defaults)]
    description = _DESCRIPTION.format(env=env, defaults=note, examples="\n".join(examples))
    parse("train", ["--help"], description, groups, ["env_id"])


def _sources_needed(spec: EnvSpec) -> str:
    if not is_text_env(spec):
        return " --model MODEL"
    if "tokenizer" in spec.kwargs:
        return ""
    return " --task TASK --model MODEL" if spec.kwargs else _OWN_SOURCES


def _shared(defaults: Values) -> list[Group]:
    return [
        Group("file", ConfigFile, defaults=None),
        Group("run", RunSettings, defaults=defaults, repeated={"seed": tuple[int | str, ...]}),
        Group("PPO", PPOConfig, defaults=defaults),
    ]


def _for_control(defaults: Values) -> list[Group]:
    return [
        Group("control env", EnvSettings, repeated={"wrap": str}),
        Group("network", MLPSettings, defaults=defaults),
    ]


def _for_text(defaults: Values) -> list[Group]:
    return [
        Group("text task", TextSources, defaults=defaults, repeated={"reward": str, "tools": str}),
        Group("text episode", TextSettings, defaults=defaults),
        Group("language model", LanguageSettings, defaults=defaults),
    ]
