"""Writes everything that is not a cache as JSON Lines, and checks the lines that are read back.

An export is a header, one line for each stored record, and a last line that shows the file is whole.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict
from typing import Any

from pydantic import ValidationError

from taskmem._core.errors import InputError
from taskmem._core.history.parse import MAX_DEPTH, MAX_MESSAGE_CHARS
from taskmem._core.migrate.records import Upgrade, current_fields
from taskmem._core.model.period import ALL_TIME, Period
from taskmem._core.model.policy import Policy, store_file
from taskmem._core.model.protocols import Embedder
from taskmem._core.model.scope import Scope, check_name
from taskmem._core.storage.database import Database
from taskmem._core.storage.embedding import identity_of
from taskmem._core.storage.schema import (
    FORMAT,
    GONE_KINDS,
    KINDS,
    Credited,
    Stored,
    StoredEpisode,
    StoredKeyword,
    StoredNote,
    StoredPlaybook,
    StoredPrompt,
    StoredResponse,
    StoredRule,
    StoredStep,
    adapter,
    episode_row,
)
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.redact import safe
from taskmem._core.text.strings import ID_PATTERN, clean, printable

# Names that callers chose and that ids are made from. They were never redacted, and must stay as they are.
_NAMES = frozenset({"scope", "episode_id", "response_id", "ends", "episodes", "personal"})
_LEDGER_ID = re.compile(r"[\w:.-]{1,128}", re.ASCII)


async def export(
    db: Database, scope: Scope, write: Callable[[str], object], location: str | None, period: Period
) -> dict[str, int]:
    """Write the store's records, or those of a user or a project. Returns counts by kind."""
    file = store_file(location)
    policy = {"policy": {"version": 1, **asdict(Policy.load(file))}} if file and file.is_file() else {}

    def work(tx: Transaction) -> dict[str, int]:
        manifest = tx.manifest
        embedder = {name: manifest.get(name) for name in ("embedder", "dimension", "settings")}
        write(_line({"format": "taskmem", "version": FORMAT, **embedder, **policy}))
        counts: Counter[str] = Counter()
        for record in _exported(tx, scope, period):
            fields = adapter(type(record)).dump_python(record, mode="json", exclude=set(record.derived))
            write(_line({"record": record.label, **fields}))
            counts[record.label] += 1
        write(_line({"record": "end", "count": counts.total()}))
        return dict(counts)

    return await db.read(work)


def _exported(tx: Transaction, scope: Scope, period: Period) -> Iterator[Stored]:
    written: set[str] = set()

    def chosen(record: Stored) -> bool:
        is_own = scope.user in (None, record.scope.owner) and scope.project in (None, record.scope.project)
        return is_own and (period == ALL_TIME or _is_in(period, record, written))

    for kind in (kind for kind in KINDS.values() if not kind.cache):
        for record in filter(chosen, tx.all(kind, {})):
            if isinstance(
                record, StoredEpisode
            ):  # On a server, it may have grown since the steps were listed.
                for part, names in ((StoredStep, record.steps), (StoredPrompt, [record.prompt])):
                    yield from tx.get(part, [n for n in names if n and n not in written]).values()
                    written.update(names)
            written.add(record.id)
            yield record


def _is_in(period: Period, record: Stored, written: Collection[str]) -> bool:
    """An episode that began in the period is exported whole. `written` has the ids exported so far."""
    match record:
        case StoredStep() | StoredPrompt():
            return False
        case StoredResponse():
            return episode_row(record.scope, record.episode_id) in written
        case StoredKeyword():
            return any(note in written for note in record.notes)
    return isinstance(record, StoredPlaybook) or period.holds(record.created)


def embedder_in(header: dict[str, Any]) -> str | None:
    """The embedder that an export's header names. A header that we cannot follow is refused."""
    version, embedder = header.get("version"), header.get("embedder")
    if str(version).removesuffix(".0") not in (str(known) for known in range(1, FORMAT + 1)):
        raise InputError(
            f"this export has version {version!r:.20}; this taskmem reads up to {FORMAT}. Upgrade taskmem."
        )
    if embedder is not None:
        check_name("its embedder", embedder)
    return embedder


async def adopt(db: Database, choose: Callable[[], Embedder]) -> str:
    """Give a store that has no embedder yet the chosen one. Returns the name of the one that it has."""
    if held := await db.read(lambda tx: tx.manifest.get("embedder")):
        return str(held)
    embedder = choose()
    identity = await identity_of(embedder)

    def work(tx: Transaction) -> str:
        if "embedder" not in tx.manifest:
            tx.set_manifest(format=FORMAT, **identity)
        return str(tx.manifest["embedder"])

    return await db.write(work)


