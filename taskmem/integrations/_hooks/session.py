"""What is kept about a session between its events, and whose memory it uses."""

import getpass
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from taskmem._core.runtime.files import replacing
from taskmem._core.storage.schema import adapter
from taskmem.integrations._hooks.event import file_stem
from taskmem.integrations._hooks.repairs import Attempt
from taskmem.integrations._hooks.thread import Thread

_T = TypeVar("_T")


@dataclass(frozen=True)
class Session:
    """What the latest event said. A blank user or project is worked out."""

    id: str
    transcript: str
    cwd: str
    user: str
    project: str
    level: str

    def scope(self) -> tuple[str, str]:
        return self.user or login(), self.project or project_of(Path(self.cwd))


@dataclass
class Progress:
    """How far a transcript has been read, and what was unfinished there. Its text is redacted."""

    user: str
    project: str
    cursor: int = 0
    before_cursor: str = ""
    """A hash of the bytes before the cursor, which shows whether the file was rewritten."""
    chain: str = ""
    """A hash of every turn read, by which a copy of them is known in another file."""
    taught: list[str] = field(default_factory=list)
    """What `chain` was at each turn that taught something, since a copy may end at any turn."""
    branch: str | None = None
    request: str = ""
    thread: Thread = field(default_factory=Thread)
    saved_thread: str = ""
    thread_id: str = ""
    scripted: bool = False
    """Whether the latest prompt came from a program, such as a script that runs `claude -p`."""
    calls: list[Attempt] = field(default_factory=list)
    served: list[str] = field(default_factory=list)
    """The ids of the items that the agent was served, and so may cite."""
    known: list[str] = field(default_factory=list)
    """A hash of each text in the agent's context: those that it was served, and those that it taught."""
    block: str = ""
    """The latest block for the agent. The hook injects it if the session has an `unread` file."""


class Sessions:
    """The files of all sessions that use one store."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def path(self, session: Session, suffix: str) -> Path:
        return self._folder / f"{file_stem(session.id)}.{suffix}"

    def all(self) -> list[Session]:
        found = (_load(Session, path) for path in sorted(self._folder.glob("*.session"), key=_modified))
        return [session for session in found if session]

    def progress(self, session: Session) -> Progress:
        """The project is settled when a session starts, as the working directory wanders."""
        known = _load(Progress, self.path(session, "progress"))
        return known or Progress(*session.scope())

    def save(self, session: Session, progress: Progress) -> None:
        (self._folder / ".gitignore").write_bytes(b"*\n")  # The store may lie in a repository.
        with replacing(self.path(session, "progress")) as file:
            file.write(adapter(Progress).dump_json(progress))

    def is_behind(self, session: Session) -> bool:
        path = Path(session.transcript)
        return path.is_file() and path.stat().st_size > self.progress(session).cursor

    def prune(self, before: float) -> None:
        """Drop the files of old sessions whose transcript the agent has deleted."""
        for session in self.all():
            if _modified(self.path(session, "session")) < before and not os.path.isfile(session.transcript):
                for suffix in ("progress", "unread", "lock", "session"):
                    self.path(session, suffix).unlink(missing_ok=True)


def project_of(folder: Path) -> str:
    """The repository that a folder lies in, with all its worktrees; else the folder itself."""
    folder = folder.resolve()
    for parent in (folder, *folder.parents):
        git = parent / ".git"
        if parent == Path.home() != folder:  # A repository of dotfiles is not the project.
            break
        if git.is_file():
            target = (parent / git.read_text(errors="replace").removeprefix("gitdir:").strip()).resolve()
            return str(target.parents[2] if target.parts[-3:-1] == (".git", "worktrees") else parent)
        if git.is_dir():
            return str(parent)
    return str(folder)


def _load(kind: type[_T], path: Path) -> _T | None:
    try:
        loaded: _T = adapter(kind).validate_json(path.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
    return loaded


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0.0


def login() -> str:
    try:
        return getpass.getuser()
    except (OSError, KeyError):  # A container's user may have no name.
        return "user"
