"""Stores the records of an export. A record already stored gains the later verdicts and reviews."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from taskmem._core.migrate.records import Upgrade
from taskmem._core.migrate.rules import upgrade_rules
from taskmem._core.runtime.threads import batches
from taskmem._core.storage.database import Database
from taskmem._core.storage.schema import (
    KINDS,
    Judgement,
    OfEpisode,
    Stored,
    StoredEpisode,
    StoredKeyword,
    StoredNote,
    StoredPlaybook,
    StoredRule,
    StoredStep,
    episode_row,
    playbook_row,
)
from taskmem._core.storage.transaction import PAGE, Transaction
from taskmem._core.text.strings import digest
from taskmem._core.write.episodes import is_same_run, rename_in_steps
from taskmem._core.write.outcomes import with_late_verdict
from taskmem._core.write.vectors import write_embedded


class Restorer:
    """Stores the records of one export, a batch at a time, in the order in which they were written."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._given: dict[type[Stored], list[str]] = defaultdict(list)
        self.renamed: dict[str, str] = {}
        """By row, the new id of each run whose id already belongs to another run in this store."""

    async def store(self, records: Sequence[Stored]) -> list[bool]:
        """Store records in one write, and return for each whether it brought something new."""
        written = await write_embedded(self._db, partial(self._put_all, records))
        for given, new in zip(records, written, strict=True):
            self._given[type(given)].append((new or given).id)
        return [record is not None for record in written]

    async def upgrade(self, upgrade: Upgrade) -> None:
        """Convert the records just imported from an export in an older format to the current format."""

        def work(kind: type[Stored], ids: Sequence[str], tx: Transaction) -> None:
            tx.remove()  # The rows that are replaced may hold a secret.
            for record in tx.get(kind, ids).values():
                if (upgraded := upgrade.upgraded(record)) != record:
                    tx.put(upgraded)
            if kind is StoredRule:
                upgrade_rules(ids, tx)

        for kind in KINDS.values():
            for page in batches(self._given[kind], PAGE):
                await self._db.write(partial(work, kind, page))

    def _put_all(self, records: Sequence[Stored], tx: Transaction) -> list[Stored | None]:
        """Merge exported records into the store. Return each as written, or None if it held nothing new."""
        tx.get(Stored, [record.id for record in records])  # One read for all.
        written = []
        for record in records:
            new = self._episode(tx, record) if isinstance(record, StoredEpisode) else self._other(tx, record)
            if new:
                tx.put(new)
            written.append(new)
        return written

    def _episode(self, tx: Transaction, episode: StoredEpisode) -> StoredEpisode | None:
        known = tx.one(StoredEpisode, episode.id)
        if known and known.created != episode.created and not is_same_run(known.steps, episode.steps):
            name = f"{episode.episode_id[:500]}~{digest(repr(episode.created))[:8]}"
            rename_in_steps(tx, set(episode.steps) - set(known.steps), episode.episode_id, name)
            self.renamed[episode.id] = name
            episode = replace(episode, id=episode_row(episode.scope, name), episode_id=name)
            known = tx.one(StoredEpisode, episode.id)
        if known:
            later = _later(episode.outcomes, known.outcomes)
            if not later and episode.updated <= known.updated:
                return None
            newest = max(episode, known, key=lambda each: each.updated)
            episode = replace(newest, outcomes=(*known.outcomes, *later))
            if (episode.outcome, episode.steps) != (known.outcome, known.steps):
                episode = episode.revised(episode.outcome)
        return episode

    def _other(self, tx: Transaction, record: Stored) -> Stored | None:
        if isinstance(record, OfEpisode):
            row = episode_row(record.scope, record.episode_id)
            record = replace(record, episode_id=self.renamed.get(row, record.episode_id))
        if isinstance(record, StoredPlaybook):
            replaced = (r for r in tx.get(StoredRule, record.overturned).values() if r.scope == record.scope)
            tx.delete(StoredRule, [rule.id for rule in replaced if rule.status == "learned"])
        if (known := tx.one(type(record), record.id)) is None:
            book = tx.one(StoredPlaybook, playbook_row(record.scope)) if record.kind_name == "rule" else None
            return None if book and record.id in book.overturned else record
        joined = _joined(known, record) if known.scope == record.scope else known
        return None if joined == known else joined


def _joined(known: Stored, given: Stored) -> Stored:
    match known, given:
        case StoredStep(), StoredStep():
            return _joined_step(known, given)
        case StoredNote(), StoredNote():
            return max(known, given, key=lambda each: (each.updated, bool(each.replaced_by)))
        case StoredRule(), StoredRule():
            return max(known, given, key=lambda each: (each.reviewed, each.updated))
        case StoredKeyword(), StoredKeyword():
            return replace(known, notes=(*(n for n in given.notes if n not in known.notes), *known.notes))
        case StoredPlaybook(), StoredPlaybook():
            return replace(
                known,
                version=max(known.version, given.version),
                version_id=known.version_id or given.version_id,
                instructions={**given.instructions, **known.instructions},
                tools=tuple(dict.fromkeys((*known.tools, *given.tools))),
                overturned=tuple(dict.fromkeys((*known.overturned, *given.overturned))),
            )
    return known


def _joined_step(step: StoredStep, given: StoredStep) -> StoredStep:
    if len(given.results) > len(step.results) and not step.scrubbed:
        step = replace(step, results=given.results, failed=given.failed)
    if given.changed > step.changed:
        step = replace(step, latest=given.latest, changed=given.changed, failed=given.failed)
    for judgement in _later(given.verdicts, step.verdicts):
        giver = (given.episode_id, *judgement.episodes)[-1]
        step = with_late_verdict(step, judgement.verdict, judgement.at, giver)
        *older, newest = step.verdicts
        step = replace(step, verdicts=(*older, replace(newest, is_rating=judgement.is_rating)))
    return replace(step, episodes=tuple(dict.fromkeys((*step.episodes, *given.episodes))))


def _later(given: Sequence[Judgement], known: Sequence[Judgement]) -> list[Judgement]:
    return [judgement for judgement in given if not known or judgement.at > known[-1].at]
