"""The methods of a memory that look at what is stored, or remove it."""

import functools
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal

from taskmem._core import manage, removal
from taskmem._core.database import T, Work
from taskmem._core.episodes import find_episode
from taskmem._core.errors import InputError, NotFoundError, TaskMemError
from taskmem._core.history import safe
from taskmem._core.log import warn
from taskmem._core.records import Episode, Maintained, Note, Rule, Step
from taskmem._core.scope import Scope, check_name
from taskmem._core.stored import KINDS, Stored, StoredState
from taskmem._core.text import digest
from taskmem._core.transaction import PAGE, Transaction
from taskmem._core.views import episode_view, view
from taskmem._parts import Parts

RecordKind = Literal["step", "note", "rule", "episode"]


class Browsing:
    """The half of `TaskMem` that is not about learning."""

    _parts: Parts
    _scope: Scope

    async def get(self, id: str) -> Step | Rule | Note | None:
        """The step, rule or note with this id; None if this view has none."""
        check_name("id", id)

        def load(tx: Transaction) -> Any:
            item = removal.find_item(tx, self._scope, id)
            return item and view(tx, item)

        found: Step | Rule | Note | None = await self._read(load)
        return found

    async def episode(self, id: str) -> Episode:
        """The episode with this id or response id, read back in order. An unknown id is an error."""
        check_name("id", id)

        def load(tx: Transaction) -> Episode:
            if (episode := find_episode(tx, self._scope, id)) is None:
                raise NotFoundError(f"This view has no episode {id!r}. Use the episode_id of the latest add.")
            return episode_view(tx, episode)

        await self._parts.backlog.stored(id)
        return await self._read(load)

    async def records(
        self,
        kind: RecordKind | None = None,
        *,
        limit: int | None = None,
        offset: int = 0,
        newest_first: bool = False,
    ) -> AsyncIterator[Any]:
        """Iterate over one kind of record, or over steps and then notes. They are read a page at a time."""
        if not all(isinstance(n, int) and n >= 0 for n in (offset, 0 if limit is None else limit)):
            raise InputError("limit and offset must be whole numbers, and cannot be negative.")
        wanted = [_kind(name) for name in ([kind] if kind else ["step", "note"])]
        listed = await self._read(lambda tx: [(k, i) for k in wanted for i in tx.ids(k, self._scope.listed)])
        listed = (listed[::-1] if newest_first else listed)[offset:][:limit]
        size = PAGE // 10 if kind == "episode" else PAGE
        for start in range(0, len(listed), size):
            for item in await self._parts.db.read(functools.partial(_load, listed[start : start + size])):
                yield item

    async def count(self, kind: RecordKind = "step") -> int:
        """How many steps, or records of another kind, this view lists."""
        stored = _kind(kind)
        return await self._read(lambda tx: len(tx.ids(stored, self._scope.listed)))

    async def forget(self, id: str) -> None:
        """Remove a record, or an episode with the steps that only it has. Rules go with their steps."""
        check_name("id", id)
        await self._parts.backlog.stored()
        await self._parts.rules.write(lambda tx: removal.forget(tx, self._scope, id))

    async def clear(self) -> None:
        """Remove this view's own records. On the root that is everything."""
        await self._parts.backlog.stored()
        await self._parts.rules.save()
        await self._parts.db.write(lambda tx: removal.clear(tx, self._scope))

    async def maintain(self, dry_run: bool = False) -> Maintained:
        """Merge duplicates, forget by age and usefulness, and hold the size cap, as the policy says.

        It touches only this view's own records, and never a pinned note. A dry run only reports.
        """
        await self._parts.rules.save()
        return await manage.maintain(self._parts.db, self._scope, self._parts.policy, bool(dry_run))

    async def _maintain_if_due(self, new_ids: Sequence[str]) -> None:
        if manage.is_due(self._parts.policy.manage, new_ids):
            try:
                await self.maintain()
            except TaskMemError as error:  # The add itself is stored, and must not seem to have failed.
                warn("Automatic upkeep failed.", error)

    async def _load_state(self, key: str) -> str | None:
        """What an edge saved under `key` in this scope."""
        state = await self._parts.db.read(lambda tx: tx.one(StoredState, self._state_row(key)))
        return state.value if state else None

    async def _save_state(self, key: str, value: str, episode_id: str = "") -> None:
        """Keep working state for an edge. It is a cache, and is forgotten with its episode."""
        row, now = self._state_row(key), time.time()
        state = StoredState(id=row, scope=self._scope, created=now, episode_id=episode_id, value=safe(value))
        await self._parts.db.write(lambda tx: tx.put(state))

    def _state_row(self, key: str) -> str:
        return "t" + digest(self._scope.key, key)

    async def _read(self, work: Work[T]) -> T:
        await self._parts.rules.save()
        return await self._parts.db.read(work)


def _kind(name: str) -> type[Stored]:
    if name not in ("step", "note", "rule", "episode"):
        raise InputError(f"kind must be step, note, rule or episode, not {name!r}.")
    return KINDS[name]


def _load(page: Sequence[tuple[type[Stored], str]], tx: Transaction) -> list[Step | Rule | Note | Episode]:
    kinds = dict.fromkeys(kind for kind, _ in page)
    found = (tx.get(kind, [name for of, name in page if of is kind]) for kind in kinds)
    return [view(tx, record) for records in found for record in records.values()]
