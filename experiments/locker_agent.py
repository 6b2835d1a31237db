"""An agent in OpenAI's Agents SDK, which knows nothing of ppo-gym. `agent_program.py` trains it."""

import random
import re

from agents.exceptions import AgentsException
from openai import AsyncOpenAI

from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool

WORDS = "apple book clock drum fork glove hat key lamp map nail pen rope shoe towel vase".split()  # noqa: SIM905
SYSTEM = "Be brief."


def inside(locker):
    return random.Random(locker).choice(WORDS)


@function_tool
def look(locker: int) -> str:
    """Opens a locker."""
    return f"Inside: {inside(locker)}"


async def solve(base_url, api_key, question, locker):
    """1 for the right word alone, in a plain sentence. A guess gets 6%."""
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        model = OpenAIChatCompletionsModel("policy", client)
        agent = Agent("porter", instructions=SYSTEM, tools=[look], model=model)
        try:
            config = RunConfig(tracing_disabled=True)
            answer = (
                await Runner.run(agent, question, max_turns=2, run_config=config)
            ).final_output
        except AgentsException:  # it called a tool that is not there, or never answered
            return 0.0
    said = set(re.findall("[a-z]+", answer.lower())) & set(WORDS)
    return float(said == {inside(locker)} and not re.search("[<>{}]", answer))
