"""`memory.playbook`: shows, compares, rolls back and tests a memory's rules."""

from taskmem._core.model.records import Checked, Rule, RuleChange, Version
from taskmem._core.model.scope import Scope
from taskmem._core.write.vectors import write_embedded
from taskmem._service.parts import Parts
from taskmem._service.playbook.check import RUNS, check
from taskmem._service.playbook.history import When, changes_since, roll_back, rules_at, versions_in


class PlaybookView:
    """The rules that a memory serves, and their history.

    A `version` is an id from `log`, or a date or time, as an object or as text such as "2026-03-01". A date
    stands for the playbook at the end of that day, in local time.
    """

    def __init__(self, parts: Parts, scope: Scope) -> None:
        self._parts, self._scope = parts, scope

    async def show(self, version: When | None = None) -> list[Rule]:
        """Return the learned and approved rules, as they are now or as they were in that version."""
        return await self._parts.db.read(lambda tx: rules_at(tx, self._scope, version))

    async def log(self, limit: int | None = None) -> list[Version]:
        """Return every version of the playbook, or the last `limit`, newest first."""
        return await self._parts.db.read(lambda tx: versions_in(tx, self._scope, limit))

    async def diff(self, version: When) -> list[RuleChange]:
        """Return the rules that have been added, reworded, reviewed or dropped since that version."""
        return await self._parts.db.read(lambda tx: changes_since(tx, self._scope, version))

    async def rollback(self, version: When) -> list[RuleChange]:
        """Undo what has been learned since that version, and return what changed. Later reviews stay.

        The runs that it was learned from stay stored, but are no longer quoted or learned from.
        """
        await self._parts.backlog.stored()
        return await write_embedded(self._parts.db, lambda tx: roll_back(tx, self._scope, version))

    async def check(
        self, text: str | None = None, *, rule: str | None = None, runs: int = RUNS, accept: bool = False
    ) -> Checked:
        """Test a change by having the LLM decide stored runs again, with it and without it.

        Args:
            text: A new rule, or with `rule` a new wording for that one.
            rule: The id of a stored rule. Without `text`, it is tested on runs that it was not written from.
            runs: How many judged runs to replay.
            accept: Store the rule as approved, unless it does worse.
        """
        await self._parts.backlog.stored()
        return await check(self._parts, self._scope, text, rule, runs, bool(accept))
