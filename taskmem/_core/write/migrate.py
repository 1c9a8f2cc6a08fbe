"""Brings a store of an earlier format up to date. It calls no model, and any write can be repeated."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from taskmem._core.model.authors import instructions_id
from taskmem._core.model.results import has_fault
from taskmem._core.model.tags import joined_labels, label_of
from taskmem._core.model.verdict import Verdict, succeeded
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.database import Database
from taskmem._core.storage.examples import action_of, advice_hash
from taskmem._core.storage.journal import Journal
from taskmem._core.storage.rows import DamagedError, Store
from taskmem._core.storage.schema import (
    FORMAT,
    GONE_KINDS,
    KINDS,
    Judgement,
    S,
    Stored,
    StoredEpisode,
    StoredPlaybook,
    StoredPrompt,
    StoredRule,
    StoredStep,
    episode_row,
    from_row,
    playbook_row,
)
from taskmem._core.storage.standing import verdict_of
from taskmem._core.storage.transaction import PAGE, Transaction
from taskmem._core.storage.vectors import TRAIL_DIMENSIONS

Work: TypeAlias = Callable[[Transaction, str], None]
Scales: TypeAlias = Mapping[tuple[str | None, str], "_Scale"]

# How earlier releases began a quote: with what the run's user had said.
_QUOTED_WORDS = re.compile(
    r'When "[^"]*"(?: (?:in the task|after) "[^"]*")?: |遇到“[^”]*”时(?:（[^”]*”）)?：'
)
# Earlier releases took a score of up to 1.5 for one from 0 to 1 with a bonus, and read scales of 5 and more.
_UNIT_LIMIT, _LEAST_SCALE, _STARS, _MOST_STARS = 1.5, 3.5, 5.0, 10


class _Scale(NamedTuple):
    """What a project's scores show of their scale."""

    top: float
    is_stray: bool
    """Most of them are from 0 to 1, and a few far higher ones were given on another scale."""


def migrate(store: Store, journal: Journal) -> None:
    """The format changes first, so that an earlier release never meets a store that is half migrated."""
    manifest = {name: value for name, value in store.manifest().items() if name != "migrating"}
    store.set_manifest({**manifest, "format": FORMAT, "migrating": True})
    # Format 1 kept its rules without vectors. They are found through their steps, so any vector serves.
    vector = np.eye(1, manifest.get("dimension", 0) + TRAIL_DIMENSIONS, dtype=np.float32)[0]

    def move_rule(tx: Transaction, id: str) -> None:
        for row in store.get("ledger", [id]):
            tx.put(from_row(StoredRule, row), vector)

    def in_pages(ids: Sequence[str], work: Work) -> None:
        for page in batches(ids, PAGE):
            with journal.alone() as tx:
                _for_each(page, work, tx)

    in_pages(rules := store.ids("ledger", {"kind": ["rule"]}), move_rule)
    with journal.alone() as tx:
        listed = {kind: _stored_ids(store, kind) for kind in KINDS.values()}
        scales = _scales(tx, listed)
    store.delete("ledger", [*rules, *store.ids("ledger", {"kind": GONE_KINDS})])
    for kind, ids in listed.items():
        in_pages(ids, functools.partial(_upgrade, kind, scales))
    store.set_manifest({**manifest, "format": FORMAT})


async def upgrade_imported(db: Database, listed: Mapping[type[Stored], Sequence[str]]) -> None:
    """The same for the records, by kind and id, that an export of an earlier format has brought."""
    scales = await db.read(lambda tx: _scales(tx, listed))
    for kind in KINDS.values():
        for page in batches(listed.get(kind, ()), PAGE):
            await db.write(functools.partial(_for_each, page, functools.partial(_upgrade, kind, scales)))


def _stored_ids(store: Store, kind: type[Stored]) -> list[str]:
    return store.ids(kind.table, {"kind": [kind.label]} if kind.table == "ledger" else {})


def _for_each(ids: Sequence[str], work: Work, tx: Transaction) -> None:
    """A damaged record is left for `taskmem check` to name, and must not keep the store from opening."""
    for id in ids:
        with suppress(DamagedError):
            work(part := tx.nested(), id)
            tx.keep(part)


def _upgrade(kind: type[Stored], scales: Scales, tx: Transaction, id: str) -> None:
    """Steps come first, then episodes, then rules: each reads the kinds before it."""
    match record := tx.one(kind, id):
        case StoredStep():
            on_runs = scales.get((record.scope.project, "outcome"))
            record = replace(
                record,
                failed=has_fault(record.latest or record.results),
                verdicts=_all_settled(record.verdicts, scales.get((record.scope.project, "verdict"))),
                outcomes={name: _settled(outcome, on_runs) for name, outcome in record.outcomes.items()},
            )
        case StoredEpisode():
            outcomes = _all_settled(record.outcomes, scales.get((record.scope.project, "outcome")))
            record = _upgraded_episode(tx, replace(record, outcomes=outcomes))
        case StoredRule():
            record = _upgraded_rule(tx, record)
    if record:
        tx.rewrite(record)


