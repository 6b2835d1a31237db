"""Tools and environments of tools, taken as TRL's GRPO takes them."""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from transformers.utils.chat_template_utils import get_json_schema

from ppo_gym import limits
from ppo_gym.config.envs import TextSettings
from ppo_gym.data.chat.messages import Message, Messages, Prompt, Tools, as_messages
from ppo_gym.envs import user_code
from ppo_gym.envs.randomness import OwnRandomness
from ppo_gym.envs.text.calls import Call, Caller, Failure, then
from ppo_gym.envs.text.episode import Response, TextEpisode
from ppo_gym.errors import InputError, brief, excerpt

Function = Callable[..., Any]


@dataclass(frozen=True)
class _Toolbox:
    functions: dict[str, Function]
    environment: Any


class ToolUse:
    """The `Responder` that runs the calls in a reply. Whatever goes wrong is told to the model."""

    def __init__(self, settings: TextSettings, caller: Caller) -> None:
        tools, factory = settings.tools, settings.environment_factory
        listed = tools if isinstance(tools, list | tuple) else filter(None, [tools])
        self._functions = [_loaded(tool, "tools") for tool in listed]
        factories = factory if isinstance(factory, Mapping) else {None: factory}
        self._factories = {k: _loaded(x, "environment_factory") for k, x in factories.items() if x}
        examples = {name: make() for name, make in self._factories.items()} or {None: None}
        self._schemas = {name: _schemas(self._tools_of(x)) for name, x in examples.items()}
        self.rewards = {
            type(x).__name__: partial(_own_rewards, type(x))
            for x in examples.values()
            if hasattr(type(x), "get_reward")
        }
        self._caller, self._tool_caller = caller, Caller(settings, expects_failures=True)
        self._workers = settings.dialogue_workers or 1  # TRL's need not be safe in threads
        self._timeout = settings.call_timeout

    @property
    def names(self) -> list[str]:
        return sorted({x["function"]["name"] for tools in self._schemas.values() for x in tools})

    @property
    def longest_list(self) -> Tools:
        return max(self._schemas.values(), key=lambda tools: len(str(tools)))

    def start(self, episode: TextEpisode) -> None:
        kind = None if None in self._schemas else episode.columns.get("environment")
        if kind not in self._schemas:
            raise InputError(
                f'{episode.row.where} has the "environment" {excerpt(kind)}. Use one of: '
                f"{', '.join(map(str, self._schemas))}."
            )
        environment, prompt = None, episode.prompt
        if self._factories:
            make = self._factories[cast(Any, kind)]
            reset = Call(user_code.name_of(make), partial(_reset, make, episode, kind), "in reset")
            [started] = self._caller.run([reset], workers=1)
            if not isinstance(started, tuple):
                episode.has_failed = True
                return
            environment, prompt = started[0], _with_observation(prompt, started[1], reset.name)
        episode.row = replace(episode.row, prompt=prompt, tools=self._schemas[kind] or None)
        functions = {tool.__name__: tool for tool in self._tools_of(environment)}
        episode.responders["tools"] = _Toolbox(functions, environment)
        episode.metrics.update({"tools/calls": 0, "tools/errors": 0})

    def answer(self, episodes: list[TextEpisode]) -> list[Response | None]:
        responses = list(map(self._read, episodes))
        calls = {i: x.turns[-1].get("tool_calls", ()) for i, x in enumerate(episodes)}
        # One episode's calls run in their order, and those of different episodes side by side.
        for number in range(max(map(len, calls.values()), default=0)):
            due = {i: own[number] for i, own in calls.items() if number < len(own)}
            jobs = [_job(episodes[i], call["function"]) for i, call in due.items()]
            for (i, call), result in zip(
                due.items(), self._tool_caller.run(jobs, self._workers), strict=True
            ):
                cast(Response, responses[i]).messages.append(
                    self._result(episodes[i], call, result)
                )
        return responses

    def finish(self, episode: TextEpisode) -> None:
        if self._factories and not episode.has_failed:
            toolbox = cast(_Toolbox, episode.responders["tools"])
            episode.columns = episode.columns | {"environments": toolbox.environment}

    def _read(self, episode: TextEpisode) -> Response | None:
        """If the reply calls a tool: a response that is still without its results."""
        if episode.said.is_malformed:
            episode.metrics.update(["tools/calls", "tools/errors"])
            error = str({"error": "The call is not well formed."})
            return Response(as_messages(error, "user"))  # a tool's message would answer no call
        return Response([]) if episode.said.calls else None

    def _result(self, episode: TextEpisode, call: Message, result: object) -> Message:
        episode.metrics["tools/calls"] += 1
        if isinstance(result, Failure):
            episode.metrics["tools/errors"] += 1
            cause = (
                f"No answer in {self._timeout} s." if result.error is None else str(result.error)
            )
            result = str({"error": cause})
        message = {"role": "tool", "name": call["function"]["name"], "content": result}
        return message | ({"tool_call_id": call["id"]} if "id" in call else {})

    def _tools_of(self, environment: object) -> list[Function]:
        if environment is None:
            return self._functions
        # Of the class, as in TRL: the instance's members would run its properties.
        methods = dict(inspect.getmembers(type(environment), inspect.isfunction))
        if "reset" not in methods:
            raise InputError(f"{type(environment).__name__} needs a method reset(**row). Add one.")
        public = [x for x in methods if not x.startswith("_") and x not in ("reset", "get_reward")]
        return self._functions + [getattr(environment, name) for name in public]


