"""The stored records that are not searched by vector: runs, system prompts, and bookkeeping."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from taskmem._core.model.scope import Scope
from taskmem._core.model.verdict import Verdict, succeeded
from taskmem._core.storage.rows import USES, Tags
from taskmem._core.storage.schema.base import Judgement, Message, Stored, episode_row
from taskmem._core.text.strings import digest

MANIFEST = "manifest"
READ_AGAIN = -1
"""The value of `StoredEpisode.read` for a run that a rebuild of the playbook has yet to read again."""
_MOST_NAMES = 200


@dataclass(frozen=True, kw_only=True)
class OfEpisode(Stored):
    """A record that belongs to one run, and is removed when that run is."""

    episode_id: str

    def tags(self) -> Tags:
        return {"episode": episode_row(self.scope, self.episode_id)}

    def removal_keys(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*super().removal_keys(), episode_row(self.scope, self.episode_id))))


@dataclass(frozen=True, kw_only=True)
class StoredEpisode(OfEpisode):
    """One run: the ids of its steps, its outcomes, the advice it was served, and what the distiller made of
    it.
    """

    label = "episode"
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
    """The latest revision that brought a failure or a correction."""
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

    def tags(self) -> Tags:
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
        """Whether a rollback has set the run aside.

        It is then not quoted or learned from, until it is corrected again.
        """
        return self.taken_back > 0 and self.taken_back >= self.corrected

    @property
    def is_unread(self) -> bool:
        return bool(self.steps) and self.read < self.revision and not self.is_taken_back

    @property
    def is_urgent(self) -> bool:
        """Whether the run has failed or been corrected since the distiller last read it."""
        return self.is_unread and max(self.read, 0) < self.corrected

    def revised(self, verdict: Verdict | None = None) -> "StoredEpisode":
        """Return the run with a higher revision, so that the distiller reads it again.

        A bad `verdict` makes that urgent.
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
    """Return the tag that links a run to advice it was served or, with `read`, to a rule that it is evidence
    on.
    """
    return ("+" if read else "~") + item_id


@dataclass(frozen=True, kw_only=True)
class StoredPlaybook(Stored):
    """The state of one scope's playbook apart from its rules: its version, and which agents it was learned
    from.
    """

    label = "playbook"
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
        """Whether the `old` and `new` system prompts belong to two agents that both still run.

        Otherwise one agent's prompt has changed. During a rollout both appear for a while, so the old one
        counts as gone only once it has been absent for twice that while.
        """
        olds, news = ([self.instructions[n] for n in names if n in self.instructions] for names in (old, new))
        if not (olds and news):
            return False
        last_old = max(last for _, last in olds)
        overlap = last_old - min(first for first, _ in news)
        return overlap > 0 and max(last for _, last in news) - last_old < 2 * overlap

    def having_read(self, episodes: Iterable[StoredEpisode], tools: Iterable[str]) -> "StoredPlaybook":
        """Return the record, updated with the system prompts and `tools` of runs that the distiller has just
        read.
        """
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
    """A system prompt, kept once for all episodes of a scope that start with it."""

    label = "prompt"

    messages: tuple[Message, ...]


@dataclass(frozen=True, kw_only=True)
class StoredResponse(OfEpisode):
    """Maps the id of a provider's response to the run that it belongs to."""

    label = "response"

    response_id: str
    steps: int = 0
    """How many steps the episode had with this reply; 0 if that is not known."""

    def tags(self) -> Tags:
        return {**super().tags(), "name": digest(self.response_id)}


@dataclass(frozen=True, kw_only=True)
class StoredKeyword(Stored):
    """Lists the notes that contain one exact keyword, such as an order number.

    Its id is the keyword's hash.
    """

    label = "keyword"
    lists = ("notes",)

    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class StoredState(OfEpisode):
    """Working state that an integration saves about a run, such as the condenser's summary."""

    label = "state"
    cache = True

    value: str
    about: str = ""
    """The id of the step, note or rule that the state quotes. The state is deleted when that record is."""

    def tags(self) -> Tags:
        return {**super().tags(), "about": self.about}


@dataclass(frozen=True, kw_only=True)
class StoredManifest(Stored):
    """Facts about the store itself, such as its format and embedder. It survives `clear`."""

    label = "manifest"
    lists = mappings = ("values",)

    values: dict[str, Any] = field(default_factory=dict)

    def removal_keys(self) -> tuple[str, ...]:
        return ()


@dataclass(frozen=True, kw_only=True)
class StoredSweep(Stored):
    """A list of rows to delete.

    It is itself deleted last, so any process can finish an interrupted removal.
    """

    label = "sweep"

    rows: tuple[str, ...] = ()
    vectors: tuple[tuple[str, str], ...] = ()
    """The entries to delete from the index, each with the name of its index."""
    batch: str = ""
    """The name of a write of several requests.

    If set, the rows are deleted only if that write never completes.
    """
