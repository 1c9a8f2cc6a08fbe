"""The OpenAPI page. The usual ones load a script from another site, which could then read every memory."""

from collections.abc import Iterator
from html import escape
from typing import Any

_STYLE = (
    "body{font:15px/1.5 system-ui;max-width:52rem;margin:2rem auto;padding:0 1rem;color-scheme:light dark}"
    "h2{font:600 1.05rem ui-monospace,monospace;margin:2rem 0 0}td{padding:0 1.5rem 0 0;vertical-align:top}"
)


def render_manual(schema: dict[str, Any]) -> str:
    """Each route of an OpenAPI schema with its parameters, as a page that needs nothing else."""
    title = escape(schema["info"]["title"])
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>',
        f"<h1>{title}</h1><p>{escape(schema['info']['description'])}</p>",
        '<p>For tools, the OpenAPI schema is at <a href="openapi.json">openapi.json</a>.</p>',
    ]
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            rows = (f"<tr><td>{'<td>'.join(map(escape, row))}" for row in _parameters(operation, schema))
            parts += [
                f"<h2>{method.upper()} {escape(path)}</h2><p>{escape(operation['description'])}</p>",
                f"<table>{''.join(rows)}</table>",
            ]
    return "\n".join(parts)


def _parameters(operation: dict[str, Any], schema: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    if body := operation.get("requestBody"):
        name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        for field, about in schema["components"]["schemas"][name]["properties"].items():
            yield field, "body", about.get("description", "")
    for parameter in operation.get("parameters", ()):
        yield parameter["name"], parameter["in"], parameter.get("description", "")
