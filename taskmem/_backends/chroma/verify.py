"""Verifying a store from the database file up: every record, and every vector in the index."""

from dataclasses import dataclass, field

import numpy as np

from taskmem._backends.chroma import codec
from taskmem._backends.chroma.codec import Entry
from taskmem._backends.chroma.embedded.sealed import SealedEngine
from taskmem._backends.chroma.engine import QUOTA_RECORDS, blames_index
from taskmem._backends.chroma.tables import Tables
from taskmem._core.errors import StoreError
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.rows import SEARCHED, TABLES, Table


@dataclass
class Findings:
    faults: list[str] = field(default_factory=list)
    unreadable: set[str] = field(default_factory=set)
    rebuilt: list[str] = field(default_factory=list)
    """The collections whose index was rebuilt on opening."""


def verify(tables: Tables) -> Findings:
    """Needs the write lock, so that records and index stand still."""
    findings, engine = Findings(), tables.engine
    if isinstance(engine, SealedEngine):
        findings.faults += engine.seal.database_faults()
        findings.rebuilt += engine.rebuilt
    for table in TABLES:
        astray = 0
        for batch in batches(tables.ids(table, {}), QUOTA_RECORDS):
            entries = {id: tables.decode(id, record) for id, record in tables.records(table, batch)}
            damaged = [id for id, entry in entries.items() if not entry]
            findings.unreadable.update(damaged)
            findings.faults += [f"Record {id} in the {table} is damaged." for id in damaged]
            if table in SEARCHED:
                astray += _astray(tables, table, [entry for entry in entries.values() if entry])
        if astray:
            findings.faults.append(
                f"The index lacks or misplaces up to {astray:,} {table}. Run: taskmem reindex"
            )
    return findings


def _astray(tables: Tables, table: Table, entries: list[Entry]) -> int:
    expected = {entry.row.id: entry.vector for entry in entries}
    try:
        held = tables.engine.vectors(tables.layout.make(table).id, list(expected)) if expected else {}
    except StoreError as error:
        if not blames_index(str(error)):
            raise
        held = {}
    return sum(
        id not in held or float(np.linalg.norm(held[id] - vector)) > 1.01 * codec.NUDGE
        for id, vector in expected.items()
    )
