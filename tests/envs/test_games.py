"""Other people's envs: each real package, against an episode that is stepped by hand."""

import importlib.util
import random
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import reasoning_gym
import textarena
from gymnasium import spaces

import ppo_gym
from helpers import byte_tokenizer, files_in, play, tiny_model
from ppo_gym import InputError
from ppo_gym.envs.suites.reasoning import ReasoningGym

needs_gem = pytest.mark.skipif(not importlib.util.find_spec("gem"), reason="needs Python 3.11")


class Parrot(gym.Env):
    """Its observations and actions are text, and it draws from the global generator."""

    observation_space = action_space = spaces.Text(20)

    def reset(self, *, seed=None, options=None):
        self.left = 2
        return self.ask(), {}

    def step(self, action):
        self.left -= 1
        reward = float(action == self.word)
        return self.ask(), reward, self.left == 0, False, {"is_success": bool(reward)}

    def ask(self):
        self.word = random.choice("abcdefg")
        return self.word


gym.register("Parrot-v0", Parrot)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("bytes"), byte_tokenizer()
    tiny_model(vocab_size=len(tokenizer), max_position_embeddings=4096).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def through_us(suite, task, replies, seeds=range(6), end="<end>", **settings):
    """All seeds side by side, each with the same replies or with its own."""
    tokenizer = byte_tokenizer()
    envs = gym.make_vec(
        f"ppo_gym/{suite}-v0",
        len(seeds),
        tokenizer=tokenizer,
        task=task,
        max_prompt_tokens=2000,
        **settings,
    )
    own = replies if isinstance(replies[0], list) else [replies] * len(seeds)
    return play(
        envs, [tokenizer.encode("".join(x + end for x in texts)) for texts in own], list(seeds)
    )


def by_hand(env, actions, seed):
    env.reset(seed=seed)
    total = 0
    for action in actions:
        _, reward, terminated, truncated, _ = env.step(action)
        total += reward
        if terminated or truncated:
            return total


@pytest.mark.parametrize(
    ("task", "names", "actions"),
    [
        ("Blackjack-v1", ["hit", "stick"], [1, 0]),
        ("FrozenLake-v1", ["down", "right"] * 50, [1, 2] * 50),
        ("CartPole-v1", ["left"] * 50, [0] * 50),
        ("Taxi-v4", ["pickup", "north"] * 100, [4, 1] * 100),
        ("MountainCar-v0", ["2"] * 200, [2] * 200),
    ],
)
def test_a_gymnasium_env_pays_what_it_pays_an_mlp(task, names, actions):
    unmasked = {"env_kwargs": {"action_mask": False}}  # Taxi is told to pick up nobody
    scores, _ = through_us("Gymnasium", task, [f" {name}" for name in names], end="", **unmasked)
    assert scores == [by_hand(gym.make(task), actions, seed) for seed in range(6)]


def test_a_wording_and_names_of_one_s_own():
    settings = {
        "wording": lambda obs, env: f"{obs[0]} of {len(env.player)}?",
        "choices": ["no", "yes"],
    }
    _, [info] = through_us("Gymnasium", "Blackjack-v1", [" no"], [0], end="", **settings)
    assert (info["prompt"], info["completion"]) == ("11 of 2?", "no")


def test_an_env_of_text_runs_as_it_is_and_a_seed_decides_it():
    words = [random.Random(seed) for seed in range(6)]
    replies = [[x.choice("abcdefg"), x.choice("abcdefg")] for x in words]
    state = random.getstate()
    scores, infos = through_us("Gymnasium", "Parrot-v0", replies)
    assert (scores, infos[0]["is_success"], random.getstate()) == ([2] * 6, True, state)


@pytest.mark.parametrize("wrap", ["{}", "So <answer>{}</answer>"])
def test_reasoning_gym_pays_only_right_answers_unless_asked_for_its_own_scores(wrap):
    datasets = [
        reasoning_gym.create_dataset("leg_counting", seed=x, max_animals=4) for x in range(6)
    ]
    answers = [x[0]["answer"] + "0" * (seed % 3) for seed, x in enumerate(datasets)]
    expected = [x.score_answer(answer, x[0]) for x, answer in zip(datasets, answers, strict=True)]
    replies = [[wrap.format(answer)] for answer in answers]
    assert 0 < min(expected) < max(expected) == 1
    for own, scores in [({"strict": False}, expected), ({}, [1, 0, 0] * 2)]:
        kwargs = {"max_animals": 4, "held_out_share": 0} | own
        assert through_us("ReasoningGym", "leg_counting", replies, env_kwargs=kwargs)[0] == scores


@pytest.mark.parametrize(
    "task",
    [
        *(
            "string_insertion",
            "spiral_matrix",
            "binary_matrix",
            "n_queens",
            "puzzle24",
            "countdown",
        ),
        *("simple_integration", "intermediate_integration", "polynomial_multiplication"),
    ],
)
def test_a_scorer_that_runs_the_answer_needs_trust(task):
    with pytest.raises(InputError, match=r"as Python.*--trust-code"):
        ReasoningGym(task)


@needs_gem
def test_gem_pays_what_it_pays_by_hand():
    task, replies = "game:GuessTheNumber-v0-easy", [rf"\boxed{{{n}}}" for n in (5, 7, 3, 1)]
    scores, infos = through_us("GEM", task, replies)
    gem = sys.modules["gem"]
    assert scores == [by_hand(gem.make(task), replies, seed) for seed in range(6)]
    assert len(set(scores)) > 1
    assert infos[0]["prompt"].endswith("Enter your next guess.")


