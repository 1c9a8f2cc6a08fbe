"""The desk, at which any model with a terminal can be the agent or the distiller."""

import asyncio
import inspect
import json
import secrets
import shlex
import sys
import traceback
from collections import defaultdict
from contextlib import AsyncExitStack
from functools import cache, partial
from pathlib import Path

from .advisors import open_advisor
from .attempt import Advisor, Attempt, save
from .mailbox import POLL_SECONDS, Mailbox
from .shifts import Shift, all_shifts
from .study import Study, write_text
from .world import UsageError

LONGEST_OUTPUT = 24_000
"""A player's terminal may cut longer output, so that is handed over as a file."""
WAIT_SECONDS = 100

USAGE = """\
Commands: brief SHIFT | call SHIFT TOOL JSON [TOOL JSON ...] | sh SHIFT <command | close SHIFT WORDS
  | answer SHIFT <answers | request NAME | reply NAME ID <reply | status"""
CALL_HOW = """\
Call tools like this, one or several at a time:
{desk} call {shift} TOOL '{{"argument": "value"}}' [TOOL JSON ...]
Read your look-ups before you make a change."""
SHELL_HOW = """\
The checkout is reached only through the shell tool, which you call like this:
{desk} sh {shift} <<'END_OF_COMMAND'
any bash, on one line or several
END_OF_COMMAND
Each call starts in the checkout's root. Work as you normally would: look, edit, and run the tests."""
CLOSE_HOW = """\
When a task is done, close it. That prints the next one. It may follow your last call in one command line.
{desk} close {shift} 'What you did, in a sentence.'
Each task starts afresh: decide it only from the text above and what is printed for that task, and not from \
earlier tasks. Output may end with advice from past work. You are not told how you did. Use only these \
commands, and read no file unless the desk names it."""
BATCH_HOW = """\
Decide each task only from the text above and what is printed under that task, which may include advice \
from past work. Guess if you must. Read no file unless the desk names it. Send a line for each task:
{desk} answer {shift} <<'END'
1 the answer to task 1
2 the answer to task 2
END"""
REQUEST_HOW = """\
Request {id} is in the file {path} ({size:,} characters). Read all of it, and no other file. Answer it as \
the model that it is sent to, from that request alone and in exactly the form that it asks for:
{desk} reply {name} {id} <<'END_OF_REPLY'
your whole reply
END_OF_REPLY
That prints the next request."""


