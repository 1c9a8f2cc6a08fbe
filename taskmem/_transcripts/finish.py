"""The last step of every reader: checks a run's messages, and adds its outcome, id and user."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from taskmem._core.errors import InputError
from taskmem._transcripts.fields import field, id_of
from taskmem._transcripts.found import Options, Run
from taskmem._transcripts.grades import Score, outcome_of, scored
from taskmem._transcripts.ratings import reply_verdicts
from taskmem._transcripts.results import with_results
from taskmem._transcripts.speakers import as_agent


def finished(
    run: Run,
    row: Mapping[str, Any],
    options: Options,
    scores: Sequence[Score] | None = None,
    items: Sequence[Any] = (),
) -> Run:
    """The run, graded by its row or by named `scores`. `items` are its messages as the file has them."""
    messages = as_agent(run.messages, options.agent) if options.agent else run.messages
    messages, notes = with_results(messages, as_is=options.as_is)
    run = replace(run, messages=messages, verdicts=reply_verdicts(items, messages, options))
    if scores is None or (options.outcome and field(row, options.outcome.removeprefix("not:")) is not None):
        outcome = outcome_of(row, options)
    elif (outcome := scored(scores, options)) and outcome.correctness is None and outcome.score is None:
        names = ", ".join(sorted({repr(score.name[:40]) for score in scores})[:5])
        notes.append(
            f"the scores {names} are kept as a comment. To grade by one, give --outcome-field [not:]NAME."
        )
    # With a file of grades, the field that is named may be that file's alone.
    own_id = not options.graded or field(row, options.id or "") is not None
    name = _named(row, options.id, "id") if options.id and own_id else run.id
    user = _named(row, options.user, "user") if options.user else None
    return replace(run, id=name, user=user, outcome=outcome, notes=(*run.notes, *notes))


def _named(row: Mapping[str, Any], name: str, label: str) -> str:
    if (found := id_of(field(row, name), label)) is None:
        raise InputError(f"it has no {name!r}, which --{label}-field names.")
    return found
