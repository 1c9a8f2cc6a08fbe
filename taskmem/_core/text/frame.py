"""The tags around an injected block, and how to find a block again in a history."""

import re

from taskmem._core.text.strings import ID_PATTERN

OPEN = '<experience source="taskmem">'
CLOSE = "</experience>"

_ITEM = re.compile(rf"^- .*\[({ID_PATTERN})\]$", re.MULTILINE)
_CUT_OFF = re.compile(rf"{OPEN}\n.*+(?:\n- .*+)++")


def split_block(text: str) -> tuple[str, list[str]]:
    """The text without our blocks, and the ids that they held. An item is a line `- text [id]`."""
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
    """Our blocks in a text, each with its tags."""
    return [part[part.rfind(OPEN) :] + CLOSE for part in text.split(CLOSE)[:-1] if OPEN in part]


def ids_at_end(text: str) -> list[str]:
    """The ids in a block that ends the text on lines of its own, which is where we attach one to a result."""
    start = text.rfind(OPEN)
    ours = start >= 0 and text[start - 1 : start] in ("", "\n") and text.rstrip().endswith(CLOSE)
    return split_block(text[start:])[1] if ours else []


def without_blocks(text: str) -> str:
    """The text without our blocks, even one whose end a tool has cut off."""
    return _CUT_OFF.sub("", split_block(text)[0]) if OPEN in text else text
