"""A private copy of a folder's store. Chroma writes even to read, and only one process may have it open."""

import contextlib
import os
import shutil
import tempfile
import time
import weakref
from pathlib import Path

from taskmem._backends.chroma.embedded.engine import DATABASE_FILE
from taskmem._backends.chroma.locks import FolderLock
from taskmem._core.errors import StoreError

_FILES = (f"{DATABASE_FILE}*", "taskmem.seal", "????????-????-????-????-????????????/*")
_PREFIX, _STORE = "taskmem-copy-", "store"


class Copy:
    """It lies in a temporary folder that only its user can open, and is deleted with this object.

    Its process holds that folder's lock, so the next reader can tell a copy that a killed process left.
    """

    def __init__(self, source: Path, timeout: float) -> None:
        self._source = source
        try:
            home = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
            held = contextlib.ExitStack()
            self.delete = weakref.finalize(self, _delete, home, held, os.getpid())
            _lock(home, held, deadline=0)
            self.path = home / _STORE
            self.path.mkdir()
            _delete_abandoned(beside=home)
            with contextlib.ExitStack() as stack:
                self.can_lock = _lock(source, stack, time.monotonic() + timeout)
                self._state = self._state_now()
                for file in (file for pattern in _FILES for file in source.glob(pattern)):
                    (copy := self.path / file.relative_to(source)).parent.mkdir(exist_ok=True)
                    shutil.copy2(file, copy)
                    copy.chmod(0o600)
        except OSError as error:
            raise StoreError(
                f"The store in {source} cannot be copied for reading: {error.strerror or error}. "
                "See that its files can be read, and that TMPDIR names a folder with room for them."
            ) from error

    def is_current(self) -> bool:
        return self._state == self._state_now()

    def _state_now(self) -> tuple[int, int, int] | None:
        try:
            status = (self._source / DATABASE_FILE).stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns


def _lock(folder: Path, stack: contextlib.ExitStack, deadline: float) -> bool:
    """Keep writers out until the stack is closed. False if the folder cannot be written or locked."""
    try:
        lock = FolderLock(folder)
    except OSError:
        return False
    stack.callback(lock.release)
    lock.acquire(deadline)
    return True


def _delete_abandoned(beside: Path) -> None:
    """Delete this user's copies whose processes have ended. They may hold text that was erased since."""
    for home in beside.parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError, StoreError), contextlib.ExitStack() as held:
            is_own = not home.is_symlink() and home.stat().st_uid == beside.stat().st_uid
            # Until its store exists, its maker may not have locked it yet. A live copy's lock raises.
            if is_own and (home / _STORE).exists() and _lock(home, held, deadline=0):
                _delete(home, held, os.getpid())


def _delete(folder: Path, held: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves its parent's copy alone.
        held.close()
        shutil.rmtree(folder, ignore_errors=True)
