"""Writes a store's records as JSON Lines, and checks the lines of such an export that are read back.

An export is a header, one line for each stored record, and a last line that shows the file is whole.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from pydantic import ValidationError

from taskmem._core.errors import InputError
from taskmem._core.history.parse import MAX_DEPTH, MAX_MESSAGE_CHARS
from taskmem._core.migrate.records import Upgrade, current_fields
from taskmem._core.model.policy import Policy, store_file
from taskmem._core.model.protocols import Embedder
from taskmem._core.model.scope import ALL_TIME, Period, Scope, check_name
from taskmem._core.storage.database import Database
from taskmem._core.storage.embedding import identity_of
from taskmem._core.storage.schema import (
    FORMAT,
    GONE_KINDS,
    KINDS,
    Stored,
    StoredEpisode,
    StoredItem,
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
_ROW = re.compile(r"[\w:.-]{1,128}", re.ASCII)


async def export(
    db: Database, scope: Scope, write: Callable[[str], object], location: str | None, period: Period
) -> dict[str, int]:
    """Write the store's records, or a user's or a project's, and return how many of each kind."""
    file = store_file(location)
    policy = {"policy": {"version": 1, **asdict(Policy.load(file))}} if file and file.is_file() else {}

    def work(tx: Transaction) -> dict[str, int]:
        manifest = tx.manifest
        embedder = {name: manifest.get(name) for name in ("embedder", "dimension", "settings")}
        write(_line({"format": "taskmem", "version": FORMAT, **embedder, **policy}))
        counts: Counter[str] = Counter()
        for record in _exported(tx, scope, period):
            fields = adapter(type(record)).dump_python(record, mode="json", exclude=set(record.derived))
            write(_line({"record": record.kind_name, **fields}))
            counts[record.kind_name] += 1
        write(_line({"record": "end", "count": counts.total()}))
        return dict(counts)

    return await db.read(work)


def _exported(tx: Transaction, scope: Scope, period: Period) -> Iterator[Stored]:
    """Yield the scope's records from the period, each run with all its steps and its system prompt."""
    written: set[str] = set()

    def is_in_period(record: Stored) -> bool:
        match record:
            case StoredStep() | StoredPrompt():
                return False
            case StoredResponse():
                return episode_row(record.scope, record.episode_id) in written
            case StoredKeyword():
                return not written.isdisjoint(record.notes)
        return isinstance(record, StoredPlaybook) or period.holds(record.created)

    for record in (each for kind in KINDS.values() if not kind.cache for each in tx.all(kind, {})):
        is_own = scope.user in (None, record.scope.owner) and scope.project in (None, record.scope.project)
        if is_own and (period == ALL_TIME or is_in_period(record)):
            # Even without a period a step can be missing, since on a server a run can grow meanwhile.
            parts = (*record.steps, record.prompt) if isinstance(record, StoredEpisode) else ()
            yield from tx.get(Stored, [name for name in parts if name and name not in written]).values()
            written.update((record.id, *parts))
            yield record


def embedder_in(header: dict[str, Any]) -> str | None:
    """Return the embedder that an export's first line names. Raise InputError for an unknown version."""
    version, embedder = header.get("version"), header.get("embedder")
    if str(version).removesuffix(".0") not in (str(known) for known in range(1, FORMAT + 1)):
        raise InputError(
            f"this export has version {version!r:.20}; this taskmem reads up to {FORMAT}. Upgrade taskmem."
        )
    if embedder is not None:
        check_name("its embedder", embedder)
    return embedder


async def adopt(db: Database, choose: Callable[[], Embedder]) -> str:
    """Return the name of the store's embedder. A new store first gets the one that `choose` returns."""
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
    """Save the settings (policy) in an export's `header` if the store is a new folder, and return {}.

    For any other store, save nothing and return the export's settings that differ from the policy `own`.
    """
    if "policy" not in header:
        return {}
    policy, file = Policy._from_data(header["policy"], "its policy"), store_file(location)
    is_used = await db.read(lambda tx: any(tx.some(kind, {}, 1) for kind in (StoredStep, StoredNote)))
    if file and not file.exists() and not is_used:
        policy.save(file)
        return {}
    theirs, ours = asdict(policy), asdict(own)
    settings = ((part, name, value) for part in theirs for name, value in theirs[part].items())
    return {f"{part}.{name}": value for part, name, value in settings if value != ours[part][name]}


def read_record(line: Any, upgrade: Upgrade | None) -> Stored | None:
    """Parse a line of an export into a record. Return None for a kind of record that is no longer kept.

    The file may have been edited, so the record is validated and its secrets are redacted. For an old-format
    export, `upgrade` first collects those secrets, to redact them from other records too.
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
    label = kind.kind_name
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
    """Return the name of a field whose value has the right type but cannot be used, or None."""
    is_id = re.compile(ID_PATTERN).fullmatch
    is_served = isinstance(record, StoredItem)
    if not (
        is_id(record.id) and record.id[0] == record.kind_name[0] if is_served else _ROW.fullmatch(record.id)
    ):
        return "id"
    match record:
        case StoredEpisode() if record.id != episode_row(record.scope, record.episode_id):
            return "id"
        case StoredEpisode():
            names = (*record.steps, *record.served, *record.sources, *record.cited)
            return None if all(map(is_id, names)) else "steps, served or cited"
        case StoredStep() if record.action.role != "assistant":
            return "action"
        case StoredNote() | StoredRule() if not record.text.strip():
            return "text"
        case StoredNote() if not 0 <= record.importance <= 1:
            return "importance"
        case StoredRule(source_ids=names) if not all(map(is_id, names)) or (record.quoted and not names):
            return "source_ids"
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
    """Return a line of JSON. It is escaped to ASCII if it holds control codes or Unicode line breaks."""
    text = json.dumps(value, ensure_ascii=False)
    plain = printable(text) == text and "\u2028" not in text and "\u2029" not in text
    return (text if plain else json.dumps(value)) + "\n"
