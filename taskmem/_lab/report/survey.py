"""Reads once what every part of the page needs: a view's episodes and advice, and the links between them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from taskmem._core.advice.quote import quote
from taskmem._core.model.records import Rule
from taskmem._core.storage.counts import Counts, counted
from taskmem._core.storage.examples import example_of
from taskmem._core.storage.lookup import commented_steps, records_of
from taskmem._core.storage.schema import Credited, StoredNote, StoredRule, StoredStep
from taskmem._core.storage.standing import judgement_of, went_well
from taskmem._core.storage.transaction import Transaction
from taskmem._lab.summary import Run, in_pages, runs, tagged
from taskmem._service.review import quote_id
from taskmem._service.service import Service


@dataclass(frozen=True)
class Survey:
    """Episodes go by the ids of their rows, since two users may choose the same name."""

    service: Service
    runs: Mapping[str, Run]
    """Newest first."""
    advice: Mapping[str, Credited]
    """Every rule and note, and the steps that have been quoted."""
    served: Mapping[str, Sequence[str]]
    """By episode, the advice that it was shown."""
    quotes: Mapping[str, str]
    """The text of each quoted step."""

    @cached_property
    def counts(self) -> Counts:
        return counted((run.episode for run in self.runs.values()), self.advice.values())

    @cached_property
    def endings(self) -> Mapping[str, Sequence[bool | None]]:
        """By item, how each episode that it was served in ended."""
        served_in = _inverted(self.served.items())
        return {item: [self.runs[key].success for key in keys] for item, keys in served_in.items()}

    @cached_property
    def taken_in(self) -> Mapping[str, Sequence[str]]:
        """By step, the episodes that took it."""
        return _inverted((key, run.episode.steps) for key, run in self.runs.items())

    @cached_property
    def rules_about(self) -> Mapping[str, Sequence[str]]:
        """By step, the rules that cite it."""
        return _inverted(
            (k, rule.source_ids) for k, rule in self.advice.items() if isinstance(rule, StoredRule)
        )


async def survey_of(service: Service, tags: Mapping[str, str] | None = None) -> Survey:
    """With `tags`, only the episodes that have them, and the advice that those were served or taught."""
    found = {run.episode.id: run for run in tagged(await runs(service), tags or {})}
    scope = service.scope

    def load(ids: Sequence[str], tx: Transaction) -> list[Credited]:
        return [item for item in records_of(tx, ids).values() if scope.sees(item.scope)]

    written = await service.read(
        lambda tx: tx.ids(StoredRule, scope.listed) + tx.ids(StoredNote, scope.listed)
    )
    shown = {item for run in found.values() for item in run.episode.served}
    items = {item.id: item for item in await in_pages(service, [*{*written, *shown}], load)}
    served = {key: _shown(run, items) for key, run in found.items()}
    kept = {item for ids in served.values() for item in ids}
    steps = {step for run in found.values() for step in run.episode.steps} if tags else set()
    for item in (items[name] for name in written if name in items):
        if not tags or (isinstance(item, StoredRule) and steps.intersection(item.source_ids)):
            kept.add(item.id)
    advice = {name: item for name, item in items.items() if name in kept}
    return Survey(service, found, advice, served, await _quotes(service, advice.values()))


async def with_corrections(survey: Survey) -> Survey:
    """The survey with the corrections that no rule cites, to review before they are first quoted."""

    def load(ids: Sequence[str], tx: Transaction) -> list[StoredStep]:
        judged = ((step, judgement_of(step)) for step in tx.get(StoredStep, ids).values())
        return [step for step, verdict in judged if verdict and verdict.comment and not went_well(step)]

    commented = await survey.service.read(lambda tx: commented_steps(tx, {}))
    uncited = [step for step in commented if step in survey.taken_in and step not in survey.rules_about]
    return await with_advice(survey, await in_pages(survey.service, uncited, load))


async def with_advice(survey: Survey, items: Sequence[Credited]) -> Survey:
    """The survey with further items, such as steps that have not been served yet, and their quotes."""
    quotes = {**survey.quotes, **await _quotes(survey.service, items)}
    return replace(survey, advice={**survey.advice, **{item.id: item for item in items}}, quotes=quotes)


async def _quotes(service: Service, items: Iterable[Credited]) -> dict[str, str]:
    """Each step as it is quoted to its own user."""
    parts = service.parts

    def load(ids: Sequence[str], tx: Transaction) -> list[Rule]:
        examples = (example_of(tx, step, parts.read_result) for step in tx.get(StoredStep, ids).values())
        return [rule for example in examples if example and (rule := quote(example, parts.zh))]

    steps = [item.id for item in items if isinstance(item, StoredStep)]
    return {rule.id: rule.text for rule in await in_pages(service, steps, load)}


def _shown(run: Run, items: Mapping[str, Credited]) -> Sequence[str]:
    """An episode stored in format 1 has no `sources`: it lists its rules' steps among what it was served."""
    served = run.episode.served
    rules = (rule for name in served if isinstance(rule := items.get(name), StoredRule))
    behind = set() if run.episode.sources else {step for rule in rules for step in rule.source_ids}
    # Once a quote has been reviewed, a rule stands for it.
    shown = (name for name in served if name not in behind)
    return list(dict.fromkeys(quote_id(name) if quote_id(name) in items else name for name in shown))


def _inverted(links: Iterable[tuple[str, Sequence[str]]]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name, targets in links:
        for target in targets:
            found[target].append(name)
    return dict(found)
