"""Comparing what a store's records say with what its index holds."""

from collections.abc import Iterator

import numpy as np

from taskmem._backends.chroma import codec
from taskmem._backends.chroma.engine import batches, blames_index
from taskmem._backends.chroma.layout import SEARCHED
from taskmem._backends.chroma.tables import Tables
from taskmem._core.errors import StoreError
from taskmem._core.protocols import Table


def faults(tables: Tables, table: Table) -> Iterator[str]:
    """A line for each record that is not whole, and one if the index disagrees with the records."""
    collection = tables.layout.find(table)
    wrong = 0
    for batch in batches(tables.ids(table, {})):
        expected = {}
        for id, record in tables.records(table, batch):
            if entry := tables.decode(id, record):
                expected[id] = codec.indexed(id, entry.halves)
            else:
                yield f"Record {id} in the {table} is damaged."
        if collection and expected and table in SEARCHED:
            try:
                held = tables.engine.vectors(collection.id, list(expected))
            except StoreError as error:
                if not blames_index(str(error)):
                    raise
                held = {}
            wrong += sum(
                id not in held or not np.allclose(held[id], expected[id], atol=1e-4) for id in expected
            )
    if wrong:
        yield f"The index of the {table} lacks or misplaces up to {wrong:,} records. Run: taskmem reindex"
