"""What is taught of a chat, what a written model does with it, and seeing it beforehand."""

import json
import os
from pathlib import Path

import pandas
import pyarrow
import pytest
import torch
from datasets import Dataset
from pyarrow import parquet
from transformers import AutoModelForCausalLM

from helpers import CHAT_TEMPLATE, chat_tokenizer, tiny_model
from ppo_gym import InputError
from ppo_gym.config.stages import STAGES
from ppo_gym.supervised import dpo, sft
from ppo_gym.supervised.examples import read_examples

QUICK = {"eval_data": 0, "precision": "fp32", "quiet": True}
CHAT = [
    {"role": role, "content": x} for role, x in zip(["user", "assistant"] * 2, "qrst", strict=True)
]
REWRITING = CHAT_TEMPLATE.replace(
    "{{ m.content }}", "{{ '!' * (loop.last and m.role != 'user') }}{{ m.content }}"
)


def save_model(template=CHAT_TEMPLATE):
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = template
    tiny_model("llama", vocab_size=len(tokenizer), hidden_size=32).save_pretrained("m")
    tokenizer.save_pretrained("m")
    return tokenizer


def generated(folder, tokenizer, messages):
    cue = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(folder).generate(**cue, max_new_tokens=9)
    return tokenizer.decode(ids[0, cue["input_ids"].shape[1] :])


@pytest.mark.parametrize(
    ("template", "replies"),
    [
        (CHAT_TEMPLATE, ["r<over>", "t<over>"]),
        (REWRITING, ["!r<over>", "!t<over>"]),
        (CHAT_TEMPLATE.replace("<over>\n", ""), ["r<turn>", "t<turn>"]),
        (CHAT_TEMPLATE.replace("<over>", "").replace("<turn>", ""), ["r\n<end>", "t\n<end>"]),
    ],
    ids=["appending", "rewriting", "no end of turn", "no special token"],
)
def test_plain_transformers_gives_each_reply_and_stops_where_it_was_taught(template, replies):
    tokenizer = save_model(template)
    sft("m", [{"messages": CHAT}], "out", epochs=60, learning_rate=1e-2, **QUICK)
    assert [generated("out", tokenizer, CHAT[:end]) for end in (1, 3)] == replies


@pytest.mark.parametrize("flags", ["", "--adapter"])
def test_an_export_stops_where_its_env_did(cli, train_text, flags):
    tokenizer = save_model()
    cli(f"{train_text} --model m --lora-rank 2 --reward helpers:share_of_a")
    cli(f"export run out {flags}")
    ends = json.loads(Path("out/generation_config.json").read_text("utf-8"))["eos_token_id"]
    assert tokenizer.convert_ids_to_tokens(ends) == ["<end>", "<over>"]


def test_dpo_adds_up_all_sequences_of_a_completion():
    tokenizer = save_model(REWRITING)
    worse = [CHAT[0], CHAT[1] | {"content": "x"}, *CHAT[2:]]
    dpo("m", [{"chosen": CHAT, "rejected": worse}], "out", epochs=20, learning_rate=1e-2, **QUICK)
    ids = tokenizer.encode("<turn>u:q<over>\n<turn>a:!")
    good, bad = tokenizer.convert_tokens_to_ids(["r", "x"])
    before, after = (
        AutoModelForCausalLM.from_pretrained(x)(torch.tensor([ids])).logits[0, -1]
        for x in ("m", "out")
    )
    assert after[good] - after[bad] > before[good] - before[bad] + 1


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("sft --data d.jsonl", "<turn>u:q<over>\n<turn>a:[[y<over>]]"),
        ("dpo --data d.jsonl", "rejected: 12 tokens\n<bos><turn>u:q<over>\n<turn>a:[[n<over>]]"),
        ("reward-model --data d.jsonl", "<turn>a:n<over>\n"),
        (
            "train ppo_gym/Text-v0 --prompts d.jsonl --eval-prompts 0 --reward helpers:share_of_a",
            "<turn>u:q<over>\n<turn>a:[[the reply]]",
        ),
    ],
)
def test_a_preview_needs_no_weights_and_writes_nothing(cli, command, shown):
    save_model()
    os.remove("m/model.safetensors")
    Path("d.jsonl").write_text('{"question": "q", "chosen": "y", "rejected": "n"}', "utf-8")
    assert shown in cli(f"{command} --model m --preview")
    assert sorted(os.listdir()) == ["d.jsonl", "m"]


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def learned(template, data):
    """Of the first row."""
    tokenizer = save_model(template)
    [tokens] = read_examples("m", STAGES["sft"](data=data, eval_data=0)).training[0].sequences
    return tokenizer.decode(tokens.ids[tokens.learned])


def with_reply(text, after=""):
    template = CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + text)
    return template.replace("{% endfor %}{% if add", "{% endfor %}" + after + "{% if add")


CALLS = "{% for c in m.tool_calls or [] %}BEFORE{{ c.function | tojson }}{% endfor %}"
NOTE = '{"name": "note", "arguments": {"text": "milk"}}'


@pytest.mark.parametrize(
    ("template", "reply", "text"),
    [
        (with_reply("", "<turn>a:<bos>").partition("{% if add")[0], CHAT[1], "r<over>"),
        (with_reply("", "<turn>s:Be brief.<over>"), CHAT[1], "r<over>"),
        (
            with_reply(CALLS.replace("BEFORE", "<over><turn>call:")),
            calling("note", text="milk"),
            f"<over><turn>call:{NOTE}<over>",
        ),
        (CHAT_TEMPLATE, CHAT[1] | {"thinking": "Hm."}, "<think>\nHm.\n</think>\n\nr<over>"),
    ],
    ids=["a cue that is always there", "a reminder", "a call's own message", "reasoning"],
)
def test_all_of_a_reply_is_learned_and_nothing_else(template, reply, text):
    assert learned(template, [{"messages": [CHAT[0], reply]}]) == text


def test_a_reply_that_the_template_shortens_is_refused():
    template = CHAT_TEMPLATE.replace(
        "{{ m.content }}", "{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}"
    )
    with pytest.raises(InputError, match=r"no place for a part of a reply.*Record 1"):
        learned(template, [{"messages": [CHAT[0], calling("note") | {"content": "Wait."}]}])


@pytest.mark.parametrize("source", ["file", "dataset", "frame"])
def test_a_call_from_arrow_has_no_other_call_s_arguments(source):
    calls = [calling("note", text="milk"), calling("wait", hours=2)]
    rows = [{"prompt": CHAT[:1], "completion": [call]} for call in calls]
    parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    data = {
        "file": "rows.parquet",
        "dataset": Dataset(parquet.read_table("rows.parquet")),
        "frame": pandas.read_parquet("rows.parquet"),
    }[source]
    assert learned(with_reply(CALLS.replace("BEFORE", "")), data) == f"{NOTE}<over>"
