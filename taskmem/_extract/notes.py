"""Asks a model for notes on a user's latest words, and stores those that the words support."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import anyio

from taskmem._core.errors import NotFoundError
from taskmem._core.model.messages import AssistantMessage, StateMessage, SystemMessage, UserMessage
from taskmem._core.model.records import Note, NoteKind, Provenance
from taskmem._core.text.keywords import keywords
from taskmem._core.text.phrases import excerpt, long_excerpt, phrase
from taskmem._core.text.reasoning import without_reasoning
from taskmem._core.text.redact import safe
from taskmem._core.text.strings import ID_PATTERN
from taskmem._extract.grounds import is_supported, latest_words, stems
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
_LINE = re.compile(rf"(?P<bullet>[-*•] ?|\d\d?[.)、] ?)?(?:(?P<kind>{KIND})s? ?[:：])?(?P<text>.*)", re.I)
_REPLACES = re.compile(rf" ?[(（]?(?:replaces|supersedes|取代)[ :：]*\[?({ID_PATTERN})[)\]）]*", re.I)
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
    """Store notes on the user's latest words: those `written` by the main model, or else the chat client's.

    `known` are the notes that the model has been shown. A new note can replace only one of these.
    """
    said, before = latest_words(history)
    if not keywords(said) or _NOD.fullmatch(said):
        return
    known = [note for note in known if note.kind != "open_thread"][:_MOST_SHOWN]
    older = {note.id: note.text for note in known}
    source = replace(source, rules_version=_RULES_VERSION)
    for kind, text, target in list(_notes_in(written or await _ask(memory, said, before, known)))[
        :_MOST_NOTES
    ]:
        # A small model names whichever note it was shown, so the two must at least share a word.
        replaces = target if stems(f"{text} {said}") & stems(older.get(target, "")) else None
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
    """Return the chat client's notes on what the user `said`. It is never shown what tools returned."""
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

    Other lines are passed over. So is a last line without a newline, which may have been cut off.
    """
    for line in dict.fromkeys(safe(reply[:20_000]).split("\n")[:-1]):
        parts = _LINE.match(" ".join(line.replace("**", "").split()))
        if parts and (parts["bullet"] or parts["kind"]):
            target = _REPLACES.search(parts["text"])
            text = re.sub(rf" ?\[{ID_PATTERN}\]", "", _REPLACES.sub("", parts["text"])).strip(" |,，")
            if 0 < len(text) <= _NOTE_CHARS:
                yield _KINDS.get((parts["kind"] or "").lower(), "fact"), text, target[1] if target else ""
