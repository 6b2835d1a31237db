"""SIGTERM saves and exits, whatever the user's code is stuck in."""

import subprocess
import sys
import time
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


@pytest.mark.parametrize(
    "flags",
    [
        "--dialogue stuck.py:Talk",
        *(
            f"--prompts prompts.txt --reward stuck.py:{x}"
            for x in ("pooled", "in_a_thread", "stubborn")
        ),
    ],
)
def test_sigterm_saves_and_exits(flags, model_dir):
    Path("stuck.py").write_text(STUCK, "utf-8")
    Path("prompts.txt").write_text("a\nb\n", "utf-8")
    command = f"train ppo_gym/Text-v0 --model {model_dir} --num-envs 4 --max-new-tokens 3 {flags}"
    command += " --eval-episodes 0 --checkpoint-every 50 --run-dir run"
    process = subprocess.Popen(
        [sys.executable, "-m", "ppo_gym", *command.split()], stderr=subprocess.PIPE, text=True
    )
    try:
        while not Path("hanging").exists() and process.poll() is None:
            time.sleep(0.1)
        process.terminate()
        _, said = process.communicate(timeout=60)
    finally:
        process.kill()
    assert process.returncode == 130
    assert "saved up to iteration 3" in said
    assert "Traceback" not in said
