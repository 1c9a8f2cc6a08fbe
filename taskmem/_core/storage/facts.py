"""Splits a record into facts, and puts the record together again from any set of them.

A fact is a name and a value, such as a step's result or one of its verdicts. Each fact has a stamp: a version
number, one above the highest that its writer had read for the record, and then the writer's clock. Of two
facts with the same name the higher stamp wins, so facts can arrive in any order and any number of times.
"""

import json
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from taskmem._core.storage.schema import ALL_KINDS, S, Stored, adapter

BODY = "body"
"""The name of the fact that holds all of a record's fields except its `groups` and `lists`.

A record without this fact does not exist.
"""
VECTOR = "vector "
"""The prefix of the name of a fact that holds a record's vector. The name of the index follows it."""

Stamp: TypeAlias = tuple[int, int]
"""A fact's version number, and the time of writing in microseconds."""


class Fact(NamedTuple):
    stamp: Stamp
    value: Any
    """The value as JSON. For an item of a list it is `[position, item]`, or None once the item was removed.
    """


Facts: TypeAlias = Mapping[str, Fact]


def joined(parts: Iterable[Facts]) -> dict[str, Fact]:
    """Merge several sets of facts, keeping for each name the fact with the highest stamp."""
    facts: dict[str, Fact] = {}
    for part in parts:
        for name, fact in part.items():
            if name not in facts or fact.stamp >= facts[name].stamp:
                facts[name] = fact
    return facts


def derived(kind: type[S], facts: Facts) -> S | None:
    """Build the record that these facts describe.

    Returns None without a body; raises ValueError if invalid.
    """
    if BODY not in facts:
        return None
    values: dict[str, Any] = {}
    for name in _groups(kind.label):
        values |= facts[name].value if name in facts else {}
    for field in kind.lists:
        items = [facts[name].value for name in _listed(field, facts)]
        if field == kind.judgements:
            items = _given_once(items)
        if items:
            listed = [item for _, item in items]
            values[field] = dict(listed) if field in kind.mappings else listed
    record: S = adapter(kind).validate_python(values)
    return record


def _given_once(judgements: Iterable[Any]) -> list[Any]:
    """Merge equal verdicts that two writers stored at the same time into one, which names both their runs."""
    found: dict[tuple[int, str], Any] = {}
    for place, item in judgements:
        if twin := found.get(key := (place, str(item["verdict"]))):
            item = {
                **item,
                "episodes": [*dict.fromkeys((*twin.get("episodes", ()), *item.get("episodes", ())))],
            }
        found[key] = item
    return [(place, item) for (place, _), item in found.items()]


def differences(record: Stored, before: Stored | None, known: Facts) -> dict[str, Any]:
    """Return, by name, the values of the facts that must be written to change `before` into `record`.

    `known` are the facts from which `before` was built.
    """
    kind = type(record)

    def differs(names: Iterable[str]) -> bool:
        return before is None or any(getattr(record, name) != getattr(before, name) for name in names)

    groups = {name: members for name, members in _groups(kind.label).items() if differs(members)}
    lists = [field for field in kind.lists if differs([field])]
    wanted = {*lists, *(field for members in groups.values() for field in members)}
    dumped = adapter(kind).dump_python(record, mode="json", include=wanted, exclude_defaults=True)
    changed: dict[str, Any] = {}
    for name, members in groups.items():
        value = {field: dumped[field] for field in members if field in dumped}
        if value != (known[name].value if name in known else {}):
            changed[name] = value
    for field in lists:
        changed |= _list_differences(field, dumped.get(field, ()), known)
    return changed


def _list_differences(field: str, items: Any, known: Facts) -> dict[str, Any]:
    """Return the facts to write so that the list in `field` comes to hold `items`.

    Items keep their facts while they are in their old order. From the first that is not, each gets a new
    position.
    """
    was, now = _listed(field, known), dict(_named(field, items))
    changed: dict[str, Any] = {name: None for name in was if name not in now}
    place = known[was[-1]].value[0] if was else 0
    remaining = iter(was)
    for name, item in now.items():
        is_in_order = name in remaining
        if not is_in_order:
            changed[name] = [place := place + 1, item]
        elif item != known[name].value[1]:
            changed[name] = [known[name].value[0], item]
    return changed


def _listed(field: str, facts: Facts) -> list[str]:
    """Return the names of the facts that hold the items of the list in `field`, in the list's order."""
    start = f"{field} "
    names = [name for name, fact in facts.items() if name.startswith(start) and fact.value is not None]
    return sorted(names, key=lambda name: (facts[name].value[0], facts[name].stamp, name))


def _named(field: str, items: Any) -> Iterator[tuple[str, Any]]:
    """Yield each item of a list with the name of its fact.

    The name is a hash, so it gives away no removed text.
    """
    is_mapping, seen = isinstance(items, dict), Counter[bytes]()
    for item in map(list, items.items()) if is_mapping else items:
        text = json.dumps(item[0] if is_mapping else item).encode()
        seen[text] += 1
        yield f"{field} {zlib.crc32(text, seen[text]):x}{zlib.adler32(text):x}", item


@cache
def _groups(label: str) -> dict[str, tuple[str, ...]]:
    """Map the names of a kind's facts to the fields that each holds. The items of lists are left out."""
    kind = ALL_KINDS[label]
    named = {*kind.lists, *kind.derived, *(field for group in kind.groups for field in group)}
    body = tuple(each.name for each in fields(kind) if each.name not in named)
    return {BODY: body, **{group[0]: group for group in kind.groups}}
