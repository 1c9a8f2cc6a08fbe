"""The searches of a recall: for steps, lessons and notes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, takewhile

from taskmem._core.history.history import History
from taskmem._core.model.policy import Policy
from taskmem._core.model.records import Note
from taskmem._core.model.scope import Scope
from taskmem._core.model.situation import Situation, asked_in, start_and_end
from taskmem._core.search.boilerplate import shared_by_all, without
from taskmem._core.search.lessons import find_lessons, grouped
from taskmem._core.search.notes import find_notes
from taskmem._core.search.rank import Near, Query, nearest, rank
from taskmem._core.search.steps import Found, choose_steps
from taskmem._core.search.why import Stop, Why
from taskmem._core.storage.gist import advice_in
from taskmem._core.storage.masking import steps_in
from taskmem._core.storage.note_index import has_notes
from taskmem._core.storage.public import public_note
from taskmem._core.storage.schema import StoredRule, StoredStep, situation_of_text
from taskmem._core.storage.transaction import Transaction
from taskmem._core.storage.vectors import substance
from taskmem._service.distil import Known, look_up
from taskmem._service.parts import Parts

_EMBEDDED_AGAIN = 12


async def steps_for(parts: Parts, query: Query) -> tuple[Found, Known]:
    """Where all the requests share a preamble, the nearest are compared again without it."""

    def choose(tx: Transaction, query: Query, near: Sequence[Near]) -> tuple[Found, Known]:
        found = choose_steps(tx, query, rank(query, near))
        known = look_up(tx, parts, query, found)
        steps = (*steps_in([*found.chosen, *found.ahead]), *found.plan)
        query.masker.load(tx, steps, chain.from_iterable(known.of_steps.values()))
        return found, known

    def search(tx: Transaction) -> tuple[list[Near], frozenset[str], tuple[Found, Known] | None]:
        query.rejected.load(tx, query.scope)
        near = nearest(tx, query)
        shared = shared_by_all(query.situation, [each.situation for each in near])
        return near, shared, None if shared else choose(tx, query, near)

    near, shared, chosen = await parts.db.read(search)
    if chosen:
        return chosen
    bare = replace(query, situation=without(query.situation, shared))
    best = [
        each.step
        for each in rank(bare, [each._replace(situation=without(each.situation, shared)) for each in near])
    ]
    situations = [without(step.situation, shared) for step in best[:_EMBEDDED_AGAIN]]
    (ours,), theirs = await parts.db.vectors([bare.situation], query=True), await parts.db.vectors(situations)
    near = [
        Near(step, each, float(ours @ vector))
        for step, each, vector in zip(best, situations, theirs, strict=False)
    ]
    return await parts.db.read(lambda tx: choose(tx, bare, near))


async def without_rejected(parts: Parts, query: Query, found: Found) -> Found:
    """Leave out the steps that give rejected advice in other words, which takes embedding them."""
    if not query.rejected.rules:
        return found
    steps = [*(each.stored for each in (*found.chosen, *found.ahead)), *found.plan]
    await query.rejected.compare(parts.db, map(advice_in, steps))

    def is_kept(step: StoredStep) -> bool:
        return step.id in query.rejected.spared or query.passes(step, query.rejected.stop_step(step))

    chosen, ahead = ([e for e in each if is_kept(e.stored)] for each in (found.chosen, found.ahead))
    plan = tuple(takewhile(lambda step: not query.rejected.stop_step(step), found.plan))
    return replace(
        found, chosen=[replace(e, plan=e.plan and plan[1:]) for e in chosen], ahead=ahead, plan=plan
    )


async def lessons_for(
    parts: Parts, query: Query, history: History, found: Found, known: Known
) -> list[list[StoredRule]]:
    """Lessons answer to the conversation: what the user asked, and what the agent last proposed."""
    if not known.has_lessons:
        return []
    said = history.messages[: history.position(history.upcoming)]
    proposal = next((m.content for m in reversed(said) if m.role == "assistant" and m.content), "")
    now = query.situation
    last = "" if now.after_tool else now.observation
    topic = Situation(
        now.task,
        _topic(history),
        f"{start_and_end(proposal, 500)}\n{last}".strip() or now.request,
        "",
        (),
        False,
    )
    (vector,) = await parts.db.vectors([topic], query=True)

    def find(tx: Transaction) -> list[StoredRule]:
        rules = find_lessons(
            tx, query, vector, asked_in(said), found, known.of_runs, chain(*known.of_steps.values())
        )
        query.masker.load(tx, (), rules)
        return rules

    return await _current_groups(parts, query, await parts.db.read(find), known)


async def _current_groups(
    parts: Parts, query: Query, lessons: Sequence[StoredRule], known: Known
) -> list[list[StoredRule]]:
    """The lessons in groups that say the same, without those that were written anew or are rejected."""

    def stop(lesson: StoredRule) -> Stop | None:
        is_ours = lesson.steering == parts.distiller.steering or lesson.status != "learned"
        if not is_ours and lesson.tags().get("episode") in known.done_runs:
            return Stop("outdated", "Its run has been distilled again, under this memory's guidance.")
        return query.rejected.stop_rule(lesson)

    most, left = 2 * query.policy.retrieve.max_lessons, list(lessons)
    compared: set[str] = set()
    while True:  # Comparing may embed a text, so only those that would be served are compared.
        left = [rule for rule in left if not (reason := stop(rule)) or query.passes(rule, reason)]
        groups = grouped(left, most)
        if not query.rejected.rules or not (new := {r.text for group in groups for r in group} - compared):
            return groups
        await query.rejected.compare(parts.db, sorted(new))
        compared |= new


async def notes_for(
    parts: Parts, scope: Scope, history: History, policy: Policy, why: Why | None, episode_id: str | None
) -> list[Note]:
    """Notes answer to what the user asked, and by exact keyword also to what the tools said."""
    if not await parts.db.read(lambda tx: has_notes(tx, scope)):
        return []
    now, request = history.situation(history.upcoming), situation_of_text(_topic(history))
    vector = (await parts.db.vectors([request], query=True))[0] if now.observation.strip() else None
    mentioned = f"{now.request}\n{now.observation}\n{now.task}"
    notes = await parts.db.read(
        lambda tx: find_notes(tx, scope, request, vector, mentioned, policy, why, episode_id)
    )
    return [public_note(note) for note in notes]


def _topic(history: History) -> str:
    """The user's latest message that names a topic, as "Yes, go ahead" does not."""
    said = history.messages[: history.position(history.upcoming)]
    topics = (m.content for m in reversed(said) if m.role == "user" and substance(m.content) >= 0.5)
    return start_and_end(next(topics, history.situation(history.upcoming).request), 1000)
