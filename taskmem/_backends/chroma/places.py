"""A store in memory, and one on a server. `embedded/folder.py` has the store in a folder."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from taskmem._backends.chroma.embedded.engine import LocalEngine
from taskmem._backends.chroma.embedded.folder import Gate
from taskmem._backends.chroma.rows import DEFAULT_NAME, ChromaStore, Layout
from taskmem._backends.chroma.server.address import Address
from taskmem._core.errors import StoreError

if TYPE_CHECKING:
    from taskmem._backends.chroma.server.engine import RemoteEngine


class MemoryStore(ChromaStore):
    """A store whose data lives as long as this object."""

    def __init__(self) -> None:
        super().__init__()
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
            self._layout, self._pid = self._layout or Layout(LocalEngine(None), DEFAULT_NAME), os.getpid()
            yield self._layout


class ServerStore(ChromaStore):
    """A store on a server. Its clients take no locks, and never wait for each other."""

    shared = True

    def __init__(self, address: Address, name: str, timeout: float) -> None:
        super().__init__()
        self._address, self._name, self._timeout = address, name, timeout
        self._engines: dict[int, RemoteEngine] = {}
        self._connecting: dict[int, threading.Lock] = {}
        """Both go by process id, since a forked child must not use its parent's connections or locks."""
        self._layout: Layout | None = None

    @contextmanager
    def session(self, *, write: bool) -> Iterator[Layout]:
        # httpx is slow to import, and a folder does without it.
        from taskmem._backends.chroma.server.engine import RemoteEngine

        pid, layout = os.getpid(), self._layout
        with self._connecting.setdefault(pid, threading.Lock()):
            engine = self._engines[pid] = self._engines.get(pid) or RemoteEngine(self._address, self._timeout)
        if not (
            layout and layout.root and layout.engine is engine
        ):  # Another client may have made the store.
            layout = self._layout = Layout(engine, self._name)
        try:
            yield layout
        except StoreError:  # Its collections may have been dropped or replaced.
            self._layout = None
            raise

    def clock(self) -> float:
        engine = self._engines.get(os.getpid())
        return engine.now() if engine else super().clock()

    def close(self) -> None:
        """Drop the Chroma client, whose connections close once no thread is using them."""
        self._engines, self._layout = {}, None
