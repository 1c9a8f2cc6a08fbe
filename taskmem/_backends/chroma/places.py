"""The three places where a store can be. Each gives the tables for the length of a lock."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

from taskmem._backends.chroma.cached import CachedTables
from taskmem._backends.chroma.embedded.folder import folder_at
from taskmem._backends.chroma.embedded.forks import start_engine
from taskmem._backends.chroma.engine import Engine
from taskmem._backends.chroma.exact import KeptScopes
from taskmem._backends.chroma.layout import DEFAULT_NAME, Layout
from taskmem._backends.chroma.locks import Gate
from taskmem._backends.chroma.server.address import Address
from taskmem._core.errors import StoreError
from taskmem._core.runtime.batching import Grouped


class Place(Protocol):
    def session(self, *, write: bool, wait: bool) -> AbstractContextManager[CachedTables]: ...

    def close(self) -> None: ...


class InFolder:
    def __init__(self, path: Path, name: str | None, timeout: float) -> None:
        self.folder, self._name, self._timeout = folder_at(path), name, timeout

    def session(self, *, write: bool, wait: bool) -> AbstractContextManager[CachedTables]:
        return self.folder.session(self, self._name, write=write, timeout=self._timeout)

    def wipe(self) -> None:
        self.folder.wipe(self, self._name, self._timeout)

    def close(self) -> None:
        self.folder.leave(self)


class InMemory:
    """The engine and its data live as long as this object."""

    def __init__(self) -> None:
        self._gate = Gate()
        self._engine: Engine | None = None
        self._tables: CachedTables | None = None
        self._pid: int | None = None

    @contextmanager
    def session(self, *, write: bool, wait: bool) -> Iterator[CachedTables]:
        if self._pid not in (None, os.getpid()):
            raise StoreError(
                "An in-memory store does not survive fork. Use a folder, or make the store in the child."
            )
        if not write:
            with self._gate.enter(alone=False):
                if self._tables:
                    yield self._tables
                    return
        with self._gate.enter(alone=True):
            if not self._tables:
                engine = self._engine = self._engine or start_engine(None)
                self._pid = os.getpid()
                self._tables = CachedTables(engine, Layout(engine, DEFAULT_NAME), KeptScopes()).caught_up()
            try:
                yield self._tables
            except StoreError:
                if write:
                    self._tables = None
                raise

    def close(self) -> None:
        pass


class OnServer:
    """Readers and those who append never wait for anyone. Changing the tables takes the lease."""

    def __init__(self, address: Address, name: str, timeout: float) -> None:
        self._address, self._name, self._timeout = address, name, timeout
        self._connection: _Connection | None = None
        self._connecting = threading.Lock()

    @contextmanager
    def session(self, *, write: bool, wait: bool) -> Iterator[CachedTables]:
        deadline, link = time.monotonic() + self._timeout * wait, self._connect()
        with link.in_use.enter(alone=False):
            if not write:
                yield link.current()
                return
            with link.writing.enter(alone=True):
                known = link.current()  # It refuses a foreign collection, and learns the server's time.
                link.lease.acquire(deadline)
                try:
                    tables = link.new_tables()  # Rows that readers fetch meanwhile may be older than ours.
                    tables.rounds = known.rounds
                    yield tables.caught_up()
                finally:
                    link.lease.release()

    @contextmanager
    def last_seen(self) -> Iterator[CachedTables]:
        """A reader's session that asks the server nothing, if there has been one before."""
        link = self._connect()
        with link.in_use.enter(alone=False):
            yield link.tables or link.current()

    def caught_up(self) -> CachedTables:
        """For a reader's session, a newer view than it began with."""
        return self._connect().current()

    def close(self) -> None:
        """A connection that is in use closes when its last user is done."""
        with self._connecting:
            link, self._connection = self._connection, None
            if link and link.pid == os.getpid() and link.in_use.idle:
                link.engine.close()

    def _connect(self) -> "_Connection":
        if self._connection and self._connection.pid != os.getpid():  # A forked child must not share it.
            self._connection, self._connecting = None, threading.Lock()
        with self._connecting:
            self._connection = self._connection or _Connection(self._address, self._name, self._timeout)
            return self._connection


class _Connection:
    def __init__(self, address: Address, name: str, timeout: float) -> None:
        # httpx is slow to import, and a folder does without it.
        from taskmem._backends.chroma.server.engine import RemoteEngine
        from taskmem._backends.chroma.server.lease import Lease

        self.pid, self._name = os.getpid(), name
        self.engine = RemoteEngine(address, timeout)
        self.lease = Lease(self.engine, f"{name}.lock")
        self.engine.keep_turn = self.lease.renew
        self.in_use, self.writing = Gate(), Gate()
        self._scopes = KeptScopes()
        self.tables: CachedTables | None = None
        self._looks: Grouped[None] = Grouped()

    def current(self) -> CachedTables:
        """The store as it is now. Threads that ask at once share the requests."""
        tables: CachedTables = self._looks.submit(None, self._look)
        return tables

    def new_tables(self) -> CachedTables:
        return CachedTables(self.engine, Layout(self.engine, self._name), self._scopes)

    def _look(self, asked: Sequence[tuple[None, Future[CachedTables]]]) -> None:
        self.tables = (self.tables or self.new_tables()).caught_up()
        for _, answer in asked:
            answer.set_result(self.tables)
