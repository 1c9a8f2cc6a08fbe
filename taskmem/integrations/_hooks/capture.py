"""Reads a transcript on from its cursor, and finds what the new turns teach."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from taskmem._core.errors import InputError
from taskmem._core.model.messages import AssistantMessage, StateMessage, ToolMessage
from taskmem._core.text.redact import safe
from taskmem._core.text.strings import clip, digest
from taskmem._core.write.credit import cited_in
from taskmem._transcripts.claude_code import Conversation, sidechain_of
from taskmem._transcripts.fields import decoded, mapping, word
from taskmem.integrations._hooks import repairs
from taskmem.integrations._hooks.gate import Kept, judge, substance
from taskmem.integrations._hooks.repairs import Repair
from taskmem.integrations._hooks.session import Progress, Session
from taskmem.integrations._hooks.thread import Thread

_SHELLS = ("Bash", "PowerShell")
_EDITORS = ("Edit", "MultiEdit", "Write", "NotebookEdit")
_LONGEST_COMMAND = 400
"""A longer one is a script written for the occasion."""


@dataclass
class Lessons:
    """Each note comes with its branch, and each repair and citation with the request that it served."""

    notes: list[tuple[Kept, str | None]] = field(default_factory=list)
    repairs: list[tuple[str, Repair]] = field(default_factory=list)
    citations: list[tuple[str, str]] = field(default_factory=list)
    working: set[str] = field(default_factory=set)
    """The commands that worked the last time that they were run."""

    def __len__(self) -> int:
        return len(self.notes) + len(self.repairs) + len(self.citations)


def read_on(session: Session, progress: Progress, known: Mapping[str, Thread]) -> Lessons:
    """Advance `progress` to the last whole line. `known` has the chains of turns that were read before."""
    lessons = Lessons()
    if not os.path.isfile(session.transcript):
        return lessons
    with open(session.transcript, "rb") as file:
        if progress.cursor == 0 or _before(file, progress.cursor) != progress.before_cursor:
            _pass_known(file, progress, known)
        for end, entry, messages in _turns(file, progress.cursor):
            progress.cursor = end
            if messages:
                progress.chain = _link(progress.chain, entry)
                progress.branch = safe(word(entry, "gitBranch")) or progress.branch
            count = len(lessons)
            for message in messages:
                _learn(message, session.level, progress, lessons)
            if len(lessons) > count:
                progress.taught.append(progress.chain)
        progress.before_cursor = _before(file, progress.cursor)
    return lessons


def _pass_known(file: IO[bytes], progress: Progress, known: Mapping[str, Thread]) -> None:
    """A resumed or forked session starts with a copy of earlier turns, as does a rewritten file."""
    progress.cursor, progress.chain, chain = 0, "", ""
    for end, entry, messages in _turns(file, 0) if known else ():
        if messages and (chain := _link(chain, entry)) in known:
            progress.cursor, progress.chain, progress.thread = end, chain, known[chain]


def _turns(file: IO[bytes], start: int) -> Iterator[tuple[int, Mapping[str, Any], list[StateMessage]]]:
    """For each line: where it ends, its entry, and what the user or the main agent said in it."""
    file.seek(start)
    for line in file:
        start += len(line)
        entry = mapping(decoded(line.decode("utf-8-sig", "replace")))
        if not entry and not line.endswith(b"\n"):
            return  # It is still being written.
        conversation = Conversation()
        if not sidechain_of(entry):
            with contextlib.suppress(InputError):
                conversation.feed(entry)
        yield start, entry, conversation.messages


def _learn(message: StateMessage, level: str, progress: Progress, lessons: Lessons) -> None:
    if isinstance(message, ToolMessage):
        progress.thread = progress.thread.after_result(safe(message.content[:1000]))
        if command := progress.running.pop(message.tool_call_id, None):
            _attempted(repairs.attempt(command, safe(message.content), message.is_error), progress, lessons)
        return
    text = safe(message.content)
    if not (message.role == "user" and text.startswith("/")):  # The arguments of a skill hold for that call.
        lessons.notes += [
            (note, progress.branch) for note in judge(message.role, text, level, progress.project)
        ]
    if not isinstance(message, AssistantMessage):
        progress.thread = progress.thread.after_user(text)
        if substance(text[:400]) >= 2:
            progress.request = clip(text, 400)
        return
    progress.thread = progress.thread.after_assistant(text)
    if citing := [line for line in text.splitlines() if not set(cited_in(line)).isdisjoint(progress.served)]:
        lessons.citations.append((progress.request, "\n".join(citing)))
    for call in message.tool_calls:
        if call.name in _EDITORS:
            _attempted(repairs.EDIT, progress, lessons)
        elif call.name in ("TodoWrite", "TaskCreate", "TaskUpdate"):
            progress.thread = progress.thread.after_plan(mapping(decoded(safe(call.arguments))))
        elif call.name in _SHELLS:
            command = safe(word(decoded(call.arguments), "command")).strip()
            if 0 < len(command) <= _LONGEST_COMMAND:
                waiting = [*progress.running.items(), (safe(call.id), command)]
                progress.running = dict(waiting[-repairs.REMEMBERED :])
            else:
                _attempted(repairs.EDIT, progress, lessons)


def _attempted(latest: repairs.Attempt | None, progress: Progress, lessons: Lessons) -> None:
    if latest is not None:
        progress.attempts, found = repairs.settle(progress.attempts, latest)
        lessons.repairs += [(progress.request, repair) for repair in found]
        if latest.error is not None:
            lessons.working.discard(latest.command)
        elif latest.command:
            lessons.working.add(latest.command)


def _link(chain: str, entry: Mapping[str, Any]) -> str:
    return digest(chain, word(entry, "uuid"), json.dumps(mapping(entry.get("message")).get("content")))


def _before(file: IO[bytes], cursor: int) -> str:
    file.seek(start := max(cursor - 512, 0))
    return digest(file.read(cursor - start).decode("latin-1"))
