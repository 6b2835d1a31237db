"""`program=`: code that talks to an OpenAI client."""

import json
import socket
import ssl
import threading
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import openai
import pytest
import torch
from gymnasium.vector import VectorWrapper

import ppo_gym
from helpers import chat_tokenizer, collect, play, tiny_agent, tiny_model, weights_of
from ppo_gym import InputError, InputWarning
from ppo_gym.envs import TextVectorEnv
from ppo_gym.envs.text import batch
from ppo_gym.envs.text.programs import session

TOKENIZER = chat_tokenizer()
OVER = TOKENIZER.convert_tokens_to_ids("<over>")
ROWS = [{"question": f"What is {n}?", "answer": n} for n in range(6)]
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading them is slow


def client(base_url, api_key, **options):
    plain = openai.DefaultHttpxClient(verify=NO_CERTIFICATES)
    return openai.OpenAI(
        base_url=base_url, api_key=api_key, http_client=plain, **options
    ).chat.completions


def user(text):
    return {"role": "user", "content": text}


def envs_of(count=1, **settings):
    return TextVectorEnv(
        count, **{"tokenizer": TOKENIZER, "prompts": ROWS, "max_new_tokens": 80} | settings
    )


def agent():
    return tiny_agent(
        tokenizer=TOKENIZER, config={"vocab_size": len(TOKENIZER), "max_position_embeddings": 512}
    )


def said(*replies):
    return [
        token
        for text in replies
        for token in [*TOKENIZER.encode(text, add_special_tokens=False), OVER]
    ]


@pytest.fixture
def run():
    """Plays one episode of a program with these replies. Gives its score and last info."""
    made = []

    def run(program, tokens, **settings):
        made.append(envs := envs_of(program=program, **settings))
        [score], [info] = play(envs, [tokens])
        return score, info

    yield run
    for envs in made:
        envs.close()


class Twice:
    def start(self, rng, question, answer):
        self.answer, self.replies = answer, []
        return question

    def respond(self, reply):
        self.replies.append(reply)
        if len(self.replies) < 3:
            return f"{len(reply)}. Again.", 0
        return None, self.answer + sum(map(len, self.replies))


def twice(base_url, api_key, question, answer):
    chat, dialogue = client(base_url, api_key), Twice()
    messages = [user(dialogue.start(None, question, answer))]
    while True:
        reply = chat.create(model="any", messages=messages, temperature=0).choices[0].message
        text, reward = dialogue.respond(reply.content)
        if text is None:
            return reward
        messages += [reply, user(text)]


def test_a_dialogue_as_a_class_and_as_a_program_gives_the_same_tokens_and_rewards():
    both = [
        envs_of(4, max_new_tokens=6, **own) for own in ({"dialogue": Twice}, {"program": twice})
    ]
    ours, theirs = (collect(envs, agent()) for envs in both)
    both[1].close()
    for name in ("actions", "rewards", "log_probs"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name))
    inputs = [x.store.batch(x.rows).input_ids for x in (ours, theirs)]
    assert torch.equal(*inputs)
    assert len(ours.episodes) == 4


def test_sampled_ids_are_kept_and_a_rewritten_history_starts_anew():
    def program(base_url, api_key):
        chat, first = client(base_url, api_key), [user("Hi")]
        reply = chat.create(model="m", messages=first).choices[0].message
        chat.create(model="m", messages=[*first, reply, user("More")])
        chat.create(model="m", messages=[user(f"In short: {reply.content}")])
        return 1

    envs, seen = envs_of(program=program), []
    apart = [*TOKENIZER.convert_tokens_to_ids(["a", "b"]), OVER]  # "ab" is also one token
    envs.reset(seed=0, options={"may_idle": True})
    for _ in range(2):
        obs = [envs.step([token])[0] for token in apart][-1]
        seen.append(obs["input_ids"][0][obs["attention_mask"][0] == 1].tolist())
    envs.close()
    assert str(apart)[1:-1] in str(seen[0])
    assert TOKENIZER.decode(seen[1]) == "<bos><turn>u:In short: ab<over>\n<turn>a:"


def test_stops_limits_and_streams(run):
    def program(base_url, api_key):
        chat, ask = client(base_url, api_key), {"model": "m", "messages": [user("Hi")]}
        stopped = chat.create(**ask, stop=["c"]).choices[0]
        assert (stopped.message.content, stopped.finish_reason) == ("x", "stop")
        cut = chat.create(**ask, max_completion_tokens=2)
        assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 2)
        chunks = list(chat.create(**ask, stream=True, stream_options={"include_usage": True}))
        assert chunks[-1].usage.completion_tokens == 4
        return len("".join(x.choices[0].delta.content or "" for x in chunks[:-1]))

    score, info = run(program, said("xccccc")[:4] + said("cde"))
    assert score == 3
    assert "exclude_episode" not in info


def add(a: int) -> int:
    """Adds one.

    Args:
        a: A number.
    """
    return a + 1


CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>'


@pytest.mark.parametrize("streams", [False, True])
def test_an_agent_framework_s_tool_call_is_the_env_s_own(run, streams):
    import agents

    async def program(base_url, api_key, question):
        own = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
        model = agents.OpenAIChatCompletionsModel("policy", own)
        solver = agents.Agent("solver", tools=[agents.function_tool(add)], model=model)
        config = agents.RunConfig(tracing_disabled=True)
        if not streams:
            return float(
                (await agents.Runner.run(solver, question, run_config=config)).final_output
            )
        result = agents.Runner.run_streamed(solver, question, run_config=config)
        async for _ in result.stream_events():
            pass
        return float(result.final_output)

    score, info = run(program, said(CALL, "3"))
    _, expected = run(None, said(CALL, "3"), tools=[add], reward=lambda completions: [0])
    assert score == 3
    assert info["messages"] == expected["messages"]


