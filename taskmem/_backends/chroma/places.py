"""The places where a store can be. Each gives its collections for the length of a lock."""

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

from taskmem._backends.chroma.embedded.copies import Copy
from taskmem._backends.chroma.embedded.folder import folder_at
from taskmem._backends.chroma.embedded.forks import start_engine
from taskmem._backends.chroma.layout import DEFAULT_NAME, Layout
from taskmem._backends.chroma.locks import Gate
from taskmem._backends.chroma.server.address import Address
from taskmem._core.errors import StoreError

_COPY_SECONDS = 60


class Place(Protocol):
    def session(self, *, write: bool) -> AbstractContextManager[Layout]: ...

    def clock(self) -> float:
        return time.time_ns() / 1e9

    def close(self) -> None: ...


class InFolder(Place):
    def __init__(self, path: Path, name: str | None, timeout: float) -> None:
        self.folder, self._name, self._timeout = folder_at(path), name, timeout

    def read_only(self) -> "ReadOnlyFolder":
        return ReadOnlyFolder(self.folder.path, self._name, self._timeout)

    def session(self, *, write: bool) -> AbstractContextManager[Layout]:
        return self.folder.session(self, self._name, write=write, timeout=self._timeout)

    def wipe(self) -> None:
        self.folder.wipe(self, self._name, self._timeout)

    def close(self) -> None:
        self.folder.leave(self)


class ReadOnlyFolder(Place):
    """Reads a private copy of a folder, so the folder need not be writable and readers don't take turns.

    A folder that has changed is copied again. One that keeps changing is read in place, in turns with its
    writers, since copying it at every change would cost more.
    """

    def __init__(self, path: Path, name: str | None, timeout: float) -> None:
        self._path, self._name, self._timeout = path, name, timeout
        self._original = InFolder(path, name, timeout)
        self._copy: tuple[Copy, InFolder] | None = None
        self._copied = -math.inf
        self._pid, self._gate = os.getpid(), Gate()

    @contextmanager
    def session(self, *, write: bool) -> Iterator[Layout]:
        """`write` is for a migration, which changes only the copy."""
        if self._pid != os.getpid():
            self._pid, self._gate, self._copy, self._copied = os.getpid(), Gate(), None, -math.inf
        if write or not (self._copy and self._copy[0].is_current()):
            with self._gate.enter(alone=True):
                self._renew(must_copy=write)
        with self._gate.enter(alone=False), self._in_use().session(write=write) as layout:
            yield layout

    def close(self) -> None:
        with self._gate.enter(alone=True):
            self._drop()
            self._original.close()
            self._copied = -math.inf

    def _in_use(self) -> InFolder:
        return self._copy[1] if self._copy else self._original

    def _renew(self, *, must_copy: bool) -> None:
        if self._copy and not self._copy[0].is_current():
            must_copy |= not self._copy[0].can_lock
            self._drop()
        if not self._copy and (must_copy or time.monotonic() > self._copied + _COPY_SECONDS):
            self._original.close()
            copy = Copy(self._path, self._timeout)
            self._copy, self._copied = (
                (copy, InFolder(copy.path, self._name, self._timeout)),
                time.monotonic(),
            )

    def _drop(self) -> None:
        if self._copy:
            (copy, place), self._copy = self._copy, None
            place.close()
            copy.delete()


class InMemory(Place):
    """The engine and its data live as long as this object."""

    def __init__(self) -> None:
        self._gate = Gate()
        self._layout: Layout | None = None
        self._pid: int | None = None

    @contextmanager
    def session(self, *, write: bool) -> Iterator[Layout]:
        if self._pid not in (None, os.getpid()):
            raise StoreError(
                "An in-memory store does not survive fork. Use a folder, or make the store in the child."
            )
        with self._gate.enter(alone=write or not self._layout):
            self._layout, self._pid = self._layout or Layout(start_engine(None), DEFAULT_NAME), os.getpid()
            yield self._layout

    def close(self) -> None:
        pass


class OnServer(Place):
    """Nobody ever waits for another client."""

    def __init__(self, address: Address, name: str, timeout: float) -> None:
        self._address, self._name, self._timeout = address, name, timeout
        self._connection: _Connection | None = None
        self._connecting = threading.Lock()

    @contextmanager
    def session(self, *, write: bool) -> Iterator[Layout]:
        link = self._connect()
        with link.in_use.enter(alone=False):
            layout = link.layout
            if not (layout and layout.root):  # Another client may have made the store since.
                layout = link.layout = Layout(link.engine, self._name)
            try:
                yield layout
            except StoreError:  # Its collections may have been dropped or replaced.
                link.layout = None
                raise

    def clock(self) -> float:
        return self._connection.engine.now() if self._connection else super().clock()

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
            self._connection = self._connection or _Connection(self._address, self._timeout)
            return self._connection


class _Connection:
    def __init__(self, address: Address, timeout: float) -> None:
        # httpx is slow to import, and a folder does without it.
        from taskmem._backends.chroma.server.engine import RemoteEngine

        self.pid, self.engine, self.in_use = os.getpid(), RemoteEngine(address, timeout), Gate()
        self.layout: Layout | None = None
