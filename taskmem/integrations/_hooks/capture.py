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
from taskmem._transcripts.claude_code import Conversation, is_scripted, sidechain_of
from taskmem._transcripts.fields import decoded, mapping, word
from taskmem.integrations._hooks.gate import Kept, judge, substance
from taskmem.integrations._hooks.repairs import REMEMBERED, Attempt, repaired_by
from taskmem.integrations._hooks.session import Progress, Session
from taskmem.integrations._hooks.thread import Thread


@dataclass
class Lessons:
    """Each note comes with its branch, and each repair and citation with the request that it served."""

    notes: list[tuple[Kept, str | None]] = field(default_factory=list)
    repairs: list[tuple[str, Attempt, Attempt]] = field(default_factory=list)
    """The request, the command that failed, and the one that worked."""
    citations: list[tuple[str, str]] = field(default_factory=list)
    working: set[str] = field(default_factory=set)
    """The arguments of the commands that worked the last time that they were run."""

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
                if isinstance(message, ToolMessage):
                    _learn_from_result(message, entry, progress, lessons)
                elif isinstance(message, AssistantMessage):
                    _learn_from_reply(message, entry, session.level, progress, lessons)
                elif message.role == "user":
                    _learn_from_prompt(safe(message.content), entry, session.level, progress, lessons)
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


def _learn_from_prompt(
    text: str, entry: Mapping[str, Any], level: str, progress: Progress, lessons: Lessons
) -> None:
    progress.scripted = is_scripted(entry)
    if substance(text[:400]) >= 2:
        progress.request = clip(text, 400)
    if progress.scripted:
        return
    # The arguments of a skill hold for that call alone.
    notes = [] if text.startswith("/") else judge("user", text, level, progress.project)
    lessons.notes += [(note, progress.branch) for note in notes]
    progress.thread = progress.thread.after_user(text, " ".join(note.text for note in notes))


def _learn_from_reply(
    reply: AssistantMessage, entry: Mapping[str, Any], level: str, progress: Progress, lessons: Lessons
) -> None:
    text = safe(reply.content)
    name = word(entry.get("message"), "id") or progress.chain
    progress.calls = [*progress.calls, *(Attempt.of(call, name) for call in reply.tool_calls)][-REMEMBERED:]
    if citing := [line for line in text.splitlines() if not set(cited_in(line)).isdisjoint(progress.served)]:
        lessons.citations.append((progress.request, "\n".join(citing)))
    if progress.scripted:  # The reply is a program's output, such as a commit message.
        return
    lessons.notes += [(note, progress.branch) for note in judge("assistant", text, level, progress.project)]
    progress.thread = progress.thread.after_assistant(text)
    for call in reply.tool_calls:
        if call.name in ("TodoWrite", "TaskCreate", "TaskUpdate"):
            progress.thread = progress.thread.after_plan(mapping(decoded(safe(call.arguments))))


def _learn_from_result(
    result: ToolMessage, entry: Mapping[str, Any], progress: Progress, lessons: Lessons
) -> None:
    if not progress.scripted:
        progress.thread = progress.thread.after_result(safe(result.content[:1000]))
    latest = next(
        (one for one in progress.calls if one.call.id == result.tool_call_id and not one.result), None
    )
    if latest is None:
        return
    latest.finish(result, entry)
    lessons.repairs += [(progress.request, failed, latest) for failed in repaired_by(latest, progress.calls)]
    if latest.result == "worked" and latest.command:
        lessons.working.add(latest.call.arguments)
    elif latest.result == "faulty":
        lessons.working.discard(latest.call.arguments)


def _link(chain: str, entry: Mapping[str, Any]) -> str:
    return digest(chain, word(entry, "uuid"), json.dumps(mapping(entry.get("message")).get("content")))


def _before(file: IO[bytes], cursor: int) -> str:
    file.seek(start := max(cursor - 512, 0))
    return digest(file.read(cursor - start).decode("latin-1"))
