"""Knowing whether a folder's index files can be trusted, before Chroma loads them.

Chroma rewrites those files in place, and torn ones can fail, lose vectors silently or crash the process. So
after each flush that completed, their sizes and times go into a seal. An index that differs from its seal is
discarded.
"""

import contextlib
import json
import os
import shutil
import sqlite3
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from taskmem._backends.chroma.embedded.engine import DATABASE_FILE
from taskmem._backends.chroma.embedded.wipe import wipe
from taskmem._core.errors import StoreError
from taskmem._core.runtime.files import replacing

_ID_MAP = "index_metadata.pickle"
_OWN_NAMES = (
    f"{DATABASE_FILE}*",
    "taskmem.lock",
    "taskmem.queue",
    "taskmem.holder",
    "*taskmem.seal*",
    "????????-????-????-????-????????????/",
)
_FILES = (_ID_MAP, "header.bin", "data_level0.bin", "length.bin", "link_lists.bin")
# Others wait for a rebuild, so an index of more records is left to `reindex`.
_REBUILT_UP_TO = 10_000
_FEW_DELETED = 1000
# Without statistics, SQLite scans the collection for each filter. These are the shape of any large store.
_STATISTICS = (
    ("embeddings", "sqlite_autoindex_embeddings_1", "100000 50000 1"),
    ("embedding_metadata", "sqlite_autoindex_embedding_metadata_1", "500000 5 1"),
    ("embedding_metadata", "embedding_metadata_string_value", "500000 80000 2"),
    ("embedding_metadata", "embedding_metadata_int_value", "100000 50000 2"),
    ("embedding_metadata_array", "embedding_metadata_array_id_key", "100000 5 5"),
    ("embedding_metadata_array", "embedding_metadata_array_key_string", "100000 100000 1"),
)


