"""Finds the notes (remembered facts and preferences) to give as advice for a request."""

import re
from collections.abc import Callable

from taskmem._core.model.policy import Policy
from taskmem._core.model.protocols import Vector
from taskmem._core.model.scope import ANONYMOUS, Scope
from taskmem._core.search.rank import NOT_APPROVED, Stop, Why
from taskmem._core.storage.embedding import content_cosine
from taskmem._core.storage.note_index import exact_matches, standing_notes
from taskmem._core.storage.schema import StoredNote
from taskmem._core.storage.transaction import Transaction

_NUMBER = re.compile(r"\d+")
_EXACT_BONUS = 0.5
_TELLING = 1 / 10
"""A keyword that more notes than ten share, such as a year, does not call for any one of them."""
_IMPORTANCE_WEIGHT = 0.1
# A preference applies more widely than its wording: "be brief" resembles no question.
_PREFERENCE_FLOOR = 0.5
_TOO_FAR = Stop("floor", "It is not near enough to what the user asked.")
_OTHER_ID = Stop("duplicate", "A note in the same words is about the very id that was named.")


def find_notes(
    tx: Transaction,
    scope: Scope,
    vector: Vector | None,
    mentioned: str,
    policy: Policy,
    why: Why | None = None,
    episode_id: str | None = None,
) -> list[StoredNote]:
    """Return the remembered facts to advise: pinned, the newest on unfinished work, then most relevant.

    With no `vector` to search by, importance takes the place of relevance.
    """

    def is_theirs(note: StoredNote) -> bool:
        """Whether the current run may see the note.

        A note extracted from an anonymous user's conversation is shown only in that conversation.
        """
        is_private = note.scope.user == ANONYMOUS and note.is_extracted and policy.retrieve.mask != "never"
        return not is_private or note.provenance.source == episode_id

    standing = [*filter(is_theirs, standing_notes(tx, scope))]
    pinned = sorted(
        (note for note in standing if note.pinned), key=lambda note: (-note.importance, note.created)
    )
    threads = sorted((note for note in standing if not note.pinned), key=lambda note: -note.updated)[:1]
    if vector is None:
        scored = [
            (0.1 * (n.kind == "preference"), n)
            for n in tx.all(StoredNote, {"scope": scope.recalls})
            if is_theirs(n)
        ]
    else:
        scored = _relevant(tx, scope, vector, mentioned, policy, why, is_theirs)

    def merit(pair: tuple[float, StoredNote]) -> tuple[float, float]:
        score, note = pair
        return score + _IMPORTANCE_WEIGHT * note.importance, note.updated

    rest = [
        note
        for _, note in sorted(scored, key=merit, reverse=True)
        if not (note.pinned or note.replaced_by or note.kind == "open_thread")
    ]

    def is_allowed(note: StoredNote) -> bool:
        """Whether the policy allows this remembered fact: `serve="approved"` bars auto-extracted ones."""
        return policy.retrieve.serve == "all" or not note.provenance.rules_version

    found = [
        *filter(is_allowed, (*pinned, *threads)),
        *[*filter(is_allowed, rest)][: policy.retrieve.max_notes],
    ]
    if why is not None:
        for note in (*(note for _, note in scored), *pinned, *threads):
            why.note(
                note, None if note in found else _left_out(note, policy) if is_allowed(note) else NOT_APPROVED
            )
    return found


def _left_out(note: StoredNote, policy: Policy) -> Stop:
    if note.replaced_by or note.kind == "open_thread":
        return Stop("outdated", "A newer note has taken its place.")
    return Stop("limit", f"Better notes took the {policy.retrieve.max_notes} places of max_notes.")


def _relevant(
    tx: Transaction,
    scope: Scope,
    vector: Vector,
    mentioned: str,
    policy: Policy,
    why: Why | None,
    is_theirs: Callable[[StoredNote], bool],
) -> list[tuple[float, StoredNote]]:
    settings = policy.retrieve
    near = [pair for pair in _nearest(tx, scope, vector, settings.candidates) if is_theirs(pair[0])]
    scored = {}
    for note, nearness in near:
        relevance = content_cosine(nearness, (), ())
        floor = settings.note_floor * (_PREFERENCE_FLOOR if note.kind == "preference" else 1)
        if relevance >= floor:
            scored[note.id] = (relevance, note)
        if why is not None:
            stop = _OTHER_ID if note.id in scored else _TOO_FAR  # Until it is found to be served.
            why.note(note, stop, relevance=relevance, floor=floor, score=relevance)
    exact = [pair for pair in exact_matches(tx, scope, mentioned) if is_theirs(pair[0])]
    # Once one order's note is found, the same words about other orders could only mislead.
    named = {note.id: _NUMBER.sub("", note.text) for note, rarity in exact if rarity >= _TELLING}
    twins = set(named.values())
    scored = {
        name: s for name, s in scored.items() if name in named or _NUMBER.sub("", s[1].text) not in twins
    }
    for note, rarity in exact:
        if note.id in named or note.id in scored:
            relevance = scored[note.id][0] if note.id in scored else settings.note_floor
            scored[note.id] = (relevance + _EXACT_BONUS * rarity, note)
    return list(scored.values())


def _nearest(tx: Transaction, scope: Scope, vector: Vector, wanted: int) -> list[tuple[StoredNote, float]]:
    """Return up to `wanted` remembered facts nearest to `vector`, except replaced and "open_thread" ones."""
    for limit in (wanted, 4 * wanted, 16 * wanted):
        near = tx.search(StoredNote, vector, scope.recalls, limit)
        live = [pair for pair in near if not pair[0].replaced_by and pair[0].kind != "open_thread"]
        if len(near) < limit or 2 * len(live) >= wanted:
            break
    return live[:wanted]
