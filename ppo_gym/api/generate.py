"""Generates replies by running a one-turn dialogue env, so that they come as in training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from ppo_gym import envs
from ppo_gym.algorithm.agent import Agent, observation_device
from ppo_gym.api.stored import end_tokens
from ppo_gym.config.envs import ChatSettings, TextEnvSettings
from ppo_gym.config.fields import Values, checked
from ppo_gym.data.chat.messages import (
    Messages,
    Prompt,
    checked_prompt,
)
from ppo_gym.errors import InputError
from ppo_gym.rollout.stores import as_batch
from ppo_gym.runs.folder import RunFolder

if TYPE_CHECKING:
    from ppo_gym.envs.text.env import TextEnv

_LONGEST_PROMPT = 8192


class ReplyGenerator:
    """`settings` are `ChatSettings`. `missing_tools` says why the run's are not among them."""

    def __init__(self, agent: Any, settings: Values, missing_tools: str | None = None) -> None:
        self.agent, self._settings, self._missing_tools = agent, settings, missing_tools
        self.prompt: Prompt = ""
        self.choices: Sequence[str] | None = None
        self._made: tuple[object, TextEnv] | None = None

    @classmethod
    def of_run(cls, agent: Agent | None, run: RunFolder, trust_code: bool) -> "ReplyGenerator":
        env, missing = cast(TextEnvSettings, run.spec.env), None
        settings = ChatSettings.among(env.given()) | {
            "tools": None,
            "mcp": (),
            "end_tokens": end_tokens(run),
        }
        if run.record.built["env"].get("tools"):
            if env.environment_factory:
                missing = (
                    f"The tools of {run.path} belong to an environment, which needs a row of the "
                    "task. Use ppo-gym eval --replies, or pass generate(tools=[...])."
                )
            elif "env" in run.record.custom:
                missing = f"The tools of {run.path} are from a script. Pass them as tools=[...]."
            elif not trust_code:
                missing = f"{run.path} has tools, which are code. To run them, add --trust-code."
            else:
                settings |= {"tools": env.tools, "mcp": env.mcp}
        return cls(agent, settings, missing)

    @property
    def is_chat(self) -> bool:
        return bool(
            self.agent.tokenizer.chat_template and self._settings.get("chat_template", True)
        )

    @torch.no_grad()
    def turns(
        self,
        prompt: Prompt,
        deterministic: bool,
        max_new_tokens: int | None,
        tools: Sequence[Callable[..., object]] | None = None,
        choices: Sequence[str] | None = None,
    ) -> Messages:
        """All that follows the prompt: any calls and their results, and last the reply."""
        checked("max_new_tokens", max_new_tokens, int | None, at_least=1)
        self.prompt = checked_prompt(prompt, "The prompt")
        self.choices = choices
        env, cache = self._env(max_new_tokens, tools), dict[str, Any]()
        observation, info = env.reset(options={"max_length": self.agent.longest_sequence})
        terminated = False
        while not terminated:
            batch = as_batch(observation, observation_device(self.agent))
            with self.agent.kernel_settings():
                actions, *_ = self.agent.act(batch, np.zeros(1, int), cache, deterministic)
            observation, _, terminated, _, info = env.step(int(actions[0]))
        return info["messages"][1 if isinstance(self.prompt, str) else len(self.prompt) :]

    def close(self) -> None:
        if self._made is not None:
            self._made[1].close()

    def check_tools(self) -> None:
        if self._missing_tools:
            raise InputError(self._missing_tools)

    def _env(
        self, max_new_tokens: int | None, tools: Sequence[Callable[..., object]] | None
    ) -> "TextEnv":
        # A control run never imports these.
        from ppo_gym.envs.text.lengths import REPLY_TOKENS
        from ppo_gym.models.pretrained import context_beside

        if tools is None:
            self.check_tools()
        if self._made is None or self._made[0] != (max_new_tokens, tools):
            settings, tokenizer = dict(self._settings), self.agent.tokenizer
            settings |= {"max_new_tokens": max_new_tokens} if max_new_tokens else {}
            settings |= {"tools": tools} if tools else {}
            if not (settings.get("tools") or settings.get("mcp")):
                settings |= {"max_turns": 1, "response_template": None}
            # A chat must be answered, so a long one loses its oldest turns and is not left out.
            context = context_beside(tokenizer)
            reply = settings.get("max_new_tokens") or min(REPLY_TOKENS, context // 2)
            room = min(max(context - reply, context // 2), _LONGEST_PROMPT)
            settings |= {"max_new_tokens": reply, "max_prompt_tokens": room}
            self.close()
            env = envs.TextEnv(tokenizer=tokenizer, dialogue=lambda: _Asker(self), **settings)
            self._made = (max_new_tokens, tools), env
        return self._made[1]


@dataclass
class _Asker:
    """The `Dialogue`: it gives the prompt, and ends the episode after the reply."""

    generator: ReplyGenerator

    def start(self, rng: np.random.Generator) -> Prompt:
        return self.generator.prompt

    def respond(self, reply: str) -> tuple[None, float]:
        return None, 0.0

    def legal_replies(self) -> Sequence[str] | None:
        return self.generator.choices
