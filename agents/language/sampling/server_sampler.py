"""A `Sampler` whose replies are written by vLLM servers, all at the same time."""

import asyncio
import os
from collections.abc import Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

import numpy as np

from ppo_gym.agents.language.sampling.sampler import Streams
from ppo_gym.agents.language.sampling.vllm_client import VllmClient
from ppo_gym.distributed import ranks
from ppo_gym.envs.text.calls.threads import event_loop
from ppo_gym.rollout.chunks import Chunk, Request

# A reply comes in pieces, so that a slow server is told from a stalled one. Stop strings are looked
# for here, so that a reply ends on the same token as on any sampler, and the rest is wasted.
_PIECE, _PIECE_WITH_STOPS = 512, 32
_SECONDS_BETWEEN_LOOKS = 0.02  # at the envs' answers

T = TypeVar("T")


class ServerSampler:
    def __init__(
        self,
        servers: list[VllmClient],
        temperature: float,
        vocabulary_size: int,
        streams: Streams | None,
    ) -> None:
        """Without `streams` it takes the likeliest tokens."""
        self._servers, self._temperature = servers, temperature if streams else 0.0
        self._vocabulary_size, self._streams = vocabulary_size, streams
        self._replies: list[Future[Chunk]] = []

    def sample(self, requests: list[Request]) -> list[Chunk]:
        for request in requests:
            # An episode stays with one server, which has its earlier turns in its cache.
            server = self._servers[(request.env + ranks.rank()) % len(self._servers)]
            rng = np.random.default_rng(self._streams.seed(request.env) if self._streams else 0)
            self._replies.append(in_background(self._reply(server, request, rng)))
        try:
            done = wait(self._replies, _SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED).done
            chunks = [reply.result() for reply in self._replies if reply in done]
        except BaseException:
            for reply in self._replies:
                reply.cancel()
            raise
        self._replies = [reply for reply in self._replies if reply not in done]
        return chunks

    async def _reply(self, server: VllmClient, request: Request, rng: np.random.Generator) -> Chunk:
        prompt, masks = request.sequence.tolist(), list[np.ndarray]()
        tokens: list[int] = []
        log_probs: list[float] = []
        while True:
            options: dict[str, Any] = {
                "temperature": self._temperature,
                "seed": int(rng.integers(2**31)),
                "stop_token_ids": sorted(request.stop_actions),
            }
            most = min(
                request.limit - len(tokens), _PIECE_WITH_STOPS if request.is_stop else _PIECE
            )
            if legal := (request.legal(tokens) if request.legal else []):
                most, options["allowed_token_ids"] = 1, legal  # a mask holds for a whole request
                masks.append(np.array(legal, np.int32))
            piece = await server.complete(prompt + tokens, most, **options)
            for token, log_prob in zip(*piece, strict=True):
                if token >= self._vocabulary_size:  # a head can be wider than its tokenizer
                    if not self._temperature:
                        raise server.error(f"prefers the id {token}, which is no token.")
                    break  # it is drawn again
                tokens.append(token)
                log_probs.append(log_prob)
                if request.is_met_by(tokens):
                    return Chunk(
                        request, np.array(tokens), np.array(log_probs, np.float32), None, masks
                    )


def in_background(work: Coroutine[Any, Any, T]) -> Future[T]:
    """On a loop that no user's function can block."""
    return asyncio.run_coroutine_threadsafe(work, event_loop(os.getpid(), "sampler"))
