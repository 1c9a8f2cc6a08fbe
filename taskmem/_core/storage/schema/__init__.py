"""The stored format: the kinds of record, such as runs, steps and rules, which are kept as compressed JSON.

Default values are not stored, so they are part of the format, as are the recipes for ids and vectors. A field
may be added if no harm comes of an older release dropping it when it rewrites the record. Any other change
needs a new FORMAT and a migration.
"""

# This is a package, since the `build` folder of a clone that installed 0.2.0 has one that hides a module.

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

from pydantic import PlainSerializer, PlainValidator, TypeAdapter

from taskmem._core.model.messages import (
    AssistantMessage,
    Context,
    Situation,
    StateMessage,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
    calls_of,
    situation_of,
    speaker_of,
)
from taskmem._core.model.records import Cause, Change, CheckResult, NoteKind, Provenance, Status
from taskmem._core.model.scope import Scope, joined_labels, label_of
from taskmem._core.model.verdict import Verdict, succeeded
from taskmem._core.storage.rows import USES, Tags
from taskmem._core.text.strings import digest

# Compression starts from these strings, which small records would otherwise spell out. Part of the format.
DICTIONARY = (
    b'"provenance":{"source":"importance":"kind":"text":"source_ids":"evidence":"updated":"steps":["s'
    b'"digest":"prompt":"p"tail_results":"served":"scope":{"user":"project":"trials":"wins":"pending":true,'
    b'"verdicts":[{"at":"outcomes":{"verdict":{"correctness":false,"correctness":true,"score":1.0,"comment":"'
    b" that with this have from your please would like you the and for "
    b'{"id":"s","created":17,"episode_id":"e","parent":"s","context":{"task":"","request":"","previous":"'
    b'","trail":["",""]},"lead":[["user",""]],"action":["assistant","",["call_"]],"results":[["tool","{\\"'
    b'\\": \\"\\", \\"",false]],"ends":["e"]}'
)
_cached_adapter = functools.cache(TypeAdapter[Any])


def adapter(kind: Any) -> TypeAdapter[Any]:
    """Return the pydantic adapter that writes one kind of record as JSON, and validates it when read."""
    return _cached_adapter(kind)


def _dump_message(message: StateMessage) -> list[Any]:
    if isinstance(message, ToolMessage):
        # Formats 1 and 2 wrote `false` where the source had no flag, so a stated success is written "ok".
        flag = "ok" if message.is_error is False else bool(message.is_error)
        return ["tool", message.content, message.tool_call_id, message.name, flag]
    calls = ([call.name, call.arguments, call.id] for call in calls_of(message))
    return [message.role, message.content, *filter(None, [speaker_of(message)]), *calls]


def _load_message(data: Any) -> StateMessage:
    match data:
        case ["system", str(content)]:
            return SystemMessage(content)
        case ["user", str(content)]:
            return UserMessage(content)
        case ["user", str(content), str(name)]:
            return UserMessage(content, name)
        case ["assistant", str(content), str(name), *calls]:
            return AssistantMessage(content, tuple(_load_call(call) for call in calls), name)
        case ["assistant", str(content), *calls]:
            return AssistantMessage(content, tuple(_load_call(call) for call in calls))
        case ["tool", str(content), str(call_id), str(name), True | False | "ok" as flag]:
            return ToolMessage(content, call_id, name, False if flag == "ok" else flag or None)
    raise ValueError("not a stored message")


def _load_call(data: Any) -> ToolCall:
    match data:
        case [str(name), str(arguments), str(call_id)]:
            return ToolCall(name, arguments, call_id)
    raise ValueError("not a stored tool call")


Message = Annotated[StateMessage, PlainValidator(_load_message), PlainSerializer(_dump_message)]


def _dump_verdict(verdict: Verdict) -> dict[str, Any]:
    said = {"correctness": verdict.correctness, "score": verdict.score, "comment": verdict.comment}
    return said if verdict.out_of is None else {**said, "out_of": verdict.out_of}


