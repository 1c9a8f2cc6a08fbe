"""Embedded Chroma after `fork`.

The engine's threads do not survive a fork. In the child, an inherited engine hangs when it is used or freed,
and a new one hangs too, on the process-wide thread pool. So such a child runs its engine in a fresh
interpreter.
"""

import contextlib
import ctypes
import functools
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

from taskmem._backends.chroma.embedded.engine import BINDINGS, LocalEngine
from taskmem._core.errors import StoreError

_ENGINES: "weakref.WeakSet[LocalEngine | _Apart]" = weakref.WeakSet()
_inherited = False


def start_engine(folder: str | None, locks: Sequence[int] = ()) -> LocalEngine:
    """An engine that works in this process. The descriptors in `locks` stay open for as long as it runs."""
    engine = _Apart(folder, locks) if _inherited else LocalEngine(folder)
    _ENGINES.add(engine)
    return cast(LocalEngine, engine)


def in_child(action: Callable[[], None]) -> None:
    """Run `action` in the child of every fork, in the order of these calls."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


class _Apart:
    """A LocalEngine in a process of its own, which ends when its input does."""

    write_batch, page, is_remote = LocalEngine.write_batch, LocalEngine.page, False

    def __init__(self, folder: str | None, locks: Sequence[int]) -> None:
        self.location = folder or "memory"
        self._turn = threading.Lock()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=locks,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        try:
            self._ask("start", folder)
        except StoreError:
            self.close()
            raise

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._ask, method)

    def _ask(self, method: str, *args: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        with self._turn:
            try:
                self.process.stdin.write(pickle.dumps((method, args)))
                self.process.stdin.flush()
                answer = pickle.load(self.process.stdout)
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                raise StoreError(
                    f"The process that ran Chroma for {self.location} ended. Try again."
                ) from error
        if isinstance(answer, StoreError):
            raise answer
        return answer

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.process.communicate()


def _abandon_engines() -> None:
    global _inherited
    _inherited = BINDINGS in sys.modules
    for engine in list(_ENGINES):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))  # Never freed, not even at exit.
        if isinstance(engine, _Apart):
            # Our copy of its input would keep it, and the folder's lock, alive after its owner.
            with open(os.devnull, "r+b") as nothing:
                for pipe in (engine.process.stdin, engine.process.stdout):
                    if pipe and not pipe.closed:
                        os.dup2(nothing.fileno(), pipe.fileno())
    _ENGINES.clear()


def _answer_calls() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    engine = None
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            method, args = pickle.load(sys.stdin.buffer)
            answer = None
            try:
                if method == "start":
                    engine = LocalEngine(*args)
                else:
                    answer = getattr(engine, method)(*args)
            except StoreError as error:
                answer = error
            answers.write(pickle.dumps(answer))
            answers.flush()


in_child(_abandon_engines)

if __name__ == "__main__":
    _answer_calls()
