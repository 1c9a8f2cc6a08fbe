"""Brings a store of an earlier format up to date. It calls no model, and any write can be repeated."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from taskmem._core.model.authors import instructions_id
from taskmem._core.model.results import has_fault, read_result
from taskmem._core.model.tags import joined_labels, label_of
from taskmem._core.model.verdict import succeeded
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.database import Database
from taskmem._core.storage.examples import action_of, advice_hash, example_of
from taskmem._core.storage.reader import Reader
from taskmem._core.storage.schema import (
    KINDS,
    S,
    Stored,
    StoredEpisode,
    StoredPlaybook,
    StoredPrompt,
    StoredRule,
    StoredStep,
    episode_row,
    playbook_row,
)
from taskmem._core.storage.standing import verdict_of
from taskmem._core.storage.transaction import PAGE, Transaction
from taskmem._core.write.old_scores import Scales, scales_of, settled_episode, settled_step

Work: TypeAlias = Callable[[Transaction, str], None]

# How earlier releases began a quote: with what the run's user had said.
_QUOTED_WORDS = re.compile(
    r'When "[^"]*"(?: (?:in the task|after) "[^"]*")?: |遇到“[^”]*”时(?:（[^”]*”）)?：'
)


def migrate(reader: Reader) -> None:
    raise NotImplementedError


async def upgrade_imported(db: Database, listed: Mapping[type[Stored], Sequence[str]]) -> None:
    """The same for the records, by kind and id, that an export of an earlier format has brought."""
    scales = await db.read(lambda tx: scales_of(_scored(tx, listed)))
    for kind in KINDS.values():
        for page in batches(listed.get(kind, ()), PAGE):
            await db.write(functools.partial(_for_each, page, functools.partial(_upgrade, kind, scales)))


def _for_each(ids: Sequence[str], work: Work, tx: Transaction) -> None:
    for id in ids:
        work(tx, id)


def _scored(
    tx: Transaction, listed: Mapping[type[Stored], Sequence[str]]
) -> Iterator[StoredStep | StoredEpisode]:
    yield from _readable(tx, StoredStep, listed.get(StoredStep, ()))
    yield from _readable(tx, StoredEpisode, listed.get(StoredEpisode, ()))


def _readable(tx: Transaction, kind: type[S], ids: Sequence[str]) -> Iterator[S]:
    for page in batches(ids, PAGE):
        yield from tx.get(kind, page).values()


def _upgrade(kind: type[Stored], scales: Scales, tx: Transaction, id: str) -> None:
    """Steps come first, then episodes, then rules: each reads the kinds before it."""
    match record := tx.one(kind, id):
        case StoredStep():
            record = replace(settled_step(record, scales), failed=has_fault(record.latest or record.results))
        case StoredEpisode():
            record = _upgraded_episode(tx, settled_episode(record, scales))
        case StoredRule(quoted=True):
            record = _upgraded_quote(tx, record)
        case StoredRule() if _is_outdated(tx, record):
            return tx.delete(StoredRule, [id])
        case StoredRule():
            record = _upgraded_rule(tx, record)
    return tx.rewrite(record) if record else None


def _upgraded_episode(tx: Transaction, episode: StoredEpisode) -> StoredEpisode:
    prompt = tx.one(StoredPrompt, episode.prompt) if episode.prompt else None
    verdicts = (episode.outcome, *map(verdict_of, tx.get(StoredStep, episode.steps).values()))
    # Format 1 has no `sources`: it lists a rule's steps among what was served, which counts alike.
    return replace(
        episode,
        instructions=instructions_id(prompt.messages if prompt else ()),
        corrected=episode.corrected or int(False in map(succeeded, verdicts)),
    )


def _upgraded_quote(tx: Transaction, rule: StoredRule) -> StoredRule:
    """A reviewed quote loses its user's words, and gets the hash by which a repeat of it is known."""
    if rule.advice:
        return rule
    step = tx.one(StoredStep, rule.source_ids[0])
    example = step and example_of(tx, step, read_result)
    said = rule.earlier[0] if rule.earlier else action_of(step) if step else rule.text
    return replace(
        rule,
        text=rule.text if rule.reworded else _QUOTED_WORDS.sub("", rule.text, count=1),
        earlier=(),
        advice=example.advice if example else advice_hash(said),
        reach=rule.reach if rule.status == "rejected" else "",
    )


def _is_outdated(tx: Transaction, rule: StoredRule) -> bool:
    """Whether a rule was only a cache, which was no longer served since a verdict behind it had turned."""

    def has_turned(step: StoredStep) -> bool:
        then = [each.verdict for each in step.verdicts if each.at <= rule.created]
        return bool(step.verdicts) and succeeded(then[-1] if then else None) != succeeded(verdict_of(step))

    is_cache = rule.status == "learned" and not (rule.episode_id or rule.reviewed or rule.updated)
    return is_cache and any(map(has_turned, tx.get(StoredStep, rule.source_ids).values()))


def _upgraded_rule(tx: Transaction, rule: StoredRule) -> StoredRule:
    """A lesson joins its scope's playbook, with its run as the evidence for it."""
    rule = replace(rule, reach=rule.reach if rule.status == "rejected" else "")
    if rule.updated:  # It has joined already.
        return rule
    steps = list(tx.get(StoredStep, rule.source_ids).values())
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
        updated=rule.created,
        judged=any(run.outcomes for run in runs) or any(step.verdicts for step in steps),
        run_labels=joined_labels(*rule.run_labels, *(label_of(run.labels) for run in runs)),
    )
