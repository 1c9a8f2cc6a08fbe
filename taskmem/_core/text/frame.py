"""The tags around an injected block, and how to find a block again in a history."""

import re

from taskmem._core.text.strings import ID_PATTERN

OPEN = '<experience source="taskmem">'
CLOSE = "</experience>"

_ITEM = re.compile(rf"^- .*\[({ID_PATTERN})\]$", re.MULTILINE)
_CUT_OFF = re.compile(rf"{OPEN}\n.*+(?:\n- .*+)++")


def split_block(text: str) -> tuple[str, list[str]]:
    """Return the text without any injected block, and the ids of the items in those blocks."""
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
    """Return each injected block in a text, with its tags."""
    return [part[part.rfind(OPEN) :] + CLOSE for part in text.split(CLOSE)[:-1] if OPEN in part]


def ids_at_end(text: str) -> list[str]:
    """Return the ids in a block at the very end of a text, which is where one is added to a tool's result."""
    start = text.rfind(OPEN)
    ours = start >= 0 and text[start - 1 : start] in ("", "\n") and text.rstrip().endswith(CLOSE)
    return split_block(text[start:])[1] if ours else []


def without_blocks(text: str) -> str:
    """Return the text without any injected block, even one whose end a tool has cut off."""
    return _CUT_OFF.sub("", split_block(text)[0]) if OPEN in text else text