StoredVerdict = Annotated[Verdict, PlainSerializer(_dump_verdict)]


@dataclass(frozen=True)
class Judgement:
    """A verdict or an outcome, with the time at which it was given."""

    at: float
    verdict: StoredVerdict
    episodes: tuple[str, ...] = ()
    """For a step's verdict, the ids of the latest runs that gave it. It is removed with the last of them."""
    is_rating: bool = False
    """The verdict is a rating from an imported log. It counts as its user's word, and not as the critic's."""


EVERYTHING = "*"
"""The removal key that covers every record in the store."""


@dataclass(frozen=True, kw_only=True)
class Stored:
    """The base of all stored records. Class variables say which fields are saved and merged together."""

    kind_name: ClassVar[str]
    cache: ClassVar[bool] = False
    """True for working state, which an export leaves out."""
    groups: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """Fields that change together. Of two writes to one group at once, one wins."""
    lists: ClassVar[tuple[str, ...]] = ()
    """Fields with a fact for each item, so that what two writers add at once adds up."""
    mappings: ClassVar[tuple[str, ...]] = ()
    """Those of the `lists` that are dicts."""
    judgements: ClassVar[str] = "-"
    """The name of the list field that holds the record's verdicts, if it has one."""
    derived: ClassVar[tuple[str, ...]] = ()
    """Fields that are never stored, since they are read from other records."""

    id: str
    scope: Scope = field(default_factory=Scope)
    created: float = 0.0

    def index_tags(self) -> Tags:
        """Return the record's tags for query filters, besides user and project. Empty ones are not stored."""
        return {}

    def own_keys(self) -> tuple[str, ...]:
        """Return the keys to mark as removed when this record is deleted: usually just the record's id.

        If the last key is marked as removed, a concurrent write of this record has no effect.
        """
        return (self.id,)

    def removal_keys(self) -> tuple[str, ...]:
        """Return the keys whose deletion also deletes this record, such as its user's and its project's."""
        scope = self.scope
        owner = [owner_tag(scope.owner)] if scope.owner else []
        return tuple(dict.fromkeys((EVERYTHING, scope.key, scope.namespace, *owner, self.own_keys()[-1])))

    def sharers(self) -> tuple[str, ...]:
        """Return the record ids of the runs that share this record. It is removed once all of them are."""
        return ()

    def lead_over(self, before: "Stored | None") -> int:
        """Return how much to add to the record's version number when saving it over `before`.

        Of two concurrent writes, the one with the higher version wins.
        """
        return 1

    def is_one_fact(self) -> bool:
        return not (self.groups or self.lists)


S = TypeVar("S", bound=Stored)


def episode_row(scope: Scope, episode_id: str) -> str:
    """Return the id of a run's stored record, which includes user and project as run ids may repeat."""
    return "e" + digest(scope.namespace, episode_id)


def verdicts_key(episode_row: str) -> str:
    """Return the key whose deletion removes all the verdicts that a run gave, from the run's record id."""
    return f"{episode_row}.verdicts"


def is_episode_row(key: str) -> bool:
    return key.startswith("e") and "." not in key


def response_row(scope: Scope, response_id: str) -> str:
    return "a" + digest(scope.namespace, response_id)


@functools.lru_cache(maxsize=4096)
def owner_tag(user: str | None) -> str:
    return digest(user)[:16] if user else "-"


def tags_of(record: Stored) -> Tags:
    own = {name: value for name, value in record.index_tags().items() if value}
    return {"scope": record.scope.key, "owner": owner_tag(record.scope.owner), **own}


Purpose: TypeAlias = Literal["distiller", "check", "pick", "critic", "notes", "condenser"]


@dataclass(frozen=True, kw_only=True)
class StoredCost(Stored):
    """An immutable count, with no text, of the tokens that taskmem's own LLM calls used for one purpose."""

    kind_name = "cost"

    purpose: Purpose
    calls: int = 1
    input_tokens: int = 0
    output_tokens: int = 0
    estimated: int = 0
    """How many of the calls came without the provider's count of tokens."""


