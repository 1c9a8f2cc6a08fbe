"""Splits a record into facts, and derives the record from any set of them.

A fact is a name and a value, such as a step's result or one of its verdicts. Its stamp is a number, one above
the highest that its writer had read for the record, and then the writer's clock. Of two facts with one name
the higher stamp wins, so facts can be joined in any order and any number of times.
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
"""The fact that holds every field which its kind does not name otherwise. A record exists once it has one."""
VECTOR = "vector "
"""With the name of an index, the fact that holds a record's vector for it."""

Stamp: TypeAlias = tuple[int, int]
"""A number, and a time in microseconds."""


class Fact(NamedTuple):
    stamp: Stamp
    value: Any
    """As JSON. For an item of a list it is its place and the item, and None once the item has left."""


Facts: TypeAlias = Mapping[str, Fact]


def joined(parts: Iterable[Facts]) -> dict[str, Fact]:
    """The winning facts. Of two with the same stamp, the later part's wins."""
    facts: dict[str, Fact] = {}
    for part in parts:
        for name, fact in part.items():
            if name not in facts or fact.stamp >= facts[name].stamp:
                facts[name] = fact
    return facts


def derived(kind: type[S], facts: Facts) -> S | None:
    """The record that these facts describe. Raises ValueError if they describe no valid one."""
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
    """Two writers who gave the same verdict at once gave it once, in the episodes of both."""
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
    """The values of the facts that turn `before`, which has the `known` facts, into `record`."""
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
    """Items that stay in their order keep their facts. From the first that doesn't, all take new places."""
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
    """The names of a list's items, in order."""
    start = f"{field} "
    names = [name for name, fact in facts.items() if name.startswith(start) and fact.value is not None]
    return sorted(names, key=lambda name: (facts[name].value[0], facts[name].stamp, name))


def _named(field: str, items: Any) -> Iterator[tuple[str, Any]]:
    """Each item with its fact's name. That is a hash, so it holds no text once the item has left."""
    is_mapping, seen = isinstance(items, dict), Counter[bytes]()
    for item in map(list, items.items()) if is_mapping else items:
        text = json.dumps(item[0] if is_mapping else item).encode()
        seen[text] += 1
        yield f"{field} {zlib.crc32(text, seen[text]):x}{zlib.adler32(text):x}", item


@cache
def _groups(label: str) -> dict[str, tuple[str, ...]]:
    """By the name of each fact that is not a list's item, the fields that it holds."""
    kind = ALL_KINDS[label]
    named = {*kind.lists, *kind.derived, *(field for group in kind.groups for field in group)}
    body = tuple(each.name for each in fields(kind) if each.name not in named)
    return {BODY: body, **{group[0]: group for group in kind.groups}}
