"""Tools and environments as TRL takes them, and dialogues over rows."""

import asyncio
import json
import random
import threading
from pathlib import Path

import pytest

import ppo_gym
from helpers import CHAT_TEMPLATE, chat_tokenizer, make_ppo, play, tiny_agent, tiny_model
from ppo_gym import InputError
from ppo_gym.envs import TextVectorEnv

QUESTION = [{"role": "user", "content": "6 x 7?"}]
ROOM = {"max_prompt_tokens": 9000, "max_new_tokens": 400}


def multiply(a: int, b: int) -> int:
    """Multiplies.

    Args:
        a: One.
        b: The other.
    """
    return a * b


async def divide(a: int, b: int) -> float:
    """Divides.

    Args:
        a: One.
        b: The other.
    """
    await asyncio.sleep(0 if b >= 0 else 600)
    return a / b


class Counter:
    def reset(self, target=None, **row):
        self.target, self.count = target or random.randint(1, 10**6), 0
        return f" Count to {self.target}."

    def add(self, step: int) -> int:
        """Adds.

        Args:
            step: How much.
        """
        self.count += step
        return self.count

    def get_reward(self):
        return float(self.count == self.target)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def played(*replies, **settings):
    """The score and the last info of one episode."""
    usual = {"prompts": [QUESTION], "reward": lambda prompts: [1], "tools": [multiply, divide]}
    envs = TextVectorEnv(1, tokenizer=chat_tokenizer(), **ROOM | usual | settings)
    ids = envs.tokenizer.encode("".join(f"{x}<over>" for x in replies), add_special_tokens=False)
    [score], [info] = play(envs, [ids])
    return score, info


def results(info):
    return [message["content"] for message in info["messages"] if message["role"] == "tool"]


def test_calls_are_answered_in_order_and_a_reply_without_one_ends_the_episode():
    seen = []
    _, info = played(
        "Hm. " + call("multiply", a=6, b=7) + call("divide", a=1, b=2),
        "42",
        reward=lambda completions: seen.extend(completions) or [1],
    )
    assert results(info) == ["42", "0.5"]
    assert [x["role"] for x in seen[0]] == ["assistant", "tool", "tool", "assistant"]
    assert seen[0][0]["tool_calls"][0]["function"] == {
        "name": "multiply",
        "arguments": {"a": 6, "b": 7},
    }
    assert 'Hm.\nmultiply({"a": 6, "b": 7})' in info["completion"]


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (call("nope"), "Tool nope not found"),
        (call("multiply", a=1), "missing 1 required"),
        (call("divide", a=1, b=0), "division by zero"),
        (call("divide", a=1, b=-1), "No answer in 1"),
        ('<tool_call>{"name": "multiply", ', "not well formed"),
        ("<tool_call>[1]", "not well formed"),
    ],
)
def test_what_goes_wrong_is_told_to_the_model_and_counted(reply, said):
    envs = TextVectorEnv(
        1,
        tokenizer=chat_tokenizer(),
        prompts=[QUESTION],
        reward=lambda prompts: [1],
        tools=[multiply, divide],
        call_timeout=1,
        render_mode="ansi",
        **ROOM,
    )
    envs.reset(seed=0)
    for token in envs.tokenizer.encode(f"{reply}<over>ok<over>", add_special_tokens=False):
        *_, infos = envs.step([token])
    assert said in envs.render()[0].partition("{'error': ")[2]
    assert (infos["metrics"]["tools/calls"], infos["metrics"]["tools/errors"]) == ([1], [1])


def test_plain_tools_run_in_the_main_thread():
    def where() -> bool:
        """Tells."""
        return threading.current_thread() is threading.main_thread()

    envs = TextVectorEnv(
        2,
        tokenizer=chat_tokenizer(),
        prompts=["?"],
        reward=lambda prompts: [1, 1],
        tools=[where],
        **ROOM,
    )
    ids = envs.tokenizer.encode(f"{call('where')}<over><over>", add_special_tokens=False)
    assert [results(info) for info in play(envs, [ids, ids])[1]] == [["True"], ["True"]]


def test_an_environment_gets_its_row_and_owns_a_reward():
    rows, seen = [{"prompt": QUESTION, "target": 3}], []
    score, info = played(
        call("add", step=1), call("add", step=2), "Done",
        prompts=rows, tools=None, environment_factory=Counter,
        reward=lambda environments: seen.extend(environments) or [0.5],
    )  # fmt: skip
    assert (score, results(info), info["prompt"]) == (1.5, ["1", "3"], "6 x 7? Count to 3.")
    assert seen[0].count == 3


