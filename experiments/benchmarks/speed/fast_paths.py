"""What does each fast path pay? Prints the time without it, over the time with all. Unix only.

python experiments/benchmarks/speed/fast_paths.py [NAME ...]

A shared machine's speed drifts by more than most gains. So the runs of a case start together, and
take turns of a fifth of a second.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from switches import SWITCHES

TURN, AT_ONCE = 0.2, 4


def start(case, without):
    command = [sys.executable, Path(__file__).with_name("ours.py"), case]
    options = json.dumps({"seed": 201, "without": without})
    process = subprocess.Popen([*command, options], stdout=subprocess.PIPE)
    process.send_signal(signal.SIGSTOP)
    return process


def take_turns(processes):
    """For each: the seconds that it was given while it was timed, and its peak memory in GB."""
    turns, results = {process: [] for process in processes}, {}
    while running := [process for process in processes if process not in results]:
        for process in running:
            began = time.monotonic()
            os.kill(process.pid, signal.SIGCONT)
            time.sleep(TURN)
            os.kill(process.pid, signal.SIGSTOP)
            turns[process].append((began, time.monotonic()))
            _, status, usage = os.wait4(process.pid, os.WUNTRACED)
            if not os.WIFSTOPPED(status):
                if code := os.waitstatus_to_exitcode(status):
                    sys.exit(f"{process.args[2:]} ended with {code}.")
                first, last = json.loads(process.stdout.read().split(b"RESULT")[1])["between"]
                given = sum(max(0, min(b, last) - max(a, first)) for a, b in turns[process])
                results[process] = given, usage.ru_maxrss / 1e6
    return [results[process] for process in processes]


def compare(case, names):
    runs = [start(case, name) for name in (None, *names)]
    try:
        (seconds, gb), *others = take_turns(runs)
    finally:
        for run in runs:
            run.kill()
    for name, (slower, own_gb) in zip(names, others, strict=True):
        print(f"| {name} | {case} | {slower / seconds:.2f}x | {own_gb / gb:.2f}x |", flush=True)


if __name__ == "__main__":
    chosen = sys.argv[1:] or list(SWITCHES)
    if unknown := set(chosen) - set(SWITCHES):
        sys.exit(f"There is no fast path {min(unknown)}. Choose from: {', '.join(SWITCHES)}.")
    print("| without | case | time | peak memory |\n|---|---|---|---|")
    for case in dict.fromkeys(SWITCHES[name][0] for name in chosen):
        names = [name for name in chosen if SWITCHES[name][0] == case]
        for first in range(0, len(names), AT_ONCE):
            compare(case, names[first : first + AT_ONCE])
