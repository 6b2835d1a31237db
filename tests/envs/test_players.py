"""Games for several: PettingZoo's and TextArena's, for an MLP and in words."""

import json
from collections import Counter
from pathlib import Path

import gymnasium as gym
import mpe2  # noqa: F401 (it registers its envs)
import numpy as np
import pettingzoo
import pytest
import textarena
import torch

import ppo_gym
from helpers import byte_tokenizer, collect, make_ppo, mlp_for, tiny_agent, tiny_model, weights_of
from ppo_gym import InputError

ZOO, TIC_TAC_TOE, SPREAD = "ppo_gym/PettingZoo-v0", "classic/tictactoe-v3", "mpe/simple_spread-v4"
QUICK = {"num_envs": 8, "num_iterations": 2, "eval_episodes": 8, "quiet": True}


def zoo(task, num_envs, **kwargs):
    return gym.make_vec(ZOO, num_envs, task=task, **kwargs)


def speaker(**settings):
    config = {"vocab_size": 258, "max_position_embeddings": 4096}
    return tiny_agent(tokenizer=byte_tokenizer(), config=config, **settings)


@pytest.fixture
def byte_model():
    tiny_model(vocab_size=258, max_position_embeddings=4096).save_pretrained("m")
    byte_tokenizer().save_pretrained("m")
    return "m"


def seats_of(buffer, envs):
    """For some envs: the actions of each, and its return."""
    found = {x.env: x for x in buffer.trajectories}
    actions = [buffer.steps.actions[found[env].rows].tolist() for env in envs]
    return actions, [found[env].episode.score for env in envs]


@pytest.mark.parametrize("task", [TIC_TAC_TOE, "classic/connect_four-v3", "classic/rps-v2"])
def test_each_seat_is_paid_what_the_env_pays_by_hand(task):
    envs = zoo(task, 7)  # one sits out
    buffer = collect(envs, mlp_for(envs), seed=10, num_steps=None)
    assert len(buffer.episodes) == 6
    for first in (0, 2, 4):
        actions, returns = seats_of(buffer, [first, first + 1])
        env, paid = pettingzoo.make("aec", task), Counter()
        env.reset(seed=10 + first)
        for agent in env.agent_iter():
            _, reward, terminated, truncated, _ = env.last()
            paid[agent] += reward
            seat = env.possible_agents.index(agent)
            env.step(None if terminated or truncated else actions[seat].pop(0))
        assert (returns, actions) == ([paid[x] for x in env.possible_agents], [[], []])
    assert any(episode.score for episode in buffer.episodes)


@pytest.mark.parametrize(
    "task", [SPREAD, lambda: pettingzoo.make("parallel", SPREAD)], ids=["id", "function"]
)
def test_a_parallel_env_pays_each_step_as_it_does_by_hand(task):
    envs = zoo(task, 3)
    buffer = collect(envs, mlp_for(envs), seed=5, num_steps=None)
    actions, _ = seats_of(buffer, range(3))
    env = pettingzoo.make("parallel", SPREAD)
    env.reset(seed=5)
    paid = [
        env.step(dict(zip(env.possible_agents, x, strict=True)))[1]
        for x in zip(*actions, strict=True)
    ]
    for seat, agent in enumerate(env.possible_agents):
        own = buffer.rewards[:, seat][buffer.valid[:, seat]]
        assert own.tolist() == pytest.approx([rewards[agent] for rewards in paid])
    assert [x.player for x in buffer.trajectories] == env.possible_agents
    assert buffer.needs_bootstrap.sum() == 3


def test_a_group_is_one_seat_of_games_that_start_alike():
    envs = zoo(TIC_TAC_TOE, 8)
    buffer = collect(envs, mlp_for(envs), num_steps=None, group_size=4)
    assert {(x.group, x.player) for x in buffer.trajectories} == {(0, "player_1"), (1, "player_2")}


def test_an_opponent_s_moves_are_in_no_rollout_and_the_seats_go_round():
    envs = zoo(TIC_TAC_TOE, 8, opponent="random")
    [report] = make_ppo(envs, num_steps=None).iterate()
    assert Counter(x.info["player"] for x in report.episodes) == {"player_1": 4, "player_2": 4}
    assert max(x.length for x in report.episodes) <= 5
    for x in report.episodes:
        assert x.info["outcome"] == {1: "win", 0: "draw", -1: "loss"}[x.score]
    assert sum(report.metrics[f"charts/{x}"] for x in ("wins", "draws", "losses")) == 1