def _upgraded_episode(tx: Transaction, episode: StoredEpisode) -> StoredEpisode:
    prompt = tx.one(StoredPrompt, episode.prompt) if episode.prompt else None
    verdicts = (episode.outcome, *map(verdict_of, tx.get(StoredStep, episode.steps).values()))
    # Format 1 has no `sources`: it lists a rule's steps among what was served, which counts alike.
    return replace(
        episode,
        instructions=instructions_id(prompt.messages if prompt else ()),
        corrected=episode.corrected or int(False in map(succeeded, verdicts)),
    )


def _upgraded_rule(tx: Transaction, rule: StoredRule) -> StoredRule:
    """A lesson joins its scope's playbook, with its run as the evidence for it."""
    steps = list(tx.get(StoredStep, rule.source_ids).values())
    rule = replace(rule, reach=rule.reach if rule.status == "rejected" else "")
    if rule.quoted:
        said = [*rule.earlier[:1], *map(action_of, steps[:1]), ""][0]
        text = rule.text if rule.reworded else _QUOTED_WORDS.sub("", rule.text, count=1)
        return replace(rule, text=text, earlier=(), advice=rule.advice or (said and advice_hash(said)))
    rows = [episode_row(rule.scope, rule.episode_id)] if rule.episode_id else []
    rows = rows or [episode_row(step.scope, step.episode_id) for step in steps]
    if not (runs := tx.get(StoredEpisode, rows).values()):
        return replace(rule, episode_id="")
    for run in runs:
        tx.put(replace(run, read=run.revision, supports=tuple(dict.fromkeys((*run.supports, rule.id)))))
    scope = rule.scope.readers
    book = tx.one(StoredPlaybook, playbook_row(scope)) or StoredPlaybook(id=playbook_row(scope), scope=scope)
    tx.put(book.having_read(runs, rule.tools))
    return replace(
        rule,
        scope=scope if rule.status == "learned" else rule.scope,
        episode_id="",
        judged=any(run.outcomes for run in runs) or any(step.verdicts for step in steps),
        run_labels=joined_labels(*rule.run_labels, *(label_of(run.labels) for run in runs)),
    )


def _scales(tx: Transaction, listed: Mapping[type[Stored], Sequence[str]]) -> Scales:
    """Earlier releases read each score by the highest that its project's steps, or its runs, had got."""
    scores: dict[tuple[str | None, str], list[float]] = defaultdict(list)
    for step in _readable(tx, StoredStep, listed.get(StoredStep, ())):
        scores[step.scope.project, "verdict"] += _bare_scores(step.verdicts)
    for episode in _readable(tx, StoredEpisode, listed.get(StoredEpisode, ())):
        scores[episode.scope.project, "outcome"] += _bare_scores(episode.outcomes)
    return {
        key: _Scale(top, top > _MOST_STARS and 2 * sum(score <= 1 for score in given) >= len(given))
        for key, given in scores.items()
        if (top := max(given, default=0)) > _UNIT_LIMIT
    }


def _readable(tx: Transaction, kind: type[S], ids: Sequence[str]) -> Iterator[S]:
    for id in ids:
        with suppress(DamagedError):
            yield from tx.view.get(kind, [id]).values()


def _bare_scores(judgements: Iterable[Judgement]) -> list[float]:
    verdicts = (each.verdict for each in judgements)
    return [each.score for each in verdicts if each.correctness is None and each.score is not None]


def _all_settled(judgements: Iterable[Judgement], scale: _Scale | None) -> tuple[Judgement, ...]:
    return tuple(replace(each, verdict=_settled(each.verdict, scale)) for each in judgements)


def _settled(verdict: Verdict, scale: _Scale | None) -> Verdict:
    """The verdict with what its score meant stated in it, so that no other score can change that again."""
    if verdict.correctness is not None or (score := verdict.score) is None:
        return verdict
    change: dict[str, Any] = {}
    if scale and scale.is_stray and score <= 1 and (verdict.out_of is None or verdict.out_of > _MOST_STARS):
        change = {"out_of": None}
    elif verdict.out_of is not None:
        return verdict
    elif scale:
        return replace(verdict, out_of=max(scale.top, _STARS) if scale.top >= _LEAST_SCALE else 0.0)
    if -1 < score < 0 or 1 < score <= _UNIT_LIMIT:
        change["correctness"] = score > 0
    return replace(verdict, **change)
