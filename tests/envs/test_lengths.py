"""By default nothing is cut that the model can read, and what is cut is not scored as if whole."""

import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import ppo_gym
from helpers import (
    END,
    A,
    Countdown,
    KnownValues,
    collect,
    letter_tokenizer,
    make_ppo,
    play,
    text_envs,
    tiny_agent,
    tiny_model,
    vector,
)
from ppo_gym import InputError, InputWarning
from ppo_gym.envs import TextVectorEnv
from ppo_gym.rollout.cuts import Cuts
from ppo_gym.supervised import sft

DEFAULTS = {"max_new_tokens": None, "max_prompt_tokens": None}


def ones(completions):
    return [1.0] * len(completions)


def reading(context):
    tokenizer = letter_tokenizer()
    tokenizer.model_max_length = context
    return {"tokenizer": tokenizer, "reward": ones, **DEFAULTS}


def saved(context):
    tiny_model(max_position_embeddings=context).save_pretrained("m")
    letter_tokenizer().save_pretrained("m")


def talking(turns, answer="b"):
    class Talk:
        def start(self, rng):
            self.left = turns
            return "a"

        def respond(self, reply):
            self.left -= 1
            return (answer, 0.0) if self.left else (None, 1.0)

    return Talk


def test_a_long_prompt_and_a_long_reply_stay_whole():
    envs = text_envs(1, prompts=["b" * 3000], **reading(4096))
    assert envs.reset(seed=0)[0]["attention_mask"].sum() == 3000
    [score], [info] = play(envs, [[A] * 1000 + [END]])
    assert (score, info["completion"], info["was_cut"]) == (1, "a" * 1000, False)


@pytest.mark.parametrize(("context", "room"), [(4096, 1024), (40, 39)])
def test_a_reply_at_our_limit_is_left_out_and_never_scored(context, room):
    seen = []
    rules = reading(context) | {"reward": lambda completions: seen.extend(completions) or [1.0]}
    scores, infos = play(text_envs(2, prompts=["b"], **rules), [[A] * room, [A, END]])
    assert (scores, seen) == ([0, 1], ["a"])
    assert (infos[0]["exclude_episode"], infos[0]["cut_by"]) == (True, "max_new_tokens")


@pytest.mark.parametrize(
    ("asked", "score"), [({"max_new_tokens": 39}, 1), ({"no_end_penalty": 3}, -2)]
)
def test_a_reply_at_the_user_s_limit_is_scored(asked, score):
    scores, [info] = play(text_envs(1, prompts=["b"], **reading(40) | asked), [[A] * 39])
    assert (scores, info["was_cut"], "exclude_episode" in info) == ([score], True, False)


def test_the_env_learns_the_context_from_the_agent():
    agent = tiny_agent()
    buffer = collect(text_envs(1, prompts=["b"], end_tokens=[], **DEFAULTS), agent)
    assert buffer.acted.sum() == agent.longest_sequence - 1


@pytest.mark.parametrize("eval_episodes", [0, 4])
def test_a_run_in_which_most_are_cut_stops_and_names_the_setting(eval_episodes):
    envs = text_envs(4, end_tokens=[], eval_prompts=2, **reading(20))
    ppo = make_ppo(envs, tiny_agent(), eval_envs=envs.held_out(), eval_episodes=eval_episodes)
    with pytest.raises(InputError, match=r"(\d+) of \1 episodes were cut.*--max-new-tokens"):
        ppo.train()


def test_a_few_groups_that_are_cut_by_bad_luck_stop_no_run():
    rng, cuts = np.random.default_rng(0), Cuts(group_size=8)
    for _ in range(500):
        cuts.add(
            [{"cut_by": "max_new_tokens"} if x else {} for x in (rng.random(4) < 0.25).repeat(8)]
        )
        cuts.check()
    cuts.add([{"cut_by": "max_new_tokens"}] * 8 * 150)
    with pytest.raises(InputError, match="--max-new-tokens"):
        cuts.check()


def test_summaries_count_the_cut_replies(capsys):
    envs = text_envs(4, end_tokens=[], eval_prompts=2, max_new_tokens=2)
    settings = {"eval_episodes": 3, "num_iterations": 2, "quiet": False}
    result = make_ppo(envs, tiny_agent(), eval_envs=envs.held_out(), **settings).train()
    said = capsys.readouterr().out
    assert result.before.cut == result.after.cut == 3
    assert "in 8 of 8 episodes" in said
    assert "3 cut at a limit" in said


