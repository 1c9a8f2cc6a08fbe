"""Decides when an LLM learns rules from stored runs: on `learn`, or when a recall finds new similar runs."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import anyio

from taskmem._core.errors import InputError, ModelError, StoreError
from taskmem._core.learn.distiller import MOST_RUNS, Read
from taskmem._core.model.records import Learned, RuleChange
from taskmem._core.model.scope import Scope
from taskmem._core.runtime.log import describe, warn
from taskmem._core.runtime.threads import batches
from taskmem._core.storage.lookup import own_episode
from taskmem._core.storage.schema import READ_AGAIN, StoredEpisode, StoredPlaybook, StoredRule, playbook_row
from taskmem._core.storage.transaction import PAGE, Transaction
from taskmem._service.parts import Parts

AT_ONCE = 4
BATCH = 12
"""Runs that neither failed nor were corrected wait until this many are unread."""
# `learn` sorts this many runs by kind at a time. The oldest go first, so that newer evidence comes last.
_SORTED_TOGETHER = 400
_MOST_RETRIES = 5


def due_scope(
    episodes: Sequence[StoredEpisode], read_scopes: Collection[str], stale_scopes: Collection[str]
) -> tuple[Scope, list[str]] | None:
    """Return a user or project whose rules are due an update, and the record ids of its new runs; or None.

    The runs come from `episodes`. `read_scopes` are the users and projects learned from before, and
    `stale_scopes` those with a rule that must be reworded.
    """
    by_scope: dict[Scope, list[StoredEpisode]] = defaultdict(list)
    for episode in episodes:
        by_scope[episode.scope.readers] += [episode] if episode.is_unread else []
    for scope, unread in by_scope.items():
        is_first = bool(unread) and scope.key not in read_scopes
        if is_first or scope.key in stale_scopes or len(unread) >= BATCH or any(e.is_urgent for e in unread):
            return scope, [episode.id for episode in sorted(unread, key=lambda each: not each.is_urgent)]
    return None


async def learn_once(
    parts: Parts, scope: Scope, record_ids: Sequence[str], running: Collection[str] = ()
) -> Read:
    """Learn rules in one LLM call from these runs, and as many of the owner's other new runs as fit.

    The run that is asking for advice, whose step ids are `running`, is unfinished and so left out.
    """
    assert parts.chat
    latest = await parts.db.read(lambda tx: tx.latest(StoredEpisode, {"unread_in": [scope.key]}, MOST_RUNS))
    others = (each.id for each in latest if each.steps[-1] not in running)
    runs = await parts.distiller.alike_together([*dict.fromkeys((*record_ids, *others))][:MOST_RUNS])
    return await parts.distiller.distil(parts.costs.metered(parts.chat, "distiller", scope), scope, runs)


async def learn_if_due(parts: Parts, view: Scope, name: str) -> None:
    """After the run with id `name` is judged, learn rules now if the next recall would otherwise have to."""

    def due(tx: Transaction) -> tuple[Scope, list[str]] | None:
        episode = own_episode(tx, view, name)
        unread = {e.id: e for e in tx.some(StoredEpisode, {"unread_in": [episode.scope.key]}, BATCH)}
        book = tx.one(StoredPlaybook, playbook_row(episode.scope))
        read = [episode.scope.key] if book and book.version else []
        return due_scope([*{episode.id: episode, **unread}.values()], read, ())

    for _ in range(2):  # A call that was already under way has not seen this run.
        if parts.calls.is_resting or not (found := await parts.db.read(due)):
            return
        if await parts.calls.alone(found[0].key, partial(learn_once, parts, *found)) is not None:
            return


async def learn(
    parts: Parts,
    view: Scope,
    limit: int | None,
    rebuild: bool = False,
    at_once: int = AT_ONCE,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Learned:
    """Learn rules from up to `limit` new runs of `view` (a user, a project or the whole store).

    Up to `at_once` users or projects are handled in parallel. Each LLM call's edits are stored right away.
    """
    if limit is not None and (type(limit) is not int or limit < 0):
        raise InputError(f"limit must be a whole number of runs, 0 or more, not {limit!r}.")
    parts.db.require_writable()
    if parts.chat is None:
        raise InputError("Learning needs an LLM. Pass chat_client=, or --model on the command line.")
    await parts.backlog.stored()
    if rebuild:
        for page in batches(await parts.db.read(lambda tx: tx.ids(StoredEpisode, view.owned)), PAGE):
            await parts.db.write(partial(_mark_unread, page))
    waiting = await parts.db.read(lambda tx: _waiting(tx, view, limit))
    scopes, total = iter(waiting.items()), sum(map(len, waiting.values()))
    done, changes, errors = 0, list[RuleChange](), list[Exception]()

    async def worker() -> None:
        nonlocal done
        try:
            while not errors and (job := next(scopes, None)):
                async for read in _read_scope(parts, *job, afresh=rebuild):
                    changes.extend(read.changes)
                    progress(done := done + len(read.record_ids), total)
        except Exception as error:  # noqa: BLE001 - what the other scopes have learned is kept
            errors.append(error)

    async with anyio.create_task_group() as group:
        for _ in range(min(at_once, len(waiting))):
            group.start_soon(worker)
    await parts.costs.save()  # An answer that could not be used has cost something too.
    if errors and not done:
        if isinstance(error := errors[0], StoreError):
            raise error
        raise ModelError(f"The distiller failed, and no run was learned: {describe(error)}") from error
    learned = Learned(done)
    learned.changes, learned.unread = tuple(changes), total - done if errors else 0
    if errors:
        warn(f"{learned.unread} runs were not learned. Learn again to retry them.", errors[0])
    return learned


async def _read_scope(
    parts: Parts, scope: Scope, record_ids: Sequence[str], afresh: bool
) -> AsyncIterator[Read]:
    """Learn rules from one scope's runs, and yield the result of each LLM call.

    The calls are made one after another, since each edits the rules that the last one left.
    """
    assert parts.chat
    chat = parts.costs.metered(parts.chat, "distiller", scope)
    for page in batches(record_ids, _SORTED_TOGETHER) if record_ids else [[]]:
        runs, retries = await parts.distiller.alike_together(page), 0
        while retries <= _MOST_RETRIES:
            call = partial(parts.distiller.distil, chat, scope, runs, afresh)
            yield (read := await parts.calls.alone(scope.key, call) or Read())
            await parts.costs.save()
            afresh = afresh and all(each.change in ("refused", "flagged") for each in read.changes)
            unread = await parts.db.read(
                partial(_unread, [row for row in runs if row not in read.record_ids])
            )
            retries = 0 if len(unread) < len(runs) else retries + 1
            if not (runs := {row: runs[row] for row in unread}):
                break
        else:
            raise StoreError("Others keep changing this playbook or its runs. Learn again.")


def _waiting(tx: Transaction, view: Scope, limit: int | None) -> dict[Scope, list[str]]:
    """Return by scope the record ids of the runs not learned from yet, oldest first.

    If there are more than `limit`, runs that failed or were corrected are preferred.
    """
    episodes = tx.all(StoredEpisode, view.owned)
    unread = sorted((not e.is_urgent, e.created, e.id, e.scope.readers) for e in episodes if e.is_unread)
    stale = [rule for rule in tx.all(StoredRule, view.owned) if rule.stale and limit != 0]
    waiting = {rule.scope.readers: list[str]() for rule in stale}
    for _, _, row, scope in sorted(unread[:limit], key=lambda each: each[1]):
        waiting.setdefault(scope, []).append(row)
    return waiting


def _unread(record_ids: Sequence[str], tx: Transaction) -> list[str]:
    return [row for row, episode in tx.get(StoredEpisode, record_ids).items() if episode.is_unread]


def _mark_unread(record_ids: Sequence[str], tx: Transaction) -> None:
    for episode in tx.get(StoredEpisode, record_ids).values():
        tx.put(replace(episode, read=episode.read and READ_AGAIN))
