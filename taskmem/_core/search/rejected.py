"""Knows rejected advice again: as the same rule, in other words, or as a step that advises the same."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from taskmem._core.model.scope import Scope
from taskmem._core.search.why import Stop
from taskmem._core.storage.database import Database
from taskmem._core.storage.gist import advice_in, gist_of, is_same
from taskmem._core.storage.rows import USES
from taskmem._core.storage.schema import StoredRule, StoredStep, situation_of_text
from taskmem._core.storage.transaction import Transaction
from taskmem._core.storage.vectors import content_cosine
from taskmem._core.text.keywords import keywords, overlap, subject_words
from taskmem._core.text.words import NEGATION, words

_WORTH_EMBEDDING = 0.35
_SAME_MEANING = 0.8
_SAME_DESPITE_MORE = 0.9
_FEW_WORDS = 2
# Two rules on one situation are alike as wholes, whatever they advise. The words that differ tell more.
_SYNONYMS, _ONE_SYNONYM = 0.4, 0.58
_FILLER = keywords("always ask call give go get must offer request should use want when whenever")
_REFUSAL = re.compile(r"\b(?:skip|ignor|refus|den[yi]|declin|stop)", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"<[a-z_]{1,40}>")
_AMOUNT_DIGITS = 3


class Rejections:
    """The rejections that hold in one view. `compare` must have seen a text for its wording to count."""

    def __init__(self) -> None:
        self.rules: list[StoredRule] = []
        self.approved: list[StoredRule] = []
        """These are served in place of their earlier wordings."""
        self.spared: set[str] = set()
        self._close: dict[str, StoredRule] = {}

    def load(self, tx: Transaction, scope: Scope) -> None:
        reviewed = list(tx.all(StoredRule, {"holds_in": scope.recalls}))
        self.rules = [rule for rule in reviewed if rule.status == "rejected"]
        self.approved = [rule for rule in reviewed if rule.status == "approved"]

    def stop_step(self, step: StoredStep) -> Stop | None:
        if not self.rules:
            return None
        gist = gist_of(step)
        same = (r for r in self.rules if step.id in _about(r) or any(is_same(gist, g) for g in r.gists))
        return _stop(next(same, None) or self._close.get(advice_in(step)))

    def spares(self, tx: Transaction, step: StoredStep) -> bool:
        """Whether a step that may not be quoted still carries other rules than the rejected one."""
        about = [rule for rule in self.rules if step.id in _about(rule)]
        if about and not any(rule.quoted for rule in about):
            own = (
                r
                for r in tx.all(StoredRule, {USES: [step.id]})
                if step.id in r.source_ids and not r.episode_id
            )
            if any(rule.status == "learned" for rule in own):
                self.spared.add(step.id)
        return step.id in self.spared

    def stop_rule(self, rule: StoredRule) -> Stop | None:
        """A person's approval outranks any likeness."""
        if rule.status != "learned":
            return Stop("status", "It was rejected.") if rule.status == "rejected" else None
        of_quote = (r for r in self.rules if r.quoted and set(rule.source_ids) == set(_about(r)))
        return _stop(next(of_quote, None) or self._close.get(rule.text))

    async def compare(self, db: Database, texts: Iterable[str]) -> None:
        """Find which of the texts are close rewordings. Only those that share enough words are embedded."""
        pairs = [
            (text, wording, rule)
            for text in (dict.fromkeys(filter(None, texts)) if self.rules else ())
            for rule in self.rules
            for wording in (rule.text, *rule.earlier)
            if overlap(keywords(text), keywords(wording)) >= _WORTH_EMBEDDING and _agree(text, wording)
        ]
        for (text, wording, rule), whole in zip(
            pairs, await _cosines(db, [p[:2] for p in pairs]), strict=True
        ):
            if text not in self._close and await _is_rewording(db, text, wording, whole):
                self._close[text] = rule


async def _is_rewording(db: Database, one: str, other: str, cosine: float) -> bool:
    ours, theirs = _own(one, other), _own(other, one)
    if cosine < _SAME_MEANING:
        return not (ours or theirs)
    if not (ours and theirs):
        return len(ours or theirs) <= _FEW_WORDS or cosine >= _SAME_DESPITE_MORE
    (apart,) = await _cosines(db, [(" ".join(ours), " ".join(theirs))])
    return apart >= (_ONE_SYNONYM if len(ours) == len(theirs) == 1 else _SYNONYMS)


def _about(rule: StoredRule) -> Sequence[str]:
    """A quote's further sources are only what came next."""
    return rule.source_ids[:1] if rule.quoted else rule.source_ids


def _stop(rule: StoredRule | None) -> Stop | None:
    return Stop("status", f"It gives the advice that was rejected as {rule.id}.") if rule else None


def _agree(one: str, other: str) -> bool:
    """Whether both forbid or neither does, and neither has a name or an amount in place of the other's."""
    (we_forbid, ours), (they_forbid, theirs) = _deciding(one), _deciding(other)
    return we_forbid == they_forbid and (ours <= theirs or theirs <= ours)


@lru_cache(maxsize=4096)
def _deciding(text: str) -> tuple[bool, frozenset[str]]:
    named = (word for word in words(_PLACEHOLDER.sub("", text)) if not word.isalpha())
    exact = frozenset(word for word in named if sum(map(str.isdigit, word)) <= _AMOUNT_DIGITS)
    return bool(NEGATION.search(text) or _REFUSAL.search(text)), exact


def _own(text: str, other: str) -> list[str]:
    """The telling words that the other text lacks."""
    shared = keywords(other) | _FILLER
    return sorted(word for word in subject_words(_PLACEHOLDER.sub("", text)) if keywords(word) - shared)


async def _cosines(db: Database, pairs: Sequence[tuple[str, ...]]) -> list[float]:
    ours = await db.vectors([situation_of_text(pair[0]) for pair in pairs], query=True)
    theirs = await db.vectors([situation_of_text(pair[1]) for pair in pairs])
    return [content_cosine(float(one @ other), (), ()) for one, other in zip(ours, theirs, strict=True)]
