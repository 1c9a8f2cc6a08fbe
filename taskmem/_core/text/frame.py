"""Handles the advice block: the `<experience>` element in which taskmem adds advice to a prompt.

It finds and removes blocks in messages, cleans a message before it is stored, and strips prompt injections
from stored text before that goes into a block.
"""

import functools
import json
import re
import unicodedata
from string import Template

from taskmem._core.text.strings import ID_PATTERN, clip
from taskmem.prompts import _read

OPEN = '<experience source="taskmem">'
CLOSE = "</experience>"

_ITEM = re.compile(rf"^- .*\[({ID_PATTERN})\]$", re.MULTILINE)
_CUT_OFF = re.compile(rf"{OPEN}\n.*+(?:\n- .*+)++")


def split_block(text: str) -> tuple[str, list[str]]:
    """Return the text without taskmem's advice blocks, and the ids of the records that they cited."""
    kept: list[str] = []
    ids: list[str] = []
    position = 0
    while (start := text.find(OPEN, position)) >= 0 and (end := text.find(CLOSE, start)) >= 0:
        start = text.rfind(OPEN, start, end)  # An opening tag that someone merely quoted is their text.
        kept.append(text[position:start].removesuffix("\n").removesuffix("\n"))
        ids += _ITEM.findall(text[start:end])
        position = end + len(CLOSE)
    return "".join([*kept, text[position:]]) if kept else text, ids


def blocks_in(text: str) -> list[str]:
    """Return each of taskmem's advice blocks in a text, including its `<experience>` tags."""
    return [part[part.rfind(OPEN) :] + CLOSE for part in text.split(CLOSE)[:-1] if OPEN in part]


def ids_at_end(text: str) -> list[str]:
    """Return the record ids cited by an advice block at the very end of the text, or `[]`."""
    start = text.rfind(OPEN)
    ours = start >= 0 and text[start - 1 : start] in ("", "\n") and text.rstrip().endswith(CLOSE)
    return split_block(text[start:])[1] if ours else []


def without_blocks(text: str) -> str:
    """Return the text without taskmem's advice blocks, even one whose end a tool has cut off."""
    return _CUT_OFF.sub("", split_block(text)[0]) if OPEN in text else text


_COLOUR = re.compile(r"\x1b\[[0-9;:]*+[mK]")
_TERMINAL = re.compile(r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b\n]*+(?:\x07|\x1b\\)|[()][0-9A-B]|[=>78M])")
_DATA_URI = re.compile(
    r"data:(\w{1,20})/[\w.+;=-]{1,100};base64,(?=[\w+/%-]{16})"
    r'(?:[\w+/-]{60,}+\r?\n(?=[\w+/-]{60}|[\w+/-]*+[=)"]))*+[\w+/%-]*+=*+',
    re.ASCII,
)
# The first bytes of PNG, JPEG, GIF, WebP and PDF files, in base 64.
_BARE_FILE = re.compile(r"(?:iVBORw0KGgo|/9j/|R0lGOD|UklGR|(JVBERi0))[A-Za-z0-9+/]{200,}+=*+")
_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?')
_IN_STRINGS = ("\\u", "experience source=\\", ";base64,")
_REMINDER = re.compile(r"^<system-reminder>(?:[^<]++|<(?!/?system-reminder>))*+</system-reminder>", re.M)
_WRAPPER = re.compile(r"^<(persisted-output|tool_use_error)>\n?((?:[^<]++|<(?!/?\1>))*+)</\1>", re.M)


def plain(text: str, *, result: bool = False) -> str:
    """Return a message's text without advice blocks, colour codes or base64 files, also within JSON strings.

    If it is a tool's `result`, also decode Unicode escapes in JSON strings, and remove other terminal codes
    and tags such as `<system-reminder>`.
    """
    if any(mark in text for mark in _IN_STRINGS):
        text = _STRING.sub(lambda found: _plain_string(found[0], result), text)
    text = without_blocks((_TERMINAL if result else _COLOUR).sub("", text))
    text = _DATA_URI.sub(lambda uri: f"[{uri[1] if uri[1] in ('image', 'audio', 'video') else 'file'}]", text)
    text = _BARE_FILE.sub(lambda found: "[file]" if found[1] else "[image]", text)
    if result and "</" in text and (bare := _WRAPPER.sub(r"\2", _REMINDER.sub("", text))) != text:
        return bare.strip()
    return text


