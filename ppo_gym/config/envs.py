"""The settings of a run's envs: those of control, and those of text."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from ppo_gym.config.fields import Settings, Values, overridable, setting
from ppo_gym.data.options import DATA_VERSION
from ppo_gym.errors import InputError, name_and_flag

WEIGHT = "weight"  # of a task in a mix

# Gymnasium's names for them.
_VECTORIZATION_MODES = {"native": "vector_entry_point", "sync": "sync", "async": "async"}
_AUTORESET_MODES = {"next-step": "NextStep", "same-step": "SameStep", "disabled": "Disabled"}


@dataclass(frozen=True, kw_only=True)
class EnvSettings(Settings):
    """Which envs, and how many."""

    env_id: Any = setting(None, flag_type=str | None, metavar="ENV_ID")
    """A Gymnasium id, or module:Id or file.py:Id to import what registers it, or file.py:Name for
    a class or a function that makes the env. One that takes num_envs makes a vector env."""
    num_envs: int = setting(4, at_least=1)
    """Environments that are stepped together."""
    num_eval_envs: int = setting(0, at_least=0, resume="implied", is_flag=False)
    """Those that play the held-out episodes."""
    tasks: dict | None = setting(None, names="path")
    """In place of one env, a mix: by name, each task's env_id, its weight and other settings of
    its env. In a config file, each is a section such as [tasks.sums]."""

    def by_task(self) -> dict[str, Self]:
        """Of a mix. Trust is the whole run's."""
        shared = {k: x for k, x in vars(self).items() if k in ("num_envs", "trust_code")}
        return {
            name: self.of({key: x for key, x in values.items() if key != WEIGHT} | shared)
            for name, values in (self.tasks or {}).items()
        }

    def changed(self, changes: Values) -> Self:
        """In each task of a mix too."""
        tasks = self.tasks and {name: values | changes for name, values in self.tasks.items()}
        return replace(self, **changes, tasks=tasks)


@dataclass(frozen=True, kw_only=True)
class ControlEnvSettings(EnvSettings):
    """How the envs of a control task are made."""

    env_kwargs: dict | None = setting(None, may_hold_secret=True)
    """Arguments for the env, as in g=3.7 max_episode_steps=100. A value is a Python or JSON
    literal, or else text."""
    wrap: tuple[str, ...] = setting((), may_hold_secret=True, repeats=True, metavar="WRAPPER")
    """A wrapper for each env, as module:Wrapper or file.py:Wrapper, with any arguments in brackets:
    "gymnasium.wrappers:FrameStackObservation(4)". Repeat it for more, the innermost first. "none"
    stands for no wrapper. Those that the env needs, as for its mask, are added outside yours."""
    vectorization_mode: Literal["native", "sync", "async"] | None = None
    """The env's own batched version, copies in this process, or a process for each. None takes
    native where there is one that will do, and else sync."""
    autoreset_mode: Literal["next-step", "same-step", "disabled"] | None = None
    """When a sync or async env restarts. What is learned from is the same in all three."""

    def for_make_vec(self) -> Values:
        """The keywords of `gymnasium.make_vec`, with the wrappers by name."""
        kwargs = dict(self.env_kwargs or {})
        if self.wrap:
            kwargs["wrappers"] = list(self.wrap)
        if self.vectorization_mode:
            kwargs["vectorization_mode"] = _VECTORIZATION_MODES[self.vectorization_mode]
        if self.autoreset_mode:
            mode = {"autoreset_mode": _AUTORESET_MODES[self.autoreset_mode]}
            kwargs["vector_kwargs"] = kwargs.get("vector_kwargs", {}) | mode
        return kwargs


def from_make_vec(kwargs: Values) -> Values:
    """The `ControlEnvSettings` that give these keywords, which are plain JSON."""
    own = dict(kwargs)
    mode = own.pop("vectorization_mode", None)
    ours = {theirs: name for name, theirs in _VECTORIZATION_MODES.items()}
    settings: Values = {"vectorization_mode": ours.get(mode)}
    for name, theirs in _AUTORESET_MODES.items():
        if own.get("vector_kwargs") == {"autoreset_mode": theirs}:
            settings["autoreset_mode"] = name
            del own["vector_kwargs"]
    wrappers = own.pop("wrappers", ())
    return settings | {"wrap": wrappers, "env_kwargs": own or None}


