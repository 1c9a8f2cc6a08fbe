"""Separates a model's answer from the reasoning that it wrote on the way."""

import re

_TAG = re.compile(r"```|<(/?)(?:think|thinking|reasoning)>", re.IGNORECASE)
# What precedes a tag within a sentence. A quote or a Chinese word may also be where reasoning ends.
_MENTION = re.compile(r"(?:(?:[^.!?\s>] |`)/?|['\"“‘(\u3040-\u9fff])\Z")
_WORD = re.compile("[A-Za-z]")


def without_reasoning(text: str) -> str:
    """Return a model's reply without its `<think>` blocks.

    Some chat templates open the block themselves, so all that precedes an unmatched closing tag is
    reasoning. So is all that follows an opening tag in a reply that was cut off before it closed. A tag
    in a code block, in quotes or in the middle of a sentence is part of the answer.
    """
    kept: list[str] = []
    position, inside, fenced = 0, False, False
    mention: re.Match[str] | None = None
    for tag in _TAG.finditer(text):
        if tag[0] == "```":
            fenced = not fenced and not inside
        elif inside:
            position, inside = tag.end(), not tag[1]
        elif tag[1] and mention:
            if not fenced and _WORD.match(text, tag.end()):  # No sentence runs on from a tag like that.
                kept.append(text[position : mention.start()])
                position = tag.end()
            mention = None
        elif fenced or _MENTION.search(text[max(tag.start() - 2, 0) : tag.start()] + tag[1]):
            mention = None if tag[1] else tag
        else:
            if tag[1]:
                kept.clear()
            else:
                kept.append(text[position : tag.start()])
            position, inside, mention = tag.end(), not tag[1], None
    return "".join(kept if inside else [*kept, text[position:]]).strip()
