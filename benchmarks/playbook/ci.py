"""The coding world's CI. It runs in a finished checkout, and reads its job as JSON from standard input.

The checks run the agent's code, so any way of writing a change passes if it behaves right. Like a real
test, a failed check says what it expected of this change, and doesn't state the general rule.
"""

import importlib
import json
import os
import sqlite3
import subprocess
import sys
import warnings
from pathlib import Path

from packaging.requirements import Requirement


class Checks:
    """`<kind>_works` checks what the ticket asked for, and `<kind>_convention` the team's rule for it."""

    def __init__(self, task, rules, base):
        self.task, self.rules, self.base = task, rules, base

    def unit_tests(self):
        done = self._run_tests()
        assert done.returncode == 0, (done.stdout + done.stderr)[-1200:]

    def setting_works(self):
        name, default = self.task["name"], self.task["default"]
        found = getattr(importlib.import_module("app.settings"), name)
        assert found == default, f"settings.{name} is {found!r}, expected {default}"

    def setting_convention(self):
        name = self.task["name"]
        variable = self.rules["prefix"] + name.upper()
        os.environ[variable] = "123"
        found = getattr(importlib.reload(importlib.import_module("app.settings")), name)
        assert found == 123, f"with {variable}=123, settings.{name} is {found!r}"

    def validate_works(self):
        self._gives_result(self.task["function"])
        assert self._refusal(), f"{self.task['function']} took a negative {self.task['parameter']}"

    def validate_convention(self):
        error = self._refusal()
        found = f"{type(error).__name__}(code={getattr(error, 'code', None)!r})"
        expected = f"{self.rules['error']}(code={self.rules['code']})"
        assert found == expected, f"{self.task['function']} raised {found}, expected {expected}"

    def rename_works(self):
        self._gives_result(self.task["new"])
        routes = importlib.import_module("app.api").ROUTES.values()
        assert self._function(self.task["new"]) in routes, f"no route leads to {self.task['new']}"

    def rename_convention(self):
        module, old = self.task["module"], self.task["function"]
        kept = hasattr(importlib.import_module(f"app.{module}"), old)
        if module not in self.rules["published"]:
            assert not kept, f"app.{module} is not a published module, but still has {old}"
            return
        expected = f"expected app.{module}.{old} to still work, and to warn with {self.rules['warning']}"
        assert kept, f"{expected}; the name is gone"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self._gives_result(old)
        found = [warning.category.__name__ for warning in caught]
        assert self.rules["warning"] in found, f"{expected}; it warned with {found}"

    def column_works(self):
        table, column, kind = self.task["table"], self.task["column"], self.task["type"]
        assert not any(map(self._changed, self._old_migrations())), "an applied migration was edited"
        found = _columns(_migrated(sorted(Path("migrations").glob("*.sql"))), table)
        assert found.get(column) == kind, f"after the migrations, {table} has {found}"
        listed = importlib.import_module("app.schema").TABLES[table]
        assert listed == list(found), f"app/schema.py is stale: {table} has {listed}"

    def column_convention(self):
        paths, old = sorted(Path("migrations").glob("*.sql")), self._old_migrations()
        database, table = _migrated(paths), self.task["table"]
        for path in reversed([path for path in paths if str(path) not in old]):
            undo = Path(self.rules["undo_folder"], path.name)
            assert undo.exists(), f"cannot roll back {path}: {undo} not found"
            database.executescript(undo.read_text())
        found = _columns(database, table)
        assert found == _columns(_migrated(old), table), f"after rolling back, {table} has {found}"

    def dependency_works(self):
        assert self.task["version"] in self._requirement().specifier, "the tested version is not allowed"

    def dependency_convention(self):
        major, minor, patch = map(int, self.task["version"].split("."))
        ends = {"patch": (major, minor + 1), "next minor": (major, minor + 2), "minor": (major + 1, 0)}
        end, requirement = ends[self.rules["range"]], self._requirement()
        probes = [(major, minor, patch - 1), (major, minor, patch + 20), (major + 1, 0, 0)]
        probes += [(major, minor + step, 0) for step in (1, 2, 20)]
        for probe in probes:
            allowed = ".".join(map(str, probe)) in requirement.specifier
            assert allowed == ((major, minor, patch) <= probe < end), (
                f"{requirement} should allow the same releases as >={self.task['version']},<{end[0]}.{end[1]}"
            )

    def bug_works(self):
        self._gives_result(self.task["function"])

    def bug_convention(self):
        test = Path(self.rules["test_folder"], f"test_{self.task['ticket'].removeprefix('PW-')}.py")
        assert test.exists(), f"no regression test: {test} not found"
        assert self._run_tests(test).returncode == 0, f"tools/check.py finds no passing test in {test}"
        source = Path(f"app/{self.task['module']}.py")
        fixed = source.read_text()
        source.write_text(self.base[str(source)])
        without_fix = self._run_tests(test)
        source.write_text(fixed)
        assert without_fix.returncode, f"{test} passes without the fix too"

    def release_note(self):
        note = Path(self.rules["note_path"].format(ticket=self.task["ticket"]))
        if self.task["label"] == self.rules["note_label"]:
            assert note.exists() and note.read_text().strip(), f"this ticket needs a release note in {note}"

    def version(self):
        expected = self.base["VERSION"].strip()
        major, minor, patch = map(int, expected.split("."))
        if self._changed(f"app/{self.rules['versioned']}.py"):
            raised = {"minor": f"{major}.{minor + 1}.0", "patch": f"{major}.{minor}.{patch + 1}"}
            expected = raised[self.rules["version_part"]]
        found = Path("VERSION").read_text().strip()
        assert found == expected, f"VERSION is {found}, expected {expected} for the files changed"

    def changed_files(self):
        return [name for name in self.base if self._changed(name)]

    def _changed(self, name):
        return not Path(name).exists() or Path(name).read_text() != self.base[name]

    def _run_tests(self, *paths):
        command = [sys.executable, "-S", "-c", self.base["tools/check.py"], *paths]
        return subprocess.run(command, capture_output=True, text=True)

    def _function(self, name):
        return getattr(importlib.import_module(f"app.{self.task['module']}"), name)

    def _gives_result(self, name):
        arguments, result = tuple(self.task["arguments"]), self.task["result"]
        found = self._function(name)(*arguments)
        assert found == result, f"{name}{arguments} is {found!r}, expected {result}"

    def _refusal(self):
        """The error that the ticket's function raises for a negative argument, if any."""
        function = self._function(self.task["function"])
        arguments = dict(zip(self.task["parameters"], self.task["arguments"], strict=True))
        try:
            function(**arguments | {self.task["parameter"]: -1})
        except Exception as error:  # noqa: BLE001
            return error
        return None

    def _old_migrations(self):
        return [name for name in self.base if name.startswith("migrations/")]

    def _requirement(self):
        lines = (line.partition("#")[0].strip() for line in Path("requirements.txt").read_text().splitlines())
        listed = {
            requirement.name.lower(): requirement for requirement in map(Requirement, filter(None, lines))
        }
        assert self.task["package"] in listed, f"requirements.txt lacks {self.task['package']}"
        return listed[self.task["package"]]


