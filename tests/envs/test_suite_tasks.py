"""What holds for each task of a suite. experiments/benchmarks/suites.py tries them all."""

import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import reasoning_gym
import textarena
from datasets import Dataset
from reasoning_gym.arithmetic.leg_counting import LegCountingConfig, LegCountingDataset
from reasoning_gym.games.countdown import CountdownConfig, CountdownDataset
from textarena.envs.GuessTheNumber.env import GuessTheNumberEnv

from ppo_gym import InputError
from ppo_gym.envs.suites.gem import GEM
from ppo_gym.envs.suites.reasoning import ReasoningGym
from ppo_gym.envs.suites.text_arena import TextArena

SWEEP = runpy.run_path(str(Path(__file__).parents[2] / "experiments/benchmarks/suites.py"))
needs_gem = pytest.mark.skipif(not importlib.util.find_spec("gem"), reason="needs Python 3.11")
HELD_OUT = 2**31
DIGITS = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}


def of_gem(*values):
    return pytest.param(*values, marks=needs_gem)


def rows(count):
    return Dataset.from_list(
        [{"question": f"Say {n}.", "answer": str(n)} for n in range(count)] * 2
    )


def pay(env, reply, seed=0):
    env.start(None, seed)
    return env.respond(reply)[1]


@pytest.fixture
def register(monkeypatch):
    """Puts a class into a suite's registry, for one test."""

    def add(adapter, task, made, *config):
        if adapter is ReasoningGym:
            registry, entry = reasoning_gym.factory.DATASETS, (made, *config)
        else:
            library = importlib.import_module("gem" if adapter is GEM else "textarena")
            module = library.envs.registration
            wrappers = [] if adapter is GEM else [None]
            registry, entry = module.ENV_REGISTRY, module.EnvSpec(task, made, *wrappers)
        monkeypatch.setitem(registry, task, entry)

    return add


@pytest.mark.parametrize(
    ("suite", "task"),
    [
        *(
            ("reasoning-gym", task)
            for task in (
                *("acre", "gsm_symbolic", "list_functions", "word_ladder", "composite"),
                *("game_of_life_halting", "complex_arithmetic", "kakurasu", "knights_knaves"),
                *("number_sorting", "bitwise_arithmetic", "propositional_logic", "n_queens"),
            )
        ),
        *(
            of_gem("GEM", task)
            for task in (
                *("rg:leg_counting", "rg:gsm_symbolic", "qa:HotpotQA", "logic:RuleTaker-d0"),
                *("game:Minesweeper-v0-easy", "game:Sudoku-v0-easy", "game:Mastermind-v0-random"),
            )
        ),
        *(
            ("TextArena", f"{game}-v0")
            for game in ("Countdown", "Cryptarithm", "Slitherlink", "ThreeCardMonte", "Blackjack")
        ),
    ],
)
def test_a_sample_of_the_sweep(suite, task):
    outcome, _ = SWEEP["check"](suite, task, seconds=0.05)
    assert outcome.startswith("works")


def test_a_seed_decides_a_question_in_any_process(capsys):
    script = (
        "from ppo_gym.envs.suites.reasoning import ReasoningGym\n"
        "for task in 'isomorphic_strings', 'ransom_note', 'polynomial_multiplication':\n"
        "    env = ReasoningGym(task, True)\n"
        "    print(ascii([env.start(None, seed) for seed in range(3)]))"
    )
    exec(script, {})
    other = os.environ | {"PYTHONHASHSEED": "random"}
    said = subprocess.check_output([sys.executable, "-c", script], env=other, text=True)
    assert said == capsys.readouterr().out


def test_no_seed_of_number_sequence_hangs():
    env = ReasoningGym("number_sequence", instruction="")
    assert all(env.start(None, seed).endswith("?") for seed in range(300))


def test_a_seed_whose_maze_is_all_wall_gets_another():
    assert ReasoningGym("maze").start(None, 5843).startswith("Navigate")


@pytest.mark.parametrize(
    ("task", "wrong"),
    [
        ("game_of_life_halting", lambda right: str(right != "True")),
        ("gsm_symbolic", lambda right: f"-{right}"),
        ("gsm_symbolic", lambda right: f"{right} or 5"),
        ("complex_arithmetic", lambda right: "nan"),
        ("number_format", lambda right: str(float(right) + 0.005)),
        ("number_sorting", lambda right: str([float(x) + 0.5 for x in right[2:-2].split("', '")])),
        ("puzzle24", lambda right: "1*2*3*4"),
    ],
)
def test_a_wrong_answer_that_the_suite_pays_in_full_earns_nothing(task, wrong):
    right = reasoning_gym.create_dataset(task, seed=0)[0]["answer"]
    env, lenient = ReasoningGym(task, True), ReasoningGym(task, True, strict=False)
    assert [pay(env, right), pay(env, wrong(right)), pay(lenient, wrong(right))] == [1, 0, 1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: ReasoningGym("products", **DIGITS),
        lambda: ReasoningGym("leg_counting", size=40),
        of_gem(lambda: GEM("rg:products", **DIGITS)),
        of_gem(lambda: GEM("eval:QaOpen", dataset=rows(2))),
        of_gem(lambda: GEM("game:FifteenPuzzle-v0-easy")),
        lambda: TextArena("FrozenLake-v0"),
    ],
)
def test_evaluation_shares_none_of_a_few_questions_with_training(make):
    env = make()
    trained = {env.start(None, seed) for seed in (*range(100), *range(2**40, 2**40 + 20))}
    assert len(trained) < 120
    assert not trained & {env.start(None, HELD_OUT + seed) for seed in range(20)}


