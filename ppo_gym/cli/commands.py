"""The commands that take a run or a model. Each parses its flags, calls `api/`, and prints."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import ppo_gym
from ppo_gym.cli.flags import REQUIRED, Group, parse
from ppo_gym.config.agents import LanguageSettings, SamplingSettings
from ppo_gym.config.envs import ControlEnvSettings, EnvSettings, TextSettings
from ppo_gym.config.fields import Settings, checked, setting
from ppo_gym.config.spec import (
    FOR_CONTROL,
    FOR_TEXT,
    RESUME_FLAGS,
    SHARED,
    LaunchSettings,
    check_may_change,
)
from ppo_gym.config.stages import StageSettings
from ppo_gym.errors import InputError, excerpt
from ppo_gym.escapes import for_json_line, for_terminal

_RESUME = """\
Continue a run from its last whole checkpoint. What is left out stays as the run had it, and a \
change to its budget or its learning is recorded. A new budget counts from the run's start.

examples:
  ppo-gym resume runs/a
  ppo-gym resume runs/a --total-timesteps 2e5 --learning-rate 1e-4
  ppo-gym resume runs/a --env-kwargs api_key=$KEY"""


@dataclass(frozen=True, kw_only=True)
class _ResumeFlags(Settings):
    run_dir: Path = setting(REQUIRED, metavar="RUN_DIR")
    """The folder that training printed, or one with a run for each seed."""
    jobs: int = 1
    """For a folder of seeds: resume this many side by side."""
    trust_code: bool = False
    """Run the code that the run or its task names, and read files that may not be its own."""


def resume(args: list[str]) -> None:
    kinds = {
        "budget": lambda x: x.resume == "budget",
        "learning": lambda x: x.resume == "tunable",
        "running": lambda x: x.resume == "incidental",
        "secrets, which a run does not store": lambda x: x.may_hold_secret,
    }
    groups = [Group("resume", _ResumeFlags)]
    for title, only in kinds.items():
        groups += [Group(title, x, only) for x in (*SHARED, *FOR_CONTROL, *FOR_TEXT, StageSettings)]
    typed = parse(
        "resume", args, _RESUME, groups, ["run_dir"], defaults={}, explain_unknown=_explain
    )
    ppo_gym.resume(**typed)


def _explain(name: str) -> None:
    if name in RESUME_FLAGS:
        check_may_change(name)


_EVALUATE = """\
Play held-out episodes with a run's checkpoint, or with any model. The run is not changed.

examples:
  ppo-gym eval runs/a --episodes 1000
  ppo-gym eval runs/a --against start --samples 8 --json
  ppo-gym eval runs/a --prompts new.csv --replies replies.jsonl
  ppo-gym eval ppo_gym/Text-v0 --model MODEL --prompts qa.csv --reward check.py:score"""


@dataclass(frozen=True, kw_only=True)
class _EvaluateFlags(Settings):
    run_dir: Path = setting(REQUIRED, metavar="RUN_DIR")
    """The folder that training printed or, with --model, the id of an env."""
    checkpoint: str = "last"
    """last, best (by evaluation), start, or the number of an iteration."""
    episodes: int | None = None
    """How many to play. None takes the run's eval_episodes, or each of --prompts."""
    seed: int = 0
    """0 plays the episodes of the run's own summary, and any other number fresh ones."""
    deterministic: bool = False
    """Take the most likely action instead of sampling. Left out, it does as the run did."""
    samples: int = 1
    """Play each this many times, for pass@k and the best of k."""
    success_at: float = 1.0
    """The score that counts as a pass, where the env does not say."""
    against: str | None = setting(None, metavar="CHECKPOINT_RUN_OR_MODEL")
    """Play this too, from the same starts, and give the difference: a checkpoint, a run or a
    model."""
    json: bool = False
    """Print one line of JSON."""
    replies: Path | None = setting(None, metavar="FILE")
    """Keep every episode in this .jsonl file."""
    video: Path | None = setting(None, metavar="FILE")
    """Film one more episode, to this .gif or .mp4 file."""
    agent: str | None = setting(None, metavar="FILE:CLASS")
    """The class of the run's agent, if a script built that."""
    device: str = setting("auto", metavar="DEVICE")
    """A torch device."""
    trust_code: bool = False
    """Run the code that the run or its task names, and read files that may not be its own."""


