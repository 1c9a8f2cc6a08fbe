"""Writes the distiller's request: the agent's instructions, the playbook, and as many runs as fit."""

import difflib
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from taskmem._core.learn.material import Material
from taskmem._core.learn.transcript import Placeholders, transcript
from taskmem._core.model.messages import StateMessage, SystemMessage, UserMessage
from taskmem._core.personal.values import masked
from taskmem._core.storage.runs import Run, voice_of
from taskmem._core.storage.schema import StoredRule
from taskmem._core.text.phrases import long_excerpt, phrase
from taskmem._core.text.strings import clip
from taskmem._core.text.tokens import estimate_tokens
from taskmem.prompts import _fill

# Shares of the window. The new runs get what these leave.
_INSTRUCTIONS, _PLAYBOOK, _EARLIER_RUNS = 0.2, 0.25, 0.22
# A run is cut only if a call could otherwise not compare this many. What is cut may be what decided it.
_SIDE_BY_SIDE = 8
_LEAST_RUN_TOKENS = 300
# A rule's id and its marks are counted in, and our estimate of tokens errs high.
_WORDS_A_TOKEN = 0.42
_RULE_CHARS = 2000
_SENTENCE_END = re.compile(r"\n+|(?<=[.。])\s")


@dataclass(frozen=True)
class Steering:
    """What the user has asked of the distiller. `room` is the playbook's, in tokens."""

    guidance: str
    form: str
    room: int
    zh: bool


@dataclass(frozen=True)
class Request:
    """Runs and rules are numbered from 1, in the order of these lists. The new runs come first."""

    messages: list[StateMessage]
    runs: Sequence[Run]
    new_count: int
    rules: Sequence[StoredRule]
    placeholders: Placeholders


