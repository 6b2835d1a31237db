"""A chat model learns to use a tool, on questions that it cannot answer without one.

python experiments/tool_use.py

A short SFT shows the form of a call with two other tools. PPO teaches the one that is needed.
"""

import re

import numpy as np
from transformers.utils import get_json_schema

import ppo_gym
from ppo_gym.supervised import sft

MODEL, OUT = "HuggingFaceTB/SmolLM2-135M-Instruct", "runs/tool_use"
WORDS = "apple book clock drum fork glove hat key lamp map nail pen rope shoe towel vase".split()  # noqa: SIM905
CITIES = "Oslo Lima Cairo Paris Quito Lagos Madrid Sydney Dublin Toronto Nairobi Jakarta".split()  # noqa: SIM905
SYSTEM = "Be brief."


def look(locker: int) -> str:
    """Opens a locker.

    Args:
        locker: Its number.
    """
    return f"Inside: {np.random.default_rng(locker).choice(WORDS)}"


def only_the_right_word(completions, locker):
    """In a plain sentence. A guess among the 16 words gets 6%, and a list of them nothing."""
    scores = []
    for reply, number in zip(completions, locker, strict=True):
        said = set(re.findall("[a-z]+", reply.lower())) & set(WORDS)
        is_plain = not re.search("[<>{}]", reply)  # or a second call that names the word would do
        scores.append(float(is_plain and said == {look(number).split()[-1]}))
    return scores


def weather(city: str) -> str:
    """Reports the weather.

    Args:
        city: Its name.
    """
    return ["sunny", "rainy", "foggy", "windy"][len(city) % 4]


def square(number: int) -> str:
    """Squares a number.

    Args:
        number: Any number.
    """
    return str(number**2)


def demonstration(question, tool, **arguments):
    call = {"function": {"name": tool.__name__, "arguments": arguments}}
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": question},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": tool(**arguments)},
        {"role": "assistant", "content": f"It is {tool(**arguments)}."},
    ]
    return {"messages": messages, "tools": [get_json_schema(tool)]}


shown = [demonstration(f"How is the weather in {city}?", weather, city=city) for city in CITIES]
shown += [demonstration(f"What is {n} squared?", square, number=n) for n in range(11, 91, 5)]
tuned = sft(MODEL, shown, f"{OUT}/sft", lora_rank=8, batch_size=2, learning_rate=1e-3, eval_data=0)

rows = [{"prompt": f"What is in locker {n}?", "locker": n} for n in range(100, 1000)]
ppo_gym.make(
    "ppo_gym/Text-v0",
    model=tuned.out,
    prompts=rows,
    eval_prompts=128,
    tools=[look],
    reward=only_the_right_word,
    system_prompt=SYSTEM,
    max_turns=2,
    max_new_tokens=32,
    lora_rank=8,
    learning_rate=5e-4,
    kl_coef=0.0,
    log_kl=False,
    num_minibatches=4,
    num_iterations=10,
    eval_episodes=128,
    eval_every=10,
    run_dir=f"{OUT}/ppo",
).train()
