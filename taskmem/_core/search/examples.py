"""Gathers the examples that could be quoted from the runs most similar to the present one."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from taskmem._core.model.messages import ToolMessage
from taskmem._core.model.results import error_line
from taskmem._core.model.situation import Situation
from taskmem._core.model.tags import has_label, label_of
from taskmem._core.search.rank import Query, Ranked
from taskmem._core.search.why import Stop
from taskmem._core.storage.examples import (
    Example,
    episode_rows,
    judged_step,
    repaired_error,
    whole_run,
)
from taskmem._core.storage.runs import Run, runs_of
from taskmem._core.storage.schema import StoredEpisode, StoredStep, week_of
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.keywords import keywords, overlap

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
    """The ranked steps that are like the user's latest request, and like the latest tool result."""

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
    query.masker.note_replies(each.step for each in ranked)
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
    """Return the found steps whose request is like the present one, each with the rank of that request.

    A step that follows a tool result is not itself like any request, so its own rank would be too low.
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
    """Choose which similar runs to read in full: the nearest few of several steps, and the newest."""
    longer = [episode for episode, _ in alike if len(episode.steps) > 1]
    # A run that has had no verdict, outcome or error is read last.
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
    """Whether a stored step is from the same kind of task.

    Turns such as "My id is 123" are alike in any two conversations, so the opening requests must be alike
    too.
    """
    theirs = near.step.situation
    is_same_task = overlap(keywords(request.task), keywords(theirs.task)) >= _SAME_TASK
    return near.relevance >= min(floor + _SAME_KIND, 1) and (theirs.request == theirs.task or is_same_task)


def _repairs_for(tx: Transaction, query: Query, nearby: Nearby) -> Iterator[Example]:
    """Yield the repairs, from any task, of errors like those that the present run has just met."""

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
    """Return the last two weeks' latest repairs that replaced a name, such as that of a renamed column."""
    weeks = [week_of(key, at) for key in query.scope.recalls for at in (time.time() - _WEEK, time.time())]
    failed = {step.id: step for step in tx.latest(StoredStep, {"failed_in": weeks}, _LATEST_ERRORS)}
    rows = [row for step in failed.values() for row in episode_rows(step)]
    return [example for example in _repairs_of(tx, query, [*failed], rows) if example.broken_names]


def _repairs_of(tx: Transaction, query: Query, ids: Sequence[str], rows: Sequence[str]) -> list[Example]:
    """Return the repairs of the failed steps with these `ids` in the runs with these record ids, newest
    first.
    """
    runs = runs_of(tx, tx.get(StoredEpisode, rows).values(), query.read_result)
    found = (repaired_error(run, at) for run in runs for at, step in enumerate(run.steps) if step.id in ids)
    return sorted(filter(None, found), key=lambda example: -example.at)
