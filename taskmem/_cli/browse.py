"""The commands that look into a store or change one record: recall, list, show, remember and forget."""

import textwrap
from collections import Counter
from contextlib import suppress
from datetime import datetime
from typing import Any, get_args

import click

from taskmem._cli import common
from taskmem._cli.common import counted, open_memory, say, say_json
from taskmem._core.errors import NotFoundError
from taskmem._core.model import records
from taskmem._core.model.messages import render
from taskmem._core.model.records import Considered, Episode, Note, NoteKind, Provenance, Rule, Step
from taskmem._core.model.scope import ALL_TIME, Period, Scope
from taskmem._core.model.verdict import Verdict, ending_of
from taskmem._core.text.strings import clip
from taskmem._memory import RecordKind, TaskMem, narrowed, service_of

Record = Step | Note | Rule | Episode

_EXPLAINED = 5
_text_option = click.option("--text", help="Select the steps, notes and rules that hold this text.")
_kind_option = click.option(
    "--kind",
    type=click.Choice(get_args(RecordKind)),
    help="Default: steps and notes; with --text, rules too; with only dates, episodes and notes.",
)


@click.command()
@click.argument("text")
@click.option("--budget", type=click.IntRange(min=0), metavar="TOKENS", help="The block's greatest size.")
@click.option("--tool", "tools", multiple=True, metavar="NAME", help="A tool on offer. May be repeated.")
@common.tag_option("Use only the runs that have this tag. May be repeated.")
@click.option("--explain", is_flag=True, help="Say why each near candidate was served or not.")
@common.model_option
@common.policy_option
@common.zh_option
@common.json_option
@common.on_store
async def recall(
    text: str,
    budget: int | None,
    tools: tuple[str, ...],
    tags: dict[str, str],
    explain: bool,
    as_json: bool,
    **where: Any,
) -> None:
    """Print the advice that an agent would get for TEXT.

    If a successful run had a similar request, the steps that it took are listed on standard error. Rules that
    are already stored are served without an LLM. With --model, one LLM call may first learn from new runs.
    """
    # A query that fell into the holdout would look as if nothing were stored.
    async with open_memory(changes={"retrieve": {"holdout": 0.0}}, **where) as memory:
        found = await memory.recall(text, budget=budget, tools=tools or None, tags=tags, explain=explain)
    if as_json:
        say_json(found)
        return
    if found.text:
        rules = sum(rule.id.startswith("r") for rule in found.rules)
        sizes = {"distilled rule": rules, "quote": len(found.rules) - rules, "note": len(found.notes)}
        contents = ", ".join(counted(size, noun) for noun, size in sizes.items() if size)
        say(found.text)
        say(f"{contents}, about {found.tokens} tokens.", err=True)
    elif found.steps or budget == 0:
        say("The budget is too small for any advice.", err=True)
    else:
        say("Nothing is served." if explain else "Nothing relevant is stored. See --explain.", err=True)
        if not (where["user"] or where["project"]):
            say("A user's or a project's records are recalled only with --user or --project.", err=True)
    if explain:
        say(_explanation(found.explanation))
    if found.plan:
        plan = (f"{n:3}. {line_of(step.action, 100)} [{step.id}]" for n, step in enumerate(found.plan, 1))
        say("\n".join(["The nearest successful run did this from here on:", *plan]), err=True)


@click.command("list")
@_text_option
@_kind_option
@common.period_options
@click.option("--limit", type=click.IntRange(min=0), default=50, show_default=True, help="0 lists all.")
@click.option("--offset", type=click.IntRange(min=0), default=0, help="Skip this many.")
@common.json_option
@common.on_store
async def list_records(
    text: str | None, kind: Any, period: Period, limit: int, offset: int, as_json: bool, **where: Any
) -> None:
    """List what is stored, newest first."""
    async with open_memory(**where) as memory:
        if is_all := text is None and period == ALL_TIME:
            page = memory.records(kind, limit=limit + 1 if limit else None, offset=offset, newest_first=True)
            found = [record async for record in page]
        else:
            found = (await _selected(memory, text, kind, period))[offset:]
    if as_json:
        say_json(found[: limit or None])
    elif found:
        say("\n".join(map(_summary, found[: limit or None])))
    else:
        say("Nothing is stored." if is_all else "Nothing matches.", err=True)
    if len(found) > limit > 0:
        say(f"There are more. Continue with --offset {offset + limit}, or list all with --limit 0.", err=True)


