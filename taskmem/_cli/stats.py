"""Commands that sum up a store."""

from typing import Any

import click

from taskmem._cli.common import (
    asynchronous,
    json_option,
    open_memory,
    policy_option,
    say,
    say_json,
    scope_options,
    store_option,
)
from taskmem._cli.output import private_file
from taskmem._lab.holdout import in_words


@click.command()
@store_option
@scope_options
@json_option
@asynchronous
async def stats(as_json: bool, **where: Any) -> None:
    """Count what is stored, and compare episodes with and without memory."""
    from taskmem._lab.summary import summarise

    async with open_memory(**where) as memory:
        summary = await summarise(memory)
    if as_json:
        say_json(summary)
        return
    outcomes = f"  ({summary['succeeded']:,} succeeded, {summary['failed']:,} failed)"
    for name in ("steps", "episodes", "notes", "rules"):
        say(f"{name:10}{summary[name]:,}{outcomes if name == 'episodes' else ''}")
    say(f"{'embedder':10}{summary['embedder'] or 'none yet'}")
    if summary["holdout"]:
        say(in_words(summary["holdout"]))


@click.command()
@click.option("--out", required=True, type=click.Path(dir_okay=False, allow_dash=True), help="The HTML file.")
@click.option(
    "--episodes",
    type=click.IntRange(min=0),
    default=500,
    show_default=True,
    help="How many of the newest to include.",
)
@store_option
@scope_options
@policy_option
@asynchronous
async def report(out: str, episodes: int, **where: Any) -> None:
    """Write one self-contained HTML page on how memory is doing."""
    from taskmem._lab.report import render_report

    async with open_memory(**where) as memory:
        page = await render_report(memory, episodes=episodes, policy_file=where["policy"])
    with private_file(out) as file:
        file.write(page.encode())
    if out != "-":
        say(f"Wrote {out}.")
