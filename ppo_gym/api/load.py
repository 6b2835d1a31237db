"""`ppo_gym.load`: opens a trained agent from its run folder."""

import os

from ppo_gym.algorithm.agent import Agent, AgentHooks, module_of
from ppo_gym.algorithm.reference import Reference
from ppo_gym.api.generate import Speaker
from ppo_gym.api.policy import Policy
from ppo_gym.api.stored import check_is_ppo, rebuild_agent
from ppo_gym.distributed.devices import choose_device
from ppo_gym.runs.checkpoints import WEIGHTS
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.parent import check_same_policy, load_start_from_parent
from ppo_gym.runs.spaces import space_from_json
from ppo_gym.tensors import trained_tensors

_IN_A_SCRIPT = "Build it again there, and call ppo_gym.load(run_dir, agent=agent)."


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
    folder = RunFolder.open(run_dir)
    choose_device(device)  # to refuse it before a large model loads
    check_is_ppo(folder)
    if checkpoint != "start":
        folder.checkpoints.choose(checkpoint, WEIGHTS)  # likewise
    with folder.reading():
        action_space = space_from_json(folder.config["env"]["action_space"])
        observation_space = space_from_json(folder.config["env"]["observation_space"])
        if agent is None:
            agent = rebuild_agent(folder, _IN_A_SCRIPT)
        check_same_policy(folder, AgentHooks.of(agent).describe().get("settings", {}))
    tensors = trained_tensors(module_of(agent))
    if checkpoint != "start":
        folder.checkpoints.read(checkpoint, lambda x: x.load(WEIGHTS, tensors), WEIGHTS)
    elif not folder.load_start(tensors):  # the first two releases kept none
        if "parent" in folder.config:
            load_start_from_parent(folder, agent)
        elif folder.reference.exists():  # it is the policy's start, whatever its base is by now
            policy = {name: tensors[name] for name in Reference(agent).tensors}
            folder.load_reference(policy, {})
    module_of(agent).to(choose_device(device, AgentHooks.of(agent).prefers_cpu)).eval()
    speaks = "tokenizer" in folder.config["env"]["settings"] and hasattr(agent, "tokenizer")
    speaker = Speaker.of_run(agent, folder, trust_code) if speaks else None
    return Policy(agent, action_space, observation_space, speaker)
