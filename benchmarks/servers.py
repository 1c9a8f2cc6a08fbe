"""Starts a server in a process of its own, for the benchmarks and the tests."""

import os
import re
import socket
import subprocess
import sys
import threading
import time
from typing import Self

import httpx


class Server:
    """Runs Python with `arguments`, which must print "Serving" and a loopback URL once it listens."""

    def __init__(self, *arguments: object, env: dict[str, str] | None = None) -> None:
        self._arguments, self._env = [str(argument) for argument in arguments], env
        self.output: list[str] = []

    def start(self) -> Self:
        self.process = subprocess.Popen(
            [sys.executable, *self._arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=self._env,
        )
        assert self.process.stdout
        for line in self.process.stdout:
            self.output.append(line)
            if found := re.search(r"Serving .*?(http://[\d.]+:\d+\S*)", line):
                self.url = found[1]
                self._reader = threading.Thread(target=self.output.extend, args=[self.process.stdout])
                self._reader.start()
                return self._once_it_answers()
        raise RuntimeError(f"The server did not start:\n{''.join(self.output)}")

    def stop(self, *, kill: bool = False) -> int:
        (self.process.kill if kill else self.process.terminate)()
        self._reader.join(60)
        with self.process:
            return self.process.wait(60)

    def _once_it_answers(self) -> Self:
        with httpx.Client(trust_env=False) as client:
            while self.process.poll() is None:
                try:
                    client.get(self.url)
                    return self
                except httpx.TransportError:
                    time.sleep(0.02)
        raise RuntimeError(f"The server ended at once:\n{''.join(self.output)}")

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        if self.process.returncode is None:
            self.stop()


class FolderServer(Server):
    """`taskmem serve` over a folder. It keeps its port across restarts."""

    def __init__(self, folder: object) -> None:
        super().__init__("-m", "taskmem", "serve", "--store", folder, "--port", 0)
        self.folder = folder

    def start(self) -> Self:
        super().start()
        self.port = int(self.url.rpartition(":")[2])
        self._arguments[-1] = str(self.port)
        return self


class ChromaServer(Server):
    """Chroma's own server, `chroma run`, over a folder. It keeps its port across restarts."""

    def __init__(self, folder: object) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        # It logs every request, so that goes nowhere. Its threads race when they index records again.
        code = (
            "import os, sys, chromadb_rust_bindings as rust\n"
            f"print('Serving at http://127.0.0.1:{self.port}', flush=True)\n"
            "os.dup2(os.open(os.devnull, os.O_WRONLY), 1)\n"
            "rust.cli(['chroma', *sys.argv[1:]])"
        )
        place = ("--path", folder, "--host", "127.0.0.1", "--port", self.port)
        super().__init__("-c", code, "run", *place, env={**os.environ, "RAYON_NUM_THREADS": "1"})
        self.folder = folder
