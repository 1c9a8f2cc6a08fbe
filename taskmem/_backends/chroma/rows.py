"""Implements the `Store` protocol on Chroma. See `_core/storage/rows.py` for what each method does.

Each `Row` is one Chroma record, whose metadata holds the row's data in base64, its verdict and its tags. A
tag's value is prefixed with the row's kind, as in "note root". That keeps filters narrow, since Chroma reads
all matches of each term before it combines them.
"""

import binascii
import hashlib
import threading
import time
import uuid
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import numpy as np

from taskmem._backends.chroma.engine import Collection, Engine, Filter, Metadata, QuotaError
from taskmem._core.errors import StoreError
from taskmem._core.model.protocols import Vector, Where
from taskmem._core.runtime.threads import batches
from taskmem._core.storage.facts import MARK
from taskmem._core.storage.rows import ANY, USES, Row, record_of
from taskmem._core.storage.schema import FORMAT
from taskmem._core.storage.view import IN_TIME_SECONDS, UNDER_WAY_SECONDS

DEFAULT_NAME = "taskmem"
LABEL = {"taskmem": FORMAT, "generation": 0}
"""The metadata of the rows' collection. Earlier releases need `generation` to report a newer format."""

# Every write rereads the log since the last flush, and a flush costs as much as the collection is large.
_FLUSH = {"space": "ip", "sync_threshold": 128}
_SEARCHED_INDEX = {**_FLUSH, "max_neighbors": 24, "ef_construction": 100, "ef_search": 600}
_UNUSED_INDEX = {**_FLUSH, "max_neighbors": 4, "ef_construction": 4}


def is_store(collection: Collection) -> bool:
    """Whether a Chroma collection is the main one of a taskmem store, and not an index or someone else's."""
    return "taskmem" in collection.metadata and "generation" in collection.metadata


class Layout:
    """Finds and creates a store's collections. A collection that taskmem did not write raises StoreError.

    The methods take the `suffix` of the collection `NAME.suffix`, or "" for `NAME` itself.
    """

    def __init__(self, engine: Engine, name: str) -> None:
        self.engine, self.name = engine, name
        self.edition = uuid.uuid4().int
        """Goes up with each write through this object. No two Layouts start at the same number."""
        self._found: dict[str, Collection] = {}
        self.find("")

    @property
    def root(self) -> Collection | None:
        """The Chroma collection that holds the store's data, or None if the last lookup found none."""
        return self._found.get("")

    def find(self, suffix: str, *, afresh: bool = False) -> Collection | None:
        if (afresh or suffix not in self._found) and (found := self.engine.find(self._named(suffix))):
            version = found.metadata.get("taskmem")
            if isinstance(version, int) and version > FORMAT:
                raise StoreError(
                    f"The store in {self.engine.location} has format {version}, newer than this taskmem's "
                    f"({FORMAT}). It was left untouched. Upgrade taskmem to open it."
                )
            if not isinstance(version, int) or is_store(found) == bool(suffix):
                raise StoreError(
                    f"The collection '{found.name}' in {self.engine.location} was written by something other "
                    "than this store, and was left untouched. Choose another collection_name or folder."
                )
            self._found[suffix] = found
        return self._found.get(suffix)

    def make(self, suffix: str) -> Collection:
        """Return the store's Chroma collection `NAME.suffix` (`NAME` for ""), creating it if need be."""
        if found := self.find(suffix):
            return found
        metadata, hnsw = ({"taskmem": FORMAT}, _SEARCHED_INDEX) if suffix else (LABEL, _UNUSED_INDEX)
        self.engine.create(self._named(suffix), metadata, hnsw)
        # It is looked up again, since another client may have been faster.
        if not (made := self.find(suffix)):
            raise StoreError(f"The collection '{self._named(suffix)}' was dropped as it was made. Try again.")
        self.engine.load(made.id)
        return made

    def drop(self, suffix: str) -> None:
        if found := self.find(suffix):
            self.engine.drop(found.name)
            self._found.pop(suffix, None)

    def _named(self, suffix: str) -> str:
        return f"{self.name}.{suffix}" if suffix else self.name


