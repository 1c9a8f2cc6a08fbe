"""Kills, full disks and damaged index files."""

import json
import os
import shutil
import sqlite3
import struct
import subprocess
import sys
from contextlib import closing

import pytest
from paths import ROOT
from stores import checked, found, keep, memory_at, step, taskmem, transaction, unit, units, unrecalled

from taskmem import ChromaDB, TaskMemWarning
from taskmem._core.storage import transaction as searching
from taskmem._core.storage.schema import StoredNote

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs kill -9 and resource limits")

STEPS = 300
DIES_AT = """
    import os, signal
    from importlib import import_module
    from stores import keep, unit, units
    from taskmem import ChromaDB

    folder, module, kind, method, calls, action = sys.argv[1:]
    owner = getattr(import_module(f"taskmem._backends.chroma.{module}"), kind)
    real, left = getattr(owner, method), iter(range(int(calls)))

    def fatal(*arguments, **options):
        if next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments, **options)

    setattr(owner, method, fatal)
    db = ChromaDB(persist_directory=folder)
    with db._store.lock(write=True):
        db._store.index("test").nearest(unit(0), 1)
    if action == "add":
        keep(db, units(range(1000, 1200)))
"""


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    with closing(ChromaDB(persist_directory=(folder := tmp_path_factory.mktemp("filled")))) as db:
        keep(db, units(range(STEPS)))
    return folder


@pytest.fixture
def folder(filled, tmp_path, monkeypatch):
    """A copy of a store whose index has been flushed. Searches go through that index, not around it."""
    monkeypatch.setattr(searching, "READ_AT_ONCE", 1)
    monkeypatch.setattr(searching, "EXACT_RECORDS", 0)
    return shutil.copytree(filled, tmp_path / "db")


def index_of(folder, pick=max):
    """The folder of the vectors' index or, with `min`, that of the rows' unused one."""
    headers = folder.glob("*/header.bin")
    return pick(headers, key=lambda file: struct.unpack_from("=Q", file.read_bytes(), 28)).parent


def reopen(folder):
    """Asserts that every record is there and in the index, and says if that took a rebuild."""
    with closing(ChromaDB(persist_directory=folder)) as db:
        assert all(found(db, unit(n)) == [f"r{n}"] for n in range(0, STEPS, 7))
        with transaction(db) as tx:
            assert {*tx.ids(StoredNote, {})} >= units(range(STEPS)).keys()
            return bool(db._store.layout.engine.rebuilt)