def test_bad_requests_get_the_api_s_errors_and_cost_the_episode_nothing(run):
    keys = []

    def program(base_url, api_key):
        def post(content, key=api_key, route="chat/completions"):
            headers = {"Authorization": f"Bearer {key}"}
            answer = httpx.post(
                f"{base_url}/{route}", content=content, headers=headers, verify=NO_CERTIFICATES
            )
            return answer.status_code, answer.json()["error"]["code"]

        def body(**more):
            return json.dumps({"model": "m", "messages": [user("Hi")]} | more)

        assert urlsplit(base_url).hostname == "127.0.0.1"
        for key in ["", "sk-other", *keys]:
            assert post(body(), key=key or "x") == (401, "invalid_api_key")
        assert post(body(), route="responses") == (404, "unknown_url")
        assert post(body(messages=[user("x" * 2**23)])) == (413, "request_too_large")
        odd = [{"n": 2}, {"messages": []}, {"messages": [{"content": 1}]}, {"max_tokens": "9"}]
        odd += [{"messages": [user([{"type": "image_url"}])]}, {"tools": [{"type": "function"}]}]
        for content in ["{", "[]", b"\xff", "[" * 9999, *(body(**more) for more in odd)]:
            assert post(content) == (400, "invalid_value"), content
        keys.append(api_key)
        client(base_url, api_key).create(model="m", messages=[user("Hi")])
        return 1

    envs = envs_of(program=program)
    assert [play(envs, [said("a")])[0] for _ in range(2)] == [[1], [1]]
    envs.close()


def failing(how, after):
    def program(base_url, api_key):
        for _ in range(after):
            client(base_url, api_key).create(model="m", messages=[user("Hi")])
        while how == "hangs":
            time.sleep(0.01)
        raise KeyError("mine")

    return program


@pytest.mark.parametrize("after", [0, 1])
@pytest.mark.parametrize(
    ("how", "message"), [("raises", "KeyError.*at line"), ("hangs", "took over 0.4 s")]
)
def test_a_program_that_raises_or_hangs_is_a_failed_call(run, how, message, after):
    with pytest.raises(InputError, match=message):
        run(failing(how, after), said("a"), call_timeout=0.4)
    with pytest.warns(InputWarning, match="stay out of the update"):
        _, info = run(failing(how, after), said("a"), call_timeout=0.4, on_call_failure="skip")
    assert info["exclude_episode"]


def test_an_episode_that_is_over_lets_its_program_go_and_the_port_is_closed():
    heard, seen = threading.Event(), {}

    def endless(base_url, api_key):
        seen["port"] = urlsplit(base_url).port
        try:
            while True:
                client(base_url, api_key).create(model="m", messages=[user("Hi")])
        except openai.BadRequestError:
            heard.set()

    envs = envs_of(program=endless, max_turns=2)
    assert play(envs, [said("a", "b")])[0] == [0]
    assert heard.wait(20)
    envs.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", seen["port"]))


def test_the_reward_must_be_a_number(run):
    def program(base_url, api_key):
        client(base_url, api_key).create(model="m", messages=[user("Hi")])

    with pytest.raises(InputError, match="gave None"):
        run(program, said("a"))
    assert run(program, said("a"), reward=lambda completions: [2])[0] == 2


def test_the_command_trains_resumes_exactly_and_evaluates(cli, refusal):
    tiny_model(vocab_size=len(TOKENIZER)).save_pretrained("m"), TOKENIZER.save_pretrained("m")
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)), "utf-8")
    Path("solver.py").write_text(
        f"import runpy\ntwice = runpy.run_path({__file__!r})['twice']", "utf-8"
    )
    train = "train --program solver.py:twice --model m --prompts rows.jsonl --eval-prompts 2"
    train += " --num-envs 2"
    train += " --max-new-tokens 3 --eval-episodes 2 --lr-schedule constant --learning-rate 0.01"
    cli(f"{train} --num-iterations 2 --run-dir a"), cli(f"{train} --num-iterations 1 --run-dir b")
    assert "--trust-code" in refusal("resume b --num-iterations 2")
    cli("resume b --num-iterations 2 --trust-code")
    assert torch.equal(*(weights_of(ppo_gym.load(x).agent) for x in "ab"))
    assert "trained" in cli("eval b --trust-code")
    assert "sk-" not in Path("b/config.json").read_text("utf-8")
    assert "Leave out tools" in refusal(f"{train} --tools solver.py:twice")


@pytest.mark.parametrize("wrap", [lambda x: x, VectorWrapper], ids=["chunks", "steps"])
def test_programs_that_wait_for_each_other_are_answered_as_they_come(wrap, monkeypatch):
    monkeypatch.setattr(batch, "PROGRAMS_PATIENCE", 0.3)
    one_at_a_time = threading.Lock()

    def program(**row):
        with one_at_a_time:
            return twice(row["base_url"], row["api_key"], row["question"], row["answer"])

    envs = envs_of(3, program=program, max_new_tokens=2)
    with pytest.warns(InputWarning, match="may be waiting for others"):
        assert [x.length for x in collect(wrap(envs), agent()).episodes] == [6, 6, 6]
    envs.close()


def test_a_program_that_keeps_trying_is_ended(run, monkeypatch):
    monkeypatch.setattr(session, "GRACE", 0.05)
    has_ended = threading.Event()

    def stubborn(base_url, api_key):
        try:
            while True:
                with suppress(openai.APIError):
                    client(base_url, api_key).create(model="m", messages=[user("Hi")])
        finally:
            has_ended.set()

    run(stubborn, said("a"), max_turns=1)
    assert has_ended.wait(20)
