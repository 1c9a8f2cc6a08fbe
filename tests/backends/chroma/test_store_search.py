"""A client searches exactly over the vectors it has kept, or through the index, and sees others' changes."""

import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from stores import found, keep, transaction, unit, units

from taskmem import ChromaDB, StoreError
from taskmem._backends.chroma.embedded.engine import LocalEngine
from taskmem._core.storage import transaction as searching
from taskmem._core.storage import view
from taskmem._core.storage.schema import StoredNote


@pytest.fixture
def link(network):
    """The reader's link."""
    return network.link()


@pytest.fixture
def clients(link, chroma_server):
    name = uuid.uuid4().hex
    with (
        closing(ChromaDB(name, url=link.url)) as reader,
        closing(ChromaDB(name, url=chroma_server.url)) as writer,
    ):
        yield reader, writer


@pytest.fixture
def db(place):
    with closing(ChromaDB(**place)) as opened:
        yield opened


@pytest.fixture
def through_the_index(monkeypatch):
    monkeypatch.setattr(searching, "READ_AT_ONCE", 1)
    monkeypatch.setattr(searching, "EXACT_RECORDS", 0)


def fetched(link):
    """The records that were asked for since the last call."""
    filters = [request.body.get("where") or {} for request in link.requests]
    link.requests.clear()
    return [name for where in filters if "of" in where for name in where["of"]["$in"]]


def look_alikes(count, spread):
    """All are nearer to the first than to each other, which leaves some out of reach in Chroma's graph."""
    vectors = [unit(0, 384), *(unit(0, 384) + spread * unit(n, 384) for n in range(1, count))]
    return {f"r{n}": vector / np.linalg.norm(vector) for n, vector in enumerate(vectors)}


def test_every_record_is_found_among_look_alikes(clients):
    reader, writer = clients
    keep(writer, vectors := look_alikes(290, 0.3))
    assert all(found(reader, vectors[name]) == [name] for name in [*vectors][::10])
    assert len(found(reader, vectors["r0"], 290)) == 290


def test_a_reader_follows_the_random_changes_of_another_client(clients):
    (reader, writer), chance, model = clients, random.Random(0), {}
    for turn in range(30):
        change = chance.choice(["add", "add", "delete", "move", "embed"]) if model else "add"
        name = f"r{turn}" if change == "add" else chance.choice(sorted(model))
        user, vector = model.pop(name, ("a", unit(turn)))
        if change == "delete":
            with transaction(writer) as tx:
                tx.delete(StoredNote, [name])
        else:
            user = {"a": "b", "b": "a"}[user] if change == "move" else user
            model[name] = user, unit(turn) if change == "embed" else vector
            keep(writer, {name: model[name][1]}, user)
        for users in chance.sample(["a", "b", "ab"], chance.randint(0, 2)):
            own = {name: vector for name, (user, vector) in model.items() if user in users}
            assert sorted(found(reader, unit(99), 99, users)) == sorted(own)
            assert name not in own or found(reader, own[name], 1, users) == [name]


def test_a_later_search_reads_only_what_is_new_or_removed(clients, link):
    reader, writer = clients
    keep(writer, units(range(100)))
    assert found(reader, unit(99)) == found(reader, unit(99)) == ["r99"]
    keep(writer, units([100]))
    with transaction(writer) as tx:
        tx.delete(StoredNote, ["r7"])
    fetched(link)
    assert found(reader, unit(100)) == ["r100"] and "r7" not in found(reader, unit(7), 3)
    assert fetched(link) == ["r100"]


def test_a_first_search_does_not_read_a_large_scope_and_later_ones_read_it_bit_by_bit(
    network, clients, link, monkeypatch
):
    monkeypatch.setattr(searching, "READ_AT_ONCE", 30)
    reader, writer = clients
    keep(writer, units(range(90)))
    network.pass_time()
    for _ in range(4):
        assert found(reader, unit(5)) == ["r5"] and len(fetched(link)) < 45
    assert found(reader, unit(6)) == ["r6"] and [request.verb for request in link.requests] == ["get"]


def test_a_scope_that_outgrows_the_limit_is_left_to_the_index(clients, link, monkeypatch):
    for module in (searching, view):
        monkeypatch.setattr(module, "EXACT_RECORDS", 10)
    monkeypatch.setattr(searching, "READ_AT_ONCE", 15)
    reader, writer = clients
    for last in range(9, 50, 10):
        keep(writer, units(range(last - 9, last + 1)))
        assert [found(reader, unit(n)) for n in (0, last)] == [["r0"], [f"r{last}"]]
    assert "query" in [request.verb for request in link.requests[-3:]]


