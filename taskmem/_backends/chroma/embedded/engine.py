"""Embedded Chroma, through the bindings of its Rust engine.

The `chromadb` package around them takes a second to import, reads `.env` from the working directory, and
shares one in-memory database among all its clients. The bindings do none of that.

The engine's threads do not survive `fork`. In the child, an inherited engine hangs when it is used or freed,
and so does a new one. Such a child therefore runs this module in a fresh interpreter, and calls it by a pipe.
"""

import ctypes
import json
import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from taskmem._backends.chroma.engine import (
    WRITES,
    Collection,
    Engine,
    IndexDamageError,
    Metadata,
    blames_index,
)
from taskmem._core.errors import StoreError

DATABASE_FILE = "chroma.sqlite3"
_BINDINGS = "chromadb_rust_bindings"
_DATABASE = {"tenant": "default_tenant", "database": "default_database"}
_running: "weakref.WeakSet[_Bindings | _Subprocess]" = weakref.WeakSet()
_is_forked = False


class LocalEngine(Engine):
    """Chroma without a server. It keeps its data in `folder`, or only in memory if that is None."""

    page = 30_000
    # A write holds the GIL, and with it the caller's event loop, for about a millisecond a record.
    write_batch = 8

    def __init__(self, folder: str | None, locks: Sequence[int] = ()) -> None:
        """`locks` are file descriptors that must stay open for as long as Chroma runs."""
        self.location = folder or "memory"
        self._chroma = _Subprocess(locks) if _is_forked else _Bindings()
        _running.add(self._chroma)
        self._chroma.call("start", folder=folder)

    def collections(self) -> list[Collection]:
        return list(self._chroma.call("list_collections", **_DATABASE))

    def find(self, name: str) -> Collection | None:
        # Asking by name raises if there is none, and to raise, the bindings import all of chromadb.
        return next((found for found in self.collections() if found.name == name), None)

    def create(self, name: str, metadata: Metadata, hnsw: Metadata | None) -> Collection | None:
        if self.find(name):
            return None
        settings = {"configuration_json_str": json.dumps({"hnsw": hnsw}) if hnsw else None}
        self._chroma.call("create_collection", name=name, metadata=dict(metadata), **settings, **_DATABASE)
        return self.find(name)

    def relabel(self, collection: str, metadata: Metadata) -> None:
        self._chroma.call("update_collection", collection_id=collection, new_metadata=dict(metadata))

    def drop(self, name: str) -> None:
        self._chroma.call("delete_collection", name=name, **_DATABASE)

    def request(self, collection: str, verb: str, **body: Any) -> Any:
        if "where" in body:
            body["where"] = json.dumps(body["where"]) if body["where"] else None
        answer = self._chroma.call(verb, collection_id=collection, **{"ids": None, **body}, **_DATABASE)
        if verb in WRITES and verb != "delete" and len(body["ids"]) >= self.write_batch:
            time.sleep(0.003)  # More writes are likely to follow, so other threads get the GIL first.
        return answer

    def close(self) -> None:
        self._chroma.close()


class _Bindings:
    """Chroma's engine in this process."""

    def call(self, method: str, **arguments: Any) -> Any:
        """Run "start" or a method of the bindings, and return the answer as plain data."""
        try:
            if method == "start":
                return self._start(**arguments)
            answer = getattr(self._rust, method)(**arguments)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # noqa: BLE001 - a Rust panic is no Exception
            detail = " ".join(str(error).split())[:300]
            raise (IndexDamageError if blames_index(detail) else StoreError)(
                f"Chroma failed on the store in {self._location}: {detail}. "
                "See that the disk has room and the folder can be written, then run: taskmem check"
            ) from None
        if method == "list_collections":
            return [Collection(str(each.id), each.name, each.metadata or {}) for each in answer]
        return (
            {name: getattr(answer, name) for name in ("ids", *arguments["include"])}
            if "include" in arguments
            else {}
        )

    def close(self) -> None:
        self._rust: Any = None

    def abandon(self) -> None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # Never freed, not even at exit.

    def _start(self, folder: str | None) -> None:
        self._location, rust = folder or "memory", import_module(_BINDINGS)
        sqlite = rust.SqliteDBConfig(
            url=folder and f"{folder}/{DATABASE_FILE}",
            hash_type=rust.MigrationHash.MD5,
            migration_mode=rust.MigrationMode.Apply,
        )
        self._rust = rust.Bindings(
            allow_reset=False, sqlite_db_config=sqlite, persist_path=folder, hnsw_cache_size=4096
        )


class _Subprocess:
    """Runs Chroma's engine in a child process, for use after a fork. The child ends when its pipe closes."""

    def __init__(self, locks: Sequence[int]) -> None:
        self._turn = threading.Lock()
        self._pipe, theirs = import_module("multiprocessing").Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno(), *locks],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C must not reach it.
            )

    def call(self, method: str, **arguments: Any) -> Any:
        try:
            with self._turn:
                self._pipe.send((method, arguments))
                answer = self._pipe.recv()
        except (OSError, EOFError) as error:
            raise StoreError("The process that ran Chroma has ended. Try again.") from error
        if isinstance(answer, StoreError):
            raise answer
        return answer

    def close(self) -> None:
        self._pipe.close()
        self._process.wait()

    def abandon(self) -> None:
        self._pipe.close()


def _abandon_engines() -> None:
    global _is_forked
    _is_forked = _BINDINGS in sys.modules
    for chroma in list(_running):
        chroma.abandon()


def _answer_calls(descriptor: int) -> None:
    pipe, chroma = import_module("multiprocessing.connection").Connection(descriptor), _Bindings()
    with suppress(EOFError, OSError):
        while True:
            method, arguments = pipe.recv()
            try:
                pipe.send(chroma.call(method, **arguments))
            except StoreError as error:
                pipe.send(error)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_engines)

if __name__ == "__main__":
    _answer_calls(int(sys.argv[1]))
