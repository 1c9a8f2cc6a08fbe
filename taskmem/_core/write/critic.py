"""Asks the critic about stored steps. A critic that fails leaves its step unjudged."""

import functools
import inspect
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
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
_MOST_HUNG = 32
_hung: Counter[int] = Counter()
"""For each critic that is a plain function, the calls that still run although nobody waits for them."""
_counting = threading.Lock()


async def call_critic(critic: Critic, messages: list[StateMessage]) -> Verdict | None:
    """A critic's answer as a verdict. A plain function runs in a thread, off the event loop."""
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
    """Steps are stored without waiting for a slow critic, and stay marked as pending until it answers."""

    def __init__(self, db: Database, critic: Critic, timeout: float) -> None:
        self._db = db
        self._critic = critic
        self._timeout = timeout
        self._busy: set[tuple[str, int]] = set()
        self._claiming = threading.Lock()

    async def judge(self, history: History, added: Added) -> None:
        await self._judge_all({step_id: history.through(n) for step_id, n in added.due.items()}, added=added)

    async def judge_while_storing(
        self, history: History, due: Mapping[str, int], write: Callable[[Verdict | None], Awaitable[Added]]
    ) -> Added:
        """Judge one step while `write` stores it. A verdict that comes at once needs no write of its own."""
        answered, stored = anyio.Event(), anyio.Event()
        answers: _Verdicts = {}
        early: Verdict | None = None
        landed = Added()

        async def offer(verdicts: _Verdicts) -> bool:
            answers.update(verdicts)
            answered.set()
            await stored.wait()
            return early is not None

        try:
            async with anyio.create_task_group() as group:
                group.start_soon(
                    self._judge_all, {key: history.through(n) for key, n in due.items()}, offer, landed
                )
                with anyio.CancelScope(shield=True):  # A step that the critic has seen is not given up.
                    with anyio.move_on_after(_QUICK_CRITIC_SECONDS):
                        await answered.wait()
                    early = next(iter(answers.values()), None)
                    added = await write(early)
                landed.episode_id = added.episode_id
                stored.set()
        except ExceptionGroup as errors:
            error = errors.exceptions[0]
        else:
            return replace(added, due={key: n for key, n in added.due.items() if key not in due})
        raise error

    async def resume(self, scope: Scope) -> int:
        """Judge the steps whose critic was cut short, and count them."""

        def load(tx: Transaction, step_id: str) -> dict[str, list[StateMessage]]:
            step = tx.one(StoredStep, step_id)
            return {step_id: name_results(messages_through(tx, step))} if step and step.pending else {}

        pending = await self._db.read(lambda tx: tx.ids(StoredStep, {**scope.owned, "pending": ["1"]}))
        judged = 0
        for step_id in pending:
            judged += await self._judge_all(await self._db.read(functools.partial(load, step_id=step_id)))
        return judged

    async def _ask(self, step_id: str, messages: list[StateMessage]) -> Verdict | None:
        with traced("judge", step=step_id) as span:
            span.judged(verdict := await call_critic(self._critic, messages))
        return verdict

    async def _judge_all(
        self,
        histories: Mapping[str, list[StateMessage]],
        offer: Callable[[_Verdicts], Awaitable[bool]] | None = None,
        added: Added | None = None,
    ) -> int:
        """`offer` sees the verdicts first, and says whether it has stored them. `added` has their run."""
        with self._claiming:  # The same history added twice at once is judged once.
            claimed = {(step_id, len(messages)) for step_id, messages in histories.items()} - self._busy
            self._busy |= claimed
        asked = self._db.time  # By the order of the writes that were read, which no clock can upset.
        verdicts: _Verdicts = {}
        faults: list[Exception] = []
        limiter = anyio.CapacityLimiter(_AT_ONCE)

        async def ask(step_id: str) -> None:
            async with limiter:
                verdicts[step_id] = None
                try:
                    with anyio.move_on_after(self._timeout) as deadline, own_work():
                        verdicts[step_id] = await self._ask(step_id, histories[step_id])
                    if deadline.cancelled_caught:
                        raise TimeoutError(f"no verdict within encode.critic_timeout, {self._timeout:g} s")
                except Exception as error:  # noqa: BLE001 - a critic is the user's code
                    faults.append(error)

        def store(tx: Transaction) -> None:
            for step in tx.get(StoredStep, verdicts).values():
                verdict = verdicts[step.id]
                imported = step.verdicts and step.verdicts[-1].at > tx.now()  # From a clock that was ahead.
                name = added.episode_id if added else step.episode_id
                tx.put((with_verdict if imported else with_late_verdict)(step, verdict, asked, name))
                note_verdict(tx, step, name, verdict)

        try:
            async with anyio.create_task_group() as group:
                for step_id, _ in claimed:
                    group.start_soon(ask, step_id)
            if not (offer and await offer(verdicts)) and verdicts:
                await self._db.write(store)
        finally:
            with self._claiming:
                self._busy -= claimed
        for fault in faults:
            warn("The critic failed, so the step is stored unjudged.", fault)
        return len(claimed)
