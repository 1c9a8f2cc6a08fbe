"""`taskmem check` and `taskmem reindex`."""

import asyncio
import contextlib
import json
import runpy
from dataclasses import replace
from unittest.mock import patch

import click
import pytest
from click.testing import CliRunner
from formats import exported
from stores import memory_at, step, store_at, unrecalled

from taskmem import ChromaDB, ModelError, StoreError, TaskMem
from taskmem.testing import InstantEmbed

NAMES = [f"step {n}" for n in range(5)]
pytestmark = pytest.mark.parametrize("place", ["embedded", "server"], indirect=True)


@pytest.fixture
async def where(place, memory):
    """What --store takes for a store of five steps and a note."""
    for name in NAMES:
        await memory.add_messages(step(name), verdict=True)
    await memory.remember("The warehouse closes at noon on Fridays.")
    return str(place.get("persist_directory") or f"{place['url']}?collection={place['collection_name']}")


@click.command()
def program():
    """Runs `python -m taskmem` in this process, with the arguments in `sys.argv`."""
    runpy.run_module("taskmem", run_name="__main__")


async def run(*arguments):
    with patch("sys.argv", ["taskmem", *arguments]):
        return await asyncio.to_thread(CliRunner().invoke, program)


def damage(place, record, *, lose=False):
    """Cut the end off a record's rows, or delete them."""
    with contextlib.closing(store_at(**place)) as store, store.lock(write=True):
        rows = store.rows_of([record])
        store.delete([row.id for row in rows])
        if not lose:
            store.put([replace(row, data=row.data[:-6]) for row in rows])


async def test_check_names_each_fault_with_a_cure_that_works(where, place, memory):
    result = await run("check", "--store", where)
    assert result.exit_code == 0 and result.output.startswith("OK: 5 steps, 1 note, 5 episodes")
    garbled, lost, *_ = [record.id async for record in memory.records("step")]
    (note,) = [record.id async for record in memory.records("note")]
    damage(place, garbled)
    damage(place, note)
    damage(place, lost, lose=True)
    result = await run("check", "--store", where, "--json")
    cures = [fault.partition(": taskmem ")[2].split() for fault in json.loads(result.stdout)["faults"]]
    assert result.exit_code == 1 and cures == [["forget", name] for name in (garbled, note, lost)]
    for cure in cures:
        assert (await run(*cure, "--store", where)).exit_code == 0
    assert (await run("check", "--store", where)).output.startswith("OK: 3 steps, 0 notes, 3 episodes")


@pytest.mark.parametrize("kind", ["step", "episode"])
async def test_every_bulk_reader_names_a_damaged_record_and_goes_on(where, place, tmp_path, kind):
    records = await asyncio.to_thread(exported, where)
    damaged = next(name for name, record in records.items() if record["record"] == kind)
    damage(place, damaged)
    for command in (
        ["export"],
        ["list", "--kind", kind],
        ["stats"],
        ["maintain"],
        ["report", "--out", tmp_path / "a.html"],
    ):
        result = await run(*map(str, command), "--store", where)
        assert result.exit_code == 0 and f"taskmem forget {damaged}" in result.stderr, result.output
    assert (await run("reindex", "--store", where)).exit_code == 0
    assert (await asyncio.to_thread(exported, where)).keys() == records.keys() - {damaged}
    assert (await run("forget", damaged, "--store", where)).exit_code == 0
    assert (await run("check", "--store", where)).exit_code == 0


async def test_an_import_mends_damaged_records(where, place, tmp_path):
    await run("export", backup := str(tmp_path / "backup.jsonl"), "--store", where)
    for name in (records := await asyncio.to_thread(exported, where)):
        damage(place, name)
    assert (await run("import", backup, "--store", where)).exit_code == 0
    assert await asyncio.to_thread(exported, where) == records
    assert (await run("check", "--store", where)).exit_code == 0


@pytest.mark.parametrize("removal", [["forget", "chat"], ["erase", "--yes"]], ids=str)
async def test_a_damaged_step_goes_with_its_run_or_its_user(where, place, memory, removal):
    added = await memory.scoped("ann").add_messages([*step("one"), *step("two")], episode_id="chat")
    damage(place, added.step_ids[0])
    assert (await run(*removal, "--user", "ann", "--store", where)).exit_code == 0
    assert (await run("check", "--store", where)).output.startswith("OK: 5 steps")


async def test_reindex_changes_the_embedder_and_nothing_else(where, memory):
    before = [record async for record in memory.records()]
    result = await run("reindex", "--store", where, "--embedder", "instant:96")
    assert result.output == "Reindexed 6 records with instant:96.\n"
    with pytest.raises(StoreError, match="instant:96, not instant:384"):
        await memory.add_messages(step("late"))
    assert (await run("reindex", "--store", where)).output == result.output
    async with TaskMem(where) as converted:
        assert [record async for record in converted.records()] == before
        assert await unrecalled(converted, NAMES) == []
        assert (await converted.recall("When does the warehouse close on Fridays at noon?")).notes
    assert (await run("check", "--store", where)).exit_code == 0


async def test_reindex_takes_in_steps_added_meanwhile(where, place, memory):
    class Interrupted(InstantEmbed):
        async def embed(self, texts):
            if len(texts) > 1:
                await memory.add_messages(step("meanwhile"))
            return await super().embed(texts)

    store = ChromaDB(**place)
    assert await store.reindex(Interrupted(96)) == 7
    assert await unrecalled(TaskMem(vectorstore=store), [*NAMES, "meanwhile"]) == []


async def test_a_failing_embedder_leaves_the_store_as_it_was(where, place):
    class Failing(InstantEmbed):
        async def embed(self, texts):
            return await super().embed(texts) if len(texts) == 1 else 1 / 0

    with pytest.raises(ModelError):
        await ChromaDB(**place).reindex(Failing(96))
    async with memory_at(where) as memory:
        assert await unrecalled(memory, NAMES) == []


@pytest.mark.parametrize("command", ["check", "reindex"])
async def test_a_newer_or_missing_store_is_refused(where, store, memory, tmp_path, command):
    with store.lock(write=True):
        layout = store.layout
        layout.engine.relabel(layout.root.id, {**layout.root.metadata, "taskmem": 99})
    store.close()
    await memory.aclose()
    result = await run(command, "--store", where)
    assert result.exit_code == 1 and "Upgrade taskmem" in result.output
    result = await run(command, "--store", str(tmp_path / "typo"))
    assert result.exit_code == 1 and "no store" in result.output and not (tmp_path / "typo").exists()
