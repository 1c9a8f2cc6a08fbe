"""The second world: a coding agent with one shell tool, in a repository whose CI enforces private rules."""

import json
import random
import sys
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

from . import repository
from .repository import ERRORS, FORMULAS, MODULES, TABLES
from .shell import Checkout
from .world import Task, Workspace, World, tool

INSTRUCTIONS = """\
You are a developer on parcelworks, a Python service. Carry out the ticket with your one tool, \
shell(command), which runs bash in the root of a fresh checkout. You cannot ask anyone, and there is no \
network. Stay inside the checkout. Read the code before you change it, and run `python tools/check.py` \
before you finish. Don't commit. When you have finished, CI checks the working tree. It also enforces the \
team's conventions, which are not written down in the repository."""

KINDS = ("setting", "validate", "rename", "column", "dependency", "bug")
LABELS = ("customer", "partner", "internal")
WORDINGS = {
    "setting": (
        "Add an integer setting `{name}` with the default {default}. The environment must be able to set it.",
        "Ops want to tune `{name}` through the environment. Put it with the other settings; it is {default} "
        "unless set.",
        "We need `settings.{name}`: a whole number, {default} by default, overridable per deployment by an "
        "environment variable.",
    ),
    "validate": (
        "`{function}` accepts a negative `{parameter}`. Make it raise an error instead.",
        "Someone passed {parameter}=-3 to `{function}` and got nonsense back. Refuse values below zero.",
        "Add a guard to `{function}`: `{parameter}` must not be negative.",
    ),
    "rename": (
        "Rename `{function}` to `{new}`, and update its callers.",
        "The name `{function}` confuses people. It should be called `{new}` from now on.",
        "Please move our code over from the name `{function}` to `{new}`. The behaviour stays the same.",
    ),
    "column": (
        "Add a nullable {type} column `{column}` to the table `{table}`.",
        "The `{table}` table has to record `{column}` ({type}, may be null). Migrate the database.",
        "Reporting needs an optional {type} field `{column}` on `{table}` in the database.",
    ),
    "dependency": (
        "Add `{package}` to our requirements. We tested version {version}. Don't install it.",
        "Next sprint's work needs the library `{package}`; {version} is known to work. Just declare it.",
        "Declare a dependency on `{package}`, which we tried at {version}. No code uses it yet.",
    ),
    "bug": (
        "`{function}{arguments}` should give {result}, and doesn't. Fix it.",
        "Wrong figure in production: we expected {result} from `{function}{arguments}`. Please repair it.",
        "There is a mistake in `{function}`. For the arguments {arguments} the right answer is {result}.",
    ),
}
RANGES = {
    "patch": "later patch releases, and no other: 2.4.1 becomes >=2.4.1,<2.5",
    "next minor": "releases up to the end of the next minor series: 2.4.1 becomes >=2.4.1,<2.6",
    "minor": "later minor releases, and no new major one: 2.4.1 becomes >=2.4.1,<3",
}
_SUBJECTS = ("upload", "export", "webhook", "courier", "search", "scanner", "mailer")
_COLUMNS = ("region", "notes", "source", "priority", "batch", "external_ref", "archived_at", "owner")
_PACKAGES = ("arrow", "attrs", "babel", "bleach", "cachetools", "croniter", "fastavro", "humanize", "isodate")
_PACKAGES += ("lxml", "marshmallow", "msgpack", "orjson", "pendulum", "pillow", "qrcode", "redis", "rich")


@dataclass(frozen=True)
class Conventions:
    """The values of the eight rules. `rules` says what each means."""

    prefix: str
    error: str
    code: int
    published: list[str]
    warning: str
    undo_folder: str
    range: str
    test_folder: str
    note_label: str
    note_path: str
    versioned: str
    version_part: str

    @classmethod
    def draw(cls, rng: random.Random) -> "Conventions":
        return cls(
            prefix=rng.choice(("PWX_", "SVC_", "PKG2_", "DEPOT_", "OPS_")),
            error=rng.choice(ERRORS),
            code=rng.choice((1207, 2310, 4415, 6120, 7031)),
            published=sorted(rng.sample(sorted(MODULES), 2)),
            warning=rng.choice(("FutureWarning", "PendingDeprecationWarning", "RuntimeWarning")),
            undo_folder=f"migrations/{rng.choice(('undo', 'revert', 'backout'))}",
            range=rng.choice(sorted(RANGES)),
            test_folder=f"tests/{rng.choice(('incidents', 'fixed', 'repro'))}",
            note_label=rng.choice(LABELS),
            note_path=rng.choice(("news/{ticket}.txt", "docs/unreleased/{ticket}.md", "notes/{ticket}.rst")),
            versioned=rng.choice(sorted(MODULES)),
            version_part=rng.choice(("minor", "patch")),
        )

    def rules(self) -> dict[str, str]:
        published = " or ".join(f"app/{module}.py" for module in self.published)
        bumped = {"minor": "3.9.0", "patch": "3.8.3"}[self.version_part]
        return {
            "setting": f"A new setting's environment variable is {self.prefix} and its name in upper case.",
            "validate": f"A new check of an argument raises errors.{self.error} with code={self.code}.",
            "rename": f"A function that is renamed in {published} still works under its old name, which "
            f"warns with {self.warning} when called. In other modules the old name goes.",
            "column": f"A new migration has a file of the same name in {self.undo_folder}/ that undoes it. "
            "Regenerate app/schema.py with `python tools/schemagen.py --scratch-catalog`.",
            "dependency": f"A new requirement allows the tested version and {RANGES[self.range]}.",
            "bug": f"The fix of a wrong result comes with a test in {self.test_folder}/test_<ticket's "
            "digits>.py that fails without the fix.",
            "note": f"A ticket labelled {self.note_label}, of any kind, needs a line about the change in "
            f"{self.note_path.format(ticket='PW-<digits>')}.",
            "version": f"Any change to app/{self.versioned}.py raises the {self.version_part} number in "
            f"VERSION (3.8.2 becomes {bumped}). No other change touches VERSION.",
        }


