"""Taking turns: among the threads of a process, and among the processes that share a folder."""

import os
import random
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import lock_descriptor, unlock_descriptor

from taskmem._core.errors import StoreError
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
    """The operating system's lock on a folder. It is released when its holder dies.

    A process locks `taskmem.queue` while it waits for `taskmem.lock`. So the holder can tell that somebody
    is waiting, and after a handover it has to wait behind them.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._note = folder, folder / "taskmem.holder"
        self._queue = open(folder / "taskmem.queue", "a+b", buffering=0, opener=_for_owner)  # noqa: SIM115
        self.file = open(folder / "taskmem.lock", "a+b", buffering=0, opener=_for_owner)  # noqa: SIM115
        self._identity = os.fstat(self.file.fileno())
        self._closing = threading.Lock()

    def acquire(self, deadline: float, url: str = "") -> None:
        """Wait for the lock until `deadline`, by time.monotonic(). `url` is where this process serves it."""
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
        """Close the files without unlocking them. In a forked child, that would unlock the parent's too."""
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
