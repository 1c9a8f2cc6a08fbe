"""Reads what an LLM sends back: its answer without the reasoning, the JSON in it, or a "too long" error."""

import re
from typing import Any

import json_repair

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


# A citation such as [1] or a piece of code in a bullet is no JSON reply.
_START = re.compile(r"""^(?![ \t]*(?:[-*•–+]\s|\d+[.)]\s))[^`{\[\n]*(\{\s*["']|\[\s*[{"])""", re.MULTILINE)
_BULLET = re.compile(r"^[ \t]*(?:[-*•–+]|\d+[.)])\s", re.MULTILINE)
_UNFINISHED = "\ue000"


def json_in(reply: str) -> Any:
    """Return the JSON value in a reply, or None. If the reply was cut off, its last item is dropped."""
    if (start := _START.search(reply)) is None or _BULLET.search(reply, 0, start.start()):
        return None
    text = reply[start.start(1) :]
    try:
        return _finished(json_repair.loads(text + _UNFINISHED))
    except (ValueError, RecursionError):
        return []


def _finished(value: Any) -> Any:
    """Return an LLM's parsed JSON without the half-written item in which its reply was cut off."""
    if isinstance(value, list):
        return [_finished(item) for item in value if not _is_unfinished(item)]
    if isinstance(value, dict):
        return {} if _is_unfinished(value) else {key: _finished(item) for key, item in value.items()}
    return value


def _is_unfinished(value: Any) -> bool:
    texts = value.values() if isinstance(value, dict) else [value]
    return any(isinstance(text, str) and _UNFINISHED in text for text in texts)


STATUSES = (400, 413, 422, 500)

# Servers word it in many ways, but each names what is measured and says that there is too much of it.
_MEASURED = re.compile(
    r"token|context|sequence|(?:prompt|input|conversation|messages)s?\W{0,3}(?:\w{1,12} )?"
    r"(?:length|size|exceed|too (?:long|large|big))|上下文|(?:输入|提示词?).{0,4}(?:长|超)"
)
_TOO_MUCH = re.compile(
    r"exceed|too (?:long|large|big|many)|(?:long|larg|great|more)(?:er)? than|maximum|limit|overflow|range of"
    r"|(?:n.t|not) fit|at most|beyond|reduce|shorten|must be <|is full|超|过长"
)
_OTHER_LIMIT = re.compile(
    r"rate[ _-]?limit|quota|(?:per|an?) (?:min|hour|day)|credit|balance|billing|api[ _]key|限流|余额"
)
_OF_THE_REQUEST = re.compile(r"context|prompt|input|message|conversation|sequence|request (?:is|has|exceed)")
_OF_THE_REPLY = re.compile(r"max_\w{0,16}tokens|(?:output|completion) tokens|budget_tokens")
_FIELDS = re.compile(r"\"(?:message\":|(?:request_)?id\": ?\"[\w-]{0,80}|code\": ?\"?\d{1,9})")

_N = r"(?<![\w.-])(\d{3,9})(?![\w-])"
_COUNT = re.compile(_N)
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_WINDOW = re.compile(rf"{_N} maximum|(?:maximum|\bmax |limit|n_ctx|window|size|\[1,|<=|>)\D{{0,40}}{_N}")
_REPLY = re.compile(
    rf"{_N} (?:(?:output|completion) tokens|(?:in|for) the (?:completion|output)|`max_)"
    rf"|max_\w{{0,16}}tokens\W{{0,4}}(?:is too large: )?{_N}|\+ {_N} >"
)
_LONGEST_ERROR = 4000
_MARGIN = 0.8
_BLIND_SHARE = 0.5


def share_that_fits(error: str, sent: int = 0) -> float | None:
    """Return the fraction of a prompt that should fit the LLM's context window, judging by the API's `error`.

    Return None if the error is not about the prompt's length. `sent` is our own count of the prompt's tokens,
    for an error that states only the window's size.
    """
    text = _THOUSANDS.sub("", _FIELDS.sub("", error[:_LONGEST_ERROR].lower()))
    if not (_MEASURED.search(text) and _TOO_MUCH.search(text)) or _OTHER_LIMIT.search(text):
        return None
    if _OF_THE_REPLY.search(text) and not _OF_THE_REQUEST.search(text):
        return None
    reply = next(iter(_numbers(_REPLY, text)), 0)
    counts = set(_numbers(_COUNT, text)) - {reply, *STATUSES}
    if not (window := min(counts.intersection(_numbers(_WINDOW, text)) or counts, default=0)):
        return _BLIND_SHARE
    size = max(counts - {window}, default=sent)
    if size - reply in counts - {window}:  # The largest count is that of the request and the reply together.
        size -= reply
    return _MARGIN * (window - reply) / size if 0 < window - reply < size else _BLIND_SHARE


def _numbers(pattern: re.Pattern[str], text: str) -> list[int]:
    return [int(found[found.lastindex or 0]) for found in pattern.finditer(text)]
