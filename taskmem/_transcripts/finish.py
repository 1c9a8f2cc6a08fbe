"""The last stage of importing a run in any format: checks its messages, and adds its grades, id and user."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.parse import parse
from taskmem._core.model.messages import StateMessage, calls_of, speaker_of
from taskmem._core.model.verdict import Verdict
from taskmem._transcripts.fields import field, heading, id_of, mapping
from taskmem._transcripts.found import Options, Run
from taskmem._transcripts.grades import Score, grade_fields, outcome_of, scored
from taskmem._transcripts.messages import messages_of, party_of
from taskmem._transcripts.results import with_results

_OF_A_RUN = ("success", "is_success", "resolved", "is_resolved", "solved", "outcome", "reward")


def finished(
    run: Run,
    row: Mapping[str, Any],
    options: Options,
    scores: Sequence[Score] | None = None,
    items: Sequence[Any] = (),
) -> Run:
    """Return an imported run with its messages checked, and its outcome, id and user filled in.

    These come from `row`, the run's fields in the file, as the import's `options` direct. The outcome may
    also come from `scores`, such as a trace's evaluations. `items` are the run's messages as the file has
    them; a grade on one of those judges only that step.
    """
    messages = run.messages
    if options.agent:
        messages = parse([_as_seen_by(options.agent, message) for message in messages])
    messages, notes = with_results(messages, as_is=options.as_is)
    run = replace(run, messages=messages, verdicts=_reply_verdicts(items, messages, options))
    if scores is None or field(row, (options.outcome or "").removeprefix("not:")) is not None:
        outcome = outcome_of(row, options)
    elif (outcome := scored(scores, options)) and outcome.correctness is None and outcome.score is None:
        names = ", ".join(sorted({repr(score.name[:40]) for score in scores})[:5])
        cure = "To grade by one, give --outcome-field [not:]NAME."
        notes.append(f"the scores {names} are kept as a comment. {cure}")
    # With --grades, the field that --id-field names may be in the file of grades alone.
    has_own_id = not options.graded or field(row, options.id) is not None
    name = _named(row, options.id, "id") if options.id and has_own_id else run.id
    user = _named(row, options.user, "user") if options.user else None
    return replace(run, id=name, user=user, outcome=outcome, notes=(*run.notes, *notes))


def shared_fields(items: Sequence[Any], options: Options) -> dict[str, Any]:
    """Merge the fields of a run's unparsed messages into one dict that describes the whole run.

    A grade field counts for the whole run if it has only one value, and is on a user's message or has a name
    like `resolved`. Any other grade field judges single replies, so it is None in the result.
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


def _reply_verdicts(items: Sequence[Any], run: list[StateMessage], options: Options) -> dict[int, Verdict]:
    """Return the grades that a file gives to single replies of the agent, keyed by step number.

    `items` are the messages as the file has them, and `run` the same messages after parsing.
    """
    names = [name for name, value in shared_fields(items, options).items() if value is None]
    steps = [one for one in run if one.role == "assistant" and (not one.content.isspace() or calls_of(one))]
    # Only the starts are compared, since a step has lost the end of its text if that was a call.
    starts = [(speaker_of(step), step.content[:40].partition("\n")[0]) for step in steps]
    verdicts, done = {}, 0
    for item in (item for item in items if names and party_of(item) == "assistant"):
        verdict = outcome_of({name: item.get(name) for name in names}, replace(options, graded=True))
        for reply in (one for one in messages_of([item], agent="any") if one.role == "assistant"):
            for step in range(done, len(steps)):
                if starts[step][0] == speaker_of(reply) and starts[step][1] in reply.content:
                    verdicts[step], done = verdict, step + 1
                    break
    return {step: verdict for step, verdict in verdicts.items() if verdict}


def _as_seen_by(agent: str, message: StateMessage) -> Any:
    """Return a message as the assistant's if `agent` spoke it, and as a user's if anyone else did."""
    if message.role not in ("user", "assistant"):
        return message
    speaker = speaker_of(message)
    name = (speaker or message.role).casefold()
    role = "assistant" if agent.strip().casefold() in (name, name.partition(" (")[0]) else "user"
    return {"role": role, "content": message.content, "name": speaker, "tool_calls": calls_of(message)}


def _named(row: Mapping[str, Any], name: str, label: str) -> str:
    if (found := id_of(field(row, name), label)) is None:
        raise InputError(f"it has no {name!r}, which --{label}-field names.")
    return found