MANIFEST = "manifest"
READ_AGAIN = -1
"""The value of `StoredEpisode.read` for a run that a rebuild of the playbook has yet to read again."""
_MOST_NAMES = 200


@dataclass(frozen=True, kw_only=True)
class OfEpisode(Stored):
    """A record that belongs to one run, and is removed when that run is."""

    episode_id: str

    def index_tags(self) -> Tags:
        return {"episode": episode_row(self.scope, self.episode_id)}

    def removal_keys(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*super().removal_keys(), episode_row(self.scope, self.episode_id))))


@dataclass(frozen=True, kw_only=True)
class StoredEpisode(OfEpisode):
    """One run of an agent: its steps' ids, its outcomes, the advice it got, and the rules it bears on."""

    kind_name = "episode"
    groups = (
        ("updated",),
        ("digest", "tail", "tail_results"),
        ("prompt", "instructions"),
        ("held_out", "opening"),
        ("has_responses",),
        ("advice_tokens",),
        ("repeated", "ambiguous"),
        ("personal",),
        ("revision",),
        ("corrected",),
        ("taken_back",),
        ("read", "supports", "broke", "contradicts", "covered"),
    )
    lists = ("steps", "outcomes", "served", "sources", "cited", "versions", "labels")
    mappings = ("labels",)
    judgements = "outcomes"

    updated: float = 0.0
    steps: tuple[str, ...] = ()
    digest: str = ""
    """A hash of all the run's stored messages."""
    prompt: str = ""
    instructions: str = ""
    """The `instructions_id` of its system prompt."""
    tail_results: int = 0
    """How many of the last step's results come before `tail`, which then need not repeat them."""
    tail: tuple[Message, ...] = ()
    outcomes: tuple[Judgement, ...] = ()
    served: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    """The steps from which its served rules were learned. They share the credit for its outcome."""
    cited: tuple[str, ...] = ()
    advice_tokens: int = 0
    """The tokens in the largest block that the run was served. 0 if there was none, or its size is not known.
    """
    versions: tuple[str, ...] = ()
    """The playbook versions that it was served."""
    labels: dict[str, str] = field(default_factory=dict)
    """The caller's tags."""
    held_out: bool | None = None
    """Whether the run was in the holdout, which gets no advice. None if no holdout was running."""
    opening: str = ""
    """While a holdout runs, a hash of the run's first request. Runs that open alike fall on the same side."""
    has_responses: bool = False
    repeated: str = ""
    """The `digest` of a history that was added twice without an episode id. It may have been a second run."""
    ambiguous: bool = False
    """Two runs were given this id and then went different ways, so it takes no outcome."""
    personal: dict[str, str] | None = None
    """For a run that other users may be shown, its personal values and the kind of each, such as "email"."""

    revision: int = 1
    """A counter that goes up with each new step, verdict and outcome of the run."""
    corrected: int = 0
    """The latest revision that brought a bad verdict or outcome, or a comment. Tool errors do not count."""
    taken_back: int = 0
    """The revision at which a rollback of the playbook undid what the run had taught, or 0."""
    read: int = 0
    """The revision that the distiller last read. The fields from here on are its findings."""
    supports: tuple[str, ...] = ()
    """The ids of the rules that the run is evidence for, including those in `broke`."""
    broke: tuple[str, ...] = ()
    """The ids of the rules that the run failed because it did not follow them."""
    contradicts: tuple[str, ...] = ()
    covered: bool = False
    """The playbook holds what the run teaches, so the run is not quoted beside it."""

    def index_tags(self) -> Tags:
        findings = (*self.supports, *self.contradicts)
        advice = dict.fromkeys((*self.served, *self.sources, *self.cited, *findings))
        uses = (
            *self.steps,
            self.prompt,
            *map(about, advice),
            *(about(n, read=True) for n in findings),
        )
        unread = self.scope.key if self.is_unread else ""
        is_commented = len(self.steps) == 1 and any(each.verdict.comment for each in self.outcomes)
        tags = {"name": digest(self.episode_id), "unread_in": unread, "commented": "1" * is_commented}
        return {**tags, USES: tuple(filter(None, uses))}

    @property
    def is_taken_back(self) -> bool:
        """Whether a rollback of the rules has undone what was learned from this run.

        The run is then neither quoted nor learned from, until it gets a new bad verdict or comment.
        """
        return self.taken_back > 0 and self.taken_back >= self.corrected

    @property
    def is_unread(self) -> bool:
        return bool(self.steps) and self.read < self.revision and not self.is_taken_back

    @property
    def is_urgent(self) -> bool:
        """Whether the run has failed or been corrected since rules were last learned from it."""
        return self.is_unread and max(self.read, 0) < self.corrected

    def revised(self, verdict: Verdict | None = None) -> "StoredEpisode":
        """Return a copy of the run, marked as changed so that the rule learner reads the run again.

        If `verdict` is bad, or is a comment without a grade, the run is also marked as urgent.
        """
        revision = self.revision + 1
        is_correction = verdict and (succeeded(verdict) is False or _is_remark(verdict))
        return replace(self, revision=revision, corrected=revision if is_correction else self.corrected)

    @property
    def outcome(self) -> Verdict | None:
        """The run's latest outcome. Later comments without a grade are appended to its comment."""
        verdicts = [judgement.verdict for judgement in self.outcomes]
        at = max((n for n, each in enumerate(verdicts) if not _is_remark(each)), default=0)
        if len(verdicts) <= at + 1:
            return verdicts[-1] if verdicts else None
        comments = dict.fromkeys(each.comment for each in verdicts[at:] if each.comment)
        return replace(verdicts[at], comment="\n".join(comments))


