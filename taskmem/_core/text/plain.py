"""Cleans a message of injected blocks, colour codes, inlined files and the tags that a harness adds."""

import json
import re

from taskmem._core.text.frame import without_blocks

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
    """Return the cleaned text, also within JSON strings. A tool's `result` has its escapes decoded."""
    if any(mark in text for mark in _IN_STRINGS):
        text = _STRING.sub(lambda found: _plain_string(found[0], result), text)
    text = without_blocks((_TERMINAL if result else _COLOUR).sub("", text))
    text = _DATA_URI.sub(lambda uri: f"[{uri[1] if uri[1] in ('image', 'audio', 'video') else 'file'}]", text)
    text = _BARE_FILE.sub(lambda found: "[file]" if found[1] else "[image]", text)
    if result and "</" in text and (bare := _WRAPPER.sub(r"\2", _REMINDER.sub("", text))) != text:
        return bare.strip()
    return text


def _plain_string(literal: str, result: bool) -> str:
    """Clean one quoted string if it is valid JSON. Anything else, such as a Windows path, stays."""
    if not any(mark in literal for mark in _IN_STRINGS):
        return literal
    try:
        value = json.loads(literal)
    except ValueError:
        return literal
    read = plain(value, result=result)
    return json.dumps(read, ensure_ascii=False) if read != value or (result and "\\u" in literal) else literal
