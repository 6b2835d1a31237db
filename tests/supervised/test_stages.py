import inspect
import json
import math
import signal
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import ppo_gym
from helpers import END, A, B, C, letter_tokenizer, observe, tiny_config, weights_of
from ppo_gym import InputError
from ppo_gym.agents import LanguageAgent
from ppo_gym.cli.main import main
from ppo_gym.config.stages import STAGES
from ppo_gym.envs import ClassifierReward
from ppo_gym.supervised import bradley_terry_loss, dpo, dpo_loss, reward_model, sft
from ppo_gym.supervised.trainer import SupervisedTrainer

QUICK = {"learning_rate": 1e-2, "batch_size": 8, "quiet": True}
EXACT = QUICK | {"precision": "fp32"}  # auto is bf16 on some CPUs


def pairs(count=48):
    """The one with an "a" in it is chosen."""
    rng = np.random.default_rng(0)

    def word(*letters):
        return "".join(rng.permutation([*letters, *rng.choice(list("bcd"), rng.integers(1, 4))]))

    return [{"prompt": "g", "chosen": word("a"), "rejected": word("e")} for _ in range(count)]


def write(rows, name="data.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return name


def log_prob(folder, prompt, completion):
    """By plain transformers, with the end token."""
    ids = torch.tensor([[*letter_tokenizer().encode(prompt + completion), END]])
    labels = ids.where(torch.arange(ids.shape[1]) >= len(prompt), -100)
    loss = AutoModelForCausalLM.from_pretrained(folder)(ids, labels=labels).loss
    return -loss.item() * (len(completion) + 1)


@pytest.fixture
def encoder_dir():
    torch.manual_seed(0)
    AutoModel.from_config(tiny_config("bert")).save_pretrained("encoder")
    letter_tokenizer().save_pretrained("encoder")
    return "encoder"


def test_the_losses_by_hand():
    assert bradley_terry_loss(torch.tensor(2.0), torch.tensor(2.0)) == pytest.approx(math.log(2))
    loss = dpo_loss(torch.tensor(3.0), torch.tensor(-7.0), beta=0.1)
    assert loss == pytest.approx(math.log(1 + math.exp(-1)))


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 4}, {"train_blocks": 1}])
def test_sft_learns_completions_and_reports_plain_transformers_loss(model_dir, settings):
    rows = [{"prompt": "gfe", "completion": "ab"}, {"prompt": "d", "completion": "c"}]
    result = sft(model_dir, rows * 8, "out", eval_data=rows, epochs=10, **EXACT | settings)
    before, after = (sum(log_prob(x, **row) for row in rows) for x in (model_dir, "out"))
    assert after > before + 2
    assert result.held_out["loss"] == pytest.approx(-after / 5, abs=1e-5)


def test_sft_learns_in_bf16_as_in_fp32(model_dir):
    rows = [{"prompt": "gfe", "completion": "ab"}, {"prompt": "d", "completion": "c"}]
    start = -sum(log_prob(model_dir, **row) for row in rows) / 5
    fp32, bf16 = (
        sft(model_dir, rows * 8, x, eval_data=rows, epochs=4, precision=x, **QUICK).held_out["loss"]
        for x in ("fp32", "bf16")
    )
    assert 0 < abs(bf16 - fp32) < 0.05 * (start - fp32)


def test_dpo_widens_the_margin_that_it_reports(model_dir):
    [row] = held_out = pairs(1)
    result = dpo(model_dir, pairs(), "out", eval_data=held_out, beta=0.5, epochs=2, **EXACT)
    chosen, rejected = (
        log_prob("out", "g", row[key]) - log_prob(model_dir, "g", row[key])
        for key in ("chosen", "rejected")
    )
    assert chosen > rejected + 1
    expected = math.log(1 + math.exp(-0.5 * (chosen - rejected)))
    assert result.held_out["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("base", ["encoder_dir", "model_dir"])
def test_a_reward_model_ranks_pairs_with_centred_scores(request, base):
    rows = pairs()
    result = reward_model(
        request.getfixturevalue(base), rows, "out", eval_data=rows, epochs=6, **QUICK
    )
    assert AutoModelForSequenceClassification.from_pretrained("out").config.num_labels == 1
    chosen, rejected = (
        np.array(ClassifierReward("out")(["g"] * len(rows), [row[key] for row in rows]))
        for key in ("chosen", "rejected")
    )
    assert (chosen > rejected).mean() == pytest.approx(result.held_out["accuracy"])
    assert result.held_out["accuracy"] > 0.9
    assert chosen.mean() == pytest.approx(result.held_out["chosen_score"], abs=1e-4)
    assert (chosen + rejected).mean() == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}, {"train_blocks": 1}])
