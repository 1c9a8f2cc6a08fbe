"""A server's client searches exactly, over vectors it has kept, and still sees what others have changed."""

import random
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from servers import ChromaServer
from stores import rows, store_at, unit

from taskmem._backends.chroma import cached, exact
from taskmem._backends.chroma.server.engine import RemoteEngine
from taskmem._core.storage.rows import Row


@pytest.fixture
def clients(chroma_server):
    place = {"collection_name": uuid.uuid4().hex, "url": chroma_server.url}
    with closing(store_at(**place)) as reader, closing(store_at(**place)) as writer:
        yield reader, writer


@pytest.fixture
def fetched(monkeypatch):
    """The ids of the records that have been asked of a server."""
    asked, get = [], RemoteEngine.get
    monkeypatch.setattr(RemoteEngine, "get", lambda *call: asked.extend(call[2]) or get(*call))
    return asked


def put(store, new):
    with store.lock(write=True):
        store.put("steps", new)


def found(store, vector, limit=1, scopes=("root",)):
    with store.lock(write=False):
        return [row.id for row, _ in store.search("steps", vector, scopes, limit)]


def test_every_record_is_found_among_look_alikes(clients):
    reader, writer = clients
    # All are nearer to the first than to each other, which leaves some out of reach in Chroma's graph.
    vectors = [unit(0, 384), *(unit(0, 384) + 0.3 * unit(n, 384) for n in range(1, 290))]
    put(writer, [Row(f"r{n}", b"", {"scope": "root"}, v / np.linalg.norm(v)) for n, v in enumerate(vectors)])
    assert [found(reader, vectors[n]) for n in range(0, 290, 10)] == [[f"r{n}"] for n in range(0, 290, 10)]
    assert len(found(reader, vectors[0], 290)) == 290


def test_a_small_scope_that_lies_idle_is_dropped_and_a_large_one_kept(store, monkeypatch):
    monkeypatch.setattr(exact, "_IDLE_SECONDS", 0)
    monkeypatch.setattr(exact, "_SMALL_BYTES", 4000)
    put(store, [*rows(range(30), "large"), *rows([30], "small")])
    assert found(store, unit(30), scopes=("large", "small")) == ["r30"]
    with store.lock(write=False):
        assert [key for _, key in store.tables()._scopes._kept] == ["large"]


@pytest.mark.parametrize("seed", range(1))
def test_a_reader_follows_the_random_changes_of_another_client(clients, monkeypatch, seed):
    monkeypatch.setattr(RemoteEngine, "id_page", 4)
    (reader, writer), chance, model = clients, random.Random(seed), {}

    def anywhere():
        return unit(chance.getrandbits(32))

    for _ in range(50):
        change = chance.choice(["add", "add", "add", "delete", "move", "embed", "replace", "reindex"])
        id = chance.choice(sorted(model)) if model and change != "add" else f"r{chance.getrandbits(32)}"
        scope, vector = model.get(id) or (chance.choice("ab"), anywhere())
        with writer.lock(write=True):
            if change in ("delete", "replace"):
                writer.delete("steps", [id])
                model.pop(id, None)
            if change == "reindex":
                model = {id: (scope, anywhere()) for id, (scope, _) in model.items()}
                writer.tables().reindex({"steps": {id: held[1] for id, held in model.items()}}, {})
            elif change != "delete":
                scope = {"a": "b", "b": "a"}[scope] if change == "move" else scope
                model[id] = scope, anywhere() if change in ("embed", "replace") else vector
                writer.put("steps", [Row(id, b"", {"scope": scope}, model[id][1])])
        for scopes in chance.sample(["a", "b", "ab"], chance.randint(0, 2)):
            own = {id: vector for id, (scope, vector) in model.items() if scope in scopes}
            assert sorted(found(reader, anywhere(), 99, list(scopes))) == sorted(own)
            if id in own:
                assert found(reader, own[id], 1, list(scopes)) == [id]


def test_a_second_search_reads_only_what_is_new(clients, fetched):
    reader, writer = clients
    put(writer, rows(range(400)))
    assert found(reader, unit(399)) == ["r399"]
    put(writer, [Row("r7", b"judged", {"scope": "root"}), *rows([400]), *rows([401], "other")])
    fetched.clear()
    assert found(reader, unit(7)) == ["r7"]
    assert fetched == ["r400", "r7"]


