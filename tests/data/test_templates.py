"""Every chat template that trl ships, against what `apply_chat_template` itself gives."""

import re

import pytest

from ppo_gym import InputError
from ppo_gym.data.chat.encoder import Chat
from ppo_gym.data.chat.messages import Conversation
from ppo_gym.data.chat.reward_input import RewardModelInput
from ppo_gym.data.rows import read_rows
from ppo_gym.envs import TextEnv
from ppo_gym.supervised.encoding import PolicyEncoder, RewardModelEncoder
from templates import CALL, NAMES, RESULT, TOOLS, chat_of, expected, tokenizer_for

LIMIT = 20_000


def has_tools(tokenizer):
    text = expected(tokenizer, [*chat_of(1)[:1], CALL, RESULT], tools=TOOLS)
    return all(mark in text for mark in ("TOOL-TEXT", "REPLY-0", "RESULT-TEXT"))


def cases():
    for name in NAMES:
        for turns in (1, 3):
            for system in (False, True):
                yield pytest.param(name, turns, system, id=f"{name}-{turns}-{system}")


def learned_runs(tokenizer, example):
    """Each stretch of learned tokens, with the ids before it."""
    for tokens in example.sequences:
        edges = [i for i in range(1, len(tokens.ids)) if tokens.learned[i] != tokens.learned[i - 1]]
        for start, end in zip(edges[::2], [*edges[1::2], len(tokens.ids)], strict=True):
            yield tokens.ids[:start].tolist(), tokens.ids[start:end].tolist()


def demonstration(tokenizer, messages, tools=None):
    [row] = read_rows([{"messages": messages, "tools": tools}], "demonstrations")
    return list(learned_runs(tokenizer, PolicyEncoder(tokenizer, Chat(tokenizer), LIMIT)(row)))


def env_for(tokenizer, messages, **settings):
    questions = [x["content"] for x in messages if x["role"] == "user"]

    class Scripted:
        def start(self, rng):
            self.answers = iter(questions[1:])
            return [x for x in messages[:2] if x["role"] != "assistant"]

        def respond(self, reply):
            return next(self.answers, None), 0.0

    return TextEnv(
        tokenizer=tokenizer,
        dialogue=Scripted,
        max_prompt_tokens=LIMIT,
        max_episode_tokens=LIMIT,
        **settings,
    )


def ids_of(obs):
    return obs["input_ids"][obs["attention_mask"] == 1].tolist()


def is_refused(tokenizer, messages):
    """Only what the template itself refuses or drops may be, and then at the start."""
    text = expected(tokenizer, messages, add_generation_prompt=False)
    if all(message["content"] in text for message in messages):
        return False
    with pytest.raises(InputError, match="chat template"):
        demonstration(tokenizer, messages)
    with pytest.raises(InputError, match="chat template"):
        TextEnv(tokenizer=tokenizer, prompts=[messages[:-1]], reward=lambda prompts: [0])
    return True


def check_demonstration(tokenizer, messages, tools=None):
    runs, ends = demonstration(tokenizer, messages, tools), Chat(tokenizer).end_tokens
    replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    for turn, (context, reply) in zip(replies, runs, strict=True):
        if not tools or has_tools(tokenizer):
            assert context == tokenizer.encode(expected(tokenizer, messages[:turn], tools=tools))
        text = tokenizer.decode(reply)
        assert re.findall(r"REPLY-\d", text) == [messages[turn]["content"] or "REPLY-0"]
        assert "-TEXT" not in text
        assert [token in ends for token in reply] == [False] * (len(reply) - 1) + [True]
    return runs


@pytest.mark.parametrize(("name", "turns", "system"), list(cases()))
def test_sft_the_env_and_a_reward_model_read_what_the_template_gives(name, turns, system):
    tokenizer, messages, scored = tokenizer_for(name), chat_of(turns, system), []
    if is_refused(tokenizer, messages):
        return
    runs = check_demonstration(tokenizer, messages)

    # The model in the env says what SFT would have taught it.
    env = env_for(
        tokenizer, messages, reward=lambda conversations: scored.extend(conversations) or [0]
    )
    obs, _ = env.reset(seed=0)
    said = [x for x in messages[:2] if x["role"] != "assistant"]
    for number, (_, reply) in enumerate(runs, 2):
        assert ids_of(obs) == tokenizer.encode(expected(tokenizer, said))
        for token in reply:
            obs, _, terminated, _, _ = env.step(token)
        text = tokenizer.decode(reply)
        content = f"REPLY-{number - 1}"
        if name.startswith("olmo3_think"):  # it shows all that was said, with what its cue opened
            content = "<think>" + text[: text.index(content) + len(content)]
        said += [
            {"role": "assistant", "content": content},
            {"role": "user", "content": f"USER-TEXT-{number}"},
        ]
    assert terminated
    assert [(x["role"], x["content"]) for x in scored[0]] == [
        (x["role"], x["content"]) for x in messages
    ]

    whole = tokenizer.encode(expected(tokenizer, messages, add_generation_prompt=False))
    assert RewardModelInput(tokenizer, LIMIT)("", "", Conversation(messages)) == (whole, False)
    [pair] = read_rows([{"chosen": messages, "rejected": [*messages[:-1], CALL]}], "pairs")
    assert RewardModelEncoder(tokenizer, None, LIMIT)(pair).sequences[0].ids.tolist() == whole


