"""Calls reward functions by keyword, as TRL does, and adds up what they give."""

import inspect
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from numbers import Real
from typing import Protocol, runtime_checkable

import numpy as np

from ppo_gym.config.envs import TextSettings
from ppo_gym.data.chat.messages import Conversation
from ppo_gym.data.columns import Columns, normalized_name, same_name
from ppo_gym.envs import user_code
from ppo_gym.envs.randomness import OwnRandomness
from ppo_gym.envs.text.calls.caller import Call, Caller, Job, one
from ppo_gym.envs.text.calls.failures import Failure
from ppo_gym.envs.text.calls.threads import check_can_be_async, uses_math_verify
from ppo_gym.envs.text.classifier import ClassifierReward
from ppo_gym.envs.user_code import name_of
from ppo_gym.errors import InputError, brief, excerpt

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
    """Of one reply. `total` is None if no reward scored it, or if one failed to."""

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
    seeds: list[int]
    worker: int | None = None

    def of_rows(self, rows: list[int]) -> "_Job":
        columns: Columns = {key: [cells[i] for i in rows] for key, cells in self.columns.items()}
        return _Job(
            self.name, columns, [self.scores[i] for i in rows], [self.seeds[i] for i in rows]
        )


class Rewards:
    """One reward, a list of them, or a dict of them by name."""

    def __init__(
        self,
        sources: RewardSources,
        own: Sequence[str],
        settings: TextSettings,
        caller: Caller,
    ) -> None:
        """`own` name the rewards of the environments. Each has the weight 1."""
        self.functions = _load_functions(sources, settings)
        for function in self.functions.values():
            check_can_be_async(function)
        weights = settings.reward_weights or (1.0,) * len(self.functions)
        if len(weights) != len(self.functions):
            raise InputError(
                f"There are {len(self.functions)} rewards and {len(weights)} reward_weights "
                "(--reward-weights). Give one weight for each."
            )
        self.state = TrainerState()
        self._weights = dict(zip(self.functions, weights, strict=True))
        self._weights |= dict.fromkeys(own, 1.0)
        self._settings, self._caller = settings, caller
        self._split: set[str] = set()  # after an outage, those get one group in each call
        self.task_columns: dict[str, set[str]] = {}  # may say which rewards apply to a row
        self._scored: dict[tuple[str, str], set[str]] = defaultdict(set)  # by reward and column

    @property
    def names(self) -> list[str]:
        return list(self._weights)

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
        self,
        columns: Columns,
        chats: Sequence[Conversation | None],
        seeds: Sequence[int],
        own: Iterable[Job[tuple[str, object] | None]],
    ) -> list[Score]:
        """Replies with the same seed are a group, and go to the same call. `own` asks each
        one's environment for its name and its reward."""
        scores = [Score() for _ in seeds]
        numbers = {seed: number for number, seed in enumerate(dict.fromkeys(seeds))}
        conversations = [chat and chat.messages for chat in chats]
        columns = {
            GROUP_IDS: [numbers[x] for x in seeds],
            **columns,
            "conversations": conversations,
        }
        everything = _Job("", columns, scores, list(seeds))
        jobs: list[_Job] = []
        for name, function in self.functions.items():
            job = replace(everything, name=name)
            if isinstance(function, ClassifierReward):  # it batches, and waits for no server
                job = replace(job, columns={**columns, "conversations": chats})  # with their tools
                self._add(job, self._classify(job))
            else:
                jobs += self._shares(job, by_group=name in self._split)
        self._call_all(jobs)
        for row, named in enumerate(self._caller.run(own)):
            if named is not None:
                result = named[1] if isinstance(named[1], Failure) else [named[1]]
                self._add(replace(everything.of_rows([row]), name=named[0]), result)
        self._check_gaps(everything)
        for score in scores:
            self._finish(score)
        return scores

    def _shares(self, job: _Job, by_group: bool) -> list[_Job]:
        groups, workers = list(dict.fromkeys(job.seeds)), self._settings.reward_workers
        count = len(groups) if by_group else min(workers, len(groups))
        has_workers = workers > 1 and not uses_math_verify(self.functions[job.name])
        shares = []
        for number, own in enumerate(np.array_split(np.arange(len(groups)), count)):
            seeds = {groups[i] for i in own}
            share = job.of_rows([row for row, seed in enumerate(job.seeds) if seed in seeds])
            shares.append(replace(share, worker=number % workers if has_workers else None))
        return shares

    def _call_all(self, jobs: list[_Job]) -> None:
        """A call that meets an outage is tried again group by group, so that the next one repeats
        little. Where one request in a hundred is refused, a whole batch might never get through."""

        def can_split(job: _Job, failure: Failure) -> bool:
            may_retry = failure.is_outage and self._caller.retries_of(failure) > 0
            return may_retry and len(set(job.seeds)) > 1

        calls = [replace(self._call(job), expects=partial(can_split, job)) for job in jobs]
        again: list[_Job] = []
        for job, result in zip(jobs, self._caller.run(map(one, calls)), strict=True):
            if isinstance(result, Failure) and can_split(job, result):
                self._split.add(job.name)
                again += self._shares(job, by_group=True)
            else:
                self._add(job, result)
        calls = [replace(self._call(job), earlier_tries=1) for job in again]
        for job, result in zip(again, self._caller.run(map(one, calls)), strict=True):
            self._add(job, result)

    def _check_gaps(self, job: _Job) -> None:
        """A None may mean that a reward is for other tasks. Where no column shows that, it is a
        judge that failed, and the sum of the other rewards would count it as 0."""
        for name in self.functions if len(self.names) > 1 else ():
            gaps = [f"rewards/{name}" not in score.metrics for score in job.scores]
            if self._are_explained(name, job, gaps):
                continue
            for score, has_gap in zip(job.scores, gaps, strict=True):
                if has_gap and score.total is not None and not score.has_failed:
                    score.has_failed = True
                    message = (
                        f'The reward "{name}" gave None for a reply, and no column shows that it '
                        "is for other tasks. Such replies stay out of the update. Where it does "
                        "not apply, have it give 0."
                    )
                    self._caller.warn_once(name, "gap", message)

    def _are_explained(self, name: str, job: _Job, gaps: list[bool]) -> bool:
        """Whether a column that the reward gets parts its rows from those with a gap."""
        parameters = inspect.signature(self.functions[name]).parameters.values()
        explained = not any(gaps)
        for column, cells in job.columns.items():
            is_given = any(x.kind is x.VAR_KEYWORD or same_name(column, x.name) for x in parameters)
            if column in (*_PER_REPLY, GROUP_IDS) or not is_given:
                continue
            if column == "environments":
                kinds = [type(x).__name__ for x in cells]
                all_kinds = set(self.task_columns.get("environment", ()))
            elif all_kinds := self.task_columns.get(column, set()):
                kinds = list(map(str, cells))
            else:
                kinds, all_kinds = [str(_is_empty(x)) for x in cells], {"False"}
            scored = self._scored[name, column]
            scored.update(kind for kind, has_gap in zip(kinds, gaps, strict=True) if not has_gap)
            unscored = set(compress(kinds, gaps))
            explained |= bool(all_kinds - unscored) and not scored & unscored
        return explained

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
        return Call(
            f'The reward "{job.name}"',
            partial(self._run, job),
            about,
            advice,
            job.worker,
            self._settings.reward_workers,
            OwnRandomness(job.seeds[0]),
        )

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
        if score.total is None:
            message = "Every reward gave None for a reply. Such replies stay out of the update."
            self._caller.warn_once("rewards", "none", message)


def _is_empty(cell: object) -> bool:
    return cell is None or (isinstance(cell, str | list) and not cell)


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