def _is_remark(verdict: Verdict) -> bool:
    return verdict.correctness is None and verdict.score is None


def about(item_id: str, *, read: bool = False) -> str:
    """Return the tag by which to find the runs that got the step, note or rule `item_id` as advice.

    With `read`, return the tag of the runs that are evidence for or against that rule.
    """
    return ("+" if read else "~") + item_id


@dataclass(frozen=True, kw_only=True)
class StoredPlaybook(Stored):
    """Metadata on a user's or project's set of rules: its version, and the prompts and tools of its runs."""

    kind_name = "playbook"
    groups = (("version_id",),)
    lists = ("instructions", "tools", "overturned")
    mappings = ("instructions",)

    version: int = 0
    """Goes up with each call of the distiller and each rollback. It is 0 until the scope has been read."""
    version_id: str = ""
    """The id of the newest version."""
    instructions: dict[str, tuple[float, float]] = field(default_factory=dict)
    """For each system prompt's `instructions_id`, the start times of the first and last run that was read
    with it.
    """
    tools: tuple[str, ...] = ()
    """The tools that those runs called."""
    overturned: tuple[str, ...] = ()
    """The rules that newer evidence has replaced. The runs behind them are no longer quoted."""

    def are_both_in_use(self, old: Iterable[str], new: Iterable[str]) -> bool:
        """Whether the `old` and `new` system prompts belong to two live agents, not to one that was updated.

        During a rollout one agent uses both prompts. So the old prompt counts as retired only after going
        unused for twice as long as the two overlapped.
        """
        olds, news = ([self.instructions[n] for n in names if n in self.instructions] for names in (old, new))
        if not (olds and news):
            return False
        last_old = max(last for _, last in olds)
        overlap = last_old - min(first for first, _ in news)
        return overlap > 0 and max(last for _, last in news) - last_old < 2 * overlap

    def having_read(self, episodes: Iterable[StoredEpisode], tools: Iterable[str]) -> "StoredPlaybook":
        """Return a copy of this record that also lists these runs' system prompts, and these `tools`."""
        used = dict(self.instructions)
        for episode in (each for each in episodes if each.instructions):
            first, last = used.get(episode.instructions, (episode.created, episode.created))
            used[episode.instructions] = (min(first, episode.created), max(last, episode.created))
        return replace(
            self,
            instructions=dict(sorted(used.items(), key=lambda pair: pair[1][1])[-_MOST_NAMES:]),
            tools=tuple(dict.fromkeys((*self.tools, *tools)))[-_MOST_NAMES:],
        )


