"""Tells which examples newer runs have contradicted, so that outdated advice is not served."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from taskmem._core.model.authors import Voice, has_new_instructions, may_overturn
from taskmem._core.storage.examples import Example, names_used
from taskmem._core.storage.public import tools_of
from taskmem._core.storage.runs import voice_of
from taskmem._core.storage.standing import critics_verdict
from taskmem._core.text.note_identity import says_the_same
from taskmem._core.text.words import words

# A verdict bears on an example only if its situation is at most this much less relevant than the example's.
_AS_NEAR = 0.15


class Trials:
    """The judged examples like the present situation, grouped by what they did.

    `repairs` may be from any task.
    """

    def __init__(self, examples: Sequence[Example], repairs: Sequence[Example]) -> None:
        self._renames = [each for each in repairs if each.broken_names]
        self._worked = [each for each in examples if each.is_good]
        self._by_deed: dict[str, list[Example]] = defaultdict(list)
        judged = [each for each in examples if each.kind not in ("repair", "commented")]
        if not all(each.is_good for each in judged):
            for each in sorted(judged, key=lambda each: -each.at):
                self._by_deed[each.deed].append(each)

    def is_overruled(self, example: Example) -> bool:
        """Whether what the example advises has since failed, or what it warns of has since worked."""
        if example.kind == "repair":
            return any(_uses(each, example) and each.at > example.at for each in self._worked)
        if example.is_good and self.rename_in(example):
            return True
        if self._is_overturned(example, example.deed, worked=example.is_good):
            return True
        # A correction advises the action that it names, as "The right queue is fees" does.
        said = f" {' '.join(words(example.comment))} " if example.kind == "wrong" else ""
        named = (deed for deed in self._by_deed if deed != example.deed and f" {deed} " in said)
        return any(self._is_overturned(example, deed, worked=True) for deed in named)

    def rename_in(self, example: Example) -> Example | None:
        """Return the newest repair that replaced a name, such as a column's, which this older example still
        uses.
        """
        newer = [each for each in self._renames if each.at > example.at and _uses(example, each)]
        return max((each for each in newer if not self.is_overruled(each)), key=lambda e: e.at, default=None)

    def with_record(self, example: Example) -> Example:
        """If users disagree on the example's action, return it with how many it worked for and how many tried
        it.
        """
        same = reversed(self._by_deed.get(example.deed, ()))
        newest = {voice.author: each.is_good for each in same if not (voice := _voice(each)).is_critic}
        is_disputed = len(set(newest.values())) > 1
        return replace(example, record=(sum(newest.values()), len(newest))) if is_disputed else example

    def _is_overturned(self, old: Example, deed: str, *, worked: bool) -> bool:
        """Whether verdicts newer than `old` contradict that the action `deed` worked (or, if not `worked`,
        failed).

        One such verdict on the very same case is enough, and on merely similar cases it takes two. A warning
        is lifted only by the same case, since what works in a similar one may rightly fail in this.
        """
        trials = [each for each in self._by_deed.get(deed, ()) if each.relevance >= old.relevance - _AS_NEAR]
        against = list(takewhile(lambda each: each.at > old.at and each.is_good != worked, trials))
        dissent = [*map(_voice, against)]
        support = [_voice(old), *(_voice(each) for each in trials if each.is_good == worked)]
        if not against or not may_overturn(dissent, support):
            return False
        is_clear = worked and (len(against) > 1 or has_new_instructions(dissent, support))
        return is_clear or any(_is_same_case(each, old) for each in against)


def _voice(example: Example) -> Voice:
    return voice_of(example.episode, is_critic=not example.is_run and bool(critics_verdict(example.step)))


def _is_same_case(one: Example, other: Example) -> bool:
    ours, theirs = one.shown[0].situation, other.shown[0].situation
    pairs = ((ours.request, theirs.request), (ours.observation, theirs.observation))
    return all(says_the_same(first.rstrip("?？"), second.rstrip("?？")) for first, second in pairs)


def _uses(example: Example, repair: Example) -> bool:
    """Whether the example calls the repair's tool with the names that the repair had to replace."""
    steps = (step for step in example.shown if tools_of(step) == tools_of(repair.shown[0]))
    return bool(repair.broken_names) and any(repair.broken_names <= names_used(step) for step in steps)
