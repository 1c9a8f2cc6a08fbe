"""`taskmem maintain`: merges duplicates and forgets what is not worth keeping."""

from typing import Any

import click

from taskmem._cli import common
from taskmem._cli.common import say, say_json

_SHOWN = 10


@click.command()
@click.option("--dry-run", is_flag=True, help="Say what would go, and change nothing.")
@click.option("--max-age-days", "days", type=click.FloatRange(min=0), help="Forget older, useless items.")
@click.option("--max-items", "cap", type=click.IntRange(min=0), help="The most steps and notes to keep.")
@common.policy_option
@common.json_option
@common.on_store
async def maintain(dry_run: bool, days: float | None, cap: int | None, as_json: bool, **where: Any) -> None:
    """Merge duplicates, forget by age and usefulness, and hold a size cap. Pinned notes stay.

    The limits that are not given are the policy's.
    """
    changes: dict[str, Any] = {} if days is None else {"manage": {"max_age_days": days}}
    changes |= {} if cap is None else {"store": {"max_items": cap}}
    async with common.open_memory(changes=changes, **where) as memory:
        done = await memory.maintain(dry_run)
    if as_json:
        return say_json(done)
    merge, forget = ("Would merge", "Would forget") if dry_run else ("Merged", "Forgot")
    for heading, ids in (
        (f"{merge} duplicates", [f"{name} into {survivor}" for name, survivor in done.merged.items()]),
        (f"{forget} as old", done.expired),
        (f"{forget} over the size cap", done.over_cap),
    ):
        more = ["... (--json lists all)"] if len(ids) > _SHOWN else []
        say("\n  ".join([f"{heading}: {len(ids)}", *ids[:_SHOWN], *more]))
    say(f"{forget} old working state: {done.caches}")
    if done.mended:
        say(f"{'Would mend' if dry_run else 'Mended'} records that the index missed: {done.mended}")
    return say(f"Steps and notes kept: {done.kept}{'. This was a dry run: nothing changed.' * dry_run}")
