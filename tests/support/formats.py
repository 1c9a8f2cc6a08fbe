"""For the tests of what each release stored."""

import contextlib
import json
import shutil
import sqlite3

from click.testing import CliRunner
from commands import app
from paths import ROOT

DERIVED = {
    *("trials", "wins", "streak", "since", "credited", "recent"),
    *("kin", "roles", "seen", "evidence", "steering", "asked", "gists", "ends"),
}
"""The fields in which earlier formats kept counts, and what they had worked out from other records."""
FROM_EPISODES = {"outcomes", "concluded", "labels"}


def run(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)))
    assert done.exit_code == 0, done.output
    return done.stdout


def unpack(name, folder):
    """The store in one of the archives that a release wrote, such as "format_1/store"."""
    shutil.unpack_archive(ROOT / "tests" / f"{name}.tar.xz", folder, filter="data")
    return folder / "store"


def exported(where):
    """By id, the records of a store."""
    return {line["id"]: line for line in map(json.loads, run("export", "--store", where).splitlines()[1:-1])}


def values_in(folder):
    """The encoded records that the database holds in its tables, and those in its log."""
    with contextlib.closing(sqlite3.connect(folder / "chroma.sqlite3")) as database:
        live = [value for (value,) in database.execute("SELECT string_value FROM embedding_metadata")]
        rows = [
            json.loads(row or "{}") for (row,) in database.execute("SELECT metadata FROM embeddings_queue")
        ]
    logged = [value for row in rows for value in row.values()]
    return [[value for value in each if isinstance(value, str)] for each in (live, logged)]


def left_in(folder, before):
    """The pieces of the records of `before` that are deleted, yet still among the folder's bytes."""
    data = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    live = " ".join(values_in(folder)[0])
    pieces = {
        value[at : at + 40]
        for each in before
        for value in each
        if len(value) > 80
        for at in (0, len(value) - 40)
    }
    deleted = [piece for piece in pieces if piece not in live]
    assert deleted
    return [piece for piece in deleted if piece.encode() in data]


def within(now, then):
    """`now` without the fields that have been added since `then`, at any depth."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {name: within(now[name], then[name]) for name in now if name in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return [*map(within, now, then)]
    return now


def assert_whole(folder, export, changed=None):
    """The store is sound, and has every fact of the export. `changed` has the new values, by record id."""
    run("check", "--store", folder)
    then = [json.loads(line) for line in export.read_text(encoding="utf-8").splitlines()]
    now = exported(folder)
    for record in (each for each in then[1:-1] if each["record"] not in ("distilled", "scale")):
        derived = DERIVED | (FROM_EPISODES if record["record"] == "step" else set())
        facts = {name: value for name, value in record.items() if name not in derived}
        facts |= (changed or {}).get(record["id"], {})
        assert within(now[record["id"]], facts) == facts
