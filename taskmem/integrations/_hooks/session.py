"""The files that hold a session's state between its events, and the user and project that it belongs to."""

import getpass
from dataclasses import dataclass, field
from pathlib import Path

from taskmem._core.model.messages import ToolCall
from taskmem._core.model.tools import ResultKind
from taskmem._core.runtime.files import replacing
from taskmem._core.storage.schema import adapter
from taskmem.integrations._hooks.event import file_stem
from taskmem.integrations._hooks.thread import Thread


@dataclass
class Attempt:
    """A tool call from the transcript, with its secrets redacted.

    `command` is empty unless the call ran a shell command. `result` is None until the call has ended.
    """

    call: ToolCall
    command: str
    reply: str
    """The id of the model's reply that made the call."""
    result: ResultKind | None = None
    error: str = ""


@dataclass
class Progress:
    """How far a session's transcript has been read, and what was unfinished there. Its text is redacted."""

    user: str
    project: str
    cursor: int = 0
    before_cursor: str = ""
    """A hash of the bytes before the cursor, which shows whether the file was rewritten."""
    chain: str = ""
    """A hash of all messages read. A forked session starts with a copy of them, and is known by it."""
    taught: list[str] = field(default_factory=list)
    """What `chain` was at each message that left a note or a repair, since a copy may end at any message."""
    branch: str | None = None
    request: str = ""
    thread: Thread = field(default_factory=Thread)
    saved_thread: str = ""
    scripted: bool = False
    """Whether the latest prompt came from a program, such as a script that runs `claude -p`."""
    calls: list[Attempt] = field(default_factory=list)
    known: list[str] = field(default_factory=list)
    """A hash of each text that the agent has seen: those that it was served, and those that it taught."""
    served: list[str] = field(default_factory=list)
    """The ids of the items that the agent was served, and so may cite."""
    block: str = ""
    """The latest block for the agent. The hook injects it if the session has an `unread` file."""


@dataclass(frozen=True)
class Session:
    """A coding agent's session as its latest hook event described it. `folder` holds its state files."""

    folder: Path
    id: str
    transcript: str
    cwd: str
    user: str
    project: str
    level: str

    def scope(self) -> tuple[str, str]:
        return self.user or login(), self.project or project_of(Path(self.cwd))

    def file(self, suffix: str) -> Path:
        return self.folder / f"{file_stem(self.id)}.{suffix}"

    def load(self) -> Progress:
        try:
            progress: Progress = adapter(Progress).validate_json(self.file("progress").read_bytes())
        except (FileNotFoundError, ValueError):
            return Progress(*self.scope())
        return progress

    def save(self, progress: Progress) -> None:
        (self.folder / ".gitignore").write_bytes(b"*\n")  # The store may lie in a repository.
        with replacing(self.file("progress")) as file:
            file.write(adapter(Progress).dump_json(progress))


def project_of(folder: Path) -> str:
    """Return the path of the git repository that holds a folder or its worktree; else the folder's own."""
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


def login() -> str:
    try:
        return getpass.getuser()
    except (OSError, KeyError):  # A container's user may have no name.
        return "user"
