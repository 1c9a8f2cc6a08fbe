"""Looks after Chroma's files: finds half-written vector indexes, and erases deleted text from the database.

Chroma rewrites its index files in place, and half-written ones can lose vectors silently or crash the
process. So after each complete write, their sizes and times are noted in the file `taskmem.seal`. An index
that differs from that note is discarded before Chroma loads it.
"""

import json
import os
import shutil
import sqlite3
import struct
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from taskmem._backends.chroma.embedded.engine import DATABASE_FILE
from taskmem._core.errors import StoreError
from taskmem._core.runtime.files import replacing

INDEX_FOLDERS = "????????-????-????-????-????????????"
_ID_MAP = "index_metadata.pickle"
_FILES = (_ID_MAP, "header.bin", "data_level0.bin", "length.bin", "link_lists.bin")
_OWN_NAMES = (f"{DATABASE_FILE}*", "taskmem.lock", "taskmem.queue", "taskmem.holder", "*taskmem.seal*")
_BROKEN = {"broken": True}
_REBUILT_UP_TO = 10_000  # Others wait for a rebuild, so a larger index is left to `reindex`.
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
_WIPE_REQUESTS = """
FROM embedding_metadata WHERE key = 'wipe' AND id IN (
    SELECT id FROM embeddings WHERE segment_id IN (SELECT id FROM segments) AND embedding_id = 'wipe'
)"""
# Chroma's log keeps each write until the next flush of the index, which needs only the live records' vectors.
_WIPE = f"""
BEGIN;
DELETE FROM embeddings WHERE segment_id NOT IN (SELECT id FROM segments);
DELETE FROM embedding_metadata WHERE id NOT IN (SELECT id FROM embeddings);
DELETE FROM embeddings_queue WHERE substr(topic, -36) NOT IN (SELECT id FROM collections);
CREATE TEMPORARY VIEW applied AS
    SELECT log.seq_id, log.id, segments.id AS segment FROM embeddings_queue AS log
    JOIN segments ON segments.collection = substr(log.topic, -36) AND segments.scope = 'METADATA'
    JOIN collection_metadata AS ours ON ours.collection_id = segments.collection AND ours.key = 'taskmem'
    JOIN max_seq_id AS done ON done.segment_id = segments.id AND log.seq_id <= done.seq_id;
DELETE FROM embeddings_queue WHERE vector IS NOT NULL AND seq_id IN (
    SELECT seq_id FROM applied
    WHERE NOT EXISTS (SELECT 1 FROM embeddings WHERE segment_id = segment AND embedding_id = applied.id)
);
UPDATE embeddings_queue SET metadata = NULL WHERE seq_id IN (SELECT seq_id FROM applied);
COMMIT;
VACUUM;
DELETE {_WIPE_REQUESTS};
"""


