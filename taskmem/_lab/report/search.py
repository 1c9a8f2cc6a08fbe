"""Searches all of a view's episodes or advice for the proxy's page. source.js does the same within a file."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from taskmem._core.storage.schema import Credited, StoredStep
from taskmem._core.storage.transaction import Transaction
from taskmem._lab.report.entries import (
    Entry,
    advice_row,
    brief,
    episode_facets,
    episode_row,
    whole_advice,
    whole_episode,
)
from taskmem._lab.report.survey import Survey
from taskmem._lab.summary import Run, in_pages

A_PAGE = 25
TEXT_FIELDS = frozenset(
    {"id", "user", "project", "author", "name", "text", "calls", "comment", "saw", "did", "result", "tag"}
)
"""The fields of an entry that hold what someone said or named, at any depth."""
FACETS = ("outcome", "arm", "status", "kind", "tag", "tool", "served", "step")

_TERM = re.compile(r'"([^"]+)"|([^\s"]+)')
_SEARCHED_AT_LEAST = 300
_BEFORE, _AFTER = 60, 160
_ORDERS: dict[str, Callable[[Survey, Credited], tuple[float, ...]]] = {
    "served": lambda survey, item: (-len(survey.endings.get(item.id, ())), -item.created),
    "newest": lambda _, item: (-item.created,),
    "worst": lambda survey, item: (survey.counts.usefulness(item), -item.created),
}


async def find_episodes(survey: Survey, asked: Mapping[str, str], page: int = 1) -> dict[str, Any]:
    """A page of episodes, newest first.

    Many share a system prompt or a piece of advice, so those that match only through these come last.
    """
    known = {name: value for name, value in asked.items() if name != "tool"}
    runs = [run for run in survey.runs.values() if _fits(episode_facets(survey, run), known)]

    def search(part: Sequence[Run], tx: Transaction) -> list[Entry]:
        tx.get(StoredStep, [step for run in part for step in run.episode.steps])  # One read for all.
        return _matching([whole_episode(tx, survey, run) for run in part], asked)

    if _terms(asked) or asked.get("tool"):
        found: list[Entry] = []
        while runs and sum(not row["indirect"] for row in found) <= max(page, 1) * A_PAGE:
            found += await in_pages(survey.service, runs[:_SEARCHED_AT_LEAST], search, 50)
            runs = runs[_SEARCHED_AT_LEAST:]
        # Older episodes are read only when a page needs them, so the total may be a lower bound.
        found = [row for row in found if not (runs and row["indirect"])]
        return _paged(sorted(found, key=lambda row: row["indirect"]), page) | {"more": bool(runs)}
    shown = _paged(runs, page)
    rows = await survey.service.read(lambda tx: [brief(episode_row(tx, survey, r)) for r in shown["rows"]])
    return shown | {"rows": rows}


async def find_advice(survey: Survey, asked: Mapping[str, str], page: int = 1) -> dict[str, Any]:
    """A page of advice, the most served first unless `sort` says otherwise."""
    items = in_order(survey, asked.get("sort", ""))

    def search(part: Sequence[Credited], tx: Transaction) -> list[Entry]:
        return _matching([whole_advice(tx, survey, item) for item in part], asked)

    if _terms(asked) or asked.get("tag"):
        return _paged(await in_pages(survey.service, items, search, 50), page)
    if any(asked.get(name) for name in FACETS):
        items = [item for item in items if _fits(advice_row(survey, item)["facets"], asked)]
    shown = _paged(items, page)
    return shown | {"rows": [advice_row(survey, item) for item in shown["rows"]]}


def in_order(survey: Survey, sort: str = "") -> list[Credited]:
    order = _ORDERS.get(sort, _ORDERS["served"])
    return sorted(survey.advice.values(), key=lambda item: (*order(survey, item), item.id))


def _terms(asked: Mapping[str, str]) -> list[str]:
    """Words, and phrases in double quotes."""
    return [phrase or word for phrase, word in _TERM.findall(asked.get("q", "").lower())]


def _fits(facets: Mapping[str, Sequence[str]], asked: Mapping[str, str]) -> bool:
    return all(asked[name] in facets.get(name, ()) for name in FACETS if asked.get(name))


def _matching(entries: Sequence[Entry], asked: Mapping[str, str]) -> list[Entry]:
    terms, rows = _terms(asked), []
    for entry in (each for each in entries if _fits(each["facets"], asked)):
        own = "\n".join([*_texts(entry | {"given": None}), entry["key"]])
        missing = _absent(terms, own)
        given = "\n".join([entry.get("prompt", ""), *_texts(entry.get("given"))]) if missing else ""
        if not _absent(missing, given):
            excerpt = _around(given or own, (missing or terms)[0]) if terms else ""
            rows.append(brief(entry) | {"excerpt": excerpt, "indirect": bool(missing)})
    return rows


def _absent(terms: Sequence[str], text: str) -> list[str]:
    lower = text.lower()
    return [term for term in terms if term not in lower]


def _texts(value: Any, field: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _texts(inner, name)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _texts(inner, field)
    elif value and field in TEXT_FIELDS:
        yield value


def _around(text: str, term: str) -> str:
    at = text.lower().find(term)
    start, end = max(text.rfind("\n", 0, at) + 1, at - _BEFORE), at + len(term) + _AFTER
    return "…" * (start > 0 and text[start - 1] != "\n") + text[start:end].split("\n")[0]


def _paged(rows: Sequence[Any], page: int) -> dict[str, Any]:
    page = max(1, min(page, -(-len(rows) // A_PAGE)))
    return {"total": len(rows), "page": page, "rows": rows[(page - 1) * A_PAGE : page * A_PAGE]}
