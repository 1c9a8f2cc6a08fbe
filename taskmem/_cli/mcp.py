"""The command that serves a memory to an MCP client."""

from importlib.util import find_spec
from typing import Any

import click

from taskmem._cli.common import (
    asynchronous,
    model_option,
    open_memory,
    policy_option,
    scope_options,
    store_option,
    zh_option,
)
from taskmem._core.errors import missing_extra


@click.command()
@store_option
@scope_options
@model_option
@policy_option
@zh_option
@asynchronous
async def mcp(**where: Any) -> None:
    """Serve the memory as MCP tools on standard input and output."""
    if find_spec("mcp") is None:
        raise missing_extra("mcp", "taskmem mcp")
    from taskmem.integrations._mcp import build_server

    async with open_memory(create=True, **where) as memory:
        await build_server(memory).run_stdio_async()
