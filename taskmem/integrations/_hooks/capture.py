"""Reads the new part of a coding agent's transcript, and stores what later sessions should know.

That is notes, fixes for failed commands, and the open thread: a note of the goal and the next step.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any

from taskmem._core.errors import InputError, NotFoundError
from taskmem._core.model.messages import AssistantMessage, StateMessage, ToolCall, ToolMessage, UserMessage
from taskmem._core.model.records import NoteKind, Provenance
from taskmem._core.model.tools import error_line, read_result, repair_of
from taskmem._core.model.verdict import Verdict
from taskmem._core.text.redact import safe
from taskmem._core.text.strings import clip, digest
from taskmem._core.write.credit import cited_in
from taskmem._memory import TaskMem
from taskmem._transcripts.claude_code import Conversation, is_scripted, sidechain_of
from taskmem._transcripts.fields import decoded, mapping, word
from taskmem.integrations._hooks.block import REPAIR, stored_repairs
from taskmem.integrations._hooks.gate import VERSION, Gate
from taskmem.integrations._hooks.prose import sentences, substance
from taskmem.integrations._hooks.session import Attempt, Progress, Session
from taskmem.integrations._hooks.thread import Thread

_NO_REQUEST = "Work on this project."
_CALLS_KEPT = 24
_LONGEST_COMMAND = 400
"""A longer command is a script written for the occasion, and is not worth a repair."""


@dataclass
class Capture:
    """One pass over a session's transcript, which stores the notes and the command fixes that it finds.

    Storing the same thing twice does no harm, so a pass that was interrupted can simply be run again.
    """

    view: TaskMem
    session: Session
    progress: Progress
    gate: Gate
    working: set[str] = field(default_factory=set)
    """The arguments of each command that worked the last time that it was run."""

    async def read(self, file: IO[bytes], copies: Mapping[str, Thread]) -> None:
        """Learn from the transcript's unread lines, and advance `progress` past the last complete line.

        A resumed, forked or rewritten transcript starts with messages already read, so those are skipped.
        `copies` recognises them: it maps a hash of those messages to the goal and next step at that point.
        """
        progress = self.progress
        if not progress.cursor or _hash_before(file, progress.cursor) != progress.before_cursor:
            progress.cursor, progress.chain = 0, ""
            for end, chain, _, _ in _entries(file, 0, "") if copies else ():
                if chain in copies:
                    progress.cursor, progress.chain, progress.thread = end, chain, copies[chain]
        for end, chain, entry, messages in _entries(file, progress.cursor, progress.chain):
            progress.cursor, progress.chain, known = end, chain, len(progress.known)
            progress.branch = safe(word(entry, "gitBranch")) or progress.branch
            for message in messages:
                if isinstance(message, ToolMessage):
                    await self._read_result(message, entry)
                elif isinstance(message, AssistantMessage):
                    await self._read_reply(message, word(entry.get("message"), "id") or chain)
                else:
                    progress.scripted = is_scripted(entry)
                    await self._read_prompt(safe(message.content))
            if len(progress.known) > known:
                progress.taught.append(chain)
        progress.before_cursor = _hash_before(file, progress.cursor)
        if self.working:
            await self._forget_needless_repairs()
        if progress.thread.text not in ("", progress.saved_thread):
            await self._remember(progress.thread.text, "open_thread")
            progress.saved_thread = progress.thread.text

    async def _read_prompt(self, text: str) -> None:
        if substance(text[:400]) >= 2:
            self.progress.request = clip(text, 400)
        if not self.progress.scripted:
            # The arguments of a slash command hold for that command alone.
            noted = "" if text.startswith("/") else await self._take_notes("user", text)
            said = sentences(text, typed=True)
            self.progress.thread.read_request([sentence for sentence in said if sentence not in noted])
            self.progress.thread.read_next_step(said)

    async def _read_reply(self, reply: AssistantMessage, reply_id: str) -> None:
        progress, text = self.progress, safe(reply.content)
        progress.calls += [_attempt(call, reply_id) for call in reply.tool_calls]
        del progress.calls[:-_CALLS_KEPT]
        if citing := [line for line in text.splitlines() if set(cited_in(line)) & set(progress.served)]:
            # A run credits an item once, so all of a session's citations go into one run.
            step = [UserMessage(progress.request or _NO_REQUEST), AssistantMessage("\n".join(citing))]
            name = f"cited-{digest(self.session.id)}"
            await self.view.add_messages(step, episode_id=name, served=progress.served)
        if not progress.scripted:  # Else the reply is a program's output, such as a commit message.
            await self._take_notes("assistant", text)
            progress.thread.read_next_step(sentences(text, typed=False))
            for call in reply.tool_calls:
                if call.name in ("TodoWrite", "TaskUpdate"):
                    progress.thread.read_task_call(decoded(safe(call.arguments)))

    async def _read_result(self, result: ToolMessage, entry: Mapping[str, Any]) -> None:
        calls, details = self.progress.calls, mapping(entry.get("toolUseResult"))
        self.progress.thread.read_result(safe(result.content[:1000]))
        latest = next((one for one in calls if one.call.id == result.tool_call_id and not one.result), None)
        if latest is None:
            return
        # A call that nobody saw end may have been the repair. As "refused", it stops the search for one.
        is_unseen = (
            entry.get("toolDenialKind") or details.get("interrupted") or details.get("backgroundTaskId")
        )
        latest.result = "refused" if is_unseen else read_result(result)
        if latest.command and latest.result == "faulty":
            latest.error = clip(error_line(ToolMessage(safe(result.content))), 160)
            self.working.discard(latest.call.arguments)
        elif latest.command and latest.result == "worked":
            self.working.add(latest.call.arguments)
            for at, failed in enumerate(calls):
                # A call in the same reply was made before the model saw the error.
                later = (
                    (one.call, one.result) for one in calls[at:] if one.result and one.reply != failed.reply
                )
                is_fault = failed.command and failed.result == "faulty"
                if is_fault and repair_of(failed.call, failed.error, later) is latest.call:
                    await self._store_repair(failed, latest)

    async def _take_notes(self, role: str, text: str) -> str:
        """Store a message's sentences that are worth remembering, and return them as one text."""
        notes = await self.gate.notes(role, text, self.session.level, self.progress.project)
        for kind, note in notes.items():
            await self._remember(note, kind, 0.75 if role == "user" else 0.6)
        return " ".join(notes.values())

    async def _remember(self, text: str, kind: NoteKind, importance: float | None = None) -> None:
        origin = Provenance(
            source=self.session.id, tool="claude-code", branch=self.progress.branch, rules_version=VERSION
        )
        note = await self.view.remember(text, kind=kind, importance=importance, provenance=origin)
        self.progress.known.append(digest(note.text))

    async def _store_repair(self, failed: Attempt, worked: Attempt) -> None:
        """Store a failed command and the one that fixed it as a run, with the advice "Run B instead of A"."""
        advice = f"Run `{worked.command}` instead of `{failed.command}`, which fails with: {failed.error}"
        self.progress.known.append(digest(advice))
        name = REPAIR + digest(failed.command, worked.command)
        with suppress(NotFoundError):
            if len((await self.view.episode(name)).steps) > 1:
                return
        history: list[StateMessage] = [UserMessage(self.progress.request or _NO_REQUEST)]
        history += [
            AssistantMessage("", [failed.call]),
            ToolMessage(failed.error, failed.call.id, is_error=True),
        ]
        await self.view.add_messages(history, verdict=Verdict(False, 0.0, advice), episode_id=name, served=())
        history += [AssistantMessage("", [worked.call]), ToolMessage("Succeeded.", worked.call.id)]
        await self.view.add_messages(history, verdict=Verdict(True, 1.0), episode_id=name, served=())

    async def _forget_needless_repairs(self) -> None:
        """Forget each stored fix for a failed command that now works, unless the fix was reviewed."""
        async for repair, review in stored_repairs(self.view):
            replies = (one for one in repair.messages if isinstance(one, AssistantMessage))
            failed, *others = [call.arguments for reply in replies for call in reply.tool_calls]
            if failed in self.working and failed not in others and review is None:
                with suppress(NotFoundError):
                    await self.view.forget(repair.id)


