"""Imports many finished runs in one write, in order, so that the same files give the same store."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from taskmem._core.history.history import History
from taskmem._core.model.protocols import Vector
from taskmem._core.model.scope import Scope
from taskmem._core.model.tools import ResultReader
from taskmem._core.model.verdict import Verdict
from taskmem._core.runtime.threads import batches
from taskmem._core.storage.database import Database
from taskmem._core.storage.schema import StoredEpisode, StoredStep, episode_row
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.strings import digest, make_id
from taskmem._core.write.credit import Served
from taskmem._core.write.episodes import is_same_run
from taskmem._core.write.outcomes import note_verdict, with_verdict
from taskmem._core.write.steps import Add, apply_add

_EMBEDDED_AT_ONCE = 256


@dataclass(frozen=True, slots=True)
class Finished:
    """A complete run to import. Its id defaults to a hash of its content, so a re-import adds no copy."""

    history: History
    episode_id: str | None
    outcome: Verdict | None
    verdicts: Mapping[int, Verdict] = field(default_factory=dict)
    """Verdicts on single steps, by their number."""
    tags: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Imported:
    """The result of importing one run: its id, and its new steps.

    `changed` is False if all of it was stored already.
    """

    episode_id: str
    changed: bool
    step_ids: list[str]


async def add_all(db: Database, scope: Scope, runs: Sequence[Finished], read: ResultReader) -> list[Imported]:
    """Store finished runs in one write, without having a critic judge their steps."""
    places = {name: (run.history, n) for run in reversed(runs) for n, name in enumerate(run.history.step_ids)}
    vectors: dict[str, Vector] = {}

    def unembedded(tx: Transaction) -> list[str]:
        stored = tx.get(StoredStep, places)
        return [name for name in places if name not in stored and name not in vectors]

    def work(tx: Transaction) -> tuple[list[str], list[Imported]]:
        missing = unembedded(tx)
        if not missing:  # One read for all, where each run would make its own.
            tx.get(StoredEpisode, [episode_row(scope, _name(run)) for run in runs])
        return missing, [] if missing else [_land(tx, scope, run, vectors, read) for run in runs]

    while True:
        missing, landed = await db.write(work)
        if not missing:
            return landed
        for names in batches(missing, _EMBEDDED_AT_ONCE):
            found = await db.vectors([places[name][0].situation(places[name][1]) for name in names])
            vectors.update(zip(names, found, strict=True))


def _content(run: Finished) -> tuple[str, ...]:
    return (run.history.digests[-1], run.history.step_ids[0], repr(run.outcome))


def _name(run: Finished) -> str:
    return run.episode_id or make_id("i", *_content(run))


def _land(
    tx: Transaction, scope: Scope, run: Finished, vectors: Mapping[str, Vector], read: ResultReader
) -> Imported:
    history, name = run.history, _name(run)
    known = tx.one(StoredEpisode, episode_row(scope, name))
    if known and not is_same_run(known.steps, history.step_ids):
        # Files often number their rows from 0. Two runs under one id would read as a single one.
        name = f"{name[:500]}~{digest(*_content(run))[:8]}"
        known = tx.one(StoredEpisode, episode_row(scope, name))
    # An old file must not undo feedback that was given since.
    judged = known is not None and any(earlier.verdict == run.outcome for earlier in known.outcomes)
    add = Add(
        scope=scope,
        history=history,
        episode_id=name,
        verdict=None,
        outcome=None if judged else run.outcome,
        served=Served(history.served),
        served_is_guess=False,
        held_out=None,
        response_id=None,
        judge_steps="none",
        read_result=read,
        tags=run.tags,
    )
    added = apply_add(
        tx, add, {n: vectors[step] for n, step in enumerate(history.step_ids) if step in vectors}
    )
    graded = False
    for number, verdict in run.verdicts.items():
        for step in tx.get(StoredStep, history.step_ids[number : number + 1]).values():
            if not any(earlier.verdict == verdict and name in earlier.episodes for earlier in step.verdicts):
                *older, newest = with_verdict(step, verdict, tx.now(), name).verdicts
                tx.put(replace(step, verdicts=(*older, replace(newest, is_rating=True)), pending=False))
                note_verdict(tx, step, name, verdict)
                graded = True
    after = tx.one(StoredEpisode, episode_row(scope, name))
    return Imported(name, bool(added.new_ids) or graded or after != known, added.new_ids)