def test_an_environment_needs_no_prompts_and_a_seed_decides_its_start():
    envs = TextVectorEnv(
        3, tokenizer=chat_tokenizer(), environment_factory=Counter, render_mode="ansi", **ROOM
    )
    envs.held_out().reset(seed=0)
    envs.reset(seed=[5, 5, 6])
    first, same, other = envs.render()
    assert first == same != other


def test_rows_choose_among_environments():
    rows = [{"prompt": QUESTION, "target": 1, "environment": "count"}]
    settings = {"prompts": rows, "reward": None, "tools": None}
    assert (
        played(call("add", step=1), "", environment_factory={"count": Counter}, **settings)[0] == 1
    )
    with pytest.raises(InputError, match="Use one of: other"):
        played("", environment_factory={"other": Counter}, **settings)


def test_a_tool_that_cannot_be_described_is_named():
    with pytest.raises(InputError, match=r'"<lambda>".*docstring'):
        played("", tools=[lambda x: x])


def tokenizer_that_writes(call):
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE.replace(
        "{{ m.content }}",
        "{{ m.content }}{% for c in m.tool_calls or [] %}" + call + "{% endfor %}",
    )
    return tokenizer


PLAN = {"open": "<plan>", "close_pattern": r"</plan>\s*"}
IN_STARS = "**{{ c.function.name }}: {{ c.function.arguments | tojson }}**"
STARS = {
    "open_pattern": r"\*\*(?P<name>\w+): ",
    "close": "**",
    "content": "json",
    "repeats": True,
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}


@pytest.mark.parametrize("how", ["file", "dict", "tokenizer"])
def test_a_user_s_response_template_reads_a_format_that_is_not_known(how):
    tokenizer, template = (
        tokenizer_that_writes(IN_STARS),
        {"fields": {"tool_calls": STARS, "thinking": PLAN}},
    )
    settings = {"tokenizer": tokenizer, "prompts": ["?"], "tools": [multiply]} | ROOM
    settings["reward"] = lambda prompts: [1]
    with pytest.raises(InputError, match=r"\*\*take_note.*--response-template"):
        TextVectorEnv(1, **settings)
    Path("calls.json").write_text(json.dumps(template), "utf-8")
    if how == "tokenizer":
        tokenizer.response_template = template
    else:
        settings["response_template"] = "calls.json" if how == "file" else template
    envs = TextVectorEnv(1, **settings)
    text = '<plan>**multiply: {"a": 1, "b": 1}**</plan>**multiply: {"a": 6, "b": 7}**<over><over>'
    [info] = play(envs, [tokenizer.encode(text, add_special_tokens=False)])[1]
    assert results(info) == ["42"]


def env_in_stars(template):
    settings = {"prompts": ["?"], "reward": lambda prompts: [1], "tools": [multiply]} | ROOM
    tokenizer = tokenizer_that_writes(IN_STARS)
    return TextVectorEnv(1, tokenizer=tokenizer, response_template=template, **settings), tokenizer


@pytest.mark.parametrize(
    "marks",
    [
        {"open_pattern": r"<plan>\s*", "close": "</plan>"},
        {"open": ["<idea>", "<plan>"], "close_pattern": r"\s*</plan>\n*"},
        {"open_pattern": r"\s*(?:<plan>)?\n?(?=[\s\S]*?</plan>)", "close_pattern": r"</plan>\s+"},
    ],
)
def test_marks_of_reasoning_may_be_patterns(marks):
    envs, tokenizer = env_in_stars({"fields": {"tool_calls": STARS, "thinking": marks}})
    text = '<plan>**multiply: {"a": 1, "b": 1}**</plan>**multiply: {"a": 6, "b": 7}**<over><over>'
    [info] = play(envs, [tokenizer.encode(text, add_special_tokens=False)])[1]
    assert results(info) == ["42"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ({"fields": {"tool_calls": STARS, "thinking": None}}, "'thinking' must be a dict"),
        ({"fields": {"tool_calls": STARS | {"content": "jsn"}}}, "unknown content parser 'jsn'"),
        ({"tool_calls": STARS}, "Unknown keys"),
        ({"fields": {"thinking": PLAN}}, 'no "tool_calls"'),
        ({"fields": {"tool_calls": STARS | {"close": "##"}}}, "does not read back"),
        (
            {"fields": {"tool_calls": STARS, "thinking": PLAN | {"close_pattern": "</p.*>"}}},
            "plain text",
        ),
        (None, "holds no response template"),
    ],
)
def test_a_faulty_response_template_is_refused_with_its_fault(template, message):
    Path("calls.json").write_text(json.dumps(template), "utf-8")
    with pytest.raises(InputError, match=message):
        env_in_stars(Path("calls.json"))


