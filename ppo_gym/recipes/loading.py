"""Opens a trained agent from its run folder."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from ppo_gym import agents
from ppo_gym.algorithm.agent import Agent, observation_device
from ppo_gym.algorithm.observations import as_batch
from ppo_gym.algorithm.stepping import within_bounds
from ppo_gym.compute.devices import choose_device
from ppo_gym.compute.tensors import trained_tensors
from ppo_gym.errors import InputError
from ppo_gym.runs.checkpoints import WEIGHTS
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.names import LANGUAGE_AGENT, MLP_AGENT
from ppo_gym.runs.spaces import space_from_json


class Policy:
    """A trained `agent`, ready to act on one observation at a time."""

    def __init__(self, agent: Agent, action_space: Space) -> None:
        self.agent = agent
        self._action_space = action_space
        self._cache: dict[str, Any] = {}

    @torch.no_grad()
    def predict(self, observation: Any, deterministic: bool = True) -> Any:
        """The action for one raw observation, ready for `env.step`."""
        obs = as_batch(observation, observation_device(self.agent))
        actions, *_ = self.agent.act(obs, np.zeros(1, int), self._cache, deterministic)
        return within_bounds(actions.cpu().numpy(), self._action_space)[0]


def load(
    run_dir: str | Path, agent: Any = None, device: str = "cpu", checkpoint: str | int = "last"
) -> Policy:
    """The policy of a run's checkpoint: `"last"`, `"best"` by evaluation, or an iteration's.

    A run folder runs no code, so only built-in agents are rebuilt. For your own, pass one as
    `agent`, built as it was for training.
    """
    folder, where = RunFolder.open(run_dir), choose_device(device)
    if "ppo" not in folder.config:
        raise InputError(f"{folder.path} is no PPO run. Its model is in the folder above it.")
    chosen = folder.checkpoints.choose(checkpoint)  # before a large model loads
    with folder.reading():
        action_space = space_from_json(folder.config["env"]["action_space"])
        advice = "Build it again there, and call ppo_gym.load(run_dir, agent=agent)."
        agent = rebuild_agent(folder, advice) if agent is None else agent
    chosen.load(WEIGHTS, trained_tensors(agent))
    return Policy(agent.to(where).eval(), action_space)


def rebuild_agent(folder: RunFolder, in_a_script: str) -> Any:
    """As it was before training. `in_a_script` says what to do if it is no built-in one."""
    recorded, env = folder.config["agent"], folder.config["env"]
    if recorded["class"] == MLP_AGENT:
        both = (space_from_json(env[name]) for name in ("observation_space", "action_space"))
        return agents.MLPAgent(*both, **recorded["settings"])
    settings = recorded.get("settings", {})
    if recorded["class"] != LANGUAGE_AGENT or not (settings["model"] and settings["tokenizer"]):
        raise InputError(
            f"The agent of {folder.path} ({recorded['class']}) was built in a script. {in_a_script}"
        )
    agent = agents.LanguageAgent(**settings)
    if agent.frozen_fingerprint != recorded["frozen_weights"]:
        raise InputError(
            f'"{settings["model"]}" has changed since {folder.path} was trained on top of it. Put '
            'the original back, or point "model" in config.json to it.'
        )
    return agent
