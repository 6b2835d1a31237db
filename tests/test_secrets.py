"""A secret reaches the env that it is for, and no file, tracker or terminal."""

import json
import shutil
import traceback
import uuid
from pathlib import Path

import pytest

import ppo_gym
from helpers import files_in
from ppo_gym import InputError
from ppo_gym.cli.main import main
from ppo_gym.secrets import MARKER, redacted

SERVICE = """
import gymnasium as gym


class Service(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, **arguments):
        self.arguments = arguments
        assert "<secret>" not in str(arguments)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if self.arguments.get("fails"):
            raise RuntimeError(f"401 for {self.arguments}")
        return 0, float(action), True, False, {}


def signed(env, token):
    assert token != "<secret>"
    return env


class Echo:
    def __init__(self, api_key):
        self.api_key = api_key

    def start(self, rng):
        return "a"

    def respond(self, reply):
        return f"b {self.api_key}", 1.0
"""
QUICK = "--num-envs 2 --num-steps 4 --num-iterations 1 --eval-episodes 2"


@pytest.fixture
def key():
    """A new one for each test, since a process remembers those that it has seen."""
    Path("service.py").write_text(SERVICE, "utf-8")
    return f"sk-{uuid.uuid4().hex}"


def leaks(key, folder="."):
    files = files_in(folder).items()
    return [path for path, data in files if key.encode() in data and path.suffix != ".toml"]


@pytest.mark.parametrize(
    "name", ["api_key", "OPENAI_API_KEY", "apiKey", "x-api-key", "hf_token", "password", "auth"]
)
def test_a_value_is_secret_by_its_name_at_any_depth(name):
    assert redacted({"client": [{name: "abc", "g": 3.7}]}) == {"client": [{name: MARKER, "g": 3.7}]}


def test_an_ordinary_setting_is_no_secret():
    settings = {"max_token": 4096, "eos_token": "<|end|>", "obs_key": "Cam2", "monkey": "Bobo-2000"}
    settings |= {"layout_key": "red", "keys": ["position", "joint_1"], "tokenizer": "Qwen/Qwen3"}
    settings |= {"wrappers": ["FilterObservation(filter_keys=['pos', 'vel'])"]}
    assert redacted(settings) == settings


@pytest.mark.parametrize("name", ["key", "vendor_key", "token_hf", "githubToken"])
def test_under_a_name_that_could_be_either_the_value_decides(name):
    assert redacted({name: ["Zq81hTTx", "side"]}) == {name: [MARKER, "side"]}


def test_a_wrapper_must_be_given_its_secret_by_name(key, refusal):
    message = refusal(f"train service.py:Service {QUICK} --wrap service.py:signed('{key}')")
    assert "signed(token=...)" in message
    assert key not in message


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgres://ann:p@ss@db:5432/x", "postgres://ann:<secret>@db:5432/x"),
        ("https://ghp_abc@host/repo", "https://<secret>@host/repo"),
        ("https://host/v1?model=a&key=abc&n=2", "https://host/v1?model=a&key=<secret>&n=2"),
        ("https://host/f?X-Amz-Signature=abc", "https://host/f?X-Amz-Signature=<secret>"),
        ("Authorization: Bearer abc", "Authorization: <secret>"),
        ("w.py:Wrap(4, token='a b')", "w.py:Wrap(4, token='<secret>')"),
        ("w.py:W(auth=('me', 'a'), api_key=b'c')", "w.py:W(auth='<secret>', api_key='<secret>')"),
        ("postgres://ann:ab/12@db/x", "postgres://ann:<secret>@db/x"),
        ("tool --token abc -v", "tool --token <secret> -v"),
        ("Host=a;Password=ab,cd;Port=1", "Host=a;Password=<secret>;Port=1"),
        ("http://auth:8000/a@b?page=2", "http://auth:8000/a@b?page=2"),
        ("auth.py:check", "auth.py:check"),
    ],
)
def test_credentials_are_taken_out_of_text_and_the_rest_stays(text, shown):
    assert redacted(text) == redacted(shown) == shown


def test_a_switch_or_a_small_number_is_a_setting():
    settings = {"has_key": True, "secret": 42, "token": None}
    assert redacted(settings | {"password": 123456}) == settings | {"password": MARKER}


