"""Tracks which advice a run was served or cited, so that the run's outcome can be credited to it."""

import hashlib
import re
import time
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from taskmem._core.errors import InputError
from taskmem._core.history.history import History
from taskmem._core.model.records import Recall
from taskmem._core.runtime.memo import Memo
from taskmem._core.text.strings import ID_PATTERN

_ID = re.compile(rf"\b{ID_PATTERN}\b")
_RECENT_SECONDS = 3600
MAX_SERVED = 10_000


class Served(NamedTuple):
    """The advice that a run was given: the `ids` shown, and the steps (`sources`) its rules came from."""

    ids: Sequence[str] = ()
    sources: Sequence[str] = ()
    versions: Sequence[str] = ()
    tokens: int = 0
    held_out: bool | None = None
    at: float = 0.0


class RecentRecalls:
    """Remembers in this process which advice each recall gave, so that it can be stored with the run."""

    def __init__(self) -> None:
        self._served: Memo[tuple[str, str | None], Served] = Memo(10_000)

    def note(self, history: History, episode_id: str | None, recall: Recall, held_out: bool | None) -> None:
        key = (history.before(history.upcoming), episode_id)
        self._served.put(key, served_of(recall)._replace(held_out=held_out, at=time.monotonic()))

    def served_to(self, history: History, episode_id: str | None) -> Served:
        """Return all the advice that this process gave the run `history` in the last hour."""
        oldest = time.monotonic() - _RECENT_SECONDS
        before = map(history.before, range(len(history.actions)))
        found = (self._served.get((key, episode_id)) or self._served.get((key, None)) for key in before)
        recent = [served for served in found if served and served.at > oldest]
        return Served(
            [item for served in recent for item in served.ids],
            [step for served in recent for step in served.sources],
            [name for served in recent for name in served.versions],
            max((served.tokens for served in recent), default=0),
            recent[-1].held_out if recent else None,
        )


def served_of(served: Served | Recall | Iterable[str]) -> Served:
    """Convert the `served` argument of `add_messages`, a `Recall` or a list of ids, into a `Served`."""
    if isinstance(served, Recall):
        shown = [item.id for item in (*served.rules, *served.notes)]
        sources = [step for rule in served.rules for step in rule.source_ids]
        return Served(shown, sources, served.versions, served.tokens)
    return served if isinstance(served, Served) else Served(ids_of(served))


def ids_of(served: Iterable[str], argument: str = "served") -> list[str]:
    """Return a caller's record ids as a list.

    Raises InputError, naming `argument`, if they are not ids or are too many.
    """
    ids = (
        [served]
        if isinstance(served, str) or not isinstance(served, Iterable)
        else list(islice(served, MAX_SERVED + 1))
    )
    if len(ids) > MAX_SERVED:
        raise InputError(
            f"{argument} is past the limit of {MAX_SERVED:,} ids. Name only what this run was shown."
        )
    if not all(isinstance(item, str) and _ID.fullmatch(item) for item in ids):
        raise InputError(f"{argument} must name records by their ids, such as 'n4kq2xw7abcde'.")
    return ids


def cited_in(text: str) -> list[str]:
    """Return the words in a text that look like record ids."""
    return _ID.findall(text)


# An id that we make starts with its opening's hash, so the holdout is the same with and without it.
OWN_ID = re.compile(r"e([a-z2-7]{6})[a-z2-7]{12}")


def is_held_out(share: float, history: History, episode_id: str | None) -> bool | None:
    """Whether the run is in the control group, the `share` of runs given no advice. None if `share` is 0."""
    if not share:
        return None
    own = OWN_ID.fullmatch(episode_id or "")
    if episode_id is None or (own and history.greetings):  # An id made at the greeting knew no task yet.
        key = history.opening[:6]
    else:
        key = own[1] if own else episode_id
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=4).digest()) < share * 2**32
