"""Writes the LLM prompt for learning rules: the agent's system prompt, its rules, and the runs that fit."""

import difflib
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from string import ascii_uppercase
from typing import NamedTuple

from taskmem._core.learn.transcript import Case, Transcriber, cases_of
from taskmem._core.model.messages import StateMessage, SystemMessage, UserMessage
from taskmem._core.model.protocols import Vector
from taskmem._core.model.scope import Scope
from taskmem._core.model.tools import ResultReader
from taskmem._core.personal.values import masked
from taskmem._core.storage.lookup import runs_behind
from taskmem._core.storage.masking import Masker
from taskmem._core.storage.runs import runs_of, voice_of
from taskmem._core.storage.schema import StoredEpisode, StoredPlaybook, StoredRule, playbook_row
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.frame import long_excerpt, phrase
from taskmem._core.text.redact import safe
from taskmem._core.text.strings import clip, estimate_tokens
from taskmem.prompts import _fill

_MOST_RULES, _MOST_REJECTED, _MOST_EARLIER_RUNS, _RUNS_A_RULE = 200, 30, 30, 20
# Shares of the window. The new runs get what these leave.
_INSTRUCTIONS, _PLAYBOOK, _EARLIER_RUNS = 0.2, 0.25, 0.22
# A run is cut only if a call could otherwise not compare this many. What is cut may be what decided it.
_SIDE_BY_SIDE = 8
_LEAST_RUN_TOKENS = 300
# A rule's id and its marks are counted in, and our estimate of tokens errs high.
_WORDS_A_TOKEN = 0.42
_RULE_CHARS = 2000


class Steering(NamedTuple):
    """The user's settings for how an LLM writes rules. `room` is the most tokens for all the rules."""

    guidance: str
    form: str
    room: int
    zh: bool