def evaluate(args: list[str]) -> None:
    groups = [
        Group("evaluation", _EvaluateFlags),
        Group("model", LanguageSettings, lambda x: x.name in ("model", "revision")),
        Group("text task: for a run, only its prompts and env_kwargs", TextSettings),
        Group(
            "a run's wrappers, if they hold a secret",
            ControlEnvSettings,
            lambda x: x.name == "wrap",
        ),
        Group("game", LaunchSettings, lambda x: x.name == "opponent"),
        Group("sampling, for an env's id", SamplingSettings),
        Group("speed, for an env's id", EnvSettings, lambda x: x.name == "num_envs"),
    ]
    typed = parse("eval", args, _EVALUATE, groups, ["run_dir"], defaults=_EvaluateFlags.defaults())
    as_json, success_at = (
        typed.pop("json", False),
        typed.pop("success_at", _EvaluateFlags.success_at),
    )
    checked("success_at", success_at, float)
    evaluation = ppo_gym.evaluate(**typed)

    from ppo_gym.analysis import verdict
    from ppo_gym.training.console import summary

    if as_json:
        print(for_json_line(verdict.as_json(evaluation, success_at)), end="")
        return
    name = "start" if typed.get("checkpoint") == "start" else "trained"
    name = "model" if "model" in typed else name
    sides = {name: evaluation} | ({"against": evaluation.against} if evaluation.against else {})
    print(summary(sides).lstrip(), *verdict.lines(evaluation, success_at), sep="\n")
    if typed.get("video"):
        print(f"Filmed one episode to {typed['video']}")


_CHAT = """\
Talk to a language model, a line at a time. A run replies as it did in training, with its system \
prompt, stops, temperature and tools. /clear forgets the conversation, and Ctrl-D ends it."""


@dataclass(frozen=True, kw_only=True)
class _ChatFlags(Settings):
    source: str = setting(REQUIRED, metavar="RUN_DIR_OR_MODEL")
    """A run's folder, or a model: a name on huggingface.co, or a folder."""
    checkpoint: str = "last"
    """Of a run: last, best (by evaluation), start, or the number of an iteration."""
    system_prompt: str | None = None
    """In place of the run's."""
    max_new_tokens: int | None = None
    """The longest reply. None takes the run's, or 256."""
    deterministic: bool = False
    """Take the most likely token instead of sampling."""
    device: str = setting("auto", metavar="DEVICE")
    """A torch device."""
    trust_code: bool = False
    """Import the agent that the run names, and its tools, which the model may then call."""


def chat(args: list[str]) -> None:
    typed = parse("chat", args, _CHAT, [Group("chat", _ChatFlags)], ["source"])

    from ppo_gym.api.chat import ChatSession

    session = ChatSession(**typed)
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip() == "/clear":
            session.clear()
        elif line.strip():
            print(for_terminal(session.say(line)), flush=True)


_EXPORT = """\
Write a trained language model as a plain transformers folder with a model card, or a control \
policy as one file that runs without ppo-gym."""


@dataclass(frozen=True, kw_only=True)
class _ExportFlags(Settings):
    run_dir: Path = setting(REQUIRED, metavar="RUN_DIR")
    """The folder that training printed."""
    out_dir: Path = setting(REQUIRED, metavar="OUT_DIR")
    """A new or empty folder or, for a control run, a new .onnx or .pt2 file."""
    checkpoint: str = "last"
    """last, best (by evaluation), or the number of an iteration."""
    adapter: bool = False
    """Write a LoRA run's adapter alone, for peft to load, instead of merging it in."""
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """Of the weights. The last two take half the space."""
    agent: str | None = setting(None, metavar="FILE:CLASS")
    """The class of the run's agent, if a script built that."""
    trust_code: bool = False
    """Import the agent that the run names."""


def export(args: list[str]) -> None:
    typed = parse("export", args, _EXPORT, [Group("export", _ExportFlags)], ["run_dir", "out_dir"])
    print(ppo_gym.export(**typed))


_COMPARE = "Compare runs, ours or CleanRL's. Those that differ only in seed form a group."


@dataclass(frozen=True, kw_only=True)
class _CompareFlags(Settings):
    run_dirs: tuple[Path, ...] = setting(REQUIRED, metavar="RUN_DIR...")
    """Runs, or folders of runs."""
    threshold: float | None = None
    """Time how long the training return takes to reach this. None takes each env's own mark of
    "solved", or else nine tenths of the best gain."""
    csv: Path | None = setting(None, metavar="FILE")
    """Write the table to this .csv file too."""
    plot: Path | None = setting(None, metavar="FILE")
    """Draw the curves to this .png, .svg or .pdf file."""
    ranges: tuple[str, ...] = setting((), metavar="ENV_ID=LOW,HIGH...")
    """Over several envs: the returns that count as 0 and as 1, as in CartPole-v1=20,500. Left out,
    they are the lowest and the highest among the runs."""


def compare(args: list[str]) -> None:
    typed = parse("compare", args, _COMPARE, [Group("comparison", _CompareFlags)], ["run_dirs"])
    ranges = dict(map(_range, typed.pop("ranges", ())))
    print(ppo_gym.compare(**typed, ranges=ranges))


def _range(word: str) -> tuple[str, tuple[float, float]]:
    env, _, numbers = word.rpartition("=")
    try:
        low, high = map(float, numbers.split(","))
    except ValueError:
        raise InputError(f"--ranges takes ENV_ID=LOW,HIGH, not {excerpt(word)}.") from None
    return env, (low, high)
