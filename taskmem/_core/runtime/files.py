"""Replaces a file atomically. It imports little, since a coding agent's hooks load it on every prompt."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedWriter


@contextmanager
def replacing(path: str | os.PathLike[str], mode: int = 0o600) -> Iterator[BufferedWriter]:
    """Yield a new file that replaces `path` when the `with` ends. An error or crash leaves the old file."""
    folder, name = os.path.split(os.path.abspath(path))
    os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, f".{name}.{os.urandom(4).hex()}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
