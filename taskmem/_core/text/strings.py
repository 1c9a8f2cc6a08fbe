"""Small operations on text that every stage shares."""

import base64
import hashlib
import re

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
    """Shorten a text to `limit` characters by replacing its middle with a mark that counts what was cut."""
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
    """An id short enough to cite in a prompt: a letter for the kind, then 60 bits of hash."""
    return prefix + digest(*parts)[:12]


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 run" or "1,200 runs"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
