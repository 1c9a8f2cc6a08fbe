"""A distiller that is reached through files: a request is ID.txt, and whoever reads it writes ID.out."""

import asyncio
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .study import write_text
from .world import Message, UsageError

POLL_SECONDS = 0.2


class Mailbox:
    def __init__(self, root: Path, name: str) -> None:
        self.folder = root / "asked" / name
        self._done = self.folder / "done"

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Hold this while asking. Requests that an earlier process left unanswered are withdrawn.

        A request holds dates and ids, so it may not come again as it was. The store knows what is unread.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        for path in [*self.pending(), self._done]:
            path.unlink(missing_ok=True)
        try:
            yield
        finally:
            self._done.touch()

    async def ask(self, messages: list[Message]) -> str:
        text = "\n\n".join(f"<{turn['role']}>\n{turn['content']}\n</{turn['role']}>" for turn in messages)
        request = self.folder / f"{hashlib.sha256(text.encode()).hexdigest()[:8]}.txt"
        write_text(request, text)
        while not request.with_suffix(".out").exists():
            await asyncio.sleep(POLL_SECONDS)
        return request.with_suffix(".out").read_text(encoding="utf-8")

    def pending(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("*.txt") if not path.with_suffix(".out").exists())

    def is_done(self) -> bool:
        return self._done.exists()

    def answer(self, request: str, reply: str) -> None:
        if request not in (path.stem for path in self.pending()):
            raise UsageError(f"No request {request} is waiting. Ask for the next with `request`.")
        if not reply.strip():
            raise UsageError("The reply is empty. Give it on standard input.")
        write_text(self.folder / f"{request}.out", reply)
