"""The operations of a memory in one scope, for `TaskMem` and for the integrations and commands."""

import functools
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from anyio import to_thread

from taskmem._core.errors import InputError, NotFoundError, TaskMemError
from taskmem._core.history.history import History, read_history
from taskmem._core.history.parse import parse
from taskmem._core.model.messages import StateMessage, UserMessage
from taskmem._core.model.protocols import Embedder
from taskmem._core.model.records import (
    Episode,
    Erased,
    Learned,
    Maintained,
    Note,
    Recall,
    Recorded,
    Rule,
    Step,
)
from taskmem._core.model.scope import ALL_TIME, Period, Scope, check_name
from taskmem._core.model.verdict import VerdictLike, given_verdict
from taskmem._core.runtime.backlog import Job
from taskmem._core.runtime.log import logger, warn
from taskmem._core.runtime.threads import batches
from taskmem._core.runtime.tracing import traced
from taskmem._core.storage.database import T, Work
from taskmem._core.storage.lookup import find_episode, find_item
from taskmem._core.storage.public import public_records
from taskmem._core.storage.schema import KINDS, Stored, StoredState
from taskmem._core.storage.transaction import PAGE, Transaction
from taskmem._core.text.redact import safe
from taskmem._core.text.strings import digest
from taskmem._core.upkeep import audit, erase, maintain, transfer
from taskmem._core.write import bulk
from taskmem._core.write.episodes import episode_for
from taskmem._core.write.restore import Restorer
from taskmem._core.write.steps import attach_outcome
from taskmem._service.add import checked_add, store_add
from taskmem._service.learn import learn, learn_if_due
from taskmem._service.parts import Parts
from taskmem._service.recall import Asked, recall_for
from taskmem._service.remember import remember
from taskmem._service.remove import erase_user, remove
from taskmem._service.review import review
from taskmem._service.waiting import Waiting, waiting


@dataclass
class Meter:
    """Collects the recalls and adds of one task during an evaluation.

    Calls without an episode id use `episode_id`.
    """

    episode_id: str
    recalls: list[Recall] = field(default_factory=list)
    added: "dict[str, Service]" = field(default_factory=dict)


