"""`taskmem learn`: an LLM brings the playbook up to date."""

from typing import Any

import click
from tqdm import tqdm

from taskmem._cli import common
from taskmem._cli.common import counted, say, say_json
from taskmem._memory import service_of
from taskmem._service import learn as learning
from taskmem._service.learn import AT_ONCE


@click.command()
@click.option("--limit", type=click.IntRange(min=0), metavar="N", help="Read at most this many runs.")
@click.option("--concurrency", type=click.IntRange(min=1), default=AT_ONCE, help="Scopes to learn at once.")
@click.option("--guidance", metavar="TEXT", help="What the rules should be about, as in user_summary_prompt.")
@click.option("--rebuild", is_flag=True, help="Read every run again, and write the learned rules anew.")
@common.model_option
@common.policy_option
@common.zh_option
@common.json_option
@common.on_store
async def learn(limit: int | None, concurrency: int, rebuild: bool, as_json: bool, **where: Any) -> None:
    """Read the unread runs, and edit the playbook. It says what it added, changed and dropped, and why.

    Each LLM call reads a batch of runs and is stored at once, so the same command resumes after a stop.
    """
    if not where["model"]:
        raise click.UsageError("Learning needs an LLM. Name one with --model or TASKMEM_MODEL.")

    def progress(done: int, total: int) -> None:
        bar.total = total
        bar.update(done - bar.n)

    async with common.open_memory(**where) as memory:
        with tqdm(unit="run", disable=None, leave=False) as bar:
            service = service_of(memory)
            learned = await learning.learn(
                service.parts, service.scope, limit, rebuild, concurrency, progress
            )
    changes = learned.changes
    added = sum(each.change in ("added", "replaced") for each in changes)
    if as_json:
        say_json({"runs": int(learned), "lessons": added, "failed": learned.unread, "changes": changes})
    elif learned or changes:
        for each in changes:
            why = f"\n   Why: {each.why}" if each.why else ""
            say(f"{each.change.capitalize()} {each.id}".rstrip() + f": {each.text}{why}")
        say(f"Learned {counted(added, 'rule')} from {counted(learned, 'run')}. See: taskmem list --kind rule")
    else:
        say("Nothing to learn: every run has been read.")
    if learned.unread:
        raise SystemExit(1)
