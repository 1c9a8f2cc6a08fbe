"""A store and its embedder as one asynchronous thing: work runs in threads, and writes are grouped."""

import copy
import functools
import random
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from anyio import CapacityLimiter, to_thread
from anyio.lowlevel import RunVar

from taskmem._core.errors import ReadOnlyError, RemovedError, StoreError
from taskmem._core.model.protocols import Embedder, Vector
from taskmem._core.model.situation import Situation
from taskmem._core.runtime.batching import Grouped
from taskmem._core.runtime.log import logger
from taskmem._core.runtime.threads import in_abandonable_thread, pause
from taskmem._core.storage.embedding import Embedding
from taskmem._core.storage.journal import Journal
from taskmem._core.storage.rows import Store
from taskmem._core.storage.schema import FORMAT
from taskmem._core.storage.transaction import Transaction
from taskmem._core.storage.vectors import TRAIL_DIMENSIONS

T = TypeVar("T")
Work = Callable[[Transaction], T]

# A thread may wait long for another process, so these come from no pool that the application also uses.
_READERS: RunVar[CapacityLimiter] = RunVar("taskmem readers")
_WRITERS: RunVar[CapacityLimiter] = RunVar("taskmem writers")
_THREADS = 64
_TRIES_UNLOCKED, _TRIES = 8, 100


