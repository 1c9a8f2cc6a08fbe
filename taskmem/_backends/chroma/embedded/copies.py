"""Reads a store's folder through a temporary copy, since Chroma writes to a folder even to read it."""

import math
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from taskmem._backends.chroma.embedded.engine import DATABASE_FILE
from taskmem._backends.chroma.embedded.folder import FolderLock, FolderStore, Gate
from taskmem._backends.chroma.embedded.seal import INDEX_FOLDERS
from taskmem._backends.chroma.rows import ChromaStore, Layout
from taskmem._core.errors import StoreError

_FILES = (f"{DATABASE_FILE}*", "taskmem.seal", f"{INDEX_FOLDERS}/*")
_PREFIX = "taskmem-copy-"
_COPY_SECONDS = 60


class ReadOnlyStore(ChromaStore):
    """A store that reads a copy of its folder, so that it needs no write access and blocks no other reader.

    The folder is copied again when it changes. If the folder is writable, that happens once a minute at most,
    and the folder itself is read in between.
    """

    def __init__(self, store: FolderStore) -> None:
        super().__init__()
        self._original = FolderStore(store.folder.path, store.name, store.timeout)
        self._reset()

    def _reset(self) -> None:
        self._pid, self._gate, self._copied = os.getpid(), Gate(), -math.inf
        self._copy: _Copy | None = None

    @contextmanager
    def session(self, *, write: bool) -> Iterator[Layout]:
        """Open the store for a `with` block. Only a migration sets `write`, and it changes only the copy."""
        if self._pid != os.getpid():
            self._reset()
        if write or not ((copy := self._copy) and copy.is_current()):
            with self._gate.enter(alone=True):
                self._renew(must_copy=write)
        with self._gate.enter(alone=False), (self._copy or self._original).session(write=write) as layout:
            yield layout

    def close(self) -> None:
        with self._gate.enter(alone=True):
            (self._copy or self._original).close()
            self._copy, self._copied = None, -math.inf

    def _renew(self, *, must_copy: bool) -> None:
        if self._copy and not self._copy.is_current():
            must_copy |= not self._copy.is_source_writable
            self._copy.close()
            self._copy = None
        if not self._copy and (must_copy or time.monotonic() > self._copied + _COPY_SECONDS):
            self._original.close()
            self._copy, self._copied = _Copy(self._original), time.monotonic()


class _Copy(FolderStore):
    """A copy of a store in a private temporary folder, which is deleted on `close`.

    The folder is locked while in use, so a copy that is unlocked was left by a killed process.
    """

    def __init__(self, original: FolderStore) -> None:
        self._source = source = original.folder.path
        try:
            home, held = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve(), ExitStack()
            self._delete = weakref.finalize(self, _delete, home, held, os.getpid())
            _lock(home, held, deadline=0)
            (home / "store").mkdir()
            _delete_abandoned(beside=home)
            with ExitStack() as copying:
                self.is_source_writable = _lock(source, copying, time.monotonic() + original.timeout)
                self._state = self._source_state()
                for file in (file for pattern in _FILES for file in source.glob(pattern)):
                    (copy := home / "store" / file.relative_to(source)).parent.mkdir(exist_ok=True)
                    shutil.copy2(file, copy)
                    copy.chmod(0o600)
        except OSError as error:
            raise StoreError(
                f"The store in {source} cannot be copied for reading: {error.strerror or error}. "
                "See that its files can be read, and that TMPDIR names a folder with room for them."
            ) from error
        super().__init__(home / "store", original.name, original.timeout)

    def is_current(self) -> bool:
        return self._state == self._source_state()

    def close(self) -> None:
        super().close()
        self._delete()

    def _source_state(self) -> tuple[int, int, int] | None:
        with suppress(OSError):
            status = (self._source / DATABASE_FILE).stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return None


def _lock(folder: Path, stack: ExitStack, deadline: float) -> bool:
    """Lock a folder until `stack` is closed. Return False if the folder cannot be written."""
    with suppress(OSError):
        stack.callback((lock := FolderLock(folder)).release)
        lock.acquire(deadline)
        return True
    return False


def _delete_abandoned(beside: Path) -> None:
    """Delete the temporary copies of stores that this user's dead processes left next to `beside`.

    They may hold text that has since been erased from the original.
    """
    for home in beside.parent.glob(f"{_PREFIX}*"):
        with suppress(OSError, StoreError), ExitStack() as held:
            is_own = not home.is_symlink() and home.stat().st_uid == beside.stat().st_uid
            # A copy is locked before its "store" is made. Locking one that is in use raises StoreError.
            if is_own and (home / "store").exists() and _lock(home, held, deadline=0):
                _delete(home, held, os.getpid())


def _delete(folder: Path, held: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves its parent's copy alone.
        held.close()
        shutil.rmtree(folder, ignore_errors=True)
