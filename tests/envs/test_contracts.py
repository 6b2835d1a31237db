"""The declared types say what the envs really take and give."""

import inspect
import subprocess
import sys
from typing import get_origin, get_type_hints

import pytest

from helpers import END, letter_tokenizer, text_envs, text_settings
from ppo_gym import InputError
from ppo_gym.envs import TextEnv, TextVectorEnv
from ppo_gym.envs.text.episode import ReplyInfo
from ppo_gym.envs.text.puzzles import Fields


def test_both_envs_show_the_same_arguments():
    single = inspect.signature(TextEnv.__init__).parameters
    batched = dict(inspect.signature(TextVectorEnv.__init__).parameters)
    del batched["num_envs"]
    assert batched == single
    assert {"tokenizer", "prompts", "reward", "eval_prompts", "dialogue"} <= single.keys()


def test_a_single_env_names_an_unknown_keyword_and_a_missing_tokenizer():
    with pytest.raises(InputError, match='no setting "max_tokens"'):
        TextEnv(**text_settings(max_tokens=3))
    with pytest.raises(InputError, match="needs tokenizer="):
        TextEnv(prompts=["a"], reward=len)


@pytest.mark.parametrize("fast_paths", [True, False])
def test_fast_paths_is_accepted_with_any_reward_and_describes_the_same_task(fast_paths):
    assert text_envs(fast_paths=fast_paths).describe() == text_envs().describe()
    envs = TextVectorEnv(1, tokenizer=letter_tokenizer(), dialogue=Fields, fast_paths=fast_paths)
    assert envs.describe()["rewards"] == []


@pytest.mark.filterwarnings("ignore:Every reward gave None")
def test_an_unscored_reply_has_every_key_of_reply_info():
    class Won(Fields):
        is_success = True

    env = TextEnv(
        **text_settings(
            reward=lambda completions: [None], dialogue=Won, prompts=None, max_prompt_tokens=99
        )
    )
    env.reset(seed=0)
    info = env.step(END)[-1]
    declared = {key: get_origin(kind) or kind for key, kind in get_type_hints(ReplyInfo).items()}
    assert {key: type(value) for key, value in info.items()} | {"cut_by": str} == declared


def test_what_the_command_line_reads_imports_no_large_library():
    names = ["envs.registration", "config.spec", "envs.user_code", "data.text_files"]
    imports = ", ".join(f"ppo_gym.{name}" for name in names)
    script = f"import sys, {imports}; print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not {"torch", "transformers", "chardet"} & set(run.stdout.split())