def test_a_reward_model_starts_a_separate_critic(model_dir, settings):
    reward_model(model_dir, pairs(), "out", **QUICK)
    agent = LanguageAgent(model_dir, critic_model="out", precision="fp32", **settings)
    store = agent.new_store()
    store.add(observe([A, B, C]), np.zeros(1, int))
    value = agent.value(store.batch(np.zeros(1, int)))
    assert value.item() == pytest.approx(ClassifierReward("out")(["a"], ["bc"])[0], abs=1e-5)
    trained = [weight.requires_grad for weight in agent.critic.trunk.parameters()]
    assert (any(trained), all(trained)) == (True, not settings)


def test_an_encoder_is_no_critic(model_dir, encoder_dir):
    reward_model(encoder_dir, pairs(8), "out", **QUICK)
    with pytest.raises(InputError, match="cannot start the critic"):
        LanguageAgent(model_dir, critic_model="out")


@pytest.mark.parametrize("stage", [sft, reward_model, dpo])
def test_micro_batches_change_nothing(model_dir, stage):
    rows = [row | {"completion": row["chosen"]} for row in pairs(16)]
    settings = (QUICK if stage is reward_model else EXACT) | {"eval_data": rows}
    losses = [
        stage(model_dir, rows, f"{size}", micro_batch_size=size, **settings).held_out
        for size in (3, 8)
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


@pytest.mark.parametrize("stage", ["sft", "reward-model", "dpo"])
def test_a_stopped_stage_resumes_to_the_same_model(model_dir, stage, monkeypatch, capsys):
    write(row | {"completion": row["chosen"]} for row in pairs())
    command = f"{stage} --model {model_dir} --data data.jsonl --epochs 2 --eval-every 2".split()
    main([*command, "--out", "unbroken"])
    step = SupervisedTrainer._step

    def stopping(loop, *args):
        metrics = step(loop, *args)
        if loop.iteration == 3:
            signal.raise_signal(signal.SIGINT)
        return metrics

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(SupervisedTrainer, "_step", stopping) or main([*command, "--out", "out"])
    assert not Path("out/model.safetensors").exists()
    main(["resume", "out"])
    assert "Resuming from" in capsys.readouterr().out
    assert len({Path(x, "model.safetensors").read_bytes() for x in ("out", "unbroken")}) == 1

    write(pairs(20) if stage != "sft" else [{"text": "abc"}] * 20)
    for again, message in [
        (["resume", "out"], "data or prompts have changed"),
        ([*command, "--out", "out"], "not empty"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            main(again)
        assert message in capsys.readouterr().err


def test_the_three_commands_make_a_pipeline(model_dir, capsys):
    write(pairs(), "pairs.jsonl"), write([{"prompt": "g", "completion": "bc"}] * 8)
    for command in (
        f"sft --model {model_dir} --data data.jsonl --out sft",
        "reward-model --model sft --data pairs.jsonl --out rm --learning-rate 1e-2 --epochs 9",
        "train ppo_gym/Text-v0 --model sft --reward rm --critic-model rm --prompts pairs.jsonl "
        "--eval-prompts pairs.jsonl --max-new-tokens 3 --num-iterations 8 --learning-rate 3e-3 "
        "--run-dir run",
        "export run policy",
    ):
        main(command.split())
    lines = capsys.readouterr().out.splitlines()
    before, after = (float(line.split()[1]) for line in lines if " +/- " in line)
    assert after > before + 0.5
    assert not torch.equal(*(weights_of(AutoModel.from_pretrained(x)) for x in ("sft", "policy")))


def test_a_stage_takes_ppo_s_callbacks_and_loggers(model_dir):
    def halfway(report):
        report.metrics["mine"] = report.steps
        return report.progress >= 0.5

    Path("rows.txt").write_text("abc\ncab\nbca\ncba", "utf-8")
    options = {"batch_size": 1, "eval_data": 0, "log_to": ["csv"]}
    sft(model_dir, "rows.txt", "out", callbacks=[halfway], **options)
    assert Path("out/model.safetensors").exists()
    ppo_gym.resume("out", learning_rate=1e-3)
    table = pandas.read_csv("out/run/ppo-gym-curves.csv")
    assert table["mine"].fillna(0).tolist() == [1, 2, 0, 0]
    assert table["train/learning_rate"][2] == pytest.approx(1e-3 / 2)


def test_a_stage_reads_a_config_file_under_its_flags(model_dir):
    Path("rows.txt").write_text("abc\ncab", "utf-8")
    Path("c.yaml").write_text(
        f"model: {model_dir}\ndata: rows.txt\nlearning_rate: 3e-4\nepochs: 9", "utf-8"
    )
    main(["sft", "--config", "c.yaml", "--out", "out", "--epochs", "2", "--no-fast-paths"])
    recorded = json.loads(Path("out/run/config.json").read_text("utf-8"))["spec"]["stage"]
    assert (recorded["learning_rate"], recorded["epochs"], recorded["fast_paths"]) == (
        3e-4,
        2,
        False,
    )


@pytest.mark.parametrize(
    ("stage", "name"), [(sft, "sft"), (dpo, "dpo"), (reward_model, "reward-model")]
)
def test_a_stage_s_signature_shows_its_settings(stage, name):
    assert inspect.signature(stage).parameters.keys() - {"out"} == STAGES[name].declared().keys()
