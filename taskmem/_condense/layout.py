"""Decides which messages of a history stay and which are summarised, and builds the shortened list."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, pairwise, takewhile
from typing import Any, TypeAlias

from taskmem._condense.groups import Group
from taskmem._condense.shorten import largest, shorten
from taskmem._condense.summary import MOST_CHARS_A_TOKEN, Summariser
from taskmem._core.errors import InputError
from taskmem._core.history.inject import new_message, without_thinking
from taskmem._core.history.parse import role_of
from taskmem._core.model.messages import calls_of
from taskmem._core.text.words import keywords

Pinned: TypeAlias = Iterable[Any] | Callable[[Any], bool] | None

_FEWEST_CHARS = 130
"""The shortest clipped text that has room for its mark."""


@dataclass(frozen=True)
class Progress:
    """A history's summary so far. Indexes count groups of messages, such as a tool call with its results.

    The summary replaces the groups before `cut`, except those `kept` whole and those `owed`, which the
    summariser failed on and will try again. `chain` hashes the history before `cut`. `seen` is the number of
    groups that the history had when the summary was written.
    """

    cut: int = 1
    chain: str = ""
    summary: str = ""
    kept: Sequence[int] = ()
    owed: Sequence[int] = ()
    seen: int = 0

    def is_for(self, groups: Sequence[Group]) -> bool:
        return self.seen <= len(groups) and groups[self.cut - 1].chain == self.chain


@dataclass
class Layout:
    """Plans how to fit a history into `limit` tokens. It is condensed once it is above `threshold` tokens.

    `groups` are its messages in units that stay or go together. Those at the indexes `protected` must stay.
    """

    groups: Sequence[Group]
    protected: set[int]
    limit: int
    threshold: int
    summariser: Summariser

    @property
    def free(self) -> int:
        """The tokens left within the limit after the messages that must stay."""
        return self.limit - self.tokens(self.protected)

    @property
    def summary_room(self) -> int:
        frame = self.summariser.tokens("", 999)
        wanted = frame + 3 * self.summariser.words  # A good summary is full of ids and paths.
        return max(min(wanted, self.free // 3), min(frame + 40, self.free // 2))

    def tokens(self, numbers: Iterable[int]) -> int:
        return sum(self.groups[n].tokens for n in numbers)

    def item_count(self, numbers: Iterable[int]) -> int:
        return sum(len(self.groups[n].items) for n in numbers)

    def size(self, progress: Progress) -> int:
        """Return the history's tokens with the summary in `progress` put in, before any clipping."""
        summary = self.summariser.tokens(progress.summary, self.item_count(progress.owed))
        shown = [*self._head(progress), *range(progress.cut, len(self.groups))]
        return self.tokens(shown) + (summary if progress.summary or progress.owed else 0)

    def next_cut(self, progress: Progress, fraction: float) -> tuple[int, list[int]]:
        """Choose the oldest messages to summarise next: about `fraction` of the unprotected tokens.

        Return (the index where the recent messages start, the indexes to summarise), both into `self.groups`.
        The list is empty if the history already fits and a summary would save little.
        """
        groups, last, room = self.groups, len(self.groups) - 1, self.free - self.summary_room
        loose = [n for n in (*progress.kept, *range(progress.cut, last + 1)) if n not in self.protected]
        # In a history many times the limit, a quarter of it would fill the window again at once.
        keep = min((1 - fraction) * min(self.tokens(loose), self.free), room - self.limit + self.threshold)
        # The newest group stays, unless it is an old summary or too long even when clipped.
        shortest = self.summariser.scales.items(shorten(groups[last].items, _FEWEST_CHARS))
        last_goes = groups[last].summary is not None or (last in loose and shortest > room)
        cut = max(last + last_goes, progress.cut)
        keep -= self.tokens(n for n in loose if n >= cut)
        while cut > progress.cut and groups[cut - 1].summary is None:
            if (keep := keep - self.tokens({cut - 1} - self.protected)) < 0:
                break
            cut -= 1
        while progress.cut < cut < last and groups[cut].is_system:  # It goes with the group that it follows.
            cut += 1
        gone = [n for n in loose if n < cut]
        gain = self.tokens(n for n in gone if groups[n].summary is None)
        return cut, [] if gain < self.summary_room and self.size(progress) <= self.limit else gone

    def sparing(self, due: Sequence[int]) -> "Layout":
        """Return a copy of this plan that keeps verbatim some of the messages `due` to be summarised.

        A third of the free tokens goes to the user's messages (newest first), then content of unknown types,
        then short replies that the user answered, since a "yes" means nothing without its question. Such a
        reply may also show that an earlier order was carried out.
        """
        groups, room, going = self.groups, self.free // 3, set(due)
        said = [n for n in reversed(due) if groups[n].user_words]
        opaque = [n for n in reversed(due) if groups[n].is_opaque]
        replies = [n for n in reversed(due) if _is_short_reply(groups[n])]
        for n in dict.fromkeys([*said, *opaque, *replies]):
            is_answered = n + 1 not in going and any(after.user_words for after in groups[n + 1 : n + 2])
            if groups[n].tokens <= room and (groups[n].user_words or is_answered or groups[n].is_opaque):
                going.remove(n)
                room -= groups[n].tokens
        return replace(self, protected=self.protected | (set(due) - going))

    def build(self, progress: Progress, original: Sequence[Any]) -> tuple[list[Any], bool]:
        """Return the condensed messages to send to the model, and whether the newest had to be clipped."""
        summariser, scales = self.summariser, self.summariser.scales
        head, recent = self._head(progress), range(progress.cut, len(self.groups))
        items = [item for n in head for item in self._items(n, progress)]
        left = self.limit - self.tokens([*head, *recent])
        if progress.summary or progress.owed:
            lost, room = self.item_count(progress.owed), max(self.summary_room, left)
            text = summariser.framed(summariser.trimmed(progress.summary, lost, room), lost)
            if (tokens := scales.items([message := new_message("user", text, original)])) <= room:
                items.append(message)
                left -= tokens
        items += [item for n in recent for item in self._items(n, progress)]
        if left < 0:
            ending, room = self._items(len(self.groups) - 1, progress), left + self.groups[-1].tokens
            room -= min(self.limit - self.threshold, room // 4)  # The count is only an estimate.
            longest = MOST_CHARS_A_TOKEN * room
            chars = largest(_FEWEST_CHARS, longest, lambda n: scales.items(shorten(ending, n)) <= room)
            items[len(items) - len(ending) :] = shorten(ending, chars)
        return _with_system_messages_in_place(items, original), left < 0

    def _head(self, progress: Progress) -> list[int]:
        return sorted({*progress.kept, *(n for n in self.protected if n < progress.cut)})

    def _items(self, number: int, progress: Progress) -> list[Any]:
        """Return the messages in the group with this index, without thinking blocks older than the summary.

        The summary changed the text before those blocks, so their signatures are invalid.
        """
        items = self.groups[number].items
        return items if number >= progress.seen else list(filter(None, map(without_thinking, items)))


def pinned_groups(groups: Sequence[Group], items: Sequence[Any], pinned: Pinned) -> set[int]:
    """Return the indexes of the groups of messages that must never be summarised.

    These hold the messages that the caller `pinned`, the system messages before the agent's first reply,
    changes of settings, and the provider's own latest summary.
    """
    if callable(pinned):
        pinned = [position for position, item in enumerate(items) if pinned(item)]
    if isinstance(pinned, str | Mapping) or not isinstance(pinned, Iterable | None):
        raise InputError("pinned must be a list of messages or positions, or a function of one message.")
    found = {0} | {locate("pinned", named, groups, items) for named in pinned or ()}
    opening = takewhile(lambda n: n in found or "assistant" not in groups[n].roles, range(len(groups)))
    found |= {n for n in opening if groups[n].is_system}
    found.update([n for n, group in enumerate(groups) if group.has_compaction][-1:])
    return found.union(n for n, group in enumerate(groups) if group.changes_settings)


def task_groups(groups: Sequence[Group], pinned: set[int], room: int) -> list[int]:
    """Return the indexes of the groups of messages that state the task, which are kept word for word.

    These are the user's first request, and the latest one that fits well in the rest of `room` tokens. A
    greeting is no request. A long first request makes way for a later long one, as both could not stay.
    """
    said = [n for n, group in enumerate(groups) if n not in pinned and group.user_words]
    fitting = [n for n in said if n == said[0] or groups[n].tokens <= room * 3 // 4]
    if not (requests := [n for n in fitting if len(keywords(groups[n].user_words[:500])) >= 3]):
        return said[:1]
    long = [n for n in requests if groups[n].tokens > room // 2]
    task = long[-1] if requests[0] in long else requests[0]
    later = [n for n in requests if n > task and groups[n].tokens <= (room - groups[task].tokens) * 3 // 4]
    return [task, *later[-1:]]


def locate(argument: str, named: Any, groups: Sequence[Group], items: Sequence[Any]) -> int:
    """Return the index of the group that holds a message, which is `named` by its position, text or object.

    If there is no such message, raise an InputError that names the caller's `argument`.
    """
    if isinstance(named, str):
        texts = [(one.start, said.content) for one in groups for said in one.messages if said.role == "user"]
        positions = [start for start, text in texts if text == named]
        positions += [start for start, text in texts if named.strip() and named in text]
    elif type(named) is int:
        positions = [named % len(items)] if -len(items) <= named < len(items) else []
    else:
        positions = [at for at, item in enumerate(items) if item is named]
        positions = positions or [at for at, item in enumerate(items) if item == named]
    if not positions:
        raise InputError(f"{argument} is not in the list. Give a message, its position, or a user's text.")
    return bisect_right(groups, positions[0], key=lambda group: group.start) - 1


def _is_short_reply(group: Group) -> bool:
    return group.tokens <= 100 and group.roles[-1:] == ["assistant"] and not calls_of(group.messages[-1])


def _with_system_messages_in_place(items: Sequence[Any], original: Sequence[Any]) -> list[Any]:
    """Move a system message past the user messages that condensing has put behind it.

    Anthropic takes a system message inside the list only before an assistant message or at the end.
    """
    spoken = list(dropwhile(lambda item: role_of(item) == "system", original))
    movable = {id(item) for item, after in pairwise([*spoken, None]) if role_of(after) != "user"}
    placed: list[Any] = []
    waiting: list[Any] = []
    for item in items:
        if role_of(item) == "system" and id(item) in movable:
            waiting.append(item)
        elif role_of(item) == "user":
            placed.append(item)
        else:
            placed += [*waiting, item]
            waiting.clear()
    return placed + waiting
