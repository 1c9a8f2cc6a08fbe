"""Finds personal values in running text, by their shape or by the words that introduce them."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from taskmem._core.personal.vocabulary import ALSO_WORDS, GIVEN_NAMES, NOT_NAMES, PEOPLE, SHARED_MAILBOXES

_WORD = r"[A-ZÀ-ÖØ-ÞĀ-ŽА-Я](?:['’][A-Z])?[^\W\d_]{1,24}+(?:-[^\W\d_]{2,24}+)?(?!\w)"
_NAME = rf"{_WORD}(?: (?:[A-Z]\.? |(?:van|von|de|der|da|del|bin|al) ){{0,2}}{_WORD}){{0,2}}"
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}\.?"
DATE = (
    rf"(?:\d{{4}}[-/.年]\d\d?[-/.月]\d\d?日?|\d\d?[-/.]\d\d?[-/.](?:\d{{4}}|\d\d)"
    rf"|(?i:{_MONTH} \d\d?(?:st|nd|rd|th)?,? \d{{4}}|\d\d?(?:st|nd|rd|th)?(?: of)? {_MONTH},? \d{{4}}))"
)
_IS = r"""(?i:[\s:=*"'`(：]|\b(?:is|was|are|to|be|should|it's|its)\b|是|为){0,8}+"""
_POSTCODE = r"(?:\d{5}(?:-\d{4})?|[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}|[A-Z]\d[A-Z] \d[A-Z]\d)\b"
_STREET = (
    rf"\d{{1,5}}[A-Za-z]? (?:(?:(?:{_WORD}|\d{{1,3}}(?:st|nd|rd|th)|[NSEW]\.?) ){{1,3}}"
    r"(?:Street|St|Avenue|Ave|Road|Rd|Lane|Ln|Drive|Dr|Boulevard|Blvd|Court|Ct|Way|Place|Terrace|Square|Close"
    r"|Crescent|Parkway|Highway|Circle|Gardens|Grove|Mews|Row|Trail|Plaza|Quay)"
    rf"|(?!the |an? )[a-z]{{3,20}} (?:street|avenue|road|boulevard)|[Rr]ue (?:de |du |la ){{0,2}}{_WORD})\b"
)
_EMAIL = re.compile(r"(?<![\w.+%-])([\w.+%-]{1,64}+)@[A-Za-z0-9-]{1,63}+(?:\.[A-Za-z0-9-]{1,63}+){1,5}", re.A)
_ADDRESS = re.compile(
    rf"(?=\d)(?<![\w.$-])(?P<address>{_STREET})"
    r"(?:\.?,? (?P<address_>(?:Suite|Apt\.?|Apartment|Unit|Flat) #?\w{1,6}))?"
    rf"(?:(?:\.?,| in) (?P<city>{_WORD}(?: {_WORD})?))?"
    rf"(?:,? [A-Z]{{2,3}}\b){{0,2}}(?:,? (?P<zip>{_POSTCODE}))?"
)
_NUMBER_LAST = re.compile(
    r"\b(?P<address>(?:[A-ZÄÖÜ][a-zäöüß-]{2,24}(?:stra(?:ß|ss)e|str\.|weg|platz|gasse|straat|gatan)"
    rf"|(?:Calle|Avenida|Rua) {_WORD}(?: {_WORD})?,?) \d{{1,4}}[a-z]?)\b"
)
_NUMBERS = re.compile(
    r"(?=[\d(+A-Z])(?<![A-Za-z0-9_.+/#-])(?:"
    r"(?P<id_number>\d{3}-\d\d-\d{4}|\d{6}(?:19|20)\d{9}[\dX])"
    r"|(?P<account_number>[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){3,7}(?: ?\d{1,3})?)"
    r"|(?P<phone>\+\d(?:[ ().-]{0,2}\d){8,14}|(?!\(?8(?:00|88|77|66))(?:\(\d{3}\) ?|\d{3}[.-])\d{3}[.-]\d{4}"
    r"|0\d{2,4}[ -]\d{3,4}[ -]?\d{3,4}|1[3-9]\d{9})"
    r")(?![A-Za-z0-9_]|[.-]\d)"
)
_THINGS = (
    "account|application|booking|card|case|certificate|claim|client|confirmation|contract|customer|employee"
    "|insurance|invoice|licen[cs]e|loyalty|member(?:ship)?|order|parcel|passport|patient|payment|plate|policy"
    "|prescription|record|reference|reservation|serial|shipment|student|subscription|ticket|tracking|user"
)
_TOKEN = r"#?(?=[A-Za-z_-]{0,40}\d)[A-Za-z0-9][A-Za-z0-9_-]{3,60}+(?![.,:/]\d|[/(])"
_LETTER_CODE = r"[A-Z]{6}\b(?! [A-Z]{2})"
_LABELLED = re.compile(
    rf"(?<![A-Za-z_])(?:(?i:born(?: on)?|birth(?: ?da(?:y|te))?|dob|生日|出生(?:日期|于)?)"
    rf"\)?{_IS}(?P<birth_date>{DATE})"
    rf"|(?i:zip(?: ?code)?|post(?:al)? ?code|邮编){_IS}(?P<zip>{_POSTCODE}|\d{{4,6}})"
    rf"|(?i:(?:tele)?phone(?: number)?|mobile|cell|(?:call|reach|text) me (?:at|on)|电话|手机号?){_IS}"
    r"(?P<phone>[+(]?\d(?:[ ().-]{0,2}\d){6,14})"
    rf"|(?i:end(?:ing|s) (?:in|with)|last (?:four|4)(?: digits)?|尾号){_IS}(?P<last_digits>\d{{4,8}})(?!\d)"
    rf"|(?i:(?P<thing>{_THINGS})s?(?: (?:id|number|no\.?|code|ref(?:erence)?))?"
    rf"|my id|(?:订单|单|账|卡)号){_IS}"
    rf"(?:_(?=\d{{5}}))?(?P<id>{_TOKEN}|{_LETTER_CODE})"
    rf"|(?i:my (?:\w{{3,10}} )?address|I live (?:at|on)){_IS}"
    r"(?P<address>(?=[^\n,.@]{0,40}\d)[^\n,.;!?@]{5,60}+)(?!@)"
    r"|(?:地址|住在|寄到|送到)[是为：: ]{0,2}(?P<address_>[一-鿿]{2,30}+\d[一-鿿\d-]{0,20}))"
)
_INTRODUCED = re.compile(
    rf"(?i:\b(?:my|his|her|their|user's|customer's|the) (?:(?:full|first|last) ?|sur)name"
    r"|\b(?:my|his|her|user's|customer's) name)"
    rf"(?:['’]s| is|:)\s{{1,3}}(?:({_NAME})|([a-z]{{2,20}}(?: [a-z]{{2,20}})?)\b)"
    rf"|\b(?:M(?:rs?|s|iss|x)|Dr|Prof)\.? ({_NAME})"
    rf"|(?i:\b(?:call me|under the name|on behalf of|(?:talking|speaking) (?:to|with)|je m'appelle"
    r"|me llamo|ich hei(?:ß|ss)e|mein name ist|my (?:wife|husband|partner|son|daughter|mother|father"
    rf"|mom|dad|sister|brother|friend|colleague|boss),?)|(?:regards|sincerely),) ?\s({_NAME})"
    r"|(?:我叫|我的名字[是叫]|姓名[是：:] ?)([一-鿿]{2,3})"
    r"|我是([王李张刘陈杨黄赵吴周徐孙马朱胡郭何林罗高][一-鿿]{1,2})\b"
    rf"|(?:^|(?<=[,.!] ))({_WORD} {_WORD}) (?:here|speaking)[,.!]"
    rf"|\b(?:[Ii]ch bin|[Jj]e suis|[Ss]oy) ({_WORD} {_WORD})"
)
_SELF = re.compile(rf"\b(?:I(?: am|['’]m) |[Tt]his is (?={_NAME},? (?:from|here|calling|speaking)))({_NAME})")
_DESCRIBES = re.compile(r"(?:ing|ed|ian|can|ish|ese)$")
_GREETED = re.compile(
    rf"\b(?:Hi|Hello|Hey|Dear|Thanks|Thank you|[Ww]elcome(?: back)?|Sorry|Goodbye),? ({_NAME})(?=[,.!]|$)"
)
_NAMES = re.compile(rf"(?<!\w){_WORD}(?: {_WORD}){{0,5}}")
_WHOLE_NAME = re.compile(_NAME)
_TOKENS = re.compile(rf"(?<![\w$€£./-]){_TOKEN}")
_NOT_AN_ID = re.compile(rf"{DATE}(?:[T ].*)?|\d{{4}}-(?:\d\d|Q\d|\d{{4}})|\d+[A-Za-z]{{1,3}}|\d+0000?")
_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]{1,200}`", re.DOTALL)
_ASKS = re.compile(
    r"\byour (?:\w{2,12} ){0,2}(?:name|id|number|zip|postcode)\b|\bthe \w{2,12} id\b", re.IGNORECASE
)
_HAS_LETTER_CODE = re.compile(r"^(?i:reservation|booking|confirmation|reference).{0,40}[A-Z]{6}$")
_NOT_ALONE = ALSO_WORDS | {"san", "santa", "saint", "st", "lake"}
_DIGIT = re.compile(r"\d")


class Found(NamedTuple):
    """A personal value and its kind, such as "email".

    If `if_said` is not empty, the value counts as personal only if the user's messages contain that text.
    """

    value: str
    kind: str
    if_said: str = ""


def by_shape(text: str) -> Iterator[Found]:
    """Yield the values that are personal whoever wrote them, such as email and street addresses."""
    for found in _EMAIL.finditer(text) if "@" in text else ():
        is_host = text[found.end() : found.end() + 2] in (":/", ":~") or text.endswith("//", 0, found.start())
        if found[0][-2:].isalpha() and not is_host and found[1].lower() not in SHARED_MAILBOXES:
            yield Found(found[0], "email")
    for pattern in (_ADDRESS, _NUMBERS, _NUMBER_LAST) if _DIGIT.search(text) else ():
        for found in pattern.finditer(text):
            yield from _groups(found)


def in_prose(role: str, text: str, is_answer: bool) -> Iterator[Found]:
    """Yield the personal values that a message from `role` introduces with wording such as "my zip is".

    `is_answer` says that the user was just asked for a name or a number, so the reply needs no such wording.
    A name that only the agent or a critic mentions, such as a book's author, is not treated as personal.
    """
    text = _CODE.sub("\n", text) if "`" in text else text
    for found in _LABELLED.finditer(text) if role != "system" else ():
        if not found["id"]:
            yield from _groups(found)
        elif is_identifier(found["id"], labelled=True) or (
            role == "user" and _HAS_LETTER_CODE.search(found[0])
        ):
            yield Found(found["id"], f"{(found['thing'] or '').lower()}_id".lstrip("_"))
    if role == "assistant":
        yield from _names(_GREETED.findall(text))
    elif role in ("user", "system"):
        yield from _names("".join(groups) for groups in _INTRODUCED.findall(text))
    if role == "user":
        yield from _names(name for name in _SELF.findall(text) if " " in name or not _DESCRIBES.search(name))
        for words in map(str.split, _NAMES.findall(text)):
            first = next((at for at, word in enumerate(words) if word.lower() in GIVEN_NAMES), len(words))
            if words[first + 1 :] or (words[first:] and words[0].lower() not in _NOT_ALONE):
                yield from _names([" ".join(words[first : first + 3])])
        if is_answer:
            opening = text.split(",")[0].strip(" .")
            yield from _names([opening] if " " in opening and is_name(opening) else [])
            yield from (Found(token, "id") for token in _TOKENS.findall(text) if is_identifier(token))


def asks_who(text: str) -> bool:
    """Whether the agent's message ends by asking for the user's name or one of their numbers."""
    return bool(_ASKS.search(text[-600:]))


def is_name(text: str) -> bool:
    """Whether the text is one to three capitalised words, such as "Ann van Dyk"."""
    return bool(_WHOLE_NAME.fullmatch(text)) and text.split()[0].lower() not in NOT_NAMES


def is_identifier(text: str, *, labelled: bool = False) -> bool:
    """Whether the text looks like an order or account number. One that is `labelled` needs fewer digits."""
    if not _TOKENS.fullmatch(text) or (not labelled and _NOT_AN_ID.fullmatch(text)):
        return False
    digits = sum(map(str.isdigit, text))
    if text.isdigit():
        return digits > 4 or (labelled and not 1900 < int(text) < 2100)
    if labelled:
        return not re.fullmatch(DATE, text) and (digits > 2 or text.isupper())
    return digits > 4 or (len(text) > 5 and (text.isupper() or digits > 3))


def _groups(found: re.Match[str]) -> Iterator[Found]:
    return (Found(value.strip(), kind.rstrip("_")) for kind, value in found.groupdict().items() if value)


def _names(candidates: Iterable[str]) -> Iterator[Found]:
    """Yield each candidate as a person's name, cut off before the first word that cannot be in a name."""
    for words in map(str.split, candidates):
        end = next((at for at, w in enumerate(words) if w.lower() in NOT_NAMES or w.lower() in PEOPLE), None)
        if words[:end]:
            yield Found(" ".join(words[:end]), "name")
