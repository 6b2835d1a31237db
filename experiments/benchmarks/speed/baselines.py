"""Stable-Baselines3 and SBX, which share an interface."""

import importlib
import time

import torch
import work
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

case, options = work.options()
torch.set_num_threads(options["threads"])
PPO = importlib.import_module(options["library"]).PPO


class UntilSolved(BaseCallback):
    def _on_step(self):
        ended = [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]
        returns.extend(ended)
        return not (ended and work.is_solved(returns))


if case == "solve":
    returns, budget = [], 100_000
    model = PPO(  # CartPole-v1 in the RL Zoo
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8, seed=options["seed"]),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left,
        seed=options["seed"],
        device="cpu",
    )
    model.learn(budget, UntilSolved())
    work.report(reached=work.is_solved(returns), steps=model.num_timesteps)
else:
    env_id, envs, steps, minibatches, epochs, iterations = work.CONTROL[case]
    model = PPO(
        "MlpPolicy",
        make_vec_env(env_id, envs, seed=options["seed"]),
        n_steps=steps,
        batch_size=envs * steps // minibatches,
        n_epochs=epochs,
        learning_rate=2.5e-4,
        policy_kwargs={"net_arch": {"pi": [64, 64], "vf": [64, 64]}},
        seed=options["seed"],
        device="cpu",
    )
    model.learn(work.WARM_UP * envs * steps)
    started = time.perf_counter()
    model.learn(iterations * envs * steps, reset_num_timesteps=False)
    work.report(seconds=(time.perf_counter() - started) / (iterations * envs * steps))
