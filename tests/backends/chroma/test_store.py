"""What the Store protocol promises, embedded and on a server."""

import contextlib
import gc
import random
import stat
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from stores import held, rows, store_at, unit

from taskmem import ChromaDB, InputError, StoreError
from taskmem._backends.chroma import rows as chroma
from taskmem._backends.chroma.embedded.engine import LocalEngine
from taskmem._backends.chroma.embedded.folder import Gate
from taskmem._core.storage.rows import Row


def test_a_new_store_is_empty_and_reading_creates_no_collection(store):
    with store.lock(write=False):
        assert (held(store), store.get(["a/0"]), store.rows_of(["a"])) == ([], [], [])
        assert store.index("test").nearest(unit(0), 5) == []
        assert store.layout.engine.find(store.layout.name) is None


def test_rows_come_back_as_they_were_put_however_often(store):
    sizes = [0, 50, 2999, 3000, 48_000]
    put = [Row(f"r{n % 2}/{n}", "note", random.Random(n).randbytes(n), {"scope": "a"}) for n in sizes]
    with store.lock(write=True):
        began = store.clock()
        store.put(put)
        store.put(put[1:])
        store.delete([put.pop().id, "absent/0"])
    store.close()
    with store.lock(write=False):
        assert {row.id: row for row in store.rows_of(["r0", "r1"])} == {row.id: row for row in put}
        assert {*store.written_since(began - 1, 99)} == {row.id for row in put}
        assert store.written_since(store.clock() + 5, 99) == []


def test_filters_hold_past_one_page(store):
    tagged = [
        Row(f"r{n}/0", "note", b"x", {"scope": f"s{n % 2}", "uses": [f"u{n % 20}"]}) for n in range(700)
    ]
    with store.lock(write=True):
        for first in range(0, 700, 300):
            store.put(tagged[first : first + 300])
        for where, expected in (
            ({}, tagged),
            ({"scope": ["s0"]}, tagged[::2]),
            (
                {"scope": ["s1"], "uses": [f"u{n}" for n in range(19)]},
                [r for r in tagged[1::2] if r not in tagged[19::20]],
            ),
            ({"scope": []}, []),
        ):
            assert sorted(store.ids(["note"], where)) == sorted(row.id for row in expected)
        assert (store.ids(["step"], {}), len(store.ids(["note"], {}, 5))) == ([], 5)


def test_a_folders_write_lock_excludes_other_stores(tmp_path):
    def count_up(_):
        with contextlib.closing(store_at(persist_directory=tmp_path)) as store:
            for _ in range(10):
                with store.lock(write=True):
                    store.put(rows([seen := len(held(store))]))
        return seen + 1

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(count_up, range(4))) == 40


def test_calls_need_the_lock(store):
    with pytest.raises(StoreError, match="lock"):
        held(store)


@pytest.mark.parametrize("metadata", [{"owner": "someone else"}, {"taskmem": 1}])
def test_a_foreign_collection_is_refused_untouched(place, metadata):
    host, foreign = store_at(**{**place, "collection_name": "host"}), place.get("collection_name", "docs")
    with host.lock(write=True):
        engine = host.layout.engine
        made = engine.create(foreign, metadata, None)
        engine.write("upsert", made.id, ["a"], [unit(1)], [{"text": "theirs"}])
    host.close()
    for write in (False, True):
        with pytest.raises(StoreError, match=f"'{foreign}'.*something other"):
            store_at(**{**place, "collection_name": foreign}).lock(write=write).__enter__()
    with host.lock(write=False):
        engine = host.layout.engine
        assert engine.find(foreign) == made
        assert [*engine.select(made.id, None, 10)] == ["a"]
        assert engine.get(made.id, ["a"]) == {"a": {"text": "theirs"}}
    host.close()


