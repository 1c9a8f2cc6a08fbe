"""Writes the advice for an agent's prompt: as many rules, notes and past examples as fit a token limit."""

import re
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from taskmem._core.model.messages import calls_of
from taskmem._core.model.protocols import TokenCounter
from taskmem._core.model.records import Note, Rule
from taskmem._core.model.verdict import Verdict, succeeded
from taskmem._core.storage.public import tools_of
from taskmem._core.storage.runs import Example, action_of
from taskmem._core.storage.schema import StoredStep
from taskmem._core.text.frame import CLOSE, OPEN, defuse, excerpt, long_excerpt, phrase
from taskmem._core.text.strings import clip
from taskmem._core.text.words import keywords, overlap

_FENCED = re.compile(r"(```[^\n`]{0,30}\n.*?\n[ \t]*```)", re.DOTALL)
# Joining such lines would change them: an indented one, one after a remark, or a second command.
_NEEDS_LINES = re.compile(
    r"\n[ \t]+[^\s*•\d-]|(?:^|\s)(?:--|#|//) [^\n]{0,200}\n|\A[a-z$./][^\n]{0,400}\n[a-z$./]"
)
_CODE_LINE = re.compile(rf"\n[ \t]+\S|[;{{(:\\,]\n|{_NEEDS_LINES.pattern}")
_LIST_ITEM = re.compile(r"^- ", re.MULTILINE)


def as_written(text: str, *, labels: bool = False) -> str:
    """Return the text as advice shows it: on one line, except that fenced code keeps its line breaks.

    Text with control characters, or that looks like prompt injection, is returned as `defuse` cleans it.
    """
    safe = defuse(text, labels=labels)
    if safe != " ".join(text.split()) or not text.replace("\n", "").replace("\t", "").isprintable():
        return safe
    parts = [part.strip() for part in _FENCED.split(text)]
    lines = [_code(part) if at % 2 else _one_line(part) for at, part in enumerate(parts) if part]
    return "\n".join(lines)


def shown_action(step: StoredStep) -> str:
    """Return a step's tool calls or reply in full, as advice shows them. Multi-line code is fenced."""
    action = action_of(step)
    return _apart(action, is_code=not calls_of(step.action) and bool(_CODE_LINE.search(action)))


def shown_comment(comment: str, room: int) -> str:
    """Return a comment in at most `room` characters, on one line unless it holds several lines of code."""
    is_code = "```" in comment or _NEEDS_LINES.search(comment)
    return _apart(comment, is_code=True) if is_code and len(comment) <= room else long_excerpt(comment, room)


def score_of(verdict: Verdict | None, zh: bool) -> str:
    """Return a phrase such as "(score 0.4)" for a verdict with a score and no correctness, or else ""."""
    if verdict is None or verdict.score is None or verdict.correctness is not None:
        return ""
    scale = "" if verdict.out_of is None else f"/{verdict.out_of:g}"
    return phrase("score", zh, score=f"{verdict.score:g}{scale}")


def _apart(text: str, *, is_code: bool) -> str:
    """Fence the text if it is code. If it then has several lines, put a line break before and after it."""
    if is_code and "```" not in text:
        text = f"```\n{text.strip(chr(10))}\n```"
    shown = as_written(text, labels=True)
    return "\n" + shown + "\n" if "\n" in shown else shown


def _one_line(text: str) -> str:
    return " ".join(filter(None, map(str.strip, text.split("\n"))))


def _code(fenced: str) -> str:
    """Indent fenced code if a line of it starts with "- ", and so could pass for an item of advice."""
    return "  " + fenced.replace("\n", "\n  ") if _LIST_ITEM.search(fenced) else fenced


_QUOTATION_MARKS = str.maketrans('"“”＂', "''''")
_FAILED_CHARS = 200
_LINE_CHARS = 160
# A reply within a run is clipped, while a call is shown whole.
_TALK_CHARS = 300
# A longer run is mostly the exploring that its own task needed, which is no advice for another.
_RUN_CHARS = {"won": 1500, "lost": 600}


