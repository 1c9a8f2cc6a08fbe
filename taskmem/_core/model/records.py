"""What callers get back. Times are seconds since the Unix epoch."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeAlias, cast, get_args

from taskmem._core.errors import InputError
from taskmem._core.model.messages import StateMessage
from taskmem._core.model.verdict import Verdict

MAX_RULE_CHARS = 10_000

NoteKind: TypeAlias = Literal["preference", "fact", "context", "convention", "insight", "open_thread"]
Status: TypeAlias = Literal["learned", "approved", "rejected"]
Change: TypeAlias = Literal[
    "added", "reworded", "replaced", "dropped", "flagged", "refused", "approved", "rejected", "unreviewed"
]
Cause: TypeAlias = Literal["learning", "review", "import", "rollback", "removal"]
CheckResult: TypeAlias = Literal["unchecked", "better", "same", "worse"]
Reason: TypeAlias = Literal[
    "served",
    "floor",
    "duplicate",
    "budget",
    "status",
    "tool",
    "tags",
    "limit",
    "outdated",
    "evidence",
    "holdout",
]


def note_kind(given: object) -> NoteKind:
    """Return the note kind that a person typed: "Open thread" and "open-thread" give `open_thread`."""
    kind = "_".join(str(given).lower().replace("-", " ").split())
    if kind not in get_args(NoteKind):
        raise InputError(f"kind must be one of {', '.join(get_args(NoteKind))}; not {given!r}.")
    return cast(NoteKind, kind)


def as_json(record: Any) -> dict[str, Any]:
    """Return a record as a dict for JSON. A verdict's `out_of` is left out where it is not set."""
    return asdict(record, dict_factory=lambda pairs: {k: v for k, v in pairs if k != "out_of" or v})


@dataclass(frozen=True, slots=True, kw_only=True)
class Item:
    """What steps, rules and notes share.

    `trials` counts the judged runs that were served the item, and `wins` those that succeeded. They
    are counted by `get`, `records` and `episode`. A recall does not count them, and leaves them at 0.
    """

    id: str
    user: str | None = None
    project: str | None = None
    created: float = 0.0
    trials: int = 0
    wins: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Step(Item):
    """One action of the agent, with the situation before it and the result after it.

    `task` is the run's first request, and `request` the latest before this step. `verdict` is the newest
    of `verdicts`. `outcome` is that of the step's run. Runs that began alike share their first steps; if they
    ended differently, `outcome` is None unless the step was read through `episode`.
    """

    episode_id: str
    task: str
    request: str = ""
    observation: str
    action: str
    tools: tuple[str, ...] = ()
    result: str = ""
    verdict: Verdict | None = None
    verdicts: tuple[Verdict, ...] = ()
    outcome: Verdict | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Rule(Item):
    """A rule of the playbook, or a quote, drawn from the steps in `source_ids`. A quote has its step's id.

    `runs_for` and `runs_against` count the runs that the distiller found to support and to contradict it.
    It is not `judged` if none of the runs for it had a verdict, and `tentative` if they only suggest it.
    An approved rule is `flagged` once runs contradict it. `check` is how this wording did in a replay.
    """

    text: str
    source_ids: tuple[str, ...]
    status: Status = "learned"
    flagged: bool = False
    judged: bool = True
    tentative: bool = False
    runs_for: int = 0
    runs_against: int = 0
    check: CheckResult = "unchecked"


@dataclass(frozen=True, slots=True)
class RuleChange:
    """What happened to one rule, and why. An edit of the distiller's that was not made is "refused"."""

    change: Change
    id: str
    text: str
    why: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Version:
    """One change to a scope's playbook.

    `runs` are the ids of the runs that it was learned from. A rollback lists in `taken_back` the runs that
    are no longer learned from or quoted. A change's text is empty if a run behind it has since been removed.
    """

    id: str
    created: float
    cause: Cause
    changes: tuple[RuleChange, ...]
    runs: tuple[str, ...] = ()
    taken_back: tuple[str, ...] = ()
    user: str | None = None
    project: str | None = None


