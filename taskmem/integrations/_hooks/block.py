"""Chooses the advice for a coding agent's session: rules, notes, and recent fixes for failed commands."""

from bisect import bisect_left
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from itertools import chain, takewhile, zip_longest

from taskmem._core.advice.block import pack
from taskmem._core.errors import NotFoundError
from taskmem._core.model.records import Episode, Note, Rule
from taskmem._core.storage.schema import StoredEpisode
from taskmem._core.text.strings import estimate_tokens
from taskmem._memory import TaskMem, service_of

REPAIR = "repair-"
"""The start of the id of each run that holds a failed command and its repair."""

_MOST_CHARS = 9900
"""Claude Code passes on at most 10,000 characters of a hook's output."""
_UNLIMITED = 10**9


async def choose(view: TaskMem, session_id: str, budget: int) -> list[Rule | Note]:
    """Return the rules and stored notes to show a coding agent as its session starts, in `budget` tokens.

    The user has asked nothing yet, so they are chosen by kind and recency, not by relevance.
    """
    only_approved = view.policy.retrieve.serve == "approved"
    notes = [note async for note in view.records("note") if not note.replaced_by]
    notes = [note for note in notes if not (only_approved and note.provenance.rules_version)]
    pinned = sorted(
        (note for note in notes if note.pinned), key=lambda note: (-note.importance, note.created)
    )
    loose = sorted((note for note in notes if not note.pinned), key=lambda note: -note.updated)
    threads = [note for note in loose if note.kind == "open_thread"]
    # After a compaction, a session wants its own thread, and not that of a session running beside it.
    threads = [note for note in threads if note.provenance.source == session_id] or threads[:2]
    findings = [note for note in loose if note.kind in ("insight", "context")][:10]
    orders = [note for note in loose if note.kind in ("preference", "convention", "fact")][:60]
    # An order may withdraw any older one, so none is served unless all the newer ones are.
    orders = list(takewhile(lambda note: block_of([note]), orders))
    playbook = (await service_of(view).recall("", budget=_UNLIMITED, whole_playbook=True)).rules
    repairs = [rule for rule in await _advice(view, only_approved) if rule.id not in {r.id for r in playbook}]
    mixed = filter(None, chain.from_iterable(zip_longest(orders[::2], repairs[:12], orders[1::2], findings)))
    chosen: list[Rule | Note] = []
    for group in (pinned, playbook, threads, list(mixed)):
        chosen += _as_many_as_fit(group, chosen, budget)
    return chosen


def block_of(items: Sequence[Rule | Note]) -> str:
    rules = [item for item in items if isinstance(item, Rule)]
    notes = [item for item in items if isinstance(item, Note)]
    return pack(rules, notes, budget=_UNLIMITED, count=estimate_tokens, zh=False).text


async def stored_repairs(view: TaskMem) -> AsyncIterator[tuple[Episode, Rule | None]]:
    """Yield the project's 30 latest repairs (runs of a failed command and its fix), newest first.

    Each is paired with the rule that a person's review made of it, or with None if nobody reviewed it.
    """
    service = service_of(view)
    names = await service.read(
        lambda tx: [run.episode_id for run in tx.all(StoredEpisode, service.scope.owned)]
    )
    reviewed = [rule async for rule in view.records("rule") if rule.status != "learned"]
    for name in [name for name in reversed(names) if name.startswith(REPAIR)][:30]:
        with suppress(NotFoundError):  # Another session has just forgotten it.
            repair = await view.episode(name)
            yield repair, next((rule for rule in reviewed if repair.steps[0].id in rule.source_ids), None)


async def _advice(view: TaskMem, only_approved: bool) -> list[Rule]:
    """Return the newest advice for each command that failed, in the reviewer's words if it was reviewed."""
    advice: dict[str, Rule] = {}
    async for repair, review in stored_repairs(view):
        failed = repair.steps[0]
        if review and review.status == "approved":
            advice.setdefault(failed.action, review)
        elif not review and not only_approved and failed.verdict and (text := failed.verdict.comment):
            advice.setdefault(failed.action, Rule(id=failed.id, text=text, source_ids=(failed.id,)))
    return list(advice.values())


def _as_many_as_fit(
    items: Sequence[Rule | Note], chosen: Sequence[Rule | Note], budget: int
) -> Sequence[Rule | Note]:
    def overflows(last: int) -> bool:
        block = block_of([*chosen, *items[: last + 1]])
        return estimate_tokens(block) > budget or len(block.encode("utf-16-le")) > 2 * _MOST_CHARS

    return items[: bisect_left(range(len(items)), True, key=overflows)]
