import signal

import pytest
import torch
from hypothesis import settings
from transformers import AutoModelForSequenceClassification

from helpers import letter_tokenizer, tiny_config, tiny_model

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts deaf to it


@pytest.fixture(autouse=True)
def _work_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
