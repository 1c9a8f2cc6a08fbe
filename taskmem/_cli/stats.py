"""Commands that sum up a store."""

from typing import Any

import click

from taskmem._cli import common
from taskmem._cli.browse import line_of
from taskmem._cli.common import say
from taskmem._cli.output import private_file
from taskmem._lab.report.answers import answers_to, by_tag, outcomes_of
from taskmem._lab.report.page import render_report
from taskmem._lab.summary import summarise

_MOST_LINES = {"playbook": 30, "versions": 3, "mistakes": 15}
_tag_option = common.tag_option("Only episodes with this tag. May be repeated.")


@click.command()
@_tag_option
@click.option("--by", metavar="NAME", help="Also give the figures for each value of this tag.")
@common.json_option
@common.on_store
async def stats(as_json: bool, tags: dict[str, str], by: str | None, **where: Any) -> None:
    """Say what memory has learned, which mistakes are made most, whether it helps, and what it costs."""
    async with common.open_memory(**where) as memory:
        summary = await summarise(memory, tags=tags, by=by)
    if as_json:
        return common.say_json(summary)
    for name in ("steps", "episodes", "notes", "rules"):
        say(f"{name:10}{summary[name]:,}" + f"  ({outcomes_of(summary)})" * (name == "episodes"))
    say(f"{'embedder':10}{summary['embedder'] or 'none yet'}")
    answers = answers_to(summary) | ({"by": by_tag(by, summary["groups"])} if by else {})
    for name, answer in answers.items():
        shown = answer.items[: _MOST_LINES.get(name)]
        say("\n  ".join([f"\n{answer.title}", *answer.said]))
        for item in shown:
            say(f"  - {line_of(item.text, 1000)}" + (f" [{item.id}]" if item.id else ""))
            lines = (
                [line_of(fact, 110) for fact in item.facts] if name == "versions" else ["; ".join(item.facts)]
            )
            for line in filter(None, lines):
                say(f"      {line}")
        if len(shown) < len(answer.items):
            say(f"  And {len(answer.items) - len(shown):,} more, which --json lists.")
        if answer.caveat:
            say(f"  {answer.caveat}")
    return None


@click.command()
@click.option("--out", required=True, type=click.Path(dir_okay=False, allow_dash=True), help="The HTML file.")
@click.option("--episodes", type=click.IntRange(min=0), default=500, help="How many of the newest runs: 500.")
@click.option("--megabytes", type=click.FloatRange(0, 500), default=25, help="Of runs, at most: 25.")
@_tag_option
@common.policy_option
@common.on_store
async def report(out: str, episodes: int, megabytes: float, tags: dict[str, str], **where: Any) -> None:
    """Write the answers of `stats`, and the runs behind them, as one self-contained HTML page."""
    async with common.open_memory(**where) as memory:
        page = await render_report(memory, episodes=episodes, megabytes=megabytes, tags=tags)
    with private_file(out) as file:
        file.write(page.encode())
    if out != "-":
        say(f"Wrote {out}.")
