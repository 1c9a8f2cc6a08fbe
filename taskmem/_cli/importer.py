"""Streams files into a store, a batch at a time."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO, Any

import click
from tqdm import tqdm

from taskmem._backends.choose import embedder_for
from taskmem._cli.common import embedder_named
from taskmem._cli.tally import Tally
from taskmem._core.errors import InputError
from taskmem._core.history.history import read_history
from taskmem._core.history.parse import as_list
from taskmem._core.migrate.records import Upgrade
from taskmem._core.model.messages import render
from taskmem._core.model.policy import Keep
from taskmem._core.model.scope import Scope
from taskmem._core.model.verdict import Verdict
from taskmem._core.storage.schema import FORMAT, Stored
from taskmem._core.text.redact import redact
from taskmem._core.text.strings import printable
from taskmem._core.upkeep import transfer
from taskmem._core.upkeep.transfer import adopt, adopt_policy
from taskmem._core.write import bulk
from taskmem._core.write.restore import Restorer
from taskmem._service.service import Service
from taskmem._transcripts.files import files_under, named_like_json, text_of
from taskmem._transcripts.found import Exported, Found, Options, Run, Skipped
from taskmem._transcripts.grades import read_grades
from taskmem._transcripts.read import UNKNOWN, read

_BATCH = 200
"""Steps or records in one write. Other processes wait for the store no longer than that takes."""
_BATCH_CHARS = 8_000_000
_ASKS = re.compile("--outcome-field|--out-of|--as-is")
"""A refusal that names one of these options is about a conversation, whatever its file is called."""


class Importer:
    """Reads files into the store of a `service`. Without a service it only counts what they hold."""

    def __init__(
        self,
        service: Service | None,
        embedder: str | None,
        encoding: str | None,
        options: Options,
        share: bool = False,
        tags: dict[str, str] | None = None,
    ) -> None:
        self._share, self._tags = share, tags or {}
        self._service, self._embedder, self._encoding, self._options = service, embedder, encoding, options
        self._tally = Tally(dry=service is None)
        self._grades: dict[str, Verdict] = {}
        self._joined: set[str] = set()
        self._runs: dict[str | None, list[bulk.Finished]] = {}
        self._records: list[Stored] = []
        self._weight = 0.0
        self._of_older_format: list[tuple[Restorer, Upgrade]] = []
        self._upgrade: Upgrade | None = None
        self._restorer: Restorer | None = None

    async def run(self, paths: Sequence[str], grades: str | None = None) -> Tally:
        """Import files and folders, with the outcomes in the file `grades`. Print what was refused."""
        if grades:
            self._read_grades(grades)
        if self._embedder and self._service:
            await _insist_on(self._service, self._embedder)
        files = [one for one in _files(paths) if not (grades and one != "-" and Path(one).samefile(grades))]
        if not files:
            self._tally.skip(", ".join(paths), 0, Skipped("the folder holds no files.", bad=False))
        total = None if "-" in paths else sum(Path(name).stat().st_size for name in files) or None
        try:
            with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as self._bar:
                named = set(paths)
                for name in files:
                    await self._import_file(name, is_named=name in named)
                if self._misses_its_grades:
                    field = self._options.outcome
                    raise InputError(f"No run has a grade in {field!r}. Check it with --dry-run.")
                await self._flush()
                for restorer, upgrade in self._of_older_format:
                    await restorer.upgrade(upgrade)
        finally:
            for refusal in self._tally.refusals():
                click.echo(printable(refusal), err=True)
        if unjoined := len(self._grades) - len(self._joined):
            note = f"grades in {grades} are for no run. Name the runs' id with --id-field."
            self._tally.notes[note] = unjoined
        return self._tally

    @property
    def _misses_its_grades(self) -> bool:
        """Whether no run read so far has the field that --outcome-field names, so storing must wait."""
        runs = self._tally.runs
        has_grades = runs["with_outcome"] or runs["graded_replies"] or self._grades
        return bool(self._options.outcome and runs) and not has_grades

    def _read_grades(self, name: str) -> None:
        try:
            with click.open_file(name, "rb") as stream:
                self._grades = read_grades(text_of(stream, self._encoding), self._options)
        except InputError as error:
            raise InputError(f"{name}, {redact(str(error))}") from None
        if not self._grades:
            raise InputError(f"{name} holds no grades. Name its fields with --id-field and --outcome-field.")
        self._options = replace(self._options, graded=True)

    async def _import_file(self, name: str, *, is_named: bool) -> None:
        label = "<stdin>" if name == "-" else name
        for line, item in self._read(name, is_named):
            try:
                if isinstance(item, Skipped):
                    self._tally.skip(label, line, item)
                elif isinstance(item, Run):
                    self._queue_run(label, line, self._with_grade(item, name))
                elif item.is_header:
                    await self._start_export(item.record)
                else:
                    self._records += filter(None, [transfer.read_record(item.record, self._upgrade)])
                    self._weight += 1
            except InputError as error:
                self._tally.skip(label, line, Skipped(str(error)))
                if isinstance(item, Exported) and item.is_header:
                    return
            if self._weight >= _BATCH and not self._misses_its_grades:
                await self._flush()

    def _read(self, name: str, is_named: bool) -> Iterator[Found]:
        """Yield the runs, exported records and skipped parts in a file, each with its line number.

        A file that is no log gives a single `Skipped` that is not an error, unless the user named the file
        itself (`is_named`) and not just its folder.
        """
        try:
            with click.open_file(name, "rb") as stream:
                found = read(self._text(stream), self._options)
                start: list[Found] = []
                for one in found:
                    start.append(one)
                    if not isinstance(one[1], Skipped) or len(start) == 50:
                        break
                skipped = [item for _, item in start if isinstance(item, Skipped)]
                is_log = len(skipped) < len(start) or any(_ASKS.search(item.reason) for item in skipped)
                is_broken_json = named_like_json(Path(name)) and any(item != UNKNOWN for item in skipped)
                if start and (is_named or is_log or is_broken_json):
                    yield from chain(start, found)
                else:
                    yield 0, Skipped("the file holds no conversation.", bad=False)
        except OSError as error:
            yield 0, Skipped(f"it cannot be read: {error.strerror or error}.")

    def _text(self, stream: IO[bytes]) -> Iterator[str]:
        """Yield a file's text, and move the progress bar as it is read."""
        before = self._bar.n
        for piece in text_of(stream, self._encoding):
            self._bar.update(before + stream.tell() - self._bar.n if stream.seekable() else len(piece))
            yield piece

    def _with_grade(self, run: Run, file: str) -> Run:
        """Return the run with its outcome from the --grades file, found by the run's id or file name."""
        name = run.id or re.sub(r"(?:\.(?:traj|jsonl?|gz)){1,3}$", "", Path(file).name)
        if name not in self._grades:
            return run
        self._joined.add(name)
        return replace(run, outcome=self._grades[name])

    def _queue_run(self, label: str, line: int, run: Run) -> None:
        service = self._service
        keep = service.parts.policy.store if service else Keep()
        scope = self._view(service, run.user).scope if service else Scope().narrowed(run.user, None)
        history = read_history(as_list(run.messages), scope, keep.max_message_chars)
        if not history.step_ids:
            reason = f"the conversation has no {self._options.agent or 'assistant'} turn."
            self._tally.skip(label, line, Skipped(reason, bad=False))
            return
        self._tally.count(f"{label}:{line}", replace(run, messages=history.messages))
        finished = bulk.Finished(history, run.id, run.outcome, run.verdicts, self._tags)
        self._runs.setdefault(run.user, []).append(finished)
        size = sum(len(render(message)) for message in history.messages)
        self._weight += max(len(history.step_ids), _BATCH * size / _BATCH_CHARS)

    async def _start_export(self, header: Any) -> None:
        """Check an export's header, and let an empty store adopt the embedder and the policy in it."""
        service, embedder = self._service, transfer.embedder_in(header)
        if self._options.user or (service and not service.scope.is_root):
            raise InputError("an export keeps its own users and projects. Leave out --user and --project.")
        await self._flush()
        self._tally.known["export"] += 1  # Even an empty one is not a mistake.
        self._upgrade = Upgrade() if float(header["version"]) < FORMAT else None
        if service is None:
            return
        self._restorer = Restorer(service.parts.db)
        if embedder:
            settings = header.get("settings")
            try:
                held = await adopt(service.parts.db, lambda: embedder_for(embedder, settings=settings))
            except InputError as error:
                raise InputError(f"{error} To use another embedder, give --embedder.") from None
            if held != embedder and not self._embedder:
                self._warn(f"the export was embedded with {embedder} and this store is with {held}.")
        if self._upgrade:
            self._of_older_format.append((self._restorer, self._upgrade))
        if unused := await adopt_policy(
            service.parts.db, header, service.parts.location, service.parts.policy
        ):
            self._warn(f"the export's policy is not this store's. It had: {json.dumps(unused)}")

    async def _flush(self) -> None:
        """Write the queued batch of runs and exported records to the store, and count them."""
        service, tally = self._service, self._tally
        runs, records, self._runs, self._records, self._weight = self._runs, self._records, {}, [], 0
        if service is None:
            tally.stored.update(record.kind_name for record in records)
            return
        if records and (restorer := self._restorer):
            for record, new in zip(records, await restorer.store(records), strict=True):
                (tally.stored if new else tally.known)[record.kind_name] += 1
                tally.renamed += new and record.id in restorer.renamed
        for user, own in runs.items():
            added = await self._view(service, user).add_runs(own)
            for run, landed in zip(own, added, strict=True):
                (tally.stored if landed.changed else tally.known)["episode"] += 1
                tally.stored["step"] += len(landed.step_ids)
                tally.known["step"] += len(run.history.step_ids) - len(landed.step_ids)
                tally.renamed += landed.changed and run.episode_id not in (None, landed.episode_id)

    def _view(self, service: Service, user: str | None) -> Service:
        return service.scoped(user).shared() if self._share else service.scoped(user)

    def _warn(self, text: str) -> None:
        self._bar.write(printable(f"Warning: {text}"), file=sys.stderr)


async def _insist_on(service: Service, name: str) -> None:
    """Give a new store the embedder `name`. Raise InputError if the store already has another."""
    chosen = embedder_named(name)
    held = await adopt(service.parts.db, lambda: chosen)
    if held != chosen.model:
        raise InputError(
            f"This store is embedded with {held}. Leave out --embedder, "
            f"or convert it first: taskmem reindex --embedder {chosen.model}"
        )


def _files(paths: Sequence[str]) -> Iterator[str]:
    for path in paths:
        yield from map(str, files_under(Path(path))) if path != "-" and Path(path).is_dir() else [path]
