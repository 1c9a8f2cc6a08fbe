"""A round of the journal as every process reads it, and the records that result."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from taskmem._core.model.protocols import Vector, Where
from taskmem._core.runtime.log import logger
from taskmem._core.storage.changes import Change, Key, unpack
from taskmem._core.storage.rows import USES, Row, Store, Table, closes
from taskmem._core.storage.schema import GONE_KINDS, S, Stored, from_row, tags_of

ROUND = "round"
"""The tag that says which round was last folded into a row."""


@dataclass
class Round:
    """Which writes count follows from the order of the rows alone, so all processes agree on it."""

    number: int
    rows: Sequence[Row] = ()
    counted: set[str] = field(default_factory=set)
    """The ids of the rows whose changes count."""
    changes: dict[Key, tuple[Change, ...]] = field(default_factory=dict)
    claimed: dict[str, int] = field(default_factory=dict)
    """The place of the last row that claimed each record."""
    held: bool = False
    closed: bool = False
    time: float = 0.0
    size: int = 0

    def extended(self, rows: Sequence[Row]) -> "Round":
        """The round with these rows. It is a copy, since other threads may be reading this one."""
        known = len(self.rows)
        if known > len(rows) or (known and rows[known - 1].id != self.rows[-1].id):
            return Round(self.number).extended(rows)
        if known == len(rows):
            return self
        longer = replace(
            self, rows=rows, counted={*self.counted}, changes={**self.changes}, claimed={**self.claimed}
        )
        for place in range(known, len(rows)):
            longer._take(place, rows[place])
        return longer

    def _take(self, place: int, row: Row) -> None:
        """A write counts unless upkeep or the round's end came first, or a claim that it had not seen."""
        kind = row.tags.get("kind")
        if self.closed or (self.held and kind == "write"):
            return
        self.closed, self.held = closes(row), self.held or kind == "hold"
        try:
            (seen, time), changes = unpack(row.payload)
        except (ValueError, zlib.error):
            logger.warning("The journal's row {} is damaged, and its write is left out", row.id)
            return
        claims = [claim for change in changes for claim in change.claims]
        if any(self.claimed.get(claim, -1) >= seen for claim in claims):
            return
        self.counted.add(row.id)
        self.claimed.update(dict.fromkeys(claims, place))
        self.time, self.size = max(self.time, time), self.size + len(row.payload)
        for change in (each for each in changes if each.label not in GONE_KINDS):
            key = (change.kind.table, change.id)
            self.changes[key] = (*self.changes.get(key, ()), change)


class View:
    """The tables with the journal's rounds applied. It may be read while those are being folded."""

    def __init__(self, store: Store, rounds: Sequence[Round], time: float) -> None:
        self._store, self.rounds = store, rounds
        self.time = max(time, *(each.time for each in rounds))
        """When the latest write was made."""

    def get(self, kind: type[S], ids: Sequence[str]) -> dict[str, S]:
        """The records that exist, in the order asked for."""
        table = kind.table
        needed = [id for id in ids if all(change.verb == "edit" for change in self._changes(table, id))]
        rows = {row.id: row for row in self._store.get(table, needed)} if needed else {}
        return {id: record for id in ids if isinstance(record := self._record(kind, id, rows.get(id)), kind)}

    def ids(self, kind: type[Stored], where: Where, limit: int | None = None) -> list[str]:
        """With a `limit`, at least that many of the matches, if there are so many."""
        if not all(where.values()):
            return []
        table, changed = kind.table, list(self.changed(kind))
        # Chroma reads all the matches of each term, so a narrow filter is best left on its own.
        narrow = table == "ledger" and bool(where.keys() - {"scope"})
        asked = {**where, "kind": [kind.label]} if table == "ledger" and not narrow else where
        stored = self._store.ids(table, asked, limit and limit + len(changed))
        doubtful = dict.fromkeys([*(stored if narrow or USES in where else ()), *changed])
        fits = {id for id, record in self.get(kind, list(doubtful)).items() if matches(record, where)}
        found = [id for id in dict.fromkeys([*stored, *changed]) if id in fits or id not in doubtful]
        if limit and len(found) < limit <= len(stored) - len(changed):
            return self.ids(kind, where, 4 * limit)
        return found

    def search(
        self, kind: type[S], vector: Vector, scopes: Sequence[str], limit: int
    ) -> list[tuple[S, float]]:
        near: dict[str, float] = {}
        moved: set[str] = set()
        spare = 0  # How many of the table's own answers may be out of date.
        for id in self.changed(kind):
            if change := self.placing(kind.table, id):
                moved.add(id)
                spare += change.verb != "put"
                if change.vector is not None and change.scope in scopes:
                    near[id] = round(float(change.vector @ vector), 6)
        hits = self._store.search(kind.table, vector, scopes, limit + min(spare, limit))
        rows = {row.id: row for row, _ in hits if row.id not in moved}
        near |= {row.id: nearness for row, nearness in hits if row.id in rows}
        best = sorted(near, key=lambda id: (-near[id], id))[:limit]
        new = self.get(kind, [id for id in best if id not in rows])
        found = ((self._record(kind, id, rows[id]) if id in rows else new.get(id), near[id]) for id in best)
        return [(record, nearness) for record, nearness in found if isinstance(record, kind)]

    def placing(self, table: Table, id: str) -> Change | None:
        """The latest change that gives a record a vector or deletes it."""
        changes = reversed(self._changes(table, id))
        return next((each for each in changes if each.vector is not None or each.verb == "delete"), None)

    def is_deleted(self, table: Table, id: str) -> bool:
        verbs = [change.verb for change in self._changes(table, id) if change.verb != "edit"]
        return bool(verbs) and verbs[-1] == "delete"

    def changed(self, kind: type[Stored]) -> Iterable[str]:
        label = kind.label
        return dict.fromkeys(
            key[1] for each in self.rounds for key, made in each.changes.items() if made[-1].label == label
        )

    def _changes(self, table: Table, id: str, folded: int = -1) -> list[Change]:
        return [c for each in self.rounds if each.number > folded for c in each.changes.get((table, id), ())]

    def _record(self, kind: type[Stored], id: str, row: Row | None) -> Stored | None:
        if row and row.tags.get("kind", kind.label) != kind.label:
            return None
        changes = self._changes(kind.table, id, int(str(row.tags.get(ROUND, -1))) if row else -1)
        base, start = row.payload if row else b"", len(changes)
        while start and not ((known := changes[start - 1].result) and known[0] == base):
            start -= 1
        record = known[1] if start and known else from_row(kind, row) if row else None
        for change in changes[start:]:
            record = change.applied_to(record)
            change.result = (base, record)
        return record


def matches(record: Stored, where: Where) -> bool:
    tags = tags_of(record)
    return all(
        not set(tags.get(name, ())).isdisjoint(values) if name == USES else tags.get(name) in values
        for name, values in where.items()
    )
