"""What the ranks run. It works in one process too, which gives the results to compare with."""

import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

import gymnasium as gym
import torch
from stand_in import StandIn

from helpers import (
    B,
    letter_tokenizer,
    make_ppo,
    mlp_for,
    share_of_a,
    text_envs,
    tiny_agent,
    tiny_model,
    weights_of,
)
from ppo_gym.agents import LanguageAgent
from ppo_gym.algorithm.losses import clipped_loss
from ppo_gym.distributed import ranks, sharding
from ppo_gym.errors import InputError, RankError
from ppo_gym.supervised import dpo, reward_model, sft

SIZE = int(os.environ.get("WORLD_SIZE", 1))
PROMPTS = [
    a + b * n
    for a, b, n in zip("abcdefgabcdefgca", "gfedcbacdefgabba", [0, 1, 4, 9] * 4, strict=True)
]
SAME_DATA = {  # the agent's settings and PPO's
    "plain": ({}, {}),
    "by-episode": ({"critic": "separate", "train_blocks": 1}, {"loss_reduction": "episode"}),
    "lora": (
        {"lora_rank": 2, "gradient_checkpointing": True},
        {"adaptive_kl": 0.01, "norm_reward": True},
    ),
    "warm-up": ({"critic": "separate"}, {"critic_warmup": 1}),
    "by-steps": (
        {"kind": "llama", "train_blocks": 1, "frozen_dtype": "bf16"},
        {"num_steps": 5, "kl_in": "loss"},
    ),
}


def all_but_one(prompts, completions):
    """One episode is left out, so that the ranks have unequal numbers of micro-batches."""
    scores = share_of_a(completions)
    return [
        None if x == PROMPTS[3] else len(x) / 5 + y for x, y in zip(prompts, scores, strict=True)
    ]


