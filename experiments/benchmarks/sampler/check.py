"""Trains against a real vLLM server on loopback, and holds the tests' stand-in to it.

make sampler-check [CHECKS="stand_in fields tools sharded killed"]

The first argument is the Python that has vLLM. On two CPU cores it takes about half an hour.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ppo_gym
from ppo_gym.agents import LanguageAgent

sys.path.append(str(Path(__file__).parents[3] / "tests"))
from stand_in import StandIn

VLLM_PYTHON = os.path.abspath(sys.argv[1])
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SWITCHES = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}
ON_LOOPBACK = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
SMALL_TASK = {
    "model": "small",
    "prompts": "prompts.txt",
    "reward": "pay.py:spaces",
    "max_new_tokens": 8,
}
SMALL_TASK |= {"eval_prompts": 2, "eval_episodes": 16, "num_envs": 16, "eval_every": 99}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


class Vllm:
    def __init__(self, model):
        port, self.log = free_port(), Path(f"vllm-{time.time():.0f}.log").absolute()
        self.url = f"http://127.0.0.1:{port}"
        command = [VLLM_PYTHON, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
        command += f"--host 127.0.0.1 --port {port} --dtype bfloat16 --enforce-eager".split()
        command += [
            "--logprobs-mode",
            "processed_logprobs",
            "--enable-lora",
            "--max-model-len",
            "1024",
        ]
        command += ["--max-lora-rank", "8", "--gpu-memory-utilization", "0.3"]
        sizes = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                env=os.environ | SWITCHES | ON_LOOPBACK | sizes,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait(self):
        while self._process.poll() is None:
            with suppress(httpx.HTTPError):
                return httpx.get(f"{self.url}/health", trust_env=False).raise_for_status()
            time.sleep(1)
        sys.exit(f"vLLM did not start:\n{self.log.read_text('utf-8')[-3000:]}")

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


@contextmanager
def serving(model):
    server = Vllm(model)
    try:
        server.wait()
        yield server
    finally:
        server.kill()


def hold(condition, said):
    print(f"{'ok' if condition else 'FAILED'}: {said}", flush=True)
    return condition


def left_nothing(server):
    models = httpx.get(f"{server.url}/v1/models", trust_env=False).json()["data"]
    return hold(len(models) == 1 and not list(Path().glob(".ppo-gym-*")), "nothing is left behind")


def save_small_task():
    """The first two blocks of a real model."""
    AutoModelForCausalLM.from_pretrained(CHAT_MODEL, num_hidden_layers=2).save_pretrained("small")
    AutoTokenizer.from_pretrained(CHAT_MODEL).save_pretrained("small")
    Path("prompts.txt").write_text("\n".join(f"Count to {i}." for i in range(20)), "utf-8")
    Path("pay.py").write_text(
        "def spaces(completions):\n"
        "    return [sum(map(str.isspace, reply)) / 8 for reply in completions]\n",
        "utf-8",
    )


def answers(url):
    """To all that the client sends, and to what it must not leave out."""
    http, ask = (
        httpx.Client(base_url=url, trust_env=False, timeout=300),
        {"prompt": [504, 2644, 2643]},
    )
    ask |= {"model": "small", "max_tokens": 1, "temperature": 0.7, "top_k": 0, "top_p": 1.0}
    ask |= {"logprobs": 0, "return_token_ids": True, "ignore_eos": True, "seed": 1}
    statuses, numbers = [], []

    def complete(**more):
        response = http.post("/v1/completions", json=ask | more)
        statuses.append(response.status_code)
        if response.is_success:
            return response.json()["choices"][0]

    def score(**more):
        choice = complete(allowed_token_ids=[30, 28, 260], **more)
        token, [log_prob] = choice["token_ids"][0], choice["logprobs"]["token_logprobs"]
        return token, log_prob

    def likeliest(**more):
        return max(
            dict(score(seed=seed, temperature=2.0, **more) for seed in range(12)).items(),
            key=lambda x: x[1],
        )

    statuses += [
        http.get(x).status_code for x in ("/v1/load_lora_adapter", "/collective_rpc", "/x")
    ]
    stopped = complete(allowed_token_ids=[30], stop_token_ids=[30], max_tokens=5)
    past_the_end = complete(allowed_token_ids=[2], max_tokens=3)
    shapes = [(x["token_ids"], x["finish_reason"]) for x in (stopped, past_the_end)]
    complete(model="unknown"), complete(max_tokens=10**5), complete(temperature=2.1)
    numbers.append(likeliest())
    adapter = {"lora_name": "a", "lora_path": os.path.abspath("adapter")}
    for body in (adapter | {"lora_path": os.path.abspath("missing")}, adapter, adapter):
        statuses.append(http.post("/v1/load_lora_adapter", json=body).is_success)
    shapes.append([(x["id"], x["parent"]) for x in http.get("/v1/models").json()["data"]])
    numbers.append(likeliest(model="a"))
    statuses += [
        http.post("/v1/unload_lora_adapter", json={"lora_name": "a"}).status_code for _ in "12"
    ]
    for folder in ("merged", "small"):
        reload = {"method": "reload_weights", "kwargs": {"weights_path": os.path.abspath(folder)}}
        statuses.append(http.post("/collective_rpc", json=reload).status_code)
        shapes.append(http.post("/reset_prefix_cache?reset_running_requests=true").json())
        numbers.append(likeliest())
    return statuses, shapes, numbers


def stand_in(server):
    agent = LanguageAgent("small", lora_rank=8)
    for name, weight in agent.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.5)
    agent.export("adapter", adapter=True), agent.export("merged")
    with StandIn("small") as ours:
        (*real, real_numbers), (*fake, fake_numbers) = answers(server.url), answers(ours.url)
    gap = float((torch.tensor(real_numbers) - torch.tensor(fake_numbers)).abs().max())
    return hold(
        real == fake, f"the stand-in answers as vLLM does{'' if real == fake else (real, fake)}"
    ) & hold(gap < 0.05, f"its log-probs differ by at most {gap:.3f}: {real_numbers}")


def fields(server):
    held = True
    # Stale rollouts teach less, so that run gets more than the preset's 26 iterations.
    for staleness, iterations in ((0, 26), (2, 32)):
        settings = {
            "max_staleness": staleness,
            "num_iterations": iterations,
            "eval_every": iterations,
        }
        result = ppo_gym.make(
            "ppo_gym/Fields-v0", sampler=server.url, quiet=True, **settings
        ).train()
        before, after = result.before.mean_return, result.after.mean_return
        held &= hold(
            after >= 0.9, f"Fields-v0 at a staleness of {staleness}: {before:.1%} to {after:.1%}"
        )
    return held & left_nothing(server)


def tools(server):
    """The prompt begins the call, so that an untrained model makes some."""

    def roll() -> str:
        """Rolls a die."""
        return "4"

    class Dice:
        def start(self, rng):
            opening = {
                "role": "assistant",
                "content": '<tool_call>\n{"name": "roll", "arguments": {}}\n</tool_',
            }
            return [{"role": "user", "content": "Roll a die, and say its number."}, opening]

        def respond(self, reply):
            return None, float("4" in reply)

    task = {"dialogue": Dice, "tools": [roll], "max_new_tokens": 6, "max_turns": 2, "num_envs": 8}
    settings = {"model": CHAT_MODEL, "lora_rank": 8, "num_iterations": 3, "eval_episodes": 0}
    reports = []
    ppo = ppo_gym.make("ppo_gym/Text-v0", sampler=server.url, quiet=True, **task, **settings)
    ppo.train(callbacks=[reports.append])
    calls, gap = (max(x.metrics[tag] for x in reports) for tag in ("tools/calls", "sampler/gap"))
    return hold(
        calls > 0 and gap < 0.1, f"tools: {calls:.2f} calls an episode, and a gap of {gap:.3f}"
    )


def sharded(server):
    flags = [f"--{name.replace('_', '-')}={x}" for name, x in SMALL_TASK.items()]
    flags += (
        f"--shard --sampler {server.url} --num-iterations 5 --learning-rate 1e-3 --quiet".split()
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", free_port(), "-m", "ppo_gym"]
    subprocess.run(
        [*command, "train", "ppo_gym/Text-v0", *flags, "--run-dir", "sharded"],
        env=os.environ | ON_LOOPBACK,
        check=True,
    )
    state = json.loads(max(Path("sharded/checkpoints").glob("*/state.json")).read_bytes())
    scores = [score for score, *_ in state["before"]["episodes"]]
    before, after = sum(scores) / len(scores), state["eval_score"]
    return hold(
        after > before, f"all weights on two shards: {before:.2f} to {after:.2f}"
    ) & left_nothing(server)


def killed(server):
    settings = {"lora_rank": 8, "num_iterations": 4, "sampler_timeout": 20, "run_dir": "killed"}
    ppo = ppo_gym.make("ppo_gym/Text-v0", sampler=server.url, quiet=True, **SMALL_TASK, **settings)
    try:
        ppo.train(callbacks=[lambda report: server.kill() if report.iteration == 2 else None])
    except ppo_gym.InputError as error:
        print(error, *error.__notes__)
    with serving("small") as another:
        result = ppo_gym.resume("killed", sampler=another.url, trust_code=True, quiet=True)
        is_whole = (ppo.iteration, result.iterations) == (2, 4)
        return hold(is_whole, "a run goes on with another server") & left_nothing(another)


if __name__ == "__main__":
    held = True
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        save_small_task()
        for model, checks in (
            ("small", (stand_in, sharded, killed)),
            (CHAT_MODEL, (tools, fields)),
        ):
            if chosen := [x for x in checks if x.__name__ in sys.argv[2:] or not sys.argv[2:]]:
                with serving(model) as server:
                    held &= all([check(server) for check in chosen])  # noqa: C419 (run them all)
    sys.exit(not held)
