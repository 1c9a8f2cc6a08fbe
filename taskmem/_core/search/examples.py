"""Gathers the examples in the runs most like the present one, and tells which of them are outdated."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from taskmem._core.model.messages import Situation, ToolMessage
from taskmem._core.model.scope import has_label, label_of
from taskmem._core.model.tools import error_line
from taskmem._core.model.verdict import Voice, has_new_instructions, may_overturn
from taskmem._core.search.rank import Query, Ranked, Stop
from taskmem._core.storage.public import tools_of
from taskmem._core.storage.runs import (
    Example,
    Run,
    critics_verdict,
    episode_rows,
    judged_step,
    names_used,
    repaired_error,
    runs_of,
    voice_of,
    whole_run,
)
from taskmem._core.storage.schema import StoredEpisode, StoredStep, week_of
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.note_identity import says_the_same
from taskmem._core.text.words import keywords, overlap, words

# A whole run is advice only for the same kind of task, which takes this much more relevance than the floor.
_SAME_KIND = 0.15
# Two texts with this share of their words in common are about the same: two tasks, or two errors.
_SAME_TASK, _SAME_ERROR = 0.3, 0.6
_RUNS_READ = 8
_LATEST_ERRORS = 8
_WEEK = 7 * 86_400
_NOT_EVIDENCE = Stop("evidence", "It has no verdict of its own, and its run is not served as a whole.")


@dataclass(frozen=True)
class Nearby:
    """The stored steps most like the user's latest request, and those most like the latest tool result."""

    request: Situation
    for_request: Sequence[Ranked] = ()
    for_result: Sequence[Ranked] = ()
    errors: Sequence[str] = ()
    """The line of each error that the run has just met."""


@dataclass(frozen=True)
class Found:
    """All the examples from the similar runs, before any is chosen. Each list has the best first."""

    here: list[Example] = field(default_factory=list)
    """Judged steps in a situation like this one, and whole runs of this kind of task."""
    later: list[Example] = field(default_factory=list)
    """Judged steps that came later in runs on a request like this one."""
    repairs: list[Example] = field(default_factory=list)
    """Repairs of errors that this run has met, or that runs on the same kind of task met."""
    renames: list[Example] = field(default_factory=list)
    """The latest repairs in any task that replaced a name, such as a column's."""
    episodes: list[StoredEpisode] = field(default_factory=list)
    """The near runs, with or without an example."""
    steps: frozenset[str] = frozenset()
    """The ids of the near steps, and of those that followed them."""

    @property
    def all(self) -> list[Example]:
        return [*self.repairs, *self.here, *self.later]


def find_examples(tx: Transaction, query: Query, nearby: Nearby) -> Found:
    floor = query.policy.retrieve.floor
    ranked = [*nearby.for_result, *nearby.for_request]
    for each in ranked if query.why is not None else ():
        stop = (
            _NOT_EVIDENCE if each.relevance >= floor else Stop("floor", "Its situation is not near enough.")
        )
        query.passes(
            each.step, query.stop(each.step) or stop, relevance=each.relevance, floor=floor, score=each.score
        )
    query.masker.note_near(each.step for each in ranked)
    relevant = [each for each in ranked if each.relevance >= floor]
    rows = {each.step.id: episode_rows(each.step) for each in relevant}
    episodes = tx.get(StoredEpisode, (row for own in rows.values() for row in own))

    def episodes_of(step: StoredStep) -> list[StoredEpisode]:
        own = (episodes[row] for row in rows.get(step.id, ()) if row in episodes)
        return [each for each in own if has_label([label_of(each.labels)], query.label)]

    here = [
        _placed(example, each)
        for each in relevant
        for episode in episodes_of(each.step)[:1]
        if (example := judged_step(each.step, episode, query.read_result))
    ]
    later, repairs = list[Example](), list[Example]()
    alike = {e.id: (e, each) for each in reversed(_on_request(nearby, floor)) for e in episodes_of(each.step)}
    followed = _worth_reading(sorted(alike.values(), key=lambda pair: -pair[1].score))
    steps = set(rows)
    for run in runs_of(tx, followed, query.read_result):
        near = alike[run.episode.id][1]
        if not (places := _places_of_request(run, near.step)):
            continue
        steps.update(run.steps[at].id for at in places)
        judged = (judged_step(run.steps[at], run.episode, query.read_result) for at in places[1:])
        later += [_placed(example, near) for example in judged if example]
        if _is_same_kind(nearby.request, near, floor):
            here += [_placed(example, near) for example in [whole_run(run, places[0])] if example]
            found = (repaired_error(run, at) for at in places)
            repairs += [_placed(example, near) for example in found if example]
    met = [*_repairs_for(tx, query, nearby)]
    has_calls = any(each.step.results for each in (*here, *later))
    return Found(
        here=sorted(here, key=lambda each: -round(each.score, 3)),
        later=sorted(later, key=lambda each: (-round(each.score, 2), -each.at)),
        repairs=[*met, *repairs],
        renames=_latest_renames(tx, query) if has_calls else [],
        episodes=list({e.id: e for each in relevant for e in episodes_of(each.step)}.values()),
        steps=frozenset(steps),
    )


