"""Starts and steps every task of reasoning-gym, GEM and TextArena, without a model or a network.

pip install ".[gem,reasoning-gym,textarena]"
python experiments/benchmarks/suites.py [PATTERN]

Each task works, or is refused in words. Of one that works: nonsense earns no more than an empty
reply, a right answer earns 1, a seed decides an episode (also after others, and in another
process), evaluation asks no question of training, an unknown argument is refused, and code in a
reply is not run. One that needs --trust-code is then played with it, though never given code.
GEM's datasets are replaced by small ones. Each task has a process, 300 s of CPU and 8 GB.
"""

import json
import math
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
import warnings
import zlib
from collections import Counter
from contextlib import suppress
from decimal import Decimal
from itertools import takewhile
from pathlib import Path

from ppo_gym.envs.suites.gem import GEM
from ppo_gym.envs.suites.reasoning import ReasoningGym
from ppo_gym.envs.suites.text_arena import TextArena
from ppo_gym.errors import InputError

SUITES = {"reasoning-gym": ReasoningGym, "GEM": GEM, "TextArena": TextArena}
NONSENSE = ["", "I do not know.", "987654", "nan", "\\boxed{", "[", "<answer>", "9" * 5000]
REFUSALS = {
    "played alone": "for several players",
    "must download": "needs a download",
    "API key": "needs a service",
    "version of Python": "needs a newer Python",
    "about images": "has images",
}
HELD_OUT = 2**31
SLOW = re.compile("Sokoban-v0-(medium|hard|random)|Sudoku-v0-hard|knight_swap")  # seconds a puzzle


def every_task():
    import gem.envs.registration
    import reasoning_gym.factory
    import textarena.envs.registration

    registries = [
        reasoning_gym.factory.DATASETS,
        gem.envs.registration.ENV_REGISTRY,
        textarena.envs.registration.ENV_REGISTRY,
    ]
    return [(x, task) for x, tasks in zip(SUITES, registries, strict=True) for task in tasks]


def arguments(task):
    """What a task cannot do without."""
    if task.endswith("composite"):
        return {"datasets": [{"name": "leg_counting"}, {"name": "game_of_life_halting"}]}
    if not re.match("(math|code|logic|qa|eval):", task):
        return {}
    from datasets import Dataset

    rows = [
        {"problem": f"Say {n}.", "question": f"Say {n}.", "answer": str(n)}
        | {"tests": {"inputs": [""], "outputs": [str(n)]}}
        for n in range(1, 21)
    ]
    return {"dataset": Dataset.from_list(rows)}


def play(env, seed, replies):
    """What was said, and the return."""
    said, total = [env.start(None, seed)], 0.0
    for reply in replies(said[0]):
        answer, reward = env.respond(reply)
        total += reward
        assert math.isfinite(total)
        if answer is None:
            break
        said.append(answer)
    return said, total


def moves(prompt):
    """The prompt's own examples, with other numbers in some."""
    rng = random.Random(0)
    examples = re.findall(r"\\boxed\{.*?\}|\[[^\[\]\n]*\]", prompt) or ["[1]"]
    for _ in range(30):
        numbers = rng.choice(["", "0123", "0123", [*"0123456789", "99"]])
        yield re.sub(r"\d+", lambda x, n=numbers: rng.choice(n or [x[0]]), rng.choice(examples))


def transcripts(env, seeds):
    return [play(env, seed, moves) for seed in seeds]


def in_the_form_asked(prompt, answer):
    if "```python" in prompt[-100:]:
        return f"```python\nprint({answer!r})\n```"
    answer = f"\\boxed{{{answer}}}" if "\\boxed{}" in prompt[-100:] else answer
    return f"So <answer>{answer}</answer>" if "<answer>" in prompt else answer


def check_answers(env, seed):
    prompt = env.start(None, seed)
    asked = getattr(env, "played", env)
    right = asked.entry["answer"] if hasattr(asked, "entry") else re.search(r"Say (\d+)", prompt)[1]
    assert re.search("<answer>|boxed|```", prompt), "the prompt does not say how to answer"

    def pay(answer):
        return env.respond(in_the_form_asked(prompt, answer))[1]

    wrong = list(NONSENSE)
    if right is not None:
        right = str(right)
        assert pay(right) == 1, f"the right answer, {right[:40]!r}, is not paid"
        wrong += [f"zq {right} qz", f"{right} or 7 or 8", f"{right}, True, False, Yes, No, 0, 1"]
        with suppress(ArithmeticError):
            if abs(Decimal(right)) > 0.01:
                wrong += [str(Decimal(right) * 10), str(-Decimal(right))]
    for answer in wrong:
        assert answer == right or pay(answer) <= 0, f"{answer[:40]!r} is paid for {right!r:.40}"


