"""Reads from the store all that one call of the distiller may be shown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from taskmem._core.model.protocols import Vector
from taskmem._core.model.results import ResultReader
from taskmem._core.model.scope import Scope
from taskmem._core.personal.values import Values
from taskmem._core.storage.counts import runs_behind
from taskmem._core.storage.masking import Masker, values_in_run
from taskmem._core.storage.runs import Run, runs_of
from taskmem._core.storage.schema import StoredEpisode, StoredPlaybook, StoredPrompt, StoredRule, playbook_row
from taskmem._core.storage.transaction import Transaction

MOST_RUNS = 80
"""A call reads at most this many new runs, however short they are."""
_MOST_RULES = 200
_RUNS_A_RULE = 20
_MOST_EARLIER_RUNS = 30
_MOST_REJECTED = 30


@dataclass(frozen=True)
class Material:
    scope: Scope
    book: StoredPlaybook
    new: Sequence[Run]
    earlier: Sequence[Run]
    """Runs behind the rules that the new ones may put in question, the most telling first."""
    rules: Sequence[StoredRule]
    """Masked. Those to be worded anew come first, then the nearest to the new runs."""
    behind: Mapping[str, Sequence[StoredEpisode]]
    """By rule, the latest runs for and against it."""
    rejected: Sequence[StoredRule]
    prompts: Mapping[str, str]
    """The text of each of the runs' system prompts, by its record's id."""
    values: Mapping[str, Values]
    """By episode's row, the personal values that the playbook's readers must not see."""
    is_masked: bool
    """False if the policy shows the distiller values that another policy would hide from those readers."""


def load_material(
    tx: Transaction,
    scope: Scope,
    rows: Sequence[str],
    near: Vector | None,
    *,
    mask: str,
    read_result: ResultReader,
    afresh: bool,
) -> Material:
    """The unread runs among `rows`, with the playbook. With `afresh`, its learned rules are left out."""
    book = tx.one(StoredPlaybook, playbook_row(scope)) or StoredPlaybook(id=playbook_row(scope), scope=scope)
    unread = [each for each in tx.get(StoredEpisode, rows[:MOST_RUNS]).values() if each.is_unread]
    stale = tx.all(StoredRule, {"stale_in": [scope.key]})
    nearest = (
        () if near is None else (rule for rule, _ in tx.search(StoredRule, near, [scope.key], _MOST_RULES))
    )
    shown = ("approved",) if afresh else ("approved", "learned")
    rules = [*{rule.id: rule for rule in (*stale, *nearest) if rule.status in shown}.values()]
    behind = {r.id: [e for e in runs_behind(tx, r, _RUNS_A_RULE) if not e.is_taken_back] for r in rules}
    in_question = rules if any(each.is_urgent for each in unread) else [rule for rule in rules if rule.stale]
    # Each rule gets one run before any gets a second, so that no rule is judged without its evidence.
    turns = zip_longest(*(_most_telling(behind[rule.id], rule) for rule in in_question))
    earlier = {each.id: each for each in chain.from_iterable(turns) if each and each not in unread}
    new = runs_of(tx, unread, read_result)
    old = runs_of(tx, [*earlier.values()][:_MOST_EARLIER_RUNS], read_result)
    episodes = [run.episode for run in (*new, *old)]
    prompts = tx.get(StoredPrompt, filter(None, (episode.prompt for episode in episodes)))
    # A rejection that holds here may be of one user's own rule, whose words are not for this playbook.
    rejected = [r for r in tx.all(StoredRule, {"rejected_in": scope.recalls}) if r.scope.key in scope.recalls]
    masker = Masker(mask, scope)
    masker.load(tx, (), rules)
    return Material(
        scope=scope,
        book=book,
        new=new,
        earlier=old,
        rules=[*map(masker.rule, rules)],
        behind=behind,
        rejected=sorted(rejected, key=lambda rule: -rule.reviewed)[:_MOST_REJECTED],
        prompts={name: "\n".join(m.content for m in prompt.messages) for name, prompt in prompts.items()},
        values={e.id: values_in_run(tx, e) if masker.hides(e.scope) else {} for e in episodes},
        is_masked=masker.hides(scope) or not Masker("others", scope).hides(scope),
    )


def _most_telling(episodes: Sequence[StoredEpisode], rule: StoredRule) -> list[StoredEpisode]:
    """The runs against the rule, then those that broke it, then the rest; of each the newest first."""
    ids = set(rule.ids)
    return sorted(
        episodes, key=lambda e: (ids.isdisjoint(e.contradicts), ids.isdisjoint(e.broke), -e.created)
    )
