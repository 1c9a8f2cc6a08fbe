"""Finds notes (remembered facts) by an exact keyword such as an order number, or as always to be shown."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from unicodedata import normalize

from taskmem._core.model.scope import Scope
from taskmem._core.storage.schema import StoredKeyword, StoredNote, owner_tag
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.strings import digest

_STANDING = ""
"""The keyword under which pinned notes and open threads are listed.

Its record exists in any scope that has notes.
"""
_TOKEN = re.compile(r"[A-Za-z0-9]+(?:[-_./][A-Za-z0-9]+)*")
_CODE_LIKE = re.compile(r"\d|_|\w\w[./]\w\w|[a-z][A-Z]|[A-Z]{4}")
_PARTS = [re.compile(pattern) for pattern in (r"[^/]+", r"[^/.]+", r"\d{4,}")]
_MOST_KEYWORDS = 64
_NOTES_A_KEYWORD = 50


def index_note(tx: Transaction, note: StoredNote, *, present: bool) -> None:
    """Add a note to the keyword index or, if `present` is False, remove it from the index."""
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
    """Return the words in a text that must match exactly, such as order numbers and paths."""
    tokens = [token for token in _TOKEN.findall(normalize("NFKC", text)) if _CODE_LIKE.search(token)]
    parts = (part for token in tokens for pattern in _PARTS for part in pattern.findall(token))
    found = (word.casefold() for word in (*tokens, *parts) if len(word) > 3 and _CODE_LIKE.search(word))
    return list(dict.fromkeys(found))[:_MOST_KEYWORDS]


def exact_matches(tx: Transaction, scope: Scope, text: str) -> list[tuple[StoredNote, float]]:
    """Return the notes that share an exact keyword with the text, each with a score.

    A keyword is worth 1, divided among the notes that have it.
    """
    words = exact_keywords(text)
    shared = [
        (note, set(exact_keywords(note.text)).intersection(words)) for note in _indexed(tx, scope, words)
    ]
    holders = Counter(word for _, held in shared for word in held)
    return [(note, sum(1 / holders[word] for word in held)) for note, held in shared if held]


def standing_notes(tx: Transaction, scope: Scope) -> list[StoredNote]:
    """Return the notes (remembered facts) shown for every request: pinned ones, and recent open tasks."""
    return [note for note in _indexed(tx, scope, [_STANDING]) if not note.replaced_by]


def pinned_beside(tx: Transaction, scope: Scope) -> list[StoredNote]:
    """Return the pinned notes that could be put into the same prompt as a note of this user or project."""
    owners = {"owner": [owner_tag(scope.user), owner_tag(None)]} if scope.user else {}
    return [
        note
        for note in tx.all(StoredNote, {"pinned": ["1"], **owners})
        if not note.replaced_by and (not scope.project or note.scope.project in (None, scope.project))
    ]


def has_notes(tx: Transaction, scope: Scope) -> bool:
    return bool(tx.get(StoredKeyword, standing_rows(scope)))


def standing_rows(scope: Scope) -> list[str]:
    return [_keyword_row(key, _STANDING) for key in scope.recalls]


def _indexed(tx: Transaction, scope: Scope, words: Sequence[str]) -> Iterable[StoredNote]:
    entries = tx.get(StoredKeyword, [_keyword_row(key, word) for key in scope.recalls for word in words])
    return tx.get(StoredNote, [name for entry in entries.values() for name in entry.notes]).values()


def _without_old_threads(tx: Transaction, names: Sequence[str]) -> tuple[str, ...]:
    """Return these note ids with all the pinned notes, but only the four newest of the others."""
    notes = tx.get(StoredNote, names)
    stale = set([name for name, note in notes.items() if not note.pinned][:-4])
    return tuple(name for name in notes if name not in stale)


def _keyword_row(scope_key: str, word: str) -> str:
    return "k" + digest(scope_key, word)
