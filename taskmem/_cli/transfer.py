"""`taskmem import` and `taskmem export`."""

import codecs
import gzip
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import click

from taskmem._cli import common
from taskmem._core.errors import InputError


def _known_encoding(_context: click.Context, _option: click.Parameter, name: str | None) -> str | None:
    try:
        b"x".decode(name or "utf-8", "ignore")
    except LookupError:
        raise click.BadParameter(f"{name!r} is not a text encoding. Try cp1252 or gbk.") from None
    return name and codecs.lookup(name).name


@click.command("import")
@click.argument(
    "paths", nargs=-1, metavar="[FILE|FOLDER|-]...", type=click.Path(exists=True, allow_dash=True)
)
@common.store_option
@common.scope_options
@click.option("--embedder", metavar="MODEL", help="The embedder of a new store. An export names its own.")
@click.option(
    "--encoding", metavar="NAME", callback=_known_encoding, help="For files that are not UTF-8 or UTF-16."
)
@common.policy_option
@common.zh_option
@common.json_option
@common.asynchronous
async def import_files(
    paths: tuple[str, ...],
    store: str,
    user: str | None,
    project: str | None,
    embedder: str | None,
    encoding: str | None,
    policy: str | None,
    zh: bool,
    as_json: bool,
) -> None:
    """Store the conversations in files, folders or standard input.

    Message lists, episodes with `success` and `reward`, ShareGPT, ATIF, Claude Code and Codex logs and
    taskmem's own exports are recognised by their content, gzipped or not. A bad line is named and skipped,
    the good ones are kept, and the exit status is then 1.
    """
    from taskmem._cli.importer import Importer

    if not paths and sys.stdin.isatty():
        raise click.UsageError("Name a file or a folder, or pipe a log to standard input.")
    async with common.open_memory(
        store, create=True, user=user, project=project, policy=policy, zh=zh
    ) as memory:
        tally = await Importer(memory, embedder, encoding).run(paths or ("-",))
    if as_json:
        common.say_json(tally.as_data())
    else:
        common.say(tally.as_text())
    if tally.failed:
        raise SystemExit(1)


@click.command()
@click.argument("file", required=False, type=click.Path(dir_okay=False, allow_dash=True))
@click.option("-o", "--output", type=click.Path(dir_okay=False, allow_dash=True), help="The same as FILE.")
@common.store_option
@click.option("--user", metavar="NAME", help="Only this user's records, in every project.")
@click.option("--project", metavar="NAME", help="Only this project's records, of every user.")
@common.json_option
@common.asynchronous
async def export(
    file: str | None, output: str | None, store: str, user: str | None, project: str | None, as_json: bool
) -> None:
    """Write everything but caches as JSON Lines, to FILE (.gz compresses) or standard output.

    Importing it into an empty store gives the same records and recalls. This is also how to erase for good:
    Chroma keeps deleted text in its file, so forget, export, import into a new store and delete the old one.
    """
    from taskmem._core import transfer

    target = file or output or "-"
    async with common.open_memory(store, user=user, project=project) as memory:
        with _writing(target) as stream:
            counts = await transfer.export(
                memory._parts.db, memory._scope, lambda line: stream.write(line.encode())
            )
    if as_json and target != "-":
        common.say_json({"file": target, "records": counts})
    elif target != "-":
        listed = ", ".join(f"{counts.get(kind, 0):,} {kind}s" for kind in ("episode", "step", "note"))
        common.say(f"Exported {listed} to {target}.")


@contextmanager
def _writing(target: str) -> Iterator[IO[bytes] | io.BufferedIOBase]:
    """A file that only its owner can read, and that replaces an earlier one only once it is whole."""
    path = Path(target).expanduser()
    try:
        if target == "-" or (path.exists() and not path.is_file()):
            # A slow reader, such as a pager, must not keep the store from its other users.
            with tempfile.TemporaryFile() as spool, click.open_file(target, "wb") as stream:
                yield spool
                spool.seek(0)
                shutil.copyfileobj(spool, stream)
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with os.fdopen(handle, "wb") as file:
                if path.suffix == ".gz":
                    with gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
                        yield packed
                else:
                    yield file
                file.flush()
                os.fsync(handle)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write the export to {target}: {error.strerror or error}.") from None