def request_for(material: Material, steering: Steering, window: int) -> Request:
    """The request for the first of the new runs, as many as fit into `window` tokens, and at least one."""
    zh, writer = steering.zh, _Writer(material, steering.zh)
    listed = _fitting(map(writer.rule, material.rules), int(_PLAYBOOK * window))
    rules = material.rules[: len(listed)]
    used = sum(estimate_tokens(rule.text) for rule in material.rules)
    task = _fill(
        "playbook",
        zh,
        form=phrase(f"form_{steering.form}", zh),
        guidance=steering.guidance,
        room=int(_WORDS_A_TOKEN * steering.room),
        used=int(_WORDS_A_TOKEN * used),
    )
    playbook = [phrase("heading_playbook", zh), *(listed or [phrase("playbook_empty", zh)])]
    if rejected := _fitting((f"- {long_excerpt(r.text, 400)}" for r in material.rejected), window // 20):
        playbook += ["", phrase("heading_rejected", zh), *rejected]
    for_instructions = min(sum(map(estimate_tokens, material.prompts.values())), int(_INSTRUCTIONS * window))
    left = window - estimate_tokens("\n".join([task, *playbook])) - for_instructions - window // 50
    for_new = left - (min(int(_EARLIER_RUNS * window), left // 3) if material.earlier else 0)
    each = max(for_new // min(max(len(material.new), 1), _SIDE_BY_SIDE), _LEAST_RUN_TOKENS)
    new = _fitting((writer.run(run, n, each) for n, run in enumerate(material.new, 1)), for_new, least=1)
    left -= sum(map(estimate_tokens, new))
    each = min(each, max(left // 4, _LEAST_RUN_TOKENS))
    numbered = enumerate(material.earlier, len(new) + 1)
    earlier = _fitting(
        (writer.run(run, n, each) for n, run in numbered), min(left, int(_EARLIER_RUNS * window))
    )
    runs = [*material.new[: len(new)], *material.earlier[: len(earlier)]]
    # Asked only to fit every run, a model explains a changed rule by a condition that it makes up.
    times = [run.episode.created for run in runs]
    may_have_changed = bool(new and earlier) and min(times[: len(new)]) > max(times[len(new) :])
    parts = [
        *writer.instructions(runs, for_instructions),
        "\n".join(playbook),
        *([phrase("heading_new", zh), *new] if new else ()),
        *([phrase("heading_earlier", zh), *earlier] if earlier else ()),
        *([phrase("hint_change", zh)] if may_have_changed else ()),
        phrase("ask_edits", zh),
    ]
    messages = [SystemMessage(task), UserMessage("\n\n".join(parts))]
    return Request(messages, runs, len(new), rules, writer.placeholders)


class _Writer:
    """Gives the authors, the sets of instructions and the rules of one request their short names."""

    def __init__(self, material: Material, zh: bool) -> None:
        self._material, self._zh = material, zh
        self.placeholders = Placeholders()
        self._authors: dict[str, int] = {}
        self._letters: dict[str, str] = {}
        self._rules = {name: f"R{n}" for n, rule in enumerate(material.rules, 1) for name in rule.ids}

    def rule(self, rule: StoredRule) -> str:
        ids, zh = set(rule.ids), self._zh
        behind = self._material.behind[rule.id]
        support = [each for each in behind if ids.intersection(each.supports)]
        marks = [
            phrase(f"mark_{name}", zh)
            for name, is_set in (
                ("approved", rule.status == "approved"),
                ("everywhere", rule.general),
                ("tentative", rule.tentative),
                ("unjudged", not rule.judged),
                ("stale", rule.stale),
            )
            if is_set
        ]
        if support:
            counts = phrase(
                "mark_runs",
                zh,
                runs=len(support),
                authors=len({voice_of(each).author for each in support}),
                against=len(behind) - len(support),
                day=_day(max(each.created for each in support))[:10],
            )
            letters = sorted({self._letter(each.instructions) for each in support if each.instructions})
            marks += [counts, *(phrase("mark_instructions", zh, name=name) for name in letters[:3])]
        return f"{self._rules[rule.id]} ({'; '.join(marks)}): {long_excerpt(rule.text, _RULE_CHARS)}"

    def run(self, run: Run, number: int, tokens: int) -> str:
        episode, zh = run.episode, self._zh
        author = voice_of(episode).author
        label = self._authors.setdefault(author, len(self._authors) + 1) if author else 0
        marks = [
            _day(episode.created),
            phrase("mark_author" if label else "mark_no_author", zh, number=label),
        ]
        if episode.instructions:
            marks.append(phrase("mark_instructions", zh, name=self._letter(episode.instructions)))
        for name, ids in (
            ("served", episode.served),
            ("for", episode.supports),
            ("against", episode.contradicts),
        ):
            if names := dict.fromkeys(self._rules[each] for each in ids if each in self._rules):
                marks.append(phrase(f"mark_{name}", zh, rules=" ".join(names)))
        text = transcript(run, self._material.values[episode.id], self.placeholders, tokens - 60, zh)
        return f"{phrase('heading_run', zh, number=number, marks='; '.join(marks))}\n{text}"

    def instructions(self, runs: Sequence[Run], tokens: int) -> Iterator[str]:
        """The newest system prompt whole, and of each other one what differs from it."""
        material, zh = self._material, self._zh
        used = material.book.having_read((run.episode for run in material.new), ()).instructions
        episodes = {e.instructions: e for e in sorted((r.episode for r in runs), key=lambda e: e.created)}
        newest: list[str] = []
        for name, episode in sorted(episodes.items(), key=lambda pair: -pair[1].created):
            if not name or tokens <= 0 or episode.prompt not in material.prompts:
                continue
            text = masked(
                material.prompts[episode.prompt], material.values[episode.id], label=self.placeholders.label
            )
            sentences = _SENTENCE_END.split(text)
            changes = [
                line
                for line in difflib.unified_diff(newest, sentences, n=0, lineterm="")
                if line[:2] not in ("", "--", "++")
            ]
            if newest and len("".join(changes)) < len(text):
                text = phrase("instructions_differ", zh, text="\n".join(changes))
            newest = newest or sentences
            text = clip(text, max(len(text) * tokens // max(estimate_tokens(text), 1), 200))
            tokens -= estimate_tokens(text)
            first, last = used.get(name, (episode.created, episode.created))
            heading = phrase(
                "heading_instructions", zh, name=self._letter(name), first=_day(first), last=_day(last)
            )
            yield f"{heading}\n{text}"

    def _letter(self, instructions: str) -> str:
        round, place = divmod(len(self._letters), len(ascii_uppercase))
        return self._letters.setdefault(instructions, f"{ascii_uppercase[place]}{round or ''}")


def _fitting(texts: Iterable[str], tokens: int, least: int = 0) -> list[str]:
    """The first of the texts, as many as fit."""
    kept: list[str] = []
    for text in texts:
        if (tokens := tokens - estimate_tokens(text)) < 0 and len(kept) >= least:
            break
        kept.append(text)
    return kept


def _day(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(at))
