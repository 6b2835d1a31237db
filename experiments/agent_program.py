"""Trains an agent that was written for an OpenAI client, without changing a line of it.

python experiments/agent_program.py

It needs openai-agents. A short SFT shows the form of a call, with two other tools. What that alone
gives is the line "before" of the summary. PPO then teaches the agent's own tool.
"""

from pathlib import Path

import ppo_gym
from ppo_gym.supervised import sft

MODEL, OUT = "HuggingFaceTB/SmolLM2-135M-Instruct", "runs/agent_program"
CITIES = "Oslo Lima Cairo Paris Quito Lagos Madrid Sydney Dublin Toronto Nairobi Jakarta".split()  # noqa: SIM905


def demonstration(question, tool, description, argument, value, result):
    kind = {"title": argument.title(), "type": "integer" if isinstance(value, int) else "string"}
    parameters = {"properties": {argument: kind}, "required": [argument], "type": "object"}
    call = {"function": {"name": tool, "arguments": {argument: value}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": question},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": f"It is {result}."},
    ]
    schema = {"name": tool, "description": description, "parameters": parameters}
    return {"messages": messages, "tools": [schema]}


weather = ["sunny", "rainy", "foggy", "windy"]
shown = [
    demonstration(
        f"How is the weather in {x}?", "weather", "Reports it.", "city", x, weather[len(x) % 4]
    )
    for x in CITIES
]
shown += [
    demonstration(f"What is {n} squared?", "square", "Squares it.", "number", n, str(n**2))
    for n in range(11, 91, 5)
]
tuned = sft(MODEL, shown, f"{OUT}/sft", lora_rank=8, batch_size=2, learning_rate=1e-3, eval_data=0)

ppo_gym.make(
    program=f"{Path(__file__).parent}/locker_agent.py:solve",
    model=tuned.out,
    prompts=[{"question": f"What is in locker {n}?", "locker": n} for n in range(100, 1000)],
    eval_prompts=128,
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
