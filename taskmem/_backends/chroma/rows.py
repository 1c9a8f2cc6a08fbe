"""The core's `Store`, on Chroma."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from taskmem._backends.chroma import codec
from taskmem._backends.chroma.embedded.folder import WIPE_DUE
from taskmem._backends.chroma.engine import QUOTA_RECORDS, Metadata, Verb
from taskmem._backends.chroma.index import ChromaIndex
from taskmem._backends.chroma.layout import Layout
from taskmem._backends.chroma.listing import Terms, filter_of, listed
from taskmem._backends.chroma.places import InFolder, OnServer, Place
from taskmem._core.errors import StoreError
from taskmem._core.model.protocols import Where
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.packing import MARK
from taskmem._core.storage.reader import IN_TIME_SECONDS, UNDER_WAY_SECONDS
from taskmem._core.storage.rows import ANY, USES, Row


class ChromaStore:
    """`Store` documents the methods."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._held = threading.local()
        self.shared = isinstance(place, OnServer)

    @property
    def layout(self) -> Layout:
        if (layout := getattr(self._held, "layout", None)) is None:
            raise StoreError("Call this inside `with store.lock(...)`, on the same thread.")
        assert isinstance(layout, Layout)
        return layout

    @property
    def page(self) -> int:
        return self.layout.engine.page

    @contextmanager
    def lock(self, *, write: bool) -> Iterator[None]:
        if getattr(self._held, "layout", None):
            raise StoreError("This thread already holds the store's lock, which cannot be nested.")
        with self._place.session(write=write) as layout:
            self._held.layout = layout
            try:
                yield
            finally:
                self._held.layout = None

    def state(self) -> tuple[str, object]:
        layout = self.layout
        return (layout.root.id if layout.root else ""), (None if self.shared else layout.edition)

    def has_earlier_format(self) -> bool:
        return bool(self.layout.root and "m" in self.layout.root.metadata)

    def clock(self) -> float:
        return self._place.clock()

    def find(self, kinds: Sequence[str], where: Where, most: int | None = None) -> list[Row]:
        return _rows(self._listed(_terms(kinds, where), kinds, most, whole=True))

    def ids(self, kinds: Sequence[str], where: Where, most: int | None = None) -> list[str]:
        return [*self._listed(_terms(kinds, where), kinds, most, whole=False)]

    def exceeds(self, kind: str, where: Where, count: int) -> bool:
        root, terms = self.layout.root, _terms([kind], where)
        return bool(root and self.layout.engine.select(root.id, filter_of(terms), 1, count, False))

    def rows_of(self, records: Sequence[str]) -> list[Row]:
        some = batches(records, min(self.page // 4, 1000))
        return [row for ids in some for row in _rows(self._listed({codec.OF: ids}, (), None, whole=True))]

    def get(self, ids: Sequence[str]) -> list[Row]:
        root, engine = self.layout.root, self.layout.engine
        return [r for some in batches(ids, QUOTA_RECORDS) if root for r in _rows(engine.get(root.id, some))]

    def written_since(self, time: float, most: int) -> list[str]:
        root, later = self.layout.root, {codec.AT: {"$gt": codec.milliseconds(time)}}
        return [*self.layout.engine.select(root.id, later, most, 0, False)] if root else []

    def put(self, rows: Sequence[Row]) -> None:
        """Readers ask for what was put lately, so rows that arrive late are announced again.

        No reader may miss a mark, even one whose writer has died. So on a server it is put with a time far
        ahead, which is set right once it has arrived.
        """
        layout, ids = self.layout, [row.id for row in rows]
        root, began = layout.make(""), self.clock()
        ahead = UNDER_WAY_SECONDS * (self.shared and any(row.kind == MARK for row in rows))
        metadatas = [codec.encode(row, began + ahead) for row in rows]
        layout.writes += 1
        verb: Verb = "add" if self.shared else "upsert"  # An `add` that arrives twice changes no tag back.
        layout.engine.write(verb, root.id, ids, [*map(codec.indexed, ids)], metadatas)
        if ahead or (self.shared and self.clock() - began > IN_TIME_SECONDS):
            self.announce(ids)

    def announce(self, ids: Sequence[str]) -> None:
        """On a slow link, the time that is given allows for how long the request takes."""
        allowed = 0.0
        while True:
            began = self.clock()
            self._update(ids, [{codec.AT: codec.milliseconds(began + allowed)}] * len(ids))
            if (took := self.clock() - began) <= allowed + IN_TIME_SECONDS:
                return
            allowed = 2 * took

    def retag(self, rows: Sequence[Row], tag: str, value: str | None) -> None:
        announced = {codec.AT: codec.milliseconds(self.clock())} if value else {}
        tags = [{tag: value and codec.tagged(row.kind, [value])[0], **announced} for row in rows]
        self._update([row.id for row in rows], tags)

    def delete(self, ids: Sequence[str], *, is_private: bool = False) -> None:
        layout = self.layout
        if not (ids and layout.root):
            return
        layout.writes += 1
        if is_private:
            due = [{WIPE_DUE: repr(self.clock())}]
            layout.engine.write("upsert", layout.root.id, [WIPE_DUE], [codec.indexed(WIPE_DUE)], due)
        for some in batches(ids, QUOTA_RECORDS):
            layout.engine.delete(layout.root.id, some)

    def index(self, name: str) -> ChromaIndex:
        return ChromaIndex(self.layout, name)

    def wipe(self) -> None:
        if isinstance(self._place, InFolder):
            self._place.wipe()

    def close(self) -> None:
        self._place.close()

    def _listed(
        self, terms: Terms, kinds: Sequence[str], most: int | None, *, whole: bool
    ) -> dict[str, Metadata]:
        layout = self.layout
        if not (layout.root and all(terms.values())):
            return {}
        return listed(layout.engine, layout.root.id, terms, kinds, most, whole=whole)

    def _update(self, ids: Sequence[str], metadatas: Sequence[Metadata]) -> None:
        layout = self.layout
        layout.writes += 1
        for some in batches(zip(ids, metadatas, strict=True), layout.engine.write_batch):
            layout.engine.write(
                "update", layout.make("").id, [i for i, _ in some], None, [m for _, m in some]
            )


def _terms(kinds: Sequence[str], where: Where) -> Terms:
    asked = {name: [*values, ANY] if name == USES and values else values for name, values in where.items()}
    terms = {name: [v for kind in kinds for v in codec.tagged(kind, each)] for name, each in asked.items()}
    return terms or {codec.KIND: kinds}


def _rows(records: Mapping[str, Metadata]) -> list[Row]:
    return [codec.decode(id, record) for id, record in records.items()]
