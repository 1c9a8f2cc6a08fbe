"""Applies an LLM's edits to the stored rules, and records which rules each run supports or contradicts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from taskmem._core.learn.reply import Edit, Reply
from taskmem._core.learn.request import Request
from taskmem._core.model.messages import render
from taskmem._core.model.protocols import Vector
from taskmem._core.model.records import MAX_RULE_CHARS, Change, RuleChange
from taskmem._core.model.scope import joined_labels, label_of
from taskmem._core.model.tools import advised_tools
from taskmem._core.model.verdict import Voice, may_overturn, succeeded
from taskmem._core.storage.lookup import runs_behind
from taskmem._core.storage.public import tools_of
from taskmem._core.storage.runs import Run, advice_hash, critics_verdict, verdict_of, voice_of
from taskmem._core.storage.schema import READ_AGAIN, StoredEpisode, StoredRule, StoredStep
from taskmem._core.storage.transaction import PAGE, Transaction
from taskmem._core.storage.versions import note_version
from taskmem._core.text.frame import defuse
from taskmem._core.text.strings import clip, make_id
from taskmem._core.text.words import keywords, overlap

_T = TypeVar("_T")
_MOST_SOURCES = 20


class Editor:
    """Applies the rule edits of one LLM reply in one transaction.

    `vectors` has an embedding for each rule text in the reply.
    """

    def __init__(self, tx: Transaction, request: Request, vectors: Mapping[str, Vector]) -> None:
        self._tx, self._request, self._vectors, self._scope = tx, request, vectors, request.scope
        self._new = [case.run for case in request.new]
        called = (tool for run in self._new for step in run.steps for tool in tools_of(step))
        self._book = request.book.having_read((run.episode for run in self._new), called)
        self._changes: list[RuleChange] = []
        self._by_wording: dict[str, StoredRule] = {}

    def apply(self, reply: Reply, *, afresh: bool) -> list[RuleChange]:
        """Apply the reply's edits to the rules, mark its runs as learned from, and return the changes.

        With `afresh`, the reply's new rules replace all learned ones.
        """
        tx, recalls = self._tx, self._scope.recalls
        if afresh and any(edit.op == "add" for edit in reply.edits):
            self._drop(self._learned(), "The playbook was rebuilt.")
        own = (rule for rule in tx.all(StoredRule, {"scope": [self._scope.key]}) if rule.status != "rejected")
        for rule in (*own, *tx.all(StoredRule, {"rejected_in": recalls})):
            self._by_wording |= {advice_hash(text): rule for text in (rule.text, *rule.earlier)}
        for edit in reply.edits:
            named = [rule.id for rule in _numbered(self._request.rules, edit.rules) if edit.op != "add"]
            rules = [rule for rule in tx.get(StoredRule, named).values() if rule.status != "rejected"]
            if refusal := self._fault(edit, rules) or self._make(edit, rules):
                text = clip(edit.text or f"({edit.op})", 300)
                self._changes.append(RuleChange("refused", rules[0].id if rules else "", text, refusal))
        for rule in tx.get(StoredRule, [rule.id for rule in self._request.rules if rule.stale]).values():
            tx.put(replace(rule, stale=False))
        for run in self._new:
            episode = self._episode(run)
            # A comment on a lost run that no rule explains is still worth quoting.
            has_comment = episode.corrected and episode.outcome and episode.outcome.comment
            is_covered = reply.is_complete and (not has_comment or bool(tx.get(StoredRule, episode.supports)))
            tx.put(replace(episode, read=run.episode.revision, covered=is_covered))
        tx.put(replace(self._book, version=self._book.version + 1))
        first_read = [run.episode.id for run in self._new if run.episode.read != READ_AGAIN]
        note_version(tx, "learning", self._changes, runs=first_read)
        return self._changes

    def _fault(self, edit: Edit, rules: Sequence[StoredRule]) -> str | None:
        """Return why an edit is invalid, such as that it names no stored rule or has no text; or None."""
        if edit.op == "unreadable":
            return "It is no edit."
        if edit.op != "add" and not rules:
            return "The playbook has no such rule."
        if edit.op in ("confirm", "drop"):
            return None
        if not 0 < len(edit.text) <= MAX_RULE_CHARS:
            return f"A rule must have 1 to {MAX_RULE_CHARS:,} characters."
        if not any(map(str.isalnum, defuse(edit.text))):
            return "It has no words, or reads as an attempt to override the prompt."
        same = self._by_wording.get(advice_hash(edit.text))
        return f"It was rejected as {same.id}." if same and same.status == "rejected" else None

    def _make(self, edit: Edit, rules: Sequence[StoredRule]) -> str | None:
        """Apply one edit to the `rules` that it names. Return why the edit was refused, or None."""
        support, against = self._runs([*edit.runs, *edit.broken_by]), self._runs(edit.against)
        if edit.op == "add":
            return self._add(edit, support, "added")
        if overturns := edit.op in ("replace", "drop"):
            against = self._runs([*edit.against, *edit.runs, *edit.broken_by])
        for rule in rules:
            self._note(against, rule, is_for=False)
            if rule.status == "approved" and (against or overturns):
                self._tx.put(replace(rule, flagged=True))
                self._changes.append(RuleChange("flagged", rule.id, rule.text, edit.why))
            elif rule.status == "approved" or edit.op == "confirm":
                self._keep(rule, edit, support)
        if not (learned := [rule for rule in rules if rule.status == "learned"]) or edit.op == "confirm":
            return None
        # With no new run there is nothing to overturn a rule: it is only being worded anew.
        if edit.op == "reword" or (edit.op == "replace" and not self._new):
            self._reword(learned, edit, support)
            return None
        against = against or (self._nearest_run(edit.text) if edit.op == "replace" else [])
        dissent = against or [run for run in self._new if run.episode.is_urgent]
        if doubt := next(filter(None, (self._doubt(rule, dissent) for rule in learned if dissent)), None):
            return doubt
        self._drop(learned, edit.why)
        if against:
            overturned = (*self._book.overturned, *(name for rule in learned for name in rule.ids))
            self._book = replace(self._book, overturned=overturned)
        return self._add(edit, support or against, "replaced") if edit.op == "replace" else None

    def _add(self, edit: Edit, support: Sequence[Run], change: Change) -> str | None:
        if not (support := support or self._nearest_run(edit.text)):
            return "No run supports it."
        same = self._by_wording.get(advice_hash(edit.text))
        if same and (same := self._tx.one(StoredRule, same.id)):
            self._keep(same, edit, support)
            return None
        now, text = self._tx.now(), edit.text
        name = make_id("r", self._book.id, repr(now), text)
        rule = StoredRule(id=name, scope=self._scope, created=now, text=text, source_ids=(), judged=False)
        self._keep(rule, edit, support, edit.text)
        self._changes.append(RuleChange(change, name, edit.text, edit.why))
        return None

    def _reword(self, rules: Sequence[StoredRule], edit: Edit, support: Sequence[Run]) -> None:
        """Merge `rules` into the first, which gets the edit's text and the others' supporting runs."""
        twins = [rule for rule in self._learned() if rule.text == edit.text]
        first, *others = rules = [*{rule.id: rule for rule in (*rules, *twins)}.values()]
        merged = replace(
            first,
            merged=(*first.merged, *(name for rule in others for name in rule.ids)),
            source_ids=tuple(name for rule in rules for name in rule.source_ids),
            judged=any(rule.judged for rule in rules),
            run_labels=joined_labels(*(label for rule in rules for label in rule.run_labels)),
        )
        self._keep(merged, edit, support, edit.text)
        if edit.text != first.text:
            self._changes.append(RuleChange("reworded", first.id, edit.text, edit.why))
        self._drop(others, f"It was merged into {first.id}.")

    def _drop(self, rules: Sequence[StoredRule], why: str) -> None:
        self._tx.delete(StoredRule, [rule.id for rule in rules])
        self._changes += [RuleChange("dropped", rule.id, rule.text, why) for rule in rules]

    def _doubt(self, rule: StoredRule, against: Sequence[Run]) -> str | None:
        """Return why the runs in `against` are too little evidence to drop or replace the rule, or None."""
        ids, behind = set(rule.ids), [run for run in runs_behind(self._tx, rule) if not run.is_taken_back]
        support = [voice_of(each) for each in behind if ids.intersection(each.supports)]
        dissent = [voice_of(run.episode, is_critic=_has_wrong_step(run)) for run in against]
        if self._are_two_agents(support, dissent):
            return "The rule is for other instructions, which are still in use."
        newest = {voice_of(each).author: each for each in behind}.values()
        dissent += [voice_of(each) for each in newest if ids.intersection(each.contradicts)]
        if not may_overturn(dissent, support):
            return "One user alone cannot overturn what others confirmed."
        return None

    def _are_two_agents(self, support: Sequence[Voice], dissent: Sequence[Voice]) -> bool:
        """Whether the runs for a rule (`support`) and against it (`dissent`) are from two active agents.

        Agents are told apart by their system prompts. A prompt that only one user has had lately, such as
        "You are helping Ann", does not count as a separate agent.
        """
        ours, theirs = ({voice.instructions for voice in side} for side in (support, dissent))
        if ours & theirs or not self._book.are_both_in_use(ours, theirs):
            return False
        latest = map(voice_of, self._tx.latest(StoredEpisode, {"scope": [self._scope.key]}, PAGE))
        uses = {(each.instructions, each.author) for each in (*support, *latest) if each.instructions in ours}
        return len(uses) > len(ours) or any(a.author == b.author for a in support for b in dissent)

    def _keep(self, rule: StoredRule, edit: Edit, support: Sequence[Run], text: str = "") -> None:
        """Record that the runs in `support` back the rule, and store the rule, reworded to `text` if given.

        A rule that a person has approved gains the runs but is not otherwise changed.
        """
        self._note(support, rule, is_for=True, broke=self._runs(edit.broken_by))
        if rule.status != "learned":
            return
        sources = dict.fromkeys((*rule.source_ids, *(step.id for run in support for step in _decisive(run))))
        is_judged = any(run.episode.outcome or any(map(verdict_of, run.steps)) for run in support)
        rule = replace(
            rule,
            updated=self._tx.now(),
            source_ids=tuple(sources)[-_MOST_SOURCES:],
            judged=rule.judged or is_judged,
            tentative=rule.tentative if edit.tentative is None else edit.tentative,
            general=rule.general if edit.everywhere is None else edit.everywhere,
            run_labels=joined_labels(*rule.run_labels, *(label_of(run.episode.labels) for run in support)),
        )
        if text and text != rule.text:
            # Copies of a stale rule's old wording may tell of a removed run, and `scrubbed` deletes them.
            rule = replace(rule, check="unchecked", scrubbed=self._tx.now() if rule.stale else rule.scrubbed)
        if text:
            tools = tuple(name for name in advised_tools(text, self._book.tools) if name in self._book.tools)
            rule = replace(rule, text=text, tools=tools, masked=self._request.is_masked, stale=False)
            self._by_wording[advice_hash(text)] = rule
        # A new rule must not outlive a run for it that is removed while this write is on its way.
        is_new = self._tx.one(StoredRule, rule.id) is None
        needs = {key: None for run in support if is_new for key in run.episode.removal_keys()}
        self._tx.put(rule, self._vectors[text] if text else None, needs=[*needs])

    def _note(self, runs: Sequence[Run], rule: StoredRule, is_for: bool, broke: Sequence[Run] = ()) -> None:
        """Record on each run that it supports the rule or, if not `is_for`, contradicts it.

        `broke` are the runs in which the agent did not follow the rule.
        """
        ids = set(rule.ids)

        def listing(names: Sequence[str], has_rule: object) -> tuple[str, ...]:
            return (*(name for name in names if name not in ids), *([rule.id] if has_rule else []))

        for run in runs:
            episode = self._episode(run)
            # A run that was for the rule until now stays so, unless the rule is then overturned.
            if is_for or run.episode.is_unread or ids.isdisjoint(episode.supports):
                has_broken = run in broke or (is_for and ids.intersection(episode.broke))
                noted = replace(
                    episode,
                    supports=listing(episode.supports, is_for),
                    broke=listing(episode.broke, has_broken),
                    contradicts=listing(episode.contradicts, not is_for),
                )
                self._tx.put(noted)

    def _nearest_run(self, text: str) -> list[Run]:
        """Return, for a rule that cites no run, the new run that has the most words in common with it."""

        def shared(run: Run) -> float:
            said = (render(message) for step in run.steps for message in (*step.lead, step.action))
            verdicts = filter(None, (run.episode.outcome, *map(verdict_of, run.steps)))
            told = " ".join([*(each.comment or "" for each in verdicts), *said])
            return overlap(keywords(text), keywords(clip(told, 10_000)))

        return sorted(self._new, key=shared)[-1:]

    def _learned(self) -> list[StoredRule]:
        return [r for r in self._tx.all(StoredRule, {"scope": [self._scope.key]}) if r.status == "learned"]

    def _runs(self, numbers: Sequence[int]) -> list[Run]:
        return [case.run for case in _numbered(self._request.cases, numbers)]

    def _episode(self, run: Run) -> StoredEpisode:
        return self._tx.one(StoredEpisode, run.episode.id) or run.episode


def _numbered(items: Sequence[_T], numbers: Sequence[int]) -> list[_T]:
    return [items[number - 1] for number in dict.fromkeys(numbers) if 0 < number <= len(items)]


def _has_wrong_step(run: Run) -> bool:
    return any(succeeded(critics_verdict(step)) is False for step in run.steps)


def _decisive(run: Run) -> Sequence[StoredStep]:
    """Return the steps to cite as a rule's evidence from this run.

    They are the last three with a verdict or an error, or else the run's last step.
    """
    return [step for step in run.steps if step.verdicts or step.failed][-3:] or run.steps[-1:]
