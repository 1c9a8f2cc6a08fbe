"""The personal values of a conversation, and text with placeholders in their place."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import NamedTuple, TypeAlias

from taskmem._core.personal.fields import Field, in_fields
from taskmem._core.personal.prose import DATE, by_shape, in_prose
from taskmem._core.personal.vocabulary import ALSO_WORDS, GIVEN_NAMES, NOT_NAMES
from taskmem._core.runtime.memo import Memo

Values: TypeAlias = Mapping[str, str]
"""Each value in lower case, with the kind that its placeholder names."""

_LONG_NUMBER = re.compile(r"\d{5,}")
_DATE = re.compile(rf"(?<!\w){DATE}")
_SEARCHED_DIRECTLY = 20_000_000
_WORD = re.compile(r"[a-z0-9]+")
_LETTERS = re.compile(r"[a-z]{2,}")
_YEAR = re.compile(r"\d{4}")
_AMOUNT_GOES_ON = re.compile(r"[.,:-]\d")
_IS_KEY = re.compile(r"""\\?["']\s?:""")
_CUT = re.compile(
    r"(?<![\w@.#-])[\w@.#-]{0,80}+(…$| \[\.\.\. \d+ characters clipped \.\.\.\] )[\w@.#-]{0,80}"
)


class Said(NamedTuple):
    """A text, and its role: that of its message, "call" for a call's arguments, or "comment"."""

    role: str
    text: str
    is_answer: bool = False
    """The user was asked for a name or a number."""


_FOUND: Memo[Said, tuple[Field, ...]] = Memo(16_000_000)


def values_in(texts: Iterable[Said], given: Callable[[], str] = str) -> dict[str, str]:
    """`given` makes all that the user has said, in lower case."""
    values, said = dict[str, str](), cache(given)
    for text in texts:
        if (fields := _FOUND.get(text)) is None:
            fields = _FOUND.put(text, tuple(_fields(text)), 1000 + len(text.text))
        for value, kind, if_given in fields:
            if values.get(value, "id") == "id" and not (if_given and not holds(said(), if_given)):
                values[value] = kind
    return values


def masked(
    text: str,
    values: Values,
    is_held: Callable[[str], bool] = lambda _: False,
    label: Callable[[str, str], str] = lambda _, kind: kind,
) -> str:
    """The text with a placeholder for each value, other than those that its reader holds already.

    `label` is given a value in lower case and its kind, and returns the name for its placeholder.
    """
    if not (values and text):
        return text
    spans = []
    for value, found in _occurrences(folded(text), values):
        kind = values[value]
        places = [at for at in found if _is_value(text, at, value, kind)]
        if places and not is_held(value):
            spans += [(at, at + len(value), kind) for at in places]
    if years := {year: v for v, kind in values.items() if kind == "birth_date" for year in _YEAR.findall(v)}:
        for date in _DATE.finditer(text) if any(year in text for year in years) else ():
            if any(year in date[0] and not is_held(value) for year, value in years.items()):
                spans.append((*date.span(), "birth_date"))
    parts, done, last = [], 0, ""
    for start, end, kind in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= done and not (kind == last == "name" and text[done:start] == " "):
            parts += [text[done:start], f"<{label(folded(text[start:end]), kind)}>"]
            last = kind
        done = max(done, end)
    text = "".join([*parts, text[done:]])
    return _CUT.sub(r"\1", text) if text[-1] == "…" or "clipped ...]" in text else text  # Half of a value.


def folded(text: str) -> str:
    """Lower case, letter for letter, with spaces for JSON's escaped line breaks."""
    return text.replace("İ", "i").replace("\\n", "  ").replace("\\t", "  ").lower()


def holds(lower: str, value: str) -> bool:
    return value in lower and next(_places(lower, value), None) is not None


def _fields(said: Said) -> Iterator[Field]:
    role, text, is_answer = said
    found = [Field(*pair) for pair in by_shape(text)]
    if role in ("call", "tool") or ":" in text:
        fields = in_fields(text, is_call=role == "call")
        found += fields if role in ("call", "tool") else (each for each in fields if not each.if_given)
    if role not in ("call", "tool") or text.lstrip()[:1] not in ("{", "["):
        found += [Field(*pair) for pair in in_prose(role, text, is_answer)]
    for value, kind, condition in dict.fromkeys(found):
        if_given = folded(condition)
        forms = [form for form in _forms(folded(value), kind) if len(form) > 1]
        escaped = (json.dumps(s)[1:-1].lower() for f in forms if not f.isascii() for s in (f, f.title()))
        yield from (Field(form, kind, if_given) for form in (*forms, *escaped))
        words = _LETTERS.findall(value.lower().partition("@")[0]) if kind.endswith(("email", "id")) else []
        if len(words) in (2, 3) and words[0] in GIVEN_NAMES:  # ann.smith@ and ann_smith_12 give a name away.
            yield from (Field(word, "name", if_given) for word in words if word not in NOT_NAMES)


def _forms(value: str, kind: str) -> Iterator[str]:
    """A value, and the parts and spellings by which it recurs."""
    yield value
    if kind == "name":
        yield from (word for word in value.replace(",", " ").split() if word not in NOT_NAMES)
    elif kind == "address":
        yield from (part.strip() for part in value.split(",") if len(part.strip()) > 3)
    elif kind == "phone":
        yield re.sub(r"\D", "", value)
    elif kind not in ("email", "birth_date"):
        yield value.lstrip("#")
        yield from _LONG_NUMBER.findall(value)


def _occurrences(lower: str, values: Values) -> Iterator[tuple[str, Iterable[int]]]:
    """Where each value stands. For a long text with many values, an index of its words keeps that linear."""
    if len(values) * len(lower) < _SEARCHED_DIRECTLY:
        yield from ((value, _places(lower, value)) for value in values if value in lower)
        return
    index = defaultdict(list)
    for word in _WORD.finditer(lower):
        index[word[0]].append(word.start())
    for value in values:
        words = list(_WORD.finditer(value)) if value.isascii() and "\\" not in value else []
        if rarest := min(words, key=lambda word: len(index.get(word[0], ())), default=None):
            starts = (at - rarest.start() for at in index.get(rarest[0], ()))
            yield value, [at for at in starts if at >= 0 and lower.startswith(value, at)]
        else:
            yield value, _places(lower, value)


def _places(lower: str, value: str) -> Iterator[int]:
    """Where the value stands as a whole word. Scripts without spaces have no such bounds."""

    def joins(one: str, other: str) -> bool:
        return one.isalnum() and other.isalnum() and max(one, other) < "\u0e00"

    at = lower.find(value)
    while at >= 0:
        before, after = lower[max(at - 1, 0) : at], lower[at + len(value) : at + len(value) + 1]
        if not (joins(value[-1], after) or joins(before, value[0])):
            yield at
        at = lower.find(value, at + len(value))


def _is_value(text: str, at: int, value: str, kind: str) -> bool:
    """False for an amount, a path, a field's name or an ordinary word that only reads the same."""
    before, end = text[max(at - 1, 0) : at], at + len(value)
    if value.isdigit():
        return before not in ("$", "€", "£", "¥") and not (
            _AMOUNT_GOES_ON.match(text, end) or (before == "." and text[at - 2 : at - 1].isdigit())
        )
    if kind not in ("name", "city", "user_id") or not value.isalpha():
        return True
    if before in ("/", "\\") or text[end : end + 1] in ("/", "("):
        return False
    is_typed_so = text[at].isupper() or value not in ALSO_WORDS or before == text[end : end + 1] == '"'
    return is_typed_so and not (value in ALSO_WORDS and _IS_KEY.match(text, end))
