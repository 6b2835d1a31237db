"""Rewards and dialogues that are slow or flaky, against a judge on this machine's loopback."""

import asyncio
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import ppo_gym
from helpers import END, A, B, letter_tokenizer, make_ppo, play, text_envs, tiny_agent
from ppo_gym import InputError, InputWarning, TrainingWarning
from ppo_gym.algorithm.advantages import grpo
from ppo_gym.envs import TextVectorEnv
from ppo_gym.envs.text.calls import caller as calls


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(calls, "_FIRST_PAUSE", 0.001)


@pytest.fixture
def judge():
    """It scores 1. Each request first takes a fault off `faults`: "hang", or a status."""
    released = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            ask.times.append(time.monotonic())
            fault = ask.faults.pop(0) if ask.faults else 200
            if fault == "hang":
                released.wait()
                return
            self.send_response(fault)
            self.send_header("Retry-After", "0.3")
            self.end_headers()
            self.wfile.write(b"1")

        def log_message(self, *args):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(completions):
        with opener.open(f"http://127.0.0.1:{server.server_port}") as response:
            return [float(response.read())] * len(completions)

    ask.faults, ask.times = [], []
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield ask
    released.set()
    server.shutdown()
    server.server_close()


class Talk:
    def start(self, rng):
        return "a"

    def respond(self, reply):
        return ("c" if reply == "b" else None), 0.0


def dialogues(dialogue=Talk, num_envs=2, **settings):
    settings = {"tokenizer": letter_tokenizer(), "max_new_tokens": 3} | settings
    return TextVectorEnv(num_envs, dialogue=dialogue, **settings)


def left_out(infos):
    return [bool(info.get("exclude_episode")) for info in infos]


def test_a_429_is_tried_again_when_the_server_says(judge):
    judge.faults += [429, 429]
    scores, _ = play(text_envs(2, reward=judge, call_retries=2), [[END]] * 2)
    assert scores == [1, 1]
    assert judge.times[1] - judge.times[0] >= 0.3


def test_a_time_out_is_tried_again(judge):
    judge.faults.append("hang")
    scores, _ = play(text_envs(2, reward=judge, call_timeout=2, call_retries=1), [[END]] * 2)
    assert scores == [1, 1]


@pytest.mark.parametrize(
    ("fault", "settings", "said"),
    [(404, {}, "HTTP Error 404"), ("hang", {"call_timeout": 0.2}, "took over 0.2 s")],
)
def test_by_default_a_failure_stops_with_the_reward_s_name(judge, fault, settings, said):
    judge.faults.append(fault)
    with pytest.raises(InputError, match=f'"ask".*{said}.*--call-retries'):
        play(text_envs(2, reward=judge, **settings), [[END]] * 2)


def test_a_failed_reward_leaves_its_episodes_out_whatever_the_others_gave(judge):
    judge.faults.append(500)
    rewards = [judge, lambda completions: [5.0] * len(completions)]
    envs = text_envs(2, reward=rewards, reward_workers=2, on_call_failure="skip", call_retries=0)
    with pytest.warns(InputWarning, match="stay out of the update"):
        scores, infos = play(envs, [[END]] * 2)
    assert sorted(zip(left_out(infos), scores, strict=True)) == [(False, 6), (True, 0)]


def test_an_async_reward_is_cancelled_at_its_limit():
    cancelled = threading.Event()

    async def slow(completions):
        try:
            await asyncio.sleep(600)
        finally:
            cancelled.set()

    with pytest.raises(InputError, match="took over"):
        play(text_envs(1, reward=slow, call_timeout=0.5), [[END]])
    assert cancelled.wait(30)


@pytest.mark.parametrize("method", ["start", "respond"])
def test_a_dialogue_is_tried_again_or_left_out(judge, method):
    def flaky(self, argument):
        judge([])
        return getattr(Talk, method)(self, argument)

    kind = type("Flaky", (Talk,), {method: flaky})
    judge.faults.append(500)
    assert left_out(play(dialogues(kind, call_retries=1), [[END]] * 2)[1]) == [False, False]
    judge.faults.append(500)
    with pytest.warns(InputWarning, match="Flaky raised HTTPError"):
        _, infos = play(dialogues(kind, on_call_failure="skip", call_retries=0), [[END]] * 2)
    assert sorted(left_out(infos)) == [False, True]


