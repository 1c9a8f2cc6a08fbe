"""Real processes that share one folder."""

import asyncio
import json
import os
import shutil

import anyio
import pytest
from stores import checked, found, held, keep, memory_at, rows, step, store_at, unit, units, unrecalled

from taskmem import ChromaDB, StoreError
from taskmem._backends.chroma.embedded.folder import Folder
from taskmem._backends.chroma.rows import ChromaStore

WRITER = """
    import asyncio
    from stores import memory_at, step

    async def main(where, name, count):
        async with memory_at(where, timeout=300) as memory:
            await memory.count()
            print("ready", flush=True)
            input()
            for first in range(0, int(count), 40):
                burst = [message for n in range(first, first + 40) for message in step(f"{name}-{n}")]
                await memory.add_messages(burst)

    asyncio.run(main(*sys.argv[1:]))
"""
HOLDER = """
    from stores import held, rows, store_at

    store = store_at(persist_directory=sys.argv[1])
    with store.lock(write=True):
        store.put(rows([1]))
        print("holding", flush=True)
        input()
    print("idle", flush=True)
    input()
    with store.lock(write=False):
        print(*held(store), flush=True)
"""


def tell(process):
    process.stdin.write("\n")
    process.stdin.flush()
    return process.stdout.readline().strip()


async def test_four_writers_in_bursts_lose_no_step(tmp_path, spawn):
    writers = [spawn(WRITER, tmp_path, name, 160) for name in "abcd"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write("\n")
        writer.stdin.flush()
    assert [writer.wait(600) for writer in writers] == [0] * 4
    report = checked(tmp_path)
    assert (report["steps"], report["rebuilt"], report["faults"]) == (640, [], [])
    async with memory_at(tmp_path) as memory:
        assert await unrecalled(memory, [f"{name}-{n}" for name in "abcd" for n in range(0, 160, 40)]) == []


def test_a_long_wait_names_the_holder_and_an_idle_holder_hands_over(tmp_path, spawn):
    holder = spawn(HOLDER, tmp_path)
    assert holder.stdout.readline() == "holding\n"
    with pytest.raises(StoreError, match=rf"process {holder.pid} .*taskmem serve"):
        store_at(persist_directory=tmp_path, timeout=0.2).lock(write=False).__enter__()
    assert tell(holder) == "idle"
    store = store_at(persist_directory=tmp_path)
    with store.lock(write=True):
        assert held(store) == ["r1"]
        store.put(rows([2]))
    assert tell(holder) == "r1 r2"
    store.close()


async def test_waiting_for_a_holder_can_be_cancelled_and_takes_none_of_the_applications_threads(
    tmp_path, spawn
):
    holder = spawn(HOLDER, tmp_path)
    holder.stdout.readline()
    async with memory_at(tmp_path, timeout=300) as memory:
        waiting = asyncio.gather(*(memory.count() for _ in range(50)))
        with anyio.move_on_after(0.2) as patience:
            await memory.count()
        assert patience.cancelled_caught
        assert await anyio.to_thread.run_sync(tell, holder) == "idle"
        assert await waiting == [0] * 50


def test_after_a_handover_a_search_reads_only_the_new_vectors(tmp_path, monkeypatch):
    one, other = ChromaDB(persist_directory=tmp_path), ChromaDB(persist_directory=tmp_path)
    other._store.folder = Folder(tmp_path)  # It takes turns as another process would.
    keep(one, units(range(30)))
    found(one, unit(0))
    keep(other, units([31]))
    found(one, unit(0))
    keep(other, units([30]))
    read, rows_of = [], ChromaStore.rows_of
    monkeypatch.setattr(ChromaStore, "rows_of", lambda *call: read.extend(call[1]) or rows_of(*call))
    assert found(one, unit(30)) == read == ["r30"]
    one.close()


def test_a_holder_that_never_rests_hands_over_too(tmp_path, spawn):
    busy = """
        from stores import rows, store_at

        store = store_at(persist_directory=sys.argv[1])
        for n in range(10**6):
            with store.lock(write=True):
                store.put(rows([n % 5]))
            if not n:
                print(flush=True)
    """
    holder = spawn(busy, tmp_path)
    holder.stdout.readline()
    store = store_at(persist_directory=tmp_path)
    for _ in range(3):
        with store.lock(write=False):
            assert held(store)
        store.close()
    assert holder.poll() is None


def test_a_dead_holders_lock_frees_itself(tmp_path, spawn):
    holder = spawn(HOLDER, tmp_path)
    holder.stdout.readline()
    holder.kill()
    store = store_at(persist_directory=tmp_path)
    with store.lock(write=False):
        assert held(store) == ["r1"]
    store.close()


def test_a_lone_process_opens_once_whatever_it_calls_the_folder(tmp_path, monkeypatch, symlinks):
    (tmp_path / "db").mkdir()
    (tmp_path / "link").symlink_to("db")
    monkeypatch.chdir(tmp_path)
    stores = [store_at(persist_directory=alias) for alias in (tmp_path / "db", "db/", "link", "./db/../db")]
    monkeypatch.chdir("/")
    engines = []
    for number, store in enumerate(stores):
        with store.lock(write=True):
            store.put(rows([number]))
            assert len(held(store)) == number + 1
            engines.append(store.layout.engine)
    assert all(engine is engines[0] for engine in engines)
    for store in stores:
        store.close()


def test_a_folder_removed_under_its_holder_starts_anew(tmp_path):
    store = store_at(persist_directory=tmp_path / "db")
    for number in range(2):
        with store.lock(write=True):
            store.put(rows([number]))
            assert held(store) == [f"r{number}"]
        shutil.rmtree(tmp_path / "db")
    store.close()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("place", ["embedded", "server"], indirect=True)
def test_forked_children_use_their_parents_store(place, spawn):
    forking = """
        import json, os, signal
        from stores import held, rows, store_at
        from taskmem import StoreError

        store, private = store_at(**json.loads(sys.argv[1])), store_at()
        for opened in store, private:
            with opened.lock(write=True):
                opened.put(rows(range(40)))
        children = []
        for first in 100, 200:
            if not (child := os.fork()):
                signal.alarm(60)
                with store.lock(write=True):
                    store.put(rows(range(first, first + 100)))
                try:
                    private.lock(write=False).__enter__()
                except StoreError as error:
                    del private, opened
                    sys.exit("fork" not in str(error))
                sys.exit(2)
            children.append(child)
        print(*(os.waitpid(child, 0)[1] for child in children))
        with store.lock(write=False):
            print(len(held(store)))
    """
    parent = spawn(forking, json.dumps(place, default=str))
    assert parent.communicate(timeout=120)[0].split() == ["0", "0", "240"]


@pytest.mark.parametrize("place", ["embedded", "server"], indirect=True)
async def test_a_cancelled_add_is_stored_whole_or_not_at_all(memory):
    await memory.add_messages(step("first"))
    for n in range(8):
        history = [message for turn in range(20) for message in step(f"{n}-{turn}")]
        adding = asyncio.ensure_future(memory.add_messages(history, episode_id=f"run {n}"))
        await asyncio.sleep(n * n * 0.002)
        adding.cancel()
        await asyncio.gather(adding, return_exceptions=True)
    await memory.add_messages(step("last"))  # Writes are committed in order, so all the others have settled.
    episodes = [episode async for episode in memory.records("episode")]
    assert sorted(len(episode.steps) for episode in episodes) == [1, 1] + [20] * (len(episodes) - 2)
    assert await memory.count() == sum(len(episode.steps) for episode in episodes)
