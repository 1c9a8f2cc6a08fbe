"""`taskmem playbook`: its rules, their history and checks, and the playbook as a file."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from taskmem._cli import common
from taskmem._cli.browse import line_of
from taskmem._cli.common import counted, say, say_json
from taskmem._core.errors import InputError
from taskmem._core.model.records import Rule, RuleChange, Version
from taskmem._core.runtime.files import replacing
from taskmem._memory import service_of
from taskmem._service.playbook.check import RUNS
from taskmem._service.playbook.markdown import MAX_CHARS, Playbook, as_skill, read_playbook, write_playbook
from taskmem._service.playbook.transfer import export_playbook, import_playbook

_SKILL = "Reviewed rules from earlier runs{where}. Use before acting on a task, to avoid a known mistake."


@click.group()
def playbook() -> None:
    """Show, check, roll back, export and import the rules.

    A VERSION is an id from `log`, a date such as 2026-03-01 for the end of that day, or a time such as
    2026-03-01T14:30.
    """


@playbook.command()
@click.argument("version", required=False)
@common.json_option
@common.on_store
async def show(version: str | None, as_json: bool, **where: Any) -> None:
    """Print the rules as they are now, or as they were in VERSION."""
    async with common.open_memory(**where) as memory:
        rules = await memory.playbook.show(version)
    if as_json:
        return say_json(rules)
    for rule in rules:
        say(f"{rule.id}  {', '.join(_about(rule))}\n{rule.text}\n")
    return None if rules else say("The playbook is empty. To write rules from runs: taskmem learn", err=True)


@playbook.command()
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Only the last N versions.")
@common.json_option
@common.on_store
async def log(limit: int | None, as_json: bool, **where: Any) -> None:
    """List the versions, newest first, each with its time, its cause and what it changed."""
    async with common.open_memory(**where) as memory:
        versions = await memory.playbook.log(limit)
    if as_json:
        return say_json(versions)
    for each in versions:
        when = datetime.fromtimestamp(each.created).isoformat(" ", "seconds")
        runs = [f"from {counted(len(each.runs), 'run')}"] if each.runs else []
        runs += [f"took back {counted(len(each.taken_back), 'run')}"] if each.taken_back else []
        say(f"{each.id}  {when}  {', '.join([each.cause, *runs, *_place(each)])}")
        _say_changes(each.changes)
    return None if versions else say("The playbook has no versions yet.", err=True)


@playbook.command()
@click.argument("version")
@common.json_option
@common.on_store
async def diff(version: str, as_json: bool, **where: Any) -> None:
    """Print what has changed from VERSION to the present."""
    async with common.open_memory(**where) as memory:
        changes = await memory.playbook.diff(version)
    if as_json:
        return say_json(changes)
    return _say_changes(changes) if changes else say("Nothing has changed since.")


@playbook.command()
@click.argument("version")
@common.json_option
@common.on_store
async def rollback(version: str, as_json: bool, **where: Any) -> None:
    """Undo what has been learned since VERSION. The runs and later reviews stay."""
    async with common.open_memory(**where) as memory:
        before = await memory.playbook.log(1)
        changes = await memory.playbook.rollback(version)
    if as_json:
        return say_json(changes)
    if not changes:
        return say("Nothing was rolled back: no unreviewed rule has changed since.")
    _say_changes(changes)
    just_before = datetime.fromtimestamp(before[0].created + 1e-6).isoformat()
    return say(f"Rolled back {counted(len(changes), 'rule')}. To undo that, roll back to {just_before}")


@playbook.command()
@click.argument("text", required=False)
@click.option("--rule", metavar="ID", help="Test this stored rule, or TEXT as its new wording.")
@click.option("--runs", default=RUNS, show_default=True, metavar="N", help="How many judged runs to replay.")
@click.option("--accept", is_flag=True, help="Store it as an approved rule, unless it does worse.")
@common.model_option
@common.policy_option
@common.zh_option
@common.json_option
@common.on_store
async def check(
    text: str | None, rule: str | None, runs: int, accept: bool, as_json: bool, **where: Any
) -> None:
    """Test TEXT as a new rule: the LLM decides stored runs again, with it and without it.

    Nothing is executed. The exit status is 1 if the change does worse.
    """
    async with common.open_memory(**where) as memory:
        checked = await memory.playbook.check(text, rule=rule, runs=runs, accept=accept)
    if as_json:
        say_json(checked)
    elif checked.runs:
        for each in (*checked.worse, *checked.better):
            say(f"{'Better' if each.is_better else 'Worse'} in run {each.episode_id}")
            say(f"    before: {line_of(each.before, 200)}\n    after:  {line_of(each.after, 200)}")
        better, worse = len(checked.better), len(checked.worse)
        say(f"Better in {better} and worse in {worse} of {counted(checked.runs, 'run')}.")
    else:
        say("It is unchecked: there is no judged run to replay here. Name the runs' --project or --user.")
    if accept and not as_json:
        say(f"Approved as {checked.rule_id}." if checked.accepted else "It does worse, and is not accepted.")
    if checked.result == "worse":
        raise SystemExit(1)


def _about(rule: Rule) -> list[str]:
    check = rule.check if rule.check == "unchecked" else f"checked: {rule.check}"
    marks = ["tentative"] * rule.tentative + ["not judged"] * (not rule.judged) + ["flagged"] * rule.flagged
    runs = f"{counted(rule.runs_for, 'run')} for and {rule.runs_against} against"
    return [rule.status, *marks, runs, check, *_place(rule)]


def _place(item: Rule | Version) -> list[str]:
    return [f"{label} {name}" for label, name in (("project", item.project), ("user", item.user)) if name]


def _say_changes(changes: Sequence[RuleChange]) -> None:
    for each in changes:
        say(f"  {each.change:10} {each.id}  {each.text or '(its text went with a removed run or rule)'}")
        if each.why:
            say(f"  {'':10} {each.why}")


@playbook.command("export")
@click.argument("file", default="-", type=click.Path(allow_dash=True))
@click.option("--learned", is_flag=True, help="Add the learned rules, under a heading of their own.")
@click.option("--skill", is_flag=True, help="Write an Agent Skill: FILE is its folder.")
@click.option("--description", metavar="TEXT", help="With --skill: when an agent should use it.")
@common.policy_option
@common.on_store
async def export(file: str, learned: bool, skill: bool, description: str | None, **where: Any) -> None:
    """Write the approved rules to FILE, without personal values."""
    if (skill and file == "-") or (description and not skill):
        raise click.UsageError("An Agent Skill needs --skill and a folder, such as skills/support-playbook.")
    async with common.open_memory(**where) as memory:
        service = service_of(memory)
        book, private, quotes = await service.read(lambda tx: export_playbook(tx, service.scope, learned))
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
@common.policy_option
@common.zh_option
@common.json_option
@common.on_store
async def import_(file: str, dry_run: bool, force: bool, as_json: bool, store: str, **where: Any) -> None:
    """Change the store's rules to match FILE, all at once or not at all. The store may be new."""
    book, is_trial = _read(file), dry_run and not common.is_store(store)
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
        say(f"Kept {counted(kept, 'review')} newer than the file. Export again, or use --force.", err=True)
    return None


def _read(file: str) -> Playbook:
    try:
        path = Path(file, "SKILL.md") if Path(file).is_dir() else file
        with click.open_file(path, encoding="utf-8-sig") as stream:
            if len(text := stream.read(MAX_CHARS + 1)) > MAX_CHARS:
                raise InputError(f"It is past the limit of {MAX_CHARS:,} characters. Split it by project.")
        return read_playbook(text)
    except UnicodeError:
        raise InputError(f"{file} is not UTF-8. Save it as UTF-8.") from None
    except (OSError, InputError) as error:
        raise InputError(f"Nothing was imported from {file}: {error}") from None
