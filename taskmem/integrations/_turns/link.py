"""A memory together with the options of the wrapper, proxy or adapter that uses it."""

import os
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias
from uuid import UUID

from taskmem._core.errors import InputError, NotFoundError
from taskmem._core.history.inject import Placement, check_placement
from taskmem._core.model.scope import ANONYMOUS, Scope, checked_tags, parse_tags
from taskmem._core.model.verdict import VerdictLike
from taskmem._core.runtime.backlog import Backlog
from taskmem._core.runtime.loops import Loop, current_loop
from taskmem._core.runtime.memo import Memo
from taskmem._core.storage.lookup import own_episode
from taskmem._memory import TaskMem, narrowed, service_of, with_service
from taskmem._service.service import Service
from taskmem.integrations._turns.caller import Caller
from taskmem.integrations._turns.outage import Outage
from taskmem.integrations._turns.runs import Key, Sent, WaitingRuns

if TYPE_CHECKING:
    from taskmem._condense.condenser import Condenser

Extraction: TypeAlias = Literal["background", "inline"]
MemoryLike: TypeAlias = TaskMem | str | os.PathLike[str]

DEADLINE = 10.0
FLUSH_SECONDS = 30.0


class State:
    """What this process caches between requests that use one memory, such as each recent run's advice."""

    def __init__(self) -> None:
        self.waiting, self.outage = WaitingRuns(), Outage()
        self.sent: Memo[tuple[str, Key], Sent] = Memo(16_000_000)
        """Each run's advice, by scope and key. It serves while the store is down or read-only."""
        self.limits: Memo[str, int] = Memo(10_000)
        """The most tokens to send, for each run that has overflowed the model's context."""
        self.resumed: Memo[str, bool] = Memo(10_000)
        """The scopes whose unjudged steps have been handed to the critic."""


# A server may wrap its client anew for each request, and those wrappers must share a memory and its state.
_opened: "weakref.WeakValueDictionary[str, TaskMem]" = weakref.WeakValueDictionary()
_states: "weakref.WeakKeyDictionary[Backlog, State]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def memory_at(memory: MemoryLike) -> TaskMem:
    """Return the memory itself or, for a path or a URL, the one that this process has opened there."""
    if isinstance(memory, TaskMem):
        return memory
    if isinstance(inner := getattr(memory, "_memory", None), TaskMem):  # From blocking().
        return inner
    if not isinstance(memory, str | os.PathLike) or memory == "":
        raise InputError(f"memory must be a TaskMem, a folder or a URL, not this {type(memory).__name__}.")
    place = str(memory) if "://" in str(memory) else str(Path(memory).expanduser().resolve())
    with _lock:
        return _opened.get(place) or _opened.setdefault(place, TaskMem(place))


