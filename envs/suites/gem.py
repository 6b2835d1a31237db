"""An env of GEM, as a dialogue."""

import inspect
import logging
import random
from types import ModuleType
from typing import Any

import numpy as np

from ppo_gym.envs.randomness import OwnRandomness
from ppo_gym.envs.suites import (
    PARSE_ERRORS,
    check_is_known,
    checked_kwarg,
    class_names,
    entry_point,
    explaining_failure,
    isolated,
    with_instruction,
)
from ppo_gym.envs.suites.reasoning import ReasoningGym
from ppo_gym.envs.suites.split import QuestionSplit, default_held_out_share
from ppo_gym.envs.suites.trust import check_no_code_execution
from ppo_gym.envs.user_code import import_suite
from ppo_gym.errors import InputError, in_users_code

_BOXED = "Put your final answer in \\boxed{}."
# The answer format of each class, which GEM states only in its wrappers.
_INSTRUCTIONS = {
    "MathEnv": _BOXED,
    "ReasoningGymEnv": _BOXED,
    "CodeEnv": "Answer with a Python program, in a ```python block, that reads standard input.",
}
_QUESTION_CLASSES = {
    *("MathEnv", "QaEnv", "CodeEnv", "ReasoningGymEnv", "CrosswordsEnv", "FifteenPuzzleEnv"),
    *("SokobanEnv", "SudokuEnv", "TowerofHanoiEnv", "WordSearchEnv"),
}


class GEM:
    """Takes `strict`, `instruction` and `held_out_share` as `ReasoningGym` does."""

    is_reusable = True

    def __init__(self, task: str, trust_code: bool = False, **env_kwargs: Any) -> None:
        registry = _library().envs.registration.ENV_REGISTRY
        check_is_known(task, registry, "GEM", "gem.print_envs()")
        with explaining_failure(task):
            make = entry_point(registry[task])
        self.played: _GemReasoning | _GemEnv
        if make is import_suite("gem.envs.reasoning_gym", "gem-llm").ReasoningGymEnv:
            name = env_kwargs.pop("name", registry[task].kwargs.get("name"))
            env_kwargs.setdefault("instruction", _BOXED)
            self.played = _GemReasoning(name, trust_code, **env_kwargs)
        else:
            self.played = _GemEnv(task, make, trust_code, **env_kwargs)
        self.env_defaults = getattr(self.played, "env_defaults", {})
        self.check_held_out = self.played.check_held_out

    def start(self, rng: np.random.Generator, seed: int) -> str:
        return self.played.start(rng, seed)

    def respond(self, reply: str) -> tuple[str | None, float]:
        answer = self.played.respond(reply)
        self.is_success = getattr(self.played, "is_success", None)
        return answer


class _GemReasoning(ReasoningGym):
    """Stands in for GEM's env of reasoning-gym, which has 500 questions and takes no settings."""

    def start(self, rng: np.random.Generator, seed: int) -> str:
        return _text(super().start(rng, seed), {})

    def _answer_in(self, reply: str) -> str | None:
        answer = import_suite("gem.utils.parsing", "gem-llm").extract_last_boxed_answer(reply)
        return answer and answer.strip()

    def _index(self, seed: int) -> int:
        return random.Random(seed % 2**32).randrange(self._size)  # as GEM draws


