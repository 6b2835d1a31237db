import gc
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from transformers import AutoModelForSequenceClassification

from helpers import PROMPTS, letter_tokenizer, tiny_config, tiny_model
from ppo_gym.cli.main import main
from ppo_gym.models import onednn

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts deaf to it


@pytest.fixture(autouse=True)
def _work_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _keep_collections_short():
    """Building a run collects garbage, which would walk every library that a test has imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def save_classifier(tmp_path_factory):
    def save(kind="bert", tokenizer=None, **overrides):
        folder, tokenizer = tmp_path_factory.mktemp("classifier"), tokenizer or letter_tokenizer()
        torch.manual_seed(0)
        config = tiny_config(kind, **{"vocab_size": len(tokenizer)} | overrides)
        AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return str(folder)

    return save


@pytest.fixture
def cli(capsys):
    """Runs a command, and gives what it printed."""

    def run(command):
        main(command.split())
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(capsys):
    """Runs a command that must fail, and gives its message."""

    def run(command):
        capsys.readouterr()
        with pytest.raises(SystemExit) as caught:
            main(command.split())
        assert caught.value.code == 2
        return capsys.readouterr().err

    return run


@pytest.fixture
def train_text(model_dir):
    Path("prompts.txt").write_text("\n".join(PROMPTS), "utf-8")
    return (
        f"train ppo_gym/Text-v0 --model {model_dir} --prompts prompts.txt --num-envs 4 "
        "--max-new-tokens 4 --num-iterations 2 --eval-episodes 4 --learning-rate 1e-2 "
        "--precision fp32 --run-dir run"
    )


@pytest.fixture
def on_amd(monkeypatch):
    """There, layers go to oneDNN. Here those of any width do."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(onednn, "onednn_pays", lambda: True)
    monkeypatch.setattr(onednn, "_NARROWEST", 1)
