"""Stores in a folder and on a real Chroma server, and the processes that write to them."""

import json
import random
import subprocess
import sys
import textwrap
import uuid
from contextlib import contextmanager

import numpy as np
import pytest
from network import Link
from paths import ROOT
from servers import ChromaServer

from taskmem import ChromaDB, Policy, TaskMem
from taskmem._core.model.scope import Scope
from taskmem._core.storage.commit import commit
from taskmem._core.storage.rows import Row, record_of
from taskmem._core.storage.schema import StoredNote
from taskmem._core.storage.transaction import Transaction, index_waiting
from taskmem.testing import InstantEmbed

ON_BOTH = {"test_memory", "test_recall", "test_scopes", "test_inputs", "test_store"}
"""The modules whose tests of a `place` run twice: embedded, and against a server."""


def pytest_generate_tests(metafunc):
    if "place" in metafunc.fixturenames and metafunc.module.__name__ in ON_BOTH:
        metafunc.parametrize("place", ["embedded", "server"], indirect=True)


@pytest.fixture(scope="session")
def chroma_server(tmp_path_factory):
    with ChromaServer(tmp_path_factory.mktemp("served")) as server:
        yield server


@pytest.fixture
def place(request, tmp_path):
    """The arguments of ChromaDB for a store that is new to this test."""
    if getattr(request, "param", "embedded") == "embedded":
        return {"persist_directory": tmp_path / "db"}
    return {"url": request.getfixturevalue("chroma_server").url, "collection_name": uuid.uuid4().hex}


@pytest.fixture
def store(place):
    opened = store_at(**place)
    yield opened
    opened.close()


@pytest.fixture
async def connect(network):
    """Opens memories on one store, each through a link of its own, which is its `link`."""
    name, opened = uuid.uuid4().hex, []

    def open_memory(**options):
        link = network.link()
        store = ChromaDB(name, url=link.url, embedding=InstantEmbed())
        opened.append(Client(vectorstore=store, policy=Policy(retrieve={"mask": "never"}), **options))
        opened[-1].link = link
        return opened[-1]

    open_memory.collection = name
    yield open_memory
    for memory in opened:
        await memory.aclose()


class Client(TaskMem):
    link: Link


@pytest.fixture
def spawn():
    """Runs Python code in a process of its own, which can import this module, and ends it after the test."""
    started = []

    def start(code, *arguments):
        folders = [str(ROOT / name) for name in ("tests/support", "tests/backends/chroma", "benchmarks")]
        prelude = f"import sys; sys.path[:0] = {folders}\n"
        command = [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, arguments)]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def store_at(*arguments, **options):
    """The rows behind a ChromaDB."""
    return ChromaDB(*arguments, **options)._store


def unit(seed, dimension=32):
    vector = np.random.default_rng(seed).standard_normal(dimension).astype(np.float32)
    return vector / np.linalg.norm(vector)


def rows(numbers, scope="root"):
    return [Row(f"r{n}/0", "note", b"payload %d" % n, {"scope": scope}) for n in numbers]


def held(store):
    """The records that `rows` were put for, in order. It needs the lock."""
    return sorted(map(record_of, store.ids(["note"], {})), key=lambda name: int(name[1:]))


def units(numbers):
    return {f"r{n}": unit(n) for n in numbers}


@contextmanager
def transaction(db, *, write=True):
    with db._store.lock(write=write):
        yield (tx := Transaction(db._reader.view()))
        if write:
            commit(db._reader, tx)


def keep(db, vectors, user=None):
    """Stores a note under each of these vectors in a ChromaDB, and indexes them."""
    with transaction(db) as tx:
        tx.set_manifest(index="test")
        for name, vector in vectors.items():
            tx.put(note := StoredNote(id=name, scope=Scope(user), text=name))
            tx.put_vector(note, "test", vector)
    with transaction(db) as tx:
        index_waiting(tx.view)


def found(db, vector, limit=1, users=(None,)):
    """The ids of the nearest of the notes that `keep` stored."""
    with transaction(db, write=False) as tx:
        return [note.id for note, _ in tx.search(StoredNote, vector, [Scope(u).key for u in users], limit)]


def memory_at(where, **options):
    """A memory with the instant embedder, in a folder or at a URL."""
    place = {"url": where} if "://" in str(where) else {"persist_directory": where}
    return TaskMem(vectorstore=ChromaDB(**place, embedding=InstantEmbed(), **options))


def question(name):
    chance = random.Random(name)
    return " ".join("".join(chance.choices("bcdfghklmnprstvz", k=7)) for _ in range(8))


def step(name):
    """A history of one step that is like no other."""
    return [{"role": "user", "content": question(name)}, {"role": "assistant", "content": name}]


async def unrecalled(memory, names):
    """The names whose step is not the nearest that a search for its own question finds."""
    missed = []
    for name in names:
        considered = (await memory.recall(question(name), explain=True)).explanation
        steps = [each for each in considered if each.kind == "step" and each.reason != "floor"]
        nearest = max(steps, key=lambda each: each.scores["relevance"], default=None)
        if nearest is None or (await memory.get(nearest.id)).action != name:
            missed.append(name)
    return missed


def taskmem(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "taskmem", *map(str, arguments)], capture_output=True, text=True, timeout=120
    )


def checked(where):
    return json.loads(taskmem("check", "--json", "--store", where).stdout)
