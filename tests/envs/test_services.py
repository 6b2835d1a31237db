"""Tools, environments and judges that hold something open, break down, or need their own thread."""

import asyncio
import http.client
import itertools
import random
import signal
import sqlite3
import sys
import threading
import time
import types
import urllib.error

import numpy as np
import pytest
import torch

from helpers import (
    CHAT_TEMPLATE,
    END,
    byte_tokenizer,
    letter_tokenizer,
    make_ppo,
    play,
    text_envs,
    tiny_agent,
    weights_of,
)
from ppo_gym import InputError, InputWarning
from ppo_gym.envs import TextVectorEnv
from ppo_gym.envs.text.calls import caller

CALL = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(caller, "_FIRST_PAUSE", 0.001)


class Task:
    def reset(self, **row):
        return "Go."

    def look(self) -> str:
        """Looks."""
        return "Nothing."

    def get_reward(self):
        return 1.0


def tool_envs(factory, num_envs=2, **settings):
    """A whole call is one token."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.add_tokens([CALL])
    settings = {"max_new_tokens": 1, "max_turns": 2} | settings
    return TextVectorEnv(num_envs, tokenizer=tokenizer, environment_factory=factory, **settings)


def results(envs, seed=0):
    """What each env's one call gave, or None if its episode was left out."""
    replies = [[len(envs.tokenizer) - 1, envs.tokenizer.eos_token_id]] * envs.num_envs
    return [
        None if x.get("exclude_episode") else x["messages"][2]["content"]
        for x in play(envs, replies, seed)[1]
    ]


def calling_agent(envs):
    agent = tiny_agent(
        config={"vocab_size": len(envs.tokenizer), "max_position_embeddings": 999},
        tokenizer=envs.tokenizer,
    )
    bias = torch.zeros(len(envs.tokenizer))
    bias[-1] = 6
    agent.model.lm_head.register_forward_hook(lambda module, args, logits: logits + bias)
    return agent


def caused_by(cause):
    error = RuntimeError()
    error.__cause__ = cause
    return error


def with_look(look):
    look.__doc__ = "Looks."
    return type("Looking", (Task,), {"look": look})


@pytest.mark.parametrize("workers", [None, 2])
def test_environments_are_built_once_and_closed_when_training_ends(workers):
    built, closed = [], []

    class Session(Task):
        def __init__(self):
            built.append(threading.get_ident())

        async def close(self):
            closed.append(self)

    envs = tool_envs(Session, 4, dialogue_workers=workers)
    assert envs.describe()["tools"] == ["look"]
    make_ppo(
        envs, calling_agent(envs), eval_envs=envs.held_out(), eval_episodes=4, num_iterations=3
    ).train()
    assert len(built) == len(set(closed)) == len(closed) == 4


def test_a_close_that_takes_arguments_is_a_tool():
    class Desk(Task):
        def close(self, ticket: int) -> str:
            """Closes a ticket.

            Args:
                ticket: Its number.
            """
            return "Closed."

    assert tool_envs(Desk).describe()["tools"] == ["close", "look"]


def test_every_dialogue_is_closed():
    live = set()

    class Call:
        def start(self, rng):
            live.add(self)
            return "a"

        def respond(self, reply):
            return None, 0.0

        def close(self):
            live.remove(self)

    envs = TextVectorEnv(3, tokenizer=letter_tokenizer(), dialogue=Call)
    play(envs, [[END]] * 3)
    assert not live
    envs.reset(seed=0), envs.reset(seed=1)
    assert len(live) == 3
    envs.close()
    assert not live


@pytest.mark.parametrize(
    "error",
    [
        ConnectionResetError(),
        http.client.IncompleteRead(b""),
        urllib.error.URLError(OSError(113)),
        caused_by(ConnectionError()),
        urllib.error.URLError(ConnectionRefusedError()),
        urllib.error.HTTPError("", 503, "", {}, None),
        type("APIConnectionError", (Exception,), {})(),
        type(
            "HTTPStatusError", (Exception,), {"response": types.SimpleNamespace(status_code=429)}
        )(),
    ],
)
def test_an_outage_is_retried_and_never_told_to_the_model(error):
    def down_for(count):
        tries = itertools.count()

        def look(self) -> str:
            if next(tries) < count:
                raise error
            return "Up."

        return with_look(look)

    assert results(tool_envs(down_for(3), 1)) == ["Up."]
    with pytest.raises(InputError, match=r'"look" raised.*4 tries.*Check the service'):
        results(tool_envs(down_for(4), 1))
    with pytest.warns(InputWarning, match="stay out of the update"):
        assert results(tool_envs(down_for(4), 1, on_call_failure="skip")) == [None]