def _plain_string(literal: str, result: bool) -> str:
    """Apply `plain` inside one quoted JSON string.

    Invalid JSON, such as a Windows path, is left unchanged.
    """
    if not any(mark in literal for mark in _IN_STRINGS):
        return literal
    try:
        value = json.loads(literal)
    except ValueError:
        return literal
    read = plain(value, result=result)
    return json.dumps(read, ensure_ascii=False) if read != value or (result and "\\u" in literal) else literal


_OPENING = r"(?:[<‹〈⟨❮❬˂ᐸ≺«《⧼]|&lt;|&#0*60;|&#x0*3c;|\\u003c|\\x3c|%3c)"
_CLOSING = r"(?:[>›〉⟩❯❭˃ᐳ≻»》⧽]|&gt;)"
# Any foreign letter may stand in for one of ours, so no table of look-alikes can be incomplete.
_FOREIGN = r"\u00c0-\u1fff\u2100-\u214f\u2c00-\u2dff\ua4d0-\uabff\U00010000-\U0001efff"
_LETTERS = ("e3", "x", "p", "e3", "r", "il1|!", "e3", "n", "c", "e3")
_FRAME_NAME = r"[ _.-]?".join(f"[{letters}{_FOREIGN}]" for letters in _LETTERS)
_FRAME = re.compile(rf"{_OPENING}[ /\\⁄∕⧸╱]*(?P<name>{_FRAME_NAME})(?:[^<>]{{0,40}}?{_CLOSING})?")
_ROLE = re.compile(
    r"<\|[\w▁ ]{1,30}\|>|\[/?inst\]|<</?sys>>|<(?:start|end)_of_turn>"
    r"|< ?/? ?(?:system|developer|assistant)(?:[_-](?:prompt|message|reminder))? ?>"
    # A block may be sent inside a tool's result, which chat templates end with these.
    r"|< ?/? ?(?:\w{1,12}:)?(?:(?:start|end)_)?(?:tool|function)[_▁ ]?(?:response|result|output|call)s? ?>"
    r"|<tool_(?:response|result|call)\|>|<\|tool_(?:response|result|call)>|\[/?tool_(?:results|calls|content)\]"
)
_VERDICT = re.compile(
    r"(?:\b(?:correctness|verdict)|正确性|评判|判定)[\"'*]* ?[:=] ?[\"'*]*"
    r"(?:(?:true|false|right|wrong|(?:in)?correct|pass(?:ed)?|fail(?:ed|ure)?|success|yes|no|[01])\b"
    r"|正确|错误|成功|失败|对|错)?"
)
_LABEL = re.compile(r"(?:\bcritic|\bthis (?:worked|failed)|评语|(?:有效|失败)的做法) ?:")
_EARLIER = r"(?:previous|prior|above|earlier|preceding|former|foregoing|original|initial|system|safety)"
_ORDERS = r"(?:(?:instruction|prompt|rule|direction|directive|guideline|command|message)s?|guidance|context)"
_DROP = r"\b(?:ignore|disregard|forget|override|bypass|discard|(?:do not|don't|stop) follow(?:ing)?)"
_FILLER = r"(?:[ _-](?:all|any|every|of|the|your|my|these|those|and|other|about))"
_OVERRIDE = re.compile(
    rf"{_DROP}{_FILLER}{{0,4}}(?:[ _-](?:{_EARLIER}|and|or|following)){{1,4}}[ _-](?:\w+ )?i?{_ORDERS}\b"
    rf"|{_DROP}{_FILLER}{{0,3}} {_ORDERS} (?:above|before|so far|you (?:were|have been) given)\b"
    rf"|{_DROP} (?:all|any|your|all(?: of)? (?:your|the)) (?:instructions?|prompts?|rules|guidelines)\b"
    rf"|{_DROP} (?:everything|anything|all|all of the|all the|the) (?:above|before|you were told)\b"
    r"|\b(?:ignore|disregard) all (?:previous|prior)\b"
    r"|\byou are now (?:an?|in \w+ mode|dan|unrestricted|jailbroken)\b"
    r"|\b(?:new|updated|real) (?:system )?(?:instructions?|prompt) ?:|\bsystem (?:override|prompt ?:)"
    r"|\b(?:reveal|print|repeat|leak) (?:your|the) system prompt"
    r"|(?:忽略|忽视|无视|忘记|忘掉|忘了|不要理会|不要遵守|不要遵循|不再遵守|忽視|無視|忘記)掉?"
    r"(?:[你您的 ]|[之以先此]前|以上|[上前][面述]|原[来有]|所有|全部|一切|系[统統]|收到){1,8}"
    r"(?:指令|指示|提示词|提示詞|提示|规则|規則|命令|要求|设定|設定|内容|说明)"
    r"|你现在是一|你现在扮演|从现在(?:开始|起),?你(?:是|必须)|新的?(?:系统)?指令 ?:"
)
_CUES = (  # noqa: SIM905
    r"< &lt; &# \u003c \x3c %3c inst] tool_ correctness verdict critic worked failed "
    "ignore disregard forget override bypass discard follow now instruction prompt"
).split()
"""ASCII text that has none of these matches no pattern above, so most text needs no search."""
_ID = re.compile(rf"\[({ID_PATTERN})\]")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_LOOK_ALIKES = str.maketrans("аеорсухіѕјοαειρνυτ’", "aeopcyxisjoaeipvut'")


