"""Counts the tokens of taskmem's own LLM calls, in RAM until `save`, so that a recall need not write."""

import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from taskmem._core.errors import TaskMemError
from taskmem._core.model.messages import LLMChatResponse, StateMessage, render
from taskmem._core.model.protocols import ChatClient, TokenCounter
from taskmem._core.model.scope import Scope
from taskmem._core.runtime.log import logger
from taskmem._core.storage.database import Database
from taskmem._core.storage.schema import Purpose, StoredCost
from taskmem._core.storage.transaction import Transaction

_judging: ContextVar["tuple[Costs, Scope] | None"] = ContextVar("judging", default=None)


class Costs:
    """Token counts of a memory's own LLM calls that are not stored yet, summed by scope and purpose."""

    def __init__(self, db: Database, count_tokens: TokenCounter) -> None:
        self._db, self.count_tokens = db, count_tokens
        self._unsaved: dict[tuple[Scope, Purpose], StoredCost] = {}
        self._lock = threading.Lock()

    def metered(self, chat: ChatClient, purpose: Purpose, scope: Scope) -> ChatClient:
        """Wrap a chat client to count its tokens under `purpose` and `scope` (a user or project)."""
        return _Metered(chat, self, purpose, scope)

    @contextmanager
    def judging(self, scope: Scope) -> Iterator[None]:
        """Inside this `with` block, charge the critic's LLM tokens to `scope` (a user or project)."""
        token = _judging.set((self, scope))
        try:
            yield
        finally:
            _judging.reset(token)

    def add(self, costs: Iterable[StoredCost]) -> None:
        with self._lock:
            for cost in costs:
                earlier = self._unsaved.get(key := (cost.scope, cost.purpose))
                self._unsaved[key] = _joined(earlier, cost) if earlier else cost

    async def save(self) -> None:
        """Write the LLM token counts to the store. If that fails, keep them for the next `save`."""
        if self._db.read_only or not self._unsaved:
            return
        with self._lock:
            costs, self._unsaved = list(self._unsaved.values()), {}

        def write(tx: Transaction) -> None:
            for cost in costs:  # A user who was erased meanwhile must not be named again.
                if not tx.removed_since(cost.removal_keys(), cost.created):
                    tx.put(replace(cost, created=tx.now()))

        try:
            await self._db.write(write)
        except TaskMemError as error:
            logger.debug("The costs of LLM calls are not stored yet: {}", type(error).__name__)
            self.add(costs)


def as_critic(chat: ChatClient) -> ChatClient:
    """Wrap a critic's chat client so that its tokens are charged to whichever memory runs the critic."""
    caller = _judging.get()
    return caller[0].metered(chat, "critic", caller[1]) if caller else chat


@dataclass(frozen=True)
class _Metered:
    chat: ChatClient
    costs: Costs
    purpose: Purpose
    scope: Scope

    @property
    def model(self) -> str | None:
        return getattr(self.chat, "model", None)

    async def create(self, messages: Sequence[StateMessage], /) -> LLMChatResponse:
        began, count = time.time(), self.costs.count_tokens
        answer = await self.chat.create(messages)
        read, written = answer.prompt_tokens, answer.completion_tokens
        cost = StoredCost(
            id="c" + secrets.token_hex(10),
            scope=self.scope,
            created=began,
            purpose=self.purpose,
            input_tokens=sum(count(render(each)) for each in messages) if read is None else read,
            output_tokens=count(answer.content) if written is None else written,
            estimated=int(read is None or written is None),
        )
        self.costs.add([cost])
        return answer


def _joined(first: StoredCost, second: StoredCost) -> StoredCost:
    return replace(
        first,
        calls=first.calls + second.calls,
        input_tokens=first.input_tokens + second.input_tokens,
        output_tokens=first.output_tokens + second.output_tokens,
        estimated=first.estimated + second.estimated,
    )
