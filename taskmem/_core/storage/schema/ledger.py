"""The records that have no vector: episodes, and what is kept about them."""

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
"""An episode's `read` while a rebuild of the playbook waits to read it once more."""
_MOST_NAMES = 200


@dataclass(frozen=True, kw_only=True)
class OfEpisode(Stored):
    """A record that belongs to an episode and goes with it."""

    episode_id: str

    def tags(self) -> Tags:
        return {"episode": episode_row(self.scope, self.episode_id)}

    def removal_keys(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*super().removal_keys(), episode_row(self.scope, self.episode_id))))


@dataclass(frozen=True, kw_only=True)
class StoredEpisode(OfEpisode):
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
    """Identifies the whole stored history."""
    prompt: str = ""
    instructions: str = ""
    """The `instructions_id` of its system prompt."""
    tail_results: int = 0
    """How many of the last step's results come before `tail`, which then need not repeat them."""
    tail: tuple[Message, ...] = ()
    outcomes: tuple[Judgement, ...] = ()
    served: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    """The steps behind the rules that it was served. They share the credit, but were not shown."""
    cited: tuple[str, ...] = ()
    advice_tokens: int = 0
    """The most advice that one of its requests held. 0 if there was none, or only ids were given."""
    versions: tuple[str, ...] = ()
    """The playbook versions that it was served."""
    labels: dict[str, str] = field(default_factory=dict)
    """The caller's tags."""
    held_out: bool | None = None
    """None when no holdout was running."""
    opening: str = ""
    """While a holdout runs, a hash of the task: episodes assigned by it are not independent."""
    has_responses: bool = False
    repeated: str = ""
    """The `digest` at which the same history came a second time without an id: a resend, or another run."""
    ambiguous: bool = False
    """Two runs were given this id and then went different ways, so it takes no outcome."""
    personal: dict[str, str] | None = None
    """In a run that others read, its personal values with their kinds, so that recall need not look."""

    revision: int = 1
    """Goes up with each new step, verdict and outcome."""
    corrected: int = 0
    """The latest revision that brought a failure or a correction."""
    taken_back: int = 0
    """The revision at which a rollback undid what it had taught."""
    read: int = 0
    """The revision that the distiller last read. The fields from here on are its findings."""
    supports: tuple[str, ...] = ()
    """The rules that it is evidence for, among them those in `broke`."""
    broke: tuple[str, ...] = ()
    """The rules that it failed by not following."""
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
        """After a rollback it is neither quoted nor learned from, until it gets a new correction."""
        return self.taken_back > 0 and self.taken_back >= self.corrected

    @property
    def is_unread(self) -> bool:
        return bool(self.steps) and self.read < self.revision and not self.is_taken_back

    @property
    def is_urgent(self) -> bool:
        """Whether it has failed or been corrected since the distiller read it."""
        return self.is_unread and max(self.read, 0) < self.corrected

    def revised(self, verdict: Verdict | None = None) -> "StoredEpisode":
        """The episode once it has something new for the distiller, such as this verdict."""
        revision = self.revision + 1
        is_correction = verdict and (succeeded(verdict) is False or _is_remark(verdict))
        return replace(self, revision=revision, corrected=revision if is_correction else self.corrected)

    @property
    def outcome(self) -> Verdict | None:
        """How the run ended. A later remark that decides nothing is added to the last outcome that did."""
        verdicts = [judgement.verdict for judgement in self.outcomes]
        at = max((n for n, each in enumerate(verdicts) if not _is_remark(each)), default=0)
        if len(verdicts) <= at + 1:
            return verdicts[-1] if verdicts else None
        comments = dict.fromkeys(each.comment for each in verdicts[at:] if each.comment)
        return replace(verdicts[at], comment="\n".join(comments))


def _is_remark(verdict: Verdict) -> bool:
    return verdict.correctness is None and verdict.score is None


def about(item_id: str, *, read: bool = False) -> str:
    """How an episode's tags name advice that it is about; with `read`, a rule that it is evidence on."""
    return ("+" if read else "~") + item_id


@dataclass(frozen=True, kw_only=True)
class StoredPlaybook(Stored):
    """What the distiller knows of a scope, beside its rules."""

    label = "playbook"
    groups = (("version_id",),)
    lists = ("instructions", "tools", "overturned")
    mappings = ("instructions",)

    version: int = 0
    """Goes up with each call of the distiller and each rollback. It is 0 until the scope has been read."""
    version_id: str = ""
    """The id of the newest version."""
    instructions: dict[str, tuple[float, float]] = field(default_factory=dict)
    """By `instructions_id`, when the first and the last of the runs that it has read under them began."""
    tools: tuple[str, ...] = ()
    """The tools that those runs called."""
    overturned: tuple[str, ...] = ()
    """The rules that newer evidence has replaced. The runs behind them are no longer quoted."""

    def are_both_in_use(self, old: Iterable[str], new: Iterable[str]) -> bool:
        """Whether two sets of instructions are two agents, rather than one that has changed.

        During a rollout both appear. The old have stopped once they have been absent for twice that long.
        """
        olds, news = ([self.instructions[n] for n in names if n in self.instructions] for names in (old, new))
        if not (olds and news):
            return False
        last_old = max(last for _, last in olds)
        overlap = last_old - min(first for first, _ in news)
        return overlap > 0 and max(last for _, last in news) - last_old < 2 * overlap

    def having_read(self, episodes: Iterable[StoredEpisode], tools: Iterable[str]) -> "StoredPlaybook":
        """The record once these episodes, which called these tools, have been read."""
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
    """Leads from a provider's response id to its episode."""

    label = "response"

    response_id: str
    steps: int = 0
    """How many steps the episode had with this reply; 0 if that is not known."""

    def tags(self) -> Tags:
        return {**super().tags(), "name": digest(self.response_id)}


@dataclass(frozen=True, kw_only=True)
class StoredKeyword(Stored):
    """Leads from the hash of an exact keyword to the notes that hold it."""

    label = "keyword"
    lists = ("notes",)

    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class StoredState(OfEpisode):
    """Working state that an edge keeps about an episode, such as the condenser's summary."""

    label = "state"
    cache = True

    value: str
    about: str = ""
    """The step, note or rule whose text it holds, and with which it goes."""

    def tags(self) -> Tags:
        return {**super().tags(), "about": self.about}


@dataclass(frozen=True, kw_only=True)
class StoredManifest(Stored):
    """What the store records about itself. No removal covers it."""

    label = "manifest"
    lists = mappings = ("values",)

    values: dict[str, Any] = field(default_factory=dict)

    def removal_keys(self) -> tuple[str, ...]:
        return ()


@dataclass(frozen=True, kw_only=True)
class StoredSweep(Stored):
    """Rows that are still to be deleted. It is deleted after them, so that anyone can finish the work."""

    label = "sweep"

    rows: tuple[str, ...] = ()
    vectors: tuple[tuple[str, str], ...] = ()
    """The entries to delete from the index, each with the name of its index."""
    batch: str = ""
    """The rows are those of this write of several calls, and go only if it never ends."""
