"""Stores in a folder and on a real Chroma server, and the processes that write to them."""

import json
import random
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import httpx
import numpy as np
import pytest

from taskmem import ChromaDB, Row, TaskMem
from taskmem.testing import InstantEmbed

ON_BOTH = {"test_memory", "test_recall", "test_scopes", "test_inputs", "test_store"}
"""The modules whose tests of a `place` run twice: embedded, and against a server."""


def pytest_generate_tests(metafunc):
    if "place" in metafunc.fixturenames and metafunc.module.__name__ in ON_BOTH:
        metafunc.parametrize("place", ["embedded", "server"], indirect=True)


class Server:
    """`taskmem serve` over a folder. It keeps its port across restarts."""

    def __init__(self, folder):
        self.folder, self.port = folder, 0

    def start(self):
        command = [sys.executable, "-m", "taskmem", "serve", "--store", self.folder, "--port", str(self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.url = self.process.stdout.readline().split()[-1]
        self.port = int(self.url.rpartition(":")[2])
        with httpx.Client(trust_env=False) as client:
            while self.process.poll() is None:
                try:
                    client.get(f"{self.url}/api/v2/heartbeat")
                    return self
                except httpx.TransportError:
                    time.sleep(0.02)
        raise AssertionError("the server did not start")

    def stop(self, *, kill=False):
        (self.process.kill if kill else self.process.terminate)()
        self.process.communicate(timeout=60)
        return self.process.returncode

    __enter__ = start

    def __exit__(self, *_):
        if self.process.returncode is None:
            self.stop(kill=True)


@pytest.fixture(scope="session")
def chroma_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("served")) as server:
        yield server


@pytest.fixture
def place(request, tmp_path):
    """The arguments of ChromaDB for a store that is new to this test."""
    if getattr(request, "param", "embedded") == "embedded":
        return {"persist_directory": tmp_path / "db"}
    return {"url": request.getfixturevalue("chroma_server").url, "collection_name": uuid.uuid4().hex}


@pytest.fixture
def store(place):
    opened = ChromaDB(**place)
    yield opened
    opened.close()


@pytest.fixture
def spawn():
    """Runs Python code in a process of its own, which can import this module, and ends it after the test."""
    started = []

    def start(code, *arguments):
        prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
        command = [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, arguments)]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def unit(seed, dimension=32):
    vector = np.random.default_rng(seed).standard_normal(dimension).astype(np.float32)
    return vector / np.linalg.norm(vector)


def rows(numbers, scope="root"):
    return [Row(f"r{n}", b"payload %d" % n, {"scope": scope}, unit(n)) for n in numbers]


def equal_rows(numbers):
    return [Row(f"same{n}", b"", {"scope": "root"}, unit(999)) for n in numbers]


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
    """The names whose step is not the top result for its own question."""
    found = [(name, (await memory.recall(question(name))).steps) for name in names]
    return [name for name, steps in found if not steps or steps[0].action != name]


def taskmem(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "taskmem", *map(str, arguments)], capture_output=True, text=True, timeout=120
    )


def checked(where):
    return json.loads(taskmem("check", "--json", "--store", where).stdout)
