"""Grades that stand on single messages. A grade on a reply judges that reply, and not its whole run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.model.messages import StateMessage, calls_of, speaker_of
from taskmem._core.model.verdict import Verdict
from taskmem._transcripts.bodies import messages_of
from taskmem._transcripts.fields import heading, mapping
from taskmem._transcripts.found import Options
from taskmem._transcripts.grades import grade_fields, outcome_of
from taskmem._transcripts.speakers import party_of

_OF_A_RUN = ("success", "is_success", "resolved", "is_resolved", "solved", "outcome", "reward")


def shared_fields(items: Sequence[Any], options: Options) -> dict[str, Any]:
    """The fields of a whole conversation among those of its messages. A grade of single replies is None.

    A table with a row for each message repeats the conversation's grade, or gives it once. So a grade is the
    conversation's if it has one value, and either stands beside a user's turn or has a name like `resolved`.
    """
    rows = [mapping(item) for item in items if party_of(item) != "tool"]
    shared = {name: value for row in rows for name, value in row.items() if value not in (None, "")}
    graded = grade_fields(options)
    for name in (name for name in shared if heading(name) in graded):
        given = [row for row in rows if row.get(name) not in (None, "")]
        varies, parties = len({str(row[name]) for row in given}) > 1, set(map(party_of, given))
        if varies and "assistant" not in parties:
            raise InputError(f"its {name!r} varies between the user's turns. Put each beside its reply.")
        if varies or (parties == {"assistant"} and heading(name) not in _OF_A_RUN):
            shared[name] = None
    return shared


def reply_verdicts(items: Sequence[Any], run: Sequence[StateMessage], options: Options) -> dict[int, Verdict]:
    """The grades of a file's `items`, each under the number of the step that its item became in the `run`."""
    names = [name for name, value in shared_fields(items, options).items() if value is None]
    steps = [one for one in run if one.role == "assistant" and (not one.content.isspace() or calls_of(one))]
    verdicts, start = {}, 0
    for item in (item for item in items if names and party_of(item) == "assistant"):
        verdict = outcome_of({name: item.get(name) for name in names}, replace(options, graded=True))
        for reply in (one for one in messages_of([item], agent="any") if one.role == "assistant"):
            same = (n for n in range(start, len(steps)) if _is_same(steps[n], reply))
            if (step := next(same, None)) is not None:
                verdicts[step], start = verdict, step + 1
    return {step: verdict for step, verdict in verdicts.items() if verdict}


def _is_same(step: StateMessage, reply: StateMessage) -> bool:
    """A step has lost the end of its reply's text where that text was a call."""
    return speaker_of(step) == speaker_of(reply) and step.content[:40].partition("\n")[0] in reply.content