@pytest.mark.parametrize(
    "error", [ValueError("no"), urllib.error.HTTPError("", 404, "no", {}, None)]
)
def test_the_model_s_mistake_is_told_to_it_and_not_retried(error):
    tries = []

    def look(self) -> str:
        tries.append(1)
        raise error

    assert "no" in results(tool_envs(with_look(look), 1, call_retries=5))[0]
    assert len(tries) == 1


@pytest.mark.parametrize("workers", [None, 2])
def test_a_hung_call_is_ended_and_a_tool_that_never_answers_stops_the_run(workers):
    running = []

    def look(self) -> str:
        running.append(1)
        try:
            while True:
                time.sleep(0.001)
        finally:
            running.pop()

    envs = tool_envs(with_look(look), call_timeout=0.2, dialogue_workers=workers)
    assert results(envs) == [None if workers else str({"error": "No answer in 0.2 s."})] * 2
    deadline = time.monotonic() + 30
    while running and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not running
    with pytest.raises(InputError, match=r'"look" took over 0.2 s.*last 8 calls'):
        [results(envs) for _ in range(3)]


@pytest.mark.parametrize(
    "settings",
    [{"call_timeout": 60}, {"dialogue_workers": 2}, {"dialogue_workers": 2, "call_timeout": 60}],
)
def test_an_environment_keeps_its_thread_as_sqlite_needs(settings):
    class Database(Task):
        def __init__(self):
            self.db = sqlite3.connect(":memory:")

        def look(self) -> str:
            """Looks."""
            try:
                return self.db.execute("select 42").fetchone()[0]
            except sqlite3.Error as error:
                return str(error)

        def get_reward(self):
            return self.db.execute("select 1").fetchone()[0]

        def close(self):
            self.db.close()

    envs = tool_envs(Database, 4, **settings)
    assert results(envs) == results(envs) == ["42"] * 4
    envs.close()


@pytest.mark.parametrize("settings", [{"call_timeout": 60}, {"reward_workers": 2}])
def test_a_reward_may_use_signals_and_the_main_thread_s_database(settings):
    database = sqlite3.connect(":memory:")

    def alarm(completions):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return [1.0] * len(completions)

    def query(completions):
        return [database.execute("select 2").fetchone()[0]] * len(completions)

    assert play(text_envs(2, reward=[alarm, query], **settings), [[END]] * 2)[0] == [3, 3]


def test_a_reward_that_uses_math_verify_stays_in_the_main_thread(monkeypatch):
    library = types.ModuleType("math_verify")
    monkeypatch.setitem(sys.modules, "math_verify", library)

    def on_main(completions):
        return [float(threading.current_thread() is threading.main_thread())] * len(completions)

    assert play(text_envs(2, reward=on_main, reward_workers=2), [[END]] * 2)[0] == [0, 0]
    monkeypatch.setitem(globals(), "library", library)
    assert play(text_envs(2, reward=on_main, reward_workers=2), [[END]] * 2)[0] == [1, 1]


def test_an_async_reward_may_play_another_env():
    async def nested(completions):
        return play(text_envs(1, reward=lambda completions: [7.0]), [[END]])[0]

    assert play(text_envs(1, reward=nested, call_timeout=60), [[END]])[0] == [7]