@pytest.mark.parametrize(
    "flag",
    [
        "--env-kwargs api_key={}",
        "--env-kwargs url=https://ann:{}@localhost/v1",
        "--env-kwargs url=https://localhost/v1?token={}",
        "--wrap service.py:signed(token='{}')",
    ],
)
def test_a_secret_is_nowhere_and_is_taken_again(flag, key, capsys, refusal, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("store").absolute().as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    main(
        f"train service.py:Service {QUICK} {flag.format(key)} --run-dir run --log-to mlflow".split()
    )
    printed = str(capsys.readouterr())
    for command in ("resume run --num-iterations 2 --trust-code", "eval run --trust-code"):
        assert f"Give it again, with {flag.split()[0]}" in refusal(command)
        main(f"{command} {flag.format(key + '-rotated')}".split())
        printed += str(capsys.readouterr())
    main(["compare", "run", "--csv", "runs.csv"])
    assert "(2 iterations)" in printed
    assert key not in printed + str(capsys.readouterr())
    assert list(Path("store").rglob("learning_rate"))
    assert leaks(key) == []


def test_a_resume_takes_no_other_argument_with_a_secret(key, cli, refusal):
    cli(f"train service.py:Service {QUICK} --env-kwargs url=http://a:{key}@one --run-dir run")
    message = refusal(f"resume run --trust-code --env-kwargs url=http://a:{key}@two")
    assert "keeps its url" in message
    assert key not in message


def test_an_error_that_quotes_a_secret_does_not_show_it(key, refusal):
    Path("c.toml").write_text(f'env_kwargs = {{ api_key = "{key}", fails = true }}', "utf-8")
    message = refusal("train service.py:Service --config c.toml")
    assert "401" in message
    assert key not in message
    with pytest.raises(InputError) as caught:
        ppo_gym.make("CartPole-v1", env_kwargs={"api_key": key})
    assert key not in "".join(traceback.format_exception(caught.value))


def test_a_config_file_that_cannot_be_parsed_shows_no_secret(key, refusal):
    Path("c.yaml").write_text(f"env_kwargs:\n  api_key: {key}\n  api_key: {key}b\n", "utf-8")
    message = refusal("train CartPole-v1 --config c.yaml")
    assert "duplicate key" in message
    assert key not in message


def test_a_text_run_and_its_export_hold_no_secret_that_a_dialogue_repeats(key, model_dir, cli):
    flags = "--num-envs 2 --max-new-tokens 2 --max-turns 2 --num-iterations 1 --eval-episodes 2"
    secret = f"--env-kwargs api_key={key}"
    task = f"ppo_gym/Text-v0 --model {model_dir} --dialogue service.py:Echo"
    printed = cli(f"train {task} {flags} {secret} --run-dir run")
    printed += cli(f"resume run --trust-code --num-iterations 2 {secret}")
    printed += cli(f"eval run --trust-code --replies replies.jsonl {secret}")
    printed += cli("export run model")
    assert MARKER in Path("run/episodes.jsonl").read_text("utf-8")
    assert key not in printed
    assert leaks(key) == []


def test_a_stored_secret_serves_one_resume_and_is_not_shown(key, cli):
    cli(f"train service.py:Service {QUICK} --env-kwargs api_key={key}-0 --run-dir run")
    shutil.copytree("run", "other")
    config = Path("run/config.json")
    config.write_text(config.read_text("utf-8").replace(MARKER, key), "utf-8")
    assert key not in cli("compare run other") + cli("resume run --trust-code --num-iterations 2")
    assert leaks(key) == []


def test_trackers_get_settings_and_no_data(model_dir):
    prompts = [f"{letter}cabbage" for letter in "abcdefg"]
    settings = {"max_new_tokens": 1, "num_envs": 2, "num_iterations": 1, "eval_episodes": 0}
    ppo_gym.make(
        "ppo_gym/Text-v0",
        model=model_dir,
        prompts=prompts,
        reward=lambda completions: [0.0] * len(completions),
        run_dir="run",
        **settings,
    ).train()
    [run] = ppo_gym.compare("run").runs
    assert run.settings["max_new_tokens"] == 1
    assert run.settings["prompts"].startswith("data of length 7")
    assert "cabbage" not in json.dumps(run.settings)
