"""A token count that needs no vocabulary and errs on the high side.

Each byte is replaced by its class, and patterns of classes are counted, all at the speed of C. The
weights were fitted as an upper bound on GPT-2 and SmolLM2, then rounded. Those two have small
vocabularies, so most current models make fewer tokens of the same text.
"""

import re
import string

from taskmem._core.text.languages import foreign_script


def _classes(other: str, **members: str) -> bytes:
    by_byte = {ord(member): name for name, group in members.items() for member in group}
    return "".join(by_byte.get(byte, other) for byte in range(256)).encode()


_SHAPES = _classes(
    "n",
    a=string.ascii_lowercase,
    A=string.ascii_uppercase,
    p=string.punctuation,
    _=" ",
    d=string.digits,
    H="\xe4\xe5\xe6\xe7\xe8\xe9",  # The first of a Chinese character's three bytes.
)
_SOUNDS = _classes("_", r="jqxzJQXZ", e="eE", u="uU", c="hlnrstHLNRST", k="bcdfgkmpvwBCDFGKMPVW")

# In hundredths of a token. Every byte costs one token unless it is a letter or a space.
_BY_SHAPE = (
    (b"a", -98),
    (b"A", -98),
    (b"_", -100),
    (b"H", -45),
    # A word starts, and takes a single space with it.
    (b"_a", 97),
    (b"_A", 100),
    (b"pa", 135),
    (b"pA", 90),
    (b"na", 150),
    (b"nA", 150),
    (b"da", 135),
    (b"dA", 40),
    (b"aA", 100),
    (b"AA", 65),
    (b"a" * 12, 480),
    # Spaces that join no word.
    (b"__", 200),
    (b"_d", 100),
    (b"_n", 50),
    (b"_H", 50),
)
# Rare letters and heaps of consonants tell an id or a name from a word in the vocabulary.
_BY_SOUND = ((b"r", 230), (b"er", -170), (b"ru", -170), (b"kk", 70), (b"ccc", 35), (b"ck", 32), (b"kc", 12))
# Even small vocabularies have the common letters of these scripts, at less than a token a byte.
_BY_SCRIPT = ((re.compile("[а-яά-ώא-תء-ي]+"), -50), (re.compile("[\u0900-\u097fก-๛ぁ-ヿ]+"), -75))
# The words of other languages look like English ones here, but are not in the vocabulary.
_FOREIGN_BYTE = 48
_SAMPLE_CHARS = 240


def estimate_tokens(text: str) -> int:
    """Estimate how many tokens the text has, erring a little on the high side."""
    if not text:
        return 0
    data = b" " + text.encode("utf-8", "surrogatepass")
    shapes, sounds = data.translate(_SHAPES), data.translate(_SOUNDS)
    hundredths = 100 * len(data)
    hundredths += sum(weight * shapes.count(pattern) for pattern, weight in _BY_SHAPE)
    hundredths += sum(weight * sounds.count(pattern) for pattern, weight in _BY_SOUND)
    if not text.isascii():
        hundredths += sum(weight * sum(map(len, letters.findall(text))) for letters, weight in _BY_SCRIPT)
    middle = max(0, len(text) - _SAMPLE_CHARS) // 2
    if foreign_script.__wrapped__(text[middle : middle + _SAMPLE_CHARS]) == ("LATIN", 1):
        hundredths = max(hundredths, _FOREIGN_BYTE * len(data))
    return hundredths // 100 + 1
