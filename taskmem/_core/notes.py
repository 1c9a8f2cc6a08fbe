"""Stores notes, and finds those that a situation calls for."""

import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from numbers import Real
from typing import Any, get_args

from taskmem._core.credit import is_retired, may_change, usefulness
from taskmem._core.errors import InputError, NotFoundError
from taskmem._core.history import safe
from taskmem._core.policy import Policy
from taskmem._core.protocols import Vector
from taskmem._core.records import NoteKind, Provenance
from taskmem._core.scope import Scope
from taskmem._core.similarity import Candidate, match
from taskmem._core.situation import Situation
from taskmem._core.stored import StoredKeyword, StoredNote
from taskmem._core.text import digest, make_id
from taskmem._core.transaction import Transaction

MAX_NOTE_CHARS = 10_000

_STANDING = ""
"""The keyword of pinned notes and open threads. Its record also shows that a scope has notes at all."""
_TOKEN = re.compile(r"[A-Za-z0-9]+(?:[-_./][A-Za-z0-9]+)*")
_CODE_LIKE = re.compile(r"\d|_|\w\w[./]\w\w|[a-z][A-Z]|[A-Z]{4}")
_WORD = re.compile(r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]+(?:['’.]\w+)*[+#]*")
_FILLER = {"a", "an", "the", "please", "kindly", "that", "just", "really", "very", "also", "的", "了", "请"}
_MOST_KEYWORDS = 64
_NOTES_A_KEYWORD = 50
_EXACT_BONUS = 0.5
_IMPORTANCE_WEIGHT = 0.1
# A preference applies more widely than its wording: "be brief" resembles no question.
_PREFERENCE_FLOOR = 0.6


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
    words = essential_words(text)
    identity = ("thread", provenance.source or "") if kind == "open_thread" else ("words", *words)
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


def essential_words(text: str) -> list[str]:
    """What is left of a text without its case, punctuation and courtesies."""
    return [word for word in _WORD.findall(text.casefold()) if word not in _FILLER] or [text]


def keep_note(
    tx: Transaction, scope: Scope, note: StoredNote, vector: Vector, replaces: Sequence[str]
) -> StoredNote:
    """Store a note, merged with the one that it repeats, and retire those that it replaces."""
    older = tx.get(StoredNote, [name for name in replaces if name.startswith("n")])
    if unknown := [name for name in replaces if name not in older or not may_change(scope, older[name])]:
        raise NotFoundError(f"This view has no note {unknown[0]!r} to replace. Nothing was stored.")
    if known := tx.one(StoredNote, note.id):
        note = replace(note, created=known.created, trials=known.trials, wins=known.wins)
        if known.id not in older:
            note = replace(note, pinned=note.pinned or known.pinned)
            note = replace(note, importance=max(note.importance, known.importance))
    tx.put(note, vector)
    for name in older.keys() - {note.id}:
        tx.put(replace(older[name], replaced_by=note.id))
        index_note(tx, older[name], present=False)
    index_note(tx, note, present=True)
    return note


def index_note(tx: Transaction, note: StoredNote, *, present: bool) -> None:
    """Enter a note under its exact keywords, or take it out."""
    standing = _keyword_row(note.scope.key, _STANDING)
    rows = [standing, *(_keyword_row(note.scope.key, word) for word in exact_keywords(note.text))]
    known = tx.get(StoredKeyword, rows)
    for row in rows:
        entry = known.get(row) or StoredKeyword(id=row, scope=note.scope)
        listed = present and (row != standing or note.pinned or note.kind == "open_thread")
        notes = (*(other for other in entry.notes if other != note.id), *([note.id] if listed else []))
        if row == standing:
            tx.put(replace(entry, notes=_without_old_threads(tx, notes)))
        elif notes:
            tx.put(replace(entry, notes=notes[-_NOTES_A_KEYWORD:]))
        else:
            tx.delete(StoredKeyword, [row])


def exact_keywords(text: str) -> list[str]:
    """Order numbers, paths and names from code: what an embedder blurs."""
    found = (token for token in _TOKEN.findall(text) if len(token) > 3 and _CODE_LIKE.search(token))
    return list(dict.fromkeys(token.casefold() for token in found))[:_MOST_KEYWORDS]


def has_notes(tx: Transaction, scope: Scope) -> bool:
    return bool(tx.get(StoredKeyword, [_keyword_row(key, _STANDING) for key in scope.recalls]))


def find_notes(
    tx: Transaction, scope: Scope, query: Situation, vector: Vector | None, mentioned: str, policy: Policy
) -> list[StoredNote]:
    """Pinned notes, the newest open thread, then the rest by relevance, or by importance with no query."""
    standing = list(_indexed(tx, scope, [_STANDING]))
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
    near = tx.search(StoredNote, vector, scope.recalls, settings.candidates)
    matches = match(query, [Candidate(note.situation, nearness) for note, nearness in near], settings)
    scored = {
        note.id: (found.relevance, note)
        for (note, _), found in zip(near, matches, strict=True)
        if found.relevance >= settings.note_floor * (_PREFERENCE_FLOOR if note.kind == "preference" else 1)
    }
    words = exact_keywords(mentioned)
    exact = {note.id: (note, set(exact_keywords(note.text))) for note in _indexed(tx, scope, words)}
    holders = {word: sum(word in held for _, held in exact.values()) for word in words}
    for note, held in exact.values():
        if rarity := sum(1 / holders[word] for word in held.intersection(words)):
            relevance = scored[note.id][0] if note.id in scored else settings.note_floor
            scored[note.id] = (relevance + _EXACT_BONUS * rarity, note)
    return list(scored.values())


def _indexed(tx: Transaction, scope: Scope, words: Sequence[str]) -> Iterable[StoredNote]:
    entries = tx.get(StoredKeyword, [_keyword_row(key, word) for key in scope.recalls for word in words])
    return tx.get(StoredNote, [name for entry in entries.values() for name in entry.notes]).values()


def _without_old_threads(tx: Transaction, names: Sequence[str]) -> tuple[str, ...]:
    """Only the newest thread is served, and every recall reads this list, so it keeps a few."""
    notes = tx.get(StoredNote, names)
    stale = set([name for name, note in notes.items() if not note.pinned][:-4])
    return tuple(name for name in notes if name not in stale)


def _keyword_row(scope_key: str, word: str) -> str:
    return "k" + digest(scope_key, word)