@dataclass(frozen=True, kw_only=True)
class ChatSettings(Settings):
    """How a model is prompted, and where its replies end. A chat with a run keeps these."""

    chat_template: bool = setting(True, resume="implied")
    """Put prompts in the tokenizer's chat template, if it has one."""
    chat_template_kwargs: dict | None = setting(None, verbatim=True)
    """Keywords for the chat template, as in enable_thinking=false."""
    system_prompt: str | None = setting(None, verbatim=True)
    """For the prompts that have none of their own."""
    max_new_tokens: int | None = setting(None, at_least=1, resume="tunable")
    """A reply ends after this many tokens, and is scored as it is. None gives it 1,024 or what the
    context leaves, and leaves out an episode that needs more."""
    end_tokens: tuple[int, ...] | None = setting(None, at_least=0, resume="implied")
    """Token ids that end a reply. None takes those of the tokenizer, its chat template and the
    generation config."""
    stop_strings: tuple[str, ...] = setting((), verbatim=True)
    """Text that ends a reply. The reward does not see it."""
    keep_special_tokens: bool = False
    """Rewards and dialogues also get the special tokens that open or end a turn, if the model
    writes them inside a reply. Markup such as <answer> always stays."""
    choices: tuple[str, ...] = setting((), verbatim=True)
    """The only replies that the model may give. For a Gymnasium env, the names of its actions."""

    tools: Any = setting(
        None, flag_type=tuple[str, ...], repeats=True, names="code", metavar="FILE:FUNCTION"
    )
    """A function that the model may call, as file.py:function. Repeat it for more."""
    mcp: tuple[str, ...] = setting((), may_hold_secret=True, repeats=True, metavar="COMMAND_OR_URL")
    """An MCP server whose tools the model may call: its URL, or a command that serves it on stdio.
    Repeat it for more."""
    response_template: Any = setting(
        None, flag_type=str | None, names="path", metavar="FILE", verbatim=True, needs="tools"
    )
    """For tool calls in a format that is not known: a response template of transformers, or a
    JSON file of one."""
    max_turns: int | None = overridable(
        None, at_least=1, resume="tunable", needs="a dialogue or tools"
    )
    """With a dialogue or tools: the most replies in an episode. Left out, it is a game's own
    number, or else the episode is played to its end."""
    call_timeout: float | None = setting(None, above=0, resume="incidental")
    """Seconds that one call of a reward, a dialogue or a tool may take. None waits for ever."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if "" in self.stop_strings:
            raise InputError(f"{name_and_flag('stop_strings')} has an empty string. Remove it.")


@dataclass(frozen=True, kw_only=True)
class TextSettings(ChatSettings):
    """What a text task is made of, and the rules of its episodes."""

    tokenizer: Any = setting(None, flag_type=str | None, names="path", is_flag=False)
    """A name, a folder or a tokenizer."""
    prompts: Any = setting(None, flag_type=str | None, names="data", metavar="FILE", verbatim=True)
    """A .txt, .jsonl, .json, .csv, .tsv, .xlsx or .parquet file, a pattern or a folder of such
    files, or a dataset on huggingface.co as OWNER/NAME#SPLIT."""
    eval_prompts: Any = setting(
        None,
        flag_type=float | str,
        names="data",
        metavar="SHARE_OR_FILE",
        verbatim=True,
        needs="prompts",
    )
    """Held-out prompts: a share or a count of --prompts, or a file. 0 skips evaluation. Left out, a
    command or make holds out a tenth."""
    prompt_column: str = setting("prompt", needs="prompts")
    """The column that holds the prompts, if it has none of the usual names. Every other column
    reaches the reward."""
    encoding: str | None = setting(None, needs="prompts", metavar="NAME")
    """Of the data's text files, such as cp1251 or shift_jis. None detects it."""
    data_version: int = setting(DATA_VERSION, resume="implied", is_flag=False)
    """Of the rules that read and split the prompts. A stored run has its own in `config.json`."""
    max_prompt_tokens: int | None = setting(None, at_least=1, resume="tunable")
    """A longer prompt loses its oldest turns, and then its beginning. None cuts none, and leaves
    out one that the model cannot read."""

    reward: Any = setting(
        None, flag_type=tuple[str, ...], repeats=True, names="code", metavar="REWARD"
    )
    """file.py:function, module:function, or a classifier as NAME or NAME#LABEL. Repeat it to add
    rewards up. It replaces the env's own."""
    needs_reward: bool = setting(True, resume="implied", is_flag=False)
    """False allows prompts that nothing scores, as in distillation."""
    reward_weights: tuple[float, ...] | None = setting(None, needs="a reward")
    """One for each reward. None gives each the weight 1."""
    clip_reward: float | None = setting(None, above=0, needs="a reward")
    """Clip the weighted sum of the rewards to plus or minus this."""
    length_penalty: float = setting(0.0, at_least=0)
    """Taken from the score for each token of a reply."""
    no_end_penalty: float = setting(0.0, at_least=0)
    """Taken from the score for a reply that ran out of tokens."""
    overlong_share: float = setting(0.0, at_least=0, at_most=1)
    """DAPO's penalty: it rises from 0 to 1 over this last share of max_new_tokens."""
    reward_workers: int = setting(1, at_least=1, needs="a reward")
    """Share the replies among this many calls of a reward function, side by side. For a
    function that waits on a server or a subprocess."""
    reward_device: str | None = setting(None, resume="incidental", needs="a reward")
    """The torch device of reward models. None takes the agent's."""
    fast_paths: bool = setting(True, resume="incidental")
    """Give reward models faster layers that compute the same. Without, they stay as transformers
    loads them."""

    dialogue: Any = setting(None, flag_type=str | None, names="code", metavar="FILE:CLASS")
    """A class with start and respond, as file.py:Class. With --prompts, each one gets a row."""
    program: Any = setting(None, flag_type=str | None, names="code", metavar="FILE:FUNCTION")
    """Code that talks to an OpenAI client, as file.py:function. It gets base_url, api_key and the
    columns of a row that it names, and returns the reward."""
    environment_factory: Any = setting(
        None, flag_type=str | None, names="code", metavar="FILE:CLASS"
    )
    """A class whose methods are tools, as file.py:Class. Instances are reset for each episode."""
    task: str | None = setting(None, may_hold_secret=True, needs="a dialogue")
    """Which env of a suite to play, such as leg_counting, or the URL of an OpenEnv server."""
    env_kwargs: dict | None = setting(None, may_hold_secret=True, needs="a dialogue")
    """Arguments for that env or for a dialogue's class, as in max_animals=3."""
    wording: Any = setting(
        None, flag_type=str | None, names="code", metavar="FILE:FUNCTION", needs="a dialogue"
    )
    """For a Gymnasium env: file.py:function, which turns an observation into text."""
    trust_code: bool = setting(False, resume="implied")
    """Allow a task whose scorer runs the model's answer as Python."""

    history: bool = overridable(True)
    """In a dialogue: show the earlier turns. Without, the model reads only the newest answer. Left
    out, it is on, except for a Gymnasium env with Discrete actions."""
    turn_gamma: float = setting(1.0, at_least=0, at_most=1, needs="a dialogue or tools")
    """The task's own discount from one turn to the next, on top of gamma."""
    max_episode_tokens: int | None = setting(
        None, at_least=1, resume="tunable", needs="a dialogue or tools"
    )
    """With those: the most tokens after the prompt, replies and answers together. None allows what
    the model can read, and leaves out an episode that needs more."""
    dialogue_workers: int | None = setting(
        None, at_least=1, resume="incidental", needs="a dialogue or tools"
    )
    """How many envs answer side by side. 1 uses no threads. None takes 32 for dialogues, and runs
    plain tools one at a time."""
    call_retries: int | None = setting(None, at_least=0, resume="incidental")
    """How often a call that has failed is tried again. None takes 3 for a service that is down or
    overloaded, and else 0."""
    on_call_failure: Literal["stop", "skip"] = setting("stop", resume="incidental")
    """When its last try has failed: save and stop, or leave its episodes out of the update."""

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.mcp or self.environment_factory)

    @property
    def has_turns(self) -> bool:
        return self.has_tools or self.makes_prompts

    @property
    def has_reward(self) -> bool:
        return self.reward is not None and self.reward not in ([], (), {})

    @property
    def makes_prompts(self) -> bool:
        return self.dialogue is not None or bool(self.program or self.environment_factory)

    @property
    def holds_out(self) -> bool:
        """Whether there are episodes to evaluate on. A data frame has no truth value to ask for."""
        is_nothing = isinstance(self.eval_prompts, float | None) and not self.eval_prompts
        return self.prompts is None or not is_nothing


@dataclass(frozen=True, kw_only=True)
class TextEnvSettings(TextSettings, EnvSettings):
    """How the envs of a text task are made."""

    def for_make_vec(self) -> Values:
        return TextSettings.among(self.given())


def of_task(env: EnvSettings) -> Values:
    """What a mix keeps of one task's settings."""
    shared = ("num_envs", "num_eval_envs", "tasks", "trust_code")
    return {name: value for name, value in env.given().items() if name not in shared}
