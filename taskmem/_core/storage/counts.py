"""Counts from the stored runs how often a step, rule or note was served, and how those runs ended."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from taskmem._core.model.verdict import succeeded
from taskmem._core.storage.lookup import may_change
from taskmem._core.storage.rows import USES
from taskmem._core.storage.schema import Credited, StoredEpisode, StoredRule, about
from taskmem._core.storage.transaction import Transaction

_LOOKED_UP = 100
"""For more items than this, reading every episode is quicker than asking for each item's."""


@dataclass
class Counts:
    """Counts by the id of a step, rule or note.

    A trial is a run with an outcome that was served the item, and a win is one that succeeded. A run that
    cites the item's id counts as a win unless it failed.
    """

    trials: Counter[str] = field(default_factory=Counter)
    wins: Counter[str] = field(default_factory=Counter)
    runs_for: Counter[str] = field(default_factory=Counter)
    runs_against: Counter[str] = field(default_factory=Counter)

    def usefulness(self, item: Credited) -> float:
        """Return an item's share of wins, scaled from -1 to 1 and drawn towards 0 while it has few trials."""
        return (2 * self.wins[item.id] - self.trials[item.id]) / (self.trials[item.id] + 2)


def counts_of(tx: Transaction, items: Collection[Credited]) -> Counts:
    """Read the runs that were served these steps, rules and notes, and return their counts."""
    if not items:
        return Counts()
    names = [name for item in items for name in (item.ids if isinstance(item, StoredRule) else [item.id])]
    where = {USES: [*map(about, names)]} if len(names) <= _LOOKED_UP else {}
    return counted(tx.all(StoredEpisode, where), items)


def counted(episodes: Iterable[StoredEpisode], items: Iterable[Credited]) -> Counts:
    """Return the items' counts from runs that are already read.

    A run counts only for items that its scope may change.
    """
    known = {name: i for i in items for name in (i.ids if isinstance(i, StoredRule) else [i.id])}
    counts = Counts()

    def among(names: Iterable[str]) -> dict[str, Credited]:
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
    """Return the runs that the distiller cited for or against a rule, oldest first.

    `most` keeps only the latest.
    """
    where = {USES: [about(name, read=True) for name in rule.ids]}
    return tx.latest(StoredEpisode, where, most) if most else [*tx.all(StoredEpisode, where)]