@pytest.mark.parametrize("task", ["GuessTheNumber-v0", "GuessTheNumber-v0-raw"])
def test_textarena_pays_what_it_pays_by_hand_and_repeats_no_history(task):
    replies, expected = ["[5]", "oops", *(f"[{n}]" for n in range(6, 17))], []
    for seed in range(6):
        env = textarena.make(task)
        env.reset(num_players=1, seed=seed)
        assert any(env.step(reply)[0] for reply in replies)
        expected.append(env.close()[0][0])
    scores, infos = through_us("TextArena", task, replies)
    assert scores == expected
    assert len(set(scores)) > 1
    assert not any("You are playing" in info["completion"] for info in infos)


@pytest.mark.parametrize(
    "command",
    [
        "Blackjack-v1 --env-kwargs natural=true --turn-gamma 0.9",
        "Parrot-v0",
        "ppo_gym/ReasoningGym-v0 --task leg_counting --env-kwargs max_animals=3",
        pytest.param("ppo_gym/GEM-v0 --task game:GuessTheNumber-v0-easy", marks=needs_gem),
        "ppo_gym/TextArena-v0 --task GuessTheNumber-v0 --choices [1] [2] [3] --max-turns 3",
    ],
)
@pytest.mark.filterwarnings("ignore:A prompt is over")
def test_a_run_resumes_exactly_and_eval_rebuilds_it(cli, model, command):
    flags = "--num-envs 4 --max-new-tokens 6 --eval-episodes 4 --no-anneal-lr --length-penalty 0.01"
    train = f"train {command} --model {model} {flags} --precision fp32"
    summary = cli(f"{train} --num-iterations 2 --run-dir whole")
    cli(f"{train} --num-iterations 1 --run-dir run")
    cli("resume run --num-iterations 2")
    whole, resumed = (files_in(f"{x}/checkpoints/00000002") for x in ("whole", "run"))
    assert [x for k, x in whole.items() if "agent" in k.name] == [
        x for k, x in resumed.items() if "agent" in k.name
    ]
    assert f"{ppo_gym.evaluate('run').mean_return:.3f}" in summary


def test_held_out_envs_ask_held_out_questions_whatever_their_seeds():
    few = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}
    settings = {"task": "products", "env_kwargs": few, "tokenizer": byte_tokenizer()}
    envs = gym.make_vec("ppo_gym/ReasoningGym-v0", 64, **settings)

    def asked(envs, seed):
        return {row.tobytes() for row in envs.reset(seed=seed)[0]["input_ids"]}

    held_out = asked(envs.held_out(), 0) | asked(envs.held_out(), None)
    assert not held_out & (asked(envs, 0) | asked(envs, None))


def test_a_run_cannot_grant_itself_trust(cli, refusal, model):
    flags = "--num-envs 2 --max-new-tokens 1 --eval-episodes 1 --num-iterations 1 --run-dir run"
    cli(f"train ppo_gym/ReasoningGym-v0 --task n_queens --model {model} {flags} --trust-code")
    assert "as Python" in refusal("eval run")
    cli("resume run --num-iterations 2 --trust-code")


def test_a_played_env_s_module_and_wording_need_trust(cli, refusal, model, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("my_game.py").write_text("def say(obs):\n    return 'Now?'", "utf-8")
    flags = (
        "--num-envs 2 --eval-episodes 1 --num-iterations 1 --wording my_game.py:say --run-dir run"
    )
    cli(f"train my_game:Blackjack-v1 --model {model} {flags}")
    assert "my_game.py, my_game)" in refusal("eval run")
    cli("eval run --trust-code")


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("Pendulum-v1", "Discrete or Text"),
        ("Blackjack-v1 --choices a b c", "has 2 actions"),
        ("Blackjack-v1 --hidden-sizes 3", "for control tasks"),
        ("Blackjack-v1 --advantage grpo --turn-gamma 0.5", "discounts nothing"),
        ("ppo_gym/ReasoningGym-v0", "--task"),
        ("ppo_gym/ReasoningGym-v0 --task leg_countin", "Did you mean leg_counting"),
        ("ppo_gym/ReasoningGym-v0 --task leg_counting --env-kwargs legs=3", "--env-kwargs"),
        ("ppo_gym/TextArena-v0 --task Sudoku", "Did you mean Sudoku-v0"),
        ("ppo_gym/TextArena-v0 --task TowerOfHanoi-v0", "held_out_share=0"),
        ("ppo_gym/ReasoningGym-v0 --task gcd --env-kwargs strict=2", "strict in env_kwargs"),
        pytest.param("ppo_gym/GEM-v0 --task code:CodeContest", "--trust-code", marks=needs_gem),
    ],
)
def test_what_cannot_be_played_is_refused_in_words(refusal, model, command, said):
    assert said in refusal(f"train {command} --model {model}")


def test_a_tiny_model_learns_a_gymnasium_env(model):
    settings = {"env_kwargs": {"desc": ["SG", "HH"], "is_slippery": False, "max_episode_steps": 1}}
    settings |= {"num_envs": 16, "num_iterations": 10, "learning_rate": 2e-2, "temperature": 1.0}
    ppo = ppo_gym.make("FrozenLake-v1", model=model, wording=lambda obs: "?", **settings)
    scores = [report.metrics["charts/episodic_return"] for report in ppo.iterate()]
    assert scores[0] < 0.6 < np.mean(scores[-2:])
