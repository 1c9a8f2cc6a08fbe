"""Carries out `forget`, `clear` and `erase`, and renews the vectors of the records that lose text."""

import json
from dataclasses import replace
from pathlib import Path

from anyio import to_thread
from filelock import FileLock

from taskmem._core.errors import InputError
from taskmem._core.model.records import Erased
from taskmem._core.model.scope import Scope, check_name
from taskmem._core.runtime.files import replacing
from taskmem._core.storage.commit import finish_sweeps
from taskmem._core.storage.database import T, Work
from taskmem._core.storage.transaction import Transaction
from taskmem._core.storage.versions import note_version
from taskmem._core.upkeep import erase
from taskmem._core.write.vectors import Searched, with_new_text
from taskmem._service.parts import Parts

_HOOKS_PLACE = ("user", "project", "cursor", "before_cursor", "chain", "taught")


async def remove(parts: Parts, work: Work[T]) -> T:
    """Run `work` as one write that removes text for good, and return its result.

    Records that lost text get their new vectors afterwards, so a failing embedder cannot stop a removal.
    """

    def write(tx: Transaction) -> tuple[T, list[Searched]]:
        finish_sweeps(tx)
        tx.remove()
        result = work(tx)
        note_version(tx, "removal")
        return result, with_new_text(tx)

    def renew(tx: Transaction) -> None:
        tx.remove()  # The old vectors were made from the removed text.
        for record, vector in zip(changed, vectors, strict=True):
            if current := tx.one(type(record), record.id):
                tx.put(current, vector)

    await parts.backlog.stored()
    result, changed = await parts.db.write(write)
    if vectors := await parts.db.vectors([record.situation for record in changed]):
        await parts.db.write(renew)
    return result


async def erase_user(parts: Parts, scope: Scope, user: str) -> Erased:
    check_name("user", user)
    if not (scope.is_root or scope.user == user):
        raise InputError("erase() works in every project. Call it on the root memory or on the user's view.")
    erased = await remove(parts, lambda tx: erase.erase(tx, user))
    await parts.db.wipe()
    unreached = []
    if erased.unattributed:
        unreached.append(
            f"Steps that record no user ({erased.unattributed:,}): in the root, from anonymous traffic, "
            "or shared before authors were recorded. To search them: taskmem forget --text TEXT --dry-run"
        )
    if erased.kept_rules:
        unreached.append(f"Reviewed rules from this user's runs stay, masked: {', '.join(erased.kept_rules)}")
    if parts.db.store.shared:
        unreached.append(
            "The server's files keep deleted text until `taskmem serve` stops. "
            "Stop any other server, and erase again on its folder."
        )
    elif Path(parts.location).is_absolute():
        await to_thread.run_sync(_erase_hook_files, Path(parts.location, "hooks"), user)
    return replace(erased, unreached=tuple(unreached))


def _erase_hook_files(folder: Path, user: str) -> None:
    """Erase a user's data from the progress files that the coding-agent hooks keep in `folder`.

    Each file keeps how far its transcript was read, so that the erased runs are not imported again.
    """
    for path in folder.glob("*.progress"):
        with FileLock(path.with_suffix(".lock"), mode=0o600):
            if json.dumps(user, ensure_ascii=False).encode() not in (data := path.read_bytes()):
                continue
            if (progress := json.loads(data))["user"] == user:
                with replacing(path) as file:
                    file.write(json.dumps({k: v for k, v in progress.items() if k in _HOOKS_PLACE}).encode())
