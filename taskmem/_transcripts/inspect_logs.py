"""The samples of an Inspect log, from a `.json` file or out of an `.eval` archive."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from taskmem._core.history.parse import parse
from taskmem._transcripts.fields import id_of, listed, mapping, word
from taskmem._transcripts.finish import finished
from taskmem._transcripts.found import Options, Run
from taskmem._transcripts.grades import Score

_LETTERS = {"C": True, "I": False, "N": False, "P": 0.5}
_ATTACHMENT = re.compile(r"(?:attachment|tc)://(\w+)")


def recognises(row: Mapping[str, Any]) -> bool:
    return "epoch" in row and "target" in row and "messages" in row


def read(row: Mapping[str, Any], options: Options) -> Iterator[Run]:
    """A sample's run, graded by its first scorer. Its target is not stored."""
    attached = mapping(row.get("attachments"))

    def resolved(value: Any, depth: int = 6) -> Any:
        if isinstance(value, str):
            return attached.get(found[1], value) if (found := _ATTACHMENT.fullmatch(value)) else value
        if isinstance(value, dict) and depth:
            return {name: resolved(inner, depth - 1) for name, inner in value.items()}
        return [resolved(inner, depth - 1) for inner in value] if isinstance(value, list) and depth else value

    messages = parse(resolved(listed(row["messages"], "messages")))
    reply = next((message.content for message in reversed(messages) if message.role == "assistant"), "")
    scores = []
    for scorer, score in (mapping(row.get("scores")) or {"score": row.get("score")}).items():
        value, why = mapping(score).get("value"), word(score, "explanation")
        # Scorers that match text give the reply as their explanation.
        why = "" if why.strip().lower() in (reply.strip().lower(), word(score, "answer").lower()) else why
        for name, one in (value if isinstance(value, dict) else {scorer: value}).items():
            letter = _LETTERS.get(one) if isinstance(one, str) else None
            trusted = letter is not None or not isinstance(value, dict)
            scores += [] if one is None else [Score(name, one if letter is None else letter, why, trusted)]
    name = id_of(row.get("uuid")) or f"{id_of(row.get('id'))}/{row['epoch']}"
    yield finished(Run(messages, name), row, options, scores)
