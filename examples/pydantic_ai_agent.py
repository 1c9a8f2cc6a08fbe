"""Pydantic AI on a wrapped client. A user's feedback on one answer becomes advice for the next.

    pip install . "pydantic-ai-slim[openai]"
    python examples/pydantic_ai_agent.py MODEL

The model is reached at OPENAI_BASE_URL with OPENAI_API_KEY.
"""

import argparse
import asyncio

from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from taskmem import TaskMem, Verdict, with_memory


async def main(model: str) -> None:
    async with with_memory(AsyncOpenAI(), TaskMem(), user_id="demo") as client:  # Or give a folder.
        chat = OpenAIChatModel(model, provider=OpenAIProvider(openai_client=client))
        agent = Agent(chat, instructions="You answer a bakery's customers in one sentence.")

        first = await agent.run("Can I order a birthday cake for tomorrow?")
        print(f"before: {first.output}")
        complaint = Verdict(correctness=False, comment="Say that cakes need three days' notice.")
        await client.feedback(first.response.provider_response_id, complaint)

        second = await agent.run("Could I order a wedding cake for tomorrow?")
        print(f"after: {second.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    asyncio.run(main(parser.parse_args().model))