def _placed(example: Example, near: Ranked) -> Example:
    return replace(example, relevance=near.relevance, score=near.score)


def _on_request(nearby: Nearby, floor: float) -> list[Ranked]:
    """Return the found steps that answered a request like the current one, scored by that request's match.

    A step that follows a tool result was embedded with that result, so its own score would be too low.
    """
    asked = {
        each.step.context.request: each
        for each in reversed(nearby.for_request)
        if each.relevance >= floor and not each.step.situation.after_tool
    }
    steps = (each.step for each in (*nearby.for_request, *nearby.for_result))
    return [
        asked[step.context.request]._replace(step=step) for step in steps if step.context.request in asked
    ]


def _worth_reading(alike: Sequence[tuple[StoredEpisode, Ranked]]) -> list[StoredEpisode]:
    """Choose which similar runs to load in full: the nearest few multi-step runs, and the newest such run."""
    longer = [episode for episode, _ in alike if len(episode.steps) > 1]
    # A run that has had no outcome and no bad verdict is read last.
    longer.sort(key=lambda episode: not (episode.outcomes or episode.corrected))
    newest = sorted(longer, key=lambda episode: episode.updated)[-1:]
    return list({episode.id: episode for episode in (*longer[:_RUNS_READ], *newest)}.values())


def _places_of_request(run: Run, step: StoredStep) -> range:
    """Return the positions of the steps that a run took to answer the same user message as `step`."""
    ids = [each.id for each in run.steps]
    if step.id not in ids:
        return range(0)
    at, asked = ids.index(step.id), [n for n, each in enumerate(run.steps) if not each.situation.after_tool]
    return range(
        max((n for n in asked if n <= at), default=0), min((n for n in asked if n > at), default=len(ids))
    )


def _is_same_kind(request: Situation, near: Ranked, floor: float) -> bool:
    """Whether the stored step `near` is from the same kind of task as the current `request`.

    Messages such as "My id is 123" are alike in any two conversations, so the opening requests must be alike
    too.
    """
    theirs = near.step.situation
    is_same_task = overlap(keywords(request.task), keywords(theirs.task)) >= _SAME_TASK
    return near.relevance >= min(floor + _SAME_KIND, 1) and (theirs.request == theirs.task or is_same_task)


def _repairs_for(tx: Transaction, query: Query, nearby: Nearby) -> Iterator[Example]:
    """Yield examples, from any task, of how an error like one that the current run just met was fixed."""

    def is_met(line: str) -> bool:
        return any(overlap(keywords(line), keywords(error)) >= _SAME_ERROR for error in nearby.errors)

    def follows_it(step: StoredStep) -> bool:
        results = (message for message in step.lead if isinstance(message, ToolMessage))
        return any(query.read_result(each) == "faulty" and is_met(error_line(each)) for each in results)

    after = [each for each in nearby.for_result if nearby.errors and follows_it(each.step)][:_RUNS_READ]
    for each in after:
        for example in _repairs_of(tx, query, [each.step.parent], episode_rows(each.step)):
            if is_met(example.error):
                yield _placed(example, each)


