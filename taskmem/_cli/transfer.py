"""`taskmem import` and `taskmem export`."""

import codecs
import sys
from contextlib import nullcontext
from typing import Any

import click

from taskmem._cli import common
from taskmem._cli.output import private_file
from taskmem._core.model.scope import Period
from taskmem._core.upkeep import transfer
from taskmem._memory import service_of


def _known_encoding(_context: click.Context, _option: click.Parameter, name: str | None) -> str | None:
    try:
        b"x".decode(name or "utf-8", "ignore")
    except LookupError:
        raise click.BadParameter(f"{name!r} is not a text encoding. Try cp1252 or gbk.") from None
    return name and codecs.lookup(name).name


@click.command("import")
@click.argument("paths", nargs=-1, metavar="[FILE|FOLDER]...", type=click.Path(exists=True, allow_dash=True))
@click.option("--embedder", metavar="NAME", help="The embedder of a new store. An export names its own.")
@click.option("--encoding", metavar="NAME", callback=_known_encoding, help="If it is not UTF-8 or UTF-16.")
@click.option("--messages-field", "messages", metavar="NAME", help="The field that lists a run's messages.")
@click.option("--request-field", "request", metavar="NAME", help="The column of an example's request.")
@click.option("--reply-field", "reply", metavar="NAME", help="The column of an example's reply.")
@click.option("--outcome-field", "outcome", metavar="[not:]NAME", help="The field that grades a run.")
@click.option("--out-of", type=click.FloatRange(0, 1e12, min_open=True), metavar="N", help="The best score.")
@click.option("--no-outcome", is_flag=True, help="Read no field as a grade.")
@click.option("--comment-field", "comment", metavar="NAME", help="The field that explains the grade.")
@click.option("--id-field", "id", metavar="NAME", help="The field that holds a run's id.")
@click.option("--user-field", metavar="NAME", help="Store each run for the user that this field names.")
@click.option("--share", is_flag=True, help="Give the runs to --project, and record whose each was.")
@click.option("--agent", metavar="NAME", help="In a chat of several speakers, the one to learn from.")
@click.option("--grades", type=click.Path(exists=True, dir_okay=False), help="Grades to join by a run's id.")
@click.option("--as-is", is_flag=True, help="Keep runs with calls that lack results, or serialised text.")
@common.tag_option("Stored with each run. May be repeated.")
@click.option("--dry-run", is_flag=True, help="Store nothing, and show one run as it was understood.")
@common.policy_option
@common.zh_option
@common.json_option
@common.on_store
async def import_files(
    paths: tuple[str, ...],
    embedder: str | None,
    encoding: str | None,
    as_json: bool,
    no_outcome: bool,
    user_field: str | None,
    share: bool,
    grades: str | None,
    dry_run: bool,
    tags: dict[str, str],
    **named: Any,
) -> None:
    """Store the conversations in files, folders or standard input.

    Message lists, graded rows and tables, traces, the logs of agents and benchmarks, and taskmem's own
    exports are recognised by their content, gzipped or not. A bad line is named and skipped, the good ones
    are kept, and the exit status is then 1.
    """
    from taskmem._cli.importer import Importer
    from taskmem._transcripts.found import Options

    where = {name: named.pop(name) for name in ("store", "user", "project", "policy", "zh")}
    if not paths and sys.stdin.isatty():
        raise click.UsageError("Name a file or a folder, or pipe a log to standard input.")
    if where["user"] and user_field:
        raise click.UsageError("Give --user or --user-field, not both.")
    if no_outcome and (named["outcome"] or grades):
        raise click.UsageError("Give --no-outcome or a source of outcomes, not both.")
    if share and not where["project"]:
        raise click.UsageError("--share gives the runs to a project. Name it with --project.")
    options = Options(**{**named, "outcome": "" if no_outcome else named["outcome"]}, user=user_field)
    async with nullcontext() if dry_run else common.open_memory(create=True, **where) as memory:
        importer = Importer(service_of(memory) if memory else None, embedder, encoding, options, share, tags)
        tally = await importer.run(paths or ("-",), grades)
    if as_json:
        common.say_json(tally.as_data())
    else:
        common.say(tally.as_text())
    if tally.failed:
        raise SystemExit(1)


@click.command()
@click.argument("file", default="-", type=click.Path(dir_okay=False, allow_dash=True))
@common.store_option
@click.option("--user", metavar="NAME", help="Only this user's records, in every project.")
@click.option("--project", metavar="NAME", help="Only this project's records, of every user.")
@common.period_options
@common.json_option
@common.asynchronous
async def export(file: str, period: Period, as_json: bool, **where: Any) -> None:
    """Write everything but caches as JSON Lines, to FILE (.gz compresses) or standard output.

    Importing it into an empty store gives the same records, policy and recalls.
    """
    async with common.open_memory(**where) as memory:
        with private_file(file) as stream:
            parts, scope = service_of(memory).parts, service_of(memory).scope
            counts = await transfer.export(
                parts.db, scope, lambda line: stream.write(line.encode()), parts.location, period
            )
    if as_json and file != "-":
        common.say_json({"file": file, "records": counts})
    elif file != "-":
        kinds = ["episode", "step", "note", *["rule"] * ("rule" in counts)]
        listed = ", ".join(common.counted(counts.get(kind, 0), kind) for kind in kinds)
        common.say(f"Exported {listed} to {file}.")