class Seal:
    """The index files of the collections in one folder. For the holder of its lock, while Chroma is idle."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = folder / "taskmem.seal"
        self._segments: dict[str, Path] = {}
        self._unwiped: set[str] = set()
        try:
            self._sealed: dict[str, dict[str, Any]] = {
                key: dict(value) for key, value in json.loads(self._file.read_bytes()).items()
            }
        except (OSError, ValueError, TypeError, AttributeError):
            self._sealed = {}

    def admit(self, collection: str) -> bool:
        """Call before Chroma first reads a collection. False if its index was discarded, to be refilled."""
        flushed = self.locate(collection)
        index, sealed = self._segments[collection], self._sealed.get(collection, {})
        with self._database() as database, database:
            if not flushed and not sealed.get("broken"):
                _empty(index)  # Chroma's log still holds every vector.
                self._unwiped.add(collection)
                return True
            if (stamps := _stamps(index)) and stamps == sealed.get("stamps"):
                return True
            if stamps and "checksum" in sealed and _checksum(index) == sealed["checksum"]:  # A copied folder.
                self._record(collection, {**sealed, "stamps": stamps})
                return True
            # This mark outlives a crash, so a rebuild that is cut short starts again.
            self._sealed[collection] = {"broken": True}
            self._save()
            _empty(index)
            self._unwiped.add(collection)
            database.execute("DELETE FROM max_seq_id WHERE segment_id = ?", (index.name,))
            return False

    def locate(self, collection: str) -> bool:
        """Learn where a collection's index is. True if Chroma has ever flushed it."""
        with self._database() as database:
            segment, flushed = database.execute(
                "SELECT id, seq_id FROM segments LEFT JOIN max_seq_id ON id = segment_id "
                "WHERE collection = ? AND scope = 'VECTOR'",
                (collection,),
            ).fetchone()
        self._segments[collection] = self._folder / segment
        return bool(flushed)

    def renew(self, collection: str, *, rebuilt: bool = False) -> None:
        """Call after a write that succeeded. It costs one `stat` unless Chroma flushed."""
        index, sealed = self._segments.get(collection), self._sealed.get(collection, {})
        if index is None or (sealed.get("broken") and not rebuilt):
            return
        if collection in self._unwiped:
            with contextlib.suppress(OSError, struct.error):  # Chroma may not have made the files yet.
                _wipe_spare_room(index)
                self._unwiped.remove(collection)
        if not rebuilt and _stamp(index / _ID_MAP) == (sealed.get("stamps") or [None])[0]:
            return
        try:
            stamps = _stamps(index)
            whole = stamps is None or _made_durable(index)
        except (OSError, struct.error):
            stamps, whole = None, False
        self._record(collection, {"stamps": stamps} if whole else {"broken": True})

    def accept_all(self) -> None:
        """Seal what a server that stopped in good order has written."""
        with self._database() as database:
            ours = database.execute(
                "SELECT collection_id FROM collection_metadata WHERE key = 'taskmem'"
            ).fetchall()
        self._segments.clear()
        for (collection,) in ours:
            with contextlib.suppress(TypeError):  # Chroma keeps the metadata of some dropped collections.
                self.locate(collection)
                self.renew(collection)
        self.add_checksums()

    def distrust(self) -> None:
        """Have every admitted index rebuilt at the next opening."""
        for collection in self._segments:
            self._record(collection, {"broken": True})

    def disown_sparse(self) -> list[str]:
        """Have the indexes rebuilt that hold mostly deleted vectors, whose room Chroma never uses again."""
        with self._database() as database:
            joined = "embeddings JOIN segments ON segments.id = segment_id"
            counts = dict(database.execute(f"SELECT collection, count(*) FROM {joined} GROUP BY collection"))
        sparse = []
        for collection, index in self._segments.items():
            live = counts.get(collection, 0)
            with contextlib.suppress(OSError, struct.error):
                if live <= _REBUILT_UP_TO and _slots(index)[0] - live > max(live, _FEW_DELETED):
                    self._record(collection, {"broken": True})
                    sparse.append(collection)
        return sparse

    def forget(self, collection: str) -> None:
        """Remove the files that Chroma leaves behind when a collection is dropped."""
        if index := self._segments.pop(collection, None):
            shutil.rmtree(index, ignore_errors=True)
        self._sealed.pop(collection, None)

    def add_checksums(self) -> None:
        """Let the seal survive a copy of the folder, which changes the files' times."""
        for collection, index in self._segments.items():
            sealed = self._sealed.get(collection, {})
            if "checksum" not in sealed and (stamps := _stamps(index)) and stamps == sealed.get("stamps"):
                with contextlib.suppress(OSError):
                    self._record(collection, {**sealed, "checksum": _checksum(index)})

    def prepare(self) -> None:
        """Create the database file if there is none. Chroma's would be readable by everyone."""
        file = self._folder / DATABASE_FILE
        if not file.exists():
            self._keep_out_of_git()
            file.touch(0o600)
            with self._database() as database:
                # A record is stored three times over, each copy rounded up to whole pages.
                database.executescript("PRAGMA page_size = 1024; VACUUM;")

    def _keep_out_of_git(self) -> None:
        """The folder may hold other things, such as the policy, so only the store's own names are listed."""
        (ignored := self._folder / ".gitignore").touch(0o600)
        with ignored.open("a") as file:
            file.write(
                ("\n" if file.tell() else "/.gitignore\n") + "".join(f"/{name}\n" for name in _OWN_NAMES)
            )

    def tune(self) -> None:
        """Make a filter cost as much as its matches, not as much as the collection."""
        with self._database() as database, database:
            if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'sqlite_stat1'").fetchone():
                database.execute("BEGIN")
                database.execute("ANALYZE sqlite_master")
            known = {index for (index,) in database.execute("SELECT idx FROM sqlite_stat1")}
            if new := [row for row in _STATISTICS if row[1] not in known]:
                database.executemany("INSERT INTO sqlite_stat1 VALUES (?, ?, ?)", new)

    def wiped(self, store: str) -> object:
        """The last request for a wipe of this store that has been carried out."""
        return self._sealed.get(f"wiped {store}", {}).get("asked")

    def wipe(self, requests: dict[str, object]) -> None:
        with self._database() as database:
            wipe(database)
            segments = {name for (name,) in database.execute("SELECT id FROM segments")}
        # A server leaves the index files of a dropped collection, and their spare room may hold any text.
        for file in [*self._folder.glob("????????-????-????-????-????????????/data_level0.bin")]:
            if file.parent.name not in segments:
                shutil.rmtree(file.parent, ignore_errors=True)
        for store, asked in requests.items():
            self._record(f"wiped {store}", {"asked": asked})

    def database_faults(self) -> list[str]:
        with self._database() as database:
            return [
                f"SQLite: {line}" for (line,) in database.execute("PRAGMA quick_check(10)") if line != "ok"
            ]

    @contextlib.contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(self._folder / DATABASE_FILE)) as database:
                yield database
        except (sqlite3.Error, OSError) as error:
            raise StoreError(
                f"The store in {self._folder} cannot be used: {error}. "
                "See that the disk has room; if the database is damaged, restore a backup or an export."
            ) from error

    def _record(self, collection: str, sealed: dict[str, Any]) -> None:
        self._sealed[collection] = sealed
        with contextlib.suppress(OSError):  # A stale seal only costs a rebuild.
            self._save()

    def _save(self) -> None:
        with replacing(self._file) as file:
            file.write(json.dumps(self._sealed).encode())


def _empty(index: Path) -> None:
    if index.exists():
        shutil.rmtree(index)
    index.mkdir(0o700)


def _slots(index: Path) -> tuple[int, int]:
    """How many vectors an index's files hold, deleted ones included, and the bytes of each."""
    return struct.unpack_from("=QQ", (index / "header.bin").read_bytes(), 20)


def _wipe_spare_room(index: Path) -> None:
    """Chroma fills a new index's files from memory that it never cleared, which may hold keys or messages."""
    count, size = _slots(index)
    for name, used in (("data_level0.bin", count * size), ("length.bin", count * 4)):
        with (index / name).open("r+b") as file:
            spare = max(file.seek(0, os.SEEK_END) - used, 0)
            file.seek(used)
            file.write(bytes(spare))


def _stamp(file: Path) -> list[int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def _stamps(index: Path) -> list[list[int] | None] | None:
    stamps = [_stamp(index / name) for name in _FILES]
    return stamps if all(stamps) else None


def _checksum(index: Path) -> int:
    checksum = 0
    for name in _FILES:
        with (index / name).open("rb") as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
    return checksum


def _made_durable(index: Path) -> bool:
    """Chroma neither syncs these files nor notices when the disk had no room for them."""
    for name in _FILES:
        with (index / name).open("r+b") as file:
            os.fsync(file.fileno())
    count, size = _slots(index)
    return bool(
        (index / "data_level0.bin").stat().st_size >= count * size and shutil.disk_usage(index).free > 1 << 20
    )