def test_a_deletion_makes_no_reader_read_its_scope_again(clients, fetched):
    reader, writer = clients
    put(writer, rows(range(40)))
    assert found(reader, unit(7)) == ["r7"]
    with writer.lock(write=True):
        writer.delete("steps", ["r7"])
    fetched.clear()
    assert "r7" not in found(reader, unit(7), 3) and len(fetched) <= 5


def test_a_first_search_does_not_read_a_large_scope_and_later_ones_read_it_bit_by_bit(
    clients, fetched, monkeypatch
):
    monkeypatch.setattr(cached, "READ_AT_ONCE", 30)
    reader, writer = clients
    put(writer, rows(range(90)))
    for _ in range(4):
        fetched.clear()
        assert found(reader, unit(5)) == ["r5"] and len(fetched) < 45
    monkeypatch.delattr(RemoteEngine, "query")
    assert found(reader, unit(6)) == ["r6"]


def test_what_the_index_misses_is_named_and_then_found_by_every_client(clients, monkeypatch):
    monkeypatch.setattr(cached, "EXACT_ROWS", 0)
    reader, writer = clients
    put(writer, rows(range(100)))
    with writer.lock(write=True):  # As if its links were cut: no search for its vector reaches it.
        tables = writer.tables()
        tables.engine.write("update", tables.layout.find("steps").id, ["r5"], [-unit(5)], None)
        assert found(reader, unit(5)) != ["r5"]
        assert writer.missed("steps", writer.ids("steps", {})) == ["r5"]
        writer.mend("steps", ["r5"])
        assert writer.missed("steps", ["r5"]) == []
    assert found(reader, unit(5)) == ["r5"] != found(reader, unit(5), scopes=["other"])


def test_a_scope_that_outgrows_the_limit_is_left_to_the_index(clients, fetched, monkeypatch):
    monkeypatch.setattr(cached, "EXACT_ROWS", 30)
    monkeypatch.setattr(RemoteEngine, "id_page", 8)
    reader, writer = clients
    for last in range(9, 50, 10):
        put(writer, rows(range(last - 9, last + 1)))
        assert [found(reader, unit(n)) for n in (0, last)] == [["r0"], [f"r{last}"]]
    fetched.clear()
    assert found(writer, unit(3)) == ["r3"]
    assert len(fetched) < 10


def test_threads_that_search_during_writes_miss_and_repeat_nothing(clients):
    reader, writer = clients

    def add_and_find(number):
        put(writer, rows([number, number + 1000]))
        if number % 5 == 0:
            with writer.lock(write=True):
                writer.delete("steps", [f"r{number + 1000}"])
        return found(reader, unit(number))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(add_and_find, range(20))) == [[f"r{n}"] for n in range(20)]
    assert len(set(found(reader, unit(0), 108))) == 36


def test_a_damaged_record_hides_no_other(clients):
    reader, writer = clients
    with writer.lock(write=True):
        writer.put("steps", rows(range(3)))
        tables = writer.tables()
        tables.engine.write("update", tables.layout.find("steps").id, ["r2"], None, [{"_0": "AAAA"}])
    assert sorted(found(reader, unit(2), 9)) == ["r0", "r1"]
    put(writer, rows([3]))
    assert sorted(found(reader, unit(2), 9)) == ["r0", "r1", "r3"]


def test_a_reader_follows_changes_made_while_the_server_was_down(tmp_path):
    folder, backup = tmp_path / "db", tmp_path / "backup"
    with closing(store_at(persist_directory=folder)) as direct:
        put(direct, rows(range(3)))
    shutil.copytree(folder, backup)
    with ChromaServer(folder) as server, closing(store_at(url=server.url)) as reader:
        put(reader, rows([3, 4]))
        assert found(reader, unit(3)) == ["r3"]
        server.stop()
        shutil.rmtree(folder)
        shutil.copytree(backup, folder)
        server.start()
        put(reader, rows([5]))
        assert found(reader, unit(5)) == ["r5"]
        server.stop()
        with closing(store_at(persist_directory=folder)) as direct:
            put(direct, [Row("r0", b"", {"scope": "root"}, unit(50))])
        server.start()
        assert found(reader, unit(50)) == ["r0"]
