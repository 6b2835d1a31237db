"""`ppo_gym.load`: opens a trained agent from its run folder."""

import os
from dataclasses import replace
from typing import Any

from ppo_gym.algorithm.agent import AgentHooks, module_of
from ppo_gym.api import own
from ppo_gym.api.agents import build_agent
from ppo_gym.api.generate import ReplyGenerator
from ppo_gym.api.policy import Policy
from ppo_gym.api.stored import check_built_in, check_trusted
from ppo_gym.config.envs import TextEnvSettings
from ppo_gym.distributed.devices import choose_device
from ppo_gym.runs.checkpoints import WEIGHTS
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.migrations import start_weights
from ppo_gym.runs.parent import settings_of
from ppo_gym.runs.record import check_same_policy, reading
from ppo_gym.tensors import trained_tensors

_IN_A_SCRIPT = (
    "Give its class again, with --agent file.py:Class or agent=, or build it in the script and "
    "call ppo_gym.load(run_dir, agent=agent)."
)


def load(
    run_dir: str | os.PathLike,
    agent: Any = None,
    device: str = "cpu",
    checkpoint: str | int = "last",
    *,
    trust_code: bool = False,
) -> Policy:
    """The policy of a run's checkpoint: `"last"`, `"best"` by evaluation, an iteration's, or the
    one that training began with, `"start"`.

    A run folder runs no code. So an agent that the run names is imported only with `trust_code`,
    as are the tools of `generate`. Any other agent of your own is given as `agent`: its class, or
    one that is built as it was for training.
    """
    run = RunFolder.open(run_dir)
    spec = run.spec
    choose_device(device)  # to refuse it before a large model loads
    if checkpoint != "start":
        run.checkpoints.choose(checkpoint, WEIGHTS)  # likewise
    with reading(run.path):
        observation_space, action_space = (
            run.record.space("observation"),
            run.record.space("action"),
        )
        if agent is None:
            check_built_in(run, ["agent"], _IN_A_SCRIPT)
            check_trusted(run, [spec.own.agent], trust_code)
    if not own.is_built(agent):
        if agent is not None:
            spec = replace(spec, own=replace(spec.own, agent=agent))
        with reading(run.path):
            agent = build_agent(spec, observation_space, action_space, run)
    check_same_policy(run.path, run.record, settings_of(agent))
    tensors = trained_tensors(module_of(agent))
    if checkpoint != "start":
        run.checkpoints.read(checkpoint, lambda x: x.load(WEIGHTS, tensors), WEIGHTS)
    elif not run.load_start(tensors):
        start_weights.load_start(run, agent)
    module_of(agent).to(choose_device(device, AgentHooks.of(agent).prefers_cpu)).eval()
    generator = None
    if isinstance(spec.env, TextEnvSettings) and hasattr(agent, "tokenizer"):
        generator = ReplyGenerator.of_run(agent, run, trust_code)
    return Policy(agent, action_space, observation_space, generator)
