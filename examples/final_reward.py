"""A tool-calling agent that learns only at the end whether it succeeded. Its runs leave a playbook.

    python examples/final_reward.py MODEL

The model must support tool calls, and is reached at OPENAI_BASE_URL with OPENAI_API_KEY. With its client and
model bound by `functools.partial`, `agent` is what `evaluate` and `evolve` take.
"""

import argparse
import asyncio
import json
import os

from openai import AsyncOpenAI

from taskmem import OpenAIChatClient, TaskMem

SYSTEM = "You look after a team's services. Do what is asked with the tools, then say that you are done."
RESULTS = {
    "get_status": "running, 14 open connections",
    "drain": "drained, 0 open connections",
    "restart": "restarted",
}
SERVICE = {"type": "object", "properties": {"service": {"type": "string"}}, "required": ["service"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SERVICE}} for name in RESULTS]


def reward(called: list[str]) -> bool:
    """No tool complains, but a restart without a drain drops connections."""
    return "restart" in called and "drain" in called[: called.index("restart")]


async def agent(task: str, memory: TaskMem, *, client: AsyncOpenAI, model: str) -> bool:
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task}]
    called = []
    for _ in range(8):
        prompt = await memory.retrieval_update(messages, tools=TOOLS)  # A copy, with this step's advice.
        response = await client.chat.completions.create(model=model, messages=prompt, tools=TOOLS)
        messages.append(turn := response.choices[0].message)
        if not turn.tool_calls:
            break
        for call in turn.tool_calls:
            called.append(call.function.name)
            result = RESULTS.get(call.function.name, "Error: there is no such tool.")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    won = reward(called)
    await memory.add_messages(messages, outcome=won)  # The whole run, once. Or later: memory.feedback().
    print(f"{task} {json.dumps(called)}: {'succeeded' if won else 'failed'}")
    return won


async def main(model: str) -> None:
    chat = OpenAIChatClient(model=model)  # It edits the playbook when a recall finds a failed run.
    memory = TaskMem(chat_client=chat)  # Give a folder to keep it.
    async with chat, memory, AsyncOpenAI(api_key=os.environ.get("OPENAI_API_KEY") or "unused") as client:
        for service in ("billing", "search", "mail"):
            await agent(f"Please restart the {service} service.", memory, client=client, model=model)
        async for lesson in memory.records("rule"):
            print(f"Lesson: {lesson.text}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    asyncio.run(main(parser.parse_args().model))
