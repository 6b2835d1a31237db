import asyncio
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import chat_tokenizer, make_ppo, text_envs, tiny_agent, weights_of
from ppo_gym import InputError
from ppo_gym.data.chat.reward_input import RewardModelInput


def train_once(reward, num_envs=8, config=None, **settings):
    envs = text_envs(num_envs, reward=reward, **settings)
    return next(make_ppo(envs, tiny_agent(), **config or {}).iterate())


@pytest.mark.parametrize("group_size", [1, 4])
def test_each_reply_is_scored_against_its_own_row(group_size):
    rows = [{"prompt": "a" * n, "answer": n} for n in range(1, 10)]
    report = train_once(lambda answer: answer, prompts=rows, config={"group_size": group_size})
    assert len({episode.score for episode in report.episodes}) == 8 // group_size
    assert all(episode.score == len(episode.info["prompt"]) for episode in report.episodes)


@pytest.mark.parametrize("convert", [np.array, torch.tensor, tuple, lambda x: list(np.float32(x))])
def test_scores_may_be_any_sequence_of_numbers(convert):
    report = train_once(lambda completions: convert([0.5] * len(completions)))
    assert report.metrics["objective/scores"] == 0.5


def test_an_async_function_is_awaited():
    async def reward(completions, **_):
        return [2.0] * len(completions)

    assert train_once(reward).metrics["objective/scores"] == 2


def test_an_unscored_reply_stays_out_of_the_update_with_one_warning():
    def reward(prompts):
        return [1.0 if prompt == "a" else None for prompt in prompts]

    with pytest.warns(UserWarning, match="out of the update") as caught:
        report = train_once(reward, prompts=["a", "b"])
    assert len(caught) == 1
    assert [episode.info["prompt"] for episode in report.episodes] == ["a"] * 4
    assert report.steps == sum(episode.length for episode in report.episodes)


@pytest.mark.filterwarnings("ignore:.*None")
def test_a_reward_that_scores_nothing_stops_the_run():
    with pytest.raises(InputError, match="no scored episode"):
        train_once(lambda prompts: [None] * len(prompts))


@pytest.mark.parametrize(
    ("give", "message"),
    [
        (lambda n: [float("nan")] * n, "gave nan for the reply '"),
        (lambda n: [float("inf")] * n, "gave inf for the reply '"),
        (lambda n: ["1"] * n, "gave '1' for the reply '"),
        (lambda n: [0.0] * (n + 1), "replies, the first being '.*one number each"),
        (lambda n: sys.exit(0), "raised SystemExit"),
        (lambda n: 0.5, "gave 0.5 for"),
        (lambda n: 1 / 0, "raised ZeroDivisionError.*the first being '"),
    ],
)
def test_a_bad_reward_is_named_and_leaves_the_weights_alone(give, message):
    def my_reward(completions):
        return give(len(completions))

    ppo = make_ppo(text_envs(reward=my_reward), tiny_agent())
    before = weights_of(ppo.agent)
    with pytest.raises(InputError, match=f'"my_reward" .*{message}'):
        next(ppo.iterate())
    assert torch.equal(weights_of(ppo.agent), before)


def test_a_column_that_is_not_there_is_named():
    with pytest.raises(InputError, match=r'takes "solution".*completions'):
        train_once(lambda completions, solution: solution)


def test_several_rewards_are_weighted_and_logged_by_name():
    def ones(completions):
        return [1.0] * len(completions)

    def only_for_a(task):
        return [4.0 if name == "first" else None for name in task]

    rows = [{"prompt": "a", "task": "first"}, {"prompt": "b", "task": "second"}]
    report = train_once([ones, only_for_a], prompts=rows, reward_weights=[2, -0.25])
    assert {e.info["prompt"]: e.score for e in report.episodes} == {"a": 1, "b": 2}
    assert (report.metrics["rewards/ones"], report.metrics["rewards/only_for_a"]) == (1, 4)
    assert train_once({"mine": ones}).metrics["rewards/mine"] == 1
    assert train_once([ones, ones]).metrics["rewards/ones_2"] == 1
    with pytest.raises(InputError, match="2 rewards and 1 reward_weights"):
        train_once([ones, ones], reward_weights=[1])


