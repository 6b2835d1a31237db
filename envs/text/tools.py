"""Tools and environments of tools, taken as TRL's GRPO takes them."""

import inspect
import json
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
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
from ppo_gym.envs.text.calls.caller import Call, Caller, Job, one, then, worker_for
from ppo_gym.envs.text.calls.failures import Failure, where_raised
from ppo_gym.envs.text.calls.pool import Lease, Pool, has_close
from ppo_gym.envs.text.calls.threads import check_can_be_async, uses_math_verify
from ppo_gym.envs.text.episode import Response, TextEpisode
from ppo_gym.envs.text.mcp import DescribedTool, MCPServer
from ppo_gym.errors import InputError, brief, excerpt

Function = Callable[..., Any]


# Of one tool, in a row. So many are no longer the model's doing.
_MOST_TIME_OUTS, _MOST_ERRORS = 8, 32


@dataclass
class _Toolbox:
    functions: dict[str, Function]
    worker: int | None
    pool: Pool | None = None
    lease: Lease | None = None  # of its environment
    has_timed_out: bool = False  # which may have left that in any state


class ToolUse:
    """The `Responder` that runs the calls in a reply. The model is told of its own mistakes, and
    never of an outage."""

    def __init__(self, settings: TextSettings, caller: Caller, num_envs: int) -> None:
        tools, factory = settings.tools, settings.environment_factory
        is_list = isinstance(tools, list | tuple) and not _is_pair(tools)
        self._functions = list(map(_as_tool, tools if is_list else filter(None, [tools])))
        self._servers = list(map(MCPServer, settings.mcp))
        for function in self._functions:
            check_can_be_async(function)
        named = factory if isinstance(factory, Mapping) else {None: factory}
        factories = {k: loaded(x, "environment_factory") for k, x in named.items() if x}
        self._caller, self._timeout = caller, settings.call_timeout
        self._workers = min(
            settings.dialogue_workers or 1, num_envs
        )  # TRL's may be unsafe in threads
        if any(map(uses_math_verify, [*self._functions, *factories.values()])):
            self._workers = 1
        self._time_outs, self._errors = Counter[str](), Counter[str]()
        self._pools = {k: Pool(user_code.name_of(x), x, caller) for k, x in factories.items()}
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._functions += [tool for server in self._servers for tool in server.tools()]
            examples = {kind: self._example(x) for kind, x in self._pools.items()} or {None: None}
            self._schemas = {kind: _schemas(self._tools_of(x)) for kind, x in examples.items()}
            on_failure.pop_all()
        self.rewards = [
            type(x).__name__ for x in examples.values() if hasattr(type(x), "get_reward")
        ]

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
        toolbox, prompt = _Toolbox({}, self._worker(episode.env)), episode.prompt
        episode.responders["tools"] = toolbox
        if self._pools:
            toolbox.pool = pool = self._pools[cast(Any, kind)]
            reset = partial(_reset, toolbox, pool, episode, kind)
            shared = OwnRandomness(episode.own_seed)  # so that a group shares its start
            call = Call(pool.name, reset, "in reset", worker=toolbox.worker, randomness=shared)
            [observation] = self._caller.run([one(replace(call, runs_alone=True, has_state=True))])
            if isinstance(observation, Failure):
                episode.has_failed = True
                return
            prompt = _with_observation(prompt, observation, pool.name)
        episode.row = replace(episode.row, prompt=prompt, tools=self._schemas[kind] or None)
        tools = self._tools_of(toolbox.lease and toolbox.lease.instance)
        toolbox.functions = {tool.__name__: tool for tool in tools}
        episode.metrics.update({"tools/calls": 0, "tools/errors": 0})

    def answer(self, episode: TextEpisode) -> Job[Response | None]:
        if episode.said.is_malformed:
            episode.metrics.update(["tools/calls", "tools/errors"])
            error = str({"error": "The call is not well formed."})
            return Response(as_messages(error, "user"))  # a tool's message would answer no call
        if not episode.said.calls:
            return None
        messages = []
        for call in episode.turns[-1].get("tool_calls", ()):
            content = yield from self._result(episode, call["function"])
            if episode.has_failed:
                return Response([])
            messages.append(tool_message(call, content))
        return Response(messages)

    def finish(self, episode: TextEpisode) -> None:
        if not episode.has_failed and (lease := _toolbox(episode).lease):
            episode.columns = episode.columns | {"environments": lease.instance}

    def own_reward(self, episode: TextEpisode) -> Job[tuple[str, object] | None]:
        """Its environment's name and what `get_reward` gives, in that environment's thread."""
        toolbox = _toolbox(episode)
        if toolbox.lease is None or not hasattr(type(toolbox.lease.instance), "get_reward"):
            return None
        name = type(toolbox.lease.instance).__name__
        result = yield Call(
            f'The reward "{name}"',
            toolbox.lease.instance.get_reward,
            f"on the reply {excerpt(episode.last_reply)}",
            worker=toolbox.worker,
            workers=self._workers,
            randomness=episode.randomness,
        )
        return name, result

    def release(self, episode: TextEpisode) -> None:
        toolbox = _toolbox(episode) if "tools" in episode.responders else None
        if toolbox and toolbox.pool and toolbox.lease:
            toolbox.pool.give_back(toolbox.lease, episode.is_intact and not toolbox.has_timed_out)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()
        for server in self._servers:
            server.close()

    def _worker(self, env: int) -> int | None:
        return worker_for(env, self._workers)

    def _example(self, pool: Pool) -> object:
        """The first episode goes on to use it."""
        worker = self._worker(0)
        call = Call(pool.name, partial(pool.take, worker), "when it was built", worker=worker)
        [lease] = self._caller.run(
            [one(replace(call, randomness=OwnRandomness(0), runs_alone=True))]
        )
        if isinstance(lease, Failure):
            raise InputError(f"{pool.name} cannot be built, so its tools are not known. Fix it.")
        pool.give_back(lease, is_reusable=True)
        return lease.instance

    def _result(self, episode: TextEpisode, asked: Message) -> Job[str]:
        toolbox, name = _toolbox(episode), asked["name"]
        episode.metrics["tools/calls"] += 1
        if name not in toolbox.functions:
            episode.metrics["tools/errors"] += 1
            return str({"error": f"Tool {name} not found."})
        call = Call(
            f'The tool "{name}"',
            lambda: then(toolbox.functions[name](**asked["arguments"]), str),
            f"for {excerpt(asked['arguments'])}",
            worker=toolbox.worker,
            workers=self._workers,
            randomness=episode.randomness,
            expects=_is_for_the_model,
        )
        result = yield call
        if not isinstance(result, Failure):
            self._time_outs[name] = self._errors[name] = 0
            return cast(str, result)
        episode.metrics["tools/errors"] += 1
        toolbox.has_timed_out |= result.error is None
        episode.has_failed = not _is_for_the_model(result) or self._never_answers(
            call, name, result
        )
        if result.goes_on and toolbox.lease:  # which has lost its thread, and is still in use there
            episode.has_failed = True
        cause = f"No answer in {self._timeout} s." if result.error is None else str(result.error)
        return str({"error": cause})

    def _never_answers(self, call: Call, name: str, failure: Failure) -> bool:
        """One time-out may be the model's endless loop, and one error its bad argument."""
        self._time_outs[name] = self._time_outs[name] + 1 if failure.is_time_out else 0
        self._errors[name] += 1
        if self._time_outs[name] >= _MOST_TIME_OUTS:
            self._caller.give_up(call, failure, f", as in its last {self._time_outs[name]} calls")
            return True
        if self._errors[name] == _MOST_ERRORS and failure.error:
            message = f"{call.name} has failed {_MOST_ERRORS} times in a row, last with "
            message += f"{where_raised(failure.error)}. Check that the model is at fault."
            self._caller.warn_once(call.name, "errors", message)
        return False

    def _tools_of(self, environment: object) -> list[Function]:
        if environment is None:
            return self._functions
        # Of the class, as in TRL: the instance's members would run its properties.
        methods = dict(inspect.getmembers(type(environment), inspect.isfunction))
        if "reset" not in methods:
            raise InputError(f"{type(environment).__name__} needs a method reset(**row). Add one.")
        ours = {"reset", "get_reward", *["close"] * has_close(type(environment))}
        public = [x for x in methods if not x.startswith("_") and x not in ours]
        return self._functions + [getattr(environment, name) for name in public]


