"""A stored run keeps its encoding, its rows and its split."""

import json
from pathlib import Path

import pytest

from ppo_gym import InputError
from ppo_gym.config.stages import SFTSettings
from ppo_gym.data.options import ReadOptions
from ppo_gym.data.prompts import Prompts
from ppo_gym.supervised.examples import read_examples

# The fingerprints below were made of these rows by a release of data version 1.
ROWS = [
    {"question": "ab"[i % 2] * (1 + i % 5), "context": "c", "answer": "a" * (1 + i), "label": i > 0}
    for i in range(20)
]


def test_a_stored_stage_gets_the_rows_that_it_had(model_dir):
    examples = read_examples(model_dir, SFTSettings(data=ROWS, eval_data=4, data_version=1))
    assert examples.fingerprint() == 2217954036
    with pytest.raises(InputError, match="label"):
        read_examples(model_dir, SFTSettings(data=ROWS, eval_data=4))


def test_a_stored_run_gets_the_prompts_that_it_had():
    both = Prompts(ROWS, "prompt", options=ReadOptions(version=1)).split(4)
    assert [x.fingerprint() for x in both] == ["573136626676094f", "9a25a08d83c8ad23"]
    assert both[0].rows_fingerprint() == "95c5b6a35685bab6"


def test_a_run_of_data_version_1_resumes_on_its_own_split(cli, train_text, save_classifier):
    Path("prompts.txt").write_text("\n".join("a" * (1 + i) for i in range(8)), "utf-8")
    cli(f"{train_text} --reward {save_classifier()} --eval-prompts 4")
    Path("prompts.txt").write_text("\n".join(x["question"] for x in ROWS), "utf-8")
    both = Prompts("prompts.txt", "prompt", options=ReadOptions(version=1)).split(4)
    config = json.loads(Path("run/config.json").read_bytes())
    settings = config["built"]["env"]
    config["spec"]["env"]["data_version"] = 1
    del settings["rows_fingerprint"]
    for name, prompts in zip(("training", "held_out"), both, strict=True):
        settings |= {f"{name}_prompts": len(prompts), f"{name}_fingerprint": prompts.fingerprint()}
    Path("run/config.json").write_text(json.dumps(config), "utf-8")
    cli("resume run --num-iterations 3")
    cli("eval run")
    assert json.loads(Path("run/config.json").read_bytes())["built"]["env"]["held_out_prompts"] == 8


def test_a_named_encoding_is_kept_for_resume_and_eval(cli, refusal, train_text, save_classifier):
    Path("prompts.txt").write_text("\n".join(f"أين المحطة {i}" for i in range(4)), "cp1256")
    train = f"{train_text} --reward {save_classifier()}"
    assert "--encoding" in refusal(train)
    cli(f"{train} --encoding cp1256")
    cli("resume run --num-iterations 3")
    Path("new.txt").write_text("شكرا", "utf-8")
    for flags, word in (("", "المحطة"), ("--prompts new.txt", "شكرا")):
        cli(f"eval run {flags} --replies {len(flags)}.jsonl")
        first = Path(f"{len(flags)}.jsonl").read_text("utf-8").splitlines()[0]
        assert word in str(json.loads(first))


def test_a_stage_takes_its_encoding_from_a_config_file(cli, model_dir):
    Path("d.csv").write_text("prompt,completion\na,b\nb,a\n", "cp500")
    Path("c.toml").write_text('encoding = "cp500"\neval_data = 0', "utf-8")
    assert "on 2 rows" in cli(f"sft --model {model_dir} --data d.csv --out out --config c.toml")
    assert "on 2 rows" in cli("resume out --epochs 2")
