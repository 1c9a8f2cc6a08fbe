"""What the frameworks' adapters share: their options, the user of each call, feedback and flushing."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from taskmem._core.history.inject import Placement
from taskmem._core.history.parse import get
from taskmem._core.model.verdict import VerdictLike
from taskmem._core.runtime.backlog import report
from taskmem._core.runtime.loops import block_on
from taskmem.integrations._turns.apis import Thread
from taskmem.integrations._turns.caller import Caller
from taskmem.integrations._turns.link import DEADLINE, FLUSH_SECONDS, Link, MemoryLike, link_to
from taskmem.integrations._turns.turn import Turn


class BlockingFeedback:
    """`feedback` and `flush` for sync code, which the adapters share with a wrapped sync client."""

    _link: Link

    def feedback(self, episode_id: str, outcome: VerdictLike) -> None:
        """Give a run its outcome. Name the run by its id, or by the id of any of its replies."""
        block_on(lambda: self._link.feedback(episode_id, outcome, Caller()))

    def flush(self, timeout: float | None = FLUSH_SECONDS) -> bool:
        """Wait for recording, judging and learning, and return whether they finished within `timeout`."""
        return block_on(lambda: self._link.backlog.flush(timeout))


class Attached(BlockingFeedback):
    """The base class of the adapters that attach a memory to a framework's agent."""

    def __init__(
        self,
        memory: MemoryLike,
        user_id: str | Callable[[Any], object] | None = None,
        *,
        project: str | None = None,
        share: bool = False,
        placement: Placement = "end",
        budget: int | None = None,
        deadline: float = DEADLINE,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self._user_of = user_id if callable(user_id) else None
        self._link = link_to(
            memory,
            None if callable(user_id) else user_id,
            project=project,
            share=share,
            placement=placement,
            budget=budget,
            deadline=deadline,
            tags=tags,
        )

    async def afeedback(self, episode_id: str, outcome: VerdictLike) -> None:
        """`feedback`, for async code."""
        await replace(self._link, on_callers_loop=True).feedback(episode_id, outcome, Caller())

    async def aflush(self, timeout: float | None = FLUSH_SECONDS) -> bool:
        """`flush`, for async code."""
        return await self._link.backlog.flush(timeout)

    async def _begin(self, context: Any, items: list[Any], tools: Any, *, awaited: bool) -> Turn | None:
        """Look up advice for one model call, for the user named in the framework's `context`.

        Return a `Turn`, which adds the advice and records the reply, or None if the call gets no memory.
        """
        try:
            user = self._user_of(context) if self._user_of else get(context, "user_id")
        except Exception as error:  # noqa: BLE001 - guessing a user would mix their records with others'
            report("user_id could not name this call's user, so the call goes without memory.", error)
            return None
        caller = Caller(None if user in (None, "") else str(user))
        return await Turn.begin(replace(self._link, on_callers_loop=awaited), caller, items, tools, Thread())
