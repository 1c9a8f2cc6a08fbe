"""A memory with the options of the edge that uses it, and the views that each caller gets."""

import os
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, cast
from uuid import UUID

from taskmem._core.errors import InputError, NotFoundError
from taskmem._core.history.inject import Placement, check_placement
from taskmem._core.model.scope import ANONYMOUS, Scope
from taskmem._core.model.tags import checked_tags, parse_tags
from taskmem._core.model.verdict import VerdictLike
from taskmem._core.runtime.backlog import Backlog
from taskmem._core.runtime.loops import Loop, current_loop
from taskmem._core.storage.lookup import own_episode
from taskmem._memory import TaskMem, narrowed, service_of, with_service
from taskmem._service.service import Service
from taskmem.integrations._turns.caller import Caller
from taskmem.integrations._turns.conversations import Conversations

if TYPE_CHECKING:
    from taskmem._condense.condenser import Condenser

Extraction: TypeAlias = Literal["background", "inline"]
MemoryLike: TypeAlias = TaskMem | str | os.PathLike[str]

DEADLINE = 10.0
FLUSH_SECONDS = 30.0

# A server may wrap its client anew for each request; what those wrappers know must be the same.
_opened: "weakref.WeakValueDictionary[str, TaskMem]" = weakref.WeakValueDictionary()
_conversations: "weakref.WeakKeyDictionary[Backlog, Conversations]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def memory_at(memory: MemoryLike) -> TaskMem:
    """The memory itself, or this process's one for a path or a URL."""
    if isinstance(memory, TaskMem):
        return memory
    if isinstance(held := getattr(memory, "_memory", None), TaskMem):  # From blocking().
        return held
    if not isinstance(memory, str | os.PathLike) or memory == "":
        raise InputError(f"memory must be a TaskMem, a folder or a URL, not this {type(memory).__name__}.")
    place = str(memory) if "://" in str(memory) else str(Path(memory).expanduser().resolve())
    with _lock:
        return _opened.get(place) or _opened.setdefault(place, TaskMem(place))


@dataclass(frozen=True, kw_only=True)
class Link:
    """`user` and `project` outrank those of a request. `on_callers_loop` says where async critics run."""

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
    on_callers_loop: bool = False
    tool: str = "wrapper"
    opened: TaskMem | None = None
    """The memory of which `memory` is a view. `memory_at` finds it again only while something holds it."""
    conversations: Conversations = field(init=False)

    def __post_init__(self) -> None:
        check_placement(self.placement)
        narrowed(self.memory, self.user, self.project)
        self.extraction(Caller())
        self.tags_of(Caller())
        if not isinstance(self.deadline, int | float) or not self.deadline > 0:
            raise InputError(f"deadline must be a number of seconds above 0, not {self.deadline!r}.")
        if self.budget is not None and (type(self.budget) is not int or self.budget < 0):
            raise InputError(f"budget must be a whole number of tokens, 0 or more, not {self.budget!r}.")
        if self.condenser is not None and not hasattr(self.condenser, "condense"):
            raise InputError(f"condenser must be a Condenser, not this {type(self.condenser).__name__}.")
        with _lock:
            known = _conversations.get(self.backlog) or Conversations()
            object.__setattr__(self, "conversations", _conversations.setdefault(self.backlog, known))

    @property
    def backlog(self) -> Backlog:
        return service_of(self.memory).parts.backlog

    def own(self, caller: Caller) -> TaskMem:
        """The view that a caller recalls from and keeps notes in."""
        return narrowed(self.memory, self._user(caller) or ANONYMOUS, self._project(caller))

    def steps(self, caller: Caller) -> TaskMem:
        """The view that a caller's steps go to."""
        own = self.own(caller)
        return with_service(own, service_of(own).shared()) if self.share and self._project(caller) else own

    def extraction(self, caller: Caller) -> str | None:
        """How notes are taken from this caller's words, if at all."""
        mode = caller.extract or self.extract
        if mode not in (None, "off", "background", "inline"):
            raise InputError(f"extract must be 'background' or 'inline', not {mode!r:.40}.")
        if mode == "background" and service_of(self.memory).parts.chat is None:
            raise InputError(
                "Background extraction needs an LLM. Give the wrapper learn_with, the TaskMem a chat_client "
                "or the proxy --model; or extract inline."
            )
        return None if mode == "off" or service_of(self.memory).parts.db.read_only else mode

    def tags_of(self, caller: Caller) -> dict[str, str]:
        """What a caller's runs are stored with."""
        return parse_tags(filter(str.strip, (caller.tags or "").split(","))) | checked_tags(self.tags)

    def resume(self) -> None:
        """Once for each memory, take up the judging that an earlier process left unfinished."""
        service, resumed = service_of(self.memory), self.conversations.resumed
        if service.parts.judge and not resumed.get(service.scope.key):
            resumed.put(service.scope.key, True)
            self.backlog.follow(None, self.memory.judge_pending, self.home())

    def home(self) -> Loop | None:
        return current_loop() if self.on_callers_loop else None

    async def feedback(self, name: str, outcome: VerdictLike, caller: Caller) -> None:
        """Judge an episode, by its id or a response's. A user or project that is named must be its."""
        try:
            await self.judge(service_of(self.steps(caller)), name, outcome)
        except NotFoundError:
            # Its request may have named a user or a project that this call leaves out.
            root = replace(service_of(self.memory), scope=Scope())
            episode = await root.read(lambda tx: own_episode(tx, root.scope, name))
            theirs = episode.scope
            unsigned = self.share and theirs.owner is None and theirs.project is not None
            same_user = unsigned or self._user(caller) in (None, theirs.owner)
            if not same_user or self._project(caller) not in (None, theirs.project):
                raise
            await self.judge(replace(root, scope=theirs), episode.episode_id, outcome)

    async def judge(self, view: Service, name: str, outcome: VerdictLike) -> None:
        """Judge an episode of this view, and learn from it in the background."""
        await view.feedback(name, outcome)
        if view.parts.chat:  # The next run then finds the playbook ready.
            self.backlog.follow(None, lambda: view.learn_if_due(name), self.home(), what="Learning")

    def _user(self, caller: Caller) -> str | None:
        return service_of(self.memory).scope.user or self.user or caller.user

    def _project(self, caller: Caller) -> str | None:
        return service_of(self.memory).scope.project or self.project or caller.project


def link_to(memory: MemoryLike, user_id: object, **options: Any) -> Link:
    """The link for an edge that is set up in code, where sharing needs its project from the start."""
    user = str(user_id) if isinstance(user_id, int | UUID) else user_id
    link = Link(memory=memory_at(memory), user=cast("str | None", user), **options)
    if link.share and not link._project(Caller()):
        raise InputError("share=True shares steps within a project. Name it with project=.")
    return link
