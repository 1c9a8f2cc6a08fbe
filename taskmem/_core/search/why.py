"""Collects, for `explain=True`, the scores of each candidate and the reason why it was left out."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from taskmem._core.model.records import Reason
from taskmem._core.storage.schema import Credited


class Stop(NamedTuple):
    """The reason why a step, rule or note is left out of the block."""

    reason: Reason
    detail: str


def stop_for_tools(missing: Iterable[str]) -> Stop | None:
    names = ", ".join(missing)
    return Stop("tool", f"It calls for {names}, which the request does not offer.") if names else None


NOT_APPROVED = Stop("status", 'It is not approved, and retrieve.serve is "approved".')
OTHER_TAGS = Stop("tags", "Its run does not have the tags that were asked for.")


@dataclass
class Entry:
    item: Credited
    stop: Stop | None = None
    scores: dict[str, float] = field(default_factory=dict)


class Why(dict[str, Entry]):
    """The candidates of one recall by their ids. A later stage's reason replaces an earlier one's."""

    def note(self, item: Credited, stop: Stop | None = None, **scores: float) -> None:
        entry = self.setdefault(item.id, Entry(item))
        entry.stop = stop
        entry.scores.update(scores)
