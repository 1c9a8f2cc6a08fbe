"""A cache bounded by the size of its entries."""

from collections.abc import Hashable
from typing import Generic, TypeVar

_K = TypeVar("_K", bound=Hashable)
_V = TypeVar("_V")


class Memo(Generic[_K, _V]):
    """A cache of recently used entries, whose sizes add up to at most about `capacity`.

    It fills one dict to half the capacity, then starts another and drops the one before. So a hit is one dict
    lookup, and threads need no lock.
    """

    def __init__(self, capacity: int) -> None:
        self._half = capacity // 2
        self._size = 0
        self._new: dict[_K, tuple[_V, int]] = {}
        self._old: dict[_K, tuple[_V, int]] = {}

    def get(self, key: _K) -> _V | None:
        entry = self._new.get(key)
        if entry is None and (entry := self._old.get(key)) is not None:
            self.put(key, *entry)
        return None if entry is None else entry[0]

    def put(self, key: _K, value: _V, size: int = 1) -> _V:
        if size <= self._half:
            self._size -= self._new.get(key, (value, 0))[1]
            if self._size + size > self._half:
                self._old, self._new, self._size = self._new, {}, 0
            self._new[key] = (value, size)
            self._size += size
        return value
