"""A temporary git checkout in which commands run. It is no sandbox: a command has the user's own rights."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

TIMEOUT_SECONDS = 60
OUTPUT_BYTES = 8000
KEPT_BYTES = 10_000_000
TIMED_OUT = 124


class Checkout:
    def __init__(self, files: dict[str, str]) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="checkout-")
        home = Path(self._temporary.name)
        self._folder = home / "parcelworks"
        for name, text in files.items():
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / name).write_text(text)
        (home / "bin").mkdir()
        for name in ("python", "python3"):
            (home / "bin" / name).symlink_to(Path(sys.executable).resolve())
        self._environment = {
            "PATH": f"{home / 'bin'}:{os.defpath}",
            "HOME": str(home),
            "LANG": "C.UTF-8",
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
        }
        commit = "git -c user.name=dev -c user.email=dev@example.com commit -qm 'Import the service'"
        output, status = self.run(["bash", "-c", f"git init -q && git add . && {commit}"])
        if status:
            raise OSError(f"The coding world needs bash and git: {output}")

    def run(self, command: list[str], stdin: str = "") -> tuple[str, int]:
        """The command's output, without its middle if it is long, and its exit status."""
        with tempfile.TemporaryFile() as output:
            # Output goes through a pipe, since `> /dev/stderr` would empty a file. `head` bounds its size.
            head = ["head", "-c", str(KEPT_BYTES)]
            with (
                subprocess.Popen(head, stdin=subprocess.PIPE, stdout=output) as relay,
                subprocess.Popen(
                    command,
                    cwd=self._folder,
                    env=self._environment,
                    stdin=subprocess.PIPE,
                    stdout=relay.stdin,
                    stderr=relay.stdin,
                    start_new_session=True,
                ) as process,
            ):
                try:
                    process.communicate(stdin.encode(), timeout=TIMEOUT_SECONDS)
                    status = process.returncode
                except subprocess.TimeoutExpired:
                    status = TIMED_OUT
                with suppress(ProcessLookupError):  # End whatever the command left running.
                    os.killpg(process.pid, signal.SIGKILL)
                with suppress(subprocess.TimeoutExpired):  # A detached process may still hold the pipe.
                    relay.communicate(timeout=5)
                relay.kill()
            excess = output.seek(0, os.SEEK_END) - OUTPUT_BYTES
            output.seek(0)
            text = output.read(OUTPUT_BYTES // 2)
            if excess > 0:
                output.seek(excess, os.SEEK_CUR)
                text += f"\n[{excess} bytes left out]\n".encode()
            text += output.read()
        if status == TIMED_OUT:
            text += b"\nTimed out."
        return text.decode(errors="replace").rstrip(), status

    def remove(self) -> None:
        self._temporary.cleanup()