@click.command()
@click.argument("id")
@common.json_option
@common.on_store
async def show(id: str, as_json: bool, **where: Any) -> None:
    """Print a step, note, rule or episode in full."""
    async with open_memory(**where) as memory:
        record = await _record(memory, id)
    if as_json:
        say_json(record)
        return
    for name, value in records.as_json(record).items():
        if value not in (None, "", (), {}) and name not in ("steps", "messages"):
            say(f"{name + ':':13}{textwrap.indent(_field(name, value), ' ' * 13).lstrip()}")
    for step in record.steps if isinstance(record, Episode) else ():
        say(_summary(step))


@click.command()
@click.argument("text")
@click.option("--kind", help=f"One of {', '.join(get_args(NoteKind))}. Default: fact.")
@click.option("--pinned/--unpinned", default=None, help="Serve it with every recall.")
@click.option("--replaces", metavar="ID", help="An older note to stop serving. Its kind and pin carry over.")
@common.zh_option
@common.on_store
async def remember(text: str, kind: Any, pinned: bool | None, replaces: str | None, **where: Any) -> None:
    """Store a note and print its id."""
    async with open_memory(create=True, **where) as memory:
        origin = Provenance(tool="taskmem remember")
        say((await memory.remember(text, kind=kind, pinned=pinned, replaces=replaces, provenance=origin)).id)


@click.command()
@click.argument("id", required=False)
@_text_option
@_kind_option
@common.period_options
@click.option("--dry-run", is_flag=True, help="List what would go, and change nothing.")
@click.option("--yes", is_flag=True, help="Don't ask first. Needed where there is no terminal.")
@common.on_store
async def forget(
    id: str | None, text: str | None, kind: Any, period: Period, dry_run: bool, yes: bool, **where: Any
) -> None:
    """Remove the step, note, rule or episode with this ID, or all that --text and the dates select.

    Rules go with the steps that they were drawn from.
    """
    if (id is None) == (text is None and period == ALL_TIME) or (id and kind):
        raise click.UsageError("Give either an ID, or --text, --since or --before with an optional --kind.")
    async with open_memory(**where) as memory:
        if id is not None and not dry_run:
            await memory.forget(id)
            return say(f"Forgot {id}.")
        found = [await _record(memory, id)] if id is not None else await _selected(memory, text, kind, period)
        scope = service_of(memory).scope
        own = [record for record in found if _may_forget(scope, record)]
        for record in own:
            say(_summary(record))
        if len(own) < len(found):
            say(f"Left alone: {counted(len(found) - len(own), 'record')} of a wider scope.", err=True)
        if dry_run:
            return say(f"Would forget {counted(len(own), 'record')}. This was a dry run: nothing changed.")
        if own and not yes:
            common.confirm(f"Forget {counted(len(own), 'record')}?")
        for record in own:
            # Two users may have runs of one name, and a rule may already have gone with its step.
            view = narrowed(memory, record.user, record.project) if scope.is_root else memory
            with suppress(NotFoundError):
                await view.forget(record.id)
    return say(f"Forgot {counted(len(own), 'record')}.")


async def _record(memory: TaskMem, id: str) -> Record:
    with suppress(NotFoundError):
        return await memory.get(id) or await memory.episode(id)
    raise NotFoundError(f"There is no record or episode {id!r} here. See: taskmem list")


async def _selected(memory: TaskMem, text: str | None, kind: Any, period: Period) -> list[Record]:
    """Return the records from the period that hold the text, case and spacing aside, newest first."""
    if not (wanted := _plain(text or "")) and text is not None:
        raise click.UsageError("--text is blank, and would select everything.")
    kinds: list[RecordKind] = [kind] if kind else ["step", "note", "rule"] if wanted else ["episode", "note"]
    found = []
    for each in kinds:
        async for record in memory.records(each):
            if period.holds(record.created) and any(wanted in _plain(w) for w in _texts_of(record)):
                found.append(record)
    return sorted(found, key=lambda record: record.created)[::-1]


