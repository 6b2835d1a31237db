"""Vector envs that speak in torch's tensors or JAX's arrays. `devices/` has those on a device."""

import subprocess
import sys

import gymnasium as gym
import pytest
import torch

import ppo_gym
from control_envs import Tensors
from helpers import make_ppo, weights_of


def test_a_torch_env_trains_as_its_numpy_twin_does():
    def weights(wrap):
        ppo = make_ppo(wrap(gym.make_vec("Pendulum-v1", 3)), num_steps=16, num_iterations=2)
        list(ppo.iterate())
        return weights_of(ppo.agent)

    assert torch.equal(weights(gym.wrappers.vector.NumpyToTorch), weights(lambda envs: envs))


def test_a_torch_env_learns_from_its_class():
    result = ppo_gym.make(
        Tensors, num_envs=16, num_steps=16, num_iterations=15, learning_rate=3e-3, quiet=True
    ).train()
    assert result.after.mean_return > result.before.mean_return + 0.3
    assert ppo_gym.load(result.run_dir).predict(torch.tensor([1.0, 0])) < 0


@pytest.mark.slow
def test_a_jax_env_trains_from_its_id():
    """In a process of its own, since JAX's threads do not survive the forks of other tests."""
    flags = "--num-iterations 3 --num-steps 32 --num-envs 16 --eval-episodes 16 --eval-every 9"
    command = [sys.executable, "-m", "ppo_gym", "train", "phys2d/CartPole-v1", *flags.split()]
    subprocess.run([*command, "--episode-step-limit", "60", "--run-dir", "run"], check=True)
    before, after = ppo_gym.compare("run").runs[0].curves["eval/episodic_return"].values
    assert after > 1.5 * before