def same_data(name, shard, iterations):
    """Greedy replies depend on the prompt alone, so any number of ranks plays the same episodes."""
    agent_settings, settings = SAME_DATA[name]
    agent = tiny_agent(**agent_settings)
    act = agent.act
    agent.act = lambda obs, env_ids, cache, _: act(obs, env_ids, cache, True)
    envs = text_envs(16 // SIZE, prompts=PROMPTS, reward=all_but_one, end_tokens=[B, 4, 5])
    ppo = make_ppo(
        envs,
        agent,
        shard=shard,
        num_iterations=iterations,
        num_minibatches=1,
        micro_batch_size=1,
        max_grad_norm=1e9 if iterations == 1 else 0.1,
        learning_rate=1e-3,
        adam_epsilon=1e-5,  # or the rounding in a gradient of 0 would make a whole step
        anneal_lr=False,
        **settings,
    )
    *_, report = ppo.iterate()
    moments = sharding.full_tensors(ppo.learner.optimizer.tensors())
    return {
        "gradient": {name: 10 * x for name, x in moments.items() if name.endswith(".mean")},
        "weights": sharding.full_tensors(ppo.learner.optimizer.weights),
        "metrics": {k: v for k, v in report.metrics.items() if "time" not in k and "SPS" not in k},
        "steps": ranks.all_gather(int(report.rollout.valid.sum())),
        "lengths": [episode.length for episode in report.episodes],
    }


def gradients():
    results = {
        (name, shard): same_data(name, shard, 1 if name != "warm-up" else 2)
        for name in SAME_DATA
        for shard in (False, True)
    }
    results |= {("three", shard): same_data("lora", shard, 3) for shard in (False, True)}
    if ranks.rank() == 0:
        torch.save(results, f"gradients{SIZE}.pt")


def training():
    learning()
    narrow()
    ahead()


def narrow():
    """A checkpoint in bf16, loaded for sharding and loaded whole."""
    if ranks.rank() == 0:
        tiny_model("qwen2", tie_word_embeddings=True).bfloat16().save_pretrained("bf16")
        letter_tokenizer().save_pretrained("bf16")
    results = ranks.all_gather({})[0]
    for precision, shard in product(("fp32", "bf16"), (False, True)):
        agent = LanguageAgent("bf16", letter_tokenizer(), shard=shard, precision=precision)
        loaded = {str(weight.dtype) for weight in agent.model.parameters()}
        ppo = make_ppo(text_envs(), agent, shard=shard, run_dir=f"narrow-{precision}-{shard}")
        widths, kept = set(), []
        block = agent.model.model.layers[0].mlp.down_proj
        block.register_forward_hook(
            lambda _, x, y, seen=widths: seen.add(len(y)) if y.requires_grad else None
        )

        def note(tensor, kept=kept):
            kept.append(sorted(tensor.shape))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            ppo.train()
        results[f"{precision}-{shard}"] = {
            "loaded": sorted(loaded),
            "checksums": agent.describe_weights(),
            "is_packed": widths == {1},
            "keeps_a_block": sorted(block.weight.shape) in kept,
        }
    if ranks.rank() == 0:
        Path("narrow.json").write_text(json.dumps(results), "utf-8")


def ahead():
    """Under staleness: replicated on our own sampler, and sharded on a server."""
    if ranks.rank() == 0:
        tiny_model("llama").save_pretrained("llama")
        letter_tokenizer().save_pretrained("llama")
    server = StandIn("llama") if ranks.rank() == 0 else None
    url, results = ranks.all_gather(server and server.url)[0], {}
    for name, shard, own in (
        ("copy", False, {}),
        ("all", True, {"sampler": url}),
        ("adapter", True, {"sampler": url, "lora_rank": 2}),
    ):
        agent, reports, passes = (
            LanguageAgent("llama", shard=shard, precision="fp32", **own),
            [],
            [],
        )
        settings = {"max_staleness": 1, "num_iterations": 3, "learning_rate": 1e-2}
        envs = text_envs(4, max_new_tokens=40, end_tokens=[])
        ppo = make_ppo(envs, agent, shard=shard, run_dir=f"ahead-{name}", **settings)
        agent._trunk.register_forward_hook(lambda *_, seen=passes: seen.append(1))
        ppo.train(callbacks=[reports.append])
        results[name] = [x.metrics["sampler/gap"] for x in reports], len(passes)
    for staleness in (0, 1):
        calls = []

        def fails_on_one_rank(completions, calls=calls):
            calls.append(1)
            assert (len(calls), ranks.rank()) != (3, 1), "down"
            return share_of_a(completions)

        agent = LanguageAgent("llama", shard=True, precision="fp32", sampler=url)
        settings = {
            "max_staleness": staleness,
            "num_iterations": 99,
            "run_dir": f"failed-{staleness}",
        }
        with suppress(InputError, RankError):
            make_ppo(text_envs(4, reward=fails_on_one_rank), agent, **settings).train()
    if ranks.rank() == 0:
        Path("ahead.json").write_text(json.dumps(results), "utf-8")


def stages():
    """A batch of 3 and a last one of 1 leave the ranks with unequal work."""
    pairs = [{"prompt": x, "chosen": "a" + x[:2], "rejected": "e"} for x in PROMPTS[:12]]
    rows = [{"prompt": x["prompt"], "completion": x["chosen"]} for x in pairs]
    usual = {"batch_size": 3, "micro_batch_size": 1, "learning_rate": 1e-3, "eval_data": 2}
    usual |= {"precision": "fp32", "quiet": True}
    for stage, data, own in (
        (sft, rows, {}),
        (reward_model, pairs, {}),
        (dpo, pairs, {"lora_rank": 2}),
    ):
        for shard in (False, True)[:SIZE]:
            out = Path(f"{stage.__name__}-{SIZE}-{shard}")
            result = stage("model", data, out, shard=shard, **usual | own)
            if ranks.rank() == 0:
                (out / "held_out.json").write_text(json.dumps(result.held_out), "utf-8")


def telling_loss(batch):
    """Its metrics differ between the ranks, in their names and in their order."""
    metrics = {"b": 100.0, "a": 1.0, "own": 7.0} if ranks.rank() else {"a": 1.0, "b": 100.0}
    return clipped_loss(batch), metrics


def cartpole(shard, **settings):
    envs = gym.make_vec("CartPole-v1", 8)
    agent = mlp_for(envs, seed=int(os.environ.get("RANK", 0)), norm_obs=True)  # PPO must align them
    usual = {"num_steps": 32, "norm_reward": True, "target_kl": 0.02}
    usual |= {"update_epochs": 2, "num_minibatches": 2, "learning_rate": 1e-2}
    usual |= {"eval_envs": gym.make_vec("CartPole-v1", 3), "eval_episodes": 7, "anneal_lr": False}
    return make_ppo(envs, agent, shard=shard, **usual | settings)


def text(shard, **settings):
    envs = text_envs(prompts=PROMPTS, eval_prompts=4)
    usual = {"learning_rate": 1e-2, "eval_episodes": 20, "anneal_lr": False}
    return make_ppo(envs, tiny_agent(), shard=shard, eval_envs=envs.held_out(), **usual | settings)


def copy_in_mid_run(name, report):
    if report.iteration == 7 and ranks.rank() == 0:
        shutil.copytree(name, f"{name}-resumed")


def learning():
    results = {}
    for make, shards in ((cartpole, (False, True)), (text, (True,))):
        for shard in shards:
            name = f"{make.__name__}-{shard}"
            usual = {"num_iterations": 8, "eval_every": 8, "checkpoint_every": 6}
            ppo = make(shard, run_dir=name, **usual)
            result = ppo.train(callbacks=[partial(copy_in_mid_run, name)])
            make(shard, run_dir=f"{name}-resumed", **usual).train(resume=True)
            optimizer = ppo.learner.optimizer
            held = [*optimizer.weights.values(), *optimizer.tensors().values()]
            results[name] = {
                "returns": [result.before.mean_return, result.after.mean_return],
                "episodes": len(result.after.episodes),
                "share": sum(sharding.local_shard(x).numel() for x in held)
                / sum(x.numel() for x in held),
                "sums": ranks.all_gather(0 if shard else float(weights_of(ppo.agent).sum())),
            }
    [report] = cartpole(False, extend={"policy_loss": telling_loss}).iterate()
    results["metrics"] = report.metrics
    results["callbacks"] = ranks.all_gather(callbacks_on_one_rank())
    if ranks.rank() == 0:
        Path("learning.json").write_text(json.dumps(results), "utf-8")


def callbacks_on_one_rank():
    def fail_later(report):
        return 1 / (report.iteration - 3)

    ppo = cartpole(False, num_iterations=99, checkpoint_every=99, run_dir="callbacks")
    try:
        ppo.train(callbacks=[fail_later] if ranks.rank() else [])
    except Exception as error:
        return type(error).__name__


def gathers():
    """A soak test by hand: `torchrun --nproc-per-node 2 scenarios.py gathers 20000`."""
    ppo = text(shard=True, num_iterations=2)
    list(ppo.iterate())
    weights = ppo.learner.optimizer.weights
    first = sharding.full_tensors(weights)
    for _ in range(int(sys.argv[2])):
        again = sharding.full_tensors(weights)
        assert all(torch.equal(first[name], again[name]) for name in first)
    print("Gathered alike", sys.argv[2], "times")


def stop(how):
    """Rank 1 gets a signal in the fourth iteration."""
    ppo = cartpole(shard=True, num_iterations=6, checkpoint_every=2, eval_every=9, run_dir="run")

    def step(actions, step=ppo.envs.step):
        if ppo.iteration == 3 and ranks.rank() == 1:
            os.kill(os.getpid(), how)
        return step(actions)

    ppo.envs.step = step
    ppo.train()


if __name__ == "__main__":
    stops = {"kill": partial(stop, signal.SIGKILL), "terminate": partial(stop, signal.SIGTERM)}
    ({"gradients": gradients, "stages": stages, "training": training, "gathers": gathers} | stops)[
        sys.argv[1]
    ]()
