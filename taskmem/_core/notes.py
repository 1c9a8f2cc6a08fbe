"""Stores notes, and finds those that a situation calls for."""

import re
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from numbers import Real
from typing import Any, get_args

from taskmem._core.credit import is_retired, may_change, usefulness
from taskmem._core.errors import InputError, NotFoundError
from taskmem._core.history import safe
from taskmem._core.note_index import exact_matches, index_note, standing_notes
from taskmem._core.policy import Policy
from taskmem._core.protocols import Vector
from taskmem._core.records import NoteKind, Provenance
from taskmem._core.scope import Scope
from taskmem._core.similarity import Candidate, match
from taskmem._core.situation import Situation
from taskmem._core.stored import StoredNote
from taskmem._core.text import make_id
from taskmem._core.transaction import Transaction
from taskmem._core.wording import statement

MAX_NOTE_CHARS = 10_000

_NUMBER = re.compile(r"\d+")
_EXACT_BONUS = 0.5
_TELLING = 1 / 10
"""A keyword that more notes than ten share, such as a year, does not call for any one of them."""
_IMPORTANCE_WEIGHT = 0.1
# A preference applies more widely than its wording: "be brief" resembles no question.
_PREFERENCE_FLOOR = 0.5


def new_note(
    scope: Scope, text: Any, kind: Any, pinned: bool, importance: Any, provenance: Provenance | None
) -> StoredNote:
    """Check a note. Its id comes from its words, or for an open thread from its source."""
    if not isinstance(text, str) or not text.strip() or len(text) > MAX_NOTE_CHARS:
        raise InputError(f"A note must be text of 1 to {MAX_NOTE_CHARS:,} characters. Split a longer one.")
    kind = re.sub("[ -]", "_", kind) if isinstance(kind, str) else kind
    if kind not in get_args(NoteKind):
        raise InputError(f"kind must be one of {', '.join(get_args(NoteKind))}; not {kind!r}.")
    if not isinstance(importance, Real) or not 0 <= float(importance) <= 1:
        raise InputError(f"importance must be a number from 0 to 1, not {importance!r}.")
    if not isinstance(provenance, Provenance | None):
        raise InputError("provenance must be a Provenance(source=..., tool=..., branch=...).")
    given = asdict(provenance or Provenance())
    provenance = Provenance(**{name: safe(str(value)) for name, value in given.items() if value is not None})
    text = safe(text).strip()
    if kind == "preference" and scope.user:
        scope = Scope(scope.user)
    thread = provenance.source if kind == "open_thread" else None
    identity = ("thread", thread) if thread else ("words", statement(text))
    now = time.time()
    return StoredNote(
        id=make_id("n", scope.key, *identity),
        scope=scope,
        created=now,
        updated=now,
        text=text,
        kind=kind,
        pinned=bool(pinned),
        importance=float(importance),
        provenance=provenance,
    )


def keep_note(
    tx: Transaction, scope: Scope, note: StoredNote, vector: Vector, replaces: Sequence[str], policy: Policy
) -> StoredNote:
    """Store a note, merged with the one that it repeats, and retire those that it replaces."""
    older = tx.get(StoredNote, [name for name in replaces if name.startswith("n")])
    if unknown := [name for name in replaces if name not in older or not may_change(scope, older[name])]:
        raise NotFoundError(f"This view has no note {unknown[0]!r} to replace. Nothing was stored.")
    if known := tx.one(StoredNote, note.id):
        index_note(tx, known, present=False)
        note = replace(note, created=known.created)
        if not is_retired(known, policy.manage):  # Saying it again gives a retired note another chance.
            note = replace(note, trials=known.trials, wins=known.wins)
        if known.id not in older:
            kind = known.kind if note.kind == "fact" else note.kind  # "fact" is what a caller gets unasked.
            note = replace(note, kind=kind, pinned=note.pinned or known.pinned)
            note = replace(note, importance=max(note.importance, known.importance))
    tx.put(note, vector)
    for name in older.keys() - {note.id}:
        tx.put(replace(older[name], replaced_by=note.id))
        index_note(tx, older[name], present=False)
    index_note(tx, note, present=True)
    return note


def find_notes(
    tx: Transaction, scope: Scope, query: Situation, vector: Vector | None, mentioned: str, policy: Policy
) -> list[StoredNote]:
    """Pinned notes, the newest open thread, then the rest by relevance, or by importance with no query."""
    standing = standing_notes(tx, scope)
    pinned = sorted(
        (note for note in standing if note.pinned), key=lambda note: (-note.importance, note.created)
    )
    threads = sorted((note for note in standing if not note.pinned), key=lambda note: -note.updated)[:1]
    if vector is None:
        scored = [(0.1 * (n.kind == "preference"), n) for n in tx.all(StoredNote, {"scope": scope.recalls})]
    else:
        scored = _relevant(tx, scope, query, vector, mentioned, policy)

    def merit(pair: tuple[float, StoredNote]) -> tuple[float, float]:
        score, note = pair
        bonus = _IMPORTANCE_WEIGHT * note.importance + policy.retrieve.usefulness_weight * usefulness(note)
        return score + bonus, note.updated

    rest = [
        note
        for _, note in sorted(scored, key=merit, reverse=True)
        if not (
            note.pinned or note.replaced_by or note.kind == "open_thread" or is_retired(note, policy.manage)
        )
    ]
    return [*pinned, *threads, *rest[: policy.retrieve.max_notes]]


def _relevant(
    tx: Transaction, scope: Scope, query: Situation, vector: Vector, mentioned: str, policy: Policy
) -> list[tuple[float, StoredNote]]:
    settings = policy.retrieve
    near = _nearest(tx, scope, vector, settings.candidates)
    matches = match(query, [Candidate(note.situation, nearness) for note, nearness in near], settings)
    scored = {
        note.id: (found.relevance, note)
        for (note, _), found in zip(near, matches, strict=True)
        if found.relevance >= settings.note_floor * (_PREFERENCE_FLOOR if note.kind == "preference" else 1)
    }
    exact = exact_matches(tx, scope, mentioned)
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
    """Replaced notes and old threads stay in the index, where they could crowd out those still served."""
    for limit in (wanted, 4 * wanted, 16 * wanted):
        near = tx.search(StoredNote, vector, scope.recalls, limit)
        live = [pair for pair in near if not pair[0].replaced_by and pair[0].kind != "open_thread"]
        if len(near) < limit or 2 * len(live) >= wanted:
            break
    return live[:wanted]
