"""The files of the coding world's repository: a small parcel service.

The files are the same for every seed, so they can't give a convention away. Where old code shows a choice,
such as which error to raise, it shows several answers.
"""

import json
from dataclasses import dataclass
from pathlib import Path

MODULES = {"billing": "invoice", "shipping": "parcel", "stock": "shelf", "returns": "refund"}
ERRORS = ("BadInput", "ConstraintError", "InvalidRequest", "Rejected")
TABLES = ("customers", "invoices", "parcels", "depots")


@dataclass(frozen=True)
class Formula:
    """A function that every module has. `wrong` is a bug that shows on `hard` arguments and not on `easy`."""

    name: str
    parameters: tuple[str, str]
    doc: str
    right: str
    wrong: str
    easy: tuple[int, int, int]
    hard: tuple[int, int, int]
    """Two arguments, and the right result."""


FORMULAS = (
    Formula(
        "total",
        ("price", "count"),
        "The cost of `count` units.",
        "price * count",
        "price + count",
        (2, 2, 4),
        (7, 3, 21),
    ),
    Formula(
        "pages",
        ("lines", "size"),
        "The pages needed for `lines`, at `size` lines a page.",
        "(lines + size - 1) // size",
        "lines // size",
        (20, 10, 2),
        (21, 10, 3),
    ),
    Formula(
        "discounted",
        ("amount", "percent"),
        "The amount, less a percentage of it.",
        "amount - amount * percent // 100",
        "amount - percent",
        (100, 10, 90),
        (200, 10, 180),
    ),
    Formula(
        "capped",
        ("value", "limit"),
        "The value, but no more than the limit.",
        "min(value, limit)",
        "max(value, limit)",
        (5, 5, 5),
        (9, 4, 4),
    ),
    Formula(
        "remaining",
        ("quota", "used"),
        "What is left of a quota. It is never below zero.",
        "max(quota - used, 0)",
        "abs(quota - used)",
        (9, 4, 5),
        (4, 9, 0),
    ),
    Formula(
        "midpoint",
        ("low", "high"),
        "The whole number halfway between two bounds.",
        "(low + high) // 2",
        "low + high // 2",
        (0, 8, 4),
        (4, 8, 6),
    ),
)

_README = """\
# parcelworks

The back end of a parcel service.

- `app/`: the code. `app/schema.py` is generated from `migrations/` by `python tools/schemagen.py`.
- `python tools/check.py` runs the tests, which are plain functions.
- CI is configured in another repository, and has checks of its own.
"""
_SETTINGS = '''\
"""Settings, read once at import."""

import os

port = int(os.environ.get("PORT", "8080"))
pool_size = int(os.environ.get("DB_POOL", "10"))
workers = int(os.environ.get("WEB_CONCURRENCY", "4"))
label_width = 62
'''
_APP_ERROR = '''\
"""The errors that callers may catch."""


class AppError(Exception):
    def __init__(self, message, code=None):
        super().__init__(message)
        self.code = code
'''


def files(bug: str | None = None) -> dict[str, str]:
    """The text of each file, by path. `bug` names a function to get wrong, such as `parcel_total`."""
    tools = Path(__file__).with_name("repository_tools")
    schema = json.dumps({table: ["id", "created_at"] for table in TABLES}, indent=4)
    made = {
        ".gitignore": "__pycache__/\n",
        "README.md": _README,
        "VERSION": "3.8.2\n",
        "requirements.txt": "click\njinja2==3.1.4\nrequests>=2.28\nsqlparse<0.6\n",
        "app/__init__.py": "",
        "app/api.py": _api(),
        "app/errors.py": _APP_ERROR + "".join(f"\n\nclass {name}(AppError):\n    pass\n" for name in ERRORS),
        "app/schema.py": f'"""Written by tools/schemagen.py. Do not edit."""\n\nTABLES = {schema}\n',
        "app/settings.py": _SETTINGS,
        **{f"tools/{path.name}": path.read_text() for path in tools.glob("*.py")},
    }
    for number, table in enumerate(TABLES, 1):
        create = f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, created_at TEXT);\n"
        made[f"migrations/{number:04}_create_{table}.sql"] = create
    for module, noun in MODULES.items():
        made[f"app/{module}.py"] = _module(module, noun, bug)
        made[f"tests/test_{module}.py"] = _tests(module, noun)
    return made


def _module(module: str, noun: str, bug: str | None) -> str:
    parts = [f'"""Arithmetic for {module}."""\n\nfrom app import errors\n']
    for formula in FORMULAS:
        name = f"{noun}_{formula.name}"
        parts.append(
            f"def {name}({', '.join(formula.parameters)}):\n"
            f'    """{formula.doc}"""\n'
            f"    return {formula.wrong if name == bug else formula.right}\n"
        )
    parts.append(
        f"def parse_{noun}_id(text):\n"
        "    if not text:\n"
        f'        raise errors.{ERRORS[0]}("the id is empty")\n'
        "    if len(text) > 12:\n"
        f'        raise errors.{ERRORS[1]}("the id is too long", code=17)\n'
        "    if not text.isascii():\n"
        f'        raise errors.{ERRORS[2]}("the id is not ASCII", code=400)\n'
        "    if not text.isdigit():\n"
        f'        raise errors.{ERRORS[3]}("the id is not a number")\n'
        "    return int(text)\n"
    )
    return "\n\n".join(parts)


def _api() -> str:
    routes = "".join(
        f'    "/{module}/{formula.name}": {module}.{noun}_{formula.name},\n'
        for module, noun in MODULES.items()
        for formula in FORMULAS
    )
    imports = f"from app import {', '.join(sorted(MODULES))}"
    return f'"""The function behind each URL."""\n\n{imports}\n\nROUTES = {{\n{routes}}}\n'


def _tests(module: str, noun: str) -> str:
    tests = [
        f"def test_{module}_{formula.name}():\n"
        f"    assert {module}.{noun}_{formula.name}{formula.easy[:2]} == {formula.easy[2]}\n"
        f'    assert api.ROUTES["/{module}/{formula.name}"]{formula.easy[:2]} == {formula.easy[2]}\n'
        for formula in FORMULAS
    ]
    return "\n\n".join([f"from app import api, {module}\n", *tests])
