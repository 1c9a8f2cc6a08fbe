"""Memories for the tests of behaviour, and short ways to write histories."""

import json

import pytest

from taskmem import ChromaDB, TaskMem
from taskmem.testing import InstantEmbed


@pytest.fixture
async def make_memory(place):
    """Opens memories on one store, with the instant embedder unless `embedding` is given."""
    opened = []

    def make(embedding=None, top_k=None, **options):
        store = ChromaDB(**place, embedding=embedding or InstantEmbed(), top_k=top_k)
        opened.append(TaskMem(vectorstore=store, **options))
        return opened[-1]

    make.opened = opened
    yield make
    for memory in opened:
        await memory.aclose()


@pytest.fixture
def memory(make_memory):
    return make_memory()


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content):
    return {"role": "system", "content": content}


def call(name, /, id="c1", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": id, "type": "function", "function": function}],
    }


def result(content, id="c1"):
    return {"role": "tool", "tool_call_id": id, "content": content}


def exchange(question, answer):
    return [user(question), assistant(answer)]


def shell(command, output="ok"):
    return [call("bash", command=command), result(output)]
