"""The asynchronous way into a store: runs transactions in threads, and embeds with the store's embedder."""

import copy
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Self, TypeVar

from anyio import CapacityLimiter, to_thread
from anyio.lowlevel import RunVar

from taskmem._core.errors import ReadOnlyError, RemovedError, StoreError
from taskmem._core.model.messages import Situation
from taskmem._core.model.protocols import Embedder, Vector
from taskmem._core.runtime.threads import Grouped, in_abandonable_thread
from taskmem._core.storage.commit import commit, finish_sweeps
from taskmem._core.storage.embedding import TRAIL_DIMENSIONS, Embedding, index_name
from taskmem._core.storage.schema import FORMAT
from taskmem._core.storage.transaction import OWN_INDEX, Transaction
from taskmem._core.storage.view import Reader

T = TypeVar("T")
Work = Callable[[Transaction], T]

# A thread may wait long for another process, so these come from no pool that the application also uses.
_READERS: RunVar[CapacityLimiter] = RunVar("taskmem readers")
_WRITERS: RunVar[CapacityLimiter] = RunVar("taskmem writers")
_THREADS = 64


class Database:
    def __init__(
        self,
        reader: Reader,
        embedding: Embedding,
        migrate: Callable[[Reader, Embedding], None],
        read_only: bool = False,
    ) -> None:
        """`migrate` brings a store of an earlier format up to date. It is called under the write lock."""
        self._reader, self._migrate = reader, migrate
        self.store, self.read_only = reader.store, read_only
        self.embedding = embedding
        self._writes: Grouped[tuple[Work[Any], bool]] = Grouped()
        self._is_removed: Callable[[Transaction], bool] | None = None
        self._has_looked: bool | None = None
        self._has_swept = [False]
        self._migrating = threading.Lock()

    @property
    def time(self) -> float:
        """The latest time of any write that this process has read or made."""
        return self._reader.time

    def unless(self, is_removed: Callable[[Transaction], bool]) -> Self:
        """Return a handle on the same store whose writes raise RemovedError if `is_removed(tx)` is true.

        It keeps a request that is under way from writing to a run that has been forgotten meanwhile.
        """
        guarded = copy.copy(self)
        guarded._is_removed = is_removed
        return guarded

    def for_one_request(self) -> Self:
        """Return a handle on this store that polls a server for others' writes at its first read only."""
        brief = copy.copy(self)
        brief._has_looked = False
        return brief

    async def read(self, work: Work[T]) -> T:
        """Call `work` with a transaction in a thread, and return its result. Any changes are discarded.

        It sees every write acknowledged before it began, and on a server perhaps some later ones.
        """
        read = functools.partial(self._read, work, not self._has_looked)
        result = await in_abandonable_thread(read, _threads(_READERS), daemon=self.store.shared)
        self._has_looked = None if self._has_looked is None else True
        return result

    async def write(self, work: Work[T], *, planned: bool = False) -> T:
        """Call `work` with a transaction in a thread, and store all of its changes or none.

        On a server, concurrent writes are merged when they are read. Pass `planned` if the caller has just
        read the store, to skip checking the server again for other clients' writes.
        """
        self.require_writable()
        job = (functools.partial(self._guarded, work), planned)
        write = functools.partial(self._writes.submit, job, self._commit)
        result: T = await in_abandonable_thread(write, _threads(_WRITERS), daemon=self.store.shared)
        return result

    def require_writable(self) -> None:
        if self.read_only:
            raise ReadOnlyError(
                "This memory is read-only, so nothing was changed. Open it without read_only=True."
            )

    async def wipe(self) -> None:
        await to_thread.run_sync(self.store.wipe)

    async def close(self) -> None:
        await to_thread.run_sync(self.store.close)

    async def embedder(self) -> Embedder:
        """Return the embedder. Raises StoreError if the store was embedded with another one."""
        return self.embedding.checked or self.embedding.settle(await self.read(lambda tx: tx.manifest))

    async def vectors(self, situations: Sequence[Situation], *, query: bool = False) -> list[Vector]:
        """Embed an agent's situations (task, request, observation) to store or, with `query`, to search."""
        return await self.embedding.vectors(await self.embedder(), situations, query) if situations else []

    def _read(self, work: Work[T], fresh: bool) -> T:
        with self.store.lock(write=False):
            if not self.store.has_earlier_format():
                return work(self._begin(fresh))
        with self.store.lock(write=True):
            self._migrate_if_due()
            return work(self._begin(True))

    def _guarded(self, work: Work[T], tx: Transaction) -> T:
        if self._is_removed and self._is_removed(tx):
            raise RemovedError("This run was forgotten, or its user erased, while its request was under way.")
        return work(tx)

    def _commit(self, batch: Sequence[tuple[tuple[Work[Any], bool], Future[Any]]]) -> None:
        """Run the writes that have queued up, and store all their changes with one request."""
        with self.store.lock(write=True):
            self._migrate_if_due()
            whole = self._begin(not all(planned for (_, planned), _ in batch))
            if not self._has_swept[0]:  # A removal may have been interrupted.
                finish_sweeps(whole)
                self._has_swept[0] = True
            outcomes = [_attempt(whole, work) for (work, _), _ in batch]
            self._describe_vectors(whole)
            try:
                commit(self._reader, whole)
            except BaseException:
                self._has_swept[0] = False
                raise
        for (_, result), (value, error) in zip(batch, outcomes, strict=True):
            result.set_exception(error) if error else result.set_result(value)

    def _begin(self, fresh: bool) -> Transaction:
        """Start a transaction. Raises StoreError if the store was embedded with another model."""
        tx = Transaction(self._reader.view(fresh=fresh))
        self.embedding.check(tx.manifest)
        return tx

    def _migrate_if_due(self) -> None:
        if not self.store.has_earlier_format():
            return
        if self.read_only and self.store.shared:  # Of a folder it has a private copy.
            raise StoreError(
                "This store has an earlier format, and a read-only memory cannot migrate it. "
                "Run once: taskmem check --store URL"
            )
        with self._migrating:  # On a server, the store's lock lets in all the threads.
            if self.store.has_earlier_format():
                self._migrate(self._reader, self.embedding)

    def _describe_vectors(self, tx: Transaction) -> None:
        """Record in the store which embedder made a transaction's new vectors, and assign their index."""
        puts = [put for put in tx.changed.values() if put and OWN_INDEX in put.vectors]
        if not puts:
            return
        described = {**tx.manifest, **self.embedding.described()}
        sizes = {vector.size for put in puts if (vector := put.vectors[OWN_INDEX]) is not None}
        if sizes != {described["dimension"] + TRAIL_DIMENSIONS}:
            raise StoreError("The store's embedder changed during this write. Try again.")
        index = described.get("index") or index_name(described)
        tx.set_manifest(**{**described, "format": FORMAT, "index": index})
        for put in puts:
            vectors = {index if name == OWN_INDEX else name: each for name, each in put.vectors.items()}
            tx.changed[put.record.id] = replace(put, vectors=vectors)


def _attempt(whole: Transaction, work: Work[T]) -> tuple[T | None, BaseException | None]:
    """Run one queued write, and return (result, error). A failure drops only that write's changes."""
    try:
        value = work(part := whole.nested())
    except Exception as error:  # noqa: BLE001
        return None, error
    whole.keep(part)
    return value, None


def _threads(pool: RunVar[CapacityLimiter]) -> CapacityLimiter:
    if pool.get(None) is None:
        pool.set(CapacityLimiter(_THREADS))
    return pool.get()
