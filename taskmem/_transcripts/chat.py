"""Reads a run from one row (a JSON object or a table's line) of an imported file.

A row may hold a list of messages, a request with its response, a trajectory in the Agent Trajectory
Interchange Format (ATIF), or a sample from an Inspect evaluation log.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.parse import as_json, first, items_in, parse
from taskmem._core.model.messages import StateMessage, render
from taskmem._transcripts.fields import decoded, field, headed, heading, id_of, listed, mapping, word
from taskmem._transcripts.finish import finished
from taskmem._transcripts.found import Options, Run
from taskmem._transcripts.grades import Score
from taskmem._transcripts.messages import (
    LISTS,
    answered,
    as_message,
    asked,
    is_message,
    messages_of,
    system_of,
)

_TASKS = ("task", "problem")
_REQUESTS = (
    *("request", "prompt", "question", "instruction", "input", "query", "user_message", "user_input"),
    *("user_prompt", "user_query", "user_request", "customer_message", "message", *_TASKS),
)
_REPLIES = (
    *("reply", "response", "response_body"),
    *(
        f"{whose}_{what}"
        for whose in ("agent", "model", "assistant", "ai", "bot", "llm", "actual", "generated", "predicted")
        for what in ("reply", "response", "message", "output", "answer", "text")
    ),
    *("prediction", "pred", "generation", "completion", "output"),
)
# These columns hold what was said only as a pair. Alone, one of them holds a name.
_SIDES = (("user", "human", "customer"), ("assistant", "ai", "agent", "bot"))
_ENVELOPES = ("messages", "contents", "choices", "candidates", "generations")
_INSPECT_GRADES = {"C": True, "I": False, "N": False, "P": 0.5}
_INSPECT_ATTACHMENT = re.compile(r"(?:attachment|tc)://(\w+)")
_USUAL = Options()


def recognises(row: Mapping[str, Any], options: Options = _USUAL) -> bool:
    """Return whether a row of an imported file holds a conversation. Pass the row through `headed` first."""
    if is_atif(row):
        return True
    if options.messages:
        return field(row, options.messages) is not None
    return bool(_columns(row, options) or _listing(row) or any(name in row for name in LISTS))


def read(given: Mapping[str, Any], options: Options = _USUAL) -> Iterator[Run]:
    """Yield the runs in one row of an imported file, keeping only their messages, ids, users and grades."""
    row = headed(given)
    if is_atif(row):
        yield from _atif(row, options)
    elif {"epoch", "target", "messages"} <= row.keys():
        yield _inspect_sample(row, options)
    else:
        yield _conversation(row, given, options)


def _conversation(row: Mapping[str, Any], given: Mapping[str, Any], options: Options) -> Run:
    """Build a run from whichever of these a row has: a list of messages, a request field, a reply field.

    `given` is the row as the file has it, and `row` is the same with its keys in snake case.
    """
    columns = None if options.messages else _columns(row, options)
    unlisted = (row, "" if columns else "messages")
    request, name = (row, options.messages) if options.messages else _listing(row) or unlisted
    items = _items(field(request, name), name)
    # Beside a request and its reply, a `history` lists the turns before them. Other lists are the whole run.
    follows = name in ("history", "chat_history") and columns and columns[0] not in _TASKS
    question, reply = columns if columns and (follows or not items) else (options.request, options.reply)
    last_turn = _joined(_column(row, "user", question, options), _column(row, "assistant", reply, options))
    messages = _joined(messages_of(items, options.agent), last_turn)
    if not (reply or options.messages):
        is_open = bool(messages) and messages[-1].role != "assistant"
        messages = _joined(messages, messages_of(_reply(row, is_open), options.agent))
    task = None
    with suppress(InputError):  # Only evolution reads a task's id, so a bad one does not cost the row.
        task = id_of(row.get("task_id"))
    own_id = None if field(row, options.id) else id_of(row.get("id", row.get("episode_id")))
    run = Run([*messages_of(system_of(request)), *messages], own_id, task=task)
    return finished(run, given, options, items=items)


def _listing(row: Mapping[str, Any]) -> tuple[Mapping[str, Any], str] | None:
    """Find a row's list of messages, in the row itself or in a request body inside it.

    Return the dict that holds the list and the list's key, or None.
    """
    for request in (row, *(_body(row.get(name)) for name in ("request", "request_body", "body"))):
        for name in (*LISTS, "input"):
            value = decoded(request.get(name))
            may_be_text = name == "contents" or (name == "input" and request is not row)
            is_list = isinstance(value, list) and (name != "input" or any(map(is_message, value)))
            if is_list or (may_be_text and isinstance(value, str)):
                return request, name
    if is_message(row) or not row.keys().isdisjoint(("input", "output", "choices", "prompt", "completion")):
        return None
    others = [name for name, one in row.items() if any(map(is_message, items_in(one)[:1]))]
    return (row, others[0]) if len(others) == 1 else None


def _items(given: Any, name: str) -> list[Any]:
    """Return the value of the field `name` as a list of unparsed messages.

    The value may also be one prompt as text, or a list of [request, reply] pairs.
    """
    if name in ("input", "contents") and isinstance(decoded(given), str):
        return [{"role": "user", "content": given}]
    turns: list[Any] = []
    for item in listed(given, name):
        is_pair = [type(one) for one in items_in(item)] == [str, str] and not is_message(item)
        turns += zip(("user", "assistant"), item, strict=True) if is_pair else [item]
    return turns


def _columns(row: Mapping[str, Any], options: Options) -> tuple[str, str] | None:
    """Return the names of the fields with a row's request and reply, such as ("prompt", "response"), or None.

    `answer` is the last choice for the reply, since beside another reply it holds the expected answer.
    """
    for requests, replies in ((_REQUESTS, (*_REPLIES, "answer")), _SIDES):
        request = options.request or next((name for name in requests if name in row), None)
        reply = options.reply or next((name for name in replies if name in row), None)
        if request and reply:
            found = (heading(one) in row or heading(one.partition(".")[0]) in row for one in (request, reply))
            return (request, reply) if all(found) else None
    return None


def _column(row: Mapping[str, Any], role: str, name: str | None, options: Options) -> list[StateMessage]:
    """Return the messages in a row's field `name`. Plain text or data becomes one message from `role`."""
    if not name:
        return []
    cell = field(row, name)
    if cell in (None, [], {}) or not str(cell).strip():
        raise InputError(f"its {name} is empty.")
    if name == "instruction" and word(row, "input").strip():  # Alpaca gives a request in two parts.
        cell = f"{cell}\n\n{row['input']}"
    inner = decoded(cell)
    heads = [*items_in(inner)[:1], inner, *items_in(mapping(inner).get("output"))]
    has_messages = any(is_message(one) or not mapping(one).keys().isdisjoint(_ENVELOPES) for one in heads)
    found = (asked if role == "user" else answered)(inner) if has_messages else []
    content = cell.strip() if isinstance(cell, str) else as_json(cell)
    return messages_of(found or [{"role": role, "content": content}], options.agent)


