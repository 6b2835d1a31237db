"""Acts for a language agent on vLLM servers, and holds them to the agent's own log-probs."""

import asyncio
import atexit
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from ppo_gym.agents.language.precision import TRIAL_TEXT
from ppo_gym.agents.language.sampling.sampler import Streams
from ppo_gym.agents.language.sampling.server_sampler import ServerSampler, in_background
from ppo_gym.agents.language.sampling.vllm_client import VllmClient, Weights
from ppo_gym.agents.language.sampling.weight_folders import WeightFolders
from ppo_gym.agents.language.tokens import TokenStore, legal_ids, unpadded
from ppo_gym.config.agents import LanguageSettings
from ppo_gym.distributed import ranks
from ppo_gym.rollout.chunks import Chunk, Request

if TYPE_CHECKING:
    from ppo_gym.agents.language.agent import LanguageAgent

# Of log-probs at a temperature of 1, on average. bf16 makes a gap of 0.02 to 0.04.
_LARGEST_GAP, _VISIBLE_CHANGE = 0.12, 0.02
_TRIAL_PROMPTS, _TRIAL_TOKENS = range(1, 17), 3  # many short replies take few steps

T = TypeVar("T")


def connect(settings: LanguageSettings, for_adapters: bool) -> list[VllmClient]:
    servers = [VllmClient(url, settings.sampler_timeout) for url in dict.fromkeys(settings.sampler)]
    _on_each(servers, lambda server: server.connect(for_adapters))
    return servers