def _attempt(call: ToolCall, reply_id: str) -> Attempt:
    command = safe(word(decoded(call.arguments), "command")).strip()
    if call.name in ("Bash", "PowerShell") and 0 < len(command) <= _LONGEST_COMMAND:
        return Attempt(ToolCall(call.name, json.dumps({"command": command}), call.id), command, reply_id)
    return Attempt(ToolCall(call.name, clip(safe(call.arguments), _LONGEST_COMMAND), call.id), "", reply_id)


def _entries(
    file: IO[bytes], cursor: int, chain: str
) -> Iterator[tuple[int, str, Mapping[str, Any], list[StateMessage]]]:
    """Yield a tuple for each line of the transcript from the byte offset `cursor` on.

    It holds the offset of the line's end, a running hash of all messages so far (continued from `chain`), the
    line's JSON, and the messages in the line. A subagent's messages are left out.
    """
    file.seek(cursor)
    for line in file:
        cursor += len(line)
        entry, conversation = mapping(decoded(line.decode("utf-8-sig", "replace"))), Conversation()
        if not entry and not line.endswith(b"\n"):  # The line is still being written.
            return
        if not sidechain_of(entry):
            with suppress(InputError):
                conversation.feed(entry)
        if conversation.messages:
            chain = digest(
                chain, word(entry, "uuid"), json.dumps(mapping(entry.get("message")).get("content"))
            )
        yield cursor, chain, entry, conversation.messages


def _hash_before(file: IO[bytes], cursor: int) -> str:
    file.seek(start := max(cursor - 512, 0))
    return digest(file.read(cursor - start).decode("latin-1"))
