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
from taskmem._core.write import bulk
from taskmem._core.write.restore import Restorer
from taskmem._service.service import Service
from taskmem._transcripts.files import files_under, named_like_json, text_of
from taskmem._transcripts.found import Exported, Found, Options, Run, Skipped
from taskmem._transcripts.grade_files import read_grades
from taskmem._transcripts.read import UNKNOWN, read

_BATCH = 200
"""Steps or records in one write. Other processes wait for the store no longer than that takes."""
_BATCH_CHARS = 8_000_000
_FOREIGN = Skipped("the file holds no conversation.", bad=False)
_ASKS = re.compile("--outcome-field|--out-of|--as-is")
"""A refusal that names one of these options is about a conversation, whatever its file is called."""
_CUT_OFF = Skipped("the export is cut off after this line. Copy it again.")


class Importer:
    """Reads files and counts what they hold. With a `service` it stores that too."""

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
        try:
            return await self._import(paths, grades)
        finally:
            for refusal in self._tally.refusals():
                click.echo(printable(refusal), err=True)

    async def _import(self, paths: Sequence[str], grades: str | None) -> Tally:
        if grades:
            self._read_grades(grades)
        if self._embedder and self._service:
            await _insist_on(self._service, self._embedder)
        files = [
            (name, asked)
            for name, asked in _files(paths)
            if not (grades and name != "-" and Path(name).samefile(grades))
        ]
        total = None if "-" in paths else sum(Path(name).stat().st_size for name, _ in files) or None
        with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as self._bar:
            for name, asked_for in files:
                await self._file(name, asked_for)
            if self._misses_its_grades:
                raise InputError(f"No run has a grade in {self._options.outcome!r}. Check it with --dry-run.")
            await self._flush()
            for restorer, upgrade in self._of_older_format:
                await restorer.upgrade(upgrade)
        if not files:
            self._skip(", ".join(paths), 0, Skipped("the folder holds no files.", bad=False))
        if unjoined := len(self._grades) - len(self._joined):
            self._tally.notes[f"grades in {grades} are for no run. Name the runs' id with --id-field."] = (
                unjoined
            )
        return self._tally

    @property
    def _misses_its_grades(self) -> bool:
        """Until a run has the field that was named, it may be mistyped, and nothing is stored."""
        tally = self._tally
        return bool(self._options.outcome and tally.runs) and not (
            tally.outcomes or tally.replies or self._grades
        )

    def _read_grades(self, name: str) -> None:
        try:
            with click.open_file(name, "rb") as stream:
                self._grades = read_grades(text_of(stream, self._encoding), self._options)
        except InputError as error:
            raise InputError(f"{name}, {redact(str(error))}") from None
        if not self._grades:
            raise InputError(f"{name} holds no grades. Name its fields with --id-field and --outcome-field.")
        self._options = replace(self._options, graded=True)

    async def _file(self, name: str, asked_for: bool) -> None:
        label = "<stdin>" if name == "-" else name
        found = self._read(name, asked_for)
        unfinished = 0  # The last line of an export whose end has not come yet.
        records = 0
        for line, item in found:
            if isinstance(item, Exported):
                if unfinished and item.is_header:
                    self._skip(label, unfinished, _CUT_OFF)
                if item.is_end and isinstance(count := item.record.get("count"), int) and count > records:
                    lost = f"the export has lost {count - records:,} of its {count:,} records. Copy it again."
                    self._skip(label, line, Skipped(lost))
                records = 0 if item.is_header else records + 1
                try:
                    await self._exported(item)
                    unfinished = 0 if item.is_end else line
                except InputError as error:
                    self._skip(label, line, Skipped(str(error)))
                    if item.is_header:
                        return
            elif isinstance(item, Run):
                self._run(label, line, self._with_grade(item, name))
            else:
                records += 1  # A line that is named as broken is not also counted as lost.
                self._skip(label, line, item)
            if self._weight >= _BATCH and not self._misses_its_grades:
                await self._flush()
        if unfinished:
            self._skip(label, unfinished, _CUT_OFF)

    def _read(self, name: str, asked_for: bool) -> Iterator[Found]:
        """A file's content. A folder also holds settings and other files, which are no fault."""
        try:
            with click.open_file(name, "rb") as stream:
                found = read(self._text(stream), self._options)
                start: list[Found] = []
                for one in found:
                    start.append(one)
                    if not isinstance(one[1], Skipped) or len(start) == 50:
                        break
                skipped = [item for _, item in start if isinstance(item, Skipped)]
                broken = named_like_json(Path(name)) and any(item != UNKNOWN for item in skipped)
                broken = broken or any(_ASKS.search(item.reason) for item in skipped)
                if start and (asked_for or broken or len(skipped) < len(start)):
                    yield from chain(start, found)
                else:
                    yield 0, _FOREIGN
        except OSError as error:
            yield 0, Skipped(f"it cannot be read: {error.strerror or error}.")

    def _text(self, stream: IO[bytes]) -> Iterator[str]:
        """A file's text, which moves the progress bar as it is read."""
        before = self._bar.n
        for piece in text_of(stream, self._encoding):
            self._bar.update(before + stream.tell() - self._bar.n if stream.seekable() else len(piece))
            yield piece

    def _with_grade(self, run: Run, file: str) -> Run:
        """A run without an id goes by the name of its file."""
        name = run.id or re.sub(r"(?:\.(?:traj|jsonl?|gz)){1,3}$", "", Path(file).name)
        if name not in self._grades:
            return run
        self._joined.add(name)
        return replace(run, outcome=self._grades[name])

    def _run(self, label: str, line: int, run: Run) -> None:
        service = self._service
        keep = service.parts.policy.store if service else Keep()
        try:
            scope = self._view(service, run.user).scope if service else Scope().narrowed(run.user, None)
            history = read_history(as_list(run.messages), scope, keep.max_message_chars)
        except InputError as error:
            return self._skip(label, line, Skipped(str(error)))
        if not history.step_ids:
            return self._skip(
                label,
                line,
                Skipped(f"the conversation has no {self._options.agent or 'assistant'} turn.", bad=False),
            )
        self._tally.count(f"{label}:{line}", replace(run, messages=history.messages))
        self._runs.setdefault(run.user, []).append(
            bulk.Finished(history, run.id, run.outcome, run.verdicts, self._tags)
        )
        size = sum(len(render(message)) for message in history.messages)
        self._weight += max(len(history.step_ids), _BATCH * size / _BATCH_CHARS)
        return None

    async def _exported(self, line: Exported) -> None:
        if line.is_header:
            await self._header(transfer.embedder_in(line.record), line.record.get("settings"))
            self._upgrade = Upgrade() if float(line.record["version"]) < FORMAT else None
            if self._restorer and self._upgrade:
                self._of_older_format.append((self._restorer, self._upgrade))
            if self._service and (unused := await self._service.adopt_policy(line.record)):
                self._say(f"Warning: the export's policy is not this store's. It had: {json.dumps(unused)}")
        elif not line.is_end:
            self._records += filter(None, [transfer.read_record(line.record, self._upgrade)])
            self._weight += 1

    async def _header(self, embedder: str | None, settings: Any) -> None:
        service = self._service
        if self._options.user or (service and not service.scope.is_root):
            raise InputError("an export keeps its own users and projects. Leave out --user and --project.")
        await self._flush()
        self._restorer = service.restorer() if service else None
        self._tally.known["export"] += 1  # Even an empty one is not a mistake.
        if embedder and service:
            try:
                held = await service.adopt_embedder(lambda: embedder_for(embedder, settings=settings))
            except InputError as error:
                raise InputError(f"{error} To use another embedder, give --embedder.") from None
            if held != embedder and not self._embedder:
                self._say(f"Warning: the export was embedded with {embedder} and this store is with {held}.")

    async def _flush(self) -> None:
        service, tally = self._service, self._tally
        runs, records, self._runs, self._records, self._weight = self._runs, self._records, {}, [], 0
        if service is None:
            tally.stored.update(record.label for record in records)
            return
        if records and (restorer := self._restorer):
            for record, new in zip(records, await restorer.store(records), strict=True):
                (tally.stored if new else tally.known)[record.label] += 1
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

    def _skip(self, label: str, line: int, item: Skipped) -> None:
        self._tally.skip(label, line, redact(item.reason), bad=item.bad)

    def _say(self, text: str) -> None:
        self._bar.write(printable(text), file=sys.stderr)


async def _insist_on(service: Service, name: str) -> None:
    chosen = embedder_named(name)
    held = await service.adopt_embedder(lambda: chosen)
    if held != chosen.model:
        raise InputError(
            f"This store is embedded with {held}. Leave out --embedder, "
            f"or convert it first: taskmem reindex --embedder {chosen.model}"
        )


def _files(paths: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Each file, and whether it was named itself rather than through its folder."""
    for path in paths:
        if path != "-" and Path(path).is_dir():
            yield from ((str(file), False) for file in files_under(Path(path)))
        else:
            yield path, True