def test_the_sum_is_clipped_before_the_penalties():
    penalties = {"clip_reward": 2, "length_penalty": 0.1, "no_end_penalty": 0.5}
    report = train_once(lambda prompts: [9.0] * len(prompts), 16, **penalties)
    assert {episode.info["ended"] for episode in report.episodes} == {True, False}
    for episode in report.episodes:
        expected = 2 - 0.1 * episode.length - 0.5 * (not episode.info["ended"])
        assert episode.score == pytest.approx(expected)


def test_trl_s_stand_ins_are_there():
    def reward(completions, trainer_state, log_metric, log_extra, **kwargs):
        log_metric("answer", 42)
        log_extra("echo", completions)
        return [trainer_state.global_step / trainer_state.max_steps] * len(completions)

    reports = list(make_ppo(text_envs(reward=reward), tiny_agent(), num_iterations=4).iterate())
    assert [report.metrics["objective/scores"] for report in reports] == [0, 0.25, 0.5, 0.75]
    assert reports[0].metrics["logged/answer"] == 42
    assert all(e.info["extra"] == {"echo": e.info["completion"]} for e in reports[0].episodes)


@pytest.mark.parametrize("reward", [lambda answer: answer, lambda **kwargs: kwargs["answer"]])
def test_a_column_answers_to_its_name_in_any_case(reward):
    assert train_once(reward, prompts=[{"Prompt": "a", "ANSWER": 3}]).episodes[0].score == 3


def test_a_slow_reward_is_shared_among_workers():
    everyone = threading.Barrier(4, timeout=20)

    def slow(prompts):
        everyone.wait()  # passes only if four calls are waiting at once
        return [len(prompt) for prompt in prompts]

    report = train_once(slow, reward_workers=4)
    assert all(episode.score == len(episode.info["prompt"]) for episode in report.episodes)


def test_async_rewards_run_side_by_side_on_one_loop():
    both = asyncio.Barrier(2)

    async def slow(prompts):
        await asyncio.wait_for(both.wait(), 20)
        return [1.0] * len(prompts)

    reports = make_ppo(text_envs(reward=[slow, slow]), tiny_agent(), num_iterations=2).iterate()
    assert [report.metrics["objective/scores"] for report in reports] == [2, 2]


def test_a_function_is_found_in_a_file_that_imports_its_neighbour():
    Path("rewards").mkdir()
    Path("rewards/neighbour_of_reward.py").write_text("WORTH = 7", "utf-8")
    Path("rewards/mine.py").write_text(
        "from neighbour_of_reward import WORTH\ndef score(prompts): return [WORTH] * len(prompts)",
        "utf-8",
    )
    assert train_once("rewards/mine.py:score").metrics["rewards/score"] == 7
    for source, message in [
        ("rewards/mine.py:scores", r'no function or class "scores" \(found: score\)'),
        ("rewards/mine.py", r"mine\.py:score"),
        ("rewards/gone.py:score", "Cannot import rewards/gone.py"),
    ]:
        with pytest.raises(InputError, match=message):
            text_envs(reward=source)


def test_a_reward_that_edits_its_arguments_edits_no_data():
    def reward(tests):
        return [row["left"].append(0) or len(row["left"]) for row in tests]

    report = train_once(reward, prompts=[{"prompt": "a", "tests": {"left": []}}])
    assert report.metrics["objective/scores"] == 1


def test_a_reward_model_scores_a_reply_that_its_template_refuses():
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages if not m.content %}{{ raise_exception('Empty.') }}{% endfor %}"
        + tokenizer.chat_template
    )
    ids, _ = RewardModelInput(tokenizer, 100)("Go.", "", None)
    assert tokenizer.decode(ids) == "<bos><turn>u:Go.<over>\n<turn>a:<over>\n"