class _GemEnv:
    """Any other env of GEM. Each observation is shown with its `info["suffix"]`."""

    def __init__(
        self,
        task: str,
        make: Any,
        trust_code: bool,
        strict: bool = True,
        instruction: str | None = None,
        held_out_share: float | None = None,
        **env_kwargs: Any,
    ) -> None:
        self._strict = checked_kwarg("strict", strict, bool)
        if isinstance(make, type):  # before it downloads anything
            _check_class(task, make, trust_code, env_kwargs if strict else {})
        self._task, self._env_kwargs = task, env_kwargs
        self._make()
        if not trust_code:
            check_no_code_execution(task, self._env, "step")
        inner = getattr(self._env, "unwrapped", self._env)
        self._kinds = kinds = class_names(inner)
        self._instruction = checked_kwarg("instruction", instruction, str | None)
        if instruction is None:
            self._instruction = _instruction(inner)
        if held_out_share is None:
            held_out_share = default_held_out_share(inner, _QUESTION_CLASSES)
        self._has_dataset = bool(kinds & {"MathEnv", "QaEnv", "CodeEnv"})
        dataset = inner.dataset[inner.question_key][:] if self._has_dataset else None
        self.split = QuestionSplit(task, self._question_for, held_out_share, dataset)
        self.check_held_out = self.split.check

    def start(self, rng: np.random.Generator, seed: int) -> str:
        # An env may keep state across resets, so make a new one, unless it loads a dataset.
        if not self._has_dataset:
            self._make()
        return with_instruction(self.split.draw(seed), self._instruction)

    def respond(self, reply: str) -> tuple[str | None, float]:
        try:
            with isolated(self._randomness):
                observation, reward, terminated, truncated, info = self._env.step(reply)
        except PARSE_ERRORS as error:
            if in_users_code(error) or "CodeEnv" in self._kinds:  # CodeEnv fails on bad data
                raise
            game_rewards = import_suite("gem.utils.constants", "gem-llm").LanguageGameReward
            return None, 0.0 if self._has_dataset else game_rewards.format_error_reward
        if self._strict and "ReasoningGymEnv" in self._kinds:
            reward = float(reward >= 1)
        if self._strict and "QaEnv" in self._kinds and reward:
            reward = 0.0 if _is_another_number(self._env.unwrapped, reply) else reward
        return None if terminated or truncated else _text(observation, info), reward

    def _make(self) -> None:
        with explaining_failure(self._task), isolated(OwnRandomness(0)):
            self._env = _library().make(self._task, **self._env_kwargs)

    def _question_for(self, seed: int) -> str:
        self._randomness = OwnRandomness(seed)
        with isolated(self._randomness):
            return _text(*self._env.reset(seed=seed % 2**32))


def _library() -> ModuleType:
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    library = import_suite("gem", "gem-llm")
    root.level, root.handlers = level, handlers  # importing it reconfigures the root logger
    return library


def _check_class(task: str, kind: type, trust_code: bool, env_kwargs: dict[str, Any]) -> None:
    if "MathVisualEnv" in (base.__name__ for base in kind.__mro__):
        raise InputError(f'"{task}" asks about images, and a model here reads text. Name another.')
    if not trust_code:
        check_no_code_execution(task, kind, "step")
    names = inspect.getfullargspec(kind).args[1:]
    # GEM's own classes take any keyword, and drop those that they do not name.
    if kind.__module__.startswith("gem.") and (unknown := env_kwargs.keys() - set(names)):
        raise InputError(
            f'"{task}" has no argument {min(unknown)}. Give --env-kwargs some of these: '
            f"{', '.join(names)}."
        )


def _instruction(env: Any) -> str:
    kinds = class_names(env)
    if "QaEnv" in kinds and "boxed" in env.extractor.__name__:  # though its prompt asks for tags
        return f"Inside the tags, {_BOXED.lower()}"
    return " ".join(text for name, text in _INSTRUCTIONS.items() if name in kinds)


def _is_another_number(env: Any, reply: str) -> bool:
    """Whether the reply is a wrong number. GEM drops punctuation, so it takes 15 for 1.5."""
    answers = env.answer if isinstance(env.answer, list) else [env.answer]
    try:
        given, *correct = (float(str(x).replace(",", "")) for x in (env.extractor(reply), *answers))
    except ValueError:
        return False
    return given not in correct


def _text(observation: str, info: dict[str, Any]) -> str:
    return "\n".join(filter(None, [observation.rstrip("\n"), info.get("suffix")]))