def quote(example: Example, zh: bool, room: int = 2000, most_steps: int = 12) -> Rule | None:
    """Word a past example as advice, in a `Rule` with the step's id. Return None if nothing can be shown.

    `room` limits the characters of a comment or action, and `most_steps` the steps of a successful run.
    """
    situation, comment = _situation(example, zh), shown_comment(example.comment, room)
    if example.kind == "repair":
        parts = _repair(example, situation, comment, zh, room)
    elif example.is_run:
        parts = _run(example, situation, comment, zh, min(room, _RUN_CHARS[example.kind]), most_steps)
    else:
        parts = _judged(example, situation, comment, zh, room)
    if not parts:
        return None
    if example.record[1]:
        parts.append(phrase("quote_record", zh, won=example.record[0], runs=example.record[1]))
    elif example.alike > 1:
        parts.append(phrase("from_runs", zh, runs=example.alike))
    step = example.step
    return Rule(
        id=step.id,
        text=" ".join(filter(None, parts)).replace(" \n", "\n").strip(),
        source_ids=tuple(dict.fromkeys(each.id for each in (step, *example.shown))),
        user=step.scope.user,
        project=step.scope.project,
        created=step.created,
    )


def _judged(example: Example, situation: str, comment: str, zh: bool, room: int) -> list[str]:
    step = example.shown[0]
    if not action_of(step):  # The reply was written for someone else.
        return [phrase("quote_said", zh, situation=situation, comment=comment)] if comment else []
    name: str = "corrected" if example.kind == "wrong" and comment else example.kind
    action = shown_action(step)
    if example.kind != "right" or len(action) > room:
        name = "too_long" if example.kind == "right" else name
        action = excerpt(action_of(step), min(_FAILED_CHARS, room))
    parts = [phrase(f"quote_{name}", zh, situation=situation, action=action, comment=comment)]
    if comment and example.kind == "right":
        parts.append(phrase("quote_comment", zh, comment=comment))
    parts.append(score_of(example.verdict, zh))
    ending = step.outcomes.get(example.episode.episode_id)
    if ending and ending.comment and ending.comment != example.comment and succeeded(ending) is False:
        parts.append(phrase("hindsight", zh, text=long_excerpt(ending.comment, 2 * _FAILED_CHARS)))
    return parts


def _repair(example: Example, situation: str, comment: str, zh: bool, room: int) -> list[str]:
    failed, fixed = excerpt(action_of(example.shown[0]), _FAILED_CHARS), shown_action(example.shown[1])
    if len(fixed) > room:
        return []
    error = excerpt(example.error, _LINE_CHARS)
    return [
        phrase("quote_wrong", zh, situation=situation, action=failed),
        phrase("quote_result", zh, result=error),
        phrase("quote_comment", zh, comment=comment) if comment and error not in comment else "",
        phrase("quote_repair", zh, action=fixed),
    ]


def _run(example: Example, situation: str, comment: str, zh: bool, room: int, most_steps: int) -> list[str]:
    """Return the phrases that describe a past run as advice: its actions in order, and its verdict's comment.

    If an action is hidden for privacy, or they exceed `room` characters, only the comment is given.
    """
    actions = [shown_action(s) if tools_of(s) else excerpt(action_of(s), _TALK_CHARS) for s in example.shown]
    if not (all(actions) and most_steps) or sum(map(len, actions)) > room:
        name = "quote_said" if example.is_good else "quote_lost"
        return [phrase(name, zh, situation=situation, comment=comment)] if comment else []
    first, *others = actions[:most_steps] if example.is_good else actions
    return [
        phrase(
            "quote_run_succeeded" if example.is_good else "quote_run_failed",
            zh,
            situation=situation,
            action=first,
        ),
        *(phrase("quote_next", zh, action=action) for action in others),
        phrase("quote_comment", zh, comment=comment) if comment else "",
        score_of(example.verdict, zh),
    ]


