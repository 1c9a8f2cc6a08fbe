"""Makes the distiller's edits to a playbook, and notes on each run what it is evidence for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from taskmem._core.learn.material import Material
from taskmem._core.learn.reply import Edit, Reply
from taskmem._core.learn.request import Request
from taskmem._core.model.authors import may_overturn
from taskmem._core.model.messages import render
from taskmem._core.model.protocols import Vector
from taskmem._core.model.records import MAX_RULE_CHARS, RuleChange
from taskmem._core.model.tags import joined_labels, label_of
from taskmem._core.model.tools import advised_tools
from taskmem._core.model.verdict import succeeded
from taskmem._core.personal.values import masked
from taskmem._core.storage.counts import runs_behind
from taskmem._core.storage.examples import advice_hash
from taskmem._core.storage.public import tools_of
from taskmem._core.storage.runs import Run, voice_of
from taskmem._core.storage.schema import READ_AGAIN, StoredEpisode, StoredPlaybook, StoredRule, StoredStep
from taskmem._core.storage.standing import verdict_of
from taskmem._core.storage.transaction import Transaction
from taskmem._core.storage.versions import note_version
from taskmem._core.text.defuse import defuse
from taskmem._core.text.keywords import keywords, overlap
from taskmem._core.text.redact import safe
from taskmem._core.text.strings import clip, make_id

_SOURCES = 20


def without_values(reply: Reply, material: Material, request: Request) -> Reply:
    """The reply with no secret or personal value in its texts, whatever the model was told."""
    values = {value: kind for run in request.runs for value, kind in material.values[run.episode.id].items()}

    def clean(text: str | None) -> str:
        return request.placeholders.unnumbered(masked(safe((text or "").strip()), values))

    edits = [
        edit.model_copy(update={"text": clean(edit.text), "why": clean(edit.why)}) for edit in reply.edits
    ]
    return reply.model_copy(update={"edits": edits, "unreadable": [*map(clean, reply.unreadable)]})


def is_current(tx: Transaction, material: Material, request: Request) -> bool:
    """False if another distiller was first, or if anything that the model read has since been removed."""
    book = tx.one(StoredPlaybook, material.book.id)
    rules = tx.get(StoredRule, [rule.id for rule in request.rules])
    episodes = tx.get(StoredEpisode, [run.episode.id for run in request.runs])
    steps = tx.get(StoredStep, [step.id for run in request.runs for step in run.steps])
    return (
        (book.version if book else 0) == material.book.version
        and all(r.id in rules and rules[r.id].stale == r.stale for r in request.rules)
        and all(
            (e := episodes.get(run.episode.id)) and e.created == run.episode.created for run in request.runs
        )
        and all(
            s.id in steps and steps[s.id].scrubbed == s.scrubbed for run in request.runs for s in run.steps
        )
    )


class Editor:
    """One reply's edits, inside one write. `vectors` has a vector for each of the reply's texts."""

    def __init__(
        self, tx: Transaction, material: Material, request: Request, vectors: Mapping[str, Vector]
    ) -> None:
        self._tx, self._material, self._request, self._vectors = tx, material, request, vectors
        self._new = request.runs[: request.new_count]
        called = (tool for run in self._new for step in run.steps for tool in tools_of(step))
        self._book = material.book.having_read((run.episode for run in self._new), called)
        self._changes: list[RuleChange] = []
        self._by_wording: dict[str, StoredRule] = {}

    def apply(self, reply: Reply, *, afresh: bool) -> list[RuleChange]:
        """With `afresh`, the learned rules so far are dropped first."""
        tx, scope = self._tx, self._material.scope
        own = list(tx.all(StoredRule, {"scope": [scope.key]}))
        if afresh:
            tx.delete(StoredRule, [rule.id for rule in own if rule.status == "learned"])
            self._changes += [
                RuleChange("dropped", r.id, r.text, "The playbook was rebuilt.")
                for r in own
                if r.status == "learned"
            ]
        for rule in (*own, *tx.all(StoredRule, {"rejected_in": scope.recalls})):
            if not (afresh and rule.status == "learned") and (
                rule.status != "rejected" or rule.reach in scope.recalls
            ):
                self._by_wording |= {advice_hash(text): rule for text in (rule.text, *rule.earlier)}
        self._changes += [
            RuleChange("refused", "", clip(text, 300), "It is no edit.") for text in reply.unreadable
        ]
        for edit in reply.edits:
            self._make(edit)
        for rule in tx.get(StoredRule, [rule.id for rule in self._request.rules if rule.stale]).values():
            tx.put(replace(rule, stale=False))
        for run in self._new:
            episode = self._episode(run)
            # A comment on a lost run that no rule explains is still worth quoting.
            is_explained = bool(tx.get(StoredRule, episode.supports)) or not (
                episode.corrected and episode.outcome and episode.outcome.comment
            )
            tx.put(replace(episode, read=run.episode.revision, covered=reply.is_account and is_explained))
        tx.put(replace(self._book, version=self._book.version + 1))
        first_read = [run.episode.id for run in self._new if run.episode.read != READ_AGAIN]
        note_version(tx, "learning", self._changes, runs=first_read)
        return self._changes

    def _make(self, edit: Edit) -> None:
        named = [self._request.rules[n - 1].id for n in edit.rules if 0 < n <= len(self._request.rules)]
        rules = [rule for rule in self._tx.get(StoredRule, named).values() if rule.status != "rejected"]
        support, against = self._runs([*edit.runs, *edit.broken_by]), self._runs(edit.against)
        if edit.op == "add":
            return self._add(edit, support)
        if not rules:
            return self._refuse(edit, "", "The playbook has no such rule.")
        if edit.op in ("add", "reword", "replace") and (fault := self._fault(edit.text or "")):
            return self._refuse(edit, rules[0].id, fault)
        if edit.op in ("replace", "drop"):
            against = [*against, *(run for run in support if run not in against)]
        for rule in rules:
            self._note(against, rule, is_for=False)
            if rule.status == "approved" and (against or edit.op in ("replace", "drop")):
                self._tx.put(replace(rule, flagged=True))
                self._changes.append(RuleChange("flagged", rule.id, rule.text, edit.why or ""))
            elif rule.status == "approved" or edit.op == "confirm":
                self._keep(rule, edit, support)
        if learned := [rule for rule in rules if rule.status == "learned" and edit.op != "confirm"]:
            # With no new run there is nothing to overturn a rule: it is only being worded anew.
            is_rewording = edit.op == "reword" or (edit.op == "replace" and not self._new)
            self._reword(learned, edit, support) if is_rewording else self._overturn(
                learned, edit, support, against
            )
        return None

    def _add(self, edit: Edit, support: Sequence[Run], change: Any = "added") -> None:
        text = edit.text or ""
        if fault := self._fault(text):
            return self._refuse(edit, "", fault)
        if not (support := support or self._nearest_run(text)):
            return self._refuse(edit, "", "No run supports it.")
        same = self._by_wording.get(advice_hash(text))
        if same and (same := self._tx.one(StoredRule, same.id)):
            return self._keep(same, edit, support)
        now = self._tx.now()
        rule = StoredRule(
            id=make_id("r", self._book.id, repr(now), text),
            scope=self._material.scope,
            created=now,
            text=text,
            source_ids=(),
            judged=False,
        )
        self._keep(rule, edit, support, text)
        return self._changes.append(RuleChange(change, rule.id, text, edit.why or ""))

    def _reword(self, rules: Sequence[StoredRule], edit: Edit, support: Sequence[Run]) -> None:
        """The first rule keeps its id, and takes over the evidence of the others."""
        own = self._tx.all(StoredRule, {"scope": [self._material.scope.key]})
        twins = [rule for rule in own if rule.status == "learned" and rule.text == edit.text]
        first, *others = rules = [*{rule.id: rule for rule in (*rules, *twins)}.values()]
        merged = replace(
            first,
            merged=(*first.merged, *(name for rule in others for name in rule.ids)),
            source_ids=tuple(name for rule in rules for name in rule.source_ids),
            judged=any(rule.judged for rule in rules),
            run_labels=joined_labels(*(label for rule in rules for label in rule.run_labels)),
        )
        self._tx.delete(StoredRule, [rule.id for rule in others])
        self._keep(merged, edit, support, edit.text)
        if edit.text != first.text:
            self._changes.append(RuleChange("reworded", first.id, edit.text or "", edit.why or ""))
        self._changes += [
            RuleChange("dropped", r.id, r.text, f"It was merged into {first.id}.") for r in others
        ]

    def _overturn(
        self, rules: Sequence[StoredRule], edit: Edit, support: Sequence[Run], against: Sequence[Run]
    ) -> None:
        if not against and edit.op == "replace":
            against = self._nearest_run(edit.text or "")
        dissent = against or [run for run in self._new if run.episode.is_urgent]
        if doubt := next(filter(None, (self._doubt(rule, dissent) for rule in rules)), None):
            return self._refuse(edit, rules[0].id, doubt)
        self._tx.delete(StoredRule, [rule.id for rule in rules])
        if against:
            overturned = (*self._book.overturned, *(name for rule in rules for name in rule.ids))
            self._book = replace(self._book, overturned=overturned)
        self._changes += [RuleChange("dropped", rule.id, rule.text, edit.why or "") for rule in rules]
        return self._add(edit, support or against, "replaced") if edit.op == "replace" else None

    def _doubt(self, rule: StoredRule, against: Sequence[Run]) -> str | None:
        """Why these runs may not overturn the rule, if they may not."""
        ids, behind = set(rule.ids), [run for run in runs_behind(self._tx, rule) if not run.is_taken_back]
        support = [voice_of(each) for each in behind if ids.intersection(each.supports)]
        dissent = [voice_of(run.episode, is_critic=_is_corrected(run)) for run in against]
        if not dissent:  # It is dropped as needless.
            return None
        theirs, ours = {voice.instructions for voice in dissent}, {voice.instructions for voice in support}
        if theirs.isdisjoint(ours) and self._book.are_both_in_use(ours, theirs):
            return "The rule is for other instructions, which are still in use."
        newest = {voice_of(each).author: each for each in behind}.values()
        dissent += [voice_of(each) for each in newest if ids.intersection(each.contradicts)]
        return (
            None
            if may_overturn(dissent, support)
            else "One user alone cannot overturn what others confirmed."
        )

    def _keep(self, rule: StoredRule, edit: Edit, support: Sequence[Run], text: str | None = None) -> None:
        """Store a rule with more runs for it, and perhaps a new text. An approved one only gains the runs."""
        self._note(support, rule, is_for=True, broke=self._runs(edit.broken_by))
        if rule.status != "learned":
            return
        sources = dict.fromkeys((*rule.source_ids, *(step.id for run in support for step in _decisive(run))))
        rule = replace(
            rule,
            updated=self._tx.now(),
            source_ids=tuple(sources)[-_SOURCES:],
            judged=rule.judged or any(map(_is_judged, support)),
            tentative=rule.tentative if edit.tentative is None else edit.tentative,
            general=rule.general if edit.everywhere is None else edit.everywhere,
            run_labels=joined_labels(*rule.run_labels, *(label_of(run.episode.labels) for run in support)),
        )
        if text and rule.stale and text != rule.text:
            # Copies of the old wording may tell of the removed run.
            rule = replace(rule, scrubbed=self._tx.now())
        if text:
            known = self._book.tools
            tools = tuple(name for name in advised_tools(text, known) if name in known)
            rule = rule if text == rule.text else replace(rule, check="unchecked")
            rule = replace(rule, text=text, tools=tools, masked=self._material.is_masked, stale=False)
            self._by_wording[advice_hash(text)] = rule
        # A new rule must not outlive a run for it that is removed while this write is on its way.
        is_new = self._tx.one(StoredRule, rule.id) is None
        needs = {key: None for run in support if is_new for key in run.episode.removal_keys()}
        self._tx.put(rule, self._vectors[text] if text else None, needs=[*needs])

    def _note(
        self, runs: Sequence[Run], rule: StoredRule, *, is_for: bool, broke: Sequence[Run] = ()
    ) -> None:
        """Note on each run that it is for the rule or against it, in place of an earlier finding."""

        def with_rule(names: Sequence[str], is_in: bool) -> tuple[str, ...]:
            return (*(name for name in names if name not in rule.ids), *[rule.id] * is_in)

        for run in runs:
            episode = self._episode(run)
            # A run that was for the rule until now stays so, unless the rule is then overturned.
            if not is_for and not run.episode.is_unread and not set(rule.ids).isdisjoint(episode.supports):
                continue
            has_broken = run in broke or (is_for and not set(rule.ids).isdisjoint(episode.broke))
            self._tx.put(
                replace(
                    episode,
                    supports=with_rule(episode.supports, is_for),
                    broke=with_rule(episode.broke, has_broken),
                    contradicts=with_rule(episode.contradicts, not is_for),
                )
            )

    def _fault(self, text: str) -> str | None:
        """These checks cannot drop a true rule."""
        same = self._by_wording.get(advice_hash(text))
        if not text or len(text) > MAX_RULE_CHARS:
            return f"A rule must have 1 to {MAX_RULE_CHARS:,} characters."
        if not any(map(str.isalnum, defuse(text))):
            return "It has no words, or reads as an attempt to override the prompt."
        return f"It was rejected as {same.id}." if same and same.status == "rejected" else None

    def _refuse(self, edit: Edit, rule_id: str, why: str) -> None:
        self._changes.append(RuleChange("refused", rule_id, clip(edit.text or f"({edit.op})", 300), why))

    def _runs(self, numbers: Sequence[int]) -> list[Run]:
        return [self._request.runs[n - 1] for n in dict.fromkeys(numbers) if 0 < n <= len(self._request.runs)]

    def _nearest_run(self, text: str) -> list[Run]:
        """For a rule that cites no run, the new run that has the most words in common with it."""

        def shared(run: Run) -> float:
            said = (render(message) for step in run.steps for message in (*step.lead, step.action))
            verdicts = filter(None, (run.episode.outcome, *map(verdict_of, run.steps)))
            told = " ".join([*(each.comment or "" for each in verdicts), *said])
            return overlap(keywords(text), keywords(clip(told, 10_000)))

        return sorted(self._new, key=shared)[-1:]

    def _episode(self, run: Run) -> StoredEpisode:
        return self._tx.one(StoredEpisode, run.episode.id) or run.episode


def _is_judged(run: Run) -> bool:
    return bool(run.episode.outcome or any(map(verdict_of, run.steps)))


def _is_corrected(run: Run) -> bool:
    """Whether the application's critic found one of its steps wrong."""
    return any(succeeded(verdict_of(step)) is False for step in run.steps)


def _decisive(run: Run) -> Sequence[StoredStep]:
    """The steps that a rule from this run rests on: those with a verdict or an error, or else the last."""
    return [step for step in run.steps if step.verdicts or step.failed][-3:] or run.steps[-1:]