def tool_message(call: Message, content: str) -> Message:
    message = {"role": "tool", "name": call["function"]["name"], "content": content}
    return message | ({"tool_call_id": call["id"]} if "id" in call else {})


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


def loaded(source: object, setting: str) -> Function:
    if isinstance(source, str) and user_code.names_code(source):
        return user_code.import_named(source)
    if not callable(source):
        raise InputError(
            f"{setting} takes code, or its name as file.py:name, not {excerpt(source)}."
        )
    return source


def _is_pair(tool: object) -> bool:
    return isinstance(tool, list | tuple) and len(tool) == 2 and isinstance(tool[0], Mapping)


def _as_tool(tool: Any) -> Function:
    """A function, its name, or a JSON schema with either."""
    if not _is_pair(tool):
        if isinstance(tool, Mapping):
            raise InputError("A tool's schema needs its function: tools=[(schema, function)].")
        return loaded(tool, "tools")
    return DescribedTool(tool[0], loaded(tool[1], "tools"))


def _schemas(functions: list[Function]) -> Tools:
    schemas = []
    for function in functions:
        try:
            is_described = isinstance(function, DescribedTool)
            schemas.append(
                cast(Any, function).schema if is_described else get_json_schema(function)
            )
        except Exception as error:
            raise InputError(
                f'The tool "{user_code.name_of(function)}" cannot be described to the model '
                f"({brief(error)}). Give it type hints, and a docstring with an Args section."
            ) from error
    names = [schema["function"]["name"] for schema in schemas]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f'Two tools are called "{twice[0]}". Rename one.')
    return schemas


def _is_for_the_model(failure: Failure) -> bool:
    return not (failure.is_outage or failure.is_in_wrong_thread)


def _toolbox(episode: TextEpisode) -> _Toolbox:
    return cast(_Toolbox, episode.responders["tools"])


def _reset(toolbox: _Toolbox, pool: Pool, episode: TextEpisode, kind: object) -> object:
    row = {**episode.columns, "prompt": episode.prompt or [{"role": "user", "content": ""}]}
    if kind is not None:
        del row["environment"]  # it has chosen the class
    if toolbox.lease is None:
        with OwnRandomness(episode.env).in_use():  # a new one must start as one that is used again
            toolbox.lease = pool.take(toolbox.worker)
    return toolbox.lease.instance.reset(**row)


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
