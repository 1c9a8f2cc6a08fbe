"""For the tests of what each release stored."""

import json

from click.testing import CliRunner

from taskmem._cli.app import app

DERIVED = {
    *("trials", "wins", "streak", "since", "credited", "recent"),
    *("kin", "roles", "seen", "evidence", "steering", "asked", "gists"),
}
"""The fields in which earlier formats kept counts, and what they had worked out from other records."""


def run(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)))
    assert done.exit_code == 0, done.output
    return done.stdout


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
    now = {line.get("id"): line for line in map(json.loads, run("export", "--store", folder).splitlines())}
    for record in (each for each in then[1:-1] if each["record"] not in ("distilled", "scale")):
        facts = {name: value for name, value in record.items() if name not in DERIVED}
        facts |= (changed or {}).get(record["id"], {})
        assert within(now[record["id"]], facts) == facts
