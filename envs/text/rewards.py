"""Calls reward functions by keyword, as TRL does, and adds up what they give."""

import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Protocol, runtime_checkable

import numpy as np

from ppo_gym.config.envs import TextSettings
from ppo_gym.data.chat.messages import Conversation
from ppo_gym.data.columns import Columns, normalized_name, same_name
from ppo_gym.envs import user_code
from ppo_gym.envs.text.calls import Call, Caller, Failure
from ppo_gym.envs.text.classifier import ClassifierReward
from ppo_gym.envs.user_code import name_of
from ppo_gym.errors import InputError, InputWarning, brief, excerpt

RewardFunction = Callable[..., object]
# A function, `file.py:function`, or a classifier as `NAME` or `NAME#LABEL`.
RewardSource = RewardFunction | str | os.PathLike
RewardSources = RewardSource | Sequence[RewardSource] | Mapping[str, RewardSource]

_LARGEST_FLOAT32 = 3.4e38
_PER_REPLY = ("prompts", "completions", "completion_ids", "conversations")
GROUP_IDS = "group_ids"
_STAND_INS = ("trainer_state", "log_metric", "log_extra")


@dataclass
class TrainerState:
    """Stands in for TRL's. The steps are iterations."""

    global_step: int = 0
    max_steps: int = 1


@dataclass
class Score:
    """Of one reply. `total` is None if no reward scored it, or if the call of one failed."""

    total: float | None = None
    has_failed: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    extra: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Job:
    """One call of one reward function, on all of the replies or on a worker's share of them."""

    name: str
    columns: Columns
    scores: list[Score]  # of those replies, to be filled in


class Rewards:
    """One reward, a list of them, or a dict of them by name."""

    def __init__(
        self,
        sources: RewardSources,
        own: Mapping[str, RewardFunction],
        settings: TextSettings,
        caller: Caller,
    ) -> None:
        """`own` are the rewards of the environments. Each has the weight 1."""
        self.functions = _load_functions(sources, settings)
        weights = settings.reward_weights or (1.0,) * len(self.functions)
        if len(weights) != len(self.functions):
            raise InputError(
                f"There are {len(self.functions)} rewards and {len(weights)} reward_weights "
                "(--reward-weights). Give one weight for each."
            )
        self.state = TrainerState()
        self._weights = dict(zip(self.functions, weights, strict=True))
        self._weights |= dict.fromkeys(own, 1.0)
        self.functions |= own
        self._settings, self._caller = settings, caller
        self._warned = False

    @property
    def models(self) -> list[ClassifierReward]:
        return [x for x in self.functions.values() if isinstance(x, ClassifierReward)]

    def fingerprints(self) -> list[int]:
        """Of the reward models that are folders."""
        return [model.fingerprint for model in self.models if model.fingerprint is not None]

    @property
    def compare_groups(self) -> bool:
        """Whether a function asks for `group_ids` by name."""
        return any(GROUP_IDS in inspect.signature(x).parameters for x in self.functions.values())

    def check_columns(self, names: Sequence[str]) -> set[str]:
        """Refuse now what would fail at the first call. Gives the columns that rewards name."""
        offered = dict.fromkeys([*names, *_PER_REPLY, GROUP_IDS, *_STAND_INS])
        for name, function in self.functions.items():
            accepted_keywords(f'The reward "{name}"', function, offered)
        keys = [key for x in self.functions.values() for key in inspect.signature(x).parameters]
        return {name for name in names if any(same_name(name, key) for key in keys)}

    def check_conversation(self, conversation: Conversation) -> None:
        for model in self.models:
            model.check(conversation)

    def __call__(
        self, columns: Columns, chats: Sequence[Conversation | None], groups: Sequence[int]
    ) -> list[Score]:
        """Replies with the same number in `groups` go to the same call."""
        scores = [Score() for _ in groups]
        numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
        group_ids = [numbers[group] for group in groups]
        conversations = [chat and chat.messages for chat in chats]
        columns = {GROUP_IDS: group_ids, **columns, "conversations": conversations}
        jobs: list[_Job] = []
        for name, function in self.functions.items():
            if isinstance(function, ClassifierReward):  # it batches, and waits for no server
                job = _Job(name, {**columns, "conversations": chats}, scores)  # with their tools
                self._add(job, self._classify(job))
            else:
                jobs += self._shares(name, columns, scores, group_ids)
        results = self._caller.run(list(map(self._call, jobs)), self._settings.reward_workers)
        for job, result in zip(jobs, results, strict=True):
            self._add(job, result)
        for score in scores:
            self._finish(score)
        return scores

    def _shares(
        self, name: str, columns: Columns, scores: list[Score], group_ids: list[int]
    ) -> list[_Job]:
        groups, jobs = np.arange(max(group_ids) + 1), []
        for own in np.array_split(groups, min(self._settings.reward_workers, len(groups))):
            rows = np.flatnonzero(np.isin(group_ids, own)).tolist()
            share: Columns = {key: [cells[row] for row in rows] for key, cells in columns.items()}
            jobs.append(_Job(name, share, [scores[row] for row in rows]))
        return jobs

    def _classify(self, job: _Job) -> object:
        try:
            return self._run(job)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f'The reward model "{job.name}" failed ({brief(error)}).') from error

    def _call(self, job: _Job) -> Call:
        replies = job.columns["completions"]
        is_from_trl = "trl." in str(getattr(self.functions[job.name], "__module__", ""))
        advice = "Make it handle any reply."
        if is_from_trl and isinstance(replies[0], str):
            advice = "It needs prompts that are message lists."
        about = f"on the reply {excerpt(replies[0])}"
        if len(replies) > 1:
            about = f"on {len(replies)} replies, the first being {excerpt(replies[0])}"
        return Call(f'The reward "{job.name}"', partial(self._run, job), about, advice)

    def _run(self, job: _Job) -> object:
        def log_metric(name: str, value: float) -> None:
            for score in job.scores:
                score.metrics[f"logged/{name}"] = float(value)

        def log_extra(column: str, values: Sequence[object]) -> None:
            for score, value in zip(job.scores, values, strict=True):
                score.extra[column] = str(value)

        function = self.functions[job.name]
        offered = {key: _copied(cells) for key, cells in job.columns.items()}
        offered.update(trainer_state=self.state, log_metric=log_metric, log_extra=log_extra)
        return function(**accepted_keywords(job.name, function, offered))

    def _add(self, job: _Job, result: object) -> None:
        if isinstance(result, Failure):
            for score in job.scores:
                score.has_failed = True
            return
        prompts, replies = job.columns["prompts"], job.columns["completions"]
        numbers = checked_scores(job.name, result, prompts, replies)
        for score, number in zip(job.scores, numbers, strict=True):
            if number is not None:
                score.metrics[f"rewards/{job.name}"] = number
                score.total = (score.total or 0.0) + self._weights[job.name] * number

    def _finish(self, score: Score) -> None:
        if score.has_failed:  # the sum of the other rewards would count this one as 0
            score.total = None
            return
        limit = self._settings.clip_reward
        if score.total is not None and limit is not None:
            score.total = min(max(score.total, -limit), limit)
        if score.total is None and not self._warned:
            self._warned = True
            message = "Every reward gave None for a reply. Such replies stay out of the update."
            warnings.warn(message, InputWarning, stacklevel=1)


