"""The migration of stores that releases 0.1.0 and 0.2.0 wrote: in folders, on servers, and interrupted."""

import asyncio
import contextlib
import itertools
import json
import shutil
import sqlite3

import pytest
from faults import failing
from format_1.write_languages import CARD, REQUESTS
from format_2.write_journal import LONG, SECRET
from formats import exported, left_in, run, unpack, values_in
from network import Network
from servers import ChromaServer
from stores import checked

from taskmem import ChromaDB, StoreError, TaskMem, TaskMemWarning, Verdict
from taskmem.testing import InstantEmbed

pytestmark = pytest.mark.filterwarnings("ignore:The embedder cannot read this language")


def sql(folder, statement, *values):
    with contextlib.closing(sqlite3.connect(folder / "chroma.sqlite3")) as database, database:
        return database.execute(statement, values).fetchall()


def stated_format(folder):
    return sql(folder, "SELECT max(int_value) FROM collection_metadata WHERE key = 'taskmem'")[0][0]


def collections(folder):
    return [name for (name,) in sql(folder, "SELECT name FROM collections") if ".index." not in name]


@pytest.mark.parametrize("source", ["folder", "export"])
async def test_unfolded_writes_are_kept_and_a_secret_leaves_its_whole_run(tmp_path, source):
    folder = unpack("format_2/journal", tmp_path)
    if source == "export":
        folder = tmp_path / "imported"
        await asyncio.to_thread(run, "import", tmp_path / "export.jsonl", "--store", folder)
    async with TaskMem(folder) as memory:
        ann = memory.scoped("ann")
        bell = await ann.episode("bell")
        assert [each.comment for each in bell.steps[0].verdicts] == ["Oil will not help.", "It did help."]
        assert bell.outcome == Verdict(score=4, out_of=5)
        assert [(await ann.episode(name)).messages[0].content for name in ("long", "longer")] == [LONG] * 2
        assert [note.text for note in (await ann.recall("ZX-40417")).notes] == [
            "Order ZX-40417 ships by sea."
        ]
        assert (await ann.episode("login")).messages[0].content == "I cannot log in with [REDACTED] today."
    then = (tmp_path / "export.jsonl").read_text(encoding="utf-8")
    now = await asyncio.to_thread(exported, folder)
    assert now.keys() == {json.loads(line)["id"] for line in then.splitlines()[1:-1] if '"scale"' not in line}
    assert SECRET in then and SECRET not in str(now)


async def test_card_numbers_leave_the_bytes_and_other_languages_are_found(tmp_path):
    folder = unpack("format_1/languages", tmp_path)
    before = values_in(folder)
    async with TaskMem(folder) as memory:
        for request, reply in REQUESTS.items():
            recall = await memory.scoped("ann").recall(request)
            assert recall.steps[0].action == reply
        assert "[REDACTED]" in recall.text and CARD not in str([each async for each in memory.records()])
    assert not left_in(folder, before) and collections(folder) == ["taskmem"]
    assert checked(folder).items() >= {"ok": True, "steps": 4, "notes": 1, "outdated": False}.items()


async def test_an_embedder_that_may_be_a_service_is_not_called_and_check_asks_for_a_reindex(tmp_path):
    class Service:
        model = "sentence-transformers/all-MiniLM-L6-v2"

        async def embed(self, texts):
            pytest.fail("The migration called it.")

    folder = unpack("format_1/languages", tmp_path)
    async with TaskMem(vectorstore=ChromaDB(persist_directory=folder, embedding=Service())) as memory:
        assert await memory.count() == 4
    for expected in True, False:
        assert ("taskmem reindex" in await asyncio.to_thread(run, "check", "--store", folder)) == expected
        await asyncio.to_thread(run, "reindex", "--store", folder, "--embedder", "instant:32")


@pytest.mark.parametrize("name", ["format_1/store", "format_2/journal"])
async def test_a_migration_that_fails_at_any_write_ends_as_if_it_ran_once(tmp_path, name):
    whole = unpack(name, tmp_path)
    before = values_in(whole)
    expected = await asyncio.to_thread(exported, whole)
    for after in itertools.count():
        folder = unpack(name, tmp_path / str(after))
        with failing(after, lands=after % 2) as failed, contextlib.suppress(StoreError):
            async with TaskMem(folder) as memory:
                await memory.count()
        if not failed:
            break
        assert stated_format(folder) == (3 if after else 1)  # Earlier releases refuse it from then on.
        assert await asyncio.to_thread(exported, folder) == expected
        assert not left_in(folder, before) and collections(folder) == ["taskmem"]
    assert after > 10


@pytest.mark.parametrize("name", ["format_1/store", "format_2/store", "format_2/journal"])
async def test_several_clients_migrate_at_once_on_a_server_that_keeps_no_order(tmp_path, name):
    folder = unpack(name, tmp_path)
    before, alone = values_in(folder), shutil.copytree(folder, tmp_path / "alone")
    expected = await asyncio.to_thread(exported, alone)

    async def count():
        async with TaskMem(network.link().url) as memory:
            return await memory.count()

    with ChromaServer(folder) as server, contextlib.closing(Network(server.url)) as network:
        counts = await asyncio.gather(*(count() for _ in range(4)))
        assert await asyncio.to_thread(exported, server.url) == expected
    assert not network.refused
    assert counts == [sum(each["record"] == "step" for each in expected.values())] * 4
    assert not left_in(folder, before) and collections(folder) == ["taskmem"]


async def test_a_damaged_old_record_is_named_and_can_be_forgotten(tmp_path):
    folder = unpack("format_2/store", tmp_path)
    ((row, name),) = sql(
        folder, "SELECT id, embedding_id FROM embeddings WHERE embedding_id LIKE 'n%' LIMIT 1"
    )
    sql(folder, "UPDATE embedding_metadata SET string_value = 'AAAA' WHERE id = ? AND key = '_0'", row)
    async with TaskMem(folder) as memory:
        with pytest.warns(TaskMemWarning, match=f"taskmem forget {name}"):
            assert len([note async for note in memory.records("note")]) == 2
        await memory.forget(name)
    assert checked(folder).items() >= {"ok": True, "steps": 6, "notes": 2}.items()


@pytest.mark.parametrize("obstacle", ["read_only", "embedder"])
async def test_a_store_that_is_refused_stays_in_its_format(tmp_path, obstacle):
    folder = unpack("format_2/journal", tmp_path)
    before = values_in(folder)[0], collections(folder)
    store = ChromaDB(persist_directory=folder, embedding=InstantEmbed(8) if obstacle == "embedder" else None)
    async with TaskMem(vectorstore=store, read_only=obstacle == "read_only") as memory:
        with pytest.raises(StoreError, match=r"taskmem (check|reindex)"):
            await memory.count()
    assert (values_in(folder)[0], collections(folder)) == before
    assert stated_format(folder) == 1
