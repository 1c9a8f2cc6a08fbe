"""Finds the records nearest to a vector: by comparing all of a small scope, or through Chroma's index.

Vectors are stored in the records' rows, and copied to the index in batches. Until then a row is tagged as
waiting, and is compared directly.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from taskmem._core.model.protocols import Vector
from taskmem._core.storage.exact import EXACT_RECORDS, ScopeVectors
from taskmem._core.storage.packing import oldest_first
from taskmem._core.storage.rows import Row, record_of
from taskmem._core.storage.schema import SEARCHED, Stored
from taskmem._core.storage.view import UNINDEXED, Held, View

READ_AT_ONCE = 1000
"""The most vectors that one search loads into memory.

Until a scope is fully loaded, the index is used too.
"""
_INDEXED_TOGETHER = 32
# The index's vectors are nudged, so it is asked for a few more than are wanted.
_SPARE = 8


def nearest(
    view: View, kind: type[Stored], vector: Vector, keys: Sequence[str], limit: int
) -> dict[str, float]:
    """The ids of the nearest records in these scopes, best first, with their inner products."""
    if limit < 1 or not (index := view.manifest.get("index")):
        return {}
    vector = np.ascontiguousarray(vector, np.float32)
    scopes = {key: view.scopes.get(index, kind.label, key) for key in keys}
    _list_records(view, kind, {key: s for key, s in scopes.items() if not s.listed and s.searches < 2})
    for key, scope in scopes.items():
        with scope.lock:
            scope.searches += 1
            _read(view, index, key, scope, [scope.unread.pop() for _ in scope.unread[:READ_AT_ONCE]])
    found = _exact(view, scopes, vector, limit)
    if large := [key for key, scope in scopes.items() if scope.unread or not scope.listed]:
        found |= _approximate(view, index, kind, large, vector, limit)
    return dict(sorted(found.items(), key=lambda hit: (-hit[1], hit[0]))[:limit])


def index_id(record: Stored, version: str) -> str:
    return f"{record.label} {record.scope.key}/{record.id}/{version}"


def index_entries(held: Iterable[Held]) -> dict[str, dict[str, Vector]]:
    """Return the ids and vectors that each index should hold for these records, by the index's name."""
    entries: dict[str, dict[str, Vector]] = defaultdict(dict)
    for each in held:
        for index, (version, halves) in each.vectors.items():
            if each.record:
                entries[index][index_id(each.record, version)] = unpacked(halves)
    return entries


def is_indexing_due(rows: Sequence[Row]) -> bool:
    """Whether the write of these rows should also index the waiting vectors.

    It is True for about one new vector in 32, chosen by hash, so that short-lived processes need no shared
    counter.
    """
    new = [row.id for row in rows if UNINDEXED in row.tags]
    return len(new) >= _INDEXED_TOGETHER or any(zlib.crc32(n.encode()) % _INDEXED_TOGETHER == 0 for n in new)


def index_waiting(view: View) -> None:
    """Put the waiting vectors into the index. Doing that twice, or by two writers at once, does no harm."""
    view.take(rows := view.store.find([kind.label for kind in SEARCHED], {UNINDEXED: ["waiting"]}))
    held, manifest = view.held({record_of(row.id) for row in rows}), view.manifest
    for index, vectors in index_entries(held.values()).items():
        if index in (manifest.get("index"), manifest.get("next_index")):
            view.store.index(index).put(vectors)
    counted = {name for each in held.values() for ids in each.live for name in ids}
    view.store.retag([row for row in rows if row.id in counted], UNINDEXED, None)


def unpacked(halves: bytes) -> Vector:
    return np.frombuffer(halves, "<f2").astype(np.float32)


def _list_records(view: View, kind: type[Stored], scopes: Mapping[str, ScopeVectors]) -> None:
    """List the records of these scopes whose vectors are to be loaded into memory.

    At a scope's first search that is done only if the scope is small, since the process may never search
    again.
    """
    if not scopes:
        return
    store, where, few = view.store, {"scope": [*scopes]}, min(view.store.page, READ_AT_ONCE)
    is_first = any(scope.searches == 0 for scope in scopes.values())
    rows = store.ids([kind.label], where, few)
    is_listed = len(rows) < few
    if not (is_listed or is_first):
        if len(scopes) > 1:
            for key, scope in scopes.items():
                _list_records(view, kind, {key: scope})
            return
        # A record has two rows or so.
        is_listed = not store.exceeds(kind.label, where, 2 * EXACT_RECORDS)
        rows = store.ids([kind.label], where) if is_listed else []
    elif not is_listed:
        rows = store.ids([kind.label], {UNINDEXED: ["waiting", "missed"]})
        if len(rows) > READ_AT_ONCE:  # All of these must be read now, so only the scopes' own are taken.
            rows = store.ids([kind.label], {UNINDEXED: ["waiting", "missed"], **where})
    for key, scope in scopes.items():
        with scope.lock:
            if is_listed:
                scope.unread, scope.listed = [*oldest_first(rows), *scope.unread], True
            else:
                _read(view, view.manifest["index"], key, scope, oldest_first(rows))


def _read(view: View, index: str, key: str, scope: ScopeVectors, names: Sequence[str]) -> None:
    """Load the present vectors of the named records into the scope's matrix, and drop those that are gone."""
    try:
        found = view.held(names) if names else {}
    except BaseException:
        scope.unread += names
        raise
    for name, held in found.items():
        if held.record and held.record.scope.key == key and index in held.vectors:
            scope.put(name, held.vectors[index][1])
        else:
            scope.remove([name])


def _exact(view: View, scopes: Mapping[str, ScopeVectors], vector: Vector, limit: int) -> dict[str, float]:
    """Search the vectors in memory.

    A hit whose record has been deleted is dropped, and the search repeated.
    """
    while True:
        hits = []
        for key, scope in scopes.items():
            with scope.lock:
                hits += [(score, name, key) for score, name in scope.nearest(vector, limit)]
        best = sorted(hits)[:limit]
        held = view.held(name for _, name, _ in best)
        gone = [(n, key) for _, n, key in best if not ((r := held[n].record) and r.scope.key == key)]
        if not gone:
            return {name: round(-score, 6) for score, name, _ in best}
        for name, key in gone:
            with scopes[key].lock:
                scopes[key].remove([name])


def _approximate(
    view: View, index: str, kind: type[Stored], keys: Sequence[str], vector: Vector, limit: int
) -> dict[str, float]:
    """Search Chroma's index.

    A search of all scopes is tried first, since one with a filter is much slower.
    """
    groups, wanted = [f"{kind.label} {key}" for key in keys], limit + _SPARE
    searched = view.store.index(index)
    for count in (2 * wanted, 16 * wanted):
        near = searched.nearest(vector, count)
        own = [name for name in near if record_of(name) in groups]
        if len(own) >= limit or len(near) < count:
            break
    if len(own) < limit and len(near) >= min(count, view.store.page):
        own = searched.nearest(vector, wanted, groups)
    held = view.held(name.split("/")[1] for name in own[:wanted])
    found = {
        name: each.vectors[index][1] for name, each in held.items() if each.record and index in each.vectors
    }
    # Judged from the stored copies, so that the result does not depend on how the candidates were found.
    matrix = unpacked(b"".join(found.values())).reshape(len(found), len(vector))
    scores = np.einsum("ij,j->i", matrix, vector).tolist()
    return {name: round(score, 6) for name, score in zip(found, scores, strict=True)}
