"""The command that sums up a store."""

from typing import Any

import click

from taskmem._cli.common import (
    asynchronous,
    json_option,
    open_memory,
    say,
    say_json,
    scope_options,
    store_option,
)


@click.command()
@store_option
@scope_options
@json_option
@asynchronous
async def stats(as_json: bool, **where: Any) -> None:
    """Count what is stored."""
    async with open_memory(**where) as memory:
        counts = {f"{kind}s": await memory.count(kind) for kind in ("step", "episode", "note", "rule")}
    if as_json:
        say_json(counts)
        return
    for name, count in counts.items():
        say(f"{name:10}{count:>9,}")
