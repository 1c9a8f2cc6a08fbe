"""Which items an episode was served, and what its outcome says about them."""

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from taskmem._core.errors import InputError
from taskmem._core.history.history import History
from taskmem._core.model.records import Recall
from taskmem._core.model.verdict import succeeded
from taskmem._core.runtime.memo import Memo
from taskmem._core.storage.lookup import may_change, records_of
from taskmem._core.storage.runs import Move, moves_of, names_used
from taskmem._core.storage.schema import Credited, StoredEpisode, StoredRule, StoredStep
from taskmem._core.storage.standing import verdict_of, went_well
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.strings import ID_PATTERN
from taskmem._core.text.words import words

_ID = re.compile(rf"\b{ID_PATTERN}\b")
_RECENT_SECONDS = 3600
MAX_SERVED = 10_000


class Served(NamedTuple):
    """The items that a run was shown, and the steps behind its rules, which share their credit."""

    ids: Sequence[str] = ()
    sources: Sequence[str] = ()
    held_out: bool | None = None
    at: float = 0.0


class RecentRecalls:
    """What this process served for which history, so that recall itself need not write."""

    def __init__(self) -> None:
        self._served: Memo[tuple[str, str | None], Served] = Memo(10_000)

    def note(self, history: History, episode_id: str | None, recall: Recall, held_out: bool | None) -> None:
        key = (history.before(history.upcoming), episode_id)
        self._served.put(key, served_of(recall)._replace(held_out=held_out, at=time.monotonic()))

    def served_to(self, history: History, episode_id: str | None) -> Served:
        """Everything recalled ahead of one of the history's steps."""
        oldest = time.monotonic() - _RECENT_SECONDS
        before = map(history.before, range(len(history.actions)))
        found = (self._served.get((key, episode_id)) or self._served.get((key, None)) for key in before)
        recent = [served for served in found if served and served.at > oldest]
        return Served(
            [item for served in recent for item in served.ids],
            [step for served in recent for step in served.sources],
            recent[-1].held_out if recent else None,
        )


def served_of(served: Served | Recall | Iterable[str]) -> Served:
    """What a recall's block held, or the ids that a caller names."""
    if isinstance(served, Recall):
        shown = [item.id for item in (*served.rules, *served.notes)]
        return Served(shown, [step for rule in served.rules for step in rule.source_ids])
    return served if isinstance(served, Served) else Served(ids_of(served))


def ids_of(served: Iterable[str], argument: str = "served") -> list[str]:
    """The given ids, once checked."""
    ids = (
        [served]
        if isinstance(served, str) or not isinstance(served, Iterable)
        else list(islice(served, MAX_SERVED + 1))
    )
    if len(ids) > MAX_SERVED:
        raise InputError(
            f"{argument} is past the limit of {MAX_SERVED:,} ids. Name only what this run was shown."
        )
    if not all(isinstance(item, str) and _ID.fullmatch(item) for item in ids):
        raise InputError(f"{argument} must name records by their ids, such as 'n4kq2xw7abcde'.")
    return ids


def cited_in(text: str) -> list[str]:
    """Words shaped like ids. Those that name no record are dropped when the episode is settled."""
    return _ID.findall(text)


def settle(tx: Transaction, episode: StoredEpisode) -> StoredEpisode:
    """Give each item one trial for this episode. A citation is a win until an outcome says otherwise."""
    result = succeeded(episode.outcome)
    due = episode.cited if result is None else (*episode.served, *episode.sources, *episode.cited)
    if not due and not episode.credited:
        return episode
    items = records_of(tx, due)
    sources = records_of(
        tx, (s for item in items.values() if isinstance(item, StoredRule) for s in item.source_ids)
    )
    misled = _misleading(moves_of(tx, episode), items | sources) if result else set()
    results = {name: result is not False and name not in misled for name in items | sources}
    # An outcome that no longer decides anything takes its trials back.
    for item in (items | sources | records_of(tx, episode.credited.keys() - results.keys())).values():
        before, won = episode.credited.get(item.id), results.get(item.id)
        if before != won and may_change(episode.scope, item) and not 0 < item.since >= episode.created:
            trials = max(item.trials + (before is None) - (won is None), won is not None)
            wins = min(max(item.wins + bool(won) - bool(before), 0), trials)
            tx.put(replace(item, trials=trials, wins=wins, streak=item.streak + 1 if won is False else 0))
    return replace(episode, credited=results, cited=tuple(item for item in episode.cited if item in items))


def _misleading(moves: Sequence[Move], items: Mapping[str, Credited]) -> set[str]:
    """The advice that made a run stumble: it worked once, and uses a name that an error blames."""
    broken = {name for move in moves for name in move.broken}
    stale = {
        item.id
        for item in (items.values() if broken else ())
        if isinstance(item, StoredStep) and went_well(item) and broken & names_used(item)
    }
    rules = (item for item in items.values() if isinstance(item, StoredRule))
    return stale | {r.id for r in rules if stale & {*r.source_ids} and broken & {*words(r.text)}}


def rejudged(before: StoredStep, after: StoredStep, now: float) -> StoredStep:
    """A step that is now judged the other way gives other advice, so its record starts afresh.

    Otherwise the failures that led to a correction would retire the correction.
    """
    new = succeeded(verdict_of(after))
    old = succeeded(verdict_of(before))
    turned = new is not None and new != old and (old is not None or (not new and before.trials > 0))
    return replace(after, trials=0, wins=0, streak=0, since=now) if turned else after