def test_a_response_template_needs_tools():
    with pytest.raises(InputError, match=r"--response-template\) needs tools"):
        TextVectorEnv(1, tokenizer="m", prompts=["?"], reward=len, response_template="calls.json")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("{{ [].append(c) }}", "has a format for tool calls, and fails"),
        ("<over><turn>call:{{ c.function | tojson }}", "ends a reply before its tool call"),
    ],
)
def test_a_template_under_which_no_call_would_run_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        TextVectorEnv(1, tokenizer=tokenizer_that_writes(call), environment_factory=Counter)


def test_kimi_s_calls_are_read_where_only_their_ids_have_the_name():
    tokenizer = tokenizer_that_writes(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
        "{{ c.function.arguments | tojson }}<|tool_call_end|>"
    )
    said = '<|tool_call_begin|>functions.multiply:0<|tool_call_argument_begin|>{"a": 6, "b": 7}'
    envs = TextVectorEnv(
        1, tokenizer=tokenizer, prompts=["?"], tools=[multiply], reward=lambda prompts: [1], **ROOM
    )
    ids = tokenizer.encode(f"{said}<|tool_call_end|><over><over>", add_special_tokens=False)
    assert results(play(envs, [ids])[1][0]) == ["42"]


def test_results_are_in_no_loss_and_whole_conversations_are_shown(monkeypatch):
    tokenizer = chat_tokenizer()
    ids = tokenizer.encode(f"{call('multiply', a=6, b=7)}<over>ok<over>", add_special_tokens=False)
    envs = TextVectorEnv(
        1, tokenizer=tokenizer, prompts=["?"], reward=lambda prompts: [1], tools=[multiply], **ROOM
    )
    script, step = iter(ids), envs.step
    monkeypatch.setattr(envs, "step", lambda actions: step([next(script)]))
    agent = tiny_agent(
        "llama", {"vocab_size": len(tokenizer), "max_position_embeddings": 999}, tokenizer
    )
    assert make_ppo(envs, agent, run_dir="run").train().steps == len(ids)
    episode = json.loads(Path("run/episodes.jsonl").read_text("utf-8"))
    assert [x["role"] for x in episode["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert episode["tools/calls"] == 1
    assert ">42</i>" in Path("run/advantages.html").read_text("utf-8")
    assert b"[tool] 42" in next(Path("run").glob("events*")).read_bytes()


@pytest.mark.parametrize(
    "flags",
    ["--tools mine.py:look --reward helpers:share_of_a", "--environment-factory mine.py:Box"],
)
def test_a_run_with_tools_is_rebuilt_only_with_trust(cli, refusal, train_text, flags):
    Path("mine.py").write_text(
        'def look() -> str:\n    "Looks."\n'
        "class Box:\n    def reset(self, **row): pass\n    async def get_reward(self): return 1\n",
        "utf-8",
    )
    tokenizer = chat_tokenizer()
    tokenizer.save_pretrained("m")
    tiny_model(vocab_size=len(tokenizer), max_position_embeddings=1024).save_pretrained("m")
    cli(f"{train_text} --model m {flags}")
    assert "mine.py" in refusal("eval run")
    assert ppo_gym.resume("run", num_iterations=3, trust_code=True).iterations == 3


class Quiz:
    def start(self, rng, secret, prompt=None):
        self.secret = secret
        return None if prompt else f"Say {secret}"

    def respond(self, reply):
        return None, 0.0


@pytest.mark.parametrize("has_prompts", [True, False])
def test_a_dialogue_gets_its_row_the_reward_sees_it_and_held_out_rows_stay_apart(has_prompts):
    rows = [{"secret": i} | ({"prompt": f"Say {i}"} if has_prompts else {}) for i in range(8)]
    envs = TextVectorEnv(
        8,
        tokenizer=chat_tokenizer(),
        prompts=rows,
        eval_prompts=2,
        dialogue=Quiz,
        reward=lambda secret: secret,
        max_new_tokens=1,
    )
    (trained, infos), (held_out, _) = (play(x, [[5]] * 8) for x in (envs, envs.held_out()))
    assert [info["prompt"] for info in infos] == [f"Say {secret:g}" for secret in trained]
    assert (len(set(trained)), len(set(held_out)), len({*trained, *held_out})) == (6, 2, 8)