def playbook_row(scope: Scope) -> str:
    return "b" + scope.key


@dataclass(frozen=True, kw_only=True)
class StoredPrompt(Stored):
    """A system prompt, stored once for all the runs of a user or project that start with it."""

    kind_name = "prompt"

    messages: tuple[Message, ...]


@dataclass(frozen=True, kw_only=True)
class StoredResponse(OfEpisode):
    """Maps the id of a provider's response to the run that it belongs to."""

    kind_name = "response"

    response_id: str
    steps: int = 0
    """How many steps the episode had with this reply; 0 if that is not known."""

    def index_tags(self) -> Tags:
        return {**super().index_tags(), "name": digest(self.response_id)}


@dataclass(frozen=True, kw_only=True)
class StoredKeyword(Stored):
    """Lists the notes that contain a keyword, such as an order number. The keyword's hash is the id."""

    kind_name = "keyword"
    lists = ("notes",)

    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class StoredState(OfEpisode):
    """Working state that an integration saves about a run, such as a summary of its earlier messages."""

    kind_name = "state"
    cache = True

    value: str
    about: str = ""
    """The id of the step, note or rule that the state quotes. The state is deleted when that record is."""

    def index_tags(self) -> Tags:
        return {**super().index_tags(), "about": self.about}


@dataclass(frozen=True, kw_only=True)
class StoredManifest(Stored):
    """The store's own metadata, such as its format and embedder. Clearing the store does not remove it."""

    kind_name = "manifest"
    lists = mappings = ("values",)

    values: dict[str, Any] = field(default_factory=dict)

    def removal_keys(self) -> tuple[str, ...]:
        return ()


@dataclass(frozen=True, kw_only=True)
class StoredSweep(Stored):
    """A to-do list of database rows to delete, which lets any process finish an interrupted removal.

    The list itself is deleted last.
    """

    kind_name = "sweep"

    rows: tuple[str, ...] = ()
    vectors: tuple[tuple[str, str], ...] = ()
    """The entries to delete from the index, each with the name of its index."""
    batch: str = ""
    """The name of a write of several requests.

    If set, the rows are deleted only if that write never completes.
    """


# An opening such as "Hi" is shared by any number of episodes; its record remembers the latest.
EPISODES_A_STEP = 16
VERDICTS_A_STEP = 16


@dataclass(frozen=True, kw_only=True)
class StoredItem(Stored):
    """A step, note or rule: a record that is served as advice, and gets credit for how the run ends."""

    scrubbed: float = 0.0
    """When forgotten or secret text was last removed from the record.

    Quotes made before then must not be reused.
    """


