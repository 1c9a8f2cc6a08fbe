"""Kills, full disks and damaged index files."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from paths import ROOT
from stores import rows, store_at, unit
from taskmem._backends.chroma.verify import verify

from taskmem import StoreError
from taskmem._backends.chroma import cached

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs kill -9 and resource limits")

STEPS = 300
DIES_AT = """
    import os, signal
    from importlib import import_module
    from stores import rows, store_at, unit

    folder, module, kind, method, calls, action = sys.argv[1:]
    owner = getattr(import_module(f"taskmem._backends.chroma.{module}"), kind)
    real, left = getattr(owner, method), iter(range(int(calls)))

    def fatal(*arguments, **options):
        if next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments, **options)

    setattr(owner, method, fatal)
    store = store_at(persist_directory=folder)
    with store.lock(write=True):
        if action == "add":
            store.put("steps", rows(range(1000, 1200)))
        if action == "reindex":
            store.tables().reindex({"steps": {f"r{n}": unit(n, 8) for n in range(300)}}, {"new": True})
"""


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    store = store_at(persist_directory=(folder := tmp_path_factory.mktemp("filled")))
    with store.lock(write=True):
        store.put("steps", rows(range(STEPS)))
    store.close()
    return folder


@pytest.fixture
def folder(filled, tmp_path, monkeypatch):
    """A copy of a store whose index has been flushed. Searches go through that index, not around it."""
    monkeypatch.setattr(cached, "EXACT_ROWS", 0)
    return shutil.copytree(filled, tmp_path / "db")


def index_of(folder):
    return next(folder.glob("*/index_metadata.pickle")).parent


def reopen(folder, dimension=32):
    """Asserts that every step is there, in order and in the index, and says if that took a rebuild."""
    store = store_at(persist_directory=folder)
    with store.lock(write=True):
        assert store.ids("steps", {})[:STEPS] == [f"r{n}" for n in range(STEPS)]
        for n in range(0, STEPS, 7):
            assert store.search("steps", unit(n, dimension), ["root"], 1)[0][0].id == f"r{n}"
        findings = verify(store.tables())
    store.close()
    assert findings.faults == []
    return bool(findings.rebuilt)


@pytest.mark.parametrize("name", ["index_metadata.pickle", "header.bin", "data_level0.bin", "link_lists.bin"])
@pytest.mark.parametrize("harm", ["truncated", "overwritten", "deleted"])
def test_a_damaged_index_file_is_rebuilt_once(folder, name, harm):
    file = index_of(folder) / name
    data = file.read_bytes()
    file.unlink()
    if harm != "deleted":
        file.write_bytes(data[: len(data) // 2].ljust(len(data) if harm == "overwritten" else 0, b"\xff"))
    assert [reopen(folder), reopen(folder)] == [True, False]


def test_a_missing_or_stale_index_is_rebuilt(folder, filled):
    store = store_at(persist_directory=folder)
    with store.lock(write=True):
        store.put("steps", rows(range(1000, 1200)))
    store.close()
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


@pytest.mark.parametrize(
    ("method", "calls", "dimension"), [("write", 10, 32), ("relabel", 0, 32), ("drop", 0, 8)]
)
def test_a_killed_reindex_leaves_the_old_index_or_the_new(folder, spawn, method, calls, dimension):
    assert spawn(DIES_AT, folder, "embedded.engine", "LocalEngine", method, calls, "reindex").wait(60) == -9
    reopen(folder, dimension)
    store = store_at(persist_directory=folder)
    with store.lock(write=True):
        assert store.manifest() == ({"new": True} if dimension == 8 else {})
        store.tables().reindex({"steps": {f"r{n}": unit(n, 16) for n in range(STEPS)}}, {})
        assert len(store.tables().engine.collections()) == len(list(folder.glob("*-*/"))) == 2
    store.close()
    assert not reopen(folder, 16)


def test_after_a_full_disk_the_same_process_carries_on(folder, spawn):
    filling = """
        import os, resource
        from stores import store_at, rows
        from taskmem import StoreError

        store = store_at(persist_directory=sys.argv[1])
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        room = os.path.getsize(sys.argv[1] + "/chroma.sqlite3") + 20_000
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, unlimited[1]))
        try:
            for first in range(1000, 9000, 10):
                with store.lock(write=True):
                    store.put("steps", rows(range(first, first + 10)))
        except StoreError as error:
            print("disk has room" in str(error))
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        with store.lock(write=True):
            store.put("steps", rows(range(first, first + 10)))
            print(len(store.ids("steps", {})) == 300 + first + 10 - 1000)
    """
    assert spawn(filling, folder).communicate(timeout=120)[0].split() == ["True", "True"]
    reopen(folder)


def test_a_damaged_record_is_named_and_spoils_nothing_else(folder):
    store = store_at(persist_directory=folder)
    with store.lock(write=True):
        tables = store.tables()
        tables.engine.write("update", tables.layout.find("steps").id, ["r5"], None, [{"_0": "AAAA"}])
    store.close()
    shutil.rmtree(index_of(folder))
    with store.lock(write=True):
        assert verify(store.tables()).faults == ["Record r5 in the steps is damaged."]
        with pytest.raises(StoreError, match=r"r5.*taskmem check"):
            store.get("steps", ["r5"])
        assert store.search("steps", unit(6), ["root"], STEPS)[0][0].id == "r6"
        store.delete("steps", ["r5"])
        assert verify(store.tables()).faults == []
    store.close()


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