@dataclass(frozen=True, kw_only=True)
class Link:
    """A memory and the options that it was attached with, which are those of `with_memory`.

    If `user` or `project` is set here, it wins over the one that a request names.
    """

    memory: TaskMem
    user: str | None = None
    project: str | None = None
    share: bool = False
    placement: Placement = "end"
    budget: int | None = None
    deadline: float = DEADLINE
    condenser: "Condenser | None" = None
    extract: Extraction | None = None
    tags: Mapping[str, str] | None = None
    tool: str = "wrapper"
    on_callers_loop: bool = False
    """Whether async critics run on the caller's event loop, and not on a background one."""
    opened: TaskMem | None = None
    """The memory of which `memory` is a view. This reference keeps it alive for `memory_at`."""

    def __post_init__(self) -> None:
        check_placement(self.placement)
        narrowed(self.memory, self.user, self.project)
        self.extraction(Caller())
        checked_tags(self.tags)
        if not isinstance(self.deadline, int | float) or not self.deadline > 0:
            raise InputError(f"deadline must be a number of seconds above 0, not {self.deadline!r}.")
        if self.budget is not None and (type(self.budget) is not int or self.budget < 0):
            raise InputError(f"budget must be a whole number of tokens, 0 or more, not {self.budget!r}.")
        if self.condenser is not None and not hasattr(self.condenser, "condense"):
            raise InputError(f"condenser must be a Condenser, not this {type(self.condenser).__name__}.")
        with _lock:
            _states.setdefault(self.backlog, State())

    @property
    def backlog(self) -> Backlog:
        return service_of(self.memory).parts.backlog

    @property
    def state(self) -> State:
        return _states[self.backlog]

    def own(self, caller: Caller) -> TaskMem:
        """Return the memory limited to the caller's user and project, for their advice and notes."""
        return narrowed(self.memory, self._user(caller) or ANONYMOUS, self._project(caller))

    def steps(self, caller: Caller) -> TaskMem:
        """Return the memory to store the caller's steps in: the project's with `share`, else their own."""
        own = self.own(caller)
        return with_service(own, service_of(own).shared()) if self.share and self._project(caller) else own

    def extraction(self, caller: Caller) -> str | None:
        """Return how to extract facts from the caller's messages: "background", "inline" or None (off)."""
        mode, parts = caller.extract or self.extract, service_of(self.memory).parts
        if mode not in (None, "off", "background", "inline"):
            raise InputError(f"extract must be 'background' or 'inline', not {mode!r:.40}.")
        if mode == "background" and parts.chat is None:
            raise InputError(
                "Background extraction needs an LLM. Give the wrapper learn_with, the TaskMem a chat_client "
                "or the proxy --model; or extract inline."
            )
        return None if mode == "off" or parts.db.read_only else mode

    def tags_of(self, caller: Caller) -> dict[str, str]:
        return parse_tags(filter(str.strip, (caller.tags or "").split(","))) | checked_tags(self.tags)

    def resume(self) -> None:
        """Judge the steps that an earlier process left unjudged. Only the first call does anything."""
        service = service_of(self.memory)
        if service.parts.judge and not self.state.resumed.get(service.scope.key):
            self.state.resumed.put(service.scope.key, True)
            self.backlog.follow(None, self.memory.judge_pending, self.home())

    def home(self) -> Loop | None:
        """Return the event loop on which to judge steps and learn rules, or None for taskmem's own loop."""
        return current_loop() if self.on_callers_loop else None

    async def feedback(self, name: str, outcome: VerdictLike, caller: Caller) -> None:
        """Store the outcome of a run, where `name` is the id of the run or of one of its replies.

        Raise NotFoundError if the caller names a user or a project other than the run's.
        """
        try:
            await self.judge(service_of(self.steps(caller)), name, outcome)
        except NotFoundError:
            # The run's request may have named a user or a project that this call leaves out.
            root = replace(service_of(self.memory), scope=Scope())
            episode = await root.read(lambda tx: own_episode(tx, root.scope, name))
            theirs = episode.scope
            unsigned = self.share and theirs.owner is None and theirs.project is not None
            same_user = unsigned or self._user(caller) in (None, theirs.owner)
            if not same_user or self._project(caller) not in (None, theirs.project):
                raise
            await self.judge(replace(root, scope=theirs), episode.episode_id, outcome)

    async def judge(self, view: Service, name: str, outcome: VerdictLike) -> None:
        """Store the outcome of the run `name` in `view`, its owner's memory, and learn in the background."""
        await view.feedback(name, outcome)
        if view.parts.chat:
            self.backlog.follow(None, lambda: view.learn_if_due(name), self.home(), what="Learning")

    def _user(self, caller: Caller) -> str | None:
        return service_of(self.memory).scope.user or self.user or caller.user

    def _project(self, caller: Caller) -> str | None:
        return service_of(self.memory).scope.project or self.project or caller.project


def link_to(memory: MemoryLike, user: Any, **options: Any) -> Link:
    """Return the `Link` (a memory with its options) for a wrapped client or a framework's adapter.

    Raise InputError if `share` is set without a project.
    """
    link = Link(memory=memory_at(memory), user=str(user) if isinstance(user, int | UUID) else user, **options)
    if link.share and not link._project(Caller()):
        raise InputError("share=True shares steps within a project. Name it with project=.")
    return link