@dataclass(frozen=True)
class Service:
    """A memory's operations in one scope. Those that `TaskMem` makes public are documented there."""

    parts: Parts
    scope: Scope = field(default_factory=Scope)
    meter: Meter | None = None

    def scoped(self, user: str | None = None, project: str | None = None) -> Self:
        return replace(self, scope=self.scope.narrowed(user, project))

    def shared(self) -> Self:
        """Return the service that stores this user's runs for their whole project."""
        return replace(self, scope=self.scope.shared)

    def unless(self, is_removed: Callable[[Transaction], bool]) -> Self:
        """Return a copy of this service whose writes raise RemovedError when `is_removed` returns True."""
        return replace(self, parts=replace(self.parts, db=self.parts.db.unless(is_removed)))

    async def history(self, messages: Sequence[StateMessage], episode_id: str | None = None) -> History:
        """Redact and clip the messages as an add would, and split them into steps."""
        if episode_id is not None:
            check_name("episode_id", episode_id)
        limit = self.parts.policy.store.max_message_chars
        return await to_thread.run_sync(read_history, messages, self.scope, limit)

    async def add(
        self, messages: Iterable[Any], judge: Literal["now", "later", "never"] = "now", **given: Any
    ) -> tuple[Recorded, Job | None]:
        """Store a history, with the options of `checked_add`.

        With `judge="later"`, also return a job that runs the critic.
        """
        if self.meter:
            given["episode_id"] = given.get("episode_id") or self.meter.episode_id
        history = asked = await self.history(parsed := parse(messages), given.get("episode_id"))
        if self.scope.author:  # A shared run has recalled through its author's view.
            asked = await replace(self, scope=Scope(self.scope.author, self.scope.project)).history(parsed)
        add = checked_add(self.parts, self.scope, history, asked, judge=judge != "never", **given)
        with traced("create_memory") as span, self.parts.costs.judging(self.scope):
            added = await store_add(self.parts, add, judge_now=judge == "now")
            span.note(episode=added.episode_id, records=len(added.new_ids), ids=added.new_ids)
        logger.debug("Stored {} new steps of {}", len(added.new_ids), len(history.step_ids))
        recorded = Recorded(added.episode_id, added.new_ids)
        if self.meter:
            self.meter.added[added.episode_id] = self

        async def finish() -> None:
            if self.parts.judge and added.due:
                with self.parts.costs.judging(self.scope):
                    await self.parts.judge.judge(history, added)
            await self.parts.costs.save()
            await self._maintain_if_due(added.new_ids)

        if judge == "later" and added.due:
            return recorded, finish
        await finish()
        return recorded, None

    async def add_runs(self, runs: Sequence[bulk.Finished]) -> list[bulk.Landed]:
        """Store finished runs in one write, without asking the critic."""
        landed = await bulk.add_all(self.parts.db, self.scope, runs, self.parts.read_result) if runs else []
        await self._maintain_if_due([step for run in landed for step in run.step_ids])
        return landed

    async def continued_episode(self, messages: Sequence[StateMessage]) -> str | None:
        """Return the id of the stored run that an add of these messages would continue, if there is one."""
        history = await self.history(messages)
        episode = await self.parts.db.read(lambda tx: episode_for(tx, self.scope, history, None, 0.0))
        return episode.episode_id if episode.updated else None

    async def feedback(self, episode_id: str, outcome: VerdictLike) -> None:
        check_name("episode_id", episode_id)
        if (verdict := given_verdict(outcome)) is None:
            raise InputError("The outcome is blank. Give a correctness, a score or a comment.")
        await self.parts.backlog.stored(episode_id)
        await self.parts.db.write(lambda tx: attach_outcome(tx, self.scope, episode_id, verdict))

    async def judge_pending(self) -> int:
        with self.parts.costs.judging(self.scope):
            judged = await self.parts.judge.resume(self.scope) if self.parts.judge else 0
        await self.parts.costs.save()
        return judged

    async def recall(self, messages: Iterable[Any] | str, **options: Any) -> Recall:
        """Return the advice for a history or a text. `options` are the fields of `Asked`."""
        parsed = [UserMessage(messages)] if isinstance(messages, str) else parse(messages)
        return await self.recall_parsed(parsed, **options)

    async def recall_parsed(self, parsed: Sequence[StateMessage], **options: Any) -> Recall:
        """`recall`, for a caller that has already put the messages through `parse`."""
        asked = Asked(**options)
        if asked.budget is not None and (type(asked.budget) is not int or asked.budget < 0):
            raise InputError(f"budget must be a whole number of tokens, 0 or more, not {asked.budget!r}.")
        if self.meter:
            asked = replace(asked, episode_id=asked.episode_id or self.meter.episode_id)
        with traced("search_memory", episode=asked.episode_id) as span:
            history = await self.history(parsed, asked.episode_id)
            recall = await recall_for(
                replace(self.parts, db=self.parts.db.for_one_request()), self.scope, history, asked
            )
            span.recalled(
                lambda: history.situation(history.upcoming).observation, [*recall.rules, *recall.notes]
            )
            span.note(tokens=recall.tokens, source=recall.source)
        if self.meter:
            self.meter.recalls.append(recall)
        return recall

    async def learn(self, limit: int | None = None, **options: Any) -> Learned:
        await self.parts.backlog.stored()
        return await learn(self.parts, self.scope, limit, **options)

    async def learn_if_due(self, episode_id: str) -> None:
        """Call the distiller if a run that has just been judged makes that due."""
        await learn_if_due(self.parts, self.scope, episode_id)
        await self.parts.costs.save()

    async def remember(self, text: str, replaces: Sequence[str], **given: Any) -> Note:
        return await remember(self.parts, self.scope, text, replaces, **given)

    async def review(self, id: str, status: object, text: str | None = None) -> Rule:
        await self.parts.backlog.stored()
        return await review(self.parts, self.scope, id, status, text)

    async def waiting(self, limit: int | None = None) -> list[Waiting]:
        """The advice that waits for a review, with its evidence."""
        await self.parts.backlog.stored()
        return await waiting(self.parts, self.scope, limit)

    async def read(self, work: Work[T]) -> T:
        """Run `work` on a current view of the store."""
        return await self.parts.db.read(work)

    async def get(self, id: str) -> Any:
        check_name("id", id)
        return await self.read(
            lambda tx: (item := find_item(tx, self.scope, id)) and public_records(tx, [item])[0]
        )

    async def episode(self, id: str) -> Episode:
        check_name("id", id)

        def load(tx: Transaction) -> Episode:
            if (episode := find_episode(tx, self.scope, id)) is None:
                raise NotFoundError(f"This view has no episode {id!r}. Use the episode_id of the latest add.")
            found: Episode = public_records(tx, [episode])[0]
            return found

        await self.parts.backlog.stored(id)
        return await self.read(load)

    async def records(
        self, kind: str | None, limit: int | None, offset: int, newest_first: bool
    ) -> AsyncIterator[Any]:
        if not all(isinstance(n, int) and n >= 0 for n in (offset, 0 if limit is None else limit)):
            raise InputError("limit and offset must be whole numbers, and cannot be negative.")
        wanted = [_kind(name) for name in ([kind] if kind else ["step", "note"])]
        listed = await self.read(lambda tx: [(k, i) for k in wanted for i in tx.ids(k, self.scope.listed)])
        listed = (listed[::-1] if newest_first else listed)[offset:][:limit]
        for page in batches(listed, PAGE // 10 if kind == "episode" else PAGE):
            for item in await self.read(functools.partial(_load, page)):
                yield item

    async def count(self, kind: str) -> int:
        stored = _kind(kind)
        return await self.read(lambda tx: len(tx.ids(stored, self.scope.listed)))

    async def load_state(self, key: str) -> str | None:
        """Return the working state that `save_state` stored under `key` in this scope, if any."""
        state = await self.parts.db.read(lambda tx: tx.one(StoredState, self._state_row(key)))
        return state.value if state else None

    async def save_state(self, key: str, value: str, episode_id: str = "") -> None:
        """Store an integration's working state under `key`.

        It is not exported, and is forgotten with its run.
        """
        row, now = self._state_row(key), time.time()
        state = StoredState(id=row, scope=self.scope, created=now, episode_id=episode_id, value=safe(value))
        await self.parts.db.write(lambda tx: tx.put(state))

    async def manifest(self) -> Mapping[str, Any]:
        """What the store records about itself, such as its format and its embedder."""
        return await self.parts.db.read(lambda tx: tx.manifest)

    async def embedder(self) -> Embedder:
        return await self.parts.db.embedder()

    async def adopt_embedder(self, choose: Callable[[], Embedder]) -> str:
        """Give a store that has no embedder yet the chosen one. Returns the name of the one that it has."""
        return await transfer.adopt(self.parts.db, choose)

    async def export(self, write: Callable[[str], object], period: Period = ALL_TIME) -> Mapping[str, int]:
        """Write this scope's records as lines of JSON, and count them by kind."""
        return await transfer.export(self.parts.db, self.scope, write, self.parts.location, period)

    async def adopt_policy(self, header: dict[str, Any]) -> dict[str, Any]:
        """Give a new folder an export's policy. Returns the settings of it that this memory lacks."""
        return await transfer.adopt_policy(self.parts.db, header, self.parts.location, self.parts.policy)

    def restorer(self) -> Restorer:
        """What stores the records of an export."""
        return Restorer(self.parts.db)

    async def forget(self, id: str) -> None:
        check_name("id", id)
        await remove(self.parts, lambda tx: erase.forget(tx, self.scope, id))

    async def clear(self) -> None:
        await remove(self.parts, lambda tx: erase.clear(tx, self.scope))

    async def erase(self, user: str) -> Erased:
        return await erase_user(self.parts, self.scope, user)

    async def maintain(self, dry_run: bool = False) -> Maintained:
        done = await maintain.maintain(self.parts.db, self.scope, self.parts.policy, bool(dry_run))
        return replace(done, mended=await audit.missed_by_index(self.parts.db, self.scope, mend=not dry_run))

    async def close(self) -> None:
        try:
            await self.parts.backlog.close()
            await self.parts.costs.save()
        finally:
            await self.parts.db.close()

    async def _maintain_if_due(self, new_ids: Sequence[str]) -> None:
        if maintain.is_due(self.parts.policy.manage, new_ids):
            try:
                await maintain.maintain(self.parts.db, self.scope, self.parts.policy, False)
            except TaskMemError as error:  # The add itself is stored, and must not seem to have failed.
                warn("Automatic upkeep failed.", error)

    def _state_row(self, key: str) -> str:
        return "t" + digest(self.scope.namespace, key)


def _kind(name: str) -> type[Stored]:
    if name not in ("step", "note", "rule", "episode"):
        raise InputError(f"kind must be step, note, rule or episode, not {name!r}.")
    return KINDS[name]


def _load(page: Sequence[tuple[type[Stored], str]], tx: Transaction) -> list[Step | Rule | Note | Episode]:
    kinds = dict.fromkeys(kind for kind, _ in page)
    found = (tx.get(kind, [name for of, name in page if of is kind]) for kind in kinds)
    return public_records(tx, [record for records in found for record in records.values()])
