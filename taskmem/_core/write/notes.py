"""Checks and stores notes: the facts and preferences that `remember` is given."""

import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from numbers import Real
from typing import Any

from taskmem._core.errors import InputError, NotFoundError
from taskmem._core.model.protocols import Vector
from taskmem._core.model.records import Provenance, note_kind
from taskmem._core.model.scope import Scope
from taskmem._core.storage.lookup import may_change
from taskmem._core.storage.note_index import index_note
from taskmem._core.storage.schema import StoredNote
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.note_identity import note_id, statement
from taskmem._core.text.redact import safe
from taskmem._core.text.strings import make_id

MAX_NOTE_CHARS = 10_000


def new_note(
    scope: Scope,
    text: Any,
    kind: Any = None,
    pinned: bool | None = None,
    importance: Any = None,
    provenance: Provenance | None = None,
    older: Sequence[StoredNote] = (),
) -> StoredNote:
    """Check the arguments of `remember`, and return a note (a fact or preference) ready to store.

    `kind`, `pinned` and `importance` default to those of `older`, the notes being replaced.
    """
    if not isinstance(text, str) or not text.strip() or len(text) > MAX_NOTE_CHARS:
        raise InputError(f"A note must be text of 1 to {MAX_NOTE_CHARS:,} characters. Split a longer one.")
    kind = (older[0].kind if older else "fact") if kind is None else kind
    pinned = any(note.pinned for note in older) if pinned is None else pinned
    importance = max((note.importance for note in older), default=0.5) if importance is None else importance
    if scope.is_root and len(owners := {note.scope for note in older}) == 1:
        (scope,) = owners  # The root corrects a user's note for that user, not for everyone.
    kind = note_kind(kind)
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
    now = time.time()
    return StoredNote(
        id=note_id(scope.key, text, thread),
        scope=scope,
        created=now,
        updated=now,
        text=text,
        kind=kind,
        pinned=bool(pinned),
        importance=float(importance),
        provenance=provenance,
    )


def as_repeat(tx: Transaction, note: StoredNote, vector: Vector) -> StoredNote:
    """Return a new note (a remembered fact) with the id of any stored note that says the same.

    The two then merge. If a note that says something else has the new note's id, a fresh id is made.
    """
    known, stated = tx.one(StoredNote, note.id), statement(note.text)
    if note.kind == "open_thread" or (known and statement(known.text) == stated):
        return note
    for other, _ in tx.search(StoredNote, vector, [note.scope.key], 5):
        if other.kind != "open_thread" and statement(other.text) == stated:
            return replace(note, id=other.id)
    return replace(note, id=make_id("n", note.id, stated)) if known else note


def keep_note(
    tx: Transaction, scope: Scope, note: StoredNote, vector: Vector, replaces: Sequence[str]
) -> StoredNote:
    """Store a note, merged with any stored note of the same id, and mark those in `replaces` as replaced."""
    older = tx.get(StoredNote, [name for name in replaces if name.startswith("n")])
    if unknown := [name for name in replaces if name not in older or not may_change(scope, older[name])]:
        raise NotFoundError(f"This view has no note {unknown[0]!r} to replace. Nothing was stored.")
    if known := tx.one(StoredNote, note.id):
        index_note(tx, known, present=False)
        is_repeat = note.is_extracted and not known.is_extracted  # It must not go with that conversation.
        note = replace(note, created=known.created, provenance=(known if is_repeat else note).provenance)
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