_NUDGE = 0.5
_CANDIDATES = 48
_SAME_DISTANCE = 0.001


def nudged(id: str, vector: Vector | None = None) -> Vector:
    """Return `vector` plus noise that is seeded by `id`, since Chroma's index loses near-equal vectors.

    The noise is at a right angle to the vector, so it hardly changes the score of a close match. Without a
    `vector`, return only noise: Chroma demands a vector even for records that we never search.
    """
    vector = np.zeros(4, np.float32) if vector is None else vector
    seeded = hashlib.shake_128(id.encode()).digest(len(vector))
    noise = np.frombuffer(seeded, np.int8).astype(np.float32) + 0.5
    noise -= (noise @ vector) * vector
    return np.asarray(vector + _NUDGE * noise / max(float(np.linalg.norm(noise)), 1e-6), np.float32)


class ChromaIndex:
    def __init__(self, layout: Layout, name: str) -> None:
        self._layout, self._engine, self._suffix = layout, layout.engine, f"index.{name}"

    def put(self, vectors: Mapping[str, Vector]) -> None:
        collection = self._layout.make(self._suffix).id
        held = self._engine.get(collection, [*vectors])  # Indexing these again would cut others' links.
        for ids in batches((id for id in vectors if id not in held), self._engine.write_batch):
            groups = [{"group": record_of(id)} for id in ids]
            self._engine.write("upsert", collection, ids, [nudged(id, vectors[id]) for id in ids], groups)

    def delete(self, ids: Sequence[str]) -> None:
        if found := self._layout.find(self._suffix):
            self._engine.delete(found.id, ids)

    def nearest(self, vector: Vector, limit: int, groups: Sequence[str] = ()) -> list[str]:
        found, where = self._layout.find(self._suffix), {"group": {"$in": list(groups)}} if groups else None
        return [*self._engine.query(found.id, [vector], limit, where)[0]] if found else []

    def missed(self, vectors: Mapping[str, Vector]) -> list[str]:
        if not (vectors and (found := self._layout.find(self._suffix))):
            return [*vectors]
        held = self._engine.get(found.id, [*vectors])
        answers = self._engine.query(found.id, [*vectors.values()], _CANDIDATES)
        # A vector is not missed if equal ones fill the answer: a search has no way to prefer it.
        return [
            id
            for id, near in zip(vectors, answers, strict=True)
            if id not in near
            and (id not in held or len(near) < _CANDIDATES or max(near.values()) > _SAME_DISTANCE)
        ]

    def drop(self) -> None:
        self._layout.drop(self._suffix)


OF, _KIND, _AT, _PART = "of", "kind", "at", "part"
"""Keys of the metadata: the row's record, its kind, when it was put, and a hash that splits long listings."""
_NOT_TAGS = frozenset({OF, _KIND, _AT, _PART, "batch", "correctness", "score", "out_of", "comment"})
_PARTS, _PARTS_AT_ONCE = 4096, 256
_VALUE_CHARS, _PREDICATES = 4000, 8  # Distributed Chroma's quotas for a value and for a filter.


