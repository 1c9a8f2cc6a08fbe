"""The keywords of a text, for matching without a model. Stored vectors depend on every detail here."""

import re
from collections import Counter
from functools import lru_cache
from itertools import pairwise
from math import sqrt

from taskmem._core.text.languages import GRAMMAR, content_words
from taskmem._core.text.words import UNSPACED, runs, words

_STEM_CHARS = 5

# Korean has spaces, but joins its nouns into compounds as the unspaced scripts do.
_RUN = re.compile(f"[{UNSPACED}\uac00-\ud7af]")
_EDGE = re.compile("(?<=[a-z])(?=[\uac00-\ud7af])")
_AROUND_ROOT = re.compile("^(?:[وبفك]?ال|لل|ו?ה)(?=..)|[اأإآويیىةءئؤוי]")
_KATAKANA = re.compile("[ァ-ー]+")
_CAMEL = re.compile("[A-Z](?<=[a-z][a-z].)(?=[a-z])")


@lru_cache(maxsize=2048)
def keywords(text: str) -> frozenset[str]:
    """Return the stems of a text's subject words. Scripts without spaces give characters and pairs."""
    found = subject_words(text)
    if "".join(found).isascii():
        return frozenset(map(_stem, found))
    return frozenset().union(*(characters(word) or [_stem(word)] for word in found))


@lru_cache(maxsize=1024)
def term_counts(text: str) -> Counter[str]:
    """Count a text's stems, or its pairs of characters. The result is cached, so don't change it."""
    terms = (term for word in runs(text) for term in characters(word) or [_stem(word)])
    return Counter(term for term in terms if len(term) > 1)


def subject_words(text: str) -> set[str]:
    """Return a text's words without numbers and words such as "the". Names such as `getOrder` are split."""
    kept = content_words(_CAMEL.sub(lambda capital: " " + capital[0], text))
    if (joined := " ".join(kept)).isascii():
        return kept
    parts = GRAMMAR.sub(" ", _EDGE.sub(" ", joined)).split()
    return {word for word in parts if len(word) > 1 or _RUN.match(word)}


def characters(word: str) -> list[str]:
    """Return the characters, and their pairs, of text in a script without spaces. Other words give []."""
    if not _RUN.match(word):
        return []
    single = list(word) if word >= "\u3000" else words(word)  # The lower scripts have vowel signs.
    pairs = list(map("".join, pairwise(single)))
    # One Han character or Korean syllable has a meaning, but one Thai or kana letter has none.
    return [*pairs, *(each for each in single if each >= "\u3400" or not pairs)]


def fragments(text: str) -> dict[str, float]:
    """Return short pieces of a text's words with their weights, for hashing what an embedder cannot read."""
    weights: dict[str, float] = {}
    for word in _KATAKANA.sub(r" \g<0> ", " ".join(subject_words(text) or runs(text))).split():
        pieces = characters(word)
        # A loanword in katakana is one word however long, and counts as a Han word of two characters does.
        size = 3 if _KATAKANA.fullmatch(word) else len(pieces) or 1
        pieces = pieces or _pieces(word)
        share = min(1.0, size / len(pieces)) ** 0.5
        for piece in pieces:
            weights[piece] = max(share, weights.get(piece, 0.0))
    return weights


def overlap(first: frozenset[str], second: frozenset[str]) -> float:
    """The cosine of two sets of words: 0 for none in common, 1 for the same."""
    shared = len(first & second)
    return shared / sqrt(len(first) * len(second)) if shared else 0.0


@lru_cache(maxsize=16_384)
def _stem(word: str) -> str:
    return word.removesuffix("s")[:_STEM_CHARS]


def _pieces(word: str) -> list[str]:
    """Return pieces of a word that survive inflection: of its start, or in Arabic and Hebrew of its root."""
    if "\u05d0" <= word < "\u0700":
        root = _AROUND_ROOT.sub("", word) or word
        return [root[start : start + 2] for start in range(max(len(root) - 1, 1))]
    start = "<" + word[: _STEM_CHARS + 1]
    return [start[at : at + 3] for at in range(max(len(start) - 2, 1))]