def test_self_play_learns_and_is_judged_against_a_random_player(cli):
    flags = "--num-envs 120 --num-iterations 25 --eval-episodes 120 --eval-every 99 --run-dir run"
    assert "wins" in cli(f"train {ZOO} --task {TIC_TAC_TOE} {flags}")
    report = json.loads(cli("eval run --against start --json"))
    assert report["wins"] > report["against"]["wins"] + 0.15
    assert report["players"].keys() == {"player_1", "player_2"}
    assert json.loads(cli("eval run --opponent run --json"))["wins"] < report["wins"]
    assert json.loads(cli("eval run --opponent self --json"))["mean_return"] == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"env_id": ZOO, "task": TIC_TAC_TOE, "recurrent": "gru"},
        {"env_id": ZOO, "task": TIC_TAC_TOE, "model": "m", "group_size": 2},
        {"env_id": "ppo_gym/TextArena-v0", "task": "Nim-v0", "model": "m", "max_new_tokens": 3},
    ],
    ids=["mlp", "words", "arena"],
)
def test_a_run_resumes_exactly_is_rebuilt_and_can_be_an_opponent(settings, byte_model):
    settings = QUICK | {"lr_schedule": "constant", "eval_episodes": 2, "num_envs": 4} | settings
    unbroken = ppo_gym.make(**settings)
    result = unbroken.train()
    ppo_gym.make(**settings | {"num_iterations": 1}, run_dir="run").train()
    ppo_gym.resume("run", num_iterations=2, quiet=True)
    assert torch.equal(weights_of(ppo_gym.load("run").agent), weights_of(unbroken.agent))
    assert ppo_gym.evaluate("run").outcomes == result.after.outcomes != {}

    settings |= {"num_envs": 2}
    ppo_gym.make(**settings | {"num_iterations": 1}, opponent="run", run_dir="next").train()
    assert ppo_gym.resume("next", num_iterations=2, quiet=True).after.outcomes
    ppo_gym.resume("run", num_iterations=3, quiet=True)
    with pytest.raises(InputError, match="its opponent has changed"):
        ppo_gym.resume("next", num_iterations=3)
    with pytest.raises(InputError, match="its opponent has changed"):
        ppo_gym.evaluate("next")


def in_words(task, num_envs, env_id="ppo_gym/PettingZooText-v0", **settings):
    return gym.make_vec(env_id, num_envs, tokenizer=byte_tokenizer(), task=task, **settings)


def test_in_words_the_seats_play_one_game_whether_in_chunks_or_by_steps():
    chunks, steps = (
        collect(wrap(in_words(TIC_TAC_TOE, 5)), speaker())
        for wrap in (lambda x: x, gym.vector.VectorWrapper)
    )
    assert seats_of(chunks, range(4)) == seats_of(steps, range(4))
    for first in (0, 2):
        infos = {x.env: x.info for x in chunks.trajectories}
        moves = [[x["content"] for x in infos[first + i]["messages"][1::2]] for i in (0, 1)]
        env = pettingzoo.make("aec", TIC_TAC_TOE)
        env.reset()
        for turn in range(len(moves[0]) + len(moves[1])):
            env.step(int(moves[turn % 2][turn // 2]) - 1)
        assert all(env.terminations.values())
        assert seats_of(chunks, [first, first + 1])[1] == list(env.rewards.values())


def test_text_arena_pays_each_seat_what_it_pays_by_hand():
    moves = [f"[{pile} {count}]" for pile in range(3) for count in (1, 2)]
    envs = in_words("Nim-v0", 8, "ppo_gym/TextArena-v0", choices=moves, max_new_tokens=8)
    buffer = collect(envs, speaker())
    infos = {x.env: x.info for x in buffer.trajectories}
    for first in (x for x in (0, 2, 4, 6) if x + 1 in infos):
        said = [[x["content"] for x in infos[first + i]["messages"][1::2]] for i in (0, 1)]
        env, done = textarena.make("Nim-v0"), False
        env.reset(num_players=2, seed=first)
        while not done:
            done, _ = env.step(said[env.get_observation()[0]].pop(0))
        rewards = env.close()[0]
        assert (said, seats_of(buffer, [first, first + 1])[1]) == (
            [[], []],
            [rewards[0], rewards[1]],
        )
    assert "Player 0 removes" in infos[1]["prompt"]


@pytest.mark.parametrize("task", ["Nim-v0", "TicTacToe-v0", "ConnectFour-v0", "KuhnPoker-v0"])
def test_text_arena_s_random_player_makes_legal_moves(task):
    from ppo_gym.envs.suites.text_arena import TextArena

    game, rng, moves = TextArena(task).self_play.new_game(), np.random.default_rng(0), []
    while (turn := game.turn()) and not turn.is_last:
        assert "attempted an invalid move" not in turn.observation.text
        game.play(move := game.random_move(rng))
        moves.append(move)
    assert len(set(moves)) > 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (ZOO, "Name the game"),
        (f"{ZOO} --task classic/tictactoe", "Did you mean classic/tictactoe-v3"),
        (f"{ZOO} --task mpe/simple_adversary-v3", "has other spaces"),
        (f"{ZOO} --task {SPREAD} --num-envs 2", "an env for each of 3 seats"),
        (f"{ZOO} --task {SPREAD} --num-steps 8", "play it to its end"),
        (f"{ZOO} --task {SPREAD} --opponent nobody", "self, random or a run"),
        ("CartPole-v1 --opponent random", "no game for several"),
        (
            "ppo_gym/TextArena-v0 --task GuessTheNumber-v0 --model m --opponent random",
            "played alone",
        ),
    ],
)
def test_what_cannot_be_played_is_refused(flags, message, refusal, byte_model):
    assert message in refusal(f"train {flags} --eval-episodes 1")


def test_a_game_of_one_s_own_is_code(cli, refusal):
    code = f"import pettingzoo\ndef game(): return pettingzoo.make('aec', '{TIC_TAC_TOE}')"
    Path("mine.py").write_text(code, "utf-8")
    flags = "--num-envs 2 --num-iterations 1 --eval-episodes 2 --run-dir run"
    cli(f"train {ZOO} --task mine.py:game {flags}")
    assert "--trust-code" in refusal("eval run")
    assert "draws" in cli("eval run --trust-code")
