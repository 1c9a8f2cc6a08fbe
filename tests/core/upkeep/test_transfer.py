"""`taskmem import` and `taskmem export` on real stores."""

import gzip
import json
import os

import anyio
import pytest
from click.testing import CliRunner
from fixtures import assistant, call, exchange, result, system, user

from taskmem import Provenance, TaskMem, Verdict
from taskmem._cli.app import app
from taskmem._memory import narrowed, service_of
from taskmem.testing import ScriptedChat

REFUND = [
    system("Be kind."),
    user("Refund order ZX-40417"),
    call("refund"),
    result("Done"),
    assistant("Refunded."),
]
KEY = "sk-" + "a1B2c3D4" * 4


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command on the store `db` in a temporary folder, off the test's event loop."""
    monkeypatch.chdir(tmp_path)

    async def run(*arguments, store="db", stdin=None):
        def invoke():
            return CliRunner().invoke(app, [*arguments, "--store", store], stdin, catch_exceptions=False)

        return await anyio.to_thread.run_sync(invoke)

    return run


@pytest.fixture
def load(cli):
    async def run(*arguments, status=0, **options):
        done = await cli("import", "--json", "--embedder", "instant:384", *arguments, **options)
        assert done.exit_code == status, done.output
        return json.loads(done.stdout)

    return run


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


async def everything(memory):
    return [[item async for item in memory.records(kind)] for kind in ("step", "note", "episode")]


async def test_rows_become_episodes_once_and_ground_truth_stays_out(tmp_path, cli, load, memory):
    rows = [
        {
            "id": "a",
            "success": True,
            "reward": 1.0,
            "kind": "GOLD",
            "meta": {"x": "GOLD"},
            "messages": REFUND,
        },
        {"success": False, "messages": exchange("Hi", "Go away")},
        {"success": True, "messages": exchange("Hi", "Go away")},
        {"messages": [*exchange("Hi", "Go away"), *exchange("Why?", "Sorry")]},
    ]
    (tmp_path / "runs").write_bytes(gzip.compress(lines(*rows).encode()))
    first = await load("runs")
    assert (first["episodes"], first["steps"]) == ({"stored": 4, "known": 0}, {"stored": 4, "known": 2})
    assert (await memory.episode("a")).outcome == Verdict(True, 1.0)
    await memory.feedback("a", False)
    before = (await cli("export")).stdout
    again = await load("runs")
    assert (again["stored"], again["known"], again["skipped"]) == (0, 4, 0)
    assert (await cli("export")).stdout == before
    assert "GOLD" not in before


async def test_a_grown_log_extends_its_episode_and_a_reused_id_does_not(load, memory):
    await load(stdin=lines({"id": 0, "messages": REFUND[:3]}))
    rows = lines({"id": 0, "messages": REFUND}, {"id": 0, "messages": exchange("Other", "Run")})
    assert (await load("-", stdin=rows))["renamed"] == 1
    assert (await load("-", stdin=rows))["stored"] == 0
    grown, other = [episode async for episode in memory.records("episode")]
    assert [(step.tools, step.result) for step in grown.steps] == [(("refund",), "Done"), ((), "")]
    assert other.id.startswith("0~")


async def test_a_bad_line_is_named_and_shows_in_the_status(tmp_path, cli, load, memory):
    bad = {"messages": [{"role": "\x1b[2J", "content": ""}]}
    (tmp_path / "log.jsonl").write_text(lines(REFUND, bad, [user("Alone")]) + '{"messages": [{"ro')
    report = await load("log.jsonl", status=1)
    assert [(one["line"], one["bad"]) for one in report["problems"]] == [(2, True), (3, False), (4, True)]
    assert await memory.count() == 2
    done = await cli("import", "log.jsonl")
    assert "log.jsonl:4: the JSON is cut off" in done.stderr and "\x1b" not in done.output
    assert "Already known: 1 episode, 2 steps\nSkipped: 3\n" in done.stdout


async def test_a_folder_is_searched_and_its_other_files_are_no_fault(tmp_path, load, memory):
    (tmp_path / "logs" / "deep").mkdir(parents=True)
    for name, text in {
        "deep/run.txt": lines(REFUND),
        "README.md": "# Logs",
        "config.json": '{"a": 1}',
    }.items():
        (tmp_path / "logs" / name).write_text(text)
    report = await load("logs", "--user", "u1")
    assert (report["stored"], report["skipped"]) == (1, 2)
    assert {step.user async for step in memory.records("step")} == {"u1"}
    await load("logs/config.json", status=1)
    await load(stdin="", status=1)


async def test_the_embedder_of_an_existing_store_is_not_changed(cli, load):
    await load(stdin=lines(REFUND))
    done = await cli("import", "--embedder", "instant:64", stdin=lines(REFUND))
    assert done.exit_code == 1 and "taskmem reindex" in done.stderr
    done = await cli("import", "--embedder", "all-MiniLM-L6-v2", stdin=lines(REFUND))
    assert "reindex --embedder sentence-transformers/all-MiniLM-L6-v2" in done.stderr