def test_prompts_that_the_model_cannot_read_are_left_out_or_refused():
    with pytest.warns(InputWarning, match="1 of 3 prompts are over the 19 tokens"):
        envs = text_envs(3, prompts=["a", "b", "c" * 30], **reading(20))
    scores, infos = play(envs, [[END]] * 3)
    assert sorted(scores) == [0, 1, 1]
    assert {info.get("cut_by") for info in infos} == {None, "max_prompt_tokens"}
    with pytest.raises(InputError, match="--max-prompt-tokens"):
        text_envs(1, prompts=["c" * 30], **reading(20))


@pytest.mark.parametrize("history", [True, False])
def test_a_dialogue_is_played_to_its_own_end(history):
    envs = TextVectorEnv(
        1, tokenizer=letter_tokenizer(), dialogue=talking(60, "b" * 130), history=history
    )
    assert play(envs, [[END] * 60])[0] == [1]


@pytest.mark.filterwarnings("ignore:An answer left no room")
@pytest.mark.parametrize(
    ("history", "setting"), [(True, "max_episode_tokens"), (False, "max_turns")]
)
def test_a_dialogue_without_an_end_is_left_out(history, setting):
    tokenizer = reading(99)["tokenizer"]
    envs = TextVectorEnv(1, tokenizer=tokenizer, dialogue=talking(10**9), history=history)
    assert play(envs, [[END] * 1000])[1][0]["cut_by"] == setting


@pytest.mark.filterwarnings("ignore:An answer left no room")
@pytest.mark.parametrize("history", [True, False])
def test_a_huge_answer_is_measured_before_it_is_tokenised(monkeypatch, history):
    envs = TextVectorEnv(
        1, tokenizer=letter_tokenizer(), dialogue=talking(2, "b" * 30_000_000), history=history
    )
    coder, sizes = envs.text_tasks[0]._codec._coder, []
    encode = coder.encode
    monkeypatch.setattr(
        coder, "encode", lambda text, **k: sizes.append(len(text)) or encode(text, **k)
    )
    assert play(envs, [[END]])[1][0]["exclude_episode"]
    assert 8192 < sum(sizes) < 100_000


@pytest.mark.parametrize("wrap", [lambda envs: envs, gym.vector.VectorWrapper])
def test_each_episode_is_scored_at_the_step_limit(wrap):
    buffer = collect(
        wrap(text_envs(16, reward=ones, max_new_tokens=40)), tiny_agent(), episode_step_limit=5
    )
    assert max(episode.length for episode in buffer.episodes) == 5
    assert [episode.score for episode in buffer.episodes] == [1] * 16


def test_a_control_episode_is_played_to_its_own_end():
    [episode] = collect(vector(Countdown(10_100)), KnownValues(), num_steps=None).episodes
    assert episode.score == 10_100


def test_memory_follows_what_is_said_and_not_the_limits():
    def peak(max_new_tokens):
        agent = tiny_agent(config={"max_position_embeddings": 512})
        tracemalloc.start()
        next(make_ppo(text_envs(64, max_new_tokens=max_new_tokens), agent).iterate())
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(256)  # imports
    assert peak(16_384) < peak(256) + 2**20


def test_sft_learns_long_rows_whole_and_leaves_out_what_does_not_fit():
    saved(context=1500)
    rows = [
        {"prompt": letter, "completion": "b" * size}
        for letter, size in zip("acd", (1200, 5, 1600), strict=True)
    ]
    with pytest.warns(InputWarning, match="1 of 3 rows are over the 1,500 tokens.*left out"):
        sft("m", rows, "out", eval_data=0, quiet=True, callbacks=[(reports := []).append])
    assert reports[-1].steps == 2
    with pytest.raises(InputError, match="--max-tokens"):
        sft("m", rows[2:], "other", eval_data=0, quiet=True)


def test_each_pass_over_the_prompts_has_its_own_order_after_a_resume_too():
    saved(context=64)
    Path("seen.py").write_text("def pay(prompts):\n    return [0.0] * len(prompts)\n", "utf-8")
    prompts = [a + b for a in "abcd" for b in "abcd"]
    settings = {"model": "m", "prompts": prompts, "reward": "seen.py:pay", "eval_prompts": 0}
    settings |= {"num_envs": 4, "max_new_tokens": 1, "quiet": True}

    def batches(ppo, **options):
        ppo.train(callbacks=[(reports := []).append], **options)
        return [frozenset(x.info["prompt"] for x in report.episodes) for report in reports]

    whole = batches(ppo_gym.make("ppo_gym/Text-v0", num_iterations=8, **settings))
    assert frozenset.union(*whole[:4]) == frozenset.union(*whole[4:]) == set(prompts)
    assert set(whole[:4]) != set(whole[4:])
    batches(ppo_gym.make("ppo_gym/Text-v0", num_iterations=5, run_dir="a", **settings))
    again = ppo_gym.make("ppo_gym/Text-v0", num_iterations=8, run_dir="a", **settings)
    assert batches(again, resume=True) == whole[5:]
