"""Decides where to cut a history, and builds the list that fits."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile, pairwise
from typing import Any

from taskmem._condense.progress import Progress
from taskmem._condense.shorten import FEWEST_CHARS, largest, shorten
from taskmem._condense.summary import Summariser
from taskmem._condense.turns import MESSAGE_TOKENS, Scales, Turn
from taskmem._core.history.inject import new_message, without_thinking
from taskmem._core.history.parse import role_of

_TOKENS_A_WORD = 3
"""Generous, since a good summary is full of ids and paths."""


@dataclass(frozen=True)
class Layout:
    """One call's history and limits. `limit` and `near` are what is left of them for the messages."""

    turns: Sequence[Turn]
    protected: set[int]
    limit: int
    near: int
    scales: Scales
    summariser: Summariser

    @property
    def free(self) -> int:
        """The tokens that the protected turns leave."""
        return self.limit - self._tokens(sorted(self.protected))

    @property
    def summary_room(self) -> int:
        frame = self._summary_tokens(Progress(), 999)
        wanted = min(frame + _TOKENS_A_WORD * self.summariser.words, self.free // 3)
        return max(wanted, min(frame + 40, self.free // 2))

    def size(self, progress: Progress) -> int:
        shown = [*self._head(progress), *range(progress.cut, len(self.turns))]
        summary = self._summary_tokens(progress, self._lost(progress))
        return self._tokens(shown) + (summary if progress.summary or progress.owed else 0)

    def next_cut(self, progress: Progress, fraction: float) -> tuple[int, list[int]]:
        """The new cut and the turns to condense; none if that would cost a call and gain little."""
        turns, last = self.turns, len(self.turns) - 1
        loose = [n for n in (*progress.kept, *range(progress.cut, len(turns))) if n not in self.protected]
        # In a history many times the limit, a quarter of it would fill the window again at once.
        keep = (1 - fraction) * min(self._tokens(loose), self.free)
        keep = min(keep, self.free - (self.limit - self.near) - self.summary_room)
        cut = max(last, progress.cut)
        if turns[last].summary is not None:
            cut = last + 1
        elif loose[-1:] == [last] and turns[last].tokens > (room := self.free - self.summary_room):
            cut += self.scales.items(shorten(turns[last].items, FEWEST_CHARS)) > room
        keep -= self._tokens([n for n in loose if n >= cut])
        while cut > progress.cut and turns[cut - 1].summary is None:
            keep -= 0 if cut - 1 in self.protected else turns[cut - 1].tokens
            if keep < 0:
                break
            cut -= 1
        while progress.cut < cut < last and turns[cut].is_system:  # It goes with the turn that it follows.
            cut += 1
        gone = [n for n in loose if n < cut]
        gain = self._tokens([n for n in gone if turns[n].summary is None])
        if gain < self.summary_room and self.size(progress) <= self.limit:
            return progress.cut, []
        return cut, gone

    def build(self, progress: Progress, like: Sequence[Any]) -> tuple[list[Any], bool]:
        """The list to send, and whether its last turn had to be clipped."""
        head = self._head(progress)
        recent = range(progress.cut, len(self.turns))
        items = [item for n in head for item in self._items(n, progress)]
        taken = self._tokens([*head, *recent])
        if progress.summary or progress.owed:
            lost, room = self._lost(progress), max(self.summary_room, self.limit - taken)
            text = self.summariser.framed(self.summariser.within(progress.summary, lost, room), lost)
            if (tokens := self.scales.items([message := new_message("user", text, like)])) <= room:
                items.append(message)
                taken += tokens
        items += [item for n in recent for item in self._items(n, progress)]
        if taken <= self.limit:
            return _with_system_turns_in_place(items, like), False
        last = self.turns[-1]
        room = self.limit - taken + last.tokens
        # Stop short of the limit, as the count is an estimate and the model needs room to answer.
        room -= min(self.limit - self.near, room // 4)
        ending = self._items(len(self.turns) - 1, progress)
        chars = largest(FEWEST_CHARS, 12 * room, lambda n: self.scales.items(shorten(ending, n)) <= room)
        items[len(items) - len(ending) :] = shorten(ending, chars)
        return _with_system_turns_in_place(items, like), True

    def _items(self, number: int, progress: Progress) -> list[Any]:
        """A thinking block is signed together with all that came before it, which condensing changed."""
        items = self.turns[number].items
        if number >= progress.seen:
            return items
        return [item for item in map(without_thinking, items) if item is not None]

    def _head(self, progress: Progress) -> list[int]:
        return sorted({*progress.kept, *(n for n in self.protected if n < progress.cut)})

    def _lost(self, progress: Progress) -> int:
        return sum(len(self.turns[n].items) for n in progress.owed)

    def _summary_tokens(self, progress: Progress, lost: int) -> int:
        return self.scales.count(self.summariser.framed(progress.summary, lost)) + MESSAGE_TOKENS

    def _tokens(self, numbers: Sequence[int]) -> int:
        return sum(self.turns[n].tokens for n in numbers)


def _with_system_turns_in_place(items: Sequence[Any], original: Sequence[Any]) -> list[Any]:
    """Anthropic takes a system turn inside the list only before an assistant turn or at the end.

    Where condensing has put user turns behind such a turn, the summary among them, it moves past them.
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
