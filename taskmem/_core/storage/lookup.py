"""Looks up stored records by id, and counts how the runs that got a step, note or rule as advice ended."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from taskmem._core.errors import InputError, NotFoundError
from taskmem._core.model.protocols import Where
from taskmem._core.model.scope import Scope
from taskmem._core.model.verdict import succeeded
from taskmem._core.storage.rows import USES
from taskmem._core.storage.schema import (
    StoredEpisode,
    StoredItem,
    StoredNote,
    StoredResponse,
    StoredRule,
    StoredStep,
    about,
    episode_row,
    response_row,
)
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.strings import ID_PATTERN, digest

_BY_PREFIX: dict[str, type[StoredItem]] = {"s": StoredStep, "n": StoredNote, "r": StoredRule}


def may_change(scope: Scope, item: StoredItem) -> bool:
    """Whether a user or project (`scope`) may edit a record: its own, or that user's saved preference."""
    preference = isinstance(item, StoredNote) and item.kind == "preference"
    return scope.owns(item.scope) or (
        preference and scope.user is not None and item.scope == Scope(scope.user)
    )


def find_item(tx: Transaction, scope: Scope, item_id: str) -> StoredItem | None:
    """Return the step, note or rule with this id, or None if the user or project in `scope` can see none."""
    item = tx.one(_BY_PREFIX[item_id[0]], item_id) if re.fullmatch(ID_PATTERN, item_id) else None
    return item if item and scope.sees(item.scope) else None


def records_of(tx: Transaction, ids: Iterable[str]) -> dict[str, StoredItem]:
    """Return, by id, the steps, notes and rules with these ids that are still stored."""
    wanted = list(ids)
    return {
        name: record
        for prefix, kind in _BY_PREFIX.items()
        for name, record in tx.get(kind, [each for each in wanted if each.startswith(prefix)]).items()
    }


def commented_steps(tx: Transaction, where: Where) -> list[str]:
    """Return the ids of the steps that someone commented on, directly or through a one-step run's outcome."""
    asked = {**where, "commented": ["1"]}
    return [*dict.fromkeys((*tx.ids(StoredStep, asked), *(e.steps[0] for e in tx.all(StoredEpisode, asked))))]


def find_episode(tx: Transaction, scope: Scope, name: str) -> StoredEpisode | None:
    """Return the run whose id is `name`, or that holds the LLM response with that id.

    Return None if the user or project in `scope` can see no such run.
    """
    shared = [scope.shared] if scope.user and scope.project else []
    scopes = list(dict.fromkeys((scope, *shared, *scope.wider)))
    for episode in tx.get(StoredEpisode, [episode_row(each, name) for each in scopes]).values():
        return episode
    responses = list(tx.get(StoredResponse, [response_row(each, name) for each in scopes]).values())[:1]
    rows = []
    if (scope.is_root or (scope.project and not scope.author)) and not responses:
        named = {**scope.listed, "name": [digest(name)]}
        rows, responses = tx.ids(StoredEpisode, named), list(tx.all(StoredResponse, named))
    found = tx.get(StoredEpisode, rows or [episode_row(each.scope, each.episode_id) for each in responses])
    if len(found) > 1:
        raise InputError(
            f"{len(found)} users or projects have an episode {name!r}. Name the user or project."
        )
    return next(iter(found.values()), None)


def own_episode(tx: Transaction, scope: Scope, name: str) -> StoredEpisode:
    """Return the run with this run id or LLM response id. Raise NotFoundError unless `scope` owns it."""
    episode = find_episode(tx, scope, name)
    if episode is None or not scope.owns(episode.scope):
        raise NotFoundError(
            f"This view has no episode {name!r}. Use the episode_id of the latest add, "
            "through the same user and project."
        )
    return episode


_LOOKED_UP = 100
"""For more items than this, reading every episode is quicker than asking for each item's."""


@dataclass
class Counts:
    """How often each step, rule or note was given to a run as advice, and with what result, by its id.

    A trial is a run that got the item and has an outcome, and a win is a trial that succeeded. A run that
    cites the item's id counts as a win unless it failed.
    """

    trials: Counter[str] = field(default_factory=Counter)
    wins: Counter[str] = field(default_factory=Counter)
    runs_for: Counter[str] = field(default_factory=Counter)
    runs_against: Counter[str] = field(default_factory=Counter)

    def usefulness(self, item: StoredItem) -> float:
        """Score advice from -1 (the runs given it failed) to 1 (they succeeded). Few runs give about 0."""
        return (2 * self.wins[item.id] - self.trials[item.id]) / (self.trials[item.id] + 2)


def counts_of(tx: Transaction, items: Collection[StoredItem]) -> Counts:
    """Count, for each of these steps, rules and notes, the runs that got it as advice and their successes."""
    if not items:
        return Counts()
    names = [name for item in items for name in (item.ids if isinstance(item, StoredRule) else [item.id])]
    where = {USES: [*map(about, names)]} if len(names) <= _LOOKED_UP else {}
    return counted(tx.all(StoredEpisode, where), items)


def counted(episodes: Iterable[StoredEpisode], items: Iterable[StoredItem]) -> Counts:
    """Count, for each step, rule or note, how many of these runs got it as advice, and how many succeeded.

    A run counts only towards the records that the run's user or project is allowed to edit.
    """
    known = {name: i for i in items for name in (i.ids if isinstance(i, StoredRule) else [i.id])}
    counts = Counts()

    def among(names: Iterable[str]) -> dict[str, StoredItem]:
        return {known[name].id: known[name] for name in names if name in known}

    for episode in episodes:
        won = succeeded(episode.outcome)
        tried = episode.cited if won is None else (*episode.served, *episode.sources, *episode.cited)
        credited = [name for name, item in among(tried).items() if may_change(episode.scope, item)]
        counts.trials.update(credited)
        counts.wins.update(credited if won is not False else ())
        if not episode.is_taken_back:
            counts.runs_for.update(among(episode.supports).keys())
            counts.runs_against.update(among(episode.contradicts).keys())
    return counts


def runs_behind(tx: Transaction, rule: StoredRule, most: int | None = None) -> list[StoredEpisode]:
    """Return the runs that are evidence for or against a rule, oldest first: all, or the latest `most`."""
    where = {USES: [about(name, read=True) for name in rule.ids]}
    return tx.latest(StoredEpisode, where, most) if most else [*tx.all(StoredEpisode, where)]
