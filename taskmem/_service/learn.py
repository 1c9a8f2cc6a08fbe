"""When the distiller is called: ahead of time by `learn`, or once by a recall that finds unread runs."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import anyio

from taskmem._core.errors import InputError, ModelError, StoreError
from taskmem._core.learn.distiller import Read
from taskmem._core.learn.material import MOST_RUNS
from taskmem._core.model.protocols import ChatClient
from taskmem._core.model.records import Learned, RuleChange
from taskmem._core.model.scope import Scope
from taskmem._core.runtime.batching import batches
from taskmem._core.runtime.log import describe, warn
from taskmem._core.storage.lookup import own_episode
from taskmem._core.storage.schema import READ_AGAIN, StoredEpisode, StoredPlaybook, StoredRule, playbook_row
from taskmem._core.storage.transaction import PAGE, Transaction
from taskmem._service.parts import Parts

Progress = Callable[[int, int], object]
"""Is told how many runs are done, of how many."""

AT_ONCE = 4
BATCH = 12
"""Runs that neither failed nor were corrected wait until this many are unread."""
# `learn` sorts this many runs by kind at a time. The oldest go first, so that newer evidence comes last.
_SORTED_TOGETHER = 400
_MOST_OVERTAKEN = 5


def due_scope(
    episodes: Sequence[StoredEpisode], read_scopes: Collection[str], stale_scopes: Collection[str]
) -> tuple[Scope, list[str]] | None:
    """The scope that is worth a call now, given the runs near a request, and its unread ones among them."""
    by_scope: dict[Scope, list[StoredEpisode]] = defaultdict(list)
    for episode in episodes:
        by_scope[episode.scope.readers] += [episode] * episode.is_unread
    for scope, unread in by_scope.items():
        is_first = bool(unread) and scope.key not in read_scopes
        if is_first or scope.key in stale_scopes or len(unread) >= BATCH or any(e.is_urgent for e in unread):
            return scope, [episode.id for episode in sorted(unread, key=lambda each: not each.is_urgent)]
    return None


async def learn_once(parts: Parts, scope: Scope, rows: Sequence[str], running: Collection[str] = ()) -> Read:
    """One call on these runs, and on as many of the scope's other unread ones as it has room for.

    `running` are the steps of the asking run, which is not read before it has ended.
    """
    assert parts.chat

    def waiting(tx: Transaction) -> list[str]:
        latest = tx.latest(StoredEpisode, {"unread_in": [scope.key]}, MOST_RUNS)
        others = (each for each in latest if each.steps[-1] not in running)
        return [*dict.fromkeys((*rows, *(each.id for each in others)))][:MOST_RUNS]

    runs = await parts.distiller.alike_together(await parts.db.read(waiting))
    return await parts.distiller.read(parts.costs.metered(parts.chat, "distiller", scope), scope, runs)


async def learn_if_due(parts: Parts, view: Scope, name: str) -> None:
    """For an edge, once a run has been judged: make the call now that the next recall would make."""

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
    progress: Progress | None = None,
) -> Learned:
    """Read the view's unread runs. Each call's edits are stored at once, so a second `learn` carries on.

    One scope's calls follow each other, since each needs the playbook that the last has left.
    """
    if limit is not None and (type(limit) is not int or limit < 0):
        raise InputError(f"limit must be a whole number of runs, 0 or more, not {limit!r}.")
    parts.db.require_writable()
    if parts.chat is None:
        raise InputError("Learning needs an LLM. Pass chat_client=, or --model on the command line.")
    if rebuild:
        for page in batches(await parts.db.read(lambda tx: tx.ids(StoredEpisode, view.owned)), PAGE):
            await parts.db.write(partial(_mark_unread, page))
    waiting = await parts.db.read(lambda tx: _waiting(tx, view, limit))
    work = _Learning(parts, parts.chat, sum(map(len, waiting.values())), progress)
    scopes = iter(waiting.items())

    async def worker() -> None:
        while not work.errors and (job := next(scopes, None)):
            try:
                await work.scope(*job, afresh=rebuild)
            except Exception as error:  # noqa: BLE001 - what the other scopes have learned is kept
                work.errors.append(error)

    async with anyio.create_task_group() as group:
        for _ in range(min(at_once, len(waiting))):
            group.start_soon(worker)
    await parts.costs.save()  # An answer that could not be used has cost something too.
    if work.errors and not work.done:
        if isinstance(error := work.errors[0], StoreError):
            raise error
        raise ModelError(f"The distiller failed, and no run was learned: {describe(error)}") from error
    learned = Learned(work.done)
    learned.changes, learned.unread = tuple(work.changes), work.total - work.done if work.errors else 0
    if work.errors:
        warn(f"{learned.unread} runs were not learned. Learn again to retry them.", work.errors[0])
    return learned


class _Learning:
    """The progress of one `learn`."""

    def __init__(self, parts: Parts, chat: ChatClient, total: int, progress: Progress | None) -> None:
        self._parts, self._chat, self._progress = parts, chat, progress
        self.total, self.done = total, 0
        self.changes: list[RuleChange] = []
        self.errors: list[Exception] = []

    async def scope(self, scope: Scope, rows: Sequence[str], *, afresh: bool) -> None:
        chat = self._parts.costs.metered(self._chat, "distiller", scope)
        for page in [*batches(rows, _SORTED_TOGETHER)] or [[]]:
            runs, overtaken = await self._parts.distiller.alike_together(page), 0
            while True:
                call = partial(self._parts.distiller.read, chat, scope, runs, afresh=afresh)
                read = await self._parts.calls.alone(scope.key, call)
                await self._parts.costs.save()
                if read:
                    self.done += len(read.rows)
                    self.changes += read.changes
                    afresh = afresh and all(each.change in ("refused", "flagged") for each in read.changes)
                    if self._progress:
                        self._progress(self.done, self.total)
                done = set(read.rows if read else ())
                unread = await self._parts.db.read(partial(_unread, [row for row in runs if row not in done]))
                overtaken = 0 if len(unread) < len(runs) else overtaken + 1
                if not (runs := {row: runs[row] for row in unread}):
                    break
                if overtaken > _MOST_OVERTAKEN:
                    raise StoreError("Others keep changing this playbook or its runs. Learn again.")


def _waiting(tx: Transaction, view: Scope, limit: int | None) -> dict[Scope, list[str]]:
    """By scope, the rows of its unread runs, oldest first. Under a limit, failed runs are taken first."""
    unread = [
        (e.is_urgent, e.created, e.id, e.scope) for e in tx.all(StoredEpisode, view.owned) if e.is_unread
    ]
    taken = sorted(unread, key=lambda each: (not each[0], each[1]))[:limit]
    waiting = {
        rule.scope.readers: list[str]()
        for rule in tx.all(StoredRule, view.owned)
        if rule.stale and limit != 0
    }
    for _, _, row, scope in sorted(taken, key=lambda each: each[1]):
        waiting.setdefault(scope.readers, []).append(row)
    return waiting


def _unread(rows: Sequence[str], tx: Transaction) -> list[str]:
    return [row for row, episode in tx.get(StoredEpisode, rows).items() if episode.is_unread]


def _mark_unread(rows: Sequence[str], tx: Transaction) -> None:
    for episode in tx.get(StoredEpisode, rows).values():
        tx.put(replace(episode, read=episode.read and READ_AGAIN))
