"""Asks a model for notes on a user's latest words, and stores those that the words support."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import anyio

from taskmem._core.errors import NotFoundError
from taskmem._core.history.parse import first
from taskmem._core.model.messages import AssistantMessage, StateMessage, SystemMessage, UserMessage
from taskmem._core.model.records import Note, NoteKind, Provenance
from taskmem._core.text.frame import excerpt, long_excerpt, phrase
from taskmem._core.text.redact import safe
from taskmem._core.text.replies import json_in, without_reasoning
from taskmem._core.text.strings import ID_PATTERN
from taskmem._core.text.words import keywords
from taskmem._extract.grounds import is_change, is_supported, latest_words
from taskmem._memory import TaskMem, service_of
from taskmem.prompts import _fill

_RULES_VERSION = "extract-3"
"""Changes with the prompts and the checks, so that notes taken under older ones can be told apart."""

_MOST_NOTES = 8
_MOST_SHOWN = 12
_NOTE_CHARS = 400
_IMPORTANCE = {"preference": 0.7, "convention": 0.6, "insight": 0.6, "context": 0.4}
_NAMES: tuple[NoteKind, ...] = ("preference", "fact", "context", "convention", "insight")
_KINDS = dict(zip((*_NAMES, "偏好", "事实", "背景", "约定", "心得"), _NAMES * 2, strict=True))
KIND = "|".join(_KINDS)
_LINE = re.compile(
    rf"(?i)(?P<bullet>[-*•] ?|\d\d?[.)、] ?)?"
    rf"(?:[(\[（]?(?P<kind>{KIND})s?(?:[)\]）]:?| ?[:：|]))?(?P<text>.*)"
)
_REPLACES = re.compile(rf" ?[(（|]? ?(?:replaces|supersedes|取代)[ :：]*\[?({ID_PATTERN})[)\]）]*", re.I)
_NOD = re.compile(
    r"(?:\W|ok(?:ay)?|yes|no|sure|thanks?|you|great|hi|hello|bye|好的?|谢谢|你好|嗯){0,30}", re.I
)


async def take_notes(
    memory: TaskMem,
    history: Sequence[StateMessage],
    known: Sequence[Note],
    source: Provenance,
    written: str = "",
) -> None:
    """Store notes (lasting facts and preferences) from the user's last message, if the message backs them.

    `written` has any notes that the agent's model put in its reply. With none, memory's own LLM is asked. A
    new note can replace only one of `known`, the stored notes that the model was shown.
    """
    said, before = latest_words(history)
    if not keywords(said) or _NOD.fullmatch(said):
        return
    known = [note for note in known if note.kind != "open_thread"][:_MOST_SHOWN]
    older = {note.id: note.text for note in known}
    source = replace(source, rules_version=_RULES_VERSION)
    reply = written or await _ask(memory, said, before, known)
    for kind, text, target in list(_notes_in(reply))[:_MOST_NOTES]:
        replaces = target if is_change(text, said, older.get(target, "")) else None
        if is_supported(text, kind, said, older.get(replaces or "", ""), history):
            importance = _IMPORTANCE.get(kind, 0.5)
            remember = partial(memory.remember, text, kind=kind, importance=importance, provenance=source)
            try:
                await remember(replaces=replaces)
            except NotFoundError:  # The older note is gone, or belongs to a wider scope than this user's.
                await remember()


def listing(notes: Sequence[Note]) -> str:
    return "\n".join(f"[{note.id}] {excerpt(note.text, 200)}" for note in notes)


async def _ask(memory: TaskMem, said: str, before: str, known: Sequence[Note]) -> str:
    """Ask the LLM for lasting facts and preferences in what the user `said`. It never sees tool results."""
    service = service_of(memory)
    parts, zh = service.parts, service.parts.zh
    request: list[StateMessage] = [SystemMessage(_fill("extract", zh))]
    for example in _fill("extract_examples", zh).split("\n\n"):
        case, answer = example.split("\n=>\n")
        request += [UserMessage(case), AssistantMessage(answer)]
    lines = [phrase("extract_known", zh), listing(known)] if known else []
    if before.endswith(("?", "？")):  # "Oslo" means little without the question that it answers.
        lines.append(phrase("extract_asked", zh, text=long_excerpt(safe(before), 300)))
    lines.append(phrase("extract_said", zh, text=long_excerpt(said, len(said) + 200)))
    assert parts.chat is not None
    chat = parts.costs.metered(parts.chat, "notes", service.scope)
    with anyio.fail_after(parts.policy.encode.distill_timeout):
        response = await chat.create([*request, UserMessage("\n".join(lines))])
    await parts.costs.save()
    cut_off = response.finish_reason in ("length", "max_tokens", "content_filter")
    return without_reasoning(response.content) + ("" if cut_off else "\n")


def _notes_in(reply: str) -> Iterator[tuple[NoteKind, str, str]]:
    """Yield the kind, text and replaced id of each line like `- fact: The user is 40. (replaces ID)`.

    JSON is read too. Other lines are passed over, as is a last line without a newline, which may be cut off.
    """
    value = json_in(reply := safe(reply[:20_000]))
    for line in dict.fromkeys(reply.split("\n")[:-1] if value is None else _as_lines(value)):
        parts = _LINE.match(" ".join(line.replace("**", "").split()))
        if parts and (parts["bullet"] or parts["kind"]):
            target = _REPLACES.search(parts["text"])
            text = re.sub(rf" ?\[{ID_PATTERN}\]", "", _REPLACES.sub("", parts["text"])).strip(" |,，")
            if 0 < len(text) <= _NOTE_CHARS:
                yield _KINDS.get((parts["kind"] or "").lower(), "fact"), text, target[1] if target else ""


def _as_lines(value: Any) -> Iterator[str]:
    """Yield a line for each note in a JSON value, whether it is a string or an object with a text."""
    if isinstance(value, str):
        yield f"- {value}"
    elif isinstance(value, list):
        yield from (line for item in value for line in _as_lines(item))
    elif isinstance(value, dict) and isinstance(text := first(value, "text", "note", "content"), str):
        kind = str(first(value, "kind", "type")).lower()
        older = re.search(ID_PATTERN, str(first(value, "replaces", "supersedes")))
        yield f"- {kind if kind in _KINDS else 'fact'}: {text}" + (f" (replaces {older[0]})" if older else "")
    elif isinstance(value, dict):
        yield from _as_lines([item for item in value.values() if isinstance(item, list)])
