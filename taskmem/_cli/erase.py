"""The command that erases a user."""

import click

from taskmem._cli import common
from taskmem._cli.common import counted, say, say_json


@click.command()
@click.option("--user", metavar="NAME", required=True, help="Whom to erase, in every project.")
@click.option("--yes", is_flag=True, help="Don't ask first. Needed where there is no terminal.")
@common.store_option
@common.json_option
@common.asynchronous
async def erase(user: str, yes: bool, store: str, as_json: bool) -> None:
    """Remove all that came from a user, from the folder's files too.

    That is their runs, private or shared, with the verdicts, rules, notes and summaries that came of them.
    If it is cut short, run it again.
    """
    async with common.open_memory(store) as memory:
        if not yes:
            common.confirm(f"Erase all that came from {user!r}?")
        erased = await memory.erase(user)
    if as_json:
        return say_json(erased)
    counts = {"episode": erased.episodes, "step": erased.steps, "rule": erased.rules, "note": erased.notes}
    listed = ", ".join(counted(count, kind) for kind, count in counts.items())
    say(f"Erased {listed} and {counted(erased.caches, 'cached record')} of {user}.")
    for line in erased.unreached:
        say(f"Not reached: {line}")
    return None
