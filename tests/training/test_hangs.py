"""SIGTERM saves and exits, whatever the user's code is stuck in."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

STUCK = """
import asyncio, itertools, pathlib, time
from concurrent.futures import ThreadPoolExecutor
calls = itertools.count()

def hang():
    pathlib.Path("hanging").touch()
    time.sleep(600)

class Talk:
    def start(self, rng):
        return "a"
    def respond(self, reply):
        if next(calls) > 12:
            hang()
        return None, len(reply)

async def in_a_thread(completions):
    if next(calls) > 2:
        await asyncio.to_thread(hang)
    return list(map(len, completions))

def stubborn(completions):
    while next(calls) > 2:
        try:
            hang()
        except:
            pass
    return list(map(len, completions))

def pooled(completions):
    if next(calls) > 2:
        with ThreadPoolExecutor() as pool:
            pool.submit(hang).result()
    return list(map(len, completions))
"""


FLAGS = {
    "talk": "--dialogue ../stuck.py:Talk",
    **{
        name: f"--prompts ../prompts.txt --reward ../stuck.py:{name}"
        for name in ("pooled", "in_a_thread", "stubborn")
    },
}


def terminated(name, model_dir):
    command = f"train ppo_gym/Text-v0 --model {model_dir} --num-envs 4 --max-new-tokens 3"
    command += f" --eval-episodes 0 --checkpoint-every 50 --run-dir run {FLAGS[name]}"
    Path(name).mkdir()
    process = subprocess.Popen(
        [sys.executable, "-m", "ppo_gym", *command.split()],
        stderr=subprocess.PIPE,
        text=True,
        cwd=name,
    )
    try:
        while not Path(name, "hanging").exists() and process.poll() is None:
            time.sleep(0.1)
        process.terminate()
        return process.communicate(timeout=60)[1], process.returncode
    finally:
        process.kill()


@pytest.mark.slow
def test_sigterm_saves_and_exits(model_dir):
    """Side by side, because each waits for seconds."""
    Path("stuck.py").write_text(STUCK, "utf-8")
    Path("prompts.txt").write_text("a\nb\n", "utf-8")
    with ThreadPoolExecutor(len(FLAGS)) as pool:
        results = {name: pool.submit(terminated, name, model_dir) for name in FLAGS}
    for name, result in results.items():
        said, code = result.result()
        assert code == 130, name
        assert "saved up to iteration 3" in said, name
        assert "Traceback" not in said, name
