"""What all records share: their ids and scope, and the stored form of messages and verdicts."""

import functools
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import PlainSerializer, PlainValidator

from taskmem._core.model.messages import (
    AssistantMessage,
    StateMessage,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
    calls_of,
    speaker_of,
)
from taskmem._core.model.scope import Scope
from taskmem._core.model.verdict import Verdict
from taskmem._core.storage.rows import Tags
from taskmem._core.text.strings import digest


def _dump_message(message: StateMessage) -> list[Any]:
    if isinstance(message, ToolMessage):
        # Formats 1 and 2 wrote `false` where the source had no flag, so a stated success is written "ok".
        flag = "ok" if message.is_error is False else bool(message.is_error)
        return ["tool", message.content, message.tool_call_id, message.name, flag]
    calls = ([call.name, call.arguments, call.id] for call in calls_of(message))
    return [message.role, message.content, *filter(None, [speaker_of(message)]), *calls]


def _load_message(data: Any) -> StateMessage:
    match data:
        case ["system", str(content)]:
            return SystemMessage(content)
        case ["user", str(content)]:
            return UserMessage(content)
        case ["user", str(content), str(name)]:
            return UserMessage(content, name)
        case ["assistant", str(content), str(name), *calls]:
            return AssistantMessage(content, tuple(_load_call(call) for call in calls), name)
        case ["assistant", str(content), *calls]:
            return AssistantMessage(content, tuple(_load_call(call) for call in calls))
        case ["tool", str(content), str(call_id), str(name), True | False | "ok" as flag]:
            return ToolMessage(content, call_id, name, False if flag == "ok" else flag or None)
    raise ValueError("not a stored message")


def _load_call(data: Any) -> ToolCall:
    match data:
        case [str(name), str(arguments), str(call_id)]:
            return ToolCall(name, arguments, call_id)
    raise ValueError("not a stored tool call")


Message = Annotated[StateMessage, PlainValidator(_load_message), PlainSerializer(_dump_message)]


def _dump_verdict(verdict: Verdict) -> dict[str, Any]:
    said = {"correctness": verdict.correctness, "score": verdict.score, "comment": verdict.comment}
    return said if verdict.out_of is None else {**said, "out_of": verdict.out_of}


StoredVerdict = Annotated[Verdict, PlainSerializer(_dump_verdict)]


@dataclass(frozen=True)
class Judgement:
    """A verdict or an outcome, with the time at which it was given."""

    at: float
    verdict: StoredVerdict
    episodes: tuple[str, ...] = ()
    """For a step's verdict, the ids of the latest runs that gave it. It is removed with the last of them."""
    is_rating: bool = False
    """The verdict is a rating from an imported log. It counts as its user's word, and not as the critic's."""


EVERYTHING = "*"
"""The removal key that covers every record in the store."""


@dataclass(frozen=True, kw_only=True)
class Stored:
    """The base of all stored records. Its class variables say how a record's fields are split into facts."""

    label: ClassVar[str]
    cache: ClassVar[bool] = False
    """True for working state, which an export leaves out."""
    groups: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """Fields that change together. Of two writes to one group at once, one wins."""
    lists: ClassVar[tuple[str, ...]] = ()
    """Fields with a fact for each item, so that what two writers add at once adds up."""
    mappings: ClassVar[tuple[str, ...]] = ()
    """Those of the `lists` that are dicts."""
    judgements: ClassVar[str] = "-"
    """The name of the list field that holds the record's verdicts, if it has one."""
    derived: ClassVar[tuple[str, ...]] = ()
    """Fields that are never stored, since they are read from other records."""

    id: str
    scope: Scope = field(default_factory=Scope)
    created: float = 0.0

    def tags(self) -> Tags:
        """Return the tags that queries can find the record by, beside its scope and owner.

        Empty values are not stored.
        """
        return {}

    def own_keys(self) -> tuple[str, ...]:
        """Return the keys to mark as removed when this record is deleted.

        New rows are stored under the last of them.
        """
        return (self.id,)

    def removal_keys(self) -> tuple[str, ...]:
        """Return the keys whose removal also removes this record: its own, its scope's, its user's and the
        whole store's.
        """
        scope = self.scope
        owner = [owner_tag(scope.owner)] if scope.owner else []
        return tuple(dict.fromkeys((EVERYTHING, scope.key, scope.namespace, *owner, self.own_keys()[-1])))

    def sharers(self) -> tuple[str, ...]:
        """Return the record ids of the runs that share this record. It is removed once all of them are."""
        return ()

    def lead_over(self, before: "Stored | None") -> int:
        """Return by how much this write raises the record's version number.

        A larger step wins over concurrent writes.
        """
        return 1

    def is_one_fact(self) -> bool:
        return not (self.groups or self.lists)


S = TypeVar("S", bound=Stored)


def episode_row(scope: Scope, episode_id: str) -> str:
    """Return the record id of a run.

    It depends on the scope, since two users may choose the same episode id.
    """
    return "e" + digest(scope.namespace, episode_id)


def verdicts_key(episode_row: str) -> str:
    """Return the removal key that covers the verdicts which a run gave to steps."""
    return f"{episode_row}.verdicts"


def is_episode_row(key: str) -> bool:
    return key.startswith("e") and "." not in key


def response_row(scope: Scope, response_id: str) -> str:
    return "a" + digest(scope.namespace, response_id)


@functools.lru_cache(maxsize=4096)
def owner_tag(user: str | None) -> str:
    return digest(user)[:16] if user else "-"


def tags_of(record: Stored) -> Tags:
    own = {name: value for name, value in record.tags().items() if value}
    return {"scope": record.scope.key, "owner": owner_tag(record.scope.owner), **own}