@dataclass(frozen=True, kw_only=True)
class StoredStep(StoredItem):
    """One action of an agent, with its context and tool results. Runs that begin alike share steps."""

    kind_name = "step"
    groups = (("results", "latest", "changed", "failed"), ("pending",))
    lists = ("verdicts", "episodes")
    judgements = "verdicts"
    derived = ("outcomes", "concluded", "labels")

    episode_id: str
    """The episode that first took the step. Others may share it."""
    parent: str = ""
    context: Context
    lead: tuple[Message, ...] = ()
    action: Message
    results: tuple[Message, ...] = ()
    latest: tuple[Message, ...] = ()
    """The newest results, once the call has turned from failing to working or back."""
    changed: float = 0.0
    """When the call last turned from failing to working, or back. Older verdicts no longer apply."""
    failed: bool = False
    """Whether its newest result is the call's own fault."""
    verdicts: tuple[Judgement, ...] = ()
    pending: bool = False
    """The critic was due, and has not answered yet."""
    episodes: tuple[str, ...] = ()
    """The ids of the latest runs that took the step, and of the latest such runs with an outcome."""

    outcomes: dict[str, StoredVerdict] = field(default_factory=dict)
    """The outcomes of those runs by their ids, the newest last.

    This field and the next two are read from the runs.
    """
    concluded: float = 0.0
    """When the newest of `outcomes` came, if this was the only step of each of those runs. Otherwise 0."""
    labels: tuple[str, ...] = ()
    """Hashes of its episodes' tags."""

    def index_tags(self) -> Tags:
        failed_in = week_of(self.scope.key, self.changed or self.created) if self.failed else ""
        is_commented = any(each.verdict.comment for each in self.verdicts)
        return {"pending": "1" * self.pending, "failed_in": failed_in, "commented": "1" * is_commented}

    def sharers(self) -> tuple[str, ...]:
        """Return the record ids of the runs that took this step, or () if there were too many to list."""
        names = (
            dict.fromkeys((self.episode_id, *self.episodes)) if len(self.episodes) < EPISODES_A_STEP else ()
        )
        return tuple(episode_row(self.scope, name) for name in names)

    @functools.cached_property
    def episode_rows(self) -> tuple[str, ...]:
        """The record ids of the runs that are known to have taken this step or to have judged it."""
        judges = (name for each in self.verdicts for name in each.episodes[-1:])
        names = dict.fromkeys((self.episode_id, *self.episodes, *judges))
        return tuple(episode_row(self.scope, name) for name in names)

    def in_runs(self, episodes: Sequence[StoredEpisode]) -> "StoredStep":
        """Return the step with its outcomes and tags filled in from these runs."""
        own = [each for each in episodes if self.id in each.steps]
        ended = sorted((each for each in own if each.outcomes), key=lambda each: each.outcomes[-1].at)
        is_whole = bool(ended) and all(len(each.steps) == 1 for each in ended)
        found: dict[str, Any] = {
            "outcomes": {each.episode_id: each.outcome for each in ended[-EPISODES_A_STEP:]},
            "concluded": ended[-1].outcomes[-1].at if is_whole else 0.0,
            "labels": joined_labels(*(label_of(each.labels) for each in own)),
        }
        return (
            self
            if all(getattr(self, name) == value for name, value in found.items())
            else replace(self, **found)
        )

    @functools.cached_property
    def situation(self) -> Situation:
        return situation_of(self.context, self.lead)


@dataclass(frozen=True, kw_only=True)
class StoredNote(StoredItem):
    kind_name = "note"

    text: str
    kind: NoteKind = "fact"
    pinned: bool = False
    importance: float = 0.5
    provenance: Provenance = field(default_factory=Provenance)
    updated: float = 0.0
    replaced_by: str | None = None

    def index_tags(self) -> Tags:
        return {"pinned": "1" * self.pinned}

    @property
    def is_extracted(self) -> bool:
        """Whether an LLM took the note from a conversation, as opposed to a caller of `remember`."""
        return (self.provenance.rules_version or "").startswith("extract")

    @functools.cached_property
    def situation(self) -> Situation:
        return situation_of_text(self.text)


