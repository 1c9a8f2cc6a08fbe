"""Carries out `remember`: stores a fact, but refuses a pinned one that the advice has no room for."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from taskmem._core.advice.block import pack
from taskmem._core.errors import InputError
from taskmem._core.model.records import Note
from taskmem._core.model.scope import Scope
from taskmem._core.storage.lookup import may_change
from taskmem._core.storage.note_index import pinned_beside
from taskmem._core.storage.public import public_note
from taskmem._core.storage.schema import StoredNote
from taskmem._core.storage.transaction import Transaction
from taskmem._core.write.notes import as_repeat, keep_note, new_note
from taskmem._service.parts import Parts

_KEPT_FREE = 50
"""Tokens of the budget that pinned notes leave, so that a request still gets its best match."""
_LINE_TOKENS = 12
"""About what a line takes beside its text."""


async def remember(parts: Parts, scope: Scope, text: Any, replaces: Sequence[str], **given: Any) -> Note:
    """Store a fact or preference as a note, replacing the notes whose ids are in `replaces`."""
    names = [name for name in replaces if name.startswith("n")]
    older = (await parts.db.read(lambda tx: tx.get(StoredNote, names))).values() if names else []
    given_note = new_note(scope, text, **given, older=[one for one in older if may_change(scope, one)])
    (vector,) = await parts.db.vectors([given_note.situation])

    def write(tx: Transaction) -> StoredNote:
        note = as_repeat(tx, given_note, vector)
        if note.pinned:
            others = [one for one in pinned_beside(tx, note.scope) if one.id not in (note.id, *replaces)]
            _check_room(parts, _fullest_view(parts, note, others))
        return keep_note(tx, scope, note, vector, replaces)

    return public_note(await parts.db.write(write))


def _fullest_view(parts: Parts, note: StoredNote, others: Sequence[StoredNote]) -> list[StoredNote]:
    """Return the largest set of pinned facts, including `note`, that any one recall would have to serve."""
    sizes = Counter[Scope]()
    for one in (note, *others):
        sizes[one.scope] += parts.count_tokens(one.text) + _LINE_TOKENS
    user = next((scope.user for scope, _ in sizes.most_common() if scope.user and not scope.project), None)
    project = next((s.project for s, _ in sizes.most_common() if s.project and not s.user), None)
    own = note.scope
    views = (Scope(own.user or s.user or user, own.project or s.project or project) for s in sizes)
    fullest = max(views, key=lambda view: sum(sizes[scope] for scope in view.wider))
    return [note, *(one for one in others if one.scope in fullest.wider)]


def _check_room(parts: Parts, pinned: Sequence[StoredNote]) -> None:
    settings = parts.policy.retrieve
    budget = min(filter(None, (settings.budget, settings.first_budget)), default=0)
    notes = [public_note(note) for note in pinned]
    block = pack([], notes, budget=10**9, count=parts.count_tokens, zh=parts.zh)
    if notes[0] not in block.notes:
        raise InputError("This note reads as an attempt to override the prompt, so it is never served.")
    if block.tokens > (room := max(budget - _KEPT_FREE, 0)):
        raise InputError(
            f"This note was not stored: with it, {len(notes)} pinned notes would take {block.tokens:,} "
            f"tokens of every recall, and retrieve.budget={budget:,} has {room:,} for them. Store it "
            "unpinned, shorten or forget a pinned note, or raise the budget."
        )