def test_no_call_follows_one_that_stops_the_run():
    tries = []

    def look(self) -> str:
        tries.append(1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        results(tool_envs(with_look(look), 4))
    assert len(tries) == 1


def test_after_a_429_only_one_group_is_repeated():
    sizes, requests = [], itertools.count(1)

    def judge(completions):
        sizes.append(len(completions))
        if any(next(requests) % 5 == 0 for _ in completions):
            raise urllib.error.HTTPError("", 429, "", {}, None)
        return [1.0] * len(completions)

    envs, groups = text_envs(8, reward=judge), [0, 0, 1, 1, 2, 2, 3, 3]
    assert play(envs, [[END]] * 8, groups)[0] == play(envs, [[END]] * 8, groups)[0] == [1] * 8
    assert (sizes[0], set(sizes[1:])) == (8, {2})


@pytest.mark.parametrize(
    ("columns", "is_kept"),
    [
        ({}, False),
        ({"answer": [1, 2, 3, 4]}, False),
        ({"task_id": ["w", "x", "y", "z"]}, False),
        ({"answer": ["A", "A", "B", "B"]}, False),
        ({"level": ["easy", "hard", "hard", "easy"]}, False),
        ({"subject": ["sums", "sums", "code", "code"]}, True),
        ({"tests": [None, None, "x", "y"]}, True),
    ],
)
@pytest.mark.filterwarnings("ignore:.*gave None")
def test_a_none_counts_as_0_only_where_a_column_says_that_the_reward_does_not_apply(
    columns, is_kept
):
    def judge(prompts, **_):
        return [None if prompt in "ab" else 1.0 for prompt in prompts]

    rows = [
        {"prompt": x, **{k: cells[i] for k, cells in columns.items()}} for i, x in enumerate("abcd")
    ]
    envs = text_envs(4, prompts=rows, reward=[judge, lambda prompts: [0.5] * 4])
    scores = {
        x["prompt"]: score
        for score, x in zip(*play(envs, [[END]] * 4), strict=True)
        if not x.get("exclude_episode")
    }
    assert scores == {"c": 1.5, "d": 1.5} | ({"a": 0.5, "b": 0.5} if is_kept else {})


@pytest.mark.filterwarnings("ignore:.*gave None")
def test_a_judge_that_goes_down_is_not_taken_for_one_of_another_task():
    answers = iter([1.0, None, None])
    rows = [{"prompt": x, "task": x, "source": "same"} for x in "ab"]
    rewards = [lambda **row: [next(answers)], lambda prompts: [0.5]]
    envs = text_envs(1, prompts=rows, reward=rewards)
    assert [play(envs, [[END]], seed)[0] for seed in (0, 0, 1)] == [[1.5], [0], [0.5]]


def test_a_time_out_costs_no_other_environment_its_database():
    slow = iter([1.0])

    class Database(Task):
        def __init__(self):
            self.db = sqlite3.connect(":memory:")

        def look(self) -> str:
            """Looks."""
            time.sleep(next(slow, 0))
            return self.db.execute("select 42").fetchone()[0]

    envs = tool_envs(Database, 4, dialogue_workers=2, call_timeout=0.5)
    assert sorted(results(envs), key=str) == ["42", "42", "42", None]
    assert results(envs) == ["42"] * 4


def test_a_dialogue_s_success_is_read_in_its_own_thread():
    class Stored:
        def start(self, rng):
            self.db = sqlite3.connect(":memory:")
            return "a"

        def respond(self, reply):
            return None, 0.0

        @property
        def is_success(self):
            return bool(self.db.execute("select 1").fetchone()[0])

    envs = TextVectorEnv(2, tokenizer=letter_tokenizer(), dialogue=Stored)
    assert [info["is_success"] for info in play(envs, [[END]] * 2)[1]] == [True] * 2


def test_async_code_that_needs_another_thread_is_never_scored(monkeypatch):
    monkeypatch.setitem(globals(), "library", types.ModuleType("math_verify"))

    async def checks(completions):
        return [library.verify(x) for x in completions]  # noqa: F821

    with pytest.raises(InputError, match="Make it a plain function"):
        text_envs(reward=checks)
    database = sqlite3.connect(":memory:")

    async def look(self) -> str:
        return database.execute("select 1").fetchone()[0]

    with pytest.raises(InputError, match="make it plain"):
        results(tool_envs(with_look(look)))


def draw(self) -> str:
    return f"{random.random():.3f} {np.random.random():.3f}"


async def draw_later(self) -> str:
    await asyncio.sleep(random.SystemRandom().random() / 100)
    return draw(self)


@pytest.mark.parametrize("look", [draw, draw_later])
def test_each_episode_s_tools_have_a_random_stream_of_their_own(look):
    look.__name__, state = "look", random.getstate()
    first, again = (results(tool_envs(with_look(look), 4), seed=[5] * 4) for _ in range(2))
    assert first == again
    assert len(set(first)) == 4
    assert random.getstate() == state


def test_a_run_with_random_tools_and_rewards_resumes_exactly():
    class Dice(Task):
        def look(self) -> str:
            """Looks."""
            self.seen = random.random()
            return str(self.seen)

        def reset(self, **row):
            self.seen = 0.0
            return f"{random.random():.2f}"

        def get_reward(self):
            return self.seen

    def train(run_dir, stop_at=None):
        envs = tool_envs(Dice, 4, reward=lambda prompts: [random.random() for _ in prompts])
        torch.manual_seed(0)
        ppo = make_ppo(envs, calling_agent(envs), num_iterations=3, run_dir=run_dir)
        ppo.train(resume=True, callbacks=[lambda report: report.iteration == stop_at])
        return weights_of(ppo.agent)

    part = train("a", stop_at=1)
    assert torch.equal(train("a"), whole := train("b"))
    assert not torch.equal(part, whole)
