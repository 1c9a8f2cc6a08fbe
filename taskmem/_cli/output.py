"""Writes output files that only their owner can read, since exports and reports quote conversations."""

import gzip
import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import click

from taskmem._core.errors import InputError
from taskmem._core.runtime.files import replacing


@contextmanager
def private_file(target: str) -> Iterator[IO[bytes] | io.BufferedIOBase]:
    """Open a file that only its owner can read. It replaces an earlier one only once it is complete.

    `-` is standard output, and a name that ends in .gz is compressed.
    """
    path = Path(target).expanduser()
    try:
        if target == "-" or (path.exists() and not path.is_file()):
            # A slow reader, such as a pager, must not keep the store from its other users.
            with tempfile.TemporaryFile() as spool, click.open_file(target, "wb") as stream:
                yield spool
                spool.seek(0)
                shutil.copyfileobj(spool, stream)
            return
        with replacing(path.resolve()) as file:
            if path.resolve().suffix == ".gz":
                with gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
                    yield packed
            else:
                yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror or error}.") from None
