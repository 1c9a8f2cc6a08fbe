"""The command that merges duplicates and forgets what is not worth keeping."""

from typing import Any

import click

import taskmem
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

_SHOWN = 10


@click.command()
@click.option("--dry-run", is_flag=True, help="Say what would go, and change nothing.")
@click.option(
    "--max-age-days",
    type=click.FloatRange(min=0),
    metavar="DAYS",
    help="Forget what is older and has not proved useful. Default: the policy's.",
)
@click.option(
    "--max-items",
    type=click.IntRange(min=0),
    metavar="N",
    help="Keep this many steps and notes at most. Default: the policy's.",
)
@store_option
@scope_options
@policy_option
@json_option
@asynchronous
async def maintain(
    dry_run: bool, max_age_days: float | None, max_items: int | None, as_json: bool, **where: Any
) -> None:
    """Merge duplicates, forget by age and usefulness, and hold a size cap. Pinned notes stay."""
    changes: dict[str, dict[str, Any]] = {}
    if max_age_days is not None:
        changes["manage"] = {"max_age_days": max_age_days}
    if max_items is not None:
        changes["store"] = {"max_items": max_items}
    async with open_memory(changes=changes, **where) as memory:
        done = await memory.maintain(dry_run)
    if as_json:
        say_json(done)
    else:
        _describe(done)


def _describe(done: "taskmem.Maintained") -> None:
    merged = [f"{name} into {survivor}" for name, survivor in done.merged.items()]
    merge, forget = ("Would merge", "Would forget") if done.dry_run else ("Merged", "Forgot")
    for heading, ids in (
        (f"{merge} duplicates", merged),
        (f"{forget} as old", done.expired),
        (f"{forget} over the size cap", done.over_cap),
    ):
        say(f"{heading}: {len(ids)}")
        for name in ids[:_SHOWN]:
            say(f"  {name}")
        if len(ids) > _SHOWN:
            say("  ... (--json lists all)")
    say(f"{forget} stale cached rules and state: {done.caches}")
    if done.mended:
        say(f"{'Would mend' if done.dry_run else 'Mended'} records that the index missed: {done.mended}")
    say(
        f"Steps and notes kept: {done.kept}"
        + (". This was a dry run: nothing changed." if done.dry_run else "")
    )
