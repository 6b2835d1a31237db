"""A policy in training may say anything, under every chat template that trl ships."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils import get_json_schema

from ppo_gym.data.chat.encoder import Chat
from ppo_gym.data.chat.messages import Conversation
from ppo_gym.data.chat.template import TemplateError
from ppo_gym.envs import TextEnv
from templates import NAMES, expected, tokenizer_for

QUESTION = {"role": "user", "content": "USER-TEXT-1"}
ROOM = {"max_prompt_tokens": 9000, "max_episode_tokens": 9000}
LONGEST = 900
NOTES = []


def note(text: str, times: int = 1) -> str:
    """Keeps a note.

    Args:
        text: The note.
        times: How often.
    """
    NOTES.append((text, times))
    return "RESULT-TEXT"


class Again:
    def start(self, rng):
        return [QUESTION]

    def respond(self, reply):
        return "USER-TEXT-2", 0.0


class Player:
    """Says things under one template, in the form that SFT would teach."""

    def __init__(self, name):
        self.tokenizer, self.tools = tokenizer_for(name), [get_json_schema(note)]
        self.chat = Chat(self.tokenizer)
        self.env = TextEnv(
            tokenizer=self.tokenizer, dialogue=Again, tools=[note], max_new_tokens=LONGEST, **ROOM
        )

    def written(self, *texts, content="", **more):
        """Without its end token."""
        calls = [
            {
                "type": "function",
                "function": {"name": "note", "arguments": {"text": x, "times": 25}},
            }
            for x in texts
        ]
        message = {"role": "assistant", "content": content, **more}
        message |= {"tool_calls": calls} if calls else {}
        _, text = self.chat.reply_text(Conversation([QUESTION, message], self.tools))
        return text.removesuffix(self.chat.call_end if calls else self.chat.end)

    def play(self, text, end=None):
        """The calls that ran, and the next context if there is one. An empty `end` cuts it off."""
        NOTES.clear()
        ids = self.chat.coder.encode(text + (self.chat.call_end if end is None else end))
        task = self.env._task
        episode = task.start(0, self.env.np_random)
        for token in ids:
            if not episode.waiting:
                task.add_tokens(episode, [token])
        if not episode.reply:
            task.add_tokens(episode, [min(self.chat.end_tokens)])
        task.take_answer(episode, *task.caller.run([task.answer(episode)]))
        return list(NOTES), None if episode.is_complete else episode


player = cache(Player)


@pytest.mark.parametrize("name", NAMES)
def test_a_call_is_run_with_its_arguments_as_written(name):
    model = player(name)
    for text in (
        "milk",
        "12",
        "    if a:\n        b = [1, 2]\n",
        "Use <tool_call> or </think>, f(x)",
    ):
        if "</think>" in text and "Use" not in model.written(text):
            continue  # the template itself cuts a reply there
        ran, episode = model.play(model.written(text))
        assert ran == [(text, 25)]
        assert "RESULT-TEXT" in model.tokenizer.decode(episode.tokens)


@pytest.mark.parametrize("name", NAMES)
def test_no_call_is_run_that_was_cut_off_thought_about_or_not_made(name):
    model = player(name)
    call = model.written("milk")
    for size in range(
        call.index("note"), max(call.index("milk") + 4, call.rindex("25") + 2) + 1, 7
    ):
        assert model.play(call[:size], end="")[0] == []
    draft = model.written("draft").removeprefix(model.chat.opening.partition("REPLY")[0])
    draft = draft.rpartition("</think>")[2]
    assert model.play(f"<think>Perhaps {draft}", end="")[0] == []
    if model.chat.reader.reasoning.marks[0].closer == "</think>":
        assert model.play(f"<think>Perhaps {draft}</think>No.")[0] == []
    for answer in ('{"name": "Lisbon", "rivers": 1}', "Yes, note(text='a') would do."):
        ran, episode = model.play(model.written(content=answer), end=model.chat.end)
        assert (ran, episode.metrics["tools/calls"]) == ([], 0)


@pytest.mark.parametrize("name", NAMES)
def test_any_reply_is_survived_and_followed_by_what_the_template_renders(name):
    model = player(name)
    call, answer = model.written("milk"), model.written(content="Hello.")
    markup = sorted(model.tokenizer.get_added_vocab())
    junk = ["{", "}", "[", '"', "\n", " ", "\\ud800", "null", "note", "<think>", "</think>", "é"]
    piece = st.one_of(
        st.sampled_from([call, answer]),
        st.builds(lambda text, n: text[: n % len(text)], st.just(call), st.integers(0, 999)),
        st.builds(lambda text, n: text[n % len(text) :], st.just(call), st.integers(0, 999)),
        st.sampled_from(markup),
        st.sampled_from(junk),
    )

    @settings(max_examples=12)
    @given(st.lists(piece, max_size=4), st.sampled_from([model.chat.end, model.chat.call_end, ""]))
    def check(pieces, end):
        text = "".join(pieces)
        ran, episode = model.play(text, end)
        assert len(ran) <= min(text.count("note"), text.count("milk"))
        if episode is not None:
            shown = model.tokenizer.decode(episode.tokens)
            rendered = model.chat.template.render(episode.shown, add_generation_prompt=True)
            assert shown.replace("< |", "<|") == rendered.replace(
                "< |", "<|"
            )  # Muse's way to keep markup as text
            assert [x["role"] for x in episode.shown.messages[:2]] == ["user", "assistant"]

    check()


@pytest.mark.parametrize("name", NAMES)
def test_a_reply_stands_once_in_the_history_as_the_template_renders_it(name):
    model = player(name)
    history = [
        QUESTION,
        {"role": "assistant", "content": "REPLY-1"},
        QUESTION | {"content": "USER-TEXT-2"},
    ]
    _, episode = model.play(model.written(content="REPLY-1"), end=model.chat.end)
    assert episode.turns[0]["content"] == "REPLY-1"
    if "Keeps a note" in (text := expected(model.tokenizer, history, tools=model.tools)):
        assert model.tokenizer.decode(episode.tokens) == text


def test_two_calls_under_a_template_that_takes_one_end_only_the_episode():
    model = player("llama3_1")
    with pytest.raises(TemplateError):
        model.written("milk", "eggs")
    ran, episode = model.play(f"{model.written('milk')}; {model.written('eggs')}")
    assert (ran, episode) == ([("milk", 25), ("eggs", 25)], None)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3_1", '<|python_tag|>{"name": "note", "parameters": {"text": "a"}}'),
        ("llama3_1", '{"type": "function", "name": "note", "parameters": {"text": "a"}}'),
        ("llama3_1", '<function=note>{"text": "a"}</function>'),
        ("llama3_1", '<|python_tag|>note.call(text="a")'),
        ("llama3_2", '[note(text="a")]'),
        ("qwen2_5", '<tool_call>{"name": "note", "arguments": "{\\"text\\": \\"a\\"}"}'),
        (
            "gptoss",
            '<|channel|>commentary to=functions.note <|constrain|>json<|message|>{"text": "a"}',
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary"
            "<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.note json"
            '<|message|>{"text": "a"}',
        ),
    ],
)
def test_a_model_s_own_forms_of_a_call_are_run(name, text):
    ran, episode = player(name).play(text)
    assert ran == [("a", 1)]
    assert episode.turns[0]["content"] in ("", "Wait.")


@pytest.mark.parametrize("name", ["gemma4_v10", "gptoss", "qwen3", "glm4_7"])
def test_the_thought_before_a_call_is_still_there_after_its_result(name):
    model = player(name)
    opener, closer = model.chat.reader.reasoning.marks[0]
    is_open = model.chat.context(Conversation([QUESTION]))[-1] == model.chat.coder.added.get(opener)
    call = model.written("milk").rpartition(closer)[2]
    ran, episode = model.play(f"{opener * (not is_open)}THOUGHT{closer}{call}")
    assert ran == [("milk", 25)]
    assert model.tokenizer.decode(episode.tokens).count("THOUGHT") == 1


@pytest.mark.parametrize(
    ("name", "closer"), [("qwen3_5_think", "</parameter>"), ("glm4_7", "</arg_value>")]
)
def test_a_value_that_is_not_closed_makes_no_call(name, closer):
    model = player(name)
    ran, episode = model.play(model.written("milk").replace(closer, "", 1))
    assert (ran, episode.metrics["tools/errors"]) == ([], 1)


def test_the_text_around_a_call_is_not_run_together():
    model = player("qwen2_5")
    _, episode = model.play(f"It is 4\n{model.written('milk')}\n2 was wrong")
    assert episode.turns[0]["content"] == "It is 4\n2 was wrong"


def test_a_header_that_is_said_over_and_over_does_not_hang_the_reader():
    call = '<|channel|>commentary to=functions.note<|message|>{"text": "a"}'
    assert player("gptoss").play(" to=" * 100 + f" x\n{call}")[0] == [("a", 1)]


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4_v10"])
@pytest.mark.parametrize("answer", ["The tag <think> opens it.", "End with `</think>` there."])
def test_an_answer_in_data_may_speak_of_the_marks(name, answer):
    assert answer in player(name).written(content=answer)
    assert answer in player(name).written(content=f"<think>Hm.</think>{answer}")