class ServerActor:
    """The agent's `RemoteActor`. It makes no pass of the agent's but when weights are sent."""

    observes_on_cpu = True

    def __init__(
        self, agent: "LanguageAgent", servers: list[VllmClient], folders: WeightFolders
    ) -> None:
        self._agent, self._servers, self._folders = agent, servers, folders
        self._weights: Weights | None = None
        self._trials: dict[
            VllmClient, tuple[Tensor, Tensor]
        ] = {}  # its last new log-probs, and ours
        lengths = [agent.longest_sequence, *(x.served.get("max_model_len") for x in servers)]
        self.longest_sequence = min(filter(None, lengths), default=None)

    def check(self) -> None:
        """Another model's weights must not be replaced. Under our model's name they may be those
        that a killed run has left. An adapter replaces none, and is checked once it is sent."""
        ours = PurePath(self._agent.settings.model or "").name
        for server in () if self._agent.settings.lora_rank else self._servers:
            if ours != PurePath(server.served.get("root") or server.served["id"]).name:
                self._check_gap(server, *self._trial(server), is_first=True)

    def send_weights(self) -> None:
        agent, is_first = self._agent, self._weights is None
        if is_first:
            atexit.register(self.release)  # for a script that leaves `iterate` early
        earlier, self._weights = self._weights, self._folders.write(agent.model, agent.is_sharded)
        weights = self._weights
        ranks.on_rank_zero(partial(_on_each, self._servers, lambda x: x.use(weights, load=True)))
        if ranks.rank() > 0:
            _on_each(self._servers, lambda server: server.use(weights, load=False))
        if earlier:
            self._folders.remove(earlier)
        for server in self._servers:
            self._check_it_took(server, is_first)

    def release(self) -> None:
        atexit.unregister(self.release)
        self._weights, self._trials = None, {}
        try:
            _on_each(self._servers, lambda server: server.release(unload=ranks.rank() == 0))
        finally:
            self._folders.close()

    def act_in_chunks(
        self, requests: list[Request], cache: dict[str, Any], deterministic: bool
    ) -> list[Chunk]:
        if "sampler" not in cache:
            cache["sampler"] = self._sampler(self._servers, None if deterministic else Streams())
        return cache["sampler"].sample(requests)

    def act(
        self,
        obs: dict[str, Tensor],
        env_ids: np.ndarray,
        cache: dict[str, Any],
        deterministic: bool,
    ) -> tuple[Tensor, ...]:
        """For an env that is stepped: a request for each token."""
        masks = [ids.tolist() for ids in legal_ids(obs.get("allowed_ids"))] or [[]] * len(env_ids)
        requests = [
            Request(env, tokens, 1, legal=partial(_always, legal))
            for env, tokens, legal in zip(env_ids.tolist(), unpadded(obs), masks, strict=True)
        ]
        chunks = _all_of(
            partial(self.act_in_chunks, cache=cache, deterministic=deterministic), requests
        )
        tokens, log_probs = _joined(chunks)
        return tokens.to(self._agent.model.device), log_probs

    def parameters(self) -> Iterator[nn.Parameter]:
        return self._agent.parameters()

    def new_store(self) -> TokenStore:
        return self._agent.new_store()

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        self._agent.check_spaces(observation_space, action_space)

    def _sampler(self, servers: list[VllmClient], streams: Streams | None) -> ServerSampler:
        agent = self._agent
        return ServerSampler(servers, agent.settings.temperature, len(agent.tokenizer), streams)

    def _check_it_took(self, server: VllmClient, is_first: bool) -> None:
        theirs, ours = self._trial(server)
        self._check_gap(server, theirs, ours, is_first)
        their_last, our_last = self._trials.get(server, (torch.empty(0), ours))
        if not torch.equal(theirs, their_last):
            self._trials[server] = theirs, ours
        elif (ours - our_last).abs().mean() > _VISIBLE_CHANGE:
            raise server.error("samples as it did before it was given new weights. Read its log.")

    def _check_gap(self, server: VllmClient, theirs: Tensor, ours: Tensor, is_first: bool) -> None:
        gap = float((theirs - ours).abs().mean())
        if gap <= _LARGEST_GAP / self._agent.settings.temperature:
            return
        cause = "It has not taken all of the new weights: read its log."
        if is_first:
            cause = f"It serves {server.served['id']}: start it anew, on the model that is trained."
        raise server.error(
            f"gives log-probs that differ from ours by {gap:.2f}. {cause} If the model does not "
            "suit bf16, start it with --dtype float32."
        )

    @torch.no_grad()
    def _trial(self, server: VllmClient) -> tuple[Tensor, Tensor]:
        """Its log-probs of a few tokens that it samples, always from one seed, and ours."""
        text = self._agent.tokenizer.encode(TRIAL_TEXT) or [0]
        prompts = enumerate(np.resize(text, length) for length in _TRIAL_PROMPTS)
        requests = [Request(env, prompt, _TRIAL_TOKENS) for env, prompt in prompts]
        sample = self._sampler([server], Streams(seed=0)).sample
        chunks, store = ranks.on_rank_zero(partial(_all_of, sample, requests)), self.new_store()
        for chunk in chunks:
            store.add_chunk(chunk)
        tokens, theirs = _joined(chunks)
        batch = store.batch(np.arange(len(tokens)))
        return theirs, self._agent.log_prob(batch, tokens.to(batch.input_ids.device)).cpu()


def _on_each(
    servers: list[VllmClient], work: Callable[[VllmClient], Coroutine[Any, Any, None]]
) -> None:
    async def together() -> None:
        for result in await asyncio.gather(*map(work, servers), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    future = in_background(together())
    try:
        future.result()
    finally:
        future.cancel()


def _all_of(sample: Callable[[list[Request]], list[Chunk]], requests: list[Request]) -> list[Chunk]:
    chunks = sample(requests)
    while len(chunks) < len(requests):
        chunks += sample([])
    return sorted(chunks, key=lambda chunk: chunk.request.env)


def _joined(chunks: list[Chunk]) -> tuple[Tensor, Tensor]:
    tokens, log_probs = (
        np.concatenate([x.actions for x in chunks]),
        np.concatenate([x.log_probs for x in chunks]),
    )
    return torch.from_numpy(tokens), torch.from_numpy(log_probs)


def _always(legal: list[int], tokens: list[int]) -> list[int]:
    return legal
