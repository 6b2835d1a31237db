"""`ppo_gym.load`: opens a trained agent from its run folder."""

import os
from collections.abc import Callable, Sequence

import numpy as np
import torch
from gymnasium import Space

from ppo_gym.algorithm.agent import Agent, module_of, observation_device
from ppo_gym.algorithm.stepping import within_bounds
from ppo_gym.compute.devices import choose_device
from ppo_gym.compute.observations import as_batch
from ppo_gym.compute.tensors import Tree, trained_tensors
from ppo_gym.data.messages import Prompt
from ppo_gym.errors import InputError
from ppo_gym.recipes.rebuilding import check_is_ppo, rebuild_agent
from ppo_gym.recipes.speaking import Speaker
from ppo_gym.runs.checkpoints import WEIGHTS
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.spaces import space_from_json

_IN_A_SCRIPT = "Build it again there, and call ppo_gym.load(run_dir, agent=agent)."


class Policy:
    """A trained `agent`, ready to act on one observation at a time."""

    def __init__(self, agent: Agent, action_space: Space, speaker: Speaker | None = None) -> None:
        self.agent, self._speaker = agent, speaker
        self._action_space = action_space
        self._cache: dict[str, object] = {}

    @torch.no_grad()
    def predict(self, observation: Tree, deterministic: bool = True) -> Tree:
        """The action for one raw observation, ready for `env.step`."""
        obs = as_batch(observation, observation_device(self.agent))
        actions, *_ = self.agent.act(obs, np.zeros(1, int), self._cache, deterministic)
        return within_bounds(actions.cpu().numpy(), self._action_space)[0]

    def generate(
        self,
        prompt: Prompt,
        *,
        deterministic: bool = False,
        max_new_tokens: int | None = None,
        tools: Sequence[Callable[..., object]] | None = None,
    ) -> str:
        """A language model's reply to text or to messages, sampled as in training.

        It has the run's system prompt, stops, temperature and tools. `tools` stand in for those
        that a script gave the run.
        """
        if self._speaker is None:
            raise InputError("This is no language model of a text env. Use predict(observation).")
        return self._speaker.turns(prompt, deterministic, max_new_tokens, tools)[-1]["content"]


def load(
    run_dir: str | os.PathLike,
    agent: Agent | None = None,
    device: str = "cpu",
    checkpoint: str | int = "last",
    *,
    trust_code: bool = False,
) -> Policy:
    """The policy of a run's checkpoint: `"last"`, `"best"` by evaluation, an iteration's, or the
    one that training began with, `"start"`.

    A run folder runs no code, so only built-in agents are rebuilt. For your own, pass one as
    `agent`, built as it was for training. `generate` imports its tools only with `trust_code`.
    """
    folder, where = RunFolder.open(run_dir), choose_device(device)
    check_is_ppo(folder)
    chosen, parent = None, folder.config.get("parent")
    if checkpoint != "start":
        chosen = folder.checkpoints.choose(checkpoint, WEIGHTS)  # before a large model loads
    elif parent:
        return load(parent["run_dir"], agent, device, parent["iteration"], trust_code=trust_code)
    with folder.reading():
        action_space = space_from_json(folder.config["env"]["action_space"])
        if agent is None:
            agent = rebuild_agent(folder, _IN_A_SCRIPT)
    if chosen is not None:
        chosen.load(WEIGHTS, trained_tensors(module_of(agent)))
    module_of(agent).to(where).eval()
    if "tokenizer" not in folder.config["env"]["settings"] or not hasattr(agent, "tokenizer"):
        return Policy(agent, action_space)
    return Policy(agent, action_space, Speaker.of_run(agent, folder, trust_code))
