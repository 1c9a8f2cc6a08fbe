"""The command that serves a memory to an MCP client."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from taskmem._cli import common
from taskmem._core.errors import missing_extra
from taskmem.integrations._hooks.session import login, project_of


@click.command()
@common.store_option
@common.scope_options
@common.model_option
@common.policy_option
@common.zh_option
@common.asynchronous
async def mcp(**where: Any) -> None:
    """Serve the memory as MCP tools on standard input and output.

    With neither --user nor --project, it uses your login name and this repository, as `taskmem hook` does.
    """
    if find_spec("mcp") is None:
        raise missing_extra("mcp", "taskmem mcp")
    from taskmem.integrations._mcp import build_server

    if where["user"] is None and where["project"] is None:
        where |= {"user": login(), "project": project_of(Path(os.environ.get("CLAUDE_PROJECT_DIR") or "."))}
    async with common.open_memory(create=True, **where) as memory:
        await build_server(memory).run_stdio_async()
