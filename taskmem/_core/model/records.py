"""The records and results that taskmem's public methods return. Times are seconds since the Unix epoch."""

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
    """Return a dataclass as a dict for JSON, omitting a verdict's `out_of` (its top score) where unset."""
    return asdict(record, dict_factory=lambda pairs: {k: v for k, v in pairs if k != "out_of" or v})


@dataclass(frozen=True, slots=True, kw_only=True)
class Item:
    """The fields that stored steps, rules and notes have in common.

    `trials` counts the judged runs that got this item as advice, and `wins` those of them that succeeded.
    `get`, `records` and `episode` fill in both counts. A recall leaves them at 0.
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
    """A piece of advice: a learned or written rule, or a past step quoted under that step's id.

    `source_ids` are the steps that it came from. `runs_for` and `runs_against` count the runs that support
    and contradict it. `judged` is False if no supporting run had a verdict, and `tentative` is True if the
    runs only suggest the rule. `flagged` marks an approved rule that runs have contradicted. `check` is how
    this wording did when stored runs were replayed with it.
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
    """What happened to one rule, and why. "refused" means that the LLM's proposed edit was not applied."""

    change: Change
    id: str
    text: str
    why: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Version:
    """One entry in the history of a playbook (the rules of a user or project): which rules changed, and why.

    `runs` are the ids of the runs that the changes were learned from. A rollback lists in `taken_back` the
    runs that are no longer learned from or quoted. A change's text is empty if a run behind it has since been
    removed.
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
    """Whether a change to the rules made an LLM act better or worse when `runs` stored runs were replayed.

    With no run to replay, `result` is "unchecked".
    """

    result: CheckResult
    runs: int
    better: tuple[Replayed, ...]
    worse: tuple[Replayed, ...]
    rule_id: str | None
    accepted: bool


class Learned(int):
    """The number of runs that `learn` read, with its rule `changes` and the count of runs still `unread`."""

    changes: tuple[RuleChange, ...] = ()
    unread: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Provenance:
    """Where a note came from: the conversation or file (`source`), the program (`tool`) and the git branch.

    `rules_version` is the version of the heuristics that picked the note out of a conversation.
    """

    source: str | None = None
    tool: str | None = None
    branch: str | None = None
    rules_version: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Note(Item):
    """A remembered fact, preference or the like. It is no longer recalled once `replaced_by` is set."""

    text: str
    kind: NoteKind = "fact"
    pinned: bool = False
    importance: float = 0.5
    provenance: Provenance = Provenance()
    updated: float = 0.0
    replaced_by: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Episode:
    """One stored run of an agent: its steps in order, its messages and its outcome.

    `served` has the ids of the advice that the run was given, and `versions` the ids of the playbook versions
    that the advice came from.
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
    """The result of storing a run: the run's id, and the ids of the steps that were not stored before."""

    episode_id: str
    step_ids: list[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Considered:
    """A step, rule or note that a recall found, and whether it was included in the advice.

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
    """The result of a recall. `text` is the advice to add to the agent's prompt, and `tokens` its size.

    `steps` are the stored steps that matched, best first; `rules` and `notes` are those that fitted into
    `text`. `plan` is what the most similar successful run did from here on. `explanation` is filled by
    `explain=True`. `versions` has the id of the version of each playbook that the rules come from.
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

    `merged` maps each duplicate to the record that replaces it. `caches` counts the stale cache entries, and
    `kept` the steps and notes that remain. `mended` counts the records that the search index lacked.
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
    """Counts of what `erase` removed for a user. `unreached` has a sentence on each thing that it could not.

    `caches` counts conversation summaries and saved copies of advice. `kept_rules` are the reviewed rules
    that stay although they drew on the user's runs. `unattributed` counts the store's steps that name no
    user.
    """

    episodes: int = 0
    steps: int = 0
    rules: int = 0
    notes: int = 0
    caches: int = 0
    kept_rules: tuple[str, ...] = ()
    unattributed: int = 0
    unreached: tuple[str, ...] = ()
