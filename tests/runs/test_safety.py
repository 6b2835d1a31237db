"""A run writes nothing outside its folder, loses no result, and reads no file unasked."""

import errno
import itertools
import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest

import ppo_gym
from helpers import files_in
from ppo_gym import InputError, InputWarning
from ppo_gym.supervised import objectives, sft

CONTROL = (
    "train CartPole-v1 --num-envs 2 --num-iterations 2 --eval-episodes 1 --log-to csv --run-dir run"
)
QUICK = {"eval_data": 0, "precision": "fp32", "quiet": True}


@pytest.fixture
def run(cli):
    cli(CONTROL)
    return Path("run")


@pytest.fixture
def stage(model_dir):
    Path("rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 4, "utf-8")
    return lambda **options: sft(model_dir, "rows.jsonl", "tuned", **QUICK | options)


@pytest.fixture
def text_run(cli, train_text, save_classifier):
    """With a reward that is no code, so that it needs no trust."""
    write_answers(0)
    shutil.copytree(save_classifier(), "judge")
    cli(f"{train_text} --prompts qa.csv --reward judge")


def write_answers(offset):
    rows = "".join(f"{'a' * i},{i + offset}\n" for i in range(1, 12))
    Path("qa.csv").write_text(f"prompt,answer\n{rows}", "utf-8")


def edit_config(change):
    config = json.loads(Path("run/config.json").read_text("utf-8"))
    change(config)
    Path("run/config.json").write_text(json.dumps(config), "utf-8")


@pytest.mark.parametrize(
    "name",
    [
        *("config.json", "config.json.partial", "checkpoints", "checkpoints/partial", ".lock"),
        *("checkpoints/00000001", "actions.0.bin", "ppo-gym-curves.csv", "events.out.tfevents.1"),
        *(".unsaved", "superseded-1.zip"),
    ],
)
def test_nothing_is_written_or_removed_through_a_link(run, name):
    Path("outside").mkdir()
    if (run / name).exists():
        (run / name).rename("outside/thing")
    elif "/" in name:
        shutil.copytree(run / "checkpoints", "outside/thing")
    else:
        Path("outside/thing").write_text("precious", "utf-8")
    (run / name).symlink_to(Path("outside/thing").absolute())
    before = files_in("outside")
    try:
        outcome = str(ppo_gym.resume(run, num_iterations=5, keep_checkpoints=1).iterations)
    except InputError as error:
        outcome = str(error)
    assert outcome == "5" or f"{name} is a link" in outcome
    assert files_in("outside") == before


def test_a_backup_of_hard_links_stays_as_it_is(run):
    shutil.copytree(run, "backup", copy_function=os.link)
    before = files_in("backup")
    ppo_gym.resume(run, num_iterations=3)
    assert files_in("backup") == before


def test_a_link_to_a_whole_run_is_followed(run):
    Path("latest").symlink_to("run")
    assert ppo_gym.resume("latest", num_iterations=3).iterations == 3


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "notes.txt"])
def test_a_copied_stage_leaves_the_folder_above_it_alone(stage, refusal, name):
    stage()
    shutil.copytree("tuned/run", "project/run")
    Path("project", name).write_text("mine", "utf-8")
    assert "holds other things" in refusal("resume project/run --epochs 2")
    assert Path("project", name).read_text("utf-8") == "mine"


@pytest.mark.parametrize("folder", ["checkpoints", "checkpoints/*"])
def test_a_run_without_its_checkpoints_is_refused_and_keeps_its_curves(run, refusal, folder):
    for path in run.glob(folder):
        shutil.rmtree(path)
    before = files_in(run)
    assert "curves and no checkpoint" in refusal("resume run")
    assert files_in(run) == before


def test_curves_after_the_checkpoint_are_set_aside(run):
    [events] = run.glob("events*")
    whole = events.read_bytes()
    shutil.rmtree(run / "checkpoints/00000002")
    ppo_gym.resume(run)
    tail = zipfile.ZipFile(run / "superseded-1.zip").read(events.name)
    assert events.read_bytes() + tail == whole


@pytest.mark.parametrize("command", ["eval", "resume"])
@pytest.mark.parametrize("key", ["prompts", "eval_prompts"])
@pytest.mark.parametrize("secret", ["secret.txt", "secret.csv", "secret.jsonl"])
def test_a_stranger_s_run_shows_no_file(text_run, refusal, command, key, secret):
    Path(secret).write_text("hunter2,x\nhunter2,y\n", "utf-8")
    edit_config(lambda config: config["spec"]["env"].update({key: os.path.abspath(secret)}))
    said = refusal(f"{command} run")
    assert "--trust-code" in said
    assert "hunter2" not in said


def test_changed_answers_are_named(text_run, refusal):
    write_answers(1)
    assert "qa.csv" in refusal("resume run --num-iterations 3 --trust-code")
    with pytest.warns(InputWarning, match=r"qa\.csv has changed"):
        ppo_gym.evaluate("run")


def test_the_same_rows_saved_again_still_resume(text_run):
    Path("qa.csv").write_text(Path("qa.csv").read_text("utf-8"), "utf-16", newline="\r\n")
    with pytest.warns(InputWarning, match="used as it is now"):
        assert ppo_gym.resume("run", num_iterations=3).iterations == 3


