"""Sampling on a server, against the stand-in for vLLM."""

from contextlib import ExitStack
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from stand_in import StandIn

import ppo_gym
from helpers import PROMPTS, files_in, letter_tokenizer, make_ppo, text_envs, tiny_model, weights_of
from ppo_gym import InputError
from ppo_gym.agents import LanguageAgent
from ppo_gym.agents.language.sampling import vllm_client

KINDS = pytest.mark.parametrize("trained", [{"lora_rank": 2}, {}], ids=["adapter", "all"])


def save(name, seed=0, **config):
    model = tiny_model("llama", **config)
    torch.manual_seed(seed)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, 1.0 * (weight.ndim == 1), 0.2)
    model.generation_config.update(do_sample=True, top_k=2, temperature=0.1)  # to be ignored
    model.save_pretrained(name)
    letter_tokenizer().save_pretrained(name)


@pytest.fixture(autouse=True)
def serve(monkeypatch):
    monkeypatch.setattr(vllm_client, "_FIRST_PAUSE", 0.01)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    save("m")
    Path("prompts.txt").write_text("\n".join(PROMPTS), "utf-8")
    with ExitStack() as servers:
        yield lambda root="m", **switches: servers.enter_context(StandIn(root, **switches))


def ppo_on(*servers, envs=None, config=None, **settings):
    agent = LanguageAgent("m", sampler=[x.url for x in servers], precision="fp32", **settings)
    usual = {"learning_rate": 1e-2, "num_iterations": 3}
    return make_ppo(envs or text_envs(), agent, **usual | (config or {}))


def gaps(ppo, between=lambda: None):
    return [(report.metrics["sampler/gap"], between())[0] for report in ppo.iterate()]


def make(server, **settings):
    usual = {
        "model": "m",
        "prompts": "prompts.txt",
        "reward": "helpers:share_of_a",
        "run_dir": "run",
    }
    usual |= {"max_new_tokens": 4, "num_envs": 8, "num_iterations": 3, "eval_episodes": 4}
    usual |= {"precision": "fp32", "quiet": True, "sampler": server.url}
    return ppo_gym.make("ppo_gym/Text-v0", **usual | settings)


@KINDS
def test_it_learns_and_leaves_the_server_and_the_disk_as_they_were(serve, trained):
    server, reports = serve(), []
    before = weights_of(server.model)
    ppo = make(
        server,
        num_iterations=16 if trained else 10,
        learning_rate=0.05 if trained else 0.02,
        num_envs=16,
        eval_episodes=16,
        temperature=1.5,
        **trained,
    )
    ppo.agent._next_tokens = None  # our own engine must not run
    result = ppo.train(callbacks=[reports.append])
    assert result.after.mean_return > result.before.mean_return + 0.1
    assert max(report.metrics["sampler/gap"] for report in reports) < 1e-4
    assert not server.adapters
    assert torch.equal(weights_of(server.model), before)
    assert not list(Path().glob(".ppo-gym-*"))
    sent = len(server.requests)
    assert isinstance(ppo_gym.load("run").generate("a"), str)
    assert len(server.requests) == sent


@pytest.mark.parametrize(
    "rules",
    [{"stop_strings": ["b"], "max_new_tokens": 40}, {"choices": ["a", "bc", "bd"]}],
    ids=str,
)
@pytest.mark.parametrize("wrap", [lambda envs: envs, gym.vector.VectorWrapper])
def test_stops_and_masks_are_exact(serve, rules, wrap):
    [report] = ppo_on(
        serve(), envs=wrap(text_envs(**rules)), config={"num_iterations": 1}
    ).iterate()
    assert report.metrics["sampler/gap"] < 1e-4
    for number, episode in enumerate(report.episodes):
        said = "".join(row["token"] for row in report.inspect(number).rows)
        assert episode.info["completion"] in rules.get("choices", ()) or "b" not in said[:-1]


def test_an_id_beyond_the_tokenizer_is_drawn_again(serve):
    save("m", vocab_size=12)
    ppo = ppo_on(serve())
    ppo.actor.version = 0  # the trial would refuse a head that is a third too wide
    assert ppo.collector.collect(0).actions.max() < 8


def test_a_group_s_replies_differ_and_a_run_repeats(serve):
    server, config = serve(), {"group_size": 8, "num_iterations": 2}
    runs = []
    for _ in range(2):
        ppo = ppo_on(server, config=config, lora_rank=2)
        runs.append([[x.info["completion"] for x in report.episodes] for report in ppo.iterate()])
    assert runs[0] == runs[1]
    assert len(set(runs[0][0])) > 1


def test_several_servers_share_the_work(serve):
    servers = serve(), serve()
    assert max(gaps(ppo_on(*servers, lora_rank=2))) < 1e-4
    for server in servers:
        assert not server.adapters
        assert sum(bool(body.get("stop_token_ids")) for _, body in server.requests) == 3 * 4