def test_threads_that_search_during_writes_miss_and_repeat_nothing(clients):
    reader, writer = clients

    def add_and_find(number):
        keep(writer, units([number, number + 1000]))
        if number % 5 == 0:
            with transaction(writer) as tx:
                tx.delete(StoredNote, [f"r{number + 1000}"])
        return found(reader, unit(number))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(add_and_find, range(20))) == [[f"r{n}"] for n in range(20)]
    assert len(set(found(reader, unit(0), 108))) == 36


def test_a_small_scope_that_lies_idle_is_dropped_and_a_large_one_kept(db, monkeypatch):
    keep(db, units(range(30)))
    keep(db, units([30]), "small")
    found(db, unit(0))
    monkeypatch.setattr(view, "_IDLE_SECONDS", 0)
    monkeypatch.setattr(view, "_SMALL_BYTES", 3000)
    assert found(db, unit(30), users=(None, "small")) == ["r30"]
    with transaction(db, write=False) as tx:
        assert [key for _, key in tx.view.scopes._kept] == ["root"]


def test_caches_stay_bounded_without_changing_results(monkeypatch):
    monkeypatch.setattr(view, "_KEPT_BYTES", 20_000)
    monkeypatch.setattr(view, "_SCOPE_BYTES", 5000)
    db = ChromaDB()
    for n in range(30):
        keep(db, units([n]), f"user{n}")
    assert all(found(db, unit(0), 5, [f"user{n}"]) == [f"r{n}"] for n in [*range(30)] * 2)
    with transaction(db, write=False) as tx:
        assert len(tx.view.scopes._kept) < 10 and len({**tx.view._entries._new, **tx.view._entries._old}) < 20


@pytest.mark.parametrize("vector", [np.full(32, np.nan, np.float32), unit(1, 5000)])
def test_a_refused_vector_leaves_the_store_usable(db, vector):
    keep(db, units([1]))
    with pytest.raises(StoreError, match="finite numbers"):
        keep(db, {"bad": vector})
    assert found(db, unit(1), 5) == ["r1"]


@pytest.mark.parametrize("place", ["embedded", "server"], indirect=True)
def test_in_the_index_equal_vectors_stay_reachable_and_hide_nothing(db, through_the_index):
    keep(db, {f"same{n}": unit(999) for n in range(200)})
    keep(db, units(range(50)))
    equal = sum(name.startswith("same") for name in found(db, unit(999), 250))
    others = sum(found(db, unit(n)) == [f"r{n}"] for n in range(50))
    assert equal >= 197 and others >= 47  # Chroma's index is approximate.


def test_in_the_index_a_scope_finds_its_own_best_among_nearer_strangers(db, through_the_index):
    keep(db, {f"c{n}": unit(0) * 0.99 + unit(n + 500) * 0.1 for n in range(300)}, "crowd")
    keep(db, units(range(1, 10)), "small")
    assert found(db, unit(0), 3, ["nobody"]) == []
    assert found(db, unit(0), 3, ["small"]) == [
        f"r{n}" for n in sorted(range(1, 10), key=lambda n: -unit(n) @ unit(0))[:3]
    ]


def test_the_index_reaches_look_alikes_that_are_all_nearest_to_one(store):
    with store.lock(write=True):
        store.index("test").put(vectors := look_alikes(300, 0.25))
        assert len(store.index("test").missed(vectors)) < 10  # With no nudge, most are.


def test_no_vector_is_indexed_twice(store, monkeypatch):
    """Chroma would redraw the links around it, and lose the records that hang by one."""
    indexed, write = [], LocalEngine.write
    monkeypatch.setattr(LocalEngine, "write", lambda *call: indexed.extend(call[3]) or write(*call))
    with store.lock(write=True):
        for numbers in ([0], [0, 1], [1, 2]):
            store.index("test").put(units(numbers))
    assert indexed == ["r0", "r1", "r2"]


def test_a_new_index_takes_its_first_vectors_once(store, tmp_path):
    def is_flushed_after(numbers):
        with store.lock(write=True):
            store.index("test").put(units(numbers))
        return any(tmp_path.glob("db/*/index_metadata.pickle"))

    # Chroma flushes when it has indexed 128.
    assert [*map(is_flushed_after, (range(100), range(100, 127), [127]))] == [False, False, True]
