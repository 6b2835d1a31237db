"""Tools and envs from elsewhere: MCP and OpenEnv, against their own packages' servers."""

import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import httpx
import pytest
import torch

import ppo_gym
from helpers import chat_tokenizer, play, tiny_model, weights_of
from ppo_gym import InputError
from ppo_gym.envs import TextVectorEnv

TOKENIZER = chat_tokenizer()
SERVERS = [sys.executable, str(Path(__file__).parent / "servers.py")]
QUIET = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        command = [*SERVERS, "http", str(listening.fileno())]
        server = subprocess.Popen(command, pass_fds=[listening.fileno()], env=os.environ | QUIET)
        address = f"http://127.0.0.1:{listening.getsockname()[1]}"
    try:
        httpx.get(f"{address}/counts", timeout=120)
        yield address
    finally:
        server.kill()


def said(*replies):
    return TOKENIZER.encode("".join(f"{x}<over>" for x in replies), add_special_tokens=False)


def call(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def with_tools(count=1, **settings):
    usual = {"prompts": ["Hi"], "reward": lambda completions: [0] * len(completions)}
    return TextVectorEnv(count, tokenizer=TOKENIZER, **usual, **settings)


def results(envs, *replies):
    infos = play(envs, [said(*replies, "Done")] * envs.num_envs)[1]
    return [x["content"] for info in infos for x in info["messages"] if x["role"] == "tool"]


SCHEMA = {
    "name": "add",
    "description": "Adds one.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
}


@pytest.mark.parametrize("schema", [SCHEMA, {"type": "function", "function": SCHEMA}])
@pytest.mark.parametrize("listed", [True, False])
def test_a_schema_describes_its_function(schema, listed):
    tool = schema, lambda a: a + 1
    envs = with_tools(tools=[tool] if listed else tool)
    assert "Adds one." in envs.preview()
    assert results(envs, call("add", '{"a": 2}')) == ["3"]


def test_an_mcp_server_by_its_url(url):
    envs = with_tools(mcp=f"{url}/mcp")
    good, refused, odd = results(envs, *(call("add", f'{{"a": {x}}}') for x in (2, -1, '"x"')))
    envs.close()
    assert (good, "No negative numbers" in refused, "error" in odd) == ("3", True, True)


def test_an_mcp_server_by_its_command_is_shared_started_again_and_closed():
    envs = with_tools(2, mcp=shlex.join([*SERVERS, "mcp"]))
    [first] = {*results(envs, call("process")), *results(envs, call("process"))}
    os.kill(int(first), signal.SIGKILL)
    [second] = set(results(envs, call("process")))
    envs.close()
    assert second != first
    with pytest.raises(ProcessLookupError):
        os.kill(int(second), 0)


def test_what_is_no_server_is_refused(url):
    for source in ("no-such-program", f"{url}/counts"):
        with pytest.raises(InputError, match="lists no tools"):
            with_tools(mcp=source)
    with pytest.raises(InputError, match="no OpenEnv server"):
        open_env(f"{url}/nothing")


def open_env(task, count=1, **settings):
    return gym.make_vec("ppo_gym/OpenEnv-v0", count, tokenizer=TOKENIZER, task=task, **settings)


def test_open_env_pays_what_the_server_pays_on_sessions_that_are_reused_and_closed(url):
    before = httpx.get(f"{url}/counts").json()
    envs = open_env(f"{url}/guess", 2, env_kwargs={"most": 5})
    for _ in range(2):
        scores, [info, _] = play(envs, [said("Say 1", "none", "4", "3"), said("4")], seed=8)
        assert scores == [0.75, 1]
    envs.close()
    shown = [x["content"] for x in info["messages"][::2]]
    assert shown == [
        "Guess a number under 5.",
        "Higher.",
        "That is no valid action. Try again.",
        "Lower.",
    ]
    assert httpx.get(f"{url}/counts").json() == before | {"opened": before["opened"] + 2}


def test_open_env_s_tools_are_the_model_s(url):
    envs = open_env(f"{url}/tools", prompts=["Add."])
    assert "Adds one." in envs.preview()
    assert results(envs, call("add", '{"a": 2}')) == ["3"]
    envs.close()


def test_an_action_of_a_few_values_is_chosen_among_them(url):
    with closing(open_env(f"{url}/turn")) as envs:
        assert "[[left | right]]" in envs.preview()


def test_too_few_sessions_are_explained(url):
    envs = open_env(f"{url}/guess", 5)
    with pytest.raises(InputError, match="allows 4 sessions at once"):
        envs.reset(seed=0)
    envs.close()


@pytest.mark.parametrize("kind", ["open_env", "mcp"])
def test_a_run_resumes_exactly_and_calls_its_server_only_with_trust(kind, url, cli, refusal):
    model = tiny_model(vocab_size=len(TOKENIZER), max_position_embeddings=2048)
    model.save_pretrained("m"), TOKENIZER.save_pretrained("m")
    Path("rows.txt").write_text("a\nb\nc", "utf-8")
    train = f"ppo_gym/Text-v0 --mcp {url}/mcp --prompts rows.txt --reward helpers:share_of_a"
    train = (
        f"train {train if kind == 'mcp' else f'ppo_gym/OpenEnv-v0 --task {url}/guess'} --model m"
    )
    train += " --num-envs 2 --max-new-tokens 4 --max-turns 2 --eval-episodes 2"
    train += " --no-anneal-lr --ent-coef 1"
    cli(f"{train} --num-iterations 2 --run-dir a"), cli(f"{train} --num-iterations 1 --run-dir b")
    assert url in refusal("eval b")
    cli("resume b --num-iterations 2 --trust-code")
    assert torch.equal(*(weights_of(ppo_gym.load(x).agent) for x in "ab"))
    assert "trained" in cli("eval b --trust-code")
