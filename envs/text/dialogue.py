"""An environment written in text alone: it sets a task, and may answer between turns."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, cast

import numpy as np

from ppo_gym.config.envs import TextSettings
from ppo_gym.data.chat.messages import Prompt, Tools, as_messages, checked_prompt
from ppo_gym.envs import user_code
from ppo_gym.envs.games.match import SelfPlay
from ppo_gym.envs.randomness import HELD_OUT_SEEDS, OwnRandomness
from ppo_gym.envs.text.calls.caller import Call, Caller, Job, one, then, worker_for
from ppo_gym.envs.text.calls.failures import Failure
from ppo_gym.envs.text.calls.pool import Lease, Pool
from ppo_gym.envs.text.calls.threads import uses_math_verify
from ppo_gym.envs.text.episode import Response, TextEpisode
from ppo_gym.envs.text.rewards import accepted_keywords, as_number
from ppo_gym.envs.text.tools import tool_message
from ppo_gym.errors import InputError, brief, excerpt, in_users_code, name_and_flag
from ppo_gym.hooks import Hooks

Answer = tuple[str | None, float]  # the text, and the reward for the reply


class Dialogue(Protocol):
    """One episode. The env makes a new one for each, so it may keep what it likes on `self`.

    `DialogueHooks` has the optional members. A method `close()` is called when it is done with.
    """

    def start(self, rng: np.random.Generator) -> Prompt | Awaitable[Prompt | None] | None:
        """The prompt. Draw from `rng` alone, so that a seed decides the episode.

        It also gets those that it names of `seed` and, if there are prompts, of `prompt` and the
        row's other columns. It may then give None, to keep the row's prompt.
        """

    def respond(self, reply: str) -> Answer | Awaitable[Answer]:
        """An answer, or None to end the episode, and the reward for this reply. May be async."""


@dataclass(frozen=True, kw_only=True)
class DialogueHooks(Hooks):
    legal_replies: Callable[[], Sequence[str] | None] | None = None
    """Asked before each reply, which must then be one of them. None allows any."""
    is_success: object = None
    """True or False at the end of an episode, for the curve of the success rate."""
    env_defaults: Mapping[str, object] = field(default_factory=dict)
    """The `TextSettings` that suit it."""
    is_reusable: bool = False
    """`start` may be called again for another episode, which saves making a new one."""
    check_held_out: Callable[[], None] | None = None
    """For one that keeps questions for `HELD_OUT_SEEDS`: raises `InputError` if it has none."""
    final_info: Mapping[str, Any] = field(default_factory=dict)
    """More for the `info` of the episode's last step."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """For the run's `config.json`. A resume refuses other ones."""
    self_play: SelfPlay | None = None
    """It is one seat of a game, and a vector env is to have the policy play them all."""
    offered_tools: Tools | None = None
    """JSON schemas of the tools that `call_tool` runs, as they are after `start`."""
    call_tool: Callable[[str, dict[str, Any]], Answer] | None = None
    """Gets a call's name and arguments in place of `respond`, and gives the same."""


_WORKERS = 32
_ARGUMENTS = ("task", "wording", "choices", "trust_code")  # settings that a class may ask for