def _reply(row: Mapping[str, Any], is_open: bool) -> list[Any]:
    """Return the model's reply, unparsed, where a row keeps it apart from its list of messages.

    A response body always counts. A text field such as `output` counts only if `is_open` says that the list
    does not end with an assistant's message.
    """
    held = {name: row[name] for name in ("choices", "candidates") if isinstance(row.get(name), list)}
    held |= {"output": row["output"]} if any(map(is_message, items_in(row.get("output")))) else {}
    others = (cell for name in _REPLIES if (cell := row.get(name)) and isinstance(cell, str | list | dict))
    given = decoded(first(row, "response", "response_body") or held or (is_open and next(others, None)))
    if any(map(is_message, items_in(given))):
        return list(given)
    body = _body(given)
    is_http = body.get("error") or isinstance(first(body, "status", "status_code"), int)
    return answered(body) or ([] if is_http else as_message("assistant", given))


def _joined(before: list[StateMessage], after: list[StateMessage]) -> list[StateMessage]:
    """Join two lists of messages, dropping an overlap: all of `before`, or its last one or two messages."""

    def said(messages: list[StateMessage]) -> list[tuple[str, str]]:
        return [(message.role, render(message).strip()) for message in messages]

    counts = (count for count in (len(before), 2, 1) if count <= min(len(before), len(after)))
    return before + after[next((n for n in counts if said(before[-n:]) == said(after[:n])), 0) :]


def _body(given: Any) -> Mapping[str, Any]:
    """Return the body of a request or a response, which a log of HTTP traffic puts beside the headers."""
    outer = mapping(decoded(given))
    return mapping(decoded(outer.get("body"))) or outer


def is_atif(row: Mapping[str, Any]) -> bool:
    return word(row, "schema_version").upper().startswith("ATIF")


def _atif(row: Mapping[str, Any], options: Options) -> Iterator[Run]:
    """Yield a run in the Agent Trajectory Interchange Format, and then each subagent's run."""
    if not word(row, "schema_version").upper().startswith("ATIF-V1"):
        raise InputError("only versions 1.x of ATIF can be read. Export the trajectory in one of those.")
    waiting = [(row, id_of(row.get("session_id")))]
    while waiting:
        trajectory, parent = waiting.pop()
        # A trajectory's id is unique only among its siblings.
        name = "/".join(filter(None, (parent, id_of(trajectory.get("trajectory_id")))))
        steps = map(mapping, listed(trajectory.get("steps"), "steps"))
        run = Run(parse([item for step in steps for item in _atif_messages(step)]), id_of(name))
        # A subagent works for the same user, but its parent's outcome is not its own.
        user = {} if trajectory is row or not options.user else {options.user: field(row, options.user)}
        yield finished(run, {**trajectory, **user}, options)
        children = listed(trajectory.get("subagent_trajectories"), "subagent_trajectories")
        waiting += [(mapping(child), name) for child in reversed(children)]


def _atif_messages(step: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    if (source := step.get("source")) not in ("system", "user", "agent"):
        raise InputError("an ATIF step needs a source of system, user or agent.")
    calls = listed(step.get("tool_calls"), "tool_calls") if source == "agent" else []
    yield {"role": source, "content": step.get("message"), "tool_calls": calls}
    for result in map(mapping, listed(mapping(step.get("observation")).get("results"), "results")):
        content = result.get("content")
        if source == "agent":
            if content is None and result.get("subagent_trajectory_ref"):
                content = "[handed to a subagent]"
            yield {"role": "tool", "content": content, "tool_call_id": result.get("source_call_id")}
        elif content:
            yield {"role": source, "content": content}


def _inspect_sample(row: Mapping[str, Any], options: Options) -> Run:
    """Return the run in a sample of an Inspect log, graded by its first scorer. Its target is not stored."""
    attachments = mapping(row.get("attachments"))

    def resolved(value: Any, depth: int = 6) -> Any:
        if isinstance(value, str) and (found := _INSPECT_ATTACHMENT.fullmatch(value)):
            return attachments.get(found[1], value)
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
            letter = _INSPECT_GRADES.get(one) if isinstance(one, str) else None
            trusted = letter is not None or not isinstance(value, dict)
            scores += [] if one is None else [Score(name, one if letter is None else letter, why, trusted)]
    name = id_of(row.get("uuid")) or f"{id_of(row.get('id'))}/{row['epoch']}"
    return finished(Run(messages, name), row, options, scores)
