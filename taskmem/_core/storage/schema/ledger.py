"""The records that have no vector: episodes, and what is kept about them."""

from dataclasses import dataclass, field, replace

from taskmem._core.model.verdict import Verdict
from taskmem._core.storage.rows import USES, Tags
from taskmem._core.storage.schema.base import Judgement, Message, Stored, episode_row
from taskmem._core.text.strings import digest


@dataclass(frozen=True, kw_only=True)
class OfEpisode(Stored):
    """A record that belongs to an episode and goes with it."""

    episode_id: str

    def tags(self) -> Tags:
        return {"kind": self.label, "episode": episode_row(self.scope, self.episode_id)}


@dataclass(frozen=True, kw_only=True)
class StoredEpisode(OfEpisode):
    label = "episode"

    updated: float = 0.0
    steps: tuple[str, ...] = ()
    digest: str = ""
    """Identifies the whole stored history."""
    prompt: str = ""
    tail_results: int = 0
    """How many of the last step's results come before `tail`, which then need not repeat them."""
    tail: tuple[Message, ...] = ()
    outcomes: tuple[Judgement, ...] = ()
    served: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    """The steps behind the rules that it was served. They share the credit, but were not shown."""
    cited: tuple[str, ...] = ()
    labels: dict[str, str] = field(default_factory=dict)
    """The caller's tags."""
    credited: dict[str, bool] = field(default_factory=dict)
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

    def tags(self) -> Tags:
        return {"kind": self.label, "name": digest(self.episode_id), USES: (*self.steps, self.prompt or "-")}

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


@dataclass(frozen=True, kw_only=True)
class StoredDistilled(OfEpisode):
    """Says that a run or a step has been distilled, and into which rules: none if it taught nothing."""

    label = "distilled"

    rules: tuple[str, ...] = ()
    step: str = ""
    """The step that it is about, if not a whole run."""

    def tags(self) -> Tags:
        return {**super().tags(), USES: (*self.rules, *filter(None, [self.step]))}


@dataclass(frozen=True, kw_only=True)
class StoredScale(Stored):
    """The highest scores that a project's steps and runs have been given."""

    label = "scale"

    verdict: float = 1.0
    outcome: float = 1.0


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
        return {**super().tags(), **({"about": self.about} if self.about else {})}
