"""What Chroma does that the store depends on or works around. A new version has to pass these first."""

import contextlib
import os
import sqlite3
import struct
import subprocess
import sys

import pytest
from stores import rows, store_at, unit

from taskmem import StoreError
from taskmem._backends.chroma.embedded.engine import LocalEngine
from taskmem._backends.chroma.engine import IndexDamageError


def started(folder=None):
    engine = LocalEngine(folder and str(folder))
    hnsw = {"space": "ip", "sync_threshold": 10}
    return engine, (engine.create("facts", {"old": 1}, hnsw) or engine.find("facts")).id


def add(engine, collection, numbers):
    engine.write("upsert", collection, [f"r{n}" for n in numbers], [unit(n) for n in numbers], None)


def query(folder, sql):
    with contextlib.closing(sqlite3.connect(folder / "chroma.sqlite3")) as database:
        return database.execute(sql).fetchall()


def test_metadata_is_merged_none_removes_a_key_and_update_creates_nothing():
    engine, collection = started()
    engine.write("upsert", collection, ["a"], [unit(1)], [{"x": "1", "y": "2"}])
    engine.write("update", collection, ["a", "b"], None, [{"y": None, "z": "3"}, {"z": "3"}])
    engine.write("upsert", collection, ["a"], [unit(2)], None)
    assert engine.get(collection, ["a", "b"]) == {"a": {"x": "1", "z": "3"}}


def test_ids_come_in_the_order_of_first_insertion():
    engine, collection = started()
    add(engine, collection, [3, 1, 2])
    add(engine, collection, [3, 0])
    assert [*engine.select(collection, None, 3, 1)] == ["r1", "r2", "r0"]


def test_a_collection_keeps_the_dimension_of_its_first_vector():
    engine, collection = started()
    add(engine, collection, [1])
    with pytest.raises(StoreError, match="dimension"):
        engine.write("upsert", collection, ["a"], [unit(1, 8)], None)


def test_the_log_holds_every_vector_until_the_first_flush_and_the_id_map_marks_a_flush(tmp_path):
    engine, collection = started(tmp_path)
    watermark = "SELECT seq_id FROM max_seq_id JOIN segments ON id = segment_id WHERE scope = 'VECTOR'"
    add(engine, collection, range(9))
    assert not list(tmp_path.glob("*/index_metadata.pickle")) and not query(tmp_path, watermark)
    assert query(tmp_path, "SELECT count(vector) FROM embeddings_queue") == [(9,)]
    add(engine, collection, range(9, 12))
    (id_map,) = tmp_path.glob("*/index_metadata.pickle")
    assert query(tmp_path, watermark) == [(12,)]
    count, size = struct.unpack_from("=QQ", (id_map.parent / "header.bin").read_bytes(), 20)
    assert count == 12 and size > 32 * 4


@pytest.mark.parametrize("read_first", [False, True])
def test_a_first_read_that_follows_writes_has_them_indexed_again(tmp_path, read_first):
    engine, collection = started(tmp_path)
    if read_first:
        engine.get(collection, ["-"])
    add(engine, collection, range(6))
    engine.get(collection, ["-"])
    add(engine, collection, [6])
    flushed = bool(list(tmp_path.glob("*/index_metadata.pickle")))  # It flushes after indexing ten.
    assert flushed != read_first


def test_a_torn_id_map_fails_even_get(tmp_path):
    engine, collection = started(tmp_path)
    add(engine, collection, range(12))
    engine.close()
    next(tmp_path.glob("*/index_metadata.pickle")).write_bytes(b"\x80")
    engine, collection = started(tmp_path)
    with pytest.raises(IndexDamageError):
        engine.get(collection, ["r1"])


def test_a_second_engine_on_a_folder_does_not_see_the_firsts_vectors(tmp_path):
    (one, collection), (other, _) = started(tmp_path), started(tmp_path)
    add(one, collection, range(12))
    other.query(collection, [unit(0)], 1)
    add(one, collection, range(12, 40))
    assert "r30" not in other.query(collection, [unit(30)], 1)[0]


def test_a_write_holds_the_gil(spawn):
    ticking = """
        import threading, time
        from test_chroma_facts import started, unit

        engine, collection = started()
        batch, ticks = [unit(n) for n in range(2000)], []

        def tick():
            while True:
                ticks.append(time.sleep(0.001))

        threading.Thread(target=tick, daemon=True).start()
        sys.setswitchinterval(100)
        before = len(ticks)
        engine.write("upsert", collection, [str(n) for n in range(2000)], batch, None)
        print(len(ticks) - before)
    """
    assert int(spawn(ticking).communicate(timeout=60)[0]) < 5


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_even_a_new_engine_hangs_after_fork(spawn):
    forking = """
        import os, signal
        from test_chroma_facts import add, started
        from taskmem._backends.chroma.embedded import engine

        parents = started()
        add(*parents, range(5))
        if not os.fork():
            signal.alarm(1)
            engine._is_forked = False
            add(*started(), range(5))
            os._exit(0)
        print(os.wait()[1] == signal.SIGALRM)
    """
    assert spawn(forking).communicate(timeout=60)[0] == "True\n"


def test_our_statistics_name_indexes_that_exist(tmp_path):
    store = store_at(persist_directory=tmp_path)
    with store.lock(write=True):
        store.put(rows([1]))
    store.close()
    assert query(tmp_path, "SELECT count(*) FROM sqlite_stat1 JOIN sqlite_master ON idx = name") == [(6,)]
    assert query(tmp_path, "PRAGMA page_size") == [(1024,)]


def test_a_folder_needs_no_chromadb_package_yet_that_can_read_it(tmp_path):
    script = """if True:
        import sys
        from taskmem import ChromaDB
        from taskmem._core.storage.rows import Row

        store = ChromaDB(persist_directory=sys.argv[1])._store
        with store.lock(write=True):
            store.put([Row("a/0", "note")])
        store.close()
        assert "chromadb" not in sys.modules
        import chromadb

        client = chromadb.PersistentClient(sys.argv[1], chromadb.Settings(anonymized_telemetry=False))
        assert client.get_collection("taskmem").get()["ids"] == ["a/0"]
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=120)
