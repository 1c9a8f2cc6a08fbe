"""`taskmem review`: a person approves, rewords or rejects advice."""

import sys
from collections import Counter
from typing import Any

import click

from taskmem._cli import common
from taskmem._cli.browse import line_of, mark_of
from taskmem._cli.common import counted, say, say_json
from taskmem._core.errors import InputError, NotFoundError
from taskmem._core.model.records import Status
from taskmem._memory import TaskMem, service_of
from taskmem._service.waiting import Waiting, awaiting_review

_ASK = "[a]pprove, [r]eject, re[w]ord, [s]kip or [q]uit"
_ANSWERS = ["a", "approve", "r", "reject", "w", "reword", "s", "skip", "q", "quit"]


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--approve", "status", flag_value="approved", help="Serve it, whatever later runs show.")
@click.option("--reject", "status", flag_value="rejected", help="Serve it no more.")
@click.option("--undo", "status", flag_value="learned", help="Take a review back.")
@click.option("--text", help="A new wording, which approves it.")
@click.option("--list", "listing", is_flag=True, help="Print what is waiting, and ask nothing.")
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="At most this many of those waiting.")
@common.policy_option
@common.zh_option
@common.json_option
@common.on_store
async def review(
    ids: tuple[str, ...], status: Status | None, text: str | None, listing: bool, as_json: bool, **where: Any
) -> None:
    """Go through the advice that is waiting, or decide on the rules or quoted steps with these IDs."""
    status, limit = status or (None if text is None else "approved"), where.pop("limit")
    if bool(ids) != bool(status) or (text is not None and len(ids) > 1):
        raise click.UsageError("Give IDs with --approve, --reject or --undo, or one ID with --text.")
    async with common.open_memory(**where) as memory:
        if status:
            if unknown := [name for name in ids if await memory.get(name) is None]:
                raise NotFoundError(f"There is no rule or step {unknown[0]!r} here. Nothing was changed.")
            rules = [await memory.review(name, status, text) for name in ids]
            lines = (f"{rule.id}  {rule.status:9}  {line_of(rule.text, 100)}" for rule in rules)
            return say_json(rules) if as_json else say("\n".join(lines))
        waiting = await awaiting_review(service_of(memory), limit)
        if as_json:
            return say_json(waiting)
        if listing:
            say("\n".join(_shown(each, number, len(waiting)) for number, each in enumerate(waiting, 1)))
        elif waiting:
            await _go_through(memory, waiting)
    return None if waiting else say("Nothing is waiting. To write rules from runs: taskmem learn", err=True)


async def _go_through(memory: TaskMem, waiting: list[Waiting]) -> None:
    """Ask the reviewer about each piece of advice, storing each decision at once so that none is lost."""
    done = Counter[str]()
    for number, each in enumerate(waiting, 1):
        say(_shown(each, number, len(waiting)))
        while (answer := _answer()) not in ("s", "q"):
            try:
                text = _reworded(each.rule.text) if answer == "w" else None
                rule = await memory.review(each.rule.id, "rejected" if answer == "r" else "approved", text)
            except (InputError, NotFoundError) as error:
                say(str(error), err=True)
            else:
                done[rule.status] += 1
                break
        if answer == "q":
            break
    say(f"Approved {done['approved']}, rejected {done['rejected']}, left {len(waiting) - done.total()}.")


def _answer() -> str:
    try:
        choices = click.Choice(_ANSWERS, case_sensitive=False)
        answer: str = click.prompt(_ASK, type=choices, default="s", show_choices=False)
    except click.Abort:
        return "q"
    return "w" if answer == "reword" else answer[0]


def _reworded(text: str) -> str:
    typed: str = click.prompt("New wording, or nothing to open an editor", default="", show_default=False)
    return typed or (click.edit(text, extension=".md") if sys.stdin.isatty() else None) or ""


def _shown(each: Waiting, number: int, total: int) -> str:
    rule = each.rule
    about = [
        "FLAGGED: approved, but later runs contradict it" if rule.flagged else "",
        "a quoted correction" if rule.id[0] == "s" else "",
        *(f"{label} {name}" for label, name in (("project", rule.project), ("user", rule.user)) if name),
        f"{len(each.alike)} more like it" if each.alike else "",
        f"won {rule.wins} of {counted(rule.trials, 'run')}" if rule.trials else "",
    ]
    lines = [f"[{number}/{total}] {rule.id}  {', '.join(filter(None, about))}".rstrip(), rule.text]
    for step in each.evidence:
        comment = verdict.comment if (verdict := step.verdict or step.outcome) else None
        told = {"asked:": step.request, "did:": step.action, "got:": step.result, "said:": comment}
        lines.append(f"    {step.id}  {mark_of(step)}")
        lines += [f"      {label:7}{line_of(text, 160)}" for label, text in told.items() if text]
    return "\n".join(lines) + "\n"
