"""Commands that look after a store: check, reindex and serve."""

import contextlib
from collections.abc import Iterator

import click

import taskmem
from taskmem._cli import common
from taskmem._cli.common import counted, say, say_json
from taskmem._core.errors import InputError

_COUNTED = ("step", "note", "episode")


@click.command()
@common.store_option
@common.json_option
@common.asynchronous
async def check(store: str, as_json: bool) -> None:
    """Verify every record and the index.

    A damaged index is rebuilt, as on any opening. The exit status is 1 if a fault remains.
    """
    from taskmem._backends.choose import embedder_for
    from taskmem._backends.chroma.embedded.sealed import SealedEngine
    from taskmem._backends.chroma.old_store import migrate
    from taskmem._core.model.scope import Scope
    from taskmem._core.storage.database import Database
    from taskmem._core.storage.embedding import Embedding, has_outdated_vectors
    from taskmem._core.upkeep.audit import audit, missed_by_index

    def examine_files(_: object) -> tuple[list[str], list[str]]:
        if isinstance(engine := opened._store.layout.engine, SealedEngine):
            return engine.rebuilt, engine.seal.database_faults()
        return [], []

    with _existing(store) as opened:
        db = Database(opened._reader, Embedding(None, embedder_for), migrate)
        rebuilt, faults = await db.write(examine_files)
        found, in_records = await audit(db, Scope())
        faults += in_records
        missed = 0 if faults else await missed_by_index(db, Scope(), mend=False)
        outdated = await db.read(lambda tx: has_outdated_vectors(tx.manifest))
    if as_json:
        counts = {f"{kind}s": found[kind] for kind in _COUNTED}
        index = {"rebuilt": rebuilt, "missed": missed, "outdated": outdated}
        say_json({"ok": not faults, **counts, **index, "faults": faults})
    else:
        for line in [f"Rebuilt the index of {name}." for name in rebuilt] + faults:
            say(line)
        if missed:
            say(f"The index misses {counted(missed, 'record')}. To mend that, run: taskmem maintain")
        if outdated:
            say("taskmem 0.1.0 made the vectors, so searches miss some steps. Run: taskmem reindex")
        held = ", ".join(counted(found[kind], kind) for kind in _COUNTED)
        say(f"{'NOT OK' if faults else 'OK'}: {held} in {opened.location}")
    if faults:
        raise SystemExit(1)


@click.command()
@common.store_option
@click.option("--embedder", metavar="NAME", help="Change to this Hugging Face name, folder or openai:MODEL.")
@common.asynchronous
async def reindex(store: str, embedder: str | None) -> None:
    """Embed every step, note and rule again.

    The store stays in use meanwhile, and switches to the new index all at once. Stopping this loses nothing.
    """
    from tqdm import tqdm

    with _existing(store) as opened, tqdm(unit=" records", disable=None, leave=False) as bar:

        def progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        count = await opened.reindex(common.embedder_named(embedder) if embedder else None, progress=progress)
        with opened._store.lock(write=False):
            model = opened._reader.view().manifest["embedder"]
    say(f"Reindexed {counted(count, 'record')} with {model}.")


@click.command()
@common.store_option
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks one.")
def serve(store: str, port: int) -> None:
    """Share a folder among busy processes, through a server on loopback.

    It holds the folder until it is stopped. It answers your own user's programs, and others only if they send
    the TASKMEM_STORE_TOKEN that it was started with.
    """
    from taskmem._backends.chroma.embedded.serve import serve as run_server
    from taskmem._backends.chroma.store import read_timeout, resolve_folder

    if "://" in store:
        raise InputError("taskmem serve needs a folder, not a URL. Name one with --store.")
    folder = resolve_folder(store)
    run_server(folder, port, read_timeout(None), lambda url: say(f"Serving {folder} at {url}"))


@contextlib.contextmanager
def _existing(store: str) -> Iterator["taskmem.ChromaDB"]:
    common.require_store(store)
    opened = taskmem.ChromaDB(url=store) if "://" in store else taskmem.ChromaDB(persist_directory=store)
    with contextlib.closing(opened):
        yield opened
