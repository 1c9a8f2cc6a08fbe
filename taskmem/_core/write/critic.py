"""Asks the critic, the user's judging function, for verdicts. A step stays unjudged if the critic fails."""

import functools
import inspect
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import anyio

from taskmem._core.history.history import History, name_results
from taskmem._core.model.messages import StateMessage
from taskmem._core.model.protocols import Critic
from taskmem._core.model.scope import Scope
from taskmem._core.model.verdict import Verdict, as_verdict
from taskmem._core.runtime.log import warn
from taskmem._core.runtime.loops import own_work
from taskmem._core.runtime.threads import in_daemon_thread
from taskmem._core.runtime.tracing import traced
from taskmem._core.storage.database import Database
from taskmem._core.storage.public import messages_through
from taskmem._core.storage.schema import StoredStep
from taskmem._core.storage.transaction import Transaction
from taskmem._core.write.outcomes import note_verdict, with_late_verdict, with_verdict
from taskmem._core.write.steps import Added

_AT_ONCE = 4
# Seconds that a new step's write waits for its verdict: enough for a critic that needs no LLM.
_QUICK_CRITIC_SECONDS = 0.005
_Verdicts = dict[str, Verdict | None]
_Histories = Mapping[str, list[StateMessage]]
_MOST_HUNG = 32
_hung: Counter[int] = Counter()
"""For each critic that is a plain function, the calls that still run although nobody waits for them."""
_counting = threading.Lock()


async def call_critic(critic: Critic, messages: list[StateMessage]) -> Verdict | None:
    """Return the critic's verdict on a step. A critic that is not async runs in a thread."""
    if inspect.iscoroutinefunction(critic) or inspect.iscoroutinefunction(type(critic).__call__):
        answer = critic(messages)
    else:
        answer = await _call_in_thread(critic, messages)
    return as_verdict(await answer if inspect.isawaitable(answer) else answer)


async def _call_in_thread(critic: Critic, messages: list[StateMessage]) -> Any:
    if _hung[id(critic)] >= _MOST_HUNG:
        raise TimeoutError(f"{_MOST_HUNG} earlier calls of it have not returned")
    ended: Future[None] = Future()

    def call() -> Any:
        try:
            return critic(messages)
        finally:
            ended.set_result(None)

    def count(change: int) -> None:
        with _counting:
            _hung[id(critic)] += change
            if not _hung[id(critic)]:
                del _hung[id(critic)]

    try:
        return await in_daemon_thread(call)
    finally:
        count(1)
        ended.add_done_callback(lambda _: count(-1))


class Judge:
    """Runs the critic, the user's judging function, on steps, which are stored as pending meanwhile."""

    def __init__(self, db: Database, critic: Critic, timeout: float) -> None:
        self._db = db
        self._critic = critic
        self._timeout = timeout
        self._busy: set[tuple[str, int]] = set()
        self._claiming = threading.Lock()

    async def judge(self, history: History, added: Added) -> None:
        """Ask the critic about the new steps that await a verdict (`added.due`), and store its verdicts."""
        await self._judge_all({name: history.through(n) for name, n in added.due.items()}, added.episode_id)

    async def judge_while_storing(
        self, history: History, due: Mapping[str, int], write: Callable[[Verdict | None], Awaitable[Added]]
    ) -> Added:
        """Ask the critic about a new step while `write` stores that step.

        A verdict that arrives within a few milliseconds is passed to `write`, which saves a second write.
        """
        asked, verdicts, faults = self._db.time, _Verdicts(), list[Exception]()
        answered = anyio.Event()

        async def ask(histories: _Histories) -> None:
            await self._ask_all(histories, verdicts, faults)
            answered.set()

        with self._unclaimed({name: history.through(n) for name, n in due.items()}) as histories:
            try:
                async with anyio.create_task_group() as group:
                    group.start_soon(ask, histories)
                    with anyio.CancelScope(shield=True):  # A step that the critic has seen is not given up.
                        with anyio.move_on_after(_QUICK_CRITIC_SECONDS):
                            await answered.wait()
                        added = await write(early := next(iter(verdicts.values()), None))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from errors.exceptions[0].__cause__
            await self._store(verdicts if early is None else {}, faults, asked, added.episode_id)
        return replace(added, due={name: n for name, n in added.due.items() if name not in due})

    async def resume(self, scope: Scope) -> int:
        """Judge the steps that a crash or a cancellation left pending, and return how many there were."""

        def load(tx: Transaction, step_id: str) -> dict[str, list[StateMessage]]:
            step = tx.one(StoredStep, step_id)
            return {step_id: name_results(messages_through(tx, step))} if step and step.pending else {}

        pending = await self._db.read(lambda tx: tx.ids(StoredStep, {**scope.owned, "pending": ["1"]}))
        judged = 0
        for step_id in pending:
            judged += await self._judge_all(await self._db.read(functools.partial(load, step_id=step_id)))
        return judged

    async def _judge_all(self, histories: _Histories, episode_id: str | None = None) -> int:
        asked, verdicts, faults = self._db.time, _Verdicts(), list[Exception]()
        with self._unclaimed(histories) as own:
            await self._ask_all(own, verdicts, faults)
            await self._store(verdicts, faults, asked, episode_id)
        return len(own)

    @contextmanager
    def _unclaimed(self, histories: _Histories) -> Iterator[_Histories]:
        """Reserve and yield the `histories` (messages by step id) that no other task is judging."""
        with self._claiming:
            claimed = {(name, len(messages)) for name, messages in histories.items()} - self._busy
            self._busy |= claimed
        try:
            yield {name: histories[name] for name, _ in claimed}
        finally:
            with self._claiming:
                self._busy -= claimed

    async def _ask_all(self, histories: _Histories, verdicts: _Verdicts, faults: list[Exception]) -> None:
        """Fill `verdicts` with the critic's answers, and `faults` with its errors and timeouts."""
        limiter = anyio.CapacityLimiter(_AT_ONCE)

        async def ask(name: str) -> None:
            async with limiter:
                verdicts[name] = None
                try:
                    with anyio.move_on_after(self._timeout), own_work(), traced("judge", step=name) as span:
                        verdicts[name] = await call_critic(self._critic, histories[name])
                        return span.judged(verdicts[name])
                    raise TimeoutError(f"no verdict within encode.critic_timeout, {self._timeout:g} s")
                except Exception as error:  # noqa: BLE001 - a critic is the user's code
                    faults.append(error)

        async with anyio.create_task_group() as group:
            for name in histories:
                group.start_soon(ask, name)

    async def _store(
        self, verdicts: _Verdicts, faults: list[Exception], asked: float, episode_id: str | None
    ) -> None:
        """Store the critic's verdicts, dated `asked`, and warn of the errors (`faults`) it raised."""

        def store(tx: Transaction) -> None:
            for step in tx.get(StoredStep, verdicts).values():
                imported = step.verdicts and step.verdicts[-1].at > tx.now()  # From a clock that was ahead.
                verdict, name = verdicts[step.id], episode_id or step.episode_id
                tx.put((with_verdict if imported else with_late_verdict)(step, verdict, asked, name))
                note_verdict(tx, step, name, verdict)

        if verdicts:
            await self._db.write(store)
        for fault in faults:
            warn("The critic failed, so the step is stored unjudged.", fault)