def test_a_stall_is_reported_by_name_while_it_lasts(monkeypatch):
    monkeypatch.setattr(calls, "STALL_SECONDS", 0.05)

    def sleepy(completions):
        deadline = time.monotonic() + 30
        while not caught and time.monotonic() < deadline:
            time.sleep(0.01)
        return [1.0]

    with pytest.warns(InputWarning, match='"sleepy" has not answered') as caught:
        assert play(text_envs(1, reward=sleepy), [[END]])[0] == [1]


def test_what_is_left_out_is_a_curve_and_the_monitor_speaks():
    def half(completions):
        return [None if i % 2 else len(x) for i, x in enumerate(completions)]

    reports, envs = [], text_envs(reward=half, eval_prompts=2)
    ppo = make_ppo(envs, tiny_agent(), eval_envs=envs.held_out(), num_iterations=2, eval_episodes=8)
    with pytest.warns(InputWarning), pytest.warns(TrainingWarning, match="50% of the episodes"):
        result = ppo.train(callbacks=[reports.append])
    assert reports[-1].metrics["charts/left_out"] == reports[-1].metrics["eval/left_out"] == 0.5
    assert (len(result.after.episodes), result.after.left_out) == (4, 4)


def test_no_score_in_a_dialogue_teaches_nothing():
    envs = dialogues(num_envs=8, reward=lambda completions: [None, *[1.0] * (len(completions) - 1)])
    with pytest.warns(InputWarning, match="None"):
        [report] = make_ppo(envs, tiny_agent(critic="none"), advantage="grpo").iterate()
    assert grpo(report.rollout).abs().max() == 0
    assert report.metrics["charts/left_out"] > 0


def test_a_run_that_a_judge_stopped_resumes_with_retries(model_dir, refusal, cli, train_text):
    with open("flaky.py", "w", encoding="utf-8") as file:
        file.write(
            "import itertools\ncalls = itertools.count(1)\n"
            "def pay(completions):\n"
            "    assert next(calls) % 3, 'busy'\n"
            "    return list(map(len, completions))\n"
        )
    assert "--call-retries" in refusal(f"{train_text} --reward flaky.py:pay")
    assert ppo_gym.resume("run", trust_code=True, call_retries=1).iterations == 2


def test_workers_get_whole_groups():
    seen = []

    def rank(prompts, group_ids):
        seen.append(group_ids)
        return [0.0] * len(prompts)

    play(text_envs(6, reward=rank, reward_workers=3), [[END]] * 6, seed=[0, 0, 0, 1, 1, 1])
    assert sorted(seen) == [[0, 0, 0], [1, 1, 1]]


def test_dialogues_that_end_apart_are_scored_as_a_group():
    seen = []
    envs = dialogues(reward=lambda completions: seen.append(completions) or [1.0, 2.0])
    assert play(envs, [[A, END], [B, END, END]], seed=[0, 0])[0] == [1, 2]
    assert seen == [["a", ""]]


def test_evaluation_plays_groups_for_a_reward_that_compares():
    seen = []
    envs = text_envs(reward=lambda group_ids: seen.append(group_ids) or group_ids, eval_prompts=2)
    agent = tiny_agent(critic="none")
    make_ppo(envs, agent, eval_envs=envs.held_out(), advantage="grpo", eval_episodes=8).evaluate()
    assert seen == [[0] * 4 + [1] * 4]


def test_a_plain_respond_that_is_still_running_is_not_called_again(judge):
    class Slow(Talk):
        def respond(self, reply):
            return None, judge([reply])[0]

    judge.faults.append("hang")
    with pytest.raises(InputError, match="still running"):
        play(dialogues(Slow, call_timeout=1, call_retries=3), [[END]] * 2)
    assert len(judge.times) == 2


def test_a_skipped_429_delays_the_next_call(judge):
    judge.faults.append(429)
    envs = text_envs(1, reward=judge, on_call_failure="skip", call_retries=0)
    with pytest.warns(InputWarning):
        play(envs, [[END]])
    assert play(envs, [[END]])[0] == [1]
    assert judge.times[1] - judge.times[0] >= 0.3


def test_a_reward_s_own_cancelled_task_is_a_failure():
    async def cancelled(completions):
        raise asyncio.CancelledError

    with pytest.raises(InputError, match="raised CancelledError"):
        play(text_envs(1, reward=cancelled), [[END]])
