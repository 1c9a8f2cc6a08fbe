"""Shares a store's folder between processes: each keeps Chroma open until another asks for the folder."""

import atexit
import math
import os
import random
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import lock_descriptor, unlock_descriptor

from taskmem._backends.chroma.embedded.sealed import EVERY_STORE, SealedEngine
from taskmem._backends.chroma.engine import IndexDamageError
from taskmem._backends.chroma.rows import DEFAULT_NAME, ChromaStore, Layout, is_store
from taskmem._core.errors import StoreError
from taskmem._core.runtime.log import logger
from taskmem._core.runtime.threads import pause
from taskmem._core.text.strings import printable


class Gate:
    """Admits many readers or one writer, in order of arrival, so that neither kind starves the other."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: list[tuple[object, bool]] = []

    @property
    def idle(self) -> bool:
        return not self._line

    @contextmanager
    def enter(self, *, alone: bool) -> Iterator[None]:
        ticket = (object(), alone)

        def is_admitted() -> bool:
            ahead = self._line[: self._line.index(ticket)]
            return not ahead or not (alone or any(is_alone for _, is_alone in ahead))

        try:
            with self._changed:
                self._line.append(ticket)
                while not self._changed.wait_for(is_admitted, 0.05):
                    pause(0)
            yield
        finally:
            with self._changed:
                self._line.remove(ticket)
                self._changed.notify_all()


class FolderLock:
    """A file lock that gives one process at a time a store's folder. It is released if that process dies.

    A process locks `taskmem.queue` while it waits for `taskmem.lock`. The holder can thus tell that another
    process is waiting, and cannot take the lock straight back after releasing it.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._note = folder, folder / "taskmem.holder"
        self._queue = open(folder / "taskmem.queue", "a+b", buffering=0, opener=_for_owner)  # noqa: SIM115
        self.file = open(folder / "taskmem.lock", "a+b", buffering=0, opener=_for_owner)  # noqa: SIM115
        self._identity = os.fstat(self.file.fileno())
        self._closing = threading.Lock()

    def acquire(self, deadline: float, url: str = "") -> None:
        """Take the folder's lock, or raise StoreError at `deadline`, a time.monotonic() value.

        `taskmem serve` passes its `url`, so that other processes can be told to use the server instead.
        """
        self._wait_for(self._queue.fileno(), deadline)
        try:
            self._wait_for(self.file.fileno(), deadline)
        finally:
            unlock_descriptor(self._queue.fileno())
        program = Path(sys.argv[0]).name if sys.argv else ""
        with suppress(OSError):  # The note only improves an error message, so a full disk is no fault here.
            self._note.touch(0o600)
            self._note.write_bytes(os.fsencode(f"process {os.getpid()} ({program or 'python'})\n{url}"))

    def is_wanted(self) -> bool:
        """Whether another process is waiting for the folder."""
        with self._closing:
            if self._queue.closed:
                return False
            if is_free := lock_descriptor(self._queue.fileno(), blocking=False):
                unlock_descriptor(self._queue.fileno())
            return not is_free

    def is_in_place(self) -> bool:
        """False once the folder has been removed or replaced while this lock was held."""
        try:
            return os.path.samestat(self._identity, os.stat(self._folder / "taskmem.lock"))
        except OSError:
            return False

    def release(self) -> None:
        with self._closing:
            with suppress(OSError):  # It may never have been acquired.
                unlock_descriptor(self.file.fileno())
            self.abandon()

    def abandon(self) -> None:
        """Close the lock files in a forked child, without unlocking: the lock is also the parent's."""
        self.file.close()
        self._queue.close()

    def _wait_for(self, descriptor: int, deadline: float) -> None:
        started = time.monotonic()
        while not lock_descriptor(descriptor, blocking=False):
            holder = url = ""
            with suppress(OSError):
                holder, _, url = printable(self._note.read_text("utf-8", "replace")).partition("\n")
            held = f"The store in {self._folder} is held by {holder or 'another process'}"
            # A server never hands over. The first second lets a new holder replace a dead server's note.
            if url and time.monotonic() > min(started + 1, deadline):
                raise StoreError(
                    f"{held}, a server started with `taskmem serve`. "
                    f'Use its URL instead: TaskMem("{url}") or --store {url}'
                )
            if time.monotonic() > deadline:
                raise StoreError(
                    f"{held}, which did not hand it over in time. Try again, raise TASKMEM_TIMEOUT, "
                    "or share the folder through a server: run `taskmem serve`, and use its URL."
                )
            pause(random.uniform(0.002, 0.01))


def _for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


_POLL_SECONDS = 0.02
_folders: "weakref.WeakValueDictionary[Path, Folder]" = weakref.WeakValueDictionary()
_registering = threading.Lock()


def folder_at(path: Path) -> "Folder":
    """Return the `Folder` object for an absolute path. All stores in this process share one for each path."""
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
        """Open the store `name` in this folder for a `with` block, and yield its Chroma collections.

        `user` is the calling store object. The folder stays open until all such objects have called `leave`.
        """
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
        """Note that the store object `user` is done with the folder. The last one to leave closes it."""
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
        """Erase deleted records' text from Chroma's files. No other thread may be using the folder."""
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
        """Lock the folder, start Chroma and load the store `name`, skipping whatever is already done."""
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
        """Release the folder to a waiting process, once this process is idle or has held it long enough."""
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
    """After a fork, reset the child's `Folder` objects, whose locks and engines belong to the parent."""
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


class FolderStore(ChromaStore):
    """A store in a folder. With no `name`, it is the one called "taskmem", or else the folder's only one."""

    def __init__(self, path: Path, name: str | None, timeout: float) -> None:
        super().__init__()
        self.folder, self.name, self.timeout = folder_at(path), name, timeout

    def session(self, *, write: bool) -> AbstractContextManager[Layout]:
        return self.folder.session(self, self.name, write=write, timeout=self.timeout)

    def wipe(self) -> None:
        with self.session(write=True):
            self.folder._wipe()

    def close(self) -> None:
        self.folder.leave(self)
