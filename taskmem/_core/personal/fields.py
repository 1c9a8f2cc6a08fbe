"""Finds personal values in structured text, by the name of a field and by the fields beside it."""

import ast
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from taskmem._core.personal.prose import DATE, Found, is_identifier, is_name
from taskmem._core.personal.vocabulary import GIVEN_NAMES, NOT_NAMES, PEOPLE, PUBLIC

_DEEPEST = 40
_LONGEST_VALUE = 200
_KEY_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_PLURAL = re.compile(r"(?<=ss)es$|(?<=\w\w[^su])s$|(?<=^id)s$")
_NAME_PARTS = "|".join(("first|last|middle|full|given|family|sur|nick|maiden|legal|f|l", *sorted(PEOPLE)))
_THREE_DIGITS = r"(?:\D*+\d){3}"
# For each kind of value: how the name of its field ends, and how the value must begin.
_KINDS = {
    kind: (re.compile(rf"(?:^|_)(?:{field})(?:_?\d)?$"), re.compile(rf"\A(?:{value})"))
    for kind, field, value in (
        ("user_id", "user_?name|login|handle", r"(?!root$|postgres$)\S{3,}$"),
        ("email", "e_?mail(?:_address)?|邮箱", r"[^\s@]*@\S*$"),
        ("phone", "(?:(?:tele)?phone|mobile|cell|tel|fax)(?:_(?:number|no))?|电话|手机号?", _THREE_DIGITS),
        ("birth_date", "dob|birth_?(?:date|day)|date_of_birth|born|生日|出生日期", DATE),
        ("name", rf"(?:{_NAME_PARTS})_?name|姓名", r"(?![Yy]our )[^\d_]+$"),
        ("zip", "zip(?:_?code)?|post(?:al)?_?code|邮编", r"(?:[^\d.]*+\d){2}[^.]*$"),
        (
            "address",
            "address|addr|street(?:_name)?|address_line|apartment|home|residence|地址",
            r".*[^ -~]|(?=.*[A-Z\d]).* ",
        ),
        ("last_digits", "last_?(?:four|4)(?:_digits)?", _THREE_DIGITS),
        ("id_number", "ssn|passport|iban|licen[cs]e_plate|身份证号?", _THREE_DIGITS),
    )
}
_ID_KEY = re.compile(r"(?:^|_)(?:id|number|no|num|ref|reference|code)$|号$")
_PAIR = re.compile(
    r"""(?<![\w-])([^\W\d][\w-]{0,40}+)"""
    r"""(?:["']? ?[:=] ?(?:"([^"\n]{1,200}+)"|'([^'\n]{1,200}+)'|(\d{4,20}+)[,}])"""
    r"|>([^<\n]{1,200}+)</)"
)
_LINE = re.compile(
    r"(?:^|(?<=[,;|.] ))[-*\d. \t]{0,12}+([^\W\d][\w ]{0,30}+)\*{0,2}[:：]\*{0,2} {0,20}+([^\n,;|:]{1,200}+)",
    re.M,
)
_DATE_BEFORE_2010 = re.compile(rf"(?=.*(?:19\d\d|200\d)){DATE}")
_THING = re.compile(r"price|product|sku|item|version|url|path|rating")
_EMAIL_OR_PHONE = re.compile(r"[\w.+-]{1,64}@[\w-]{1,63}\.[\w.]{2,63}|\+\d[\d ().-]{8,20}")
_ASIAN_NAME = re.compile(r"[一-鿿가-힣]{2,4}")
_ADDRESS_OR_PLATE = re.compile(
    rf"(?!{DATE})(?=.{{0,80}}\d)(?=.{{0,80}}[A-Z][^\W\d])[\w.,/-]{{1,30}}(?: [\w.,/-]{{1,30}}){{1,9}}"
)
_CODE_SIGN = re.compile(r"[()\[\]{}=<>\\]|^0x")


class _Key(NamedTuple):
    """What a field's name implies: a personal value such as "email", an id, a person, or public data."""

    name: str
    kind: str
    is_id: bool
    is_person: bool
    is_public: bool


def in_fields(text: str, *, is_call: bool = False) -> Iterator[Found]:
    """Yield the personal values in JSON, `name: value` pairs or a table. `is_call` marks tool arguments."""
    top = _key("")
    if (data := _parsed(text.strip())) is not None:
        yield from _walk(data, top, is_call)
    elif is_identifier(text) and text.strip("0123456789abcdef"):  # Not a count or a hash.
        yield Found(text, "id")
    else:
        pairs = (*_PAIR.findall(text), *_LINE.findall(text))
        yield from _record([(_key(key), "".join(value).strip(" .*")) for key, *value in pairs], top)
        yield from _walk(list(_table_rows(text)), top)


def _parsed(text: str) -> Any:
    """Return the value of JSON, or of a dict as Python prints it. Return None for other text."""
    try:
        if text.startswith(("{'", "[{'")):
            return json.loads(json.dumps(ast.literal_eval(text)))
        return json.loads(text) if text.startswith(("{", "[")) else None
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _table_rows(text: str) -> Iterator[dict[str, str]]:
    head, *lines = text.strip().split("\n")
    mark = max("|\t,", key=head.count)
    names = [name.strip(' "') for name in head.split(mark)]
    for cells in (line.split(mark) for line in lines) if any(_key(name).kind for name in names) else ():
        if len(cells) == len(names):
            yield {name: cell.strip(' "\r') for name, cell in zip(names, cells, strict=True)}


