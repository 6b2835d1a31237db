from pathlib import Path

import pytest

from helpers import PROMPTS
from ppo_gym.cli.main import main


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
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    return (
        f"train ppo_gym/Text-v0 --model {model_dir} --prompts prompts.txt --num-envs 4 "
        "--max-new-tokens 4 --num-iterations 2 --eval-episodes 4 --learning-rate 1e-2 "
        "--precision fp32 --run-dir run"
    )
