"""The process that does a hook's work: it reads a job on standard input, and prints its faults."""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anyio
from filelock import FileLock

from taskmem._core.errors import InputError
from taskmem._core.model.records import Note, Rule
from taskmem._core.runtime.log import describe
from taskmem._core.text.strings import digest
from taskmem._memory import TaskMem, narrowed
from taskmem.integrations._hooks.block import new_block, whole_block
from taskmem.integrations._hooks.capture import read_on
from taskmem.integrations._hooks.event import state_folder
from taskmem.integrations._hooks.gate import LEVELS
from taskmem.integrations._hooks.keep import keep
from taskmem.integrations._hooks.session import Session, Sessions

_LIFETIME_SECONDS = 1800
_KEPT_SECONDS = 30 * 86_400
_LOG_BYTES = 100_000


async def work(job: dict[str, Any]) -> list[str]:
    """Catch up with the event's session or, when one starts, with all. Then prepare its next block.

    Returns the faults.
    """
    folder = state_folder(job["store"])
    sessions, session = Sessions(folder), Session(**job["session"])
    starting = job["event"] == "SessionStart"
    faults: list[str] = []
    with _survived(folder, faults):
        async with TaskMem(job["store"]) as memory:  # It has no chat client, so it never calls an LLM.
            others = [one for one in sessions.all() if one.id != session.id] if starting else []
            for one in (*filter(sessions.is_behind, others), session):
                with _survived(folder, faults), FileLock(sessions.path(one, "lock"), mode=0o600):
                    await _catch_up(memory, sessions, one)
            with FileLock(sessions.path(session, "lock"), mode=0o600):
                if starting or (job["event"] == "Stop" and not sessions.path(session, "unread").exists()):
                    await _prepare_block(memory, sessions, session, job)
        if starting:
            sessions.prune(time.time() - _KEPT_SECONDS)
    return faults


async def _catch_up(memory: TaskMem, sessions: Sessions, session: Session) -> None:
    """The cursor is saved last, so whatever could not be stored is read again at the next event."""
    if session.level not in LEVELS:
        raise InputError(f"--level must be one of {', '.join(LEVELS)}.")
    progress = sessions.progress(session)
    earlier = [progress] if progress.cursor else [sessions.progress(one) for one in sessions.all()]
    scope = (progress.user, progress.project)
    ours = (one for one in earlier if one.chain and (one.user, one.project) == scope)
    known = {chain: one.thread for one in ours for chain in (*one.taught, one.chain)}
    lessons = read_on(session, progress, known)
    await keep(narrowed(memory, *scope), session, progress, lessons)
    sessions.save(session, progress)


async def _prepare_block(memory: TaskMem, sessions: Sessions, session: Session, job: dict[str, Any]) -> None:
    """Leave a block for the hook to inject: all of it when a session starts, and later what is new."""
    progress, starting = sessions.progress(session), job["event"] == "SessionStart"
    if starting:
        progress.known = []
        resumed_elsewhere = not job["compacted"] and session.scope() != (progress.user, progress.project)
        if resumed_elsewhere:
            progress.user, progress.project = session.scope()
            progress.saved_thread = progress.thread_id = ""
    view = narrowed(memory, progress.user, progress.project)
    block = await (whole_block if starting else new_block)(view, progress, job["budget"])
    items: list[Rule | Note] = [*block.rules, *block.notes]
    progress.served = list(dict.fromkeys([*progress.served, *(item.id for item in items)]))
    progress.known += [digest(item.text) for item in items]
    progress.block = block.text
    sessions.save(session, progress)
    if block.text:
        sessions.path(session, "unread").touch()


@contextmanager
def _survived(folder: str, faults: list[str]) -> Iterator[None]:
    """Note a fault in a log as well, since the hook may have stopped waiting."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - a hook must not fail the agent
        if (fault := describe(error)) not in faults:
            faults.append(fault)
            log = Path(folder, "faults.log")
            full = log.exists() and log.stat().st_size > _LOG_BYTES
            with log.open("w" if full else "a", encoding="utf-8") as file:
                file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {fault}\n")


def main() -> None:
    watchdog = threading.Timer(_LIFETIME_SECONDS, os._exit, [1])  # No one is left to end a worker that hangs.
    watchdog.daemon = True
    watchdog.start()
    # Only the faults may reach the pipe, whatever a library prints.
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        json.dump(anyio.run(work, json.load(sys.stdin)), answer)


if __name__ == "__main__":
    main()