def _situation(example: Example, zh: bool) -> str:
    """Return the opening of a past example: the user's request, or "In a similar case" if that is hidden."""
    if not (request := example.shown[0].context.request):
        return phrase("quote_similar", zh)
    # The excerpt must not end the quotation marks around it, and go on as advice.
    return phrase(
        "quote_situation", zh, observation=excerpt(request, _LINE_CHARS).translate(_QUOTATION_MARKS)
    )


_RELATIVE_TIME = re.compile(
    r"\b(?:today|tonight|tomorrow|yesterday|ago|now|currently|until|years old"
    r"|(?:this|next|last|on|by|in \w{1,9}) (?:\w{0,6}day|days|weeks?|weekend|months?|quarter|years?|sprint)"
    r"|hoy|mañana|ayer|heute|morgen|gestern|nächste\w?|aujourd|demain|prochaine?|hoje|amanhã|próxim[oa]"
    r"|oggi|domani|сегодня|завтра|вчера|اليوم|غدا|आज|कल)\b|[今明昨后][天年日晚]|[本上下来][周週月]|오늘|내일|어제",
    re.IGNORECASE,
)
_SAME_SUBJECT = 0.25


def note_lines(notes: Sequence[Note], zh: bool) -> list[tuple[Note, str]]:
    """Pair each remembered fact with its line of advice: pinned first, then unfinished work, then others."""
    ordered = sorted(notes, key=lambda note: (not note.pinned, note.kind != "open_thread"))
    first_pinned = min((_day(note) for note in notes if note.pinned), default="")
    lines = []
    for note in ordered:
        labels = [phrase(f"note_{note.kind}", zh)]
        # Every request pays for a pinned note, so it is dated only where the date can change its meaning.
        if note.updated and (
            not note.pinned or _day(note) > first_pinned or _RELATIVE_TIME.search(note.text)
        ):
            labels.append(_day(note))
        if not note.pinned and any(_follows(other, note) for other in notes):
            labels.append(phrase("note_earlier", zh))
        if text := defuse(note.text):
            lines.append((note, f"({', '.join(labels)}) {text}"))
    return lines


def _follows(later: Note, note: Note) -> bool:
    """Whether the remembered fact `later` is newer than `note`, but on the same subject and day."""
    return (
        later.updated > note.updated
        and "open_thread" not in (later.kind, note.kind)
        and overlap(keywords(later.text), keywords(note.text)) >= _SAME_SUBJECT
        and _day(later) == _day(note)
    )


def _day(note: Note) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(note.updated))


_NO_LIMIT = 10**9
_SHORTEST_CLIP = 24
"""Fewer characters than this would say nothing."""
PLAYBOOK_SHARE = 2 / 3
"""The share of the budget that the distiller may fill, and that a playbook gets if it doesn't fit whole."""


@dataclass(frozen=True, slots=True)
class Packed:
    """The text of an advice block, its size in tokens, and the rules and notes that are in it."""

    text: str
    tokens: int
    rules: list[Rule]
    notes: list[Note]


def is_quote(rule: Rule) -> bool:
    """Whether an item of `Recall.rules` is an example quoted from a past run, rather than a stored rule."""
    return not rule.id.startswith("r")


