"""Tells which episode a request continues, before the store has heard of its last turn."""

import secrets
import threading
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from taskmem._core.model.messages import StateMessage, calls_of
from taskmem._core.model.scope import Scope
from taskmem._core.runtime.memo import Memo
from taskmem.integrations._turns.outage import Outage
from taskmem.integrations._turns.replay import Sent

Point: TypeAlias = tuple[str, int]
"""A scope, and a history up to its last assistant turn."""

# These hold the last few thousand turns. For an earlier one the store is asked, as after a restart.
_ENTRIES = 10_000
_BYTES = 16_000_000
_RUNS_A_POINT = 256


class Run(NamedTuple):
    """An episode at some point. The provider's `marks` tell apart runs that are otherwise equal."""

    episode_id: str
    marks: tuple[str, ...] = ()


class Held(NamedTuple):
    """The history that a provider holds under a response's or a conversation's id."""

    episode_id: str
    messages: Sequence[StateMessage]
    began: float | None = None
    """A time at which nothing of it had been removed, by the store's clock."""


def new_episode_id() -> str:
    return f"ep_{secrets.token_hex(12)}"


def point_of(scope: Scope, messages: Sequence[StateMessage]) -> Point | None:
    """Where a history stands; None before the first assistant turn."""
    last = next((n for n in reversed(range(len(messages))) if messages[n].role == "assistant"), None)
    if last is None:
        return None
    said = tuple(
        (message.role, message.content.strip(), *((call.name, call.arguments) for call in calls_of(message)))
        for message in messages[: last + 1]
        if message.role != "system"
    )
    return scope.key, hash(said)


class Conversations:
    """Each reply leaves its run at a point, and one later request may take it from there.

    A second request from the same point is a regenerated answer or another run, and gets a new episode.
    """

    def __init__(self) -> None:
        self.resumed: Memo[str, bool] = Memo(_ENTRIES)
        """The scopes whose unfinished judging has been taken up."""
        self.limits: Memo[str, int] = Memo(_ENTRIES)
        """For an episode that overflowed the upstream's context, the tokens to keep it within."""
        self.sent: Memo[tuple[str, str], Sent] = Memo(_BYTES)
        """The advice that this process has sent, for a store that is down or takes no writes."""
        self.outage = Outage()
        self._met: Memo[tuple[Point, tuple[str, ...]], bool] = Memo(_ENTRIES)
        self._runs: Memo[Point, list[Run]] = Memo(_ENTRIES)
        self._held: Memo[tuple[str, str], Held] = Memo(_BYTES)
        self._lock = threading.RLock()

    def is_new(self, point: Point, marks: tuple[str, ...]) -> bool:
        """Whether this process meets the run for the first time here, so that only the store can know it."""
        with self._lock:
            new = self._met.get((point, marks)) is None
            self._met.put((point, marks), True)
            return new

    def waiting(self, point: Point) -> list[Run]:
        return list(self._runs.get(point) or ())

    def take(self, point: Point, episode_id: str) -> bool:
        """Take a run from where it waits. False if another request has taken it."""
        with self._lock:
            runs = self._runs.get(point) or []
            if run := next((run for run in runs if run.episode_id == episode_id), None):
                runs.remove(run)
            return run is not None

    def leave(self, point: Point, run: Run) -> None:
        with self._lock:
            self._met.put((point, run.marks), True)
            self._runs.put(point, [*(self._runs.get(point) or ()), run][-_RUNS_A_POINT:])

    def held(self, scope: Scope, name: str) -> Held | None:
        return self._held.get((scope.key, name))

    def hold(self, scope: Scope, name: str, held: Held) -> None:
        self._held.put((scope.key, name), held, sum(200 + len(message.content) for message in held.messages))
