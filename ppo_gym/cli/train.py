"""`ppo-gym train`, and a help page for each kind of task."""

from ppo_gym.api.resolve import resolve
from ppo_gym.cli.flags import ConfigFile, Group, parse
from ppo_gym.cli.topics import by_topic
from ppo_gym.config.envs import TextEnvSettings
from ppo_gym.config.fields import Values
from ppo_gym.config.layers import given_settings
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.config.spec import FLAGS, FOR_CONTROL, FOR_TEXT, SHARED, LaunchSettings
from ppo_gym.envs.factory import find_spec
from ppo_gym.envs.registration import is_text_env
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

_SHARED = (ConfigFile, *SHARED)


def run(args: list[str]) -> None:
    groups = [Group("train", kind) for kind in (*_SHARED, *FOR_CONTROL, *FOR_TEXT)]
    typed = parse("train", args, "", groups, ["env_id"], help_is_a_flag=True)
    if "seed" in typed:
        typed["seed"], typed["env_id"] = _seeds_and_env(typed["seed"], typed["env_id"])
    if typed["env_id"] is None:
        del typed["env_id"]
    if typed.pop("help"):
        _show_help(typed)
    given = given_settings(typed, FLAGS)

    from ppo_gym.api.make import SeedRuns

    SeedRuns(given).train()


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
    """With an env: the flags of its kind, and the spec that this command would train. Exits."""
    spec, note = None, "Put its id before --help to see its flags and defaults."
    try:
        given = given_settings(typed, FLAGS)
        if "env_id" in given or given.get("tasks"):
            spec = resolve(given | {"seed": [*given.get("seed", ()), PPOConfig.seed][0]})
    except InputError as error:
        note = f"These are the plain defaults, because the command would be refused: {error}"
    if spec is None:
        env, kinds, defaults = "any Gymnasium env", [*FOR_TEXT, *FOR_CONTROL], None
        examples = _CONTROL_EXAMPLES.format(env="CartPole-v1")
        examples += "\n" + _TEXT_EXAMPLES.format(env="ppo_gym/Text-v0", sources=_OWN_SOURCES)
    else:
        env, note = given.get("env_id", "ENV_ID"), "Each default is what this command would get."
        defaults = LaunchSettings.defaults() | spec.flags() | {"env_id": None}
        kinds, examples = [*FOR_CONTROL], _CONTROL_EXAMPLES.format(env=env)
        if isinstance(spec.env, TextEnvSettings):
            kinds = [*FOR_TEXT]
            examples = _TEXT_EXAMPLES.format(env=env, sources=_sources_needed(env))
    description = _DESCRIPTION.format(env=env, defaults=note, examples=examples)
    parse(
        "train",
        ["--help"],
        description,
        by_topic([*_SHARED, *kinds]),
        ["env_id"],
        defaults=defaults,
    )


def _sources_needed(env_id: str) -> str:
    if env_id == "ENV_ID":  # of a mix
        return _OWN_SOURCES
    registered = find_spec(env_id)
    if not is_text_env(registered):
        return " --model MODEL"
    if "tokenizer" in registered.kwargs:
        return ""
    return " --task TASK --model MODEL" if registered.kwargs else _OWN_SOURCES
