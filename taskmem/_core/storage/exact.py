"""Exact search, over the vectors of a scope kept in memory.

Chroma's index is approximate, and among many look-alikes it can lose a record altogether. A filtered query of
it also costs as much as the whole collection is large.
"""

import math
import threading
from collections.abc import Iterable

import numpy as np
from cachetools import TLRUCache

from taskmem._core.errors import StoreError
from taskmem._core.model.protocols import Vector

EXACT_RECORDS = 8000
"""A scope with more records than this is searched through Chroma's index, and not in memory."""
_SCOPE_BYTES = 128 << 20
_SMALL_BYTES = 256 << 10
_IDLE_SECONDS = 120


class ScopeVectors:
    """The vectors of one scope's records. For a large scope, only those that are not in Chroma's index."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.searches = 0
        self.listed = False
        """Whether every record of the scope is held or among `unread`."""
        self.unread: list[str] = []
        self._order: list[str] = []
        self._places: dict[str, int] = {}
        self._matrix: Vector = np.empty((0, 0), np.float32)

    def __len__(self) -> int:
        return len(self._order)

    @property
    def size(self) -> int:
        return 600 + 100 * (len(self) + len(self.unread)) + self._matrix.nbytes

    def put(self, id: str, halves: bytes) -> None:
        if (at := self._places.setdefault(id, len(self))) == len(self):
            self._order.append(id)
        if at == len(self._matrix):
            self._matrix = np.resize(self._matrix, (at + at // 4 + 8, len(halves) // 2))
        self._matrix[at] = np.frombuffer(halves, "<f2")

    def remove(self, ids: Iterable[str]) -> None:
        for id in ids:
            if (at := self._places.pop(id, None)) is not None and (last := self._order.pop()) != id:
                self._order[at], self._places[last], self._matrix[at] = last, at, self._matrix[len(self)]

    def nearest(self, vector: Vector, limit: int) -> list[tuple[float, str]]:
        """Return the `limit` nearest as pairs of negated inner product and id, best first."""
        if not self._order:
            return []
        if (dimensions := self._matrix.shape[1]) != len(vector):
            raise StoreError(f"The store's vectors have {dimensions} dimensions, not {len(vector)}.")
        # einsum stays on this thread and treats every row alike, so equal vectors score exactly the same.
        scores = -np.einsum("ij,j->i", self._matrix[: len(self)], vector)
        cut = np.partition(scores, limit - 1)[limit - 1] if len(scores) > limit else np.inf
        near = np.flatnonzero(scores <= cut).tolist()
        return sorted(zip(scores[near].tolist(), (self._order[at] for at in near), strict=True))[:limit]


class KeptScopes:
    """A cache of the `ScopeVectors` that were searched last, limited in bytes.

    A small scope is quick to load again, so it is dropped once idle. Otherwise the scopes of past users would
    pile up.
    """

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._index = ""
        self._kept: TLRUCache[tuple[str, str], ScopeVectors] = TLRUCache(
            _SCOPE_BYTES,
            ttu=lambda _, scope, now: now + (_IDLE_SECONDS if scope.size < _SMALL_BYTES else math.inf),
            getsizeof=lambda scope: min(scope.size, _SCOPE_BYTES // 4),
        )

    def get(self, index: str, kind: str, key: str) -> ScopeVectors:
        with self._mutex:
            if index != self._index:
                self._index = index
                self._kept.clear()
            try:
                scope = self._kept[kind, key]
            except KeyError:
                scope = ScopeVectors()
            if len(scope) + len(scope.unread) > 2 * EXACT_RECORDS:
                scope = ScopeVectors()
            self._kept[kind, key] = scope  # Its idle time starts anew, and its size is counted again.
            return scope

    def note(self, kind: str, key: str, record_id: str) -> None:
        """Tell a cached scope that a record has changed, so that its next search loads the new vector."""
        with self._mutex:
            if (scope := self._kept.get((kind, key))) is not None:
                scope.unread.append(record_id)