class Dialogues:
    """The `Responder` that makes a user's dialogues, calls them, and checks what they give."""

    def __init__(self, settings: TextSettings, caller: Caller, num_envs: int) -> None:
        make = source = settings.dialogue
        if isinstance(source, str) and user_code.names_code(source):
            make = user_code.import_named(source)
        if not callable(make):
            raise InputError(
                f"dialogue must be a class with start and respond, or file.py:Class, not "
                f"{excerpt(source)}. Each episode gets an instance of its own."
            )
        self.name = user_code.name_of(make, otherwise="dialogue")
        self._make = partial(make, **self._arguments(make, settings))
        self._caller, self._pool = caller, Pool(self.name, self._new, caller)
        # A class shows its hooks. What takes arguments is made once, to refuse bad ones now.
        is_plain = isinstance(make, type) and not self._make.keywords
        self.hooks = DialogueHooks.of(make if is_plain else self._trial())
        self._pool.close()
        self._workers = min(settings.dialogue_workers or _WORKERS, num_envs)
        if uses_math_verify(make):
            self._workers = 1
        self._seeds: range | None = None

    def held_out(self) -> "Dialogues":
        """They ask held-out questions, if they keep any, whatever the episode's seed."""
        if self.hooks.check_held_out is None:
            return self
        lease = self._pool.take(None)
        try:
            lease.instance.check_held_out()
        finally:
            self._pool.give_back(lease, is_reusable=False)
        dialogues = copy.copy(self)
        dialogues._seeds = HELD_OUT_SEEDS
        return dialogues

    def start(self, episode: TextEpisode) -> None:
        seed = self._seeds[episode.seed % len(self._seeds)] if self._seeds else episode.seed
        offered = {**episode.columns, "seed": seed}
        if episode.columns or episode.prompt:
            offered["prompt"] = episode.prompt

        worker = worker_for(episode.env, self._workers)
        leases: list[Lease] = []

        def attempt() -> object:
            leases.append(self._pool.take(worker))
            dialogue = leases[-1].instance
            start = partial(dialogue.start, np.random.default_rng(episode.own_seed))
            prompt = start(**accepted_keywords(f"{self.name}.start", start, offered))
            return then(prompt, lambda prompt: (prompt, *_state_of(dialogue)))

        shared = OwnRandomness(episode.own_seed)  # so that a group shares its start
        call = Call(
            self.name, attempt, "in start", worker=worker, randomness=shared, runs_alone=True
        )
        [started] = self._caller.run([one(call)])
        if isinstance(started, Failure):
            episode.has_failed = True
        else:
            episode.responders["dialogue"] = leases.pop()
        for failed in leases:
            self._pool.give_back(failed, is_reusable=False)
        if episode.has_failed:
            return
        prompt, legal, hooks = started
        episode.responders["is_reusable"] = hooks.is_reusable
        if prompt is not None or not episode.prompt:
            prompt = checked_prompt(prompt, f"What {self.name}.start gave")
            episode.row = replace(episode.row, prompt=prompt)
        if hooks.call_tool and hooks.offered_tools:
            episode.row, episode.reads_calls = replace(episode.row, tools=hooks.offered_tools), True
        self._restrict(episode, legal)

    def answer(self, episode: TextEpisode) -> Job[Response | None]:
        calls = episode.turns[-1].get("tool_calls") if episode.reads_calls else None
        if not calls:
            return (yield from self._ask(episode, "respond", episode.last_reply))
        messages, reward = [], 0.0
        for call in calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            response = yield from self._ask(episode, "call_tool", name, arguments)
            reward += response.reward
            if not response.messages:
                return Response([], reward)
            messages.append(tool_message(call, response.messages[0]["content"]))
        return Response(messages, reward)

    def _ask(self, episode: TextEpisode, method: str, *arguments: object) -> Job[Response]:
        lease = cast(Lease, episode.responders["dialogue"])

        def ask() -> object:
            dialogue = lease.instance
            answer = getattr(dialogue, method)(*arguments)
            return then(answer, lambda x: (x, *_state_of(dialogue, x)))

        outcome = yield Call(
            self.name,
            ask,
            f"for {excerpt(arguments[0])}",
            worker=lease.worker,
            workers=self._workers,
            randomness=episode.randomness,
            has_state=True,
        )
        return self._checked(outcome, episode)

    def finish(self, episode: TextEpisode) -> None:
        if episode.has_failed:
            episode.is_success = None

    def release(self, episode: TextEpisode) -> None:
        if lease := cast(Lease | None, episode.responders.get("dialogue")):
            is_reusable = bool(episode.responders["is_reusable"])
            self._pool.give_back(lease, is_reusable and episode.is_intact)

    def close(self) -> None:
        self._pool.close()

    def _arguments(self, make: Callable[..., object], settings: TextSettings) -> dict[str, object]:
        arguments = dict(settings.env_kwargs or {})
        if not (arguments or settings.task or settings.wording):
            return {}
        names = inspect.signature(make).parameters
        for name in _ARGUMENTS:
            if name in arguments:
                raise InputError(f"Give {name_and_flag(name)} by itself, and not in env_kwargs.")
            if name in names and getattr(settings, name):
                arguments[name] = getattr(settings, name)
            elif name in ("task", "wording") and getattr(settings, name):
                raise InputError(f"{self.name} takes no {name_and_flag(name)}. Leave it out.")
        return arguments

    def _trial(self) -> Dialogue:
        try:
            return cast(Dialogue, self._pool.take(None).instance)
        except InputError:
            raise
        except Exception as error:
            cause = in_users_code(error) or brief(error)
            raise InputError(
                f"Cannot make {self.name} ({cause}). Check --task and --env-kwargs."
            ) from error

    def _new(self) -> Dialogue:
        made = self._make()
        # From Python 3.12, `isinstance` with the protocol would refuse a wrapper that delegates.
        if not all(hasattr(made, method) for method in ("start", "respond")):
            raise InputError(f"{self.name} needs the methods start(rng) and respond(reply).")
        return cast(Dialogue, made)

    def _checked(self, outcome: Any, episode: TextEpisode) -> Response:
        if isinstance(outcome, Failure):
            episode.has_failed = True
            return Response([])
        result, legal, hooks = outcome
        is_known = isinstance(hooks.is_success, bool | np.bool_)
        episode.is_success = bool(hooks.is_success) if is_known else None
        episode.final_info = hooks.final_info
        match result:
            case (None, value) if (reward := as_number(value)) is not None:
                return Response([], reward)
            case (str(answer), value) if (reward := as_number(value)) is not None:
                self._restrict(episode, legal)
                return Response(as_messages(answer, "user"), reward)
        raise InputError(
            f"{self.name}.respond gave {excerpt(result)} for the reply "
            f"{excerpt(episode.last_reply)}. Return an answer (text, or None to end the episode) "
            "and a finite number."
        )

    def _restrict(self, episode: TextEpisode, legal: Any) -> None:
        if self.hooks.legal_replies is None:
            return
        is_list = isinstance(legal, list | tuple | np.ndarray)
        if legal is not None and not (
            is_list and len(legal) and all(isinstance(x, str) for x in legal)
        ):
            raise InputError(
                f"{self.name}.legal_replies gave {excerpt(legal)}. Give a list of at least one "
                "text, or None to allow any reply."
            )
        episode.legal_replies = None if legal is None else list(map(str, legal))


def _state_of(dialogue: Dialogue, result: object = None) -> tuple[object, DialogueHooks]:
    """Its legal replies, unless it has ended, and its hooks. Both are read in its own thread."""
    has_ended = isinstance(result, tuple | list) and result[:1] in ((None,), [None])
    hooks = DialogueHooks.of(dialogue)
    return hooks.legal_replies() if hooks.legal_replies and not has_ended else None, hooks
