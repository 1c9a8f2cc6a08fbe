"""Lists all the records that match a filter, whatever order Chroma keeps and however few it returns."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from taskmem._backends.chroma.codec import KIND, PART, PARTS, tagged
from taskmem._backends.chroma.engine import Engine, Filter, Metadata, QuotaError
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.rows import USES

Terms: TypeAlias = Mapping[str, Sequence[str]]
"""For each key of the metadata, the values that it may have."""

_PREDICATES = 8
_PARTS_AT_ONCE = 256


def listed(
    engine: Engine, collection: str, terms: Terms, kinds: Sequence[str], most: int | None, *, whole: bool
) -> dict[str, Metadata]:
    """By id, the matching records, or any `most` of them. Without `whole` their metadata is left out.

    Offsets would skip and repeat records on a server, so a filter with too many matches is split instead.
    """

    def in_turn(parts: Sequence[Terms]) -> dict[str, Metadata]:
        found: dict[str, Metadata] = {}
        for part in parts:
            if most is None or len(found) < most:
                found |= listed(engine, collection, part, kinds, most and most - len(found), whole=whole)
        return found

    if len(terms.get(USES, ())) > _PREDICATES - len(terms):
        return in_turn(_halves(terms, USES))
    longest, limit = max(terms, key=lambda name: len(terms[name])), min(most or engine.page, engine.page)
    try:
        found = engine.select(collection, filter_of(terms), limit, 0, whole)
    except QuotaError:
        if len(terms[longest]) < 2:
            raise
        return in_turn(_halves(terms, longest))
    if len(found) < limit or limit == most:
        return found
    if not engine.is_remote:
        return found | by_offset(engine, collection, filter_of(terms), len(found), whole)
    if kinds and PART not in terms:
        others = {name: values for name, values in terms.items() if name != KIND}
        parts = [part for kind in kinds for part in tagged(kind, [*map(str, range(PARTS))])]
        return in_turn([{**others, PART: some} for some in batches(parts, _PARTS_AT_ONCE)])
    if len(terms[longest]) > 1:
        return in_turn(_halves(terms, longest))
    return found | by_offset(engine, collection, filter_of(terms), 0, whole)  # One record of so many rows.


def by_offset(engine: Engine, collection: str, where: Filter, start: int, whole: bool) -> dict[str, Metadata]:
    """It is complete only where the records keep their order and nobody deletes any meanwhile."""
    found: dict[str, Metadata] = {}
    while True:
        found |= (page := engine.select(collection, where, engine.page, start, whole))
        if len(page) < engine.page:
            return found
        start += len(page)


def filter_of(terms: Terms) -> Filter:
    either = [{USES: {"$contains": value}} for value in terms.get(USES, ())]
    each = [{name: {"$in": list(values)}} for name, values in terms.items() if name != USES]
    return _joined("$and", [*each, *filter(None, [_joined("$or", either)])])


def _joined(operator: str, filters: Sequence[Filter]) -> Filter:
    return {operator: filters} if len(filters) > 1 else next(iter(filters), None)


def _halves(terms: Terms, name: str) -> list[Terms]:
    values = terms[name]
    return [{**terms, name: values[: len(values) // 2]}, {**terms, name: values[len(values) // 2 :]}]
