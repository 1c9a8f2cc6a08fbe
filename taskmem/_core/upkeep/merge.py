"""Which records are duplicates, and the one record that replaces them."""

import re
from collections.abc import Sequence
from dataclasses import replace

from taskmem._core.model.messages import render
from taskmem._core.model.situation import observation_of
from taskmem._core.storage.note_index import index_note
from taskmem._core.storage.schema import EPISODES_A_STEP, VERDICTS_A_STEP, StoredNote, StoredStep
from taskmem._core.storage.standing import judged_at, went_well
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.keywords import keywords
from taskmem._core.text.note_identity import essential_words, statement
from taskmem._core.text.strings import digest
from taskmem._core.text.words import NEGATION

_LAST_STOP = re.compile(r"(?<=\w)[.!。！]$")
_OPERATOR = re.compile(r"[<>=*/%$€£¥]|!=|-(?=\d)")


def likeness(item: StoredStep | StoredNote, merge: str) -> str:
    """A key that duplicates share; empty for an item that is never merged.

    A key, unlike comparing pairs, takes linear time in a large store.
    """
    if merge == "off":
        return ""
    if isinstance(item, StoredNote):
        # A note has no second copy, so only those that state the very same are merged.
        if item.pinned or item.replaced_by or item.kind == "open_thread":
            return ""
        return digest(item.scope.key, item.kind, statement(item.text))
    context = item.context
    texts = [context.task, context.request, context.previous, observation_of(context, item.lead)]
    done = [render(message) for message in (item.action, *item.results)]
    if merge == "same":  # One sign or capital can be all that tells a right command from a wrong one.
        return digest(item.scope.namespace, repr(context.trail), *map(_words, texts), *map(_sentence, done))
    # Look-alikes that were judged differently both stay: what little differs is the lesson.
    return digest(item.scope.namespace, repr(context.trail), repr(went_well(item)), *map(_gist, texts + done))


def merge_steps(tx: Transaction, survivor: StoredStep, others: Sequence[StoredStep]) -> None:
    """Give `survivor` every verdict and outcome of its duplicates."""
    group = [*others, survivor]
    verdicts = dict.fromkeys(judgement for step in group for judgement in step.verdicts)
    ended = [name for step in sorted(group, key=judged_at) for name in step.outcomes][-EPISODES_A_STEP:]
    latest = [name for step in group for name in step.episodes][-EPISODES_A_STEP:]
    merged = replace(
        survivor,
        verdicts=tuple(sorted(verdicts, key=lambda judgement: judgement.at))[-VERDICTS_A_STEP:],
        episodes=tuple(dict.fromkeys((*ended, *latest))),
    )
    tx.put(merged)


def merge_notes(tx: Transaction, survivor: StoredNote, others: Sequence[StoredNote]) -> None:
    merged = replace(survivor, importance=max(note.importance for note in (survivor, *others)))
    tx.put(merged)
    index_note(tx, merged, present=True)


def _sentence(text: str) -> str:
    """The text without its first capital and its last full stop."""
    text = _LAST_STOP.sub("", text.strip())
    return text[:1].lower() + text[1:]


def _words(text: str) -> str:
    return " ".join([*essential_words(text), *_OPERATOR.findall(text)])


def _gist(text: str) -> str:
    words = sorted(keywords.__wrapped__(text))  # Whole results would fill the cache that recall relies on.
    return " ".join([*words, "!" * len(NEGATION.findall(text))]) if words else _words(text)
