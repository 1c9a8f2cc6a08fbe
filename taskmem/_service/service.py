"""Stores runs and recalls advice for a user or project, with extra options for integrations and the CLI."""

import time
from collections.abc import Callable, Iterable, Sequence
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
    Recall,
    Recorded,
)
from taskmem._core.model.scope import Scope, check_name
from taskmem._core.model.verdict import VerdictLike, given_verdict
from taskmem._core.runtime.backlog import Job
from taskmem._core.runtime.log import logger, warn
from taskmem._core.runtime.tracing import traced
from taskmem._core.storage.database import T, Work
from taskmem._core.storage.lookup import find_episode
from taskmem._core.storage.public import public_records
from taskmem._core.storage.schema import StoredState
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.redact import safe
from taskmem._core.text.strings import digest
from taskmem._core.upkeep import maintain
from taskmem._core.write import bulk
from taskmem._core.write.episodes import episode_for
from taskmem._core.write.steps import attach_outcome
from taskmem._service.add import checked_add, store_add
from taskmem._service.learn import learn_if_due
from taskmem._service.parts import Parts
from taskmem._service.recall import Asked, recall_for


@dataclass
class Meter:
    """Records the advice recalled and the runs stored for one task of an evaluation.

    `episode_id` is the run id for calls that give none.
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
        """Redact and clip the messages as `add_messages` would, and split them into steps."""
        if episode_id is not None:
            check_name("episode_id", episode_id)
        limit = self.parts.policy.store.max_message_chars
        return await to_thread.run_sync(read_history, messages, self.scope, limit)

    async def add(
        self, messages: Iterable[Any], judge_when: Literal["now", "later", "never"] = "now", **given: Any
    ) -> tuple[Recorded, Job | None]:
        """Store a run's messages, and return the result with a job that runs the critic, or None.

        There is a job only with `judge_when="later"`. `given` are options such as `verdict` and `tags`.
        """
        if self.meter:
            given["episode_id"] = given.get("episode_id") or self.meter.episode_id
        history = recalled = await self.history(parsed := parse(messages), given.get("episode_id"))
        if self.scope.author:  # A shared run has recalled through its author's view.
            recalled = await replace(self, scope=Scope(self.scope.author, self.scope.project)).history(parsed)
        add = checked_add(
            self.parts, self.scope, history, recalled, use_critic=judge_when != "never", **given
        )
        with traced("create_memory") as span, self.parts.costs.judging(self.scope):
            added = await store_add(self.parts, add, judge_now=judge_when == "now")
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

        if judge_when == "later" and added.due:
            return recorded, finish
        await finish()
        return recorded, None

    async def add_runs(self, runs: Sequence[bulk.Finished]) -> list[bulk.Imported]:
        """Store finished runs in one write, without asking the critic."""
        landed = await bulk.add_all(self.parts.db, self.scope, runs, self.parts.read_result) if runs else []
        await self._maintain_if_due([step for run in landed for step in run.step_ids])
        return landed

    async def continued_episode(self, messages: Sequence[StateMessage]) -> str | None:
        """Return the id of the stored run that these messages continue, or None."""
        history = await self.history(messages)
        episode = await self.parts.db.read(lambda tx: episode_for(tx, self.scope, history, None, 0.0))
        return episode.episode_id if episode.updated else None

    async def feedback(self, episode_id: str, outcome: VerdictLike) -> None:
        check_name("episode_id", episode_id)
        if (verdict := given_verdict(outcome)) is None:
            raise InputError("The outcome is blank. Give a correctness, a score or a comment.")
        await self.parts.backlog.stored(episode_id)
        await self.parts.db.write(lambda tx: attach_outcome(tx, self.scope, episode_id, verdict))

    async def recall(self, messages: Iterable[Any] | str, **options: Any) -> Recall:
        """Return the advice for a history or a text. `options` are the fields of `Asked`."""
        parsed = [UserMessage(messages)] if isinstance(messages, str) else parse(messages)
        return await self.recall_parsed(parsed, **options)

    async def recall_parsed(self, parsed: Sequence[StateMessage], **options: Any) -> Recall:
        """Return the advice for messages that are already converted to taskmem's message classes."""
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

    async def learn_if_due(self, episode_id: str) -> None:
        """After this run is judged, learn rules now if the next recall would otherwise have to."""
        await learn_if_due(self.parts, self.scope, episode_id)
        await self.parts.costs.save()

    async def read(self, work: Work[T]) -> T:
        """Run `work` in a read transaction on the store, and return its result."""
        return await self.parts.db.read(work)

    async def episode(self, id: str) -> Episode:
        check_name("id", id)

        def load(tx: Transaction) -> Episode:
            if (episode := find_episode(tx, self.scope, id)) is None:
                raise NotFoundError(f"This view has no episode {id!r}. Use the episode_id of the latest add.")
            found: Episode = public_records(tx, [episode])[0]
            return found

        await self.parts.backlog.stored(id)
        return await self.read(load)

    async def load_state(self, key: str) -> str | None:
        """Return the working state that `save_state` stored under `key` in this scope, if any."""
        state = await self.parts.db.read(lambda tx: tx.one(StoredState, self._state_row(key)))
        return state.value if state else None

    async def save_state(self, key: str, value: str, episode_id: str = "") -> None:
        """Store an integration's state under `key`. It is never exported, and is deleted with its run."""
        row, now = self._state_row(key), time.time()
        state = StoredState(id=row, scope=self.scope, created=now, episode_id=episode_id, value=safe(value))
        await self.parts.db.write(lambda tx: tx.put(state))

    async def embedder(self) -> Embedder:
        return await self.parts.db.embedder()

    async def _maintain_if_due(self, new_ids: Sequence[str]) -> None:
        if maintain.is_due(self.parts.policy.manage, new_ids):
            try:
                await maintain.maintain(self.parts.db, self.scope, self.parts.policy, False)
            except TaskMemError as error:  # The add itself is stored, and must not seem to have failed.
                warn("Automatic upkeep failed.", error)

    def _state_row(self, key: str) -> str:
        return "t" + digest(self.scope.namespace, key)