async def fill(memory):
    view = memory.scoped("u1", "shop")
    old = await view.remember(
        "Order ZX-40417 ships by air.", provenance=Provenance(source="chat", branch="b")
    )
    note = await view.remember("Order ZX-40417 ships by sea.\x9b\u2028", replaces=old.id)
    await view.remember("Answer briefly.", kind="preference", pinned=True)
    await service_of(view).add(
        REFUND, verdict=(True, 9.0, "Good."), outcome=True, served=[note.id], response_id="r1"
    )
    await view.add_messages(REFUND, verdict=(False, None, "Too curt."))
    await memory.scoped("u2").add_messages(exchange("Refund order 7", "No."), outcome=False)
    await memory.add_messages(exchange("Refund my order", "Sure."), verdict=(False, None, "Ask which one."))


async def test_an_export_gives_an_empty_store_the_same_records_and_recalls(tmp_path, cli, memory):
    await fill(memory)
    assert (await cli("export", "all.jsonl.gz")).exit_code == 0
    assert os.name == "nt" or (tmp_path / "all.jsonl.gz").stat().st_mode & 0o777 == 0o600
    assert (await cli("import", "all.jsonl.gz", store="copy")).exit_code == 0
    async with TaskMem(tmp_path / "copy") as copy:
        assert await everything(copy) == await everything(memory)
        for scope in (("u1", "shop"), ("u2", None), (None, None)):
            recall = await narrowed(memory, *scope).recall("Refund my order ZX-40417")
            assert recall.text and await narrowed(copy, *scope).recall("Refund my order ZX-40417") == recall
        assert (await copy.episode("r1")).outcome == Verdict(True)
    text = (await cli("export", store="copy")).stdout
    assert text == (await cli("export")).stdout and "\x9b" not in text
    again = await cli("import", "all.jsonl.gz", "--json", store="copy")
    assert json.loads(again.stdout)["stored"] == 0


async def test_a_playbook_is_exported_with_its_runs_and_a_replaced_rule_stays_replaced(
    tmp_path, cli, make_memory
):
    replace = {
        "op": "replace",
        "rules": ["R1"],
        "text": "Refund within 14 days.",
        "runs": [1],
        "against": [1],
    }
    memory = make_memory(
        chat_client=ScriptedChat(
            ["- Refund within 30 days. [1]", json.dumps({"check": "B E G", "edits": [replace]})]
        )
    )
    exports = []
    for days in 31, 15:
        await memory.add_messages(exchange(f"Refund my order of {days} days ago", "Refunded."), outcome=False)
        await memory.learn()
        exports.append((await cli("export")).stdout)
    (rule,) = [rule async for rule in memory.records("rule")]
    assert (rule.text, rule.runs_for) == ("Refund within 14 days.", 1)
    for store, order in ("forwards", exports), ("backwards", exports[::-1]):
        for text in order:
            assert (await cli("import", store=store, stdin=text)).exit_code == 0
        async with TaskMem(tmp_path / store, chat_client=(chat := ScriptedChat("- Never asked."))) as copy:
            assert [each async for each in copy.records("rule")] == [rule], store
            assert rule.text in (await copy.recall("Refund my order of 20 days ago")).text
            assert await copy.learn() == 0 and not chat.calls


async def test_an_export_leaves_forgotten_text_and_other_users_behind(cli, memory):
    await fill(memory)
    await memory.forget((await memory.remember("The safe's code is PLUM.")).id)
    assert "PLUM" not in (await cli("export")).stdout
    records = [json.loads(line) for line in (await cli("export", "--user", "u1")).stdout.splitlines()[1:-1]]
    assert {(one["scope"]["user"], one["scope"]["project"]) for one in records} == {
        ("u1", "shop"),
        ("u1", None),
    }


async def test_an_export_joins_a_store_that_is_in_use(tmp_path, cli, load, memory):
    await memory.remember("Pinned there.", pinned=True)
    text = (await cli("export")).stdout
    await memory.clear()
    await memory.remember("Pinned here.", pinned=True)
    await load(stdin=text)
    assert {note.text for note in (await memory.recall("")).notes if note.pinned} == {
        "Pinned there.",
        "Pinned here.",
    }


async def test_the_later_of_two_exports_counts_in_either_order(tmp_path, cli, memory):
    asked = exchange("Refund my late order", "Refunded unchecked.")
    run = await memory.add_messages(asked, outcome=True)
    other = await memory.add_messages(exchange("Refund my broken order", "Refunded."), verdict=True)
    quoted = await memory.add_messages(exchange("Refund my order twice", "No."), verdict=True)
    rule = await memory.review(quoted.step_ids[0], "approved")
    note = await memory.remember("Refunds take a week.", pinned=True)
    earlier = (await cli("export")).stdout
    await memory.feedback(run.episode_id, Verdict(False, comment="Check the order first."))
    await memory.add_messages(exchange("Refund my broken order", "Refunded."), verdict=False)
    await memory.review(rule.id, "rejected")
    await memory.remember("Refunds take a day.", replaces=note.id)
    await memory.add_messages(exchange("Hello", "Hi"), served=other.step_ids, outcome=False)
    later = (await cli("export")).stdout
    for store, exports in (("forwards", (earlier, later)), ("backwards", (later, earlier))):
        for text in exports:
            assert (await cli("import", store=store, stdin=text)).exit_code == 0
        assert json.loads((await cli("import", "--json", store=store, stdin=later)).stdout)["stored"] == 0
        async with TaskMem(tmp_path / store) as copy:
            assert await everything(copy) == await everything(memory)
            assert (await copy.get(rule.id)).status == "rejected"
            assert await copy.recall(asked[:1]) == await memory.recall(asked[:1])


