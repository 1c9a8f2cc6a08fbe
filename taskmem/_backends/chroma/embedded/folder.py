"""A folder as one process sees it: one engine, kept open until another process wants the folder."""

import atexit
import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from taskmem._backends.chroma.embedded.forks import in_child
from taskmem._backends.chroma.embedded.sealed import SealedEngine
from taskmem._backends.chroma.engine import IndexDamageError
from taskmem._backends.chroma.layout import Layout, default_name, is_store
from taskmem._backends.chroma.locks import FolderLock, Gate
from taskmem._core.errors import StoreError
from taskmem._core.runtime.log import logger

WIPE_DUE = "wipe"
"""The id and the key of a record that says when private text was last deleted."""
Lent = Callable[[bool], contextlib.AbstractContextManager[SealedEngine]]
"""Gives a server's thread the engine for one request. Its argument says whether the request writes."""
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
        self._layouts: dict[str | None, Layout] = {}
        self._fault: StoreError | None = None
        self._started = self._turn_ends = self._last_used = 0.0

    @contextlib.contextmanager
    def session(self, user: object, name: str | None, *, write: bool, timeout: float) -> Iterator[Layout]:
        deadline = time.monotonic() + timeout
        self._users.add(user)
        if not write:
            with self._gate.enter(alone=False):
                if layout := self._ready(name):
                    with self._noting_faults(write=False):
                        yield layout
                    return
        with self._gate.enter(alone=True):
            layout = self._ready(name) or self._open(name, deadline)
            with self._noting_faults(write=write):
                yield layout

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
            self._release()

    @contextlib.contextmanager
    def lend(self, url: str, timeout: float) -> Iterator[Lent]:
        """Hold the folder for a server. The text that its clients have removed leaves the file at the end."""
        turns, is_open = Gate(), True

        def engine(deadline: float = math.inf) -> SealedEngine:
            if self._fault or not self.engine:
                _, started = self._start(deadline)
                for name in _stores(started):
                    self._admit(started, name)
            assert self.engine
            return self.engine

        @contextlib.contextmanager
        def lent(write: bool) -> Iterator[SealedEngine]:
            alone = write or self._fault is not None
            with turns.enter(alone=alone), self._noting_faults(write=write):
                if not (is_open and (in_use := engine() if alone else self.engine)):
                    raise ConnectionAbortedError
                yield in_use

        with self._gate.enter(alone=True):
            try:
                engine(time.monotonic() + timeout).seal.tune()
                assert self.lock
                self.lock.announce(serving=url)
                yield lent
                with turns.enter(alone=True), _wiping():
                    is_open = False
                    self._layouts = {name: Layout(engine(), name) for name in _stores(engine())}
                    engine().seal.add_checksums()
                    self._wipe()
            finally:
                self._release()

    def _wipe(self) -> None:
        """Rewrite the database if a store has removed text since the last time. That stops the engine."""
        assert self.engine
        seal, due = self.engine.seal, dict[str, object]()
        for root in filter(None, (layout.root for layout in self._layouts.values())):
            asked = self.engine.get(root.id, [WIPE_DUE]).get(WIPE_DUE, {}).get(WIPE_DUE)
            due |= {root.id: asked} if asked and asked != seal.wiped(root.id) else {}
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

    def _ready(self, name: str | None) -> Layout | None:
        return self._layouts.get(name) if self.lock and not self._fault and self.lock.in_place() else None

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

    def _open(self, name: str | None, deadline: float) -> Layout:
        try:
            try:
                return self._bind(name, deadline)
            except IndexDamageError as error:  # Damage that the seal could not see.
                self._fault = error
                return self._bind(name, deadline)
        except BaseException:
            self._release()
            raise

    def _bind(self, name: str | None, deadline: float) -> Layout:
        _, engine = self._start(deadline)
        actual = name or default_name(engine.collections(), str(self.path))
        self._layouts[name] = self._layouts.get(actual) or self._admit(engine, actual)
        # Opening is the cost of a handover. A turn that is a few times longer leaves most time for work.
        now = time.monotonic()
        self._turn_ends = min(self._turn_ends, now + min(max(0.1, 3 * (now - self._started)), 3))
        return self._layouts[name]

    def _admit(self, engine: SealedEngine, name: str) -> Layout:
        for collection in sorted(
            engine.collections(), key=lambda each: len(each.name)
        ):  # Rows, then indexes.
            is_part = collection.name.startswith(f"{name}.") and not is_store(collection)
            if (collection.name == name or is_part) and "taskmem" in collection.metadata:
                engine.admit(collection)
        self._layouts[name] = Layout(engine, name)
        return self._layouts[name]

    def _start(self, deadline: float) -> tuple[FolderLock, SealedEngine]:
        if self.lock and not self.lock.in_place():
            self._fault = None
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
        self.engine, self._layouts, self._fault = None, {}, None

    def _release(self) -> None:
        self._stop_engine()
        if lock := self.lock:
            self.lock = None
            lock.release()


def _stores(engine: SealedEngine) -> set[str]:
    return {found.name for found in engine.collections() if is_store(found)}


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
