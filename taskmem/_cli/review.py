"""Commands for a person's say in what is served: `taskmem review` and `taskmem playbook`."""

import sys
from collections import Counter
from pathlib import Path
from typing import Any

import click

from taskmem._cli import common
from taskmem._cli.browse import line_of, mark_of
from taskmem._cli.common import counted, say, say_json
from taskmem._core.errors import InputError, NotFoundError
from taskmem._core.model.records import Rule, Status
from taskmem._core.runtime.files import replacing
from taskmem._memory import TaskMem, service_of
from taskmem._service.playbook.markdown import MAX_CHARS, as_skill, read_playbook, write_playbook
from taskmem._service.playbook.transfer import export_playbook, import_playbook
from taskmem._service.waiting import Waiting

_ASK = "[a]pprove, [r]eject, re[w]ord, [s]kip or [q]uit"
_ANSWERS = ["a", "approve", "r", "reject", "w", "reword", "s", "skip", "q", "quit"]
_SKILL = "Reviewed lessons from earlier runs{where}. Use before acting on a task, to avoid a known mistake."


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option(
    "--approve", "status", flag_value="approved", help="Keep and serve it, whatever its evidence does."
)
@click.option("--reject", "status", flag_value="rejected", help="Serve it no more, in any close wording.")
@click.option("--undo", "status", flag_value="learned", help="Take a review back.")
@click.option("--text", help="A new wording, which approves it.")
@click.option("--list", "listing", is_flag=True, help="Print what is waiting, and ask nothing.")
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="At most this many of those waiting.")
@common.store_option
@common.scope_options
@common.policy_option
@common.zh_option
@common.json_option
@common.asynchronous
async def review(
    ids: tuple[str, ...],
    status: Status | None,
    text: str | None,
    listing: bool,
    limit: int | None,
    as_json: bool,
    **where: Any,
) -> None:
    """Go through the advice that is waiting, or decide on the rules or quoted steps with these IDs."""
    status = status or (None if text is None else "approved")
    if bool(ids) != bool(status) or (text is not None and len(ids) > 1):
        raise click.UsageError("Give IDs with --approve, --reject or --undo, or one ID with --text.")
    async with common.open_memory(**where) as memory:
        if status:
            if unknown := [name for name in ids if await memory.get(name) is None]:
                raise NotFoundError(f"There is no rule or step {unknown[0]!r} here. Nothing was changed.")
            rules = [await memory.review(name, status, text) for name in ids]
            return say_json(rules) if as_json else say("\n".join(map(_decided, rules)))
        waiting = await service_of(memory).waiting(limit)
        if as_json:
            return say_json(waiting)
        if listing:
            say("\n".join(_shown(each, number, len(waiting)) for number, each in enumerate(waiting, 1)))
        elif waiting:
            await _go_through(memory, waiting)
    return None if waiting else say("Nothing is waiting. To write lessons from runs: taskmem learn", err=True)


async def _go_through(memory: TaskMem, waiting: list[Waiting]) -> None:
    """Each decision is stored as it is made, so stopping loses none."""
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


def _decided(rule: Rule) -> str:
    return f"{rule.id}  {rule.status:9}  {line_of(rule.text, 100)}"


def _shown(each: Waiting, number: int, total: int) -> str:
    rule = each.rule
    about = [
        "FLAGGED: approved, but it keeps preceding failures" if rule.flagged else "",
        "a quoted correction" if rule.id[0] == "s" else "",
        *(f"{label} {name}" for label, name in (("project", rule.project), ("user", rule.user)) if name),
        f"{len(each.alike)} more like it" if each.alike else "",
        f"won {rule.wins} of {counted(rule.trials, 'run')}" if rule.trials else "",
    ]
    lines = [f"[{number}/{total}] {rule.id}  {', '.join(filter(None, about))}".rstrip(), rule.text]
    for step in each.evidence:
        verdict = step.verdict or step.outcome
        told = {
            "asked": step.request,
            "did": step.action,
            "got": step.result,
            "said": verdict and verdict.comment,
        }
        lines += [
            f"    {step.id}  {mark_of(step)}",
            *(f"      {k + ':':7}{line_of(v, 160)}" for k, v in told.items() if v),
        ]
    return "\n".join(lines) + "\n"


