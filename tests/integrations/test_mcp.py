import re
import sys

import pytest
from click.testing import CliRunner
from commands import app
from mcp import Client, StdioServerParameters

from taskmem.integrations._mcp import build_server

TASK = "Run the database migrations on staging."


async def call(client, tool, **arguments):
    reply = await client.call_tool(tool, arguments)
    assert not reply.is_error, reply.content
    return reply.structured_content.get("result", reply.structured_content)


async def test_every_tool_over_stdio(memory, tmp_path):
    theirs = await memory.scoped("bo").remember("Bo runs the database migrations on staging by hand.")
    arguments = ["-m", "taskmem", "mcp", "--store", str(tmp_path / "db")]
    async with Client(
        StdioServerParameters(command=sys.executable, args=arguments, env={"LOGNAME": "ada"})
    ) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert list(tools) == ["recall", "record_attempt", "feedback", "remember", "forget"]
        assert all(tool.description for tool in tools.values())
        assert [name for name, tool in tools.items() if not tool.annotations.destructive_hint] == ["recall"]
        assert (await client.call_tool("forget", {"id": theirs.id})).is_error
        assert (await call(client, "recall", query=TASK)).startswith("Nothing relevant")

        failure = {"action": "make migrate", "result": "locked", "comment": "Stop the workers first."}
        attempt = await call(client, "record_attempt", task=TASK, correctness=False, **failure)
        note = await call(client, "remember", text="Staging migrations on the database take 十分钟.")
        block = await call(client, "recall", query=TASK)
        assert "Stop the workers first." in block and f"十分钟. [{note['id']}]" in block

        retry = await call(client, "record_attempt", task=TASK, action="make stop migrate", correctness=True)
        await call(client, "feedback", episode_id=retry["episode_id"], correctness=True)
        # The store stays open to other processes while the server runs.
        stored = await memory.get(note["id"])
        assert (stored.user, stored.wins, stored.provenance.tool) == ("ada", 1, "mcp")
        assert (await memory.get(attempt["step_ids"][0])).result == "locked"

        await call(client, "forget", id=attempt["episode_id"])
        assert "Stop the workers" not in await call(client, "recall", query=TASK)


async def test_attempts_chain_into_a_run_and_notes_are_replaced(memory):
    async with Client(build_server(memory)) as client:
        old = await call(client, "remember", text="Staging is on port 80.")
        new = await call(client, "remember", text='{"staging": 81}', replaces=old["id"], pinned=True)
        run = (await call(client, "record_attempt", task=TASK, action="one"))["episode_id"]
        await call(client, "record_attempt", task=TASK, action="two", episode_id=run, served=[new["id"]])
        assert "port 80" not in await call(client, "recall", query="")
    episode = await memory.episode(run)
    assert [step.action for step in episode.steps] == ["one", "two"] and episode.served == (new["id"],)


async def test_feedback_on_a_recalled_item_credits_it_and_leaves_its_run_as_it_was(memory):
    async with Client(build_server(memory)) as client:
        run = await call(client, "record_attempt", task=TASK, action="x", correctness=False, comment="Do y.")
        await call(client, "remember", text="Staging migrations on the database are slow.")
        shown = re.findall(r"\[(\w{13})\]", await call(client, "recall", query=TASK))
        for name in shown:
            await call(client, "feedback", episode_id=name, correctness=True)
    assert [(await memory.get(name)).wins for name in shown] == [1, 1]
    assert (await memory.get(run["step_ids"][0])).verdict.correctness is False
    assert (await memory.episode(run["episode_id"])).outcome is None


@pytest.mark.parametrize(
    ("tool", "arguments", "cause"),
    [
        ("feedback", {"episode_id": "nope", "correctness": True}, "nope"),
        ("feedback", {"episode_id": "nope"}, "outcome is blank"),
        ("record_attempt", {"task": TASK, "action": " "}, "needs both"),
        ("remember", {"text": "x", "kind": "gossip"}, "preference"),
        ("record_attempt", {"task": TASK, "action": "x", "success": False}, "no argument 'success'"),
        ("recall", {"query": "x" * 1_000_001}, "at most 1,000,000 characters"),
        ("recall", {"query": TASK, "budget": -1}, "whole number"),
    ],
)
async def test_a_mistake_is_explained_to_the_agent(memory, tool, arguments, cause):
    async with Client(build_server(memory)) as client:
        reply = await client.call_tool(tool, arguments)
    assert reply.is_error and cause in reply.content[0].text


async def test_a_view_cannot_forget_what_is_not_its_own(memory):
    note = await memory.scoped("bo").remember("Bo's desk is by the window.")
    async with Client(build_server(memory.scoped("ada"))) as client:
        assert (await client.call_tool("forget", {"id": note.id})).is_error
    assert await memory.get(note.id)


def test_without_the_sdk_the_command_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    outcome = CliRunner().invoke(app, ["mcp"])
    assert outcome.exit_code == 1 and 'pip install ".[mcp]"' in outcome.output