@pytest.mark.parametrize(
    ("switches", "settings", "said"),
    [
        ({"lora": False}, {"lora_rank": 2}, "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({"dev_mode": False}, {}, "VLLM_SERVER_DEV_MODE=1"),
        ({"processed": False}, {}, "--logprobs-mode processed_logprobs"),
        ({"key": "abcdefgh1234"}, {}, "VLLM_API_KEY"),
        ({}, {"top_p": 0.9}, "--top-p"),
        ({}, {"temperature": 8}, "from 0.01 to 2"),
        ({}, {"top_k": 3}, "--top-k"),
        ({}, {"sampler_folder": "missing"}, "--sampler-folder"),
    ],
)
def test_what_will_not_do_is_refused_before_the_model_loads(serve, switches, settings, said):
    server = serve(**switches)
    Path("m/model.safetensors").unlink()
    with pytest.raises(InputError, match=said):
        ppo_on(server, **settings)


def test_a_bad_url_and_a_server_that_is_down_are_refused(serve):
    with pytest.raises(InputError, match="takes a URL"):
        LanguageAgent("m", sampler="127.0.0.1:8000")
    server = serve()
    server.is_down = True
    with pytest.raises(InputError, match="does not answer"):
        ppo_on(server)


@KINDS
def test_another_model_is_refused_and_left_alone(serve, trained):
    save("other", seed=1)
    server = serve("other")
    with pytest.raises(InputError, match=r"differ from ours.*serves other"):
        ppo_on(server, **trained).train()
    assert not server.adapters
    assert "/collective_rpc" not in dict(server.requests)


@KINDS
def test_weights_that_did_not_take_are_noticed(serve, trained):
    server = serve()
    server.ignores_weights = True
    with pytest.raises(InputError, match="new weights"):
        gaps(ppo_on(server, config={"num_iterations": 9}, **trained))


@pytest.mark.parametrize(
    ("trained", "fault"),
    [({}, "stall"), ({}, "restart"), *(({"lora_rank": 2}, x) for x in ("drop", "restart", 503))],
    ids=str,
)
def test_a_passing_fault_costs_nothing(serve, trained, fault):
    server = serve()
    ppo = ppo_on(server, sampler_timeout=3, **trained)
    assert max(gaps(ppo, between=lambda: server.faults.extend([None] * 6 + [fault]))) < 1e-4


@KINDS
def test_a_restart_between_rollouts_is_noticed(serve, trained, monkeypatch):
    monkeypatch.setattr(vllm_client, "IDLE_SECONDS", 0.0)
    server = serve()
    ppo = ppo_on(server, envs=text_envs(2), **trained)
    for _ in ppo.iterate():
        ppo.actor.up_to_date(ppo.iteration)
        server.restart()
        buffer = ppo.collector.collect(0)
        own = ppo.agent.log_prob(buffer.store.batch(buffer.rows), buffer.actions)
        torch.testing.assert_close(own, buffer.log_probs[buffer.valid], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("trained", "max_staleness"), [({}, 0), ({"lora_rank": 2}, 1), ({}, 2)], ids=str
)
def test_a_dead_server_stops_the_run_which_resumes_on_another(serve, trained, max_staleness):
    settings = {
        "sampler_timeout": 1,
        "num_iterations": 5,
        "eval_every": 9,
        "checkpoint_every": 9,
        **trained,
    }
    server = serve()

    def kill(report):
        server.is_down = report.iteration >= 2

    with pytest.raises(InputError, match="has not answered for 1 s") as stopped:
        make(server, max_staleness=max_staleness, **settings).train(callbacks=[kill])
    assert "saved up to iteration" in stopped.value.__notes__[-1]
    assert not list(Path().glob(".ppo-gym-*"))
    result = ppo_gym.resume("run", sampler=serve().url, sampler_timeout=60, trust_code=True)
    assert result.iterations == 5
    if not max_staleness:
        whole = make(serve(), run_dir="whole", **settings | {"sampler_timeout": 60})
        whole.train()
        assert torch.equal(weights_of(ppo_gym.load("run").agent), weights_of(whole.agent))


def test_trained_weights_resume_on_the_same_model_under_another_name(serve):
    save("served")
    server = serve("served")
    make(server, learning_rate=0.05).train()
    assert ppo_gym.resume("run", num_iterations=4, trust_code=True).iterations == 4


def test_runs_side_by_side_cannot_share_a_server_s_weights(serve):
    with pytest.raises(InputError, match="--jobs"):
        make(serve(), seed=[1, 2], jobs=2).train()


@pytest.mark.parametrize("in_url", [False, True])
def test_its_key_is_sent_and_never_written(serve, monkeypatch, capsys, in_url):
    key = f"sk-{in_url}-9f8e7d6c5b4a"
    server = serve(key=key)
    if in_url:
        server.url = server.url.replace("://", f"://{key}@")
    else:
        monkeypatch.setenv("VLLM_API_KEY", key)
    make(server, quiet=False).train()
    assert key not in str(capsys.readouterr())
    assert not [x for x, content in files_in("run").items() if key.encode() in content]


def test_a_stored_run_does_not_choose_a_remote_server(serve):
    server = serve()
    make(server, num_iterations=1).train()
    config = Path("run/config.json")
    config.write_text(
        config.read_text("utf-8").replace(server.url, "http://sampler.invalid"), "utf-8"
    )
    with pytest.raises(InputError, match="--sampler URL"):
        ppo_gym.resume("run", num_iterations=2)
    assert ppo_gym.resume("run", num_iterations=2, sampler="none", trust_code=True).iterations == 2
