"""The `Responder` that runs a program for each episode, and turns its requests into turns."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, cast

from ppo_gym.config.envs import TextSettings
from ppo_gym.data.chat.messages import Message, Messages
from ppo_gym.data.chat.template import TemplateError
from ppo_gym.data.rows import Row
from ppo_gym.envs import user_code
from ppo_gym.envs.text.calls.caller import Call, Caller, Job
from ppo_gym.envs.text.calls.failures import Failure
from ppo_gym.envs.text.codec import Codec
from ppo_gym.envs.text.episode import Response, TextEpisode
from ppo_gym.envs.text.programs.protocol import APIError, ChatRequest, completion
from ppo_gym.envs.text.programs.session import Asked, Returned, Session
from ppo_gym.envs.text.rewards import accepted_keywords, as_number
from ppo_gym.envs.text.tools import loaded, tool_message
from ppo_gym.errors import InputError, excerpt

if TYPE_CHECKING:
    from ppo_gym.envs.text.programs.server import Endpoint


@dataclass
class _Running:
    session: Session | None = None
    asked: Asked | None = None  # what the reply under way will answer


class Programs:
    def __init__(self, settings: TextSettings, caller: Caller, codec: Codec) -> None:
        if codec.chat is None:
            raise InputError(
                "A program needs a chat template, and none is in use. Name a chat model."
            )
        user_code.import_suite("uvicorn", "uvicorn starlette")
        self._program = loaded(settings.program, "program")
        self._name = f'The program "{user_code.name_of(self._program)}"'
        self._caller, self._chat, self._settings = caller, codec.chat, settings
        self._endpoint: Endpoint | None = None
        self._sessions: set[Session] = set()

    def start(self, episode: TextEpisode) -> None:
        episode.opening = self._opening(episode)

    def _opening(self, episode: TextEpisode) -> Job[None]:
        running = episode.responders["program"] = _Running()

        def launch() -> object:
            """A retry of its start runs the program anew."""
            self._end(running)
            session, endpoint = Session(), self._serving()
            offered = {"prompt": episode.prompt} if episode.prompt else {}
            own = {"base_url": endpoint.url, "api_key": session.key, "seed": episode.seed}
            keywords = accepted_keywords(self._name, self._program, episode.columns | offered | own)
            endpoint.handlers[session.key], running.session = session.handle, session
            self._sessions.add(session)
            session.run(partial(self._program, **keywords))
            return session.next_event()

        first = Call(self._name, launch, f"before its first request, on {episode.row.where}")
        event = yield from self._next_event(episode, first)
        if isinstance(event, Asked):
            episode.row = self._take(episode, event)
            return
        if isinstance(event, Returned):
            message = f"{self._name} returned without a request. Such episodes are left out."
            self._caller.warn_once(self._name, "silent", message)
        episode.has_failed = True

    def answer(self, episode: TextEpisode) -> Job[Response | None]:
        asked, reply = cast(Asked, _running(episode).asked), dict(episode.turns[-1])
        calls = reply.get("tool_calls", ())
        own = {
            call.get("id", f"call_{len(episode.turns)}_{i}"): call for i, call in enumerate(calls)
        }
        reply["tool_calls"] = [call | {"id": name} for name, call in own.items()]
        tokens = len(episode.context), len(episode.reply)
        asked.answer.set_result(completion(asked.request, reply, episode.ended, tokens))

        event = yield from self._next_event(episode)
        if isinstance(event, Failure):
            episode.has_failed = True
            return Response([])
        if isinstance(event, Returned):
            return Response([], self._reward(event.value, episode))
        row = self._take(episode, event)
        if following := _following(asked.request, reply, event.request):
            return Response([_as_answer(message, own) for message in following])
        return Response(event.request.messages[-1:], anew=row)

    def finish(self, episode: TextEpisode) -> None: ...

    def release(self, episode: TextEpisode) -> None:
        if "program" in episode.responders:
            self._end(_running(episode))

    def close(self) -> None:
        for session in list(self._sessions):
            self._end(_Running(session))
        if self._endpoint is not None:
            self._endpoint.close()
        self._endpoint = None

    def _serving(self) -> "Endpoint":
        from ppo_gym.envs.text.programs.server import Endpoint  # its libraries are an extra

        self._endpoint = self._endpoint or Endpoint()
        return self._endpoint

    def _next_event(
        self, episode: TextEpisode, call: Call | None = None
    ) -> Job[Asked | Returned | Failure]:
        """A chat that the template cannot render is the program's to handle."""
        while True:
            if call is None:
                wait = cast(Session, _running(episode).session).next_event
                call = Call(self._name, wait, f"on {episode.row.where}")
            event, call = (yield call), None
            if not isinstance(event, Asked):
                return event
            try:
                self._chat.text(
                    _row(episode, event.request).conversation(), add_generation_prompt=True
                )
            except (TemplateError, InputError) as error:
                event.answer.set_exception(APIError(400, str(error), "invalid_value", "messages"))
            else:
                return event

    def _take(self, episode: TextEpisode, asked: Asked) -> Row:
        request, _running(episode).asked = asked.request, asked
        episode.stops, episode.most_tokens = request.stops, request.most_tokens
        episode.reads_calls = request.may_call
        return _row(episode, request)

    def _reward(self, value: object, episode: TextEpisode) -> float:
        if (reward := as_number(value)) is not None:
            return reward
        if value is None and (self._settings.has_reward or not self._settings.needs_reward):
            return 0.0
        raise InputError(
            f"{self._name} gave {excerpt(value)} on {episode.row.where}. Return the episode's "
            "reward, as a finite number."
        )

    def _end(self, running: _Running) -> None:
        if running.session in self._sessions and self._endpoint is not None:
            self._sessions.remove(running.session)
            del self._endpoint.handlers[running.session.key]
            running.session.close()


def _running(episode: TextEpisode) -> _Running:
    return cast(_Running, episode.responders["program"])


def _row(episode: TextEpisode, request: ChatRequest) -> Row:
    return replace(episode.row, prompt=request.messages, tools=request.tools, system=None)


def _following(earlier: ChatRequest, reply: Message, request: ChatRequest) -> Messages:
    """What the program has added, if it has sent its history back with our reply. Then the sampled
    ids stay as they are."""
    count, messages = len(earlier.messages), request.messages
    if request.tools != earlier.tools or len(messages) <= count + 1:
        return []
    expected = list(map(_gist, [*earlier.messages, reply]))
    return messages[count + 1 :] if list(map(_gist, messages[: count + 1])) == expected else []


def _gist(message: Message) -> object:
    """Clients add keys of their own, and trim white space."""
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return message["role"], message["content"].strip(), calls


def _as_answer(message: Message, calls: dict[str, Message]) -> Message:
    """A tool's result as the env itself would write it, without an id that we have made up."""
    call = calls.get(message.get("tool_call_id", "")) if message["role"] == "tool" else None
    return tool_message(call, message["content"]) if call else message