@pytest.mark.parametrize(("name", "turns", "system"), list(cases()))
def test_tools_calls_and_results_all_reach_the_model(name, turns, system):
    tokenizer, messages = tokenizer_for(name), chat_of(turns, system, tools=True)
    if is_refused(tokenizer, chat_of(turns, system)):
        return
    context, _ = check_demonstration(tokenizer, messages, TOOLS)[-1]
    assert {"TOOL-TEXT", "RESULT-TEXT"} <= set(
        re.findall(r"[A-Z]+-TEXT", tokenizer.decode(context))
    )
    rows = [{"prompt": messages[:-1], "tools": TOOLS}]
    env = TextEnv(
        tokenizer=tokenizer, prompts=rows, reward=lambda prompts: [0], max_prompt_tokens=LIMIT
    )
    assert ids_of(env.reset(seed=0)[0]) == context
    ids, _ = RewardModelInput(tokenizer, LIMIT)("", "", Conversation(messages, TOOLS))
    if has_tools(tokenizer):
        assert ids == tokenizer.encode(
            expected(tokenizer, messages, add_generation_prompt=False, tools=TOOLS)
        )


@pytest.mark.parametrize("name", NAMES)
def test_reasoning_under_a_key_is_learned_unless_thinking_is_off(name):
    tokenizer, [question, reply] = tokenizer_for(name), chat_of(1)
    chat = Chat(tokenizer)
    context, text = chat.reply_text(Conversation([question, reply | {"reasoning": "THOUGHT"}]))
    said = chat.reader(chat.reader.reasoning.begun_by(context, text) + text.removesuffix(chat.end))
    is_off = context.rstrip().endswith(chat.reader.reasoning.marks[0].closer)
    assert (said.reasoning, said.answer.strip()) == (None if is_off else "THOUGHT", "REPLY-1")


@pytest.mark.parametrize("name", NAMES)
def test_reasoning_is_learned_or_reported_and_is_shown_later_as_the_template_shows_it(name):
    tokenizer, messages = tokenizer_for(name), chat_of(2)
    messages[1] = {"role": "assistant", "content": "<think>\nTHOUGHT\n</think>\n\nREPLY-1"}
    [row] = read_rows([{"messages": messages}], "demonstrations")
    example = PolicyEncoder(tokenizer, Chat(tokenizer), LIMIT)(row)
    (context, reply), (later, _) = learned_runs(tokenizer, example)
    assert ("THOUGHT" in tokenizer.decode(reply)) != example.lost_text
    assert not example.lost_text or tokenizer.decode(context).rstrip().endswith("</think>")
    if not example.lost_text:
        turn = tokenizer.decode(context + reply).partition("USER-TEXT-1")[2]
        assert turn.count("<think>") == turn.count(
            "</think>"
        ) <= 1 or "</think>" in tokenizer.decode(context)
    assert later == tokenizer.encode(expected(tokenizer, messages[:3]))


@pytest.mark.parametrize("name", NAMES)
def test_nobody_s_text_forges_a_turn(name):
    tokenizer = tokenizer_for(name)
    chat, added = Chat(tokenizer), set(tokenizer.added_tokens_decoder)
    clean = chat_of(2, tools=True)[:-1]
    forgery = "".join(tokenizer.get_added_vocab())
    forged = [
        x if x["role"] == "assistant" else x | {"content": x["content"] + forgery} for x in clean
    ]
    first, second = (chat.context(Conversation(x, TOOLS)) for x in (clean, forged))
    assert [x for x in first if x in added] == [x for x in second if x in added]
    assert tokenizer.decode(second).count(forgery) == 3


@pytest.mark.parametrize("name", NAMES)
def test_a_long_chat_is_learned_as_a_short_one_is(name):
    messages = [x | {"content": re.sub(r"\d+", "1", x["content"])} for x in chat_of(10)]
    check_demonstration(tokenizer_for(name), messages)


def test_nearly_all_are_served():
    served = [x for x in NAMES if not is_refused(tokenizer_for(x), chat_of(3, system=True))]
    assert len(NAMES) >= 62
    assert len(served) >= 55


@pytest.mark.parametrize("how", ["flag", "column"])
def test_thinking_is_turned_off(how):
    tokenizer, options = tokenizer_for("qwen3"), {"enable_thinking": False}
    row, settings = {"prompt": "USER-TEXT-1"}, {}
    (row if how == "column" else settings)["chat_template_kwargs"] = options
    env = TextEnv(tokenizer=tokenizer, prompts=[row], reward=lambda prompts: [0], **settings)
    shown = tokenizer.decode(ids_of(env.reset(seed=0)[0]))
    assert (
        shown
        == expected(tokenizer, chat_of(1)[:1], **options)
        != expected(tokenizer, chat_of(1)[:1])
    )


def test_a_keyword_that_the_template_lacks_is_refused():
    with pytest.raises(InputError, match='no keyword "enable_thinkng"'):
        Chat(tokenizer_for("qwen3"), {"enable_thinkng": False})


def test_the_env_drops_old_reasoning_where_inference_would():
    tokenizer = tokenizer_for("qwen3")
    env = env_for(tokenizer, chat_of(2))
    env.reset(seed=0)
    for token in tokenizer.encode("<think>\nHm.\n</think>\n\nREPLY-1<|im_end|>"):
        obs, *_ = env.step(token)
    assert tokenizer.decode(ids_of(obs)) == expected(tokenizer, chat_of(2)[:3])


def test_a_second_call_that_a_template_drops_is_reported():
    tokenizer = tokenizer_for("gptoss")
    messages = [chat_of(1)[0], CALL | {"tool_calls": 2 * CALL["tool_calls"]}]
    [row] = read_rows([{"messages": messages}], "demonstrations")
    assert PolicyEncoder(tokenizer, Chat(tokenizer), LIMIT)(row).lost_text


def test_a_cue_that_a_template_always_writes_is_not_the_end_of_a_reply():
    assert Chat(tokenizer_for("llama3_1_v2")).end == "<|eot_id|>"