async def adopt_policy(
    db: Database, header: dict[str, Any], location: str | None, own: Policy
) -> dict[str, Any]:
    """Give a new folder the export's policy. Any other keeps its own: returns the settings that differ."""
    if "policy" not in header:
        return {}
    policy, file = Policy._from_data(header["policy"], "its policy"), store_file(location)
    is_used = await db.read(lambda tx: any(tx.some(kind, {}, 1) for kind in (StoredStep, StoredNote)))
    if file and not file.exists() and not is_used:
        policy.save(file)
        return {}
    theirs, ours = asdict(policy), asdict(own)
    return {
        f"{part}.{name}": value
        for part in theirs
        for name, value in theirs[part].items()
        if value != ours[part][name]
    }


def read_record(line: Any, upgrade: Upgrade | None) -> Stored | None:
    """A line of an export as a record; None for a kind that is no longer kept.

    The file may have been edited, so the record is checked and redacted. For an export of an earlier
    format, `upgrade` surveys the record before that.
    """
    label = line.get("record") if isinstance(line, dict) else None
    if label in GONE_KINDS:
        return None
    kind = KINDS.get(label) if isinstance(label, str) else None
    if kind is None or kind.cache:
        raise InputError("this is no record of an export. If a newer taskmem wrote it, upgrade taskmem.")
    record = _validated(kind, line, safe)
    if upgrade:
        upgrade.survey(_validated(kind, line, clean))
    return record


def _validated(kind: type[Stored], line: dict[str, Any], treat: Callable[[str], str]) -> Stored:
    label = kind.label
    fields = {name: _made_safe(value, clean if name in _NAMES else treat) for name, value in line.items()}
    try:
        text = json.dumps(current_fields(label, fields), allow_nan=False)
        record: Stored = adapter(kind).validate_json(text)
    except TypeError:
        raise InputError(f"this {label} has no valid episode_id, outcomes or ends.") from None
    except ValidationError as error:
        place = ".".join(str(part) for part in error.errors()[0]["loc"][:3])
        raise InputError(f"this {label} has no valid {place:.60}.") from None
    except ValueError:
        raise InputError(f"this {label} holds a number that is not finite.") from None
    for user in (record.scope.user, record.scope.author):
        Scope().narrowed(user, record.scope.project)
    if fault := _fault(record):
        raise InputError(f"this {label} has no valid {fault}.")
    return record


def _fault(record: Stored) -> str | None:
    """The field that breaks what the rest of the library relies on."""
    if isinstance(record, Credited):
        if not re.fullmatch(ID_PATTERN, record.id) or record.id[0] != record.label[0]:
            return "id"
    elif not _LEDGER_ID.fullmatch(record.id):
        return "id"
    if isinstance(record, StoredEpisode) and record.id != episode_row(record.scope, record.episode_id):
        return "id"
    if isinstance(record, StoredEpisode) and not all(
        re.fullmatch(ID_PATTERN, i) for i in (*record.steps, *record.served, *record.sources, *record.cited)
    ):
        return "steps, served or cited"
    if isinstance(record, StoredStep) and record.action.role != "assistant":
        return "action"
    if isinstance(record, StoredNote) and not (record.text.strip() and 0 <= record.importance <= 1):
        return "text or importance"
    if isinstance(record, StoredRule) and not (
        record.text.strip()
        and (record.source_ids or not record.quoted)
        and all(re.fullmatch(ID_PATTERN, i) for i in record.source_ids)
    ):
        return "text or source_ids"
    return None


def _made_safe(value: Any, treat: Callable[[str], str], depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise InputError(f"it is nested past the limit of {MAX_DEPTH} levels.")
    if isinstance(value, str):
        if len(value) > MAX_MESSAGE_CHARS:
            raise InputError(f"a text is past the limit of {MAX_MESSAGE_CHARS:,} characters. Shorten it.")
        return treat(value)
    if isinstance(value, list):
        return [_made_safe(item, treat, depth + 1) for item in value]
    if isinstance(value, dict):
        return {clean(name): _made_safe(item, treat, depth + 1) for name, item in value.items()}
    return value


def _line(value: dict[str, Any]) -> str:
    """Readable JSON, unless it holds what a terminal would obey or a reader take for a line break."""
    text = json.dumps(value, ensure_ascii=False)
    plain = printable(text) == text and "\u2028" not in text and "\u2029" not in text
    return (text if plain else json.dumps(value)) + "\n"