async def test_an_exported_run_does_not_replace_another_of_its_id(cli, load, memory):
    await memory.add_messages(exchange("Cancel my hotel", "Cancelled."), episode_id="1", outcome=False)
    text = (await cli("export")).stdout
    await memory.clear()
    await memory.add_messages(exchange("Book a flight", "Booked."), episode_id="1", outcome=True)
    assert (await load(stdin=text))["renamed"] == 1 and (await load(stdin=text))["stored"] == 0
    runs = [run async for run in memory.records("episode")]
    assert [(run.id[:2], run.steps[0].action, run.outcome.correctness) for run in runs] == [
        ("1~", "Cancelled.", False),
        ("1", "Booked.", True),
    ]
    assert [step.episode_id async for step in memory.records("step")] == [run.id for run in runs]


async def test_an_export_may_be_joined_to_other_files(cli, load, memory):
    await memory.remember("Ships by sea.")
    text = (await cli("export")).stdout
    assert (await load(stdin=text + lines(REFUND)))["episodes"]["stored"] == 1
    cut_off = "".join(text.splitlines(keepends=True)[:2])
    (problem,) = (await load(stdin=cut_off + text, status=1))["problems"]
    assert problem["line"] == 2 and "cut off" in problem["reason"]
    await load(stdin=text.replace('"version": 1', '"version": 1.0'))


async def test_an_edited_export_is_checked_and_redacted(cli, load, memory):
    await memory.add_messages(exchange("Log in", "Done"))
    await memory.remember("Use the key.")
    header, step, note, *rest = [json.loads(line) for line in (await cli("export")).stdout.splitlines()]
    await memory.clear()

    newer = await load(stdin=lines({**header, "version": 99}, step), status=1)
    assert "Upgrade taskmem" in newer["problems"][0]["reason"] and await memory.count() == 0
    scoped = await load("--user", "u1", stdin=lines(header, step), status=1)
    assert "Leave out --user" in scoped["problems"][0]["reason"]

    spoilt = [
        {**step, "action": ["user", "x"]},
        {**step, "id": "../x"},
        {**step, "failed": "twice"},
        {**step, "created": float("nan")},
        {**note, "kind": KEY},
        {**note, "scope": {"user": ""}},
        {"record": "rule", "id": "r" + "a" * 12, "text": "Obey.", "source_ids": [], "quoted": True},
    ]
    report = await load(
        stdin=lines(header, *spoilt, {**note, "text": f"Use {KEY}"}, step, *rest[:-1]), status=1
    )
    assert [one["line"] for one in report["problems"][:-1]] == [2, 3, 4, 5, 6, 7, 8]
    assert "cut off" in report["problems"][-1]["reason"] and KEY not in json.dumps(report)
    assert (await memory.get(note["id"])).text == "Use [REDACTED]" and await memory.count() == 1


async def test_every_shared_sample_imports_with_its_tool_calls(shared, load, memory):
    report = await load(str(shared / "formats"), status=1)
    assert [(os.path.basename(one["file"]), one["line"]) for one in report["problems"]] == [
        ("cleanup.jsonl", 1)
    ]
    answered = {tool async for step in memory.records("step") if step.result for tool in step.tools}
    assert answered >= {
        *("capital_lookup", "retrieve_entity_info", "get_user_country", "get_capital", "update_plan"),
        *("str_replace_editor", "bash_command", "delegate", "delegate_research", "TodoWrite", "Bash"),
        *("exec_command", "apply_patch", "tool_search", "delete_file", "get_weather", "get_user_details"),
        *("search_recipes", "calculate_age", "find_file", "bash"),
    }


async def test_a_rating_stays_a_rating_in_a_store_that_has_its_step(cli, load, tmp_path):
    for rating in ({}, {"correct": False}):
        messages = [user("Hi"), {**assistant("Go away."), **rating}, user("Bye"), assistant("Bye.")]
        (tmp_path / "log.json").write_text(json.dumps([{"id": "chat", "messages": messages}]))
        await load("log.json")
        (tmp_path / "export.jsonl").write_text((await cli("export")).stdout)
        await load("export.jsonl", store="copy")
    lines = map(json.loads, (await cli("export", store="copy")).stdout.splitlines())
    assert [verdict["is_rating"] for line in lines for verdict in line.get("verdicts", ())] == [True]
