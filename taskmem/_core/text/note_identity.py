"""Tells when two notes (remembered facts) are rewordings of each other, so that they get the same id.

Embeddings cannot tell: "tabs over spaces" is nearer to "spaces over tabs" than to most true rewordings. So
only changes that are known to keep the meaning are undone, and every other word and its place must agree.
"""

import re
import unicodedata
from functools import lru_cache

from taskmem._core.text.strings import make_id
from taskmem._core.text.words import words

_FILLER = {"a", "an", "the", "please", "kindly", "that", "just", "really", "very", "also", "的", "了", "请"}
_CODE = re.compile(r"`([\w~.-]{0,200}+[/_][\w~./-]{1,200}+|[\w-]{1,200}+\.[\w.]{1,40}+)`")
_QUOTED = re.compile(r"""(?<!\w)(?:'[^']{1,200}+'(?!\w)|"[^"]{1,200}+"|`[^`]{1,200}+`|“[^”]{1,200}+”)""")
_LAST_STOP = re.compile(r"(?<=[\w)`'\"”])[.!。！]$")
_FRONTED = re.compile(
    r"((?:first|usually|(?:on|in|at|for|when|if|before|after|during|by)\b[^,.;]{1,80})), ?([^,.;]+)"
)
_REWRITES = [
    (re.compile(rf"(?<!\S)(?:{pattern})(?!\S)"), plain)
    for pattern, plain in (
        (r"^(?:please|kindly),?|(?:the|an?|please)(?= [^\W\d]{2})|please$", ""),
        (r"I('\w+)?", r"i\1"),
        (r"can't|cannot", "can not"),
        (r"won't", "will not"),
        (r"(\w+)n't", r"\1 not"),
        (r"(i|we|you|they)'(?:m|re)", r"\1 is"),
        (r"^(?:remember|note|keep in mind|fyi)(?: that)?(?= (?:i|we|my|our|user) )", ""),
        (r"^user's", "my"),
        (r"^user|me", "i"),
        (r"^(?:our|my) team", "we"),
        (r"am|are", "is"),
        (r"has", "have"),
        (r"(?:do|does) not", "not"),
        (r"(?:rather than|instead of)", "over"),
        (r"(prefers? \S+) to", r"\1 over"),
        (r"^i (?:wants?|would like) you to|^(?:make sure|be sure|remember) to|^you (?:should|must)", ""),
        (r"^always", ""),
        (r"^i (?:likes?|prefers?|favou?rs?)|^prefers?", "i prefer"),
        (r"requires?|needs?", "need"),
        (r"(?:have|need) to", "must"),
        (r"(?<=\S )(?:to be|must be) (running|installed|set)", r"\1"),
        (r"every (\w+day)|on (\w+day)s", r"on \1\2"),
        (r"reply|replies|responses?|responds?|answers", "answer"),
        (r"brief|concise", "short"),
        (r"^(i|we) (\w+[^\Ws])s", r"\1 \2"),
        (r"^(?:用户|我)(?:更喜欢|比较喜欢|喜欢|偏好|偏爱)(?:使(?=用))?(\S*)", r"我喜欢\1"),
        (r"^用户(\S+)", r"我\1"),
        (r"^请?(?:不要|别)(\S+)", r"别\1"),
    )
]


def essential_words(text: str) -> list[str]:
    """Return a text's words in lower case, without fillers such as "please" and "the"."""
    return [word for word in words(text) if word not in _FILLER] or [text]


def note_id(scope_key: str, text: str, thread: str | None = None) -> str:
    """Return a remembered fact's id: a hash of its owner (`scope_key`) and text, ignoring small rewordings.

    For unfinished work, `thread` names the conversation, and is hashed in place of the text.
    """
    return make_id("n", scope_key, *(("thread", thread) if thread else ("words", statement(text))))


def says_the_same(one: str, other: str) -> bool:
    return one == other or statement(one) == statement(other)


@lru_cache(maxsize=4096)
def statement(text: str) -> str:
    """Return a form of the text that its rewordings share: "User likes tea." gives "i prefer tea"."""
    plain = _CODE.sub(r"\1", unicodedata.normalize("NFC", text).replace("’", "'"))
    plain = _QUOTED.sub(lambda quoted: quoted[0].replace(" ", "␣"), plain)
    plain = _LAST_STOP.sub("", " ".join(plain.split())).replace(", please", " please")
    if plain[1:2].islower() or plain[1:2] in " '":
        plain = plain[:1].lower() + plain[1:]
    if fronted := _FRONTED.fullmatch(plain):
        plain = f"{fronted[2]} {fronted[1]}"
    for pattern, rewritten in _REWRITES:
        plain = " ".join(pattern.sub(rewritten, plain).split())
    return plain or text