@dataclass(frozen=True, slots=True)
class Replayed:
    """What the LLM would do in a stored run, before a change to the playbook and after it."""

    episode_id: str
    before: str
    after: str
    is_better: bool


@dataclass(frozen=True, slots=True)
class Checked:
    """How a change to a playbook did in a replay of `runs` runs. With no run to replay it is "unchecked"."""

    result: CheckResult
    runs: int
    better: tuple[Replayed, ...]
    worse: tuple[Replayed, ...]
    rule_id: str | None
    accepted: bool


class Learned(int):
    """How many runs `learn` read. `changes` says what it did to the playbook, and `unread` what it left."""

    changes: tuple[RuleChange, ...] = ()
    unread: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Provenance:
    """Where a note came from: a conversation or file, the program, the branch, the capture rules."""

    source: str | None = None
    tool: str | None = None
    branch: str | None = None
    rules_version: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Note(Item):
    """A remembered fact, preference or the like. One with `replaced_by` is no longer served."""

    text: str
    kind: NoteKind = "fact"
    pinned: bool = False
    importance: float = 0.5
    provenance: Provenance = Provenance()
    updated: float = 0.0
    replaced_by: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Episode:
    """One run: its steps in order, its messages as stored, and the ids of what it was served.

    `versions` are the ids of the playbook versions that it was served.
    """

    id: str
    steps: tuple[Step, ...]
    messages: tuple[StateMessage, ...]
    outcome: Verdict | None = None
    served: tuple[str, ...] = ()
    versions: tuple[str, ...] = ()
    held_out: bool = False
    tags: dict[str, str] = field(default_factory=dict, hash=False)
    user: str | None = None
    project: str | None = None
    created: float = 0.0


@dataclass(frozen=True, slots=True)
class Recorded:
    """The result of an add: the run's id, and the ids of the steps that were new."""

    episode_id: str
    step_ids: list[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Considered:
    """A step, rule or note that was near a recall's situation, and what became of it.

    `reason` is "served", or one word for why it was left out. `detail` explains that in a sentence.
    """

    id: str
    kind: Literal["step", "rule", "note"]
    text: str
    served: bool
    reason: Reason
    detail: str = ""
    scores: dict[str, float] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, slots=True)
class Recall:
    """What memory offers for a situation. `text` is the block to inject, `tokens` its size.

    `steps` are the evidence, best first; `rules` and `notes` are what fitted the block. `plan` is what the
    nearest successful run did from here on. `explanation` is filled by `explain=True`. `versions` has the
    id of the version of each playbook that the rules come from.
    """

    steps: list[Step]
    rules: list[Rule]
    notes: list[Note]
    text: str
    tokens: int
    source: Literal["distilled", "quoted", "none"]
    plan: list[Step] = field(default_factory=list)
    explanation: list[Considered] = field(default_factory=list)
    versions: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Maintained:
    """What `maintain` removed, or in a dry run would remove: ids of steps and notes, by reason.

    `merged` maps each duplicate to the record that replaces it. `caches` counts stale working
    state, and `kept` the steps and notes that remain. `mended` counts those that the index missed.
    """

    merged: dict[str, str]
    expired: list[str]
    over_cap: list[str]
    caches: int
    kept: int
    dry_run: bool
    mended: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Erased:
    """What `erase` removed, and in `unreached` a sentence on each thing that it could not.

    `caches` counts summaries and sent advice. `kept_rules` are reviewed rules that drew on the user's runs,
    and `unattributed` counts the store's steps that record no user.
    """

    episodes: int = 0
    steps: int = 0
    rules: int = 0
    notes: int = 0
    caches: int = 0
    kept_rules: tuple[str, ...] = ()
    unattributed: int = 0
    unreached: tuple[str, ...] = ()
