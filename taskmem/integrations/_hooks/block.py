"""Builds the block that a session is given: the repository's playbook, its latest repairs and the notes."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain, takewhile, zip_longest

from taskmem._core.advice.pack import Packed, pack
from taskmem._core.model.records import Note, Rule
from taskmem._core.text.keywords import keywords
from taskmem._core.text.strings import digest
from taskmem._core.text.tokens import estimate_tokens
from taskmem._memory import TaskMem, service_of
from taskmem.integrations._hooks.keep import stored_repairs
from taskmem.integrations._hooks.session import Progress
from taskmem.integrations._hooks.thread import has_next_step

_MOST_REPAIRS = 12
_MOST_ORDERS = 60
_MOST_FINDINGS = 10
_MOST_CHARS = 9900
"""Claude Code passes on at most 10,000 characters of a hook's output."""
_UNLIMITED = 10**9


async def whole_block(view: TaskMem, progress: Progress, budget: int) -> Packed:
    """The block that a session starts with. No request is known yet, so there is nothing to match."""
    live = [note async for note in view.records("note") if not note.replaced_by]
    if view.policy.retrieve.serve == "approved":  # Nobody has approved what was taken from a conversation.
        live = [note for note in live if not note.provenance.rules_version]
    live.sort(key=lambda note: -note.updated)
    pinned = sorted((note for note in live if note.pinned), key=lambda note: (-note.importance, note.created))
    loose = [note for note in live if not note.pinned]
    threads = _threads([note for note in loose if note.kind == "open_thread"], progress)
    findings = [note for note in loose if note.kind in ("insight", "context")][:_MOST_FINDINGS]
    orders = [note for note in loose if note.kind in ("preference", "convention", "fact")][:_MOST_ORDERS]
    # Any order may withdraw an older one, in words that we cannot tell. So none is served past a gap.
    orders = list(takewhile(lambda note: _packed([note]).notes, orders))
    playbook = (await service_of(view).recall("", budget=_UNLIMITED, whole_playbook=True)).rules
    repairs = [rule for rule in await _repairs(view) if rule.id not in {one.id for one in playbook}]
    in_turns = chain.from_iterable(zip_longest(orders[::2], repairs, orders[1::2], findings))
    chosen: list[Rule | Note] = []
    for group in (pinned, playbook, threads, [item for item in in_turns if item]):
        chosen += _as_many_as_fit(group, chosen, budget)
    return _packed(chosen)


async def new_block(view: TaskMem, progress: Progress, budget: int) -> Packed:
    """The part of the whole block that a running session lacks. The other sessions' threads are left out."""
    whole = await whole_block(view, progress, budget)
    items: list[Rule | Note] = [*whole.rules, *(note for note in whole.notes if note.kind != "open_thread")]
    return _packed([item for item in items if digest(item.text) not in progress.known])


def _as_many_as_fit(
    items: Sequence[Rule | Note], beside: Sequence[Rule | Note], budget: int
) -> Sequence[Rule | Note]:
    """The longest start of `items` that fits into a block which holds `beside`. No item is clipped."""

    def overflows(last: int) -> bool:
        block = _packed([*beside, *items[: last + 1]])
        return block.tokens > budget or len(block.text.encode("utf-16-le")) > 2 * _MOST_CHARS

    return items[: bisect_left(range(len(items)), True, key=overflows)]


def _packed(items: Sequence[Rule | Note]) -> Packed:
    rules = [item for item in items if isinstance(item, Rule)]
    notes = [item for item in items if isinstance(item, Note)]
    return pack(rules, notes, budget=_UNLIMITED, count=estimate_tokens, zh=False)


async def _repairs(view: TaskMem) -> list[Rule]:
    """For each command that failed, the newest advice, as a review has left it."""
    advice: dict[str, Rule] = {}
    async for repair, review in stored_repairs(view):
        failed = repair.steps[0]
        if review and review.status == "approved":
            advice.setdefault(failed.action, review)
        elif (
            not review
            and view.policy.retrieve.serve != "approved"
            and failed.verdict
            and failed.verdict.comment
        ):
            advice.setdefault(
                failed.action, Rule(id=failed.id, text=failed.verdict.comment, source_ids=(failed.id,))
            )
    return list(advice.values())[:_MOST_REPAIRS]


def _threads(threads: list[Note], progress: Progress) -> list[Note]:
    """The newest thread, and the newest with a next step unless a later session took that step up.

    After compaction, a session wants its own thread, not that of one running beside it.
    """
    if own := [note for note in threads if note.id == progress.thread_id]:
        return own
    for at, note in enumerate(threads):
        if has_next_step(note.text):
            step = keywords(note.text.rpartition("Next step:")[2])
            goals = (keywords(later.text.rpartition("Next step:")[0]) for later in threads[:at])
            if at and not any(2 * len(step & goal) > len(step) for goal in goals):
                return [note, threads[0]]
            break
    return threads[:1]
