"""`list`, `forget` and `export` select by date."""

import json
from datetime import datetime

import anyio
import pytest
from click.testing import CliRunner
from commands import app
from fixtures import exchange, system

from taskmem import ChromaDB, TaskMem
from taskmem.testing import InstantEmbed


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command on a store with a run and a note from each of three days. The runs share a step."""

    async def fill(day):
        store = ChromaDB(persist_directory=tmp_path / "store", embedding=InstantEmbed())
        async with TaskMem(vectorstore=store) as memory:
            history = [system("Be kind."), *exchange("Hello", "Hi."), *exchange(f"Ticket {day}", "Done.")]
            await memory.scoped("ann").add_messages(history, outcome=True, episode_id=f"day-{day}")
            await memory.remember(["Mail is slow.", "Invoice INV-7731 is open.", "Parking is free."][day - 1])

    for day in (1, 2, 3):
        with monkeypatch.context() as patch:
            patch.setattr("time.time", datetime(2026, 3, day, 23, 30).astimezone().timestamp)
            anyio.run(fill, day)
    return lambda *words, store="store": CliRunner().invoke(app, [*words, "--store", str(tmp_path / store)])


def listed(run, *words, **where):
    records = json.loads(run("list", "--json", *words, **where).output)
    return sorted(record.get("text", record["id"]) for record in records)


def test_list_takes_dates_and_times_with_text_and_a_kind(run):
    assert listed(run, "--since", "2026-03-02", "--before", "2026-03-03") == [
        "Invoice INV-7731 is open.",
        "day-2",
    ]
    assert listed(run, "--kind", "episode", "--since", "2026-03-02T23:45") == ["day-3"]
    assert len(listed(run, "--text", "ticket", "--before", "2026-03-03")) == 2
    assert "is no date" in run("list", "--since", "last week").output
    assert "later --before" in run("list", "--since", "2026-03-02", "--before", "2026-03-02").output


def test_forget_asks_first_and_leaves_later_runs_whole(run):
    assert run("forget", "--before", "2026-03-03").exit_code == 2
    assert run("forget", "day-1", "--before", "2026-03-03").exit_code == 2
    assert "Would forget 4 records" in run("forget", "--before", "2026-03-03", "--dry-run").output
    assert "Forgot 4 records" in run("forget", "--before", "2026-03-03", "--yes").output
    assert listed(run, "--since", "2026-01-01") == ["Parking is free.", "day-3"]
    assert len(json.loads(run("show", "day-3", "--json").output)["steps"]) == 2


def test_an_export_of_a_day_has_its_runs_whole_and_nothing_of_other_days(run, tmp_path):
    run("export", file := str(tmp_path / "day.jsonl"), "--since", "2026-03-02", "--before", "2026-03-03")
    assert not any(
        text in (tmp_path / "day.jsonl").read_text() for text in ("Ticket 1", "Ticket 3", "Parking")
    )
    assert run("import", file, store="copy").exit_code == run("check", store="copy").exit_code == 0
    assert listed(run, "--since", "2026-01-01", store="copy") == ["Invoice INV-7731 is open.", "day-2"]
    copied, original = (json.loads(run("show", "day-2", "--json", store=s).output) for s in ("copy", "store"))
    assert copied["messages"] == original["messages"]
