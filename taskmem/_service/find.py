"""The searches of a recall: for the near steps, and for notes."""

from taskmem._core.history.history import History
from taskmem._core.model.policy import Policy
from taskmem._core.model.protocols import Vector
from taskmem._core.model.records import Note
from taskmem._core.model.scope import Scope
from taskmem._core.model.situation import Situation, start_and_end
from taskmem._core.search.boilerplate import shared_by_all, without
from taskmem._core.search.notes import find_notes
from taskmem._core.search.rank import Near, Query, Ranked, nearest, rank
from taskmem._core.search.why import Why
from taskmem._core.storage.note_index import has_notes, standing_rows
from taskmem._core.storage.public import public_note
from taskmem._core.storage.schema import playbook_row, situation_of_text
from taskmem._core.storage.transaction import Transaction
from taskmem._core.storage.vectors import substance
from taskmem._service.parts import Parts

_EMBEDDED_AGAIN = 12


async def steps_near(parts: Parts, query: Query, situation: Situation) -> tuple[list[Ranked], Vector]:
    """Search for the steps like a situation. Returns them ranked, and the vector that was searched with.

    If all the requests share a preamble, the nearest are embedded and compared again without it.
    """
    settings = query.policy.retrieve
    (vector,) = await parts.db.vectors([situation], query=True)

    def search(tx: Transaction) -> tuple[list[Ranked], frozenset[str]]:
        tx.view.expect([*map(playbook_row, query.scope.wider), *standing_rows(query.scope)])
        near = nearest(tx, query, situation, vector)
        if shared := shared_by_all(situation, [each.situation for each in near]):
            near = [each._replace(situation=without(each.situation, shared)) for each in near]
        return rank(without(situation, shared) if shared else situation, near, settings), shared

    ranked, shared = await parts.db.read(search)
    if not shared:
        return ranked, vector
    bare, best = without(situation, shared), [each.step for each in ranked[:_EMBEDDED_AGAIN]]
    situations = [without(step.situation, shared) for step in best]
    (vector,), theirs = await parts.db.vectors([bare], query=True), await parts.db.vectors(situations)
    near = [
        Near(step, each, float(vector @ own))
        for step, each, own in zip(best, situations, theirs, strict=True)
    ]
    return rank(bare, near, settings), vector


async def notes_for(
    parts: Parts, scope: Scope, history: History, policy: Policy, why: Why | None, episode_id: str | None
) -> list[Note]:
    """Return the notes that are like the user's request, or share an exact keyword with it or the latest tool
    result.
    """
    if not await parts.db.read(lambda tx: has_notes(tx, scope)):
        return []
    now, request = history.situation(history.upcoming), situation_of_text(_topic(history))
    vector = (await parts.db.vectors([request], query=True))[0] if now.observation.strip() else None
    mentioned = f"{now.request}\n{now.observation}\n{now.task}"
    notes = await parts.db.read(lambda tx: find_notes(tx, scope, vector, mentioned, policy, why, episode_id))
    return [public_note(note) for note in notes]


def _topic(history: History) -> str:
    """Return the user's latest message that has a subject. One such as "Yes, go ahead" is passed over."""
    said = history.messages[: history.position(history.upcoming)]
    topics = (m.content for m in reversed(said) if m.role == "user" and substance(m.content) >= 0.5)
    return start_and_end(next(topics, history.situation(history.upcoming).request), 1000)
