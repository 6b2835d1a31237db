"""The text envs' settings, free of transformers so that the command line can read them quickly."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from ppo_gym.config.fields import Settings, setting
from ppo_gym.errors import InputError, name_and_flag


@dataclass(frozen=True, kw_only=True)
class TextSettings(Settings):
    """The rules of a text episode."""

    prompt_column: str = "prompt"
    """The column that holds the prompts, if it has none of the usual names. Every other column
    reaches the reward."""
    encoding: str | None = None
    """Of the data's text files, such as cp1251 or shift_jis. None detects it."""
    max_prompt_tokens: int = setting(512, at_least=1)
    """A longer prompt loses its oldest turns, and then its beginning. The default shrinks to fit
    a model with a short context."""
    chat_template: bool = True
    """Put prompts in the tokenizer's chat template, if it has one."""
    chat_template_kwargs: dict | None = None
    """Keywords for the chat template, as in enable_thinking=false."""
    system_prompt: str | None = None
    """For the prompts that have none of their own."""

    max_new_tokens: int = setting(64, at_least=1)
    """A reply ends after this many tokens, if nothing ended it sooner."""
    end_tokens: tuple[int, ...] | None = setting(None, at_least=0)
    """Token ids that end a reply. None takes those of the tokenizer, its chat template and the
    generation config."""
    stop_strings: tuple[str, ...] = ()
    """Text that ends a reply. The reward does not see it."""
    keep_special_tokens: bool = False
    """Rewards and dialogues also get the special tokens that open or end a turn, if the model
    writes them inside a reply. Markup such as <answer> always stays."""
    response_template: str | dict | None = None
    """For tool calls in a format that is not known: a response template of transformers, or a
    JSON file of one."""

    reward_weights: tuple[float, ...] | None = None
    """One for each reward. None gives each the weight 1."""
    clip_reward: float | None = setting(None, above=0)
    """Clip the weighted sum of the rewards to plus or minus this."""
    length_penalty: float = setting(0.0, at_least=0)
    """Taken from the score for each token of a reply."""
    no_end_penalty: float = setting(0.0, at_least=0)
    """Taken from the score for a reply that ran out of tokens."""
    overlong_share: float = setting(0.0, at_least=0, at_most=1)
    """DAPO's penalty: it rises from 0 to 1 over this last share of max_new_tokens."""
    reward_workers: int = setting(1, at_least=1)
    """Share the replies among this many calls of a reward function, side by side. For a
    function that waits on a server or a subprocess."""
    reward_device: str | None = None
    """The torch device of reward models. None takes the agent's."""
    fast_paths: bool = True
    """Give reward models faster layers that compute the same. Without, they stay as transformers
    loads them."""

    choices: tuple[str, ...] = ()
    """The only replies that the model may give. For a Gymnasium env, the names of its actions."""

    task: str | None = None
    """Which env of a suite to play, such as leg_counting."""
    env_kwargs: dict | None = None
    """Arguments for that env or for a dialogue's class, as in max_animals=3."""
    wording: str | Callable | None = None
    """For a Gymnasium env: file.py:function, which turns an observation into text."""
    trust_code: bool = False
    """Allow a task whose scorer runs the model's answer as Python."""

    history: bool = True
    """In a dialogue: show the earlier turns. Without, the model reads only the newest answer."""
    turn_gamma: float = setting(1.0, at_least=0, at_most=1)
    """The discount from one turn to the next. gamma discounts from token to token."""
    max_turns: int = setting(4, at_least=1)
    """With a dialogue or tools: the most replies in an episode. A game has its own default."""
    max_episode_tokens: int | None = setting(None, at_least=1)
    """With those: the most tokens after the prompt, replies and answers together. None
    allows 128 for each answer."""
    dialogue_workers: int = setting(32, at_least=1)
    """In a dialogue: how many envs answer side by side. 1 uses no threads. Plain tools run one
    at a time unless you set it."""

    call_timeout: float | None = setting(None, above=0)
    """Seconds that one call of a reward, a dialogue or a tool may take. None waits for ever."""
    call_retries: int = setting(0, at_least=0)
    """How often such a call is tried again after it raised or ran out of time."""
    on_call_failure: Literal["stop", "skip"] = "stop"
    """When its last try has failed: save and stop, or leave its episodes out of the update."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if "" in self.stop_strings:
            raise InputError(f"{name_and_flag('stop_strings')} has an empty string. Remove it.")


class TextKeywords(TypedDict, total=False):
    """`TextSettings` as keywords, so that editors and type checkers know them."""

    prompt_column: str
    encoding: str | None
    max_prompt_tokens: int
    chat_template: bool
    chat_template_kwargs: dict | None
    system_prompt: str | None
    max_new_tokens: int
    end_tokens: Sequence[int] | None
    stop_strings: Sequence[str]
    keep_special_tokens: bool
    response_template: str | dict | None
    reward_weights: Sequence[float] | None
    clip_reward: float | None
    length_penalty: float
    no_end_penalty: float
    overlong_share: float
    reward_workers: int
    reward_device: str | None
    fast_paths: bool
    choices: Sequence[str]
    task: str | None
    env_kwargs: dict | None
    wording: str | Callable | None
    trust_code: bool
    history: bool
    turn_gamma: float
    max_turns: int
    max_episode_tokens: int | None
    dialogue_workers: int
    call_timeout: float | None
    call_retries: int
    on_call_failure: Literal["stop", "skip"]
