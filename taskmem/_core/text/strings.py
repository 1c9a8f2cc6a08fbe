"""Small, widely used operations on strings: cleaning, shortening, hashing and counting tokens."""

import base64
import hashlib
import re
import string
from collections.abc import Sequence

from taskmem._core.errors import InputError
from taskmem._core.text.words import foreign_script

ID_PATTERN = r"[snr][a-z2-7]{12}"
"""The id of a step, a note or a rule."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def clean(text: str) -> str:
    """Replace NUL and lone surrogates with U+FFFD, so that the text can be encoded and tokenised."""
    text = text.replace("\0", "\ufffd")
    if not text.isascii() and _SURROGATE.search(text):
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def printable(text: str) -> str:
    """Spell out control characters, so that printing the text cannot steer a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def clip(text: str, limit: int) -> str:
    """Shorten a text to `limit` characters, replacing its middle with a notice of how much was left out.

    If the limit leaves little room for the notice, the end is replaced with "…" instead.
    """
    if len(text) <= limit:
        return text
    room = limit - len(f" [... {len(text)} characters clipped ...] ")
    if room < 80:
        return text[: max(limit - 1, 0)] + "…"[:limit]
    end = room // 4
    return f"{text[: room - end]} [... {len(text) - room} characters clipped ...] {text[-end:]}"


def digest(*parts: str) -> str:
    """A 120-bit hash of the parts, in lower-case base 32. Stored ids depend on it."""
    state = hashlib.blake2b(digest_size=15)
    for part in parts:
        data = part.encode("utf-8", "surrogatepass")
        state.update(b"%d:%b" % (len(data), data))
    return base64.b32encode(state.digest()).decode().lower()


def make_id(prefix: str, *parts: str) -> str:
    """Return an id short enough to cite in a prompt: a letter such as "r" for a rule, then a 60-bit hash."""
    return prefix + digest(*parts)[:12]


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 run" or "1,200 runs"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def check_texts(texts: Sequence[str]) -> None:
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise InputError("embed takes a list of strings.")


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
