"""A folder as one process sees it: one engine, kept open until another process wants the folder."""

import atexit
import contextlib
import math
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from taskmem._backends.chroma import journal
from taskmem._backends.chroma.cached import CachedTables
from taskmem._backends.chroma.embedded.forks import in_child
from taskmem._backends.chroma.embedded.sealed import SealedEngine
from taskmem._backends.chroma.engine import IndexDamageError
from taskmem._backends.chroma.exact import KeptScopes
from taskmem._backends.chroma.layout import Layout, default_name, is_store
from taskmem._backends.chroma.locks import FolderLock, Gate
from taskmem._core.errors import StoreError
from taskmem._core.runtime.log import logger

_GLANCE = 0.02
_FOLDERS: "weakref.WeakValueDictionary[Path, Folder]" = weakref.WeakValueDictionary()
_registry = threading.Lock()


def folder_at(path: Path) -> "Folder":
    """The one Folder for a resolved path. An alias that resolving misses takes turns as a process would."""
    with _registry:
        return _FOLDERS.setdefault(path, Folder(path))


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._gate = Gate()
        self._users: weakref.WeakSet[object] = weakref.WeakSet()
        self.lock: FolderLock | None = None
        self.engine: SealedEngine | None = None
        self._tables: dict[str | None, CachedTables] = {}
        self._scopes = KeptScopes()  # These outlive a handover.
        self._fault: StoreError | None = None
        self._started = self._turn_ends = self._last_used = 0.0

    @contextlib.contextmanager
    def session(
        self, user: object, name: str | None, *, write: bool, timeout: float
    ) -> Iterator[CachedTables]:
        deadline = time.monotonic() + timeout
        self._users.add(user)
        if not write:
            with self._gate.enter(alone=False):
                if tables := self._ready(name):
                    with self._noting_faults(write=False):
                        yield tables
                    return
        with self._gate.enter(alone=True):
            tables = self._ready(name) or self._open(name, deadline)
            with self._noting_faults(write=write):
                yield tables

    def leave(self, user: object) -> None:
        """Let go of the folder, unless another store in this process still uses it."""
        self._users.discard(user)
        if not self._users and self.lock:
            self.close()

    def wipe(self, user: object, name: str | None, timeout: float) -> None:
        with self.session(user, name, write=True, timeout=timeout):
            self._wipe()

    def close(self) -> None:
        with self._gate.enter(alone=True):
            if self.engine and not self._fault and self.lock and self.lock.in_place():
                self.engine.seal.add_checksums()
                with _wiping():
                    self._wipe()
            self._scopes = KeptScopes()
            self._release()

    @contextlib.contextmanager
    def lend(self, url: str, timeout: float) -> Iterator[None]:
        """Put the indexes in order, then keep the lock but close the engine, for a server to take over.

        The text that its clients have removed leaves the file when it stops.
        """
        with self._gate.enter(alone=True):
            try:
                lock, engine = self._start(time.monotonic() + timeout)
                for name in _stores(engine) - self._tables.keys():
                    self._admit(engine, name)
                engine.seal.tune()
                self._stop_engine()
                lock.announce(serving=url)
                yield
                engine.seal.accept_all()
                with _wiping():
                    _, engine = self._start(math.inf)
                    for name in _stores(engine):
                        if _holds_removed_text(engine, Layout(engine, name)):
                            self._admit(engine, name)
                    self._wipe()
            finally:
                self._release()

    def _wipe(self) -> None:
        """Rewrite the database if a store has removed text since the last time. That stops the engine."""
        assert self.engine
        seal, due = self.engine.seal, {}
        for layout in {tables.layout for tables in self._tables.values()}:
            if layout.root and _holds_removed_text(self.engine, layout):
                journal.drop(self.engine, layout)
                due[layout.root.id] = layout.round
        if due:
            self._stop_engine()
            seal.wipe(due)
            if sparse := seal.disown_sparse():
                self._rebuild(sparse)

    def _rebuild(self, collections: list[str]) -> None:
        """Refill disowned indexes now, which spares whoever opens the folder next."""
        _, engine = self._start(math.inf)
        try:
            for found in engine.collections():
                if found.id in collections:
                    engine.admit(found)
            engine.seal.add_checksums()
        finally:
            self._stop_engine()

    def _ready(self, name: str | None) -> CachedTables | None:
        return self._tables.get(name) if self.lock and not self._fault and self.lock.in_place() else None

    @contextlib.contextmanager
    def _noting_faults(self, *, write: bool) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            # A write that raised may have been stored anyway, so nothing in memory can be trusted.
            if write or isinstance(error, IndexDamageError):
                self._fault = error
            raise
        except (KeyboardInterrupt, MemoryError):
            self._fault = self._fault or StoreError("interrupted")
            raise
        finally:
            self._last_used = time.monotonic()

    def _open(self, name: str | None, deadline: float) -> CachedTables:
        try:
            try:
                return self._bind(name, deadline)
            except IndexDamageError as error:  # Damage that the seal could not see.
                self._fault = error
                return self._bind(name, deadline)
        except BaseException:
            self._release()
            raise

    def _bind(self, name: str | None, deadline: float) -> CachedTables:
        _, engine = self._start(deadline)
        actual = name or default_name(engine.collections(), str(self.path))
        self._tables[name] = self._tables.get(actual) or self._admit(engine, actual)
        # Opening is the cost of a handover. A turn that is a few times longer leaves most time for work.
        now = time.monotonic()
        self._turn_ends = min(self._turn_ends, now + min(max(0.1, 3 * (now - self._started)), 3))
        return self._tables[name]

    def _admit(self, engine: SealedEngine, name: str) -> CachedTables:
        tables = CachedTables(engine, Layout(engine, name), self._scopes)
        for collection in tables.layout.existing():
            engine.admit(collection)
        self._tables[name] = tables.caught_up()
        return self._tables[name]

    def _start(self, deadline: float) -> tuple[FolderLock, SealedEngine]:
        if self.lock and not self.lock.in_place():
            self._fault, self._scopes = None, KeptScopes()
            self._release()
        if self._fault:
            self._stop_engine()
        try:
            if not self.lock:
                self._acquire(deadline)
            assert self.lock
            if not self.engine:
                self._started = time.monotonic()
                self.engine = SealedEngine(self.path, self.lock.descriptor)
        except OSError as error:
            raise StoreError(
                f"The store in {self.path} cannot be opened: {error.strerror or error}. "
                "Name a folder that you can write to, on a disk with room."
            ) from error
        return self.lock, self.engine

    def _acquire(self, deadline: float) -> None:
        for level in [*reversed(self.path.parents), self.path]:
            if not level.is_dir():
                level.mkdir(0o700, exist_ok=True)
        lock = self.lock = FolderLock(self.path)
        lock.acquire(deadline)
        self._turn_ends = math.inf  # Until the store is open and the length of this turn is known.
        threading.Thread(target=self._watch, args=(lock,), name="taskmem-handover", daemon=True).start()

    def _watch(self, lock: FolderLock) -> None:
        """Hand the folder over when it is wanted, whatever the rest of this process is or is not doing."""
        while self.lock is lock:
            time.sleep(_GLANCE)
            now = time.monotonic()
            due = now > self._turn_ends or (self._gate.idle and now > self._last_used + _GLANCE)
            if not self._users or (due and lock.wanted()):
                with self._gate.enter(alone=True):
                    if self.lock is lock:
                        self._release()

    def _stop_engine(self) -> None:
        if self.engine:
            if isinstance(self._fault, IndexDamageError):
                self.engine.seal.distrust()
            self.engine.close()
        self.engine, self._tables, self._fault = None, {}, None

    def _release(self) -> None:
        self._stop_engine()
        if lock := self.lock:
            self.lock = None
            lock.release()


def _stores(engine: SealedEngine) -> set[str]:
    return {found.name for found in engine.collections() if is_store(found)}


def _holds_removed_text(engine: SealedEngine, layout: Layout) -> bool:
    """Whether a removal has been completed since the database was last rewritten."""
    removed_in: int = layout.manifest.get("removed_in", -1)
    return layout.root is not None and engine.seal.wiped(layout.root.id) <= removed_in < layout.round


@contextlib.contextmanager
def _wiping() -> Iterator[None]:
    """A close succeeds even if the database cannot be rewritten."""
    try:
        yield
    except StoreError as error:
        logger.warning("Forgotten text stays in the file until the next close: {}", error)


def _forget_parent() -> None:
    global _registry
    _registry = threading.Lock()
    for folder in list(_FOLDERS.values()):
        if folder.lock:
            folder.lock.abandon()
        folder._start_afresh()


@atexit.register
def _close_all() -> None:
    for folder in list(_FOLDERS.values()):
        if folder._gate.idle:
            folder.close()


in_child(_forget_parent)
