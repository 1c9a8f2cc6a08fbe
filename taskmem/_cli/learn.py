"""The command that has an LLM bring the playbook up to date."""

from typing import Any

import click
from tqdm import tqdm

from taskmem._cli.common import (
    asynchronous,
    counted,
    json_option,
    model_option,
    open_memory,
    policy_option,
    say,
    say_json,
    scope_options,
    store_option,
    zh_option,
)
from taskmem._memory import service_of
from taskmem._service.learn import AT_ONCE


@click.command()
@click.option(
    "--limit", type=click.IntRange(min=0), metavar="N", help="At most this many runs. Default: all."
)
@click.option(
    "--concurrency",
    type=click.IntRange(min=1),
    default=AT_ONCE,
    show_default=True,
    help="Scopes to learn at once.",
)
@click.option(
    "--guidance",
    metavar="TEXT",
    help="What the rules should be about. Give the user_summary_prompt of your program, if it has one.",
)
@click.option("--rebuild", is_flag=True, help="Read every run again, and write the learned rules anew.")
@store_option
@scope_options
@model_option
@policy_option
@zh_option
@json_option
@asynchronous
async def learn(limit: int | None, concurrency: int, rebuild: bool, as_json: bool, **where: Any) -> None:
    """Read the unread runs, and edit the playbook. It says what it added, changed and dropped, and why.

    Each LLM call reads a batch of runs and is stored at once, so the same command resumes after a stop.
    """
    if not where["model"]:
        raise click.UsageError("Learning needs an LLM. Name one with --model or TASKMEM_MODEL.")

    def progress(done: int, total: int) -> None:
        bar.total = total
        bar.update(done - bar.n)

    async with open_memory(**where) as memory:
        with tqdm(unit="run", disable=None, leave=False) as bar:
            learned = await service_of(memory).learn(
                limit, rebuild=rebuild, at_once=concurrency, progress=progress
            )
    added = sum(each.change in ("added", "replaced") for each in learned.changes)
    if as_json:
        say_json(
            {"runs": int(learned), "lessons": added, "failed": learned.unread, "changes": learned.changes}
        )
    elif learned or learned.changes:
        for each in learned.changes:
            say(
                f"{each.change.capitalize()} {each.id}".rstrip()
                + f": {each.text}"
                + f"\n   Why: {each.why}" * bool(each.why)
            )
        say(f"Learned {counted(added, 'rule')} from {counted(learned, 'run')}. See: taskmem list --kind rule")
    else:
        say("Nothing to learn: every run has been read.")
    if learned.unread:
        raise SystemExit(1)
