"""A tool-calling agent loop on the openai SDK. A failed call in one run becomes advice in the next.

    python examples/tool_agent.py MODEL

The model must support tool calls, and is reached at OPENAI_BASE_URL with OPENAI_API_KEY.
"""

import argparse
import asyncio
import json
import os
import re

from openai import AsyncOpenAI

from taskmem import TaskMem
from taskmem.critics import combine, repeated_calls, tool_errors

MAX_TURNS = 5
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "track_order",
            "description": "Say where an order is.",
            "parameters": {
                "type": "object",
                "properties": {"order": {"type": "string"}},
                "required": ["order"],
            },
        },
    }
]


def run_tool(name: str, arguments: str) -> str:
    """The shop's API has a quirk that its description doesn't mention."""
    try:
        order = str(json.loads(arguments)["order"])
    except (ValueError, KeyError, TypeError):
        return "Error: pass a JSON object with the key order."
    if name != "track_order":
        return f"Error: there is no tool {name}."
    if not re.fullmatch(r"ORD-\d+", order):
        return "Error: order numbers need the prefix ORD-."
    return f"{order} is out for delivery."


async def run_agent(client: AsyncOpenAI, model: str, memory: TaskMem, task: str) -> None:
    print(f"user: {task}")
    messages = [
        {"role": "system", "content": "You help a shop's customers."},
        {"role": "user", "content": task},
    ]
    for _ in range(MAX_TURNS):
        prompt = await memory.retrieval_update(messages)  # A copy: `messages` itself never holds the advice.
        response = await client.chat.completions.create(model=model, messages=prompt, tools=TOOLS)
        turn = response.choices[0].message
        messages.append(turn)
        for call in turn.tool_calls or ():
            result = run_tool(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            print(f"  {call.function.name}({call.function.arguments}) -> {result}")
        await memory.add_messages(messages)  # The whole history each time; only the new step is stored.
        if not turn.tool_calls:
            print(f"agent: {turn.content}\n")
            return


async def main(model: str) -> None:
    memory = TaskMem(eval_func=combine(tool_errors(), repeated_calls()))  # Give a folder to keep it.
    async with memory, AsyncOpenAI(api_key=os.environ.get("OPENAI_API_KEY") or "unused") as client:
        for task in ("Where is my order 4417?", "Can you tell me where my order 9082 is?"):
            await run_agent(client, model, memory, task)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    asyncio.run(main(parser.parse_args().model))