class Database:
    def __init__(
        self,
        store: Store,
        embedding: Embedding,
        migrate: Callable[[Store, Journal], None],
        read_only: bool = False,
    ) -> None:
        """`migrate` brings a store of an earlier format up to date. It is called under the write lock."""
        self._migrate = migrate
        self.store, self.read_only = store, read_only
        self.embedding = embedding
        self.journal = Journal(store)
        self._writes: Grouped[tuple[Work[Any], bool]] = Grouped()
        self._is_removed: Callable[[Mapping[str, Any]], bool] | None = None
        self.has_removed = False
        """Whether text has been removed through this object since the files were last wiped."""

    def unless(self, is_removed: Callable[[Mapping[str, Any]], bool]) -> Self:
        """The same database, for work that must not undo a removal. `is_removed` is given the manifest."""
        guarded = copy.copy(self)
        guarded._is_removed = is_removed
        return guarded

    async def read(self, work: Work[T], *, steady: bool = False) -> T:
        """Run `work` in a thread on a current view. Its changes are discarded.

        On a server, a long `work` may meet later writes. `steady` prevents that, by putting off folds.
        """
        return await in_abandonable_thread(
            functools.partial(self._read, work, steady and self.store.shared),
            _threads(_READERS),
            daemon=self.store.shared,
        )

    async def write(self, work: Work[T], *, alone: bool = False, planned: bool = False) -> T:
        """Run `work` in a thread, and store all of its changes or none.

        It runs beside other writers, and is run again if one of them replaced a record that it replaces.
        Work that removes what others may refer to, or uses the tables directly, must run `alone`.
        `planned` says that the same operation has just read the store, which saves looking at it again.
        """
        self.require_writable()
        work = functools.partial(self._guarded, work)
        write = (
            functools.partial(self._write_alone, work)
            if alone
            else functools.partial(self._write, work, planned)
        )
        return await in_abandonable_thread(write, _threads(_WRITERS), daemon=self.store.shared)

    def require_writable(self) -> None:
        if self.read_only:
            raise ReadOnlyError(
                "This memory is read-only, so nothing was changed. Open it without read_only=True."
            )

    async def wipe(self) -> None:
        await to_thread.run_sync(self.store.wipe)
        self.has_removed = False

    async def close(self) -> None:
        try:
            if self.has_removed:
                await self.wipe()
        finally:
            await to_thread.run_sync(self.store.close)

    async def embedder(self) -> Embedder:
        """The embedder, once it is known to be the store's own."""
        return self.embedding.checked or self.embedding.settle(
            await self.read(lambda _: self.store.manifest())
        )

    async def vectors(self, situations: Sequence[Situation], *, query: bool = False) -> list[Vector]:
        """The vector of each situation: the one to store it under or, with `query`, to search by."""
        return await self.embedding.vectors(await self.embedder(), situations, query) if situations else []

    def _read(self, work: Work[T], locked: bool) -> T:
        while True:
            with self.store.lock(write=locked):
                if self._is_usable(may_migrate=False):
                    return work(Transaction(self.journal.view()))
            with self.store.lock(write=True):
                self._is_usable(may_migrate=True)

    def _guarded(self, work: Work[T], tx: Transaction) -> T:
        if self._is_removed and self._is_removed(self.store.manifest()):
            raise RemovedError("This run was forgotten, or its user erased, while its request was under way.")
        return work(tx)

    def _write(self, work: Work[T], planned: bool) -> T:
        """Writes that queue up are committed together, in one row."""
        result: T = self._writes.submit((work, planned), self._commit)
        return result

    def _write_alone(self, work: Work[T]) -> T:
        with self.store.lock(write=True):
            self._is_usable(may_migrate=True)
            with self.journal.alone() as tx:
                result = work(tx)
                if manifest := self._manifest_for(tx):
                    self.store.set_manifest(manifest)
                return result

    def _commit(self, batch: Sequence[tuple[tuple[Work[Any], bool], Future[Any]]]) -> None:
        locked, planned = not self.store.shared, all(job[1] for job, _ in batch)
        for attempt in range(_TRIES):
            with self.store.lock(write=locked, fresh=attempt > 0 or not planned):
                usable = self._is_usable(may_migrate=locked)
                if locked and self.journal.view().rounds[-1].held:
                    self.journal.tidy()
                if not usable or (view := self.journal.view()).rounds[-1].held:
                    locked = True  # Upkeep has the lock, so taking it is how to wait.
                    continue
                whole = Transaction(view)
                outcomes = [_attempt(whole, work) for (work, _), _ in batch]
                if manifest := self._manifest_for(whole):
                    if locked:
                        self.journal.set_manifest(manifest)
                    if self.store.shared:
                        locked = True
                        continue
                if self.journal.commit(whole):
                    is_due = whole.has_changes and self.journal.is_due(view)
                    break
            pause(random.uniform(0, 0.01 * attempt))
            locked = locked or attempt >= _TRIES_UNLOCKED
        else:
            raise StoreError("Other writers keep changing the records of this write. Try again.")
        for (_, result), (value, error) in zip(batch, outcomes, strict=True):
            result.set_exception(error) if error else result.set_result(value)
        if is_due:
            try:
                with self.store.lock(write=True, wait=False):
                    self.journal.tidy()
            except StoreError as error:  # The write is stored, and a later one will fold it.
                logger.debug("The journal was not folded: {}", error)

    def _is_usable(self, *, may_migrate: bool) -> bool:
        """Refuse a newer format or another embedder. False if the store has yet to be migrated."""
        manifest = self.store.manifest()
        if manifest.get("format", FORMAT) > FORMAT:
            raise StoreError(
                f"This store has format {manifest['format']}, and this taskmem reads up to {FORMAT}. "
                "Upgrade taskmem. Nothing was changed."
            )
        self.embedding.check(manifest)
        is_old = manifest.get("format", FORMAT) < FORMAT or "migrating" in manifest
        if is_old and self.read_only:
            raise StoreError(
                "This store has an earlier format, and a read-only memory cannot migrate it. "
                "Run once: taskmem check --store FOLDER"
            )
        if is_old and may_migrate:
            self._migrate(self.store, self.journal)
        return may_migrate or not is_old

    def _manifest_for(self, tx: Transaction) -> Mapping[str, Any] | None:
        """What the manifest must become before these changes are stored, if it lacks anything."""
        known = manifest = self.store.manifest()
        if tx.has_changes:
            manifest = {"format": FORMAT, **manifest}
        if tx.dimensions:
            manifest = {**manifest, **self.embedding.described()}
            if tx.dimensions != {manifest["dimension"] + TRAIL_DIMENSIONS}:
                raise StoreError("The store's embedder changed during this write. Try again.")
        return None if manifest == known else manifest


def _attempt(whole: Transaction, work: Work[T]) -> tuple[T | None, BaseException | None]:
    """One caller's fault must not fail the others."""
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