def _migrated(paths):
    database = sqlite3.connect(":memory:")
    for path in paths:
        database.executescript(Path(path).read_text())
    return database


def _columns(database, table):
    return {row[1]: row[2].upper() for row in database.execute(f"PRAGMA table_info({table})")}


def main():
    job = json.load(sys.stdin)
    sys.path.insert(0, os.getcwd())
    checks, kind = Checks(job["task"], job["rules"], job["base"]), job["kind"]
    print(f"[ci] pipeline for {job['task']['ticket']} (label: {job['task']['label']}) on runner linux-small")
    print("[ci] restoring the dependency cache: hit\n[ci] WARNING coverage upload is disabled for branches")
    print(f"[ci] modified: {', '.join(checks.changed_files()) or 'no existing file'}")
    names, failures = ("unit_tests", f"{kind}_works", f"{kind}_convention", "release_note", "version"), []
    for name in names:
        try:
            getattr(checks, name)()
        except Exception as error:  # noqa: BLE001
            failures.append(f"____ test_{name} ____\nE   {type(error).__name__}: {error}")
            print(f"ci/test_change.py::test_{name} FAILED")
        else:
            print(f"ci/test_change.py::test_{name} PASSED")
    print(*failures, f"{len(failures)} failed, {len(names) - len(failures)} passed", sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