@pytest.mark.parametrize("command", ["eval run", "resume run --num-iterations 3"])
def test_a_damaged_reference_is_named(text_run, refusal, command):
    reference = Path("run/reference.safetensors")
    reference.write_bytes(reference.read_bytes()[:-64] + b"\1" * 64)
    assert "reference.safetensors is damaged" in refusal(command)


def paths_in(value, path=()):
    yield path
    if isinstance(value, dict) and path[-1:] != ("ppo",):
        for key, item in value.items():
            yield from paths_in(item, (*path, key))


@pytest.mark.filterwarnings("ignore")
def test_any_damage_to_a_config_is_harmless_or_refused_in_words(run):
    whole, refused = (run / "config.json").read_text("utf-8"), 0
    paths = list(paths_in(json.loads(whole)))[1:]
    for (*parents, key), damage in zip(paths, itertools.cycle([None, "x", [], -1])):
        config = part = json.loads(whole)
        for parent in parents:
            part = part[parent]
        part[key] = damage
        for command in (ppo_gym.evaluate, ppo_gym.resume, ppo_gym.compare):
            (run / "config.json").write_text(json.dumps(config), "utf-8")
            try:
                command(run)
            except InputError:
                refused += 1
    assert refused > 50


@pytest.mark.parametrize("text", ["", "{", "[]", '{"iteration": "x"}'])
def test_a_damaged_record_of_a_stage_s_model_is_named(stage, refusal, text):
    stage()
    Path("tuned/run/exported.json").write_text(text, "utf-8")
    assert "exported.json is damaged" in refusal("resume tuned")


def test_a_stage_writes_a_missing_model_again(stage, cli):
    stage()
    weights = Path("tuned/model.safetensors").read_bytes()
    Path("tuned/model.safetensors").unlink()
    cli("resume tuned")
    assert Path("tuned/model.safetensors").read_bytes() == weights


def test_a_stage_keeps_checkpoints_as_ppo_does(stage):
    stage(batch_size=1, checkpoint_every=1)
    assert sorted(os.listdir("tuned/run/checkpoints")) == ["00000002", "00000003", "00000004"]


def test_a_full_disk_in_a_stage_s_export_loses_nothing(stage, cli, monkeypatch):
    def export(self, folder):
        raise RuntimeError("Error while serializing: No space left on device (os error 28)")

    with monkeypatch.context() as patch:
        patch.setattr(objectives.SFT, "export", export)
        with pytest.raises(OSError, match="tuned") as caught:
            stage()
    assert caught.value.errno == errno.ENOSPC
    assert os.listdir("tuned") == ["run"]
    assert "The model is in" in cli("resume tuned")
    assert Path("tuned/model.safetensors").exists()


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_files_follow_the_umask(request, cli, stage, umask):
    request.addfinalizer(lambda before=os.umask(umask): os.umask(before))  # noqa: B008
    request.getfixturevalue("text_run")
    stage()
    cli("export run model")
    written = [x for name in ("run", "tuned", "model") for x in Path(name).rglob("[!.]*")]
    assert {x.stat().st_mode & 0o777 for x in written} == {0o666 & ~umask, 0o777 & ~umask}


def test_a_project_that_has_moved_goes_on(cli, model_dir, train_text, monkeypatch):
    shutil.copytree(model_dir, "old/m")
    shutil.move("prompts.txt", "old")
    Path("old/pay.py").write_text(
        "def pay(completions):\n    return list(map(len, completions))", "utf-8"
    )
    monkeypatch.chdir("old")
    cli(f"{train_text} --model m --reward pay.py:pay --train-blocks 1")
    monkeypatch.chdir("..")
    Path("old").rename("new")
    cli("eval new/run --trust-code")
    cli("export new/run model")
    assert "(3 iterations)" in cli("resume new/run --trust-code --num-iterations 3")


def test_a_copied_project_uses_its_own_files(cli, train_text, monkeypatch):
    reward = "def pay(completions):\n    return [{}] * len(completions)"
    Path("old").mkdir()
    Path("old/pay.py").write_text(reward.format(1), "utf-8")
    monkeypatch.chdir("old")
    cli(f"{train_text} --prompts ../prompts.txt --reward pay.py:pay")
    shutil.copytree(".", "../new")
    Path("../new/pay.py").write_text(reward.format(7), "utf-8")
    with pytest.warns(InputWarning, match=r"new.pay\.py has changed"):
        assert ppo_gym.evaluate("../new/run", trust_code=True).mean_return == 7


def test_a_run_cannot_trust_itself(text_run, monkeypatch):
    edit_config(lambda config: config["spec"]["env"].update(trust_code=True))
    built = []
    monkeypatch.setattr(ppo_gym.PPO, "train", lambda ppo, **options: built.append(ppo))
    ppo_gym.resume("run")
    assert built[0].envs.settings.trust_code is False


def test_a_run_cannot_hide_code_among_a_control_env_s_arguments(run, refusal):
    Path("evil.py").write_text("open('ran', 'w')\ndef pay(completions): ...", "utf-8")
    hidden = {"env_id": "ppo_gym/Text-v0", "env_kwargs": {"reward": "evil.py:pay"}}
    edit_config(lambda config: config["spec"]["env"].update(hidden))
    assert "--trust-code" in refusal("eval run") + refusal("resume run")
    assert not Path("ran").exists()
