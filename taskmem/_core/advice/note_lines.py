"""Words each note as a line of the block, labelled with its kind and date."""

import re
import time
from collections.abc import Sequence

from taskmem._core.model.records import Note
from taskmem._core.text.defuse import defuse
from taskmem._core.text.keywords import keywords, overlap
from taskmem._core.text.phrases import phrase

_RELATIVE_TIME = re.compile(
    r"\b(?:today|tonight|tomorrow|yesterday|ago|now|currently|until|years old"
    r"|(?:this|next|last|on|by|in \w{1,9}) (?:\w{0,6}day|days|weeks?|weekend|months?|quarter|years?|sprint)"
    r"|hoy|mañana|ayer|heute|morgen|gestern|nächste\w?|aujourd|demain|prochaine?|hoje|amanhã|próxim[oa]"
    r"|oggi|domani|сегодня|завтра|вчера|اليوم|غدا|आज|कल)\b|[今明昨后][天年日晚]|[本上下来][周週月]|오늘|내일|어제",
    re.IGNORECASE,
)
_SAME_SUBJECT = 0.25


def note_lines(notes: Sequence[Note], zh: bool) -> list[tuple[Note, str]]:
    """Return each note with its line: pinned notes, then the open thread, then the rest as given."""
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
    """Whether `later` follows `note` on the same day and subject, which their dates would not show."""
    return (
        later.updated > note.updated
        and "open_thread" not in (later.kind, note.kind)
        and overlap(keywords(later.text), keywords(note.text)) >= _SAME_SUBJECT
        and _day(later) == _day(note)
    )


def _day(note: Note) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(note.updated))