class ChromaStore(ABC):
    """The base of the stores that keep their data in Chroma: in a folder, in memory or on a server."""

    shared = False

    def __init__(self) -> None:
        self._held = threading.local()

    @abstractmethod
    def session(self, *, write: bool) -> AbstractContextManager[Layout]:
        """Open the store for a `with` block, and yield the object that finds its Chroma collections."""

    def wipe(self) -> None:  # noqa: B027 - only a folder has files
        pass

    def close(self) -> None:  # noqa: B027 - a store in memory outlives this
        pass

    @contextmanager
    def lock(self, *, write: bool) -> Iterator[None]:
        with self.session(write=write) as self._held.layout:
            try:
                yield
            finally:
                self._held.layout = None

    @property
    def layout(self) -> Layout:
        layout: Layout | None = getattr(self._held, "layout", None)
        if layout is None:
            raise StoreError("Call this inside `with store.lock(...)`, on the same thread.")
        return layout

    @property
    def page(self) -> int:
        return self.layout.engine.page

    def state(self) -> tuple[str, object]:
        layout = self.layout
        return (layout.root.id if layout.root else ""), (None if self.shared else layout.edition)

    def has_earlier_format(self) -> bool:
        return bool(self.layout.root and "m" in self.layout.root.metadata)

    def clock(self) -> float:
        return time.time_ns() / 1e9

    def find(self, kinds: Sequence[str], where: Where, most: int | None = None) -> list[Row]:
        return decoded(self._list(_terms(kinds, where), kinds, most, whole=True))

    def ids(self, kinds: Sequence[str], where: Where, most: int | None = None) -> list[str]:
        return [*self._list(_terms(kinds, where), kinds, most, whole=False)]

    def exceeds(self, kind: str, where: Where, count: int) -> bool:
        root = self.layout.root
        return bool(root and self.layout.engine.select(root.id, _filter(_terms([kind], where)), 1, count))

    def rows_of(self, records: Sequence[str]) -> list[Row]:
        groups = batches(records, min(self.page // 4, 1000))
        return [row for some in groups for row in decoded(self._list({OF: some}, (), None, whole=True))]

    def get(self, ids: Sequence[str]) -> list[Row]:
        root = self.layout.root
        return decoded(self.layout.engine.get(root.id, ids)) if root else []

    def written_since(self, time: float, most: int) -> list[str]:
        root = self.layout.root
        return [*self.layout.engine.select(root.id, {_AT: {"$gt": int(time * 1000)}}, most)] if root else []

    def put(self, rows: Sequence[Row]) -> None:
        """Write these database rows to Chroma in one request, each with a timestamp.

        Other clients find new rows by polling for recent timestamps, so after a slow request the timestamps
        are renewed. A removal is first dated in the future and then corrected, so that no client misses the
        removal even if this process dies.
        """
        layout, ids = self.layout, [row.id for row in rows]
        root, began = layout.make(""), self.clock()
        ahead = UNDER_WAY_SECONDS if self.shared and any(row.kind == MARK for row in rows) else 0
        metadatas = [_encoded(row, began + ahead) for row in rows]
        layout.edition += 1
        verb = "add" if self.shared else "upsert"  # An `add` that arrives twice changes no tag back.
        layout.engine.write(verb, root.id, ids, [*map(nudged, ids)], metadatas)
        if ahead or (self.shared and self.clock() - began > IN_TIME_SECONDS):
            self.announce(ids)

    def announce(self, ids: Sequence[str]) -> None:
        delay = 0.0  # If the request is slow, it is sent again with a time that allows for that.
        while True:
            began = self.clock()
            self._update({id: {_AT: int((began + delay) * 1000)} for id in ids})
            if (took := self.clock() - began) <= delay + IN_TIME_SECONDS:
                return
            delay = 2 * took

    def retag(self, rows: Sequence[Row], tag: str, value: str | None) -> None:
        announced = {_AT: int(self.clock() * 1000)} if value else {}
        self._update({row.id: {tag: value and f"{row.kind} {value}", **announced} for row in rows})

    def delete(self, ids: Sequence[str], *, is_private: bool = False) -> None:
        layout = self.layout
        if ids and layout.root:
            layout.edition += 1
            if is_private:  # `Seal.is_wipe_due` looks for this record, even after a crash.
                due = {"wipe": repr(self.clock())}
                layout.engine.write("upsert", layout.root.id, ["wipe"], [nudged("wipe")], [due])
            layout.engine.delete(layout.root.id, ids)

    def index(self, name: str) -> ChromaIndex:
        return ChromaIndex(self.layout, name)

    def _update(self, changes: Mapping[str, Metadata]) -> None:
        layout = self.layout
        layout.edition += 1
        for ids in batches(changes, layout.engine.write_batch):
            layout.engine.write("update", layout.make("").id, ids, None, [changes[id] for id in ids])

    def _list(
        self, terms: Where, kinds: Sequence[str], most: int | None, *, whole: bool
    ) -> dict[str, Metadata]:
        """Return by id the Chroma records that have, for each key of `terms`, one of the listed values.

        `most` limits their number, and `whole` includes their metadata. Paging by offset is unreliable on a
        server, so a filter with too many matches is split into several.
        """
        engine, root = self.layout.engine, self.layout.root
        if not (root and all(terms.values())):
            return {}

        def in_parts(parts: list[Where]) -> dict[str, Metadata]:
            found: dict[str, Metadata] = {}
            for part in parts:
                if most is None or len(found) < most:
                    found |= self._list(part, kinds, most and most - len(found), whole=whole)
            return found

        if len(terms.get(USES, ())) > _PREDICATES - len(terms):
            return in_parts(_halves(terms, USES))
        longest, limit = max(terms, key=lambda key: len(terms[key])), min(most or engine.page, engine.page)
        with suppress(QuotaError):  # The filter is then halved. If it cannot be, `select_all` raises again.
            page = engine.select(root.id, _filter(terms), limit, whole=whole)
            if len(page) < limit or limit == most:
                return page
            if self.shared and kinds and _PART not in terms:
                others = {key: values for key, values in terms.items() if key != _KIND}
                hashes = [f"{kind} {number}" for kind in kinds for number in range(_PARTS)]
                return in_parts([{**others, _PART: some} for some in batches(hashes, _PARTS_AT_ONCE)])
        if self.shared and len(terms[longest]) > 1:
            return in_parts(_halves(terms, longest))
        return engine.select_all(root.id, _filter(terms), whole=whole)


def _terms(kinds: Sequence[str], where: Where) -> Where:
    """Translate a filter on tags into the values that Chroma's metadata holds, which begin with the kind.

    For example, `["note"]` and `{"scope": ["root"]}` give `{"scope": ["note root"]}`.
    """
    asked = {tag: [*values, ANY] if tag == USES and values else values for tag, values in where.items()}
    terms = {tag: [f"{kind} {value}" for kind in kinds for value in values] for tag, values in asked.items()}
    return terms or {_KIND: kinds}


def _halves(terms: Where, key: str) -> list[Where]:
    middle = len(terms[key]) // 2
    return [{**terms, key: terms[key][:middle]}, {**terms, key: terms[key][middle:]}]


def _filter(terms: Where) -> Filter:
    each: list[Filter] = [{key: {"$in": list(values)}} for key, values in terms.items() if key != USES]
    if either := [{USES: {"$contains": value}} for value in terms.get(USES, ())]:
        each.append({"$or": either} if len(either) > 1 else either[0])
    return {"$and": each} if len(each) > 1 else next(iter(each), None)


def _encoded(row: Row, time: float) -> Metadata:
    record = record_of(row.id)
    part = f"{row.kind} {zlib.crc32(record.encode()) % _PARTS}"
    metadata: dict[str, Any] = {OF: record, _KIND: row.kind, _AT: int(time * 1000), _PART: part, **row.plain}
    if row.batch:
        metadata["batch"] = row.batch
    for tag, value in row.tags.items():
        metadata[tag] = (
            f"{row.kind} {value}" if isinstance(value, str) else [f"{row.kind} {v}" for v in value]
        )
    text = binascii.b2a_base64(row.data, newline=False).decode()
    for number, start in enumerate(range(0, len(text), _VALUE_CHARS)):
        metadata[f"data{number}"] = text[start : start + _VALUE_CHARS]
    return metadata


def joined_base64(metadata: Metadata, prefix: str) -> str:
    """Reassemble a long base64 text that is split over the metadata keys `prefix` + 0, 1, 2 and so on."""
    pieces: list[str] = []
    while isinstance(piece := metadata.get(f"{prefix}{len(pieces)}"), str):
        pieces.append(piece)
    return "".join(pieces)


def decoded(records: Mapping[str, Metadata]) -> list[Row]:
    """Convert Chroma's metadata, by id, into `Row` objects. Damage is left for checksums to catch."""
    rows = []
    for id, metadata in records.items():
        kind, data = str(metadata.get(_KIND, "")), b""
        with suppress(ValueError):
            data = binascii.a2b_base64(joined_base64(metadata, "data"))
        tags = {
            key: value[len(kind) + 1 :]
            for key, value in metadata.items()
            if key not in _NOT_TAGS and isinstance(value, str) and not key.startswith("data")
        }
        rows.append(Row(id, kind, data, tags, metadata.get("batch", "")))
    return rows