def _texts_of(record: Record) -> list[str]:
    """Return the texts of a record that `--text` searches, such as a step's request, action and result."""
    if isinstance(record, Episode):
        return [*(render(m) for m in record.messages if m.role != "system"), _comment(record.outcome)]
    if isinstance(record, Step):
        whole_request = record.observation if record.request[:40] in record.observation[:40] else ""
        comments = map(_comment, record.verdicts or [record.outcome])
        return [record.request, whole_request, record.action, record.result, *comments]
    return [record.text]


def _plain(text: str) -> str:
    """Return text in lower case with single spaces, and without the escapes that JSON gives to arguments."""
    return " ".join(text.replace('\\"', '"').replace("\\n", " ").casefold().split())


def _may_forget(scope: Scope, record: Record) -> bool:
    """Return whether `forget` may remove a record when run for `scope` (the --user and --project given).

    It may if the scope owns the record, or the record is that user's preference for all projects.
    """
    theirs = Scope(record.user, record.project)
    is_preference = isinstance(record, Note) and record.kind == "preference" and record.user is not None
    return scope.owns(theirs) or (is_preference and theirs == Scope(scope.user))


def _explanation(considered: list[Considered]) -> str:
    """Return the text of `recall --explain`: each step, rule or note considered, why it was served or not.

    Of those of one kind that were left out for the same reason, only the best five are listed.
    """
    lines, seen = [], Counter[tuple[str, str]]()
    for each in considered:
        seen[each.kind, each.reason] += 1
        if each.served or seen[each.kind, each.reason] <= _EXPLAINED:
            scores = ", ".join(f"{name} {score:.2f}" for name, score in each.scores.items())
            lines.append(f"{each.reason:10}{each.id}  {line_of(each.text, 90)}")
            lines.append(f"{'':10}{each.detail} {scores}".rstrip())
    for (kind, reason), count in seen.items():
        if reason != "served" and count > _EXPLAINED:
            lines.append(f"{reason:10}and {counted(count - _EXPLAINED, f'more {kind}')}, which --json lists.")
    return "\n".join(lines) or "This view has no step, rule or note. Check --user and --project."


def _summary(record: Record) -> str:
    """Return the line that stands for a record in a list: its id, its status and the start of its text."""
    if isinstance(record, Step):
        label, text = mark_of(record), f"{line_of(record.request, 60)} -> {line_of(record.action, 60)}"
        if comment := _comment(record.verdict or record.outcome):
            text += f"  ({line_of(comment, 100)})"
    elif isinstance(record, Episode):
        task, last = (record.steps[0].task, record.steps[-1].verdict) if record.steps else ("", None)
        label = _mark(ending_of(record.outcome, last))
        text = f"{len(record.steps):3} steps  {line_of(task, 70)}"
    elif isinstance(record, Rule):
        label = "flagged" if record.flagged else record.status.replace("learned", "rule")
        text = line_of(record.text, 100)
    else:
        label, text = "replaced" if record.replaced_by else record.kind, line_of(record.text, 100)
    return f"{record.id}  {label:9}  {text}"


def mark_of(step: Step) -> str:
    """Return a label for a step's verdict, such as "wrong". If only its run was judged: "run wrong"."""
    return f"run {_mark(step.outcome)}" if step.outcome and not step.verdict else _mark(step.verdict)


def _mark(verdict: Verdict | None) -> str:
    if verdict is None:
        return "unjudged"
    if verdict.correctness is not None:
        return "right" if verdict.correctness else "wrong"
    return "comment" if verdict.score is None else f"{verdict.score:g}"


def _comment(verdict: Verdict | None) -> str:
    return (verdict and verdict.comment) or ""


def line_of(text: str, width: int) -> str:
    """Return a text as one line of at most `width` characters."""
    return clip(" ".join(text[:1000].split()), width)


def _field(name: str, value: Any) -> str:
    if name in ("created", "updated"):
        return datetime.fromtimestamp(value).astimezone().isoformat(" ", "seconds")
    if isinstance(value, dict):
        return ", ".join(f"{key}={part}" for key, part in value.items() if part is not None)
    return "\n".join(_field(name, item) for item in value) if isinstance(value, tuple) else str(value)
