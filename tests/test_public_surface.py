"""Pins what programs may rely on: names, signatures, command-line flags, HTTP routes and MCP tools.

A line leaves public_surface.txt only together with an upgrade step in CHANGELOG.md. To list today's lines:
PYTHONPATH=tests/support python tests/test_public_surface.py
"""

import asyncio
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import click
from paths import ROOT

from taskmem import Policy, TaskMem
from taskmem._cli.app import app
from taskmem.integrations import _mcp, _sdk
from taskmem.integrations._proxy.app import create_app
from taskmem.integrations._turns.link import Link

MODULES = [
    "taskmem",
    "taskmem.critics",
    "taskmem.testing",
    "taskmem.integrations.langchain",
    "taskmem.integrations.pydantic_ai",
]
# Programs read these and never build them.
RESULTS = {
    f"taskmem.{name}"
    for name in (
        "Condensation",
        "Episode",
        "Evaluation",
        "Evolution",
        "Learned",
        "Maintained",
        "Note",
        "Recall",
        "Recorded",
        "Rule",
        "Step",
    )
}
PINNED = Path(__file__).with_name("public_surface.txt")


def members(owner):
    """The public attributes that our own classes give it."""
    ours = [base for base in reversed(owner.__mro__) if base.__module__.startswith("taskmem")]
    return {name: value for base in ours for name, value in vars(base).items() if not name.startswith("_")}


def public_objects():
    exported = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(importlib.import_module, MODULES)
        for name in module.__all__
    }
    yield from exported.items()
    for label, owner in exported.items():
        if inspect.isclass(owner):
            yield from ((f"{label}.{name}", getattr(owner, name, None)) for name in members(owner))
    for label, owner in (("WithMemory", _sdk.SyncClient), ("AsyncWithMemory", _sdk.AsyncClient)):
        yield from ((f"{label}.{name}", getattr(owner, name)) for name in ("feedback", "flush", "memory"))


def python_lines():
    for label, value in public_objects():
        yield f"{label} is async" if inspect.iscoroutinefunction(value) else label
        if inspect.isclass(value) and dataclasses.is_dataclass(value):
            yield from (f"{label}.{field.name}" for field in dataclasses.fields(value))
        if inspect.isclass(value) and issubclass(value, Exception):
            yield from (f"{label} is a {base.__name__}" for base in value.__bases__)
        elif callable(value) and not getattr(value, "_is_protocol", False) and label not in RESULTS:
            given = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
            for place, p in enumerate(given):
                where = p.kind.description if p.kind > p.POSITIONAL_OR_KEYWORD else f"position {place}"
                yield f"{label}({p.name}): {where}, {'required' if p.default is p.empty else 'optional'}"
    for part, values in dataclasses.asdict(Policy()).items():
        yield from (f"policy {part}.{name}" for name in values)


def command_lines(command, label):
    yield label
    for place, p in enumerate(command.params):
        for name in (*p.opts, *p.secondary_opts):
            yield f"{label} {name if isinstance(p, click.Option) else f'argument {place}'}"
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            yield from command_lines(command.get_command(None, name), f"{label} {name}")


def route_lines():
    proxy = create_app(Link(memory=TaskMem()), "http://127.0.0.1:1/v1")
    yield from (f"route {route.path}" for route in proxy.routes if hasattr(route, "path"))
    described = proxy.openapi()
    for path, operations in described["paths"].items():
        for method, operation in operations.items():
            label = f"route {method.upper()} {path}"
            yield label
            yield from (f"{label} {p['in']} {p['name']}" for p in operation.get("parameters", ()))
            for body in operation.get("requestBody", {}).get("content", {}).values():
                schema = described["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
                yield from (f"{label} body {name}" for name in schema["properties"])


def tool_lines():
    for tool in asyncio.run(_mcp.build_server(TaskMem()).list_tools()):
        yield from (f"mcp {tool.name}({name})" for name in tool.input_schema["properties"])


def surface():
    return sorted({*python_lines(), *command_lines(app, "command taskmem"), *route_lines(), *tool_lines()})


def test_what_was_released_is_still_there():
    pinned, today = set(PINNED.read_text(encoding="utf-8").splitlines()), set(surface())
    assert sorted(pinned - today) == [], "Keep these, or give the upgrade step in CHANGELOG.md."


def test_every_exported_name_is_shown_in_the_docs():
    shown = " ".join(
        page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    )
    names = [name for module in map(importlib.import_module, MODULES) for name in module.__all__]
    assert [name for name in names if not re.search(rf"\b{name}\b", shown)] == []


def test_everything_public_has_a_docstring():
    def is_bare(value):
        # A dataclass without one is given its signature instead.
        return not value.__doc__ or value.__doc__.startswith(f"{getattr(value, '__name__', '')}(")

    documentable = [(n, v) for n, v in public_objects() if callable(v) or isinstance(v, property)]
    assert [name for name, value in documentable if is_bare(value)] == []


if __name__ == "__main__":
    print("\n".join(surface()))