def check(suite, task, seconds=0.5):
    """What the task comes to, and a checksum of some episodes. It raises at a fault."""
    kwargs, notes, seeds = arguments(task), [], seeds_for(task)
    kinds = slice(2 if SLOW.search(task) else None)  # of bad replies

    def make(**more):
        return SUITES[suite](task, **kwargs, **more)

    try:
        try:
            env = make()
        except InputError as error:
            if "--trust-code" not in str(error):
                raise
            kwargs["trust_code"] = True
            env, notes = make(), ["only with --trust-code"]
    except InputError as error:
        if task.removeprefix("rg:") not in str(error):
            raise
        reasons = [reason for words, reason in REFUSALS.items() if words in str(error)]
        return f"refused: {reasons[0] if reasons else 'broken in its suite'}", str(error)[:200]

    episodes = transcripts(env, seeds)
    assert transcripts(env, seeds[::-1]) == episodes[::-1], "an episode depends on earlier ones"
    with suppress(InputError):
        make(no_such_argument=1)
        raise AssertionError("an unknown argument is dropped")

    is_game = suite == "TextArena" or task.startswith("game:")
    for seed in seeds if not is_game else ():
        check_answers(env, seed)
    if is_game:
        floor, *others = (play(env, 0, lambda _, x=x: [x] * 30)[1] for x in NONSENSE[kinds])
        assert max(others) <= max(floor, 0) < 1, f"nonsense earns {others}, and silence {floor}"

    if "trust_code" not in kwargs:
        with tempfile.TemporaryDirectory() as folder:
            code = f"open({os.path.join(folder, 'marker')!r}, 'w')"
            for form in ("[%s]", "\\boxed{%s}", "%s", "```python\n%s\n```")[kinds]:
                play(env, 0, lambda _, x=form % code: [x, x])
            assert not os.listdir(folder), "the reply was run"

    try:
        env.check_held_out()
    except InputError:
        return ", ".join(["works", *notes, "but too few questions to evaluate"]), digest(episodes)
    if not getattr(env, "played", env).split.share:
        return "works, and evaluation is more games", digest(episodes)
    shared = questions(env, 0, seconds) & questions(env, HELD_OUT, seconds)
    assert not shared, "evaluation asks a question of training"
    return ", ".join(["works", *notes]), digest(episodes)


def questions(env, first, seconds):
    """Those of 200 seeds, or as many as there is time for."""
    seeds, end = range(first, first + 200), time.process_time() + seconds
    return {env.start(None, x) for x in takewhile(lambda _: time.process_time() < end, seeds)}


def seeds_for(task):
    return range(1 if SLOW.search(task) else 3)


def digest(episodes):
    return zlib.crc32(repr(episodes).encode())


def replay(suite, task):
    kwargs, seeds = arguments(task), seeds_for(task)
    return "", digest(transcripts(SUITES[suite](task, True, **kwargs), seeds))


def in_a_process(function, *args):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        resource.setrlimit(resource.RLIMIT_CPU, (300, 300))
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
        os.setpgid(0, 0)
        try:
            result = function(*args)
        except Exception as error:
            result = "FAULT", repr(error)[:300]
        os.write(writer, json.dumps(result).encode() + b"\n")
        os.killpg(0, 9)  # with the workers that GEM's math tasks start
    os.close(writer)
    with open(reader) as pipe:
        line = pipe.readline()
    os.waitpid(child, 0)
    return json.loads(line) if line else ("FAULT", "out of time or memory")


def stay_offline():
    def refuse(event, _):
        if event in ("socket.connect", "socket.getaddrinfo"):
            raise ConnectionError("The sweep uses no network.")

    sys.addaudithook(refuse)
    os.environ["HF_HUB_OFFLINE"] = "1"
    warnings.simplefilter("ignore")


def main(pattern=""):
    stay_offline()
    tasks = every_task()
    import gem.envs.math_env  # noqa: F401  (once, and not in each process)
    import nltk  # noqa: F401

    if pattern == "--replay":
        print(json.dumps([in_a_process(replay, *x)[1] for x in json.load(sys.stdin)]))
        return 0
    results = {}
    for suite, task in tasks:
        if re.search(pattern, f"{suite} {task}"):
            results[suite, task] = result = in_a_process(check, suite, task)
            print(suite, task, *result, sep=" | ", flush=True)
    working = [task for task, (outcome, _) in results.items() if outcome.startswith("works")]
    again = subprocess.run(
        [sys.executable, Path(__file__), "--replay"],
        input=json.dumps(working),
        env=os.environ | {"PYTHONHASHSEED": "random"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    for task, checksum in zip(working, json.loads(again.stdout), strict=True):
        if checksum != results[task][1]:
            results[task] = "FAULT", "another process plays other episodes"
            print(*task, *results[task], sep=" | ")
    counts = Counter((suite, outcome) for (suite, _), (outcome, _) in results.items())
    for (suite, outcome), count in sorted(counts.items()):
        print(f"{count:4} {suite}: {outcome}")
    return any(outcome == "FAULT" for _, outcome in counts)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
