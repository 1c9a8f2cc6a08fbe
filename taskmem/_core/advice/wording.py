"""Formats stored text for the block. Prose goes on one line, and code keeps its lines and spacing."""

import re

from taskmem._core.model.messages import calls_of
from taskmem._core.model.verdict import Verdict
from taskmem._core.storage.examples import action_of
from taskmem._core.storage.schema import StoredStep
from taskmem._core.text.defuse import defuse
from taskmem._core.text.phrases import long_excerpt, phrase

_FENCED = re.compile(r"(```[^\n`]{0,30}\n.*?\n[ \t]*```)", re.DOTALL)
# Joining such lines would change them: an indented one, one after a remark, or a second command.
_NEEDS_LINES = re.compile(
    r"\n[ \t]+[^\s*•\d-]|(?:^|\s)(?:--|#|//) [^\n]{0,200}\n|\A[a-z$./][^\n]{0,400}\n[a-z$./]"
)
_CODE_LINE = re.compile(rf"\n[ \t]+\S|[;{{(:\\,]\n|{_NEEDS_LINES.pattern}")
_LIST_ITEM = re.compile(r"^- ", re.MULTILINE)


def as_written(text: str, *, labels: bool = False) -> str:
    """Return the text on one line, apart from fenced code. Unsafe text is defused instead."""
    safe = defuse(text, labels=labels)
    if safe != " ".join(text.split()) or not text.replace("\n", "").replace("\t", "").isprintable():
        return safe
    parts = [part.strip() for part in _FENCED.split(text)]
    lines = [_code(part) if at % 2 else _one_line(part) for at, part in enumerate(parts) if part]
    return "\n".join(lines)


def shown_action(step: StoredStep) -> str:
    """Return a step's whole action for the block. A reply that is several lines of code is fenced."""
    action = action_of(step)
    return _apart(action, is_code=not calls_of(step.action) and bool(_CODE_LINE.search(action)))


def shown_comment(comment: str, room: int) -> str:
    """Return a comment in at most `room` characters, on one line unless it holds several lines of code."""
    is_code = "```" in comment or _NEEDS_LINES.search(comment)
    return _apart(comment, is_code=True) if is_code and len(comment) <= room else long_excerpt(comment, room)


def score_of(verdict: Verdict | None, zh: bool) -> str:
    """Return a phrase such as "(score 0.4)" for a verdict with a score and no correctness, or else ""."""
    if verdict is None or verdict.score is None or verdict.correctness is not None:
        return ""
    return phrase("score", zh, score=f"{verdict.score:g}")


def _apart(text: str, *, is_code: bool) -> str:
    """Fence the text if it is code. If it then has several lines, put a line break before and after it."""
    if is_code and "```" not in text:
        text = f"```\n{text.strip(chr(10))}\n```"
    shown = as_written(text, labels=True)
    return "\n" + shown + "\n" if "\n" in shown else shown


def _one_line(text: str) -> str:
    return " ".join(filter(None, map(str.strip, text.split("\n"))))


def _code(fenced: str) -> str:
    """Indent fenced code if one of its lines starts with "- ", and so could pass for an item of the block."""
    return "  " + fenced.replace("\n", "\n  ") if _LIST_ITEM.search(fenced) else fenced
