import numpy as np
import pytest
import torch

from helpers import make_ppo, text_envs, tiny_agent, weights_of
from ppo_gym import InputError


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