class Request:
    """One prompt that asks an LLM to learn rules from runs.

    `new` are the runs not learned from yet, and `earlier` the older runs for or against rules now in doubt.
    `cases` is `new` followed by `earlier`. The LLM refers to `rules` and `cases` by number, from 1.
    """

    def __init__(
        self,
        tx: Transaction,
        scope: Scope,
        rows: Sequence[str],
        near: Vector | None,
        mask: str,
        read_result: ResultReader,
        afresh: bool,
    ) -> None:
        """Load the runs to learn from (record ids `rows`), and the rules nearest to the vector `near`.

        With `afresh`, only approved rules are loaded, so that the others are learned anew.
        """
        self.scope, row = scope, playbook_row(scope)
        self.book = tx.one(StoredPlaybook, row) or StoredPlaybook(id=row, scope=scope)
        unread = [each for each in tx.get(StoredEpisode, rows).values() if each.is_unread]
        nearest = [] if near is None else tx.search(StoredRule, near, [scope.key], _MOST_RULES)
        found = (*tx.all(StoredRule, {"stale_in": [scope.key]}), *(rule for rule, _ in nearest))
        statuses = ("approved",) if afresh else ("approved", "learned")
        rules = [*{rule.id: rule for rule in found if rule.status in statuses}.values()]
        self._behind = {
            rule.id: [each for each in runs_behind(tx, rule, _RUNS_A_RULE) if not each.is_taken_back]
            for rule in rules
        }
        in_question = rules if any(each.is_urgent for each in unread) else [r for r in rules if r.stale]
        # Each rule gets one run before any gets a second, so that no rule is judged without its evidence.
        evidence = chain.from_iterable(zip_longest(*map(self._evidence, in_question)))
        earlier = [*{each.id: each for each in evidence if each and each not in unread}.values()]

        masker = Masker(mask, scope)
        masker.load(tx, (), rules)
        self.rules = [*map(masker.rule, rules)]
        self.new = cases_of(tx, runs_of(tx, unread, read_result), masker)
        self.earlier = cases_of(tx, runs_of(tx, earlier[:_MOST_EARLIER_RUNS], read_result), masker)
        # False if `mask` shows the distiller values that the default would hide from the playbook's readers.
        self.is_masked = masker.hides(scope) or not Masker("others", scope).hides(scope)
        # A rejection that holds here may be of one user's own rule, whose words are not for this playbook.
        keys = scope.recalls
        rejected = (r for r in tx.all(StoredRule, {"rejected_in": keys}) if r.scope.key in keys)
        self._rejected = sorted(rejected, key=lambda rule: -rule.reviewed)[:_MOST_REJECTED]
        self._names = {name: f"R{n}" for n, rule in enumerate(rules, 1) for name in rule.ids}
        self._authors: dict[str, int] = {}
        self._letters: dict[str, str] = {}

    @property
    def cases(self) -> list[Case]:
        return [*self.new, *self.earlier]

    def render(self, steering: Steering, window: int) -> list[StateMessage]:
        """Return the messages for the LLM, in about `window` tokens, dropping rules and runs that don't fit.

        At least one new run is kept, however long.
        """
        self._zh = zh = steering.zh
        self._transcriber = Transcriber(zh)
        used = sum(estimate_tokens(rule.text) for rule in self.rules)
        words = {"room": int(_WORDS_A_TOKEN * steering.room), "used": int(_WORDS_A_TOKEN * used)}
        form = phrase(f"form_{steering.form}", zh)
        task = _fill("playbook", zh, form=form, guidance=steering.guidance, **words)

        listed = _fitting(map(self._rule, self.rules), int(_PLAYBOOK * window))
        playbook = [phrase("heading_playbook", zh), *(listed or [phrase("playbook_empty", zh)])]
        rejected = (f"- {long_excerpt(rule.text, 400)}" for rule in self._rejected)
        if shown := _fitting(rejected, window // 20):
            playbook += ["", phrase("heading_rejected", zh), *shown]

        prompts = {case.run.episode.prompt: case.instructions for case in self.cases}
        for_instructions = min(sum(map(estimate_tokens, prompts.values())), int(_INSTRUCTIONS * window))
        left = window - estimate_tokens("\n".join([task, *playbook])) - for_instructions - window // 50
        for_earlier = int(_EARLIER_RUNS * window)
        for_new = left - (min(for_earlier, left // 3) if self.earlier else 0)
        each = max(for_new // min(max(len(self.new), 1), _SIDE_BY_SIDE), _LEAST_RUN_TOKENS)
        new = _fitting(self._runs(self.new, 1, each), for_new, least=1)
        left -= sum(map(estimate_tokens, new))
        each = min(each, max(left // 4, _LEAST_RUN_TOKENS))
        earlier = _fitting(self._runs(self.earlier, len(new) + 1, each), min(left, for_earlier))

        in_use = self.book.having_read((case.run.episode for case in self.new), ())
        del self.rules[len(listed) :], self.new[len(new) :], self.earlier[len(earlier) :]
        # Asked only to fit every run, a model explains a changed rule by a condition that it makes up.
        times = [case.run.episode.created for case in self.cases]
        may_have_changed = bool(new and earlier) and min(times[: len(new)]) > max(times[len(new) :])
        parts = [
            *self._instructions(in_use, for_instructions),
            "\n".join(playbook),
            *([phrase("heading_new", zh), *new] if new else ()),
            *([phrase("heading_earlier", zh), *earlier] if earlier else ()),
            *([phrase("hint_change", zh)] if may_have_changed else ()),
            phrase("ask_edits", zh),
        ]
        return [SystemMessage(task), UserMessage("\n\n".join(parts))]

    def without_values(self, text: str) -> str:
        """Return text that the LLM wrote, without secrets or the runs' personal data, such as emails."""
        values = {value: kind for case in self.cases for value, kind in case.values.items()}
        return self._transcriber.unnumbered(masked(safe(text.strip()), values))

    def _evidence(self, rule: StoredRule) -> list[StoredEpisode]:
        """Return a rule's runs: those against it, those that disobeyed it, the rest; each newest first."""
        lacks = set(rule.ids).isdisjoint
        return sorted(self._behind[rule.id], key=lambda e: (lacks(e.contradicts), lacks(e.broke), -e.created))

    def _rule(self, rule: StoredRule) -> str:
        flags = {
            "approved": rule.status == "approved",
            "everywhere": rule.general,
            "tentative": rule.tentative,
            "unjudged": not rule.judged,
            "stale": rule.stale,
        }
        marks = [self._mark(name) for name, is_set in flags.items() if is_set]
        behind = self._behind[rule.id]
        if support := [each for each in behind if set(rule.ids).intersection(each.supports)]:
            authors, against = len({voice_of(each).author for each in support}), len(behind) - len(support)
            day = _time(max(each.created for each in support))[:10]
            marks.append(self._mark("runs", runs=len(support), authors=authors, against=against, day=day))
            letters = sorted({self._letter(each.instructions) for each in support if each.instructions})
            marks += [self._mark("instructions", name=name) for name in letters[:3]]
        return f"{self._names[rule.id]} ({'; '.join(marks)}): {long_excerpt(rule.text, _RULE_CHARS)}"

    def _runs(self, cases: Sequence[Case], first_number: int, tokens: int) -> Iterator[str]:
        for number, case in enumerate(cases, first_number):
            episode = case.run.episode
            author = voice_of(episode).author
            label = self._authors.setdefault(author, len(self._authors) + 1) if author else 0
            marks = [_time(episode.created), self._mark("author" if label else "no_author", number=label)]
            if episode.instructions:
                marks.append(self._mark("instructions", name=self._letter(episode.instructions)))
            related = {"served": episode.served, "for": episode.supports, "against": episode.contradicts}
            for relation, ids in related.items():
                if names := dict.fromkeys(self._names[each] for each in ids if each in self._names):
                    marks.append(self._mark(relation, rules=" ".join(names)))
            heading = phrase("heading_run", self._zh, number=number, marks="; ".join(marks))
            yield f"{heading}\n{self._transcriber.run(case, tokens - 60)}"

    def _instructions(self, book: StoredPlaybook, tokens: int) -> Iterator[str]:
        """Yield the runs' system prompts for the LLM: the newest in full, older ones as diffs from it."""
        oldest_first = sorted(self.cases, key=lambda case: case.run.episode.created)
        latest = {case.run.episode.instructions: case for case in oldest_first}
        newest: list[str] = []
        for name, case in sorted(latest.items(), key=lambda pair: -pair[1].run.episode.created):
            if not (name and case.instructions and tokens > 0):
                continue
            text = self._transcriber.masked(case.instructions, case)
            sentences = re.split(r"\n+|(?<=[.。])\s", text)
            diff = difflib.unified_diff(newest, sentences, n=0, lineterm="")
            changes = [line for line in diff if line[:2] not in ("", "--", "++")]
            if newest and len("".join(changes)) < len(text):
                text = phrase("instructions_differ", self._zh, text="\n".join(changes))
            newest = newest or sentences
            text = clip(text, max(len(text) * tokens // max(estimate_tokens(text), 1), 200))
            tokens -= estimate_tokens(text)
            first, last = map(_time, book.instructions.get(name, [case.run.episode.created] * 2))
            marks = {"name": self._letter(name), "first": first, "last": last}
            yield f"{phrase('heading_instructions', self._zh, **marks)}\n{text}"

    def _mark(self, kind: str, **values: object) -> str:
        return phrase(f"mark_{kind}", self._zh, **values)

    def _letter(self, instructions: str) -> str:
        """Return the request's name for a system prompt: A to Z, then A1 and so on."""
        lap, place = divmod(len(self._letters), len(ascii_uppercase))
        return self._letters.setdefault(instructions, f"{ascii_uppercase[place]}{lap or ''}")


def _fitting(texts: Iterable[str], tokens: int, least: int = 0) -> list[str]:
    """Return the first texts, as many as fit into `tokens`, and no fewer than `least`."""
    kept: list[str] = []
    for text in texts:
        if (tokens := tokens - estimate_tokens(text)) < 0 and len(kept) >= least:
            break
        kept.append(text)
    return kept


def _time(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(at))