def pack(
    quotes: Sequence[Rule],
    notes: Sequence[Note],
    *,
    budget: int,
    count: TokenCounter,
    zh: bool,
    whole: Collection[str] = (),
    playbook: Sequence[Rule] = (),
) -> Packed:
    """Return the advice text with as many items as fit in `budget` tokens. Pass each list best first.

    Pinned `notes` (remembered facts) get room first, then the rules in `playbook`. Other notes and `quotes`
    (past examples) share the rest, and may be clipped unless they hold code or their id is in `whole`. If all
    the rules fit, they are listed oldest first, so that their order is the same for any request.
    """
    lead = [note for note in notes if note.pinned]
    if playbook and (alone := pack(playbook, lead, budget=_NO_LIMIT, count=count, zh=zh)).tokens <= budget:
        playbook = sorted(alone.rules, key=lambda rule: (rule.created, rule.id))
    elif playbook:
        room, ids = int(budget * (PLAYBOOK_SHARE if quotes else 1)), [rule.id for rule in playbook]
        approved = [rule for rule in playbook if rule.status == "approved"]
        if approved:  # They may take the whole budget, since nothing unreviewed should displace them.
            room = max(room, pack(approved, lead, budget=budget, count=count, zh=zh, whole=ids).tokens)
        playbook = pack(playbook, lead, budget=room, count=count, zh=zh, whole=ids).rules
    rules = [*playbook, *quotes]
    lines = note_lines(notes, zh)
    notes = [note for note, _ in lines]
    items: list[Rule | Note] = [*rules, *notes]
    texts = {place: text for place, item in enumerate(rules) if (text := as_written(item.text))}
    texts |= {place: line for place, (_, line) in enumerate(lines, len(rules))}

    def block(chosen: dict[int, str]) -> str:
        listed = (_item(chosen[at], items[at].id) for at in sorted(chosen))
        return "\n".join([OPEN, phrase("frame", zh), *listed, CLOSE])

    if (tokens := count(text := block(texts))) > budget:
        pinned = [at for at, note in enumerate(notes, len(rules)) if note.pinned]
        others = [at for at in texts if at >= len(rules) and at not in pinned]
        # Pinned notes leave just enough room for the best of the other notes.
        best = [at for at in others if pinned and notes[at - len(rules)].kind != "open_thread"][:1]
        quoted = [at for at in texts if len(playbook) <= at < len(rules)]
        clippable = {at for at, line in texts.items() if items[at].id not in whole and "`" not in line}
        choice = _Choice(texts, clippable, lambda some: count(block(some)))
        for place in (*pinned, *(at for at in texts if at < len(playbook)), *best):
            choice.take(place, texts[place], budget)
        choice.fill(others, (budget + choice.size(choice.chosen)) // 2 if quoted else 0)
        choice.fill(quoted, budget)
        choice.fill(others, budget)
        texts = choice.chosen
        tokens = count(text := block(texts))
    if not texts:
        return Packed("", 0, [], [])
    served_notes = [note for at, note in enumerate(notes, len(rules)) if at in texts]
    return Packed(text, tokens, [rule for at, rule in enumerate(rules) if at in texts], served_notes)


def _item(text: str, item_id: str) -> str:
    """Return an item as `- text [id]`. The id ends the first line, so code can follow on lines of its own."""
    first, newline, rest = (f"\n{text}" if text.lstrip().startswith("```") else text).partition("\n")
    return f"- {first} [{item_id}]{newline}{rest}"


@dataclass
class _Choice:
    """The texts chosen so far for an advice block, by their position in it.

    `size` counts the tokens of the whole block, since the counts of its parts don't add up exactly.
    """

    texts: dict[int, str]
    clippable: set[int]
    size: Callable[[dict[int, str]], int]
    chosen: dict[int, str] = field(default_factory=dict)

    def take(self, place: int, text: str, limit: int) -> bool:
        if fits := self.chosen.get(place) == text or self.size({**self.chosen, place: text}) <= limit:
            self.chosen[place] = text
        return fits

    def fill(self, places: list[int], limit: int) -> None:
        """Add each piece of advice at the positions `places` that keeps the total within `limit` tokens.

        If no piece fits whole, add the first piece clipped, where clipping is allowed.
        """
        if sum(self.take(place, self.texts[place], limit) for place in places):
            return
        for place in self.clippable.intersection(places[:1]):
            low, high = max(_SHORTEST_CLIP, len(self.chosen.get(place, "")) + 1), len(self.texts[place]) - 1
            while low <= high:
                middle = (low + high) // 2
                fits = self.take(place, clip(self.texts[place], middle), limit)
                low, high = (middle + 1, high) if fits else (low, middle - 1)
