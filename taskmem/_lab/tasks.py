"""The tasks of an evaluation, from a file or from objects."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from taskmem._core.errors import InputError
from taskmem._transcripts.files import text_of
from taskmem._transcripts.found import Skipped
from taskmem._transcripts.values import Edge, values


class Task(NamedTuple):
    question: str
    answer: Any


Tasks: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any] | tuple[str, Any]]


def load_tasks(tasks: Tasks, question: str = "question", answer: str = "answer") -> list[Task]:
    """Tasks from a JSON Lines file, from dicts with the named fields, or from (question, answer) pairs."""
    if isinstance(tasks, str | os.PathLike):
        rows = _rows(Path(tasks).expanduser())
    else:
        rows = ((f"tasks[{position}]", row) for position, row in enumerate(tasks))
    return [_task(place, row, question, answer) for place, row in rows]


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        stream = path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read tasks from {path}: {error.strerror}.") from error
    with stream:
        for line, value in values(text_of(stream)):
            if isinstance(value, Skipped):  # Leaving a task out would silently change the result.
                raise InputError(f"{path}:{line}: {value.reason}")
            if not isinstance(value, Edge):
                yield f"{path}:{line}", value


def _task(place: str, row: Any, question: str, answer: str) -> Task:
    if isinstance(row, Mapping):
        for argument, name in (("question", question), ("answer", answer)):
            if row.get(name) is None:
                fields = ", ".join(map(repr, row))
                raise InputError(
                    f"{place} has no {name!r}. Its fields are {fields}; name one with {argument}=."
                )
        row = (row[question], row[answer])
    if (
        not isinstance(row, tuple | list)
        or len(row) != 2
        or not isinstance(row[0], str)
        or not row[0].strip()
    ):
        raise InputError(f"{place} is not a task. Give a question as text, and its answer.")
    return Task(*row)