def _walk(
    data: Any, parent: _Key, is_call: bool = False, inside: bool = False, depth: int = 0
) -> Iterator[Found]:
    """Yield the personal values at any depth of a dict or list, which is the value of the field `parent`.

    `is_call` says that the data is a tool call's arguments, and `inside` that it is within data on a person.
    """
    scalars: list[tuple[_Key, str]] = []
    nested: list[tuple[_Key, Any]] = []
    for name, value in data.items() if isinstance(data, dict) else ((None, each) for each in data):
        if is_keyed_by_id := name is not None and is_identifier(name):
            scalars.append((parent, name))
        key = parent if name is None or is_keyed_by_id else _key(name, parent.name)
        if isinstance(value, dict | list):
            nested.append((key, value))
        elif type(value) is str or (type(value) is int and (key.kind or key.is_id)):
            scalars.append((key, str(value).strip()))
    found = list(_record(scalars, parent, is_call, inside))
    yield from found
    inside = inside or any(not each.if_said for each in found) or any(key.kind for key, _ in nested)
    for key, value in nested if depth < _DEEPEST else ():
        yield from _walk(value, key, is_call, inside, depth + 1)


def _record(
    pairs: list[tuple[_Key, str]], parent: _Key, is_call: bool = False, inside: bool = False
) -> Iterator[Found]:
    """Yield the personal values among one JSON object's fields, given as (name, value) `pairs`.

    Fields such as `dob` are known by name. In other fields, a name, id or old date is personal if the object
    describes a person, or if the user said that value or a name found in the object.
    """
    pairs = [(key, value) for key, value in pairs if 1 < len(value) <= _LONGEST_VALUE]
    kinds = [_kind(key, value) for key, value in pairs]
    yield from (Found(value, kind) for (_, value), kind in zip(pairs, kinds, strict=True) if kind)
    if parent.kind == "address" or "zip" in kinds or "address" in kinds:
        yield from (Found(value, "city") for key, value in pairs if key.name.endswith(("city", "town")))

    is_thing = parent.is_public or any(_THING.search(key.name) for key, _ in pairs)
    is_person = parent.is_person or any(kind in _KINDS for kind in kinds)
    is_person = is_person or any(_EMAIL_OR_PHONE.fullmatch(value) for _, value in pairs)
    inside = inside or is_person or any(kinds)
    rest = [pair for pair, kind in zip(pairs, kinds, strict=True) if not (kind or pair[0].is_public)]
    names = [(key, value) for key, value in rest if is_name(value) or _ASIAN_NAME.fullmatch(value)]
    maybe = [f"{one} {other}" for (_, one), (_, other) in pairwise(names) if " " not in one + other]
    for key, value in names:
        is_common, is_full = value.split()[0].lower() in GIVEN_NAMES, " " in value
        is_title = key.name == "name" and not is_thing
        is_sure = is_full and ((is_common and (is_call or inside or is_title)) or (is_title and any(kinds)))
        if key.is_person or is_sure or (is_person and (is_title or is_common or is_full)):
            yield Found(value, "name")
            is_person = is_person or (is_sure and not key.is_person)
        elif is_common or (is_title and not value.isascii()) or (is_full and not (is_thing or is_call)):
            maybe.append(value)
        elif is_full and is_call:
            yield Found(value, key.name or "name", value)
    yield from (Found(name, "name", name) for name in maybe)

    has_ids = any(key is parent and is_identifier(value) for key, value in pairs)
    for key, value in rest:
        if is_identifier(value) or (has_ids and key is parent and value.isupper() and value.isalnum()):
            yield from (
                Found(value, _id_kind(key), said) for said in ([""] if inside else [value, *maybe[:2]])
            )
        elif (is_date := _DATE_BEFORE_2010.fullmatch(value)) or _ADDRESS_OR_PLATE.fullmatch(value):
            kind = "birth_date" if is_date else key.name or "id"
            yield from (Found(value, kind, said) for said in ([""] if is_person else maybe[:2]))


def _kind(key: _Key, value: str) -> str:
    """Return the kind of personal value, such as "email", that a field's name and value imply, or ""."""
    if value.lower() in NOT_NAMES or (key.kind != "phone" and _CODE_SIGN.search(value)):
        return ""
    if key.kind:
        is_sentence = key.kind == "name" and value.count(" ") > 4
        return key.kind if _KINDS[key.kind][1].match(value) and not is_sentence else ""
    if not key.is_id or key.is_public:
        return ""
    is_booking_code = len(value) > 4 and value.isalpha() and value.isupper() and not key.name.endswith("code")
    is_handle = key.is_person and len(value) > 2 and " " not in value and not value.isdigit()
    return _id_kind(key) if is_booking_code or is_handle or is_identifier(value, labelled=True) else ""


def _id_kind(key: _Key) -> str:
    return key.name if key.is_id else f"{key.name}_id".lstrip("_")


@lru_cache(maxsize=4096)
def _key(name: str, parent: str = "") -> _Key:
    """Classify a field by its name and its `parent` field's: `id` within `order` is an order id."""
    words = [word.lower() for word in _KEY_WORD.findall(name[:60])] or [""]
    words[-1] = _PLURAL.sub("", words[-1])
    own = "_".join(words)
    is_id = bool(_ID_KEY.search(own))
    about = words[-2] if len(words) > 1 and (is_id or words[-1] == "name") else words[-1]
    kind = next((kind for kind, (field, _) in _KINDS.items() if field.search(own)), "")
    if parent == "name" and own in ("first", "last", "given", "family"):
        kind = "name"
    if own == "id":
        own = parent if _ID_KEY.search(parent) else f"{parent}_id".lstrip("_")
    return _Key(own, kind, is_id, about in PEOPLE, about in PUBLIC and "payment" not in words)