class Desk:
    """Each public method is a command of `desk_client.py`, and returns the text to print."""

    COMMANDS = ("brief", "call", "sh", "close", "answer", "request", "reply", "status")

    def __init__(self, root: Path, stack: AsyncExitStack) -> None:
        self._root, self._stack, self._command = root, stack, shlex.quote(str(root / "desk"))
        self._study = cache(partial(Study, root))
        self._advisors: dict[tuple[str, str], Advisor] = {}
        self._opening = asyncio.Lock()
        self._attempts: dict[tuple[str, int], Attempt] = {}
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def handle(self, words: list[str]) -> str:
        if not words or words[0] not in self.COMMANDS:
            raise UsageError(USAGE)
        command, arguments = getattr(self, words[0]), words[1:]
        try:
            inspect.signature(command).bind(*arguments)
        except TypeError:
            raise UsageError(USAGE) from None
        async with self._turns[arguments[0] if arguments else ""]:
            text = await command(*arguments)
        if len(text) <= LONGEST_OUTPUT:
            return text
        path = self._root / "pages" / f"{secrets.token_hex(4)}.txt"
        write_text(path, text)
        return f"The output has {len(text):,} characters, so it is in a file. Read all of it: {path}"

    async def brief(self, name: str) -> str:
        shift = self._shift(name)
        world, left = self._study(shift.study).world, shift.left(self._root)
        names = [schema["function"]["name"] for schema in world.tools]
        how = f"{SHELL_HOW if names == ['shell'] else CALL_HOW}\n{CLOSE_HOW}" if names else BATCH_HOW
        tasks = [await self._show(shift, number) for number in (left[:1] if names else left)]
        return "\n\n".join([world.instructions, how.format(desk=self._command, shift=name), *tasks])

    async def call(self, name: str, *words: str) -> str:
        if not words or len(words) % 2:
            raise UsageError("Give each tool's name and then its arguments, as one word of JSON.")
        attempt = self._current(self._shift(name))
        results = await attempt.act(list(zip(words[::2], words[1::2], strict=True)))
        return "\n\n".join([*results, await attempt.advise()]).strip()

    async def sh(self, name: str, command: str) -> str:
        return await self.call(name, "shell", json.dumps({"command": command.strip()}))

    async def close(self, name: str, words: str) -> str:
        shift = self._shift(name)
        await self._finish(shift, self._current(shift), words)
        left = shift.left(self._root)
        return f"Closed.\n\n{await self._show(shift, left[0])}" if left else "Closed. Your shift is over."

    async def answer(self, name: str, lines: str) -> str:
        shift = self._shift(name)
        self._current(shift)
        answers = dict(line.strip().partition(" ")[::2] for line in lines.splitlines() if line.strip())
        places = {str(shift.numbers.index(number) + 1): number for number in shift.left(self._root)}
        if self._study(shift.study).world.tools or answers.keys() != places.keys():
            raise UsageError(f"Answer as `brief {name}` says, with one line for each task that it shows.")
        for place, number in places.items():
            await self._finish(shift, self._attempts[name, number], answers[place])
        return "Your shift is over."

    async def request(self, name: str) -> str:
        mailbox = self._mailbox(name)
        for _ in range(int(WAIT_SECONDS / POLL_SECONDS)):
            if mailbox.is_done():
                return "There are no more requests. You are done."
            for path in mailbox.pending():
                size = len(path.read_text(encoding="utf-8"))
                return REQUEST_HOW.format(desk=self._command, name=name, id=path.stem, path=path, size=size)
            await asyncio.sleep(POLL_SECONDS)
        return f"The next request is not ready. Wait for it with: {self._command} request {name}"

    async def reply(self, name: str, request: str, text: str) -> str:
        self._mailbox(name).answer(request, text)
        return await self.request(name)

    async def status(self) -> str:
        lines = []
        for shift in sorted(all_shifts(self._root).values(), key=lambda shift: (shift.study, shift.arm)):
            if left := shift.left(self._root):
                begun = len(left) < len(shift.numbers) or (shift.name, left[0]) in self._attempts
                progress = f"{len(left)} of {len(shift.numbers)} left" if begun else "not begun"
                lines.append(f"{shift.name} {shift.study} {shift.arm}: {progress}")
        for folder in sorted(self._root.glob("asked/*")):
            if not (mailbox := Mailbox(self._root, folder.name)).is_done():
                lines.append(f"distiller {folder.name}: {len(mailbox.pending())} waiting")
        return "\n".join(lines) or "Everything is finished."

    def _shift(self, name: str) -> Shift:
        shift = all_shifts(self._root).get(name)
        if shift is None:
            raise UsageError(f"There is no shift {name}.")
        if not shift.left(self._root):
            raise UsageError("Your shift is over.")
        return shift

    def _mailbox(self, name: str) -> Mailbox:
        if name not in (folder.name for folder in self._root.glob("asked/*")):
            raise UsageError(f"Nothing is learning under the name {name}.")
        return Mailbox(self._root, name)

    def _current(self, shift: Shift) -> Attempt:
        attempt = self._attempts.get((shift.name, shift.left(self._root)[0]))
        if attempt is None:
            raise UsageError(f"No task is open. Start it afresh with: {self._command} brief {shift.name}")
        return attempt

    async def _show(self, shift: Shift, number: int) -> str:
        """Open a task if it is not open, and return it with its advice and all that was done on it."""
        study = self._study(shift.study)
        if (shift.name, number) not in self._attempts:
            async with self._opening:
                if (shift.study, shift.arm) not in self._advisors:
                    self._advisors[shift.study, shift.arm] = await open_advisor(study, shift.arm, self._stack)
            attempt = Attempt(study.world, study.world.tasks[number], self._advisors[shift.study, shift.arm])
            await attempt.advise()
            self._attempts[shift.name, number] = attempt
        attempt = self._attempts[shift.name, number]
        parts = [attempt.shown[0]["content"].removeprefix(study.world.instructions).strip()]
        parts += [message["content"] or json.dumps(message["tool_calls"]) for message in attempt.shown[1:]]
        title = f"=== Task {shift.numbers.index(number) + 1} of {len(shift.numbers)} ==="
        return "\n".join([title, *filter(None, parts)])

    async def _finish(self, shift: Shift, attempt: Attempt, words: str) -> None:
        del self._attempts[shift.name, attempt.task.number]
        save(self._study(shift.study), shift.arm, await attempt.finish(words))


async def serve(root: Path) -> None:
    """Listen on loopback until the process is ended, and write the players' command to ROOT/desk.

    The desk runs shell commands, so it answers only a client that has the key in that file.
    """
    key = secrets.token_hex(16)

    async def respond(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            given, *words = (await reader.read()).decode(errors="replace").split("\0")
            if not secrets.compare_digest(given.encode(), key.encode()):
                raise UsageError("The key is wrong. Use the command that `serve` wrote.")
            status, text = 0, await desk.handle(words)
        except UsageError as error:
            status, text = 1, str(error)
        except Exception as error:  # noqa: BLE001
            traceback.print_exc()
            status, text = 2, f"The desk failed with {error!r}. Stop, and report this."
        writer.write(f"{status}{text}\n".encode(errors="replace"))
        writer.close()

    async with AsyncExitStack() as stack:
        desk = Desk(root, stack)
        server = await asyncio.start_server(respond, "127.0.0.1", 0)
        client = shlex.join([sys.executable, "-IS", str(Path(__file__).with_name("desk_client.py"))])
        settings = f"DESK_PORT={server.sockets[0].getsockname()[1]} DESK_KEY={key}"
        command = root / "desk"
        command.touch()
        command.chmod(0o700)
        command.write_text(f'#!/bin/sh\n{settings} exec {client} "$@"\n')
        print(f"The desk is open: {command}", flush=True)
        await server.serve_forever()