def _latest_renames(tx: Transaction, query: Query) -> list[Example]:
    """Return recent examples of a failed tool call that was fixed by changing a name, such as a column's.

    Only the latest few errors of this week and last week are looked at.
    """
    weeks = [week_of(key, at) for key in query.scope.recalls for at in (time.time() - _WEEK, time.time())]
    failed = {step.id: step for step in tx.latest(StoredStep, {"failed_in": weeks}, _LATEST_ERRORS)}
    rows = [row for step in failed.values() for row in episode_rows(step)]
    return [example for example in _repairs_of(tx, query, [*failed], rows) if example.broken_names]


def _repairs_of(tx: Transaction, query: Query, ids: Sequence[str], rows: Sequence[str]) -> list[Example]:
    """Return examples of how the failed steps `ids` were fixed, newest first.

    `rows` are the record ids of the runs to look in.
    """
    runs = runs_of(tx, tx.get(StoredEpisode, rows).values(), query.read_result)
    found = (repaired_error(run, at) for run in runs for at, step in enumerate(run.steps) if step.id in ids)
    return sorted(filter(None, found), key=lambda example: -example.at)


# A verdict bears on an example only if its situation is at most this much less relevant than the example's.
_AS_NEAR = 0.15


class NearbyVerdicts:
    """Tells whether newer evidence contradicts an example, from the verdicts on similar examples.

    `repairs` are examples, from any task, of a failed tool call and its fix.
    """

    def __init__(self, examples: Sequence[Example], repairs: Sequence[Example]) -> None:
        self._renames = [each for each in repairs if each.broken_names]
        self._worked = [each for each in examples if each.is_good]
        self._by_action_words: dict[str, list[Example]] = defaultdict(list)
        judged = [each for each in examples if each.kind not in ("repair", "commented")]
        if not all(each.is_good for each in judged):
            for each in sorted(judged, key=lambda each: -each.at):
                self._by_action_words[each.action_words].append(each)

    def is_overruled(self, example: Example) -> bool:
        """Whether what the example advises has since failed, or what it warns of has since worked."""
        if example.kind == "repair":
            return any(_uses(each, example) and each.at > example.at for each in self._worked)
        if example.is_good and self.rename_in(example):
            return True
        if self._is_overturned(example, example.action_words, worked=example.is_good):
            return True
        # A correction advises the action that it names, as "The right queue is fees" does.
        said = f" {' '.join(words(example.comment))} " if example.kind == "wrong" else ""
        named = (
            action_words
            for action_words in self._by_action_words
            if action_words != example.action_words and f" {action_words} " in said
        )
        return any(self._is_overturned(example, action_words, worked=True) for action_words in named)

    def rename_in(self, example: Example) -> Example | None:
        """Return the newest fix of a failed tool call that changed a name which `example` still uses.

        For instance, `example` queries a column that has since been renamed. None if there is no such fix.
        """
        newer = [each for each in self._renames if each.at > example.at and _uses(example, each)]
        return max((each for each in newer if not self.is_overruled(each)), key=lambda e: e.at, default=None)

    def with_record(self, example: Example) -> Example:
        """Return the past example, with `record` set if its action worked for some users but not all.

        `record` is the pair (users for whom the action worked, users who tried the action).
        """
        same = reversed(self._by_action_words.get(example.action_words, ()))
        newest = {voice.author: each.is_good for each in same if not (voice := _voice(each)).is_critic}
        is_disputed = len(set(newest.values())) > 1
        return replace(example, record=(sum(newest.values()), len(newest))) if is_disputed else example

    def _is_overturned(self, old: Example, action_words: str, *, worked: bool) -> bool:
        """Whether newer verdicts contradict the example `old`, in which an action `worked` or failed.

        A success is overturned by one failure in the very same case, or two in similar cases. A failure is
        overturned only by success in the same case, since what works in one case may rightly fail in another.
        """
        trials = [
            each
            for each in self._by_action_words.get(action_words, ())
            if each.relevance >= old.relevance - _AS_NEAR
        ]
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
    """Whether the example makes the mistake that `repair` fixed, such as using a column's old name."""
    steps = (step for step in example.shown if tools_of(step) == tools_of(repair.shown[0]))
    return bool(repair.broken_names) and any(repair.broken_names <= names_used(step) for step in steps)