def test_a_newer_layout_is_refused_untouched(store, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(chroma, "FORMAT", chroma.FORMAT + 1)
        newer.setitem(chroma.LABEL, "taskmem", chroma.FORMAT)
        with store.lock(write=True):
            store.put(rows(range(200)))
    store.close()
    with pytest.raises(StoreError, match=r"newer.*Upgrade"), store.lock(write=True):
        pass
    monkeypatch.setattr(chroma, "FORMAT", chroma.FORMAT + 1)
    with store.lock(write=False):
        assert len(held(store)) == 200


def test_any_collection_name_works_and_keeps_apart(tmp_path):
    names = ["a", "my memory", "my/memory", "客服", "x" * 600, "1.2.3.4", "a..b", "end-", "end.", "\ud800"]
    stores = [store_at(name, tmp_path) for name in names]
    for number, store in enumerate(stores):
        with store.lock(write=True):
            store.put(rows([number]))
    for number, store in enumerate(stores):
        with store.lock(write=False):
            assert held(store) == [f"r{number}"]
        store.close()


def test_a_path_alone_finds_the_only_store_of_a_folder(tmp_path, monkeypatch):
    def opened(name=None, add=()):
        store = store_at(name, tmp_path)
        with store.lock(write=True):
            if add:
                store.put(rows(add))
            ids = held(store)
        store.close()
        return ids

    opened("support", [1])
    assert opened() == ["r1"]
    assert opened("taskmem") == []
    opened("sales", [2])
    with pytest.raises(StoreError, match="sales, support"):
        opened()
    monkeypatch.setenv("TASKMEM_COLLECTION", "sales")
    assert opened() == ["r2"]


def test_folders_are_created_for_their_owner_only(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    store = store_at(persist_directory="~/deep/er/café 100%?#")
    assert not (tmp_path / "deep").exists()
    with store.lock(write=True):
        store.put(rows(range(200)))
    store.close()
    folder = tmp_path / "deep/er/café 100%?#"
    assert list(folder.parent.iterdir()) == [folder]
    for path in [tmp_path / "deep", folder.parent, folder, *folder.iterdir()]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
    with store.lock(write=False):
        assert len(held(store)) == 200
    store.close()


def test_a_new_store_keeps_itself_out_of_git_but_not_what_lies_beside_it(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/app.py").touch()
    for name in "own", "code":
        with contextlib.closing(store_at(persist_directory=tmp_path / name)) as store, store.lock(write=True):
            store.put(rows([1]))
        (tmp_path / name / "policy.json").touch()
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    seen = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], cwd=tmp_path, text=True)
    assert {*seen.split()} == {"code/app.py", "code/policy.json", "own/policy.json"}


def test_a_file_or_a_ruined_database_is_a_clear_error(tmp_path):
    (tmp_path / "chroma.sqlite3").write_text("not a database " * 100)
    for folder in (tmp_path / "chroma.sqlite3", tmp_path):
        with (
            pytest.raises(StoreError, match=str(folder)),
            store_at(persist_directory=folder).lock(write=False),
        ):
            pass
    assert (tmp_path / "chroma.sqlite3").read_text() == "not a database " * 100


@pytest.mark.parametrize(
    "arguments",
    [
        {"collection_name": " "},
        {"persist_directory": ""},
        {"persist_directory": "a\0b"},
        {"persist_directory": 3},
        {"persist_directory": "db", "url": "http://localhost"},
        {"persist_directory": "db", "timeout": float("nan")},
        {"token": "secret"},
        {"top_k": 0},
        {"url": "localhost:8000"},
        {"url": "http://localhost:port?token=secret"},
        {"url": "http://localhost?secret"},
        {"url": "http://localhost", "token": "secret\nline"},
    ],
)
def test_bad_arguments_are_refused_at_once(arguments):
    with pytest.raises(InputError) as refusal:
        ChromaDB(**arguments)
    assert "secret" not in str(refusal.value)


def test_in_memory_stores_are_isolated_outlive_close_and_are_freed():
    def engines():
        gc.collect()
        return sum(type(thing) is LocalEngine for thing in gc.get_objects())

    before, one, other = engines(), store_at(), store_at()
    with one.lock(write=True):
        one.put(rows([1]))
    one.close()
    with one.lock(write=False), other.lock(write=False):
        assert (held(one), held(other)) == (["r1"], [])
    del one, other
    assert engines() <= before


def test_readers_share_the_gate_and_do_not_overtake_a_writer():
    gate, order = Gate(), []

    def enter(name, alone):
        with gate.enter(alone=alone):
            order.append(name)

    with gate.enter(alone=False):
        enter("beside", False)
        threads = [threading.Thread(target=enter, args=pair) for pair in (("writer", True), ("late", False))]
        for waiting, thread in enumerate(threads, 2):
            thread.start()
            while len(gate._line) < waiting:
                time.sleep(0.001)
        assert order == ["beside"]
    for thread in threads:
        thread.join()
    assert order == ["beside", "writer", "late"]
