"""Finds files and streams their text, however it was compressed and encoded."""

import codecs
import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from taskmem._core.errors import InputError

UNDECODED = "\udfff"
"""Replaces bytes that are not valid in a file's encoding. No valid text holds this character."""

_CHUNK = 1 << 16
_SUFFIXES = {".json", ".jsonl", ".ndjson", ".traj", ".eval"}
_PACKED = (b"BZh", b"\xfd7zX", b"(\xb5/\xfd", b"PAR1")

codecs.register_error("taskmem", lambda error: (UNDECODED, getattr(error, "end", 0)))


def files_under(folder: Path) -> Iterator[Path]:
    """Yield the files in a folder and its subfolders, in a fixed order and without hidden ones."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if path.is_file())


def named_like_json(path: Path) -> bool:
    return not _SUFFIXES.isdisjoint(suffix.lower() for suffix in path.suffixes)


def text_in(path: Path) -> Iterator[str]:
    """Open a file and return its text in pieces. Raise InputError at once if it cannot be opened."""
    try:
        return text_of(path.open("rb"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def text_of(stream: IO[bytes], encoding: str | None = None) -> Iterator[str]:
    """Yield a stream's text in pieces, with `\\n` for every kind of line end, and then close the stream."""
    try:
        with io.BufferedReader(cast(io.RawIOBase, stream), _CHUNK) as source:
            if source.peek(4).startswith(b"PK\3\4"):
                yield from _inspect_samples(stream)
                return
            data = gzip.GzipFile(fileobj=source) if source.peek(2).startswith(b"\x1f\x8b") else source
            if (piece := data.read(4)).startswith(_PACKED):
                raise InputError("this is a bzip2, xz, zstd or Parquet file. Unpack it to JSON Lines first.")
            marked = json.detect_encoding(piece)
            decoder = codecs.getincrementaldecoder(encoding if encoding and marked == "utf-8" else marked)
            lines = io.IncrementalNewlineDecoder(decoder("taskmem"), translate=True)
            while piece:
                yield lines.decode(piece)
                piece = data.read1(_CHUNK)  # Unlike read, this returns all that precedes damage in a gzip.
            yield lines.decode(b"", final=True)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError("the gzip data is cut off or damaged here. Copy the file again.") from None
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror or error}.") from None


def _inspect_samples(stream: IO[bytes]) -> Iterator[str]:
    """Yield the text of the samples in one of Inspect's `.eval` archives."""
    if sys.version_info >= (3, 14):
        import zipfile

        from compression import zstd
    else:
        from backports import zstd
        from backports.zstd import zipfile

    if not stream.seekable():
        raise InputError("a zip file cannot be read from a pipe. Name the file instead.")
    try:
        with zipfile.ZipFile(stream) as archive:
            names = [name for name in dict.fromkeys(archive.namelist()) if name.startswith("samples/")]
            if not names:
                raise InputError("this zip file is no Inspect log. Unpack it, or save a workbook as CSV.")
            for name in names:
                with io.TextIOWrapper(archive.open(name), "utf-8", "taskmem") as sample:
                    while piece := sample.read(_CHUNK):
                        yield piece
                yield "\n"
    except (zipfile.BadZipFile, zstd.ZstdError, zlib.error, EOFError, RuntimeError):
        raise InputError("the zip data is cut off, damaged or locked. Copy the file again.") from None
