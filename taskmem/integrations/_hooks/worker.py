"""The process that does a hook's work. It reads its job on standard input, and exits with 1 after a fault."""

import faulthandler
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from filelock import FileLock

from taskmem._core.errors import InputError
from taskmem._core.runtime.log import describe
from taskmem._core.text.strings import digest
from taskmem._memory import TaskMem, narrowed
from taskmem.integrations._hooks.block import block_of, choose
from taskmem.integrations._hooks.capture import Capture
from taskmem.integrations._hooks.event import state_folder
from taskmem.integrations._hooks.gate import LEVELS, Gate
from taskmem.integrations._hooks.session import Session

_LIFETIME_SECONDS = 1800
_KEPT_SECONDS = 30 * 86_400


async def work(job: dict[str, Any]) -> list[str]:
    """Learn from the transcript of the session in `job`, prepare its next advice, and return any errors.

    When a session starts, the transcripts of other sessions that have unread lines are read first.
    """
    session = Session(Path(state_folder(job["store"])), **job["session"])
    starting, gate, faults = job["event"] == "SessionStart", Gate(), list[str]()
    with _noting(faults):
        async with TaskMem(job["store"]) as memory:  # It has no chat client, so it never calls an LLM.
            others = [one for one in _sessions(session.folder) if one.id != session.id] if starting else []
            for one in (*filter(_is_behind, others), session):
                with _noting(faults), FileLock(one.file("lock"), mode=0o600):
                    await _catch_up(memory, one, gate)
            with FileLock(session.file("lock"), mode=0o600):
                if starting or (job["event"] == "Stop" and not session.file("unread").exists()):
                    await _prepare_block(memory, session, job)
    return faults


async def _catch_up(memory: TaskMem, session: Session, gate: Gate) -> None:
    """Learn from the unread part of a session's transcript.

    The position reached is saved last, so what could not be stored is read again at the next hook event.
    """
    if session.level not in LEVELS:
        raise InputError(f"--level must be one of {', '.join(LEVELS)}.")
    progress = session.load()
    if os.path.isfile(session.transcript):
        scope = (progress.user, progress.project)
        earlier = [progress] if progress.cursor else [one.load() for one in _sessions(session.folder)]
        ours = (one for one in earlier if one.chain and (one.user, one.project) == scope)
        copies = {chain: one.thread for one in ours for chain in (*one.taught, one.chain)}
        with open(session.transcript, "rb") as file:
            await Capture(narrowed(memory, *scope), session, progress, gate).read(file, copies)
    session.save(progress)


async def _prepare_block(memory: TaskMem, session: Session, job: dict[str, Any]) -> None:
    """Save the advice that the hook will next show the agent: all at a session's start, later what is new."""
    progress, starting = session.load(), job["event"] == "SessionStart"
    if starting and not job["compacted"] and session.scope() != (progress.user, progress.project):
        progress.user, progress.project = session.scope()  # The session was resumed in another folder.
        progress.saved_thread = ""
    items = await choose(narrowed(memory, progress.user, progress.project), session.id, job["budget"])
    if starting:
        progress.known = []
    else:
        items = [item for item in items if getattr(item, "kind", "") != "open_thread"]
        items = [item for item in items if digest(item.text) not in progress.known]
    progress.known += [digest(item.text) for item in items]
    progress.served += [item.id for item in items if item.id not in progress.served]
    progress.block = block_of(items)
    session.save(progress)
    if progress.block:
        session.file("unread").touch()


def _sessions(folder: Path) -> list[Session]:
    """Return the sessions with state files in `folder`, oldest first.

    The files of a session are deleted if its transcript is gone and it has been idle for 30 days.
    """
    found: dict[Session, float] = {}
    for path in folder.glob("*.session"):
        with suppress(OSError, ValueError, TypeError):
            session, modified = Session(folder, **json.loads(path.read_bytes())), path.stat().st_mtime
            if os.path.isfile(session.transcript) or modified > time.time() - _KEPT_SECONDS:
                found[session] = modified
            else:
                for suffix in ("progress", "unread", "lock", "session"):
                    session.file(suffix).unlink(missing_ok=True)
    return sorted(found, key=found.__getitem__)


def _is_behind(session: Session) -> bool:
    return os.path.isfile(session.transcript) and os.path.getsize(session.transcript) > session.load().cursor


@contextmanager
def _noting(faults: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - one session's fault must not stop the work on the others
        faults.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {describe(error)}")


if __name__ == "__main__":
    faulthandler.dump_traceback_later(
        _LIFETIME_SECONDS, exit=True
    )  # Nobody else would end a worker that hangs.
    sys.exit("\n".join(anyio.run(work, json.load(sys.stdin))) or None)
