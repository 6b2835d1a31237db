"""`ppo_gym.load`: opens a trained agent from its run folder."""

import os

from ppo_gym.algorithm.agent import Agent, AgentHooks, module_of
from ppo_gym.api.build import build_agent
from ppo_gym.api.generate import ReplyGenerator
from ppo_gym.api.policy import Policy
from ppo_gym.api.stored import check_built_in
from ppo_gym.config.envs import TextEnvSettings
from ppo_gym.distributed.devices import choose_device
from ppo_gym.runs.checkpoints import WEIGHTS
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.migrations import start_weights
from ppo_gym.runs.parent import settings_of
from ppo_gym.runs.record import check_same_policy, reading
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
