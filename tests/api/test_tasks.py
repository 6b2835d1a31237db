"""`tasks=`: a mix of envs."""

import json
from collections import Counter
from pathlib import Path

import gymnasium as gym
import pytest
import torch

import ppo_gym
from helpers import byte_tokenizer, collect, tiny_model, weights_of
from ppo_gym import InputError

QUICK = {"num_envs": 8, "num_iterations": 2, "eval_episodes": 8, "quiet": True}
POLES = {
    "short": {"env_id": "CartPole-v1", "env_kwargs": {"max_episode_steps": 3}, "weight": 3},
    "long": {"env_id": "CartPole-v1", "env_kwargs": {"max_episode_steps": 6}},
}
CONFIG = """
model = "m"
max_new_tokens = 5

[tasks.sums]
env_id = "ppo_gym/Text-v0"
prompts = "sums.txt"
reward = "check.py:ten"
eval_prompts = 4
weight = 3

[tasks.cards]
env_id = "Blackjack-v1"
max_new_tokens = 8
"""


@pytest.fixture
def text():
    tiny_model(vocab_size=258).save_pretrained("m"), byte_tokenizer().save_pretrained("m")
    Path("sums.txt").write_text("\n".join(f"{n} + 1 =" for n in range(20)), "utf-8")
    Path("check.py").write_text(
        "def ten(completions): return [10 + len(x) for x in completions]", "utf-8"
    )
    Path("mix.toml").write_text(CONFIG, "utf-8")
    return {"config": "mix.toml"}


@pytest.fixture(params=["control", "text"])
def mix(request):
    return request.getfixturevalue("text") if request.param == "text" else {"tasks": POLES}


def test_tasks_come_by_weight_in_whole_groups_and_each_has_its_curves(mix):
    ppo, reports = ppo_gym.make(**mix, **QUICK | {"num_envs": 32}, recipe="grpo"), []
    result = ppo.train(callbacks=[reports.append])
    first, second = ppo.envs.task_weights
    counts = Counter(x.info["task"] for report in reports for x in report.episodes)
    assert abs(counts[first] - 48) <= 4
    buffer = ppo.collector.collect(0)
    assert len({(x.group, x.task) for x in buffer.trajectories}) == 8

    for name, own in result.after.by_task.items():
        assert len(own.episodes) == 4
        assert reports[-1].metrics[f"eval/{name}/episodic_return"] == own.mean_return
    if first == "short":
        assert [reports[-1].metrics[f"tasks/{x}/episodic_return"] for x in POLES] == [3, 6]
    else:
        assert reports[-1].metrics["tasks/sums/episodic_return"] >= 10
        assert abs(reports[-1].metrics[f"tasks/{second}/episodic_return"]) <= 1
        assert len({x.info["prompt"] for x in result.after.by_task["sums"].episodes}) == 4


def test_a_callback_s_weights_count_and_are_resumed_exactly(mix, recwarn):
    def run(stop=None, **settings):
        ppo = ppo_gym.make(**mix, **QUICK | {"num_iterations": 4}, **settings)
        first, reports = next(iter(ppo.envs.task_weights)), []

        def shift(report):
            reports.append(report)
            if report.iteration == 1:
                ppo.envs.task_weights[first] = 0
            return report.iteration == stop

        ppo.train(callbacks=[shift])
        return ppo, first, reports

    unbroken, first, reports = run()
    assert first in {x.info["task"] for x in reports[0].episodes}
    assert first not in {x.info["task"] for x in reports[-1].episodes}
    run(stop=2, run_dir="run")
    result = ppo_gym.resume("run", trust_code=True, quiet=True)
    assert torch.equal(weights_of(ppo_gym.load("run").agent), weights_of(unbroken.agent))
    assert ppo_gym.evaluate("run", trust_code=True).mean_return == result.after.mean_return
    assert not [x for x in recwarn if x.category is ppo_gym.InputWarning]


def test_a_text_mix_is_the_same_in_chunks_and_by_steps(text):
    ppo = ppo_gym.make(**text, **QUICK, precision="fp32")
    chunks, steps = (collect(x, ppo.agent) for x in (ppo.envs, gym.vector.VectorWrapper(ppo.envs)))
    assert sorted((x.env, x.task, x.episode.score) for x in chunks.trajectories) == sorted(
        (x.env, x.task, x.episode.score) for x in steps.trajectories
    )
    [report] = ppo_gym.make(**text, **QUICK | {"num_iterations": 1}, num_steps=24).iterate()
    assert len(report.episodes) > 16


def test_the_commands_take_a_mix_and_guard_each_task(text, cli, refusal):
    assert "cards" in cli("train --config mix.toml --preview")
    printed = cli(
        "train --config mix.toml --num-envs 4 --num-iterations 1 --eval-episodes 4 --run-dir run"
    )
    assert printed.count("   sums") == 2
    assert "check.py" in refusal("eval run")
    assert json.loads(cli("eval run --trust-code --json"))["tasks"].keys() == {"sums", "cards"}
    assert "tasks" in cli("eval run --trust-code --model m --json")
    cli("resume run --num-iterations 2 --max-new-tokens 9 --trust-code")
    tasks = json.loads(Path("run/config.json").read_bytes())["spec"]["env"]["tasks"]
    assert [x["max_new_tokens"] for x in tasks.values()] == [9, 9]
    cli("export run out"), cli("compare run")
    Path("sums.txt").write_text("\n".join(f"{n} + 2 =" for n in range(20)), "utf-8")
    assert "prompts have changed" in refusal("resume run --num-iterations 3 --trust-code")


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ({"a": "CartPole-v1", "b": "Acrobot-v1"}, '"b" has other spaces than "a"'),
        ({"a": "CartPole-v1", "b": "ppo_gym/Fields-v0"}, "needs a language model"),
        ({"a": {"weight": 1}}, "a dict with an env_id"),
        ({"a": {"env_id": "CartPole-v1", "weight": 0}}, "one of them more"),
        ({"a": {"env_id": "CartPole-v1", "weight": -1}}, "at least 0"),
        ({"a": {"env_id": "CartPole-v1", "gamma": 0.5}}, "All tasks share their gamma"),
        ({"a": {"env_id": "CartPole-v1", "wieght": 2}}, 'no setting "wieght"'),
        ({"a/b": "CartPole-v1"}, "one word"),
    ],
)
def test_a_mix_that_cannot_be_trained_is_refused(tasks, message):
    with pytest.raises(InputError, match=message):
        ppo_gym.make(tasks=tasks)


def test_a_game_s_seats_draw_their_task_together_and_a_chat_keeps_what_all_tasks_share(text):
    tasks = {"game": {"env_id": "ppo_gym/PettingZoo-v0", "task": "classic/tictactoe-v3"}}
    tasks["cards"] = {"env_id": "Blackjack-v1", "weight": 3}
    ppo, reports = ppo_gym.make(model="m", tasks=tasks, max_new_tokens=7, **QUICK), []
    ppo.envs.task_weights = {"cards": 1}
    run_dir = ppo.train(callbacks=[reports.append]).run_dir
    assert [Counter(x.info["task"] for x in report.episodes) for report in reports] == [
        {"game": 4, "cards": 4}
    ] * 2
    assert len(ppo_gym.load(run_dir).generate("Hello")) <= 14
