"""The words of a text, for matching that needs no model and works without spaces between words."""

import re
import sys
import unicodedata
from functools import lru_cache
from itertools import pairwise
from math import sqrt

_STEM_CHARS = 5

# Han, kana, Hangul, Thai, Lao, Myanmar and Khmer: scripts in which spaces do not isolate words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_RUN = re.compile(f"[{_UNSPACED}]+")
# Indic vowel signs are not letters to `\w`, and would cut their words into single characters.
_WORD = re.compile(r"(?:[^\W\d_]|[\u0900-\u0963\u0970-\u0dff]){2,}")
_ASCII_WORD = re.compile("[a-z]{2,}")
_CAMEL = re.compile("(?<=[a-z]{2})(?=[A-Z][a-z])")
_LITERAL = re.compile(r"(?<![a-z0-9])[a-z0-9]++(?:[-:.@/][a-z0-9]++)++|[0-9]+")
_SHAPE = str.maketrans("abcdefghijklmnopqrstuvwxyz0123456789", "a" * 26 + "0" * 10)
_REPEAT = re.compile(r"(?<=a)a+|(?<=0)0+")

_FILLER_WORDS = frozenset(
    re.findall(
        r"\w+",
        """an the and or but if of to in on at by for with from as is are was were be been am do does
        did have has had it its this that these those me my we our you your he she they them their his
        her can could would should will not no so than then there here about into also just please""",
    )
)
_FILLER_CHARS = re.compile("[的了是在我你您他她它们这那吗呢吧啊呀么怎什请个一有和就也都还很要想能会可以好不没为]")


@lru_cache(maxsize=2048)
def keywords(text: str) -> frozenset[str]:
    """A text's words, cut to crude stems. Unspaced scripts give characters and pairs of them."""
    found: set[str] = set()
    text = _CAMEL.sub(" ", text)
    if text.isascii():
        words = _ASCII_WORD.findall(text.lower())
    else:
        text = unicodedata.normalize("NFKC", text).casefold()
        for run in _RUN.findall(_FILLER_CHARS.sub(" ", text)):
            found.update(run, map("".join, pairwise(run)))
        words = _WORD.findall(_RUN.sub(" ", text))
    found.update([sys.intern(word.removesuffix("s")[:_STEM_CHARS]) for word in set(words) - _FILLER_WORDS])
    return frozenset(found)


def shapes(text: str) -> frozenset[str]:
    """The kinds of literal in a text: any date is "0-0-0" and any plain e-mail address "a@a.a"."""
    literals = " ".join(_LITERAL.findall(text.lower()))
    return frozenset(_REPEAT.sub("", literals.translate(_SHAPE)).split())


def unspaced(words: frozenset[str]) -> frozenset[str]:
    """Those of the keywords that come from a script without spaces."""
    return frozenset([word for word in words if not word.isascii() and _RUN.match(word)])


def overlap(first: frozenset[str], second: frozenset[str]) -> float:
    """The cosine of two sets of words: 0 for none in common, 1 for the same."""
    shared = len(first & second)
    return shared / sqrt(len(first) * len(second)) if shared else 0.0
