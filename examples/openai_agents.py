"""The OpenAI Agents SDK on a wrapped client. A failed call in one run becomes advice in the next.

    pip install . openai-agents
    python examples/openai_agents.py MODEL

The model must support tool calls, and is reached through the Responses API at OPENAI_BASE_URL with
OPENAI_API_KEY.
"""

import argparse
import asyncio

from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from taskmem import TaskMem, with_memory
from taskmem.critics import tool_errors


@function_tool
def convert(amount: float, currency: str) -> str:
    """Convert dollars into another currency."""
    rates = {"EUR": 0.9, "JPY": 150.0}
    return f"{amount * rates[currency]:g} {currency}" if currency in rates else "Error: use an ISO code."


async def main(model: str) -> None:
    set_tracing_disabled(True)
    memory = TaskMem(eval_func=tool_errors())  # Give a folder to keep it.
    async with with_memory(AsyncOpenAI(), memory, user_id="demo") as client:
        agent = Agent(name="Cashier", tools=[convert], model=OpenAIResponsesModel(model, client))
        for task in ("What are 20 dollars in euros?", "What are 75 dollars in euros?"):
            result = await Runner.run(agent, task)
            print(f"user: {task}\nagent: {result.final_output}")
            await client.flush()  # Judging runs in the background, and the next task comes at once.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    asyncio.run(main(parser.parse_args().model))
