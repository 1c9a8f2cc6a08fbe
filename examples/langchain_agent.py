"""A LangChain agent with the memory middleware. A failed call in one run becomes advice in the next.

    pip install ".[langchain]" langchain-openai
    python examples/langchain_agent.py MODEL

The model must support tool calls, and is reached at OPENAI_BASE_URL with OPENAI_API_KEY.
"""

import argparse

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from taskmem import TaskMem
from taskmem.critics import tool_errors
from taskmem.integrations.langchain import MemoryMiddleware


def book_room(day: str) -> str:
    """Book the meeting room for a day."""
    return f"Booked for {day}." if day.count("-") == 2 else "Error: write the day as YYYY-MM-DD."


def main(model: str) -> None:
    middleware = MemoryMiddleware(TaskMem(eval_func=tool_errors()), user_id="demo")  # Or give a folder.
    agent = create_agent(ChatOpenAI(model=model), tools=[book_room], middleware=[middleware])
    for task in ("Book the room for 3 May 2031.", "Book the room for 9 May 2031."):
        messages = agent.invoke({"messages": [{"role": "user", "content": task}]})["messages"]
        print(*(f"{message.type}: {message.text}" for message in messages if message.text), sep="\n")
        middleware.flush()  # Judging runs in the background, and the next task comes at once.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    main(parser.parse_args().model)