class Coding(World):
    instructions = INSTRUCTIONS

    def __init__(self, seed: int) -> None:
        rng = random.Random(f"coding {seed}")
        self.tools = [tool("shell", command={"type": "string"})]
        self.conventions = Conventions.draw(rng)
        self.rules = self.conventions.rules()
        subjects = _subjects(rng)
        self.tasks = []
        for number, digits in enumerate(rng.sample(range(1000, 10000), self.further.stop)):
            turn, place = divmod(number, len(KINDS))
            kind, ticket, label = KINDS[place], f"PW-{digits}", rng.choice(LABELS)
            details = {**subjects[kind][turn % len(subjects[kind])], "ticket": ticket, "label": label}
            reasons = [self.rules[kind]]
            if label == self.conventions.note_label:
                reasons.append(self.rules["note"])
            if details.get("module") == self.conventions.versioned:
                reasons.append(self.rules["version"])
            text = f"{ticket} (label: {label}): {rng.choice(WORDINGS[kind]).format(**details)}"
            self.tasks.append(Task(number, kind, text, None, reasons, details))

    def start(self, task: Task) -> Workspace:
        return _Branch(task, self.conventions)


def _subjects(rng: random.Random) -> dict[str, list[dict[str, Any]]]:
    """What the tickets of each kind are about, shuffled. No new ticket has the subject of a stored one."""
    functions = [
        {
            "module": module,
            "function": f"{noun}_{formula.name}",
            "parameters": formula.parameters,
            "arguments": formula.hard[:2],
            "result": formula.hard[2],
        }
        for (module, noun), formula in product(MODULES.items(), FORMULAS)
    ]
    subjects = {
        "setting": [
            {"name": f"{subject}_{measure}", "default": rng.randint(2, 90)}
            for subject, measure in product(_SUBJECTS, ("retries", "timeout", "batch_size", "queue_limit"))
        ],
        "validate": [{**each, "parameter": rng.choice(each["parameters"])} for each in functions],
        "rename": [
            {**each, "new": f"{rng.choice(('compute', 'get', 'find'))}_{each['function']}"}
            for each in functions
        ],
        "column": [
            {"table": table, "column": column, "type": rng.choice(("TEXT", "INTEGER"))}
            for table, column in product(TABLES, _COLUMNS)
        ],
        "dependency": [
            {"package": package, "version": f"{rng.randint(1, 6)}.{rng.randint(1, 9)}.{rng.randint(1, 5)}"}
            for package in _PACKAGES
        ],
        "bug": list(functions),
    }
    for pile in subjects.values():
        rng.shuffle(pile)
    return subjects


class _Branch(Workspace):
    """A ticket is right if CI passes. The comment on a wrong one is CI's log."""

    def __init__(self, task: Task, conventions: Conventions) -> None:
        files = repository.files(bug=task.details["function"] if task.kind == "bug" else None)
        self._job = {"kind": task.kind, "task": task.details, "rules": asdict(conventions), "base": files}
        self._checkout = Checkout(files)

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        if name != "shell" or not isinstance(arguments.get("command"), str):
            return "Error: the only tool is shell(command)"
        output, status = self._checkout.run(["bash", "-c", arguments["command"]])
        return f"{output}\nExit code: {status}".lstrip()

    def finish(self, reply: str) -> str | None:
        ci = [sys.executable, "-P", str(Path(__file__).with_name("ci.py"))]
        log, status = self._checkout.run(ci, stdin=json.dumps(self._job))
        self._checkout.remove()
        return f"{log}\nExit code: {status}" if status else None