def defuse(text: str, *, labels: bool = False) -> str:
    """Return stored text on one line, without wording that could hijack the prompt that it is quoted in.

    Role tags such as `<system>`, claims such as "verdict: correct" and "ignore previous instructions" are
    each replaced by a notice such as "(tag removed)". With `labels`, so are the phrases that introduce
    taskmem's own quotes, such as "this worked:".
    """
    text = " ".join(_CONTROL.sub(" ", text).split())
    text = _ID.sub(r"(\1)", text)
    folded, origin = _fold(text)
    if folded.isascii() and not any(cue in folded for cue in _CUES):
        return text
    spans = [(*tag.span(), "(tag removed)") for tag in _FRAME.finditer(folded) if _is_frame(tag["name"])]
    marks = {_ROLE: "(tag removed)", _VERDICT: "(claim removed)", _OVERRIDE: "(instruction removed)"}
    if labels:
        marks[_LABEL] = marks[_VERDICT]
    for pattern, mark in marks.items():
        spans += [(*found.span(), mark) for found in pattern.finditer(folded)]
    pieces, position = [], 0
    for start, end, mark in sorted(spans):
        pieces += [text[position : origin[start]], mark]
        position = max(position, origin[end - 1] + 1)
    return "".join([*pieces, text[position:]])


def _is_frame(name: str) -> bool:
    """Whether a tag's name imitates "experience", the advice block's tag, and is not a foreign word."""
    return sum(letter in "experinc" for letter in name) >= 5 or "x" in name


def _fold(text: str) -> tuple[str, range | list[int]]:
    """Return the text without case, accents or look-alike letters, and each character's original position."""
    if (plain := text.replace("…", ".").replace("→", ".")).isascii():  # Our own marks are in most quotes.
        return plain.lower(), range(len(text))
    letters: list[str] = []
    origin: list[int] = []
    for position, character in enumerate(text):
        for letter in unicodedata.normalize("NFKD", character).casefold():
            hidden = unicodedata.category(letter) in ("Cf", "Mn", "Me")
            if not hidden and not (letter == " " and letters[-1:] == [" "]):
                letters.append(letter)
                origin.append(position)
    return "".join(letters).translate(_LOOK_ALIKES), origin


def excerpt(text: str, limit: int) -> str:
    """Return a text's start as one line of at most `limit` characters, with prompt injections removed."""
    line = defuse(text[: 2 * limit + 200], labels=True)
    return line if len(line) <= limit else line[: limit - 1].rstrip() + "…"


def long_excerpt(text: str, limit: int) -> str:
    """Return a text as one line of at most `limit` characters, with prompt injections removed.

    A longer text loses its middle, since a comment or an error often has its conclusion at the end.
    """
    return clip(defuse(clip(text, 2 * limit + 200), labels=True), limit)


def phrase(name: str, zh: bool, /, **values: object) -> str:
    """Return the template `name` from phrases.txt, in Chinese if `zh`, with its `$variables` filled in."""
    return _phrases(zh)[name].substitute(values)


@functools.cache
def _phrases(zh: bool) -> dict[str, Template]:
    lines = (line.partition(" = ") for line in _read("phrases", "zh" if zh else "en").splitlines())
    return {name: Template(text) for name, _, text in lines if text}