@dataclass(frozen=True, kw_only=True)
class StoredRule(StoredItem):
    kind_name = "rule"

    text: str
    source_ids: tuple[str, ...]
    """The ids of the steps that the rule was learned from, in the latest runs that support it."""
    status: Status = "learned"
    episode_id: str = ""
    """Only in format 2: the run that a lesson was drawn from. The migration reads it, and clears it."""
    updated: float = 0.0
    """When the distiller last changed it."""
    merged: tuple[str, ...] = ()
    """The ids of the rules that were merged into this one. Their evidence counts for it."""
    judged: bool = True
    tentative: bool = False
    general: bool = False
    """It holds for every kind of task, so it is served first where the playbook does not fit."""
    stale: bool = False
    """A run behind the rule has been forgotten, so the distiller's next call rewords the rule."""
    flagged: bool = False
    check: CheckResult = "unchecked"
    run_labels: tuple[str, ...] = ()
    """Hashes of the tags of the runs for it."""
    tools: tuple[str, ...] = ()
    """The tools that it tells the agent to call."""
    masked: bool = False
    """The distiller saw only masked runs when it wrote the rule, so the rule can hold no personal value."""
    reviewed: float = 0.0
    """When a person last decided on it. The fields from here on are set by a review."""
    imported: bool = False
    """The review came from an imported playbook file, so a later import may change it."""
    quoted: bool = False
    """The rule is a person's review of a quote, that of the step `source_ids[0]`."""
    reworded: bool = False
    """A person wrote the rule's text."""
    earlier: tuple[str, ...] = ()
    """Other wordings of the same advice."""
    advice: str = ""
    """For a reviewed quote, the `Example.advice` hash, which recognises the same advice from another run."""
    labels: dict[str, str] = field(default_factory=dict)
    """For a reviewed quote, the tags of its run."""
    reach: str = ""
    """For a rejected rule, the key of the reviewer's scope. The rejection applies throughout that scope."""

    def index_tags(self) -> Tags:
        is_first = self.status == "approved" or (self.general and self.status == "learned")
        first, stale = (self.scope.key if flag else "" for flag in (is_first, self.stale))
        return {"rejected_in": self.reach, "first_in": first, "stale_in": stale, USES: self.source_ids}

    def own_keys(self) -> tuple[str, ...]:
        """Return the keys to mark as removed when this rule is deleted.

        A rule that a person has reviewed has a second key. The review thus survives if automatic learning
        deletes the unreviewed rule at the same moment.
        """
        return (self.id, f"{self.id}.reviewed") if self.reviewed else (self.id,)

    def lead_over(self, before: Stored | None) -> int:
        """Return how much to add to the rule's version: 1000 for a person's review, otherwise 1.

        The review therefore wins over an automatic edit that is made at the same time.
        """
        return 1000 if isinstance(before, StoredRule) and self.reviewed != before.reviewed else 1

    @property
    def ids(self) -> tuple[str, ...]:
        """The rule's id, and the ids of the rules merged into it. A stored run may cite any of them."""
        return (self.id, *self.merged)

    @functools.cached_property
    def situation(self) -> Situation:
        return situation_of_text(self.text)


def week_of(scope_key: str, at: float) -> str:
    """Return a tag that names a user or project (`scope_key`) and the week of the time `at`.

    Failed steps carry it, so that recent errors are quick to find.
    """
    return f"{scope_key} {at // (7 * 86_400):.0f}"


def situation_of_text(text: str) -> Situation:
    return situation_of(Context(task=text, request=text), ())


@dataclass(frozen=True)
class StoredEdit:
    """An entry in the history of the rules: how one rule changed, why, and what it was before.

    Its texts are blanked if they may reveal a run that has been forgotten.
    """

    id: str
    change: Change
    text: str = ""
    why: str = ""
    before: StoredRule | None = None


@dataclass(frozen=True, kw_only=True)
class StoredVersion(Stored):
    kind_name = "version"

    cause: Cause
    edits: tuple[StoredEdit, ...] = ()
    runs: tuple[str, ...] = ()
    """The record ids of the runs from which this version was learned."""
    taken_back: tuple[str, ...] = ()
    """For a rollback, the record ids of the runs that it set aside."""


FORMAT = 3

GONE_KINDS = ("distilled", "scale")
"""Format 2 kept these records about its own work. They are skipped where they are met."""

KINDS: dict[str, type[Stored]] = {
    kind.kind_name: kind
    for kind in (
        StoredStep,
        StoredNote,
        StoredPrompt,
        StoredEpisode,
        StoredResponse,
        StoredKeyword,
        StoredRule,
        StoredPlaybook,
        StoredVersion,
        StoredCost,
        StoredState,
    )
}
"""The kinds that belong to a scope, by their names."""
ALL_KINDS = {**KINDS, **{kind.kind_name: kind for kind in (StoredManifest, StoredSweep)}}
SEARCHED: tuple[type[Stored], ...] = (StoredStep, StoredNote, StoredRule)
"""The kinds that have a vector."""