class Seal:
    """Detects half-written index files in a Chroma folder, and erases deleted text from its database.

    Use it only while holding the folder's lock, and while Chroma is idle.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._indexes: dict[str, Path] = {}
        """The index folder of each collection that has been admitted, by the collection's id."""
        self._sealed: dict[str, dict[str, Any]] = {}
        with suppress(OSError, ValueError, TypeError, AttributeError):
            noted = json.loads((folder / "taskmem.seal").read_bytes())
            self._sealed = {collection: dict(state) for collection, state in noted.items()}
        if not (folder / DATABASE_FILE).exists():
            self._create_database()

    def admit(self, collection: str) -> bool:
        """Check a collection's index files against `taskmem.seal`, before Chroma first reads them.

        Return False if they may be damaged. They are then deleted, and the caller must rebuild the index.
        """
        with self._database() as database:
            segment, was_flushed = database.execute(
                "SELECT id, seq_id FROM segments LEFT JOIN max_seq_id ON id = segment_id "
                "WHERE collection = ? AND scope = 'VECTOR'",
                (collection,),
            ).fetchone()
            index = self._indexes[collection] = self._folder / segment
            sealed, stamps = self._sealed.get(collection, {}), _stamps(index)
            if was_flushed and all(stamps) and stamps == sealed.get("stamps"):
                return True
            if was_flushed and all(stamps) and _checksum(index) == sealed.get("checksum"):  # A copied folder.
                self._record(collection, {**sealed, "stamps": stamps})
                return True
            is_in_log = not was_flushed and sealed != _BROKEN  # Chroma's log still holds every vector.
            if not is_in_log:  # The note outlives a crash, so a rebuild that is cut short starts again.
                self._sealed[collection] = _BROKEN
                self._save()
                database.execute("DELETE FROM max_seq_id WHERE segment_id = ?", (segment,))
            if index.exists():
                shutil.rmtree(index)
            index.mkdir(0o700)
            return is_in_log

    def renew(self, collection: str, *, rebuilt: bool = False) -> None:
        """Record the sizes and times of a collection's index files, so that later damage can be detected.

        An index that was marked as broken stays so, unless the caller has `rebuilt` it.
        """
        index, sealed = self._indexes.get(collection), self._sealed.get(collection, {})
        if index is None or (not rebuilt and (sealed == _BROKEN or sealed.get("stamps") == _stamps(index))):
            return
        was_flushed = (index / _ID_MAP).exists()
        is_whole = not was_flushed
        with suppress(OSError, struct.error):  # Before the first flush, the files may not exist yet.
            _clear_spare_room(index)
            is_whole = is_whole or _make_durable(index)
        self._sealed[collection] = {"stamps": _stamps(index)} if is_whole else _BROKEN
        if was_flushed or rebuilt:
            self._record(collection, self._sealed[collection])

    def add_checksums(self) -> None:
        """Record the index files' checksums, so that a copy with new file times needs no rebuild."""
        for collection, index in self._indexes.items():
            if all(stamps := _stamps(index)) and self._sealed.get(collection) == {"stamps": stamps}:
                with suppress(OSError):
                    self._record(collection, {"stamps": stamps, "checksum": _checksum(index)})

    def distrust(self) -> None:
        """Mark every vector index in use as broken, so that it is rebuilt when the folder is next opened."""
        for collection in self._indexes:
            self._record(collection, _BROKEN)

    def distrust_sparse(self) -> bool:
        """Mark for rebuilding the indexes that hold mostly deleted vectors. Return whether there were any."""
        with self._database() as database:
            joined = "embeddings JOIN segments ON segments.id = segment_id"
            counts = dict(database.execute(f"SELECT collection, count(*) FROM {joined} GROUP BY collection"))
        found = False
        for collection, index in self._indexes.items():
            live = counts.get(collection, 0)
            with suppress(OSError, struct.error):
                if live <= _REBUILT_UP_TO and _slots(index)[0] - live > max(live, _FEW_DELETED):
                    self._record(collection, _BROKEN)
                    found = True
        return found

    def delete_dropped_indexes(self) -> None:
        """Remove the files that Chroma leaves behind when a collection is dropped."""
        with self._database() as database:
            segments = {name for (name,) in database.execute("SELECT id FROM segments")}
        for file in [*self._folder.glob(f"{INDEX_FOLDERS}/data_level0.bin")]:
            if file.parent.name not in segments:
                shutil.rmtree(file.parent, ignore_errors=True)

    def tune(self) -> None:
        """Give statistics to the query planner of Chroma's SQLite file, so that filters avoid full scans."""
        with self._database() as database:
            if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'sqlite_stat1'").fetchone():
                database.execute("BEGIN")
                database.execute("ANALYZE sqlite_master")
            known = {index for (index,) in database.execute("SELECT idx FROM sqlite_stat1")}
            if new := [row for row in _STATISTICS if row[1] not in known]:
                database.executemany("INSERT INTO sqlite_stat1 VALUES (?, ?, ?)", new)

    def is_wipe_due(self) -> bool:
        """Whether a store in this folder has deleted private text since the last `wipe`."""
        with self._database() as database:
            return bool(database.execute(f"SELECT 1 {_WIPE_REQUESTS}").fetchone())

    def wipe(self) -> None:
        """Rewrite the database without the text of deleted records. Stop Chroma first."""
        self.delete_dropped_indexes()
        with self._database() as database:
            database.executescript(_WIPE)

    def database_faults(self) -> list[str]:
        with self._database() as database:
            lines = [line for (line,) in database.execute("PRAGMA quick_check(10)")]
        return [f"SQLite: {line}" for line in lines if line != "ok"]

    def _create_database(self) -> None:
        """Create the database file for its owner only, and keep the store's own files out of git."""
        (ignored := self._folder / ".gitignore").touch(0o600)
        with ignored.open("a") as file:
            file.write("\n" if file.tell() else "/.gitignore\n")
            file.writelines(f"/{name}\n" for name in (*_OWN_NAMES, f"{INDEX_FOLDERS}/"))
        (self._folder / DATABASE_FILE).touch(0o600)
        with self._database() as database:
            # A record is stored three times over, each copy rounded up to whole pages.
            database.executescript("PRAGMA page_size = 1024; VACUUM;")

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._folder / DATABASE_FILE)) as database, database:
                yield database
        except (sqlite3.Error, OSError) as error:
            raise StoreError(
                f"The store in {self._folder} cannot be used: {error}. "
                "See that the disk has room; if the database is damaged, restore a backup or an export."
            ) from error

    def _record(self, collection: str, state: dict[str, Any]) -> None:
        self._sealed[collection] = state
        with suppress(OSError):  # An outdated seal only costs a rebuild.
            self._save()

    def _save(self) -> None:
        with replacing(self._folder / "taskmem.seal") as file:
            file.write(json.dumps(self._sealed).encode())


def _slots(index: Path) -> tuple[int, int]:
    """Return how many vectors an index's files hold, deleted ones included, and the bytes per vector."""
    return struct.unpack_from("=QQ", (index / "header.bin").read_bytes(), 20)


def _clear_spare_room(index: Path) -> None:
    """Zero the unused parts of an index. Chroma fills them from uncleared memory, which may hold secrets."""
    count, size = _slots(index)
    for name, used in ("data_level0.bin", count * size), ("length.bin", 0):
        with (index / name).open("r+b") as file:
            spare = max(file.seek(0, os.SEEK_END) - used, 0)
            file.seek(used)
            file.write(bytes(spare))


def _make_durable(index: Path) -> bool:
    """Flush an index's files to disk, and return False if a full disk may have truncated them."""
    for name in _FILES:
        with (index / name).open("r+b") as file:
            os.fsync(file.fileno())
    count, size = _slots(index)
    return (index / "data_level0.bin").stat().st_size >= count * size and shutil.disk_usage(
        index
    ).free > 1 << 20


def _stamps(index: Path) -> list[list[int]]:
    """Return the size and time of each file of an index, or [] for a file that is missing."""
    stamps: list[list[int]] = [[] for _ in _FILES]
    for stamp, name in zip(stamps, _FILES, strict=True):
        with suppress(OSError):
            status = os.stat(f"{index}/{name}")
            stamp += status.st_size, status.st_mtime_ns
    return stamps


def _checksum(index: Path) -> int:
    checksum = 0
    for name in _FILES:
        with (index / name).open("rb") as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
    return checksum
