"""A folder as one process sees it: one engine, kept open until another process wants the folder."""

import atexit
import math
import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from taskmem._backends.chroma.embedded.sealed import EVERY_STORE, SealedEngine
from taskmem._backends.chroma.engine import IndexDamageError
from taskmem._backends.chroma.layout import DEFAULT_NAME, Layout, is_store
from taskmem._backends.chroma.locks import FolderLock, Gate
from taskmem._core.errors import StoreError
from taskmem._core.runtime.log import logger

_POLL_SECONDS = 0.02
_folders: "weakref.WeakValueDictionary[Path, Folder]" = weakref.WeakValueDictionary()
_registering = threading.Lock()


def folder_at(path: Path) -> "Folder":
    """Return this process's one Folder for a resolved path."""
    with _registering:
        return _folders.setdefault(path, Folder(path))


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.url = ""
        """Where `taskmem serve` serves this folder, if it does. It is then never handed over."""
        self._gate = Gate()
        self._users: weakref.WeakSet[object] = weakref.WeakSet()
        self._lock: FolderLock | None = None
        self._engine: SealedEngine | None = None
        self._layouts: dict[str | None, Layout] = {}
        self._fault: BaseException | None = None
        """An error after which the engine has to be started again."""
        self._hold_until = self._last_used = 0.0

    @contextmanager
    def session(self, user: object, name: str | None, *, write: bool, timeout: float) -> Iterator[Layout]:
        """Give the collections of the store `name`. The folder stays open until every `user` has left."""
        deadline = time.monotonic() + timeout
        self._users.add(user)
        with ExitStack() as turn:
            turn.enter_context(self._gate.enter(alone=write))
            if not (layout := self._ready(name)) and not write:  # Opening needs the folder to itself.
                turn.close()
                turn.enter_context(self._gate.enter(alone=True))
                layout = self._ready(name)
            layout = layout or self._open(name, deadline)
            try:
                yield layout
            except (StoreError, KeyboardInterrupt, MemoryError) as error:
                # A write that raised may have been stored anyway, so nothing in memory can be trusted.
                if write or isinstance(error, IndexDamageError) or not isinstance(error, StoreError):
                    self._fault = self._fault or error
                raise
            finally:
                self._last_used = time.monotonic()

    def leave(self, user: object) -> None:
        """Let go of the folder, unless another store in this process still uses it."""
        self._users.discard(user)
        if not self._users and self._lock:
            self.close()

    def close(self) -> None:
        with self._gate.enter(alone=True):
            try:
                if self._engine and not self._fault and self._lock and self._lock.is_in_place():
                    self._engine.seal.add_checksums()
                    self._wipe()
            except StoreError as error:
                logger.warning("Forgotten text stays in the file until the next close: {}", error)
            finally:
                self._release()

    def _wipe(self) -> None:
        """Take deleted private text out of the files, if there is any. It needs a session that writes."""
        if self._engine and (seal := self._engine.seal).is_wipe_due():
            self._stop_engine()
            seal.wipe()
            if seal.distrust_sparse():  # Rebuilding them now spares whoever opens the folder next.
                self._open(EVERY_STORE, math.inf)
                self._stop_engine()

    def _ready(self, name: str | None) -> Layout | None:
        return (
            self._layouts.get(name) if self._lock and not self._fault and self._lock.is_in_place() else None
        )

    def _open(self, name: str | None, deadline: float) -> Layout:
        try:
            try:
                return self._load(name, deadline)
            except IndexDamageError as error:  # Damage that the seal could not see. Now it is rebuilt.
                self._fault = error
                return self._load(name, deadline)
        except BaseException as error:
            self._release()
            if isinstance(error, OSError):
                raise StoreError(
                    f"The store in {self.path} cannot be opened: {error.strerror or error}. "
                    "Name a folder that you can write to, on a disk with room."
                ) from error
            raise

    def _load(self, name: str | None, deadline: float) -> Layout:
        """Take the lock, start Chroma and load a store, as far as that has not been done yet."""
        if self._lock and not self._lock.is_in_place():
            self._fault = None
            self._release()
        if self._fault:
            self._stop_engine()
        lock = self._lock or self._acquire(deadline)
        started = time.monotonic()
        engine = self._engine = self._engine or SealedEngine(self.path, lock.file.fileno())
        actual = name or self._default_name(engine)
        if actual not in self._layouts:
            engine.admit(actual)
            self._layouts[actual] = Layout(engine, actual)
        self._layouts[name] = self._layouts[actual]
        # Each handover costs another opening. Holding the folder a few times as long leaves time for work.
        now = time.monotonic()
        self._hold_until = min(self._hold_until, now + min(max(0.1, 3 * (now - started)), 3))
        return self._layouts[name]

    def _default_name(self, engine: SealedEngine) -> str:
        names = sorted(found.name for found in engine.collections() if is_store(found))
        if not names or DEFAULT_NAME in names:
            return DEFAULT_NAME
        if len(names) > 1:
            raise StoreError(
                f"{self.path} holds several stores: {', '.join(names)}. "
                "Choose one with ChromaDB(collection_name=...) or TASKMEM_COLLECTION."
            )
        return names[0]

    def _acquire(self, deadline: float) -> FolderLock:
        for level in [*reversed(self.path.parents), self.path]:
            if not level.is_dir():
                level.mkdir(0o700, exist_ok=True)
        lock = self._lock = FolderLock(self.path)
        lock.acquire(deadline, self.url)
        self._hold_until = math.inf
        if not self.url:
            threading.Thread(target=self._watch, args=(lock,), name="taskmem-handover", daemon=True).start()
        return lock

    def _watch(self, lock: FolderLock) -> None:
        """Hand the folder to a waiting process, once this one is idle or has held it long enough."""
        while self._lock is lock:
            time.sleep(_POLL_SECONDS)
            now = time.monotonic()
            is_due = now > self._hold_until or (self._gate.idle and now > self._last_used + _POLL_SECONDS)
            if not self._users or (is_due and lock.is_wanted()):
                with self._gate.enter(alone=True):
                    if self._lock is lock:
                        self._release()

    def _stop_engine(self) -> None:
        if self._engine:
            if isinstance(self._fault, IndexDamageError):
                self._engine.seal.distrust()
            self._engine.close()
        self._engine, self._layouts, self._fault = None, {}, None

    def _release(self) -> None:
        self._stop_engine()
        if lock := self._lock:
            self._lock = None
            lock.release()


def _forget_parent() -> None:
    """In a forked child, start every Folder afresh. The locks and engines are the parent's."""
    global _registering
    _registering = threading.Lock()
    for folder in list(_folders.values()):
        if folder._lock:
            folder._lock.abandon()
        Folder.__init__(folder, folder.path)


@atexit.register
def _close_all() -> None:
    for folder in list(_folders.values()):
        if folder._gate.idle:
            folder.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