@pytest.mark.parametrize("name", ["index_metadata.pickle", "header.bin", "data_level0.bin", "link_lists.bin"])
@pytest.mark.parametrize("harm", ["truncated", "overwritten", "deleted"])
def test_a_damaged_index_file_is_rebuilt_once(folder, name, harm):
    file = index_of(folder) / name
    data = file.read_bytes()
    file.unlink()
    if harm != "deleted":
        file.write_bytes(data[: len(data) // 2].ljust(len(data) if harm == "overwritten" else 0, b"\xff"))
    assert [reopen(folder), reopen(folder)] == [True, False]


def test_a_damaged_index_of_the_rows_is_rebuilt_too(folder):
    (index_of(folder, min) / "index_metadata.pickle").write_bytes(b"")
    assert [reopen(folder), reopen(folder)] == [True, False]


def test_a_missing_or_stale_index_is_rebuilt(folder, filled):
    with closing(ChromaDB(persist_directory=folder)) as db:
        keep(db, units(range(1000, 1200)))
    shutil.copytree(index_of(filled), index_of(folder), dirs_exist_ok=True)
    assert reopen(folder)
    shutil.rmtree(index_of(folder))
    assert reopen(folder)
    (folder / "taskmem.seal").write_text("[")
    assert reopen(folder)


def test_damage_that_keeps_size_and_time_is_found_by_chroma_and_rebuilt(folder):
    file = index_of(folder) / "index_metadata.pickle"
    before = file.stat()
    file.write_bytes(bytes(before.st_size))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert reopen(folder)


def test_a_copy_with_new_file_times_needs_no_rebuild(folder):
    for file in index_of(folder).iterdir():
        file.touch()
    assert not reopen(folder)


@pytest.mark.parametrize(
    ("where", "rebuilds"),
    [("embedded.seal Seal _record 0", True), ("embedded.engine LocalEngine write 1", False)],
)
def test_a_kill_costs_a_rebuild_only_if_a_flush_was_not_sealed(folder, spawn, where, rebuilds):
    assert spawn(DIES_AT, folder, *where.split(), "add").wait(60) == -9
    assert reopen(folder) == rebuilds


def test_a_rebuild_that_is_killed_starts_again(folder, spawn):
    (index_of(folder) / "index_metadata.pickle").write_bytes(b"")
    for writes in (0, 1):
        assert (
            spawn(DIES_AT, folder, "embedded.engine", "LocalEngine", "write", writes, "open").wait(60) == -9
        )
    assert reopen(folder)


def test_a_rebuild_keeps_records_among_many_equal_ones_reachable(folder):
    with closing(ChromaDB(persist_directory=folder)) as db:
        keep(db, {f"same{n}": unit(999) for n in range(240)})
    (index_of(folder) / "index_metadata.pickle").unlink()
    with closing(ChromaDB(persist_directory=folder)) as db:
        assert sum(found(db, unit(n)) == [f"r{n}"] for n in range(20)) >= 17  # The index is approximate.


def test_after_a_full_disk_the_same_process_carries_on(folder, spawn):
    filling = """
        import os, resource
        from stores import found, keep, unit, units
        from taskmem import ChromaDB, StoreError

        db = ChromaDB(persist_directory=sys.argv[1])
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        room = os.path.getsize(sys.argv[1] + "/chroma.sqlite3") + 20_000
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, unlimited[1]))
        try:
            for first in range(1000, 9000, 10):
                keep(db, units(range(first, first + 10)))
        except StoreError as error:
            print("disk has room" in str(error))
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        keep(db, units(range(first, first + 10)))
        print(found(db, unit(first)) == [f"r{first}"])
    """
    assert spawn(filling, folder).communicate(timeout=120)[0].split() == ["True", "True"]
    reopen(folder)


async def test_a_damaged_record_is_named_skipped_and_can_be_forgotten(tmp_path):
    async with memory_at(folder := tmp_path / "db") as memory:
        first, *others = [(await memory.add_messages(step(f"n{n}"))).step_ids[0] for n in range(10)]
    with closing(sqlite3.connect(folder / "chroma.sqlite3")) as database, database:
        cut = "UPDATE embedding_metadata SET string_value = substr(string_value, 9) WHERE key = 'data0'"
        its_rows = "SELECT id FROM embeddings WHERE embedding_id LIKE ?"
        assert database.execute(f"{cut} AND id IN ({its_rows})", [f"{first}/%"]).rowcount
    exported = taskmem("export", backup := tmp_path / "backup.jsonl", "--store", folder)
    assert f"taskmem forget {first}" in exported.stderr
    assert all(name in backup.read_text() for name in others)
    with pytest.warns(TaskMemWarning, match=first):
        async with memory_at(folder) as memory:
            assert [each.id async for each in memory.records()] == others
            assert await unrecalled(memory, ["n1"]) == []
    assert first in checked(folder)["faults"][0]
    assert taskmem("forget", first, "--store", folder).returncode == 0
    assert checked(folder)["faults"] == []


def test_one_round_of_each_real_crash_loses_no_acknowledged_step(tmp_path):
    benchmark = ROOT / "benchmarks" / "crashes.py"
    subprocess.run(
        [sys.executable, benchmark, "--rounds", "6", "--json", tmp_path / "out"], check=True, timeout=600
    )
    tally = json.loads((tmp_path / "out").read_text())
    assert tally["flush"]["acknowledged"] > 0
    assert [(counts["rounds"], counts["lost"], counts["faults"]) for counts in tally.values()] == [
        (1, 0, 0)
    ] * 6
