"""What a run tells about itself: curves, episodes as JSON Lines, and one episode step by step."""

import json
from pathlib import Path

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from helpers import (
    Countdown,
    KnownValues,
    byte_tokenizer,
    make_ppo,
    share_of_a,
    text_envs,
    tiny_agent,
    vector,
)
from ppo_gym import InputError
from ppo_gym.rollout.buffer import Episode
from ppo_gym.training.replies import reply_metrics


def test_an_episode_is_shown_step_by_step():
    settings = {"num_steps": None, "gamma": 1, "gae_lambda": 1}
    [report] = make_ppo(vector(Countdown(3), Countdown(2)), KnownValues(), **settings).iterate()
    table = pd.DataFrame(report.inspect(1).rows)
    assert table[["reward", "value", "advantage"]].T.values.tolist() == [
        [1, 1, 1],
        [0, 10, 20],
        [3, -8, -19],
    ]
    assert str(report.inspect(1)).splitlines()[-1].endswith("1.000  20.000    -19.000")
    with pytest.raises(InputError, match="2 ended"):
        report.inspect(2)


def test_a_reply_is_shown_token_by_token_with_its_kl():
    *_, report = make_ppo(text_envs(), tiny_agent(), num_iterations=2, learning_rate=0.01).iterate()
    tables = [pd.DataFrame(report.inspect(i).rows) for i in range(8)]
    for table, episode in zip(tables, report.episodes, strict=True):
        assert "".join(table.token).removesuffix("<end>") == episode.info["completion"]
        assert table.reward.sum() == pytest.approx(episode.score)
    kl = sum(table.kl.sum() for table in tables) / 8
    assert kl == pytest.approx(report.metrics["objective/kl"], abs=1e-5)


def test_markup_stays_text_in_the_html():
    tokenizer = byte_tokenizer()
    envs = text_envs(tokenizer=tokenizer, prompts=["<script>"], max_prompt_tokens=20)
    agent = tiny_agent(config={"vocab_size": len(tokenizer)}, tokenizer=tokenizer)
    trace = next(make_ppo(envs, agent).iterate()).inspect()
    trace.rows[0] |= {"token": "<img>", "advantage": 1.0}
    trace.rows[1] |= {"advantage": -1.0}
    trace.save("episode.html")
    html = Path("episode.html").read_text("utf-8")
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
    assert "<img>" not in html
    assert "rgba(33" in html
    assert "rgba(214" in html
    with pytest.raises(InputError, match="nothing is overwritten"):
        trace.save("episode.html")


def test_text_episodes_are_kept_with_each_reward_s_score():
    rewards = {"a": share_of_a, "size": lambda completions: [len(x) for x in completions]}
    envs = text_envs(reward=rewards, eval_prompts=2)
    settings = {"num_iterations": 4, "eval_every": 2, "eval_episodes": 2, "run_dir": "run"}
    make_ppo(envs, tiny_agent(), eval_envs=envs.held_out(), **settings).train()
    table = pd.read_json("run/episodes.jsonl", lines=True)
    assert table.split.value_counts().to_dict() == {"train": 32, "eval": 6}
    assert table["rewards/size"].tolist() == table.completion.str.len().tolist()
    assert table.score.tolist() == pytest.approx(
        (table["rewards/a"] + table["rewards/size"]).tolist()
    )
    assert Path("run/advantages.html").read_text("utf-8").count("<table") == 8

    events = EventAccumulator("run").Reload()
    last = {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]}
    assert last["text/ended"] == table.query("split == 'train' and iteration == 4").ended.mean()
    assert 0 < last["time/envs"] < last["time/collect"] < last["time/total"]
    assert {"time/reference", "time/advantages", "time/update"} < last.keys()
    shaped = last["objective/scores"] + last["objective/non_score_reward"]
    assert last["objective/rlhf_reward"] == pytest.approx(shaped)


def test_diversity_counts_replies_and_word_pairs():
    replies = ["so good so good so", "so good so good so", "a b c d e", "f g h i j"]
    episodes = [Episode(0, 5, {"prompt": i, "completion": x}) for i, x in enumerate(replies)]
    metrics = reply_metrics(episodes)
    assert (metrics["text/distinct_replies"], metrics["text/distinct_word_pairs"]) == (
        3 / 4,
        10 / 16,
    )


def test_the_settings_reach_the_hparams_tab():
    make_ppo(vector(Countdown(3)), gamma=0.7, seed=5, run_dir="run").train()
    [content] = EventAccumulator("run").Reload().PluginTagToContent("hparams").values()
    hparams = parse_session_start_info_plugin_data(content).hparams
    assert (hparams["gamma"].number_value, hparams["seed"].number_value) == (0.7, 5)
    assert json.loads(hparams["hidden_sizes"].string_value) == [64, 64]
