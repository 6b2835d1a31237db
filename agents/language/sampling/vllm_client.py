"""One stock `vllm serve`, over HTTP. It is given weights, and asked for tokens."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import httpx
import tenacity

from ppo_gym.config.fields import Values
from ppo_gym.errors import InputError, brief, excerpt, name_and_flag
from ppo_gym.secrets import hidden, redacted

KEY_VARIABLE = "VLLM_API_KEY"
IDLE_SECONDS = 5.0  # no server restarts sooner
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
_FIRST_CONTACT = 10.0  # seconds
_NO_LOG_PROB = -9999
_FOR_ADAPTERS = (
    "Start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and with a "
    "--max-lora-rank of at least the adapter's."
)
_FOR_ALL_WEIGHTS = "Start it with VLLM_SERVER_DEV_MODE=1, or train an adapter with --lora-rank."
# The server fills whatever is left out from the model's generation config.
_PLAIN: Values = {
    **{"top_p": 1.0, "top_k": 0, "min_p": 0.0, "watermarking": False},
    **{"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
    **{"ignore_eos": True, "logprobs": 0, "return_token_ids": True},
}

T = TypeVar("T")


@dataclass(frozen=True)
class Weights:
    """One version, in a folder that the server can read."""

    folder: str
    adapter_name: str | None  # None for all weights


class Completion(NamedTuple):
    tokens: list[int]
    log_probs: list[float]


class _OutageError(Exception):
    """It may pass."""


class _RefusalError(Exception):
    def __init__(self, response: httpx.Response) -> None:
        super().__init__(f"status {response.status_code}: {hidden(response.text)[:300]}")
        self.status = response.status_code


class VllmClient:
    """All of its coroutines run on one event loop."""

    def __init__(self, url: str, timeout: float) -> None:
        redacted(url)  # so that no message shows a key in it
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise InputError(
                f"{name_and_flag('sampler')} takes a URL, such as http://127.0.0.1:8000, and not "
                f"{excerpt(hidden(url))}."
            )
        key = address.password or address.username or os.environ.get(KEY_VARIABLE, "").strip()
        redacted(key, ("api_key",))
        bare = address.copy_with(username=None, password=None, query=None)
        self.url = str(bare).rstrip("/").removesuffix("/v1")
        self._http = httpx.AsyncClient(
            headers={b"Authorization": f"Bearer {key}".encode()} if key else {},
            timeout=None,  # `_patiently` counts from the server's last answer to any request
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )
        self._timeout, self._answered_at = timeout, 0.0
        self._weights: Weights | None = None
        self._fingerprint: Completion | None = None  # of all weights, as they were loaded
        self._is_in_doubt, self._loading = False, asyncio.Lock()
        self.served: Values = {}  # its entry in /v1/models

    async def connect(self, for_adapters: bool) -> None:
        """Refuses a server that lacks a switch. It needs none of our weights for that."""
        route = "/v1/load_lora_adapter" if for_adapters else "/collective_rpc"
        try:
            async with asyncio.timeout(min(_FIRST_CONTACT, self._timeout)):
                models = (await self._send("GET", "/v1/models")).json()["data"]
                self.served = next(x for x in models if not x.get("parent") and x["id"])
                has_route = (await self._http.get(self.url + route)).status_code != 404
        except InputError:
            raise
        except (_OutageError, httpx.HTTPError, TimeoutError) as error:
            raise self.error(
                f"does not answer ({brief(error)}). Start it, and wait until it is ready."
            ) from None
        except (_RefusalError, ValueError, LookupError, TypeError, AttributeError, StopIteration):
            raise self.error("is no vLLM server. Check the URL.") from None
        if not has_route:
            advice = _FOR_ADAPTERS if for_adapters else _FOR_ALL_WEIGHTS
            raise self.error(f"cannot be given new weights. {advice}")
        # Where only one token is allowed, it is certain.
        if abs((await self.complete([1], 1, allowed_token_ids=[2])).log_probs[0]) > 1e-4:
            raise self.error(
                "gives log-probs from before the temperature and masks. Start it with "
                "--logprobs-mode processed_logprobs."
            )

    async def complete(self, prompt: list[int], most: int, **options: Any) -> Completion:
        async def attempt() -> Completion:
            await self._make_sure_of_weights()
            try:
                return await self._complete(prompt, most, options)
            except _RefusalError as refusal:
                if refusal.status == 404 and self._weights:  # a new server has no adapter
                    raise _OutageError(refusal) from None
                raise

        return await self._patiently(attempt, "refuses to sample", "Check its --max-model-len.")

    async def use(self, weights: Weights, load: bool) -> None:
        """Of several ranks, one has it `load` them."""
        earlier, self._weights, self._fingerprint = self._weights, weights, None
        advice = f"It must be able to read {weights.folder}: see {name_and_flag('sampler_folder')}."
        if weights.adapter_name:
            advice = f"{_FOR_ADAPTERS} {advice}"

        async def attempt() -> None:
            if load and earlier:  # first, or it would evict the wrong one in silence
                await self._unload(earlier)
            await (self._load(weights) if load else self._take_fingerprint())

        await self._patiently(attempt, "did not load the weights", advice)

    async def release(self, unload: bool) -> None:
        """Leaves the server as it was, if it still answers."""
        weights, self._weights = self._weights, None
        if weights is None or not unload:
            return
        try:
            async with asyncio.timeout(_FIRST_CONTACT if self._is_in_doubt else self._timeout):
                await self._unload(weights)
                if not weights.adapter_name:
                    await self._reload(self.served.get("root") or self.served["id"])
        except (_OutageError, _RefusalError, TimeoutError):
            pass

    def error(self, problem: str) -> InputError:
        return InputError(f"The sampler at {self.url} {problem}")

    async def _complete(self, prompt: list[int], most: int, options: Values) -> Completion:
        model = (self._weights and self._weights.adapter_name) or self.served["id"]
        body = _PLAIN | {"model": model, "prompt": prompt, "max_tokens": most, "temperature": 1.0}
        response = await self._send("POST", "/v1/completions", body | options)
        try:
            choice = response.json()["choices"][0]
            if choice.get("finish_reason") in ("abort", "error"):
                raise _OutageError("It has broken off a reply")
            tokens, log_probs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
            if 0 < len(tokens) == len(log_probs) <= most and all(
                x > _NO_LOG_PROB for x in log_probs
            ):
                return Completion(list(map(int, tokens)), log_probs)
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        raise self.error("gave no token ids with their log-probs. Use vLLM 0.32 or later.")

    async def _make_sure_of_weights(self) -> None:
        """A server that has restarted samples from its first weights, without a word."""
        async with self._loading:
            if self._weights is None:
                return
            if self._fingerprint and time.monotonic() - self._answered_at > IDLE_SECONDS:
                self._is_in_doubt |= self._fingerprint != await self._probe()
            if self._is_in_doubt:
                await self._load(self._weights)

    async def _load(self, weights: Weights) -> None:
        if name := weights.adapter_name:
            if name not in await self._names():
                body = {"lora_name": name, "lora_path": weights.folder}
                try:
                    await self._send("POST", "/v1/load_lora_adapter", body, is_load=True)
                except _RefusalError:
                    if name not in await self._names():  # another rank may have been quicker
                        raise
        else:
            await self._reload(weights.folder)
        await self._take_fingerprint()
        self._is_in_doubt = False

    async def _reload(self, folder: str) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
        await self._send("POST", "/collective_rpc", body, is_load=True)
        reset = await self._send("POST", "/reset_prefix_cache?reset_running_requests=true")
        if not reset.json().get("success"):
            raise _OutageError("It keeps the cache of its earlier weights")

    async def _unload(self, weights: Weights) -> None:
        if weights.adapter_name and weights.adapter_name in await self._names():
            await self._send("POST", "/v1/unload_lora_adapter", {"lora_name": weights.adapter_name})

    async def _take_fingerprint(self) -> None:
        if self._weights and not self._weights.adapter_name:
            self._fingerprint = await self._probe()

    async def _probe(self) -> Completion:
        return await self._complete([1, 2, 3], 4, {"seed": 0})

    async def _names(self) -> list[str]:
        return [x["id"] for x in (await self._send("GET", "/v1/models")).json()["data"]]

    async def _send(
        self, method: str, route: str, body: Values | None = None, is_load: bool = False
    ) -> httpx.Response:
        try:
            response = await self._http.request(method, self.url + route, json=body)
        except httpx.HTTPError as error:
            raise _OutageError(brief(error)) from None
        status = response.status_code
        if status in (401, 403):
            raise self.error(f"wants a key, or another one. Put it in {KEY_VARIABLE}.")
        if status in (429, 502, 503, 504) or (status == 500 and not is_load):
            raise _OutageError(_RefusalError(response))
        if not response.is_success:
            raise _RefusalError(response)
        if route == "/v1/completions":
            self._answered_at = time.monotonic()
        return response

    async def _patiently(self, attempt: Callable[[], Awaitable[T]], problem: str, advice: str) -> T:
        """A request may wait in the server's queue for as long as others are answered."""
        started = time.monotonic()

        def silence(since: float) -> float:
            return time.monotonic() - max(since, self._answered_at)

        async def watched() -> T:
            task, began = asyncio.ensure_future(attempt()), time.monotonic()
            try:
                while not task.done() and (left := self._timeout / 2 - silence(began)) > 0:
                    await asyncio.wait([task], timeout=left)
                if not task.done():
                    raise _OutageError("It has stalled")
                return task.result()
            except _OutageError:
                self._is_in_doubt = True
                raise
            finally:
                task.cancel()

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_OutageError),
            stop=lambda state: silence(started) >= self._timeout or state.idle_for >= self._timeout,
            wait=tenacity.wait_exponential(_FIRST_PAUSE, _LONGEST_PAUSE),
            reraise=True,
        )
        try:
            result: T = await retrying(watched)
        except _OutageError as outage:
            raise self.error(
                f"has not answered for {self._timeout:g} s ({outage}). Start it again, or name "
                "another with --sampler. If it is only slow, raise --sampler-timeout."
            ) from None
        except _RefusalError as refusal:
            raise self.error(f"{problem} ({refusal}). {advice}") from None
        return result
