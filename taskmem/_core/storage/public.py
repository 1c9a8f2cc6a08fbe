"""Converts stored records into the `Step`, `Rule`, `Note` and `Episode` objects that callers get."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from taskmem._core.model.messages import (
    StateMessage,
    ToolMessage,
    calls_of,
    observation_of,
    pair_results,
    render,
)
from taskmem._core.model.records import Episode, Note, Rule, Step
from taskmem._core.storage.lookup import Counts, counts_of
from taskmem._core.storage.runs import outcome_of, verdict_of
from taskmem._core.storage.schema import (
    Stored,
    StoredEpisode,
    StoredItem,
    StoredNote,
    StoredPrompt,
    StoredRule,
    StoredStep,
    episode_row,
)
from taskmem._core.storage.transaction import Transaction

_UNCOUNTED = Counts()


def public_records(tx: Transaction, records: Sequence[Stored]) -> list[Any]:
    """Convert stored records into public `Step`, `Rule`, `Note` and `Episode` objects, with usage counts."""
    episodes = [record for record in records if isinstance(record, StoredEpisode)]
    steps = tx.get(StoredStep, (name for episode in episodes for name in episode.steps)).values()
    counts = counts_of(tx, [record for record in (*records, *steps) if isinstance(record, StoredItem)])

    def public(record: Stored) -> Step | Rule | Note | Episode:
        if isinstance(record, StoredEpisode):
            return public_episode(tx, record, counts)
        if isinstance(record, StoredStep):
            return public_step(record, counts)
        if isinstance(record, StoredNote):
            return public_note(record, counts)
        assert isinstance(record, StoredRule)
        return public_rule(record, counts)

    return [*map(public, records)]


def public_step(step: StoredStep, counts: Counts = _UNCOUNTED) -> Step:
    return Step(
        **_shared(step, counts),
        episode_id=step.episode_id,
        task=step.context.task,
        request=step.context.request,
        observation=observation_of(step.context, step.lead),
        action=render(step.action),
        tools=tools_of(step),
        result=_result(step, step.latest or step.results),
        verdict=verdict_of(step),
        verdicts=tuple(judgement.verdict for judgement in step.verdicts),
        outcome=outcome_of(step),
    )


def public_rule(rule: StoredRule, counts: Counts = _UNCOUNTED) -> Rule:
    return Rule(
        **_shared(rule, counts),
        text=rule.text,
        source_ids=rule.source_ids,
        status=rule.status,
        flagged=rule.flagged,
        judged=rule.judged,
        tentative=rule.tentative,
        check=rule.check,
        runs_for=counts.runs_for[rule.id],
        runs_against=counts.runs_against[rule.id],
    )


def public_note(note: StoredNote, counts: Counts = _UNCOUNTED) -> Note:
    return Note(
        **_shared(note, counts),
        text=note.text,
        kind=note.kind,
        pinned=note.pinned,
        importance=note.importance,
        provenance=note.provenance,
        updated=note.updated,
        replaced_by=note.replaced_by,
    )


def public_episode(tx: Transaction, episode: StoredEpisode, counts: Counts = _UNCOUNTED) -> Episode:
    steps = list(tx.get(StoredStep, episode.steps).values())
    tail = (*(steps[-1].results[: episode.tail_results] if steps else ()), *episode.tail)
    # A shared step holds the first result that it got; what this episode saw leads its next step.
    seen = {step.parent: step.lead for step in steps} | ({steps[-1].id: tail} if steps and tail else {})
    own: dict[str, Any] = {"episode_id": episode.episode_id, "outcome": episode.outcome}
    return Episode(
        id=episode.episode_id,
        steps=tuple(
            replace(public_step(s, counts), **own, result=_result(s, seen.get(s.id, s.results)))
            for s in steps
        ),
        messages=(*_conversation(tx, episode, steps), *tail),
        outcome=episode.outcome,
        served=episode.served,
        versions=episode.versions,
        tags=dict(episode.labels),
        held_out=bool(episode.held_out),
        user=episode.scope.user,
        project=episode.scope.project,
        created=episode.created,
    )


def messages_through(tx: Transaction, step: StoredStep) -> list[StateMessage]:
    """Return the messages of a step's run, up to and including that step's tool results."""
    episode = tx.one(StoredEpisode, episode_row(step.scope, step.episode_id))
    if episode is None or step.id not in episode.steps:
        return [*step.lead, step.action, *step.results]
    steps = tx.get(StoredStep, episode.steps[: episode.steps.index(step.id) + 1])
    return [*_conversation(tx, episode, list(steps.values())), *step.results]


def results_in(tx: Transaction, episode: StoredEpisode, step: StoredStep) -> tuple[StateMessage, ...]:
    """Return the tool results that a step got in this run, which may differ in other runs of that step."""
    at = episode.steps.index(step.id) + 1
    following = (*step.results[: episode.tail_results], *episode.tail)
    if at < len(episode.steps):
        following = after.lead if (after := tx.one(StoredStep, episode.steps[at])) else ()
    return tuple(message for message in following if message.role == "tool")


def tools_of(step: StoredStep) -> tuple[str, ...]:
    return tuple(call.name for call in calls_of(step.action))


def _conversation(tx: Transaction, episode: StoredEpisode, steps: Sequence[StoredStep]) -> list[StateMessage]:
    prompt = tx.one(StoredPrompt, episode.prompt) if episode.prompt else None
    turns = (message for step in steps for message in (*step.lead, step.action))
    return [*(prompt.messages if prompt else ()), *turns]


def _result(step: StoredStep, following: Sequence[StateMessage]) -> str:
    """Join a step's tool results in call order, each after its tool's name if there are several calls."""
    calls = calls_of(step.action)
    results = [message for message in following if isinstance(message, ToolMessage)]
    if len(calls) < 2:
        return "\n".join(result.content for result in results)
    pairs = zip(pair_results(calls, results), results, strict=True)
    ordered = sorted(pairs, key=lambda pair: len(calls) if pair[0] is None else pair[0])
    return "\n".join(r.content if at is None else f"{calls[at].name}: {r.content}" for at, r in ordered)


def _shared(item: StoredItem, counts: Counts) -> dict[str, Any]:
    return {
        "id": item.id,
        "user": item.scope.user,
        "project": item.scope.project,
        "created": item.created,
        "trials": counts.trials[item.id],
        "wins": counts.wins[item.id],
    }