@click.group()
def playbook() -> None:
    """The approved rules as a Markdown file, to review in a pull request and ship."""


@playbook.command("export")
@click.argument("file", default="-", type=click.Path(allow_dash=True))
@click.option("--learned", is_flag=True, help="Add the learned rules, under a heading of their own.")
@click.option("--skill", is_flag=True, help="Write an Agent Skill: FILE is its folder.")
@click.option("--description", metavar="TEXT", help="With --skill: when an agent should use it.")
@common.store_option
@common.scope_options
@common.policy_option
@common.asynchronous
async def export(file: str, learned: bool, skill: bool, description: str | None, **where: Any) -> None:
    """Write the approved rules to FILE, without personal values."""
    if (skill and file == "-") or (description and not skill):
        raise click.UsageError("An Agent Skill needs --skill and a folder, such as skills/support-playbook.")
    async with common.open_memory(**where) as memory:
        service = service_of(memory)
        book, private, quotes = await export_playbook(service.parts, service.scope, learned)
    text, path = write_playbook(book), Path(file).expanduser()
    if skill:
        project = f" in {where['project']}" if where["project"] else ""
        text = as_skill(text, path.resolve().name, description or _SKILL.format(where=project))
        path /= "SKILL.md"
    if file == "-":
        say(text.rstrip())
    else:
        try:
            with replacing(path.resolve(), 0o666) as written:
                written.write(text.encode())
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    counts = Counter(line.status for line in book.lines)
    also = f" and {counted(counts['learned'], 'learned rule')}" if learned else ""
    say(f"Wrote {counted(counts['approved'], 'approved rule')}{also}.", err=True)
    if quotes:
        say(f"For another store, reword these quotes to say when they apply: {', '.join(quotes)}", err=True)
    if private:
        say(f"Left out: {counted(private, 'rule')} of single users. Export those with --user.", err=True)
    elif not book.lines:
        say("Approve some with: taskmem review", err=True)


@playbook.command("import")
@click.argument("file", type=click.Path(exists=True, allow_dash=True))
@click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
@click.option("--force", is_flag=True, help="Also undo the reviews that were made after FILE was exported.")
@common.store_option
@common.scope_options
@common.policy_option
@common.zh_option
@common.json_option
@common.asynchronous
async def import_(file: str, dry_run: bool, force: bool, as_json: bool, store: str, **where: Any) -> None:
    """Bring the store's rules into line with FILE, all at once or not at all. The store may be new."""
    try:
        book = read_playbook(_text_of(str(Path(file, "SKILL.md")) if Path(file).is_dir() else file))
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    is_trial = dry_run and not common.is_store(store)
    async with common.open_memory(None if is_trial else store, create=True, **where) as memory:
        service = service_of(memory)
        changes = await import_playbook(service.parts, service.scope, book, force=force, dry_run=dry_run)
    if as_json:
        return say_json(changes)
    for each in changes:
        say(f"{each.change:9} {each.id}  {line_of(each.text, 100)}")
    counts = Counter(each.change for each in changes)
    kept = counts.pop("kept", 0)
    summary = ", ".join(f"{count:,} {change}" for change, count in counts.items()) or "Nothing changed"
    say(f"{summary}.{' This was a dry run: nothing was stored.' * dry_run}")
    if kept:
        say(
            f"Kept {counted(kept, 'review')} newer than this file. Export it again, or use --force.", err=True
        )
    return None


def _text_of(file: str) -> str:
    try:
        with click.open_file(file, encoding="utf-8-sig") as stream:
            text: str = stream.read(MAX_CHARS + 1)
    except UnicodeError:
        raise InputError("It is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"It cannot be read: {error.strerror}.") from None
    if len(text) > MAX_CHARS:
        raise InputError(
            f"It is past the limit of {MAX_CHARS:,} characters. Give each project its own playbook."
        )
    return text