def _load_functions(sources: RewardSources, settings: TextSettings) -> dict[str, RewardFunction]:
    """By the names under which they are logged."""
    if isinstance(sources, Mapping):
        return {str(name): load_function(source, settings) for name, source in sources.items()}
    if isinstance(sources, str) or not isinstance(sources, Sequence):
        sources = [sources]
    functions: dict[str, RewardFunction] = {}
    for number, source in enumerate(sources, 1):
        function = load_function(source, settings)
        name = name_of(function).strip("<>")  # as in <lambda>
        if name in functions:
            name = f"{name}_{number}"
        functions[name] = function
    return functions


def _copied(value: object) -> object:
    """Lists and dicts anew, so that a reward that edits its arguments cannot edit the prompts."""
    if type(value) is list:
        return [_copied(item) for item in value]
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return value


@runtime_checkable
class _Array(Protocol):
    """Of NumPy, torch, pandas or the like. One of no dimensions gives a number for a list."""

    def tolist(self) -> object: ...


def load_function(source: RewardSource, settings: TextSettings) -> RewardFunction:
    if isinstance(source, str) and user_code.names_code(source):
        return user_code.import_named(source)
    if isinstance(source, str | os.PathLike):
        model, _, label = str(source).partition("#")
        if model.endswith(".py"):
            raise InputError(f"Name the reward function in {model} too, as in {model}:score")
        return ClassifierReward(model, label or None, settings.reward_device, settings.fast_paths)
    is_model = hasattr(source, "save_pretrained")  # callable, but not on text
    if is_model or not callable(source):
        raise InputError(
            "A reward must be a function, file.py:function, or the name or folder of a "
            f"classifier, not {excerpt(source)}."
        )
    return source


def accepted_keywords(
    name: str, function: RewardFunction, offered: Mapping[str, object]
) -> dict[str, object]:
    """What `function` takes of `offered`. A column answers to its name in any letter case.

    `name` begins a message about the function.
    """
    exact = {str(key): value for key, value in offered.items()}
    folded = {normalized_name(key): value for key, value in exact.items()}
    keywords: dict[str, object] = {}
    for key, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            keywords = folded | exact | keywords
        elif key in exact:
            keywords[key] = exact[key]
        elif key.casefold() in folded:
            keywords[key] = folded[key.casefold()]
        elif parameter.default is parameter.empty and parameter.kind != parameter.VAR_POSITIONAL:
            raise InputError(
                f'{name} takes "{key}", which is not on offer (found: '
                f"{', '.join(exact)}). Take one of those, or add a column to the prompts."
            )
    return keywords


def checked_scores(
    name: str, result: object, prompts: Sequence[object], replies: Sequence[object]
) -> list[float | None]:
    """What the function returned, as a number or None for each reply."""
    if isinstance(result, _Array):
        result = result.tolist()
    if not isinstance(result, list | tuple) or len(result) != len(replies):
        raise InputError(
            f'The reward "{name}" gave {excerpt(result)} for {len(replies)} replies, the first '
            f"being {excerpt(replies[0])}. Return a list with one number each."
        )
    scores = []
    for value, prompt, reply in zip(result, prompts, replies, strict=True):
        score = as_number(value)
        if score is None and value is not None:
            raise InputError(
                f'The reward "{name}" gave {excerpt(value)} for the reply {excerpt(reply)} to '
                f"{excerpt(prompt)}. Return a finite number, or None to leave the reply out."
            )
        scores.append(score)
    return scores


def as_number(value: object) -> float | None:
    """A finite number of any library as a float, and anything else as None."""
    if isinstance(value, _Array):
        value = value.tolist()
    # Compared before it is converted, because `float` overflows on a huge int. NaN fails too.
    if isinstance(value, Real) and abs(value) <= _LARGEST_FLOAT32:  # type: ignore[operator]
        return float(value)
    return None