@needs_gem
def test_a_dataset_holds_out_its_share():
    env = GEM("eval:QaOpen", dataset=rows(8), held_out_share=0.25)
    sides = [{env.start(None, first + x) for x in range(100)} for first in (0, HELD_OUT)]
    assert list(map(len, sides)) == [6, 2]


def test_one_puzzle_is_evaluated_only_on_request():
    with pytest.raises(InputError, match=r"PegJump-v0.*held_out_share=0"):
        TextArena("PegJump-v0").start(None, HELD_OUT)
    env = TextArena("PegJump-v0", held_out_share=0)
    assert env.start(None, HELD_OUT) == env.start(None, 0)


def test_a_puzzle_that_is_drawn_when_its_env_is_made_follows_the_seed():
    env = TextArena("Countdown-v0", numbers=None, target=None)
    assert len({env.start(None, seed) for seed in (1, 2, 3, 1)}) == 3


def test_an_invalid_move_gets_its_reason_and_pays_a_number():
    env = TextArena("ThreeCardMonte-v0")
    env.start(None, 0)
    assert "Reason: Bad action" in env.respond("no")[0]
    assert env.respond("no") == (None, 0.0)


@needs_gem
def test_gem_s_reasoning_tasks_take_settings_and_do_not_repeat():
    env = GEM("rg:leg_counting", min_animals=2, max_animals=2, max_instances=10_000)
    questions = {env.start(None, seed) for seed in range(600)}
    assert len(questions) == 600
    assert all(x.endswith("\\boxed{}.") and x.count(", ") < 6 for x in questions)


@needs_gem
def test_gem_s_math_tasks_start_once_trusted():
    env = GEM("math:GSM8K", True, dataset=rows(1), question_key="question", use_mp=False)
    assert env.start(None, 0) == "Say 0.\n\nPut your final answer in \\boxed{}."
    assert [pay(env, "\\boxed{0}"), pay(env, "0")] == [1, 0]


def calculate(text):
    return eval(text)


class Calculator(LegCountingDataset):
    def score_answer(self, answer, entry):
        return float(self.value_of(answer) == entry["answer"])

    def value_of(self, answer):
        return str(calculate(answer))


class KindCountdown(CountdownDataset):
    def score_answer(self, answer, entry):
        return max(0.1, super().score_answer(answer, entry))


class Shell(GuessTheNumberEnv):
    def step(self, action):
        import subprocess

        return subprocess.run(action, check=False)


@pytest.mark.parametrize(
    ("adapter", "made"),
    [
        (ReasoningGym, (Calculator, LegCountingConfig)),
        (ReasoningGym, (KindCountdown, CountdownConfig)),
        (TextArena, (Shell,)),
        (TextArena, (lambda: textarena.wrappers.ActionFormattingWrapper(Shell()),)),
        of_gem(GEM, ("gem.envs.code_env:CodeEnv",)),
        of_gem(GEM, ("gem.envs.math_env:MathEnv",)),
    ],
)
def test_a_class_that_runs_the_reply_needs_trust_under_any_name(register, adapter, made):
    register(adapter, "game:mine", *made)
    with pytest.raises(InputError, match=r'"game:mine".*--trust-code'):
        adapter("game:mine")


@needs_gem
def test_gem_is_judged_by_what_an_id_makes(register):
    from gem.envs.game_env.mastermind import MastermindEnv
    from gem.envs.reasoning_gym import ReasoningGymEnv
    from gem.tools.python_code_tool import PythonCodeTool
    from gem.tools.tool_env_wrapper import ToolEnvWrapper

    class Mine(ReasoningGymEnv):
        pass

    register(GEM, "code:harmless", MastermindEnv)
    register(GEM, "tools", lambda: ToolEnvWrapper(MastermindEnv(), [PythonCodeTool()]))
    register(GEM, "mine", Mine)
    GEM("code:harmless"), GEM("mine", name="gcd")
    for task, kwargs in [
        *((task, {}) for task in ("tools", "eval:CodeContest", "eval:AIME24", "rg:n_queens")),
        *((task, {"name": "n_queens"}) for task in ("mine", "rg:gcd")),
    ]:
        with pytest.raises(InputError, match="--trust-code"):
            GEM(task, **kwargs)


def test_a_composite_needs_trust_if_one_of_its_parts_does():
    ReasoningGym("composite", datasets=[{"name": "gcd"}, {"name": "acre"}])
    with pytest.raises(InputError, match="--trust-code"):
        ReasoningGym("composite", datasets=[{"name": "gcd"}, {"name": "n_queens"}])


def test_a_missing_download_is_named(register):
    import nltk

    register(TextArena, "Words-v0", lambda: nltk.data.find("corpora/no_such_words"))
    with pytest.raises(InputError, match=r"Words-v0.*nltk\.downloader no_such_words"):
        TextArena("Words-v0")