def load_response_template(source: str | dict | None) -> dict | None:
    if not isinstance(source, str):
        return source
    path = Path(source).expanduser()
    try:
        limits.SETTINGS_FILE.check(path.stat().st_size, f"{path} has", "Name a response template.")
        template = json.loads(path.read_bytes())
    except (OSError, json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise InputError(
            f"Cannot read the response template {path} ({brief(error)}). Put a JSON file there."
        ) from error
    if not isinstance(template, dict):
        raise InputError(f'{path} holds no response template. Write an object with "fields".')
    return template


def _loaded(source: object, setting: str) -> Function:
    if isinstance(source, str) and user_code.names_code(source):
        return user_code.import_named(source)
    if not callable(source):
        raise InputError(
            f"{setting} takes code, or its name as file.py:name, not {excerpt(source)}."
        )
    return source


def _schemas(functions: list[Function]) -> Tools:
    schemas = []
    for function in functions:
        try:
            schemas.append(get_json_schema(function))
        except Exception as error:
            raise InputError(
                f'The tool "{user_code.name_of(function)}" cannot be described to the model '
                f"({brief(error)}). Give it type hints, and a docstring with an Args section."
            ) from error
    names = [schema["function"]["name"] for schema in schemas]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f'Two tools are called "{twice[0]}". Rename one.')
    return schemas


def _reset(make: Function, episode: TextEpisode, kind: object) -> object:
    row = {**episode.columns, "prompt": episode.prompt or [{"role": "user", "content": ""}]}
    if kind is not None:
        del row["environment"]  # it has chosen the class
    with OwnRandomness(episode.own_seed).in_use():  # so that a group shares its start
        environment = make()
        return then(environment.reset(**row), lambda observation: (environment, observation))


def _with_observation(prompt: Prompt, observation: object, name: str) -> Prompt:
    if observation is None and prompt:
        return prompt
    if not isinstance(observation, str):
        raise InputError(
            f"{name}.reset gave {excerpt(observation)}. Return text or, if there are prompts, None."
        )
    if prompt and isinstance(prompt, str):
        return prompt + observation
    *earlier, last = cast(Messages, prompt) or [{"role": "user", "content": ""}]
    return [*earlier, last | {"content": last["content"] + observation}]


def _job(episode: TextEpisode, call: Message) -> Call:
    functions, name = cast(_Toolbox, episode.responders["tools"]).functions, call["name"]

    def run() -> object:
        if name not in functions:
            raise ValueError(f"Tool {name} not found.")
        return then(functions[name](**call["arguments"]), str)

    return Call(f'The tool "{name}"', run, f"for {excerpt(call['arguments'])}")


def _own_rewards(kind: object, environments: list[Any]) -> object:
    scores = [x.get_reward() if type(x) is kind else None for x in environments]

    async def awaited() -> list[object]:
        return [await score if inspect.isawaitable(score) else score for score in scores]

    return awaited() if any(map(inspect.isawaitable, scores)) else scores
