"""Rows that hold one run: a list of messages, a request with its response, or a graded example."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.values import as_json, first, items_in
from taskmem._core.model.messages import StateMessage, render
from taskmem._transcripts import bodies
from taskmem._transcripts.bodies import LISTS, is_message, messages_of
from taskmem._transcripts.fields import decoded, field, headed, heading, id_of, listed, mapping, word
from taskmem._transcripts.finish import finished
from taskmem._transcripts.found import Options, Run

_BODIES = ("request", "request_body", "body")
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
_SIDES = (("user", "human", "customer"), ("assistant", "ai", "agent", "bot"))
"""These hold what was said only as a pair. Alone, one of them holds a name."""
_ENVELOPES = ("messages", "contents", "choices", "candidates", "generations")
_USUAL = Options()


def recognises(row: Mapping[str, Any], options: Options = _USUAL) -> bool:
    """Whether a row, with headings for keys, holds a run."""
    if options.messages:
        return field(row, options.messages) is not None
    return bool(_columns(row, options) or _listing(row) or any(name in row for name in LISTS))


def read(given: Mapping[str, Any], options: Options = _USUAL) -> Iterator[Run]:
    """A row's conversation. Nothing else of the row is stored but its id, its user and its grades."""
    row, task = headed(given), None
    columns = None if options.messages else _columns(row, options)
    unlisted = (row, "" if columns else "messages")
    request, name = (row, options.messages) if options.messages else _listing(row) or unlisted
    items = _items(field(request, name), name)
    messages = messages_of(items, options.agent)
    # Beside a request and its reply, a `history` lists the turns before them. Other lists are the whole run.
    follows = name in ("history", "chat_history") and columns and columns[0] not in _TASKS
    asked, replied = columns if columns and (follows or not items) else (options.request, options.reply)
    named = (("user", asked), ("assistant", replied))
    question, reply = (_column(row, role, column, options) if column else [] for role, column in named)
    messages = _joined(messages, _joined(question, reply))
    if not (replied or options.messages):
        is_open = bool(messages) and messages[-1].role != "assistant"
        messages = _joined(messages, messages_of(_reply(row, is_open), options.agent))
    with suppress(InputError):  # Only evolution reads a task's id, so a bad one does not cost the row.
        task = id_of(row.get("task_id"))
    own = None if options.id and field(row, options.id) else id_of(row.get("id", row.get("episode_id")))
    run = Run([*messages_of(bodies.system_of(request)), *messages], own, task=task)
    yield finished(run, given, options, items=items)


def _listing(row: Mapping[str, Any]) -> tuple[Mapping[str, Any], str] | None:
    """The row or the request's body that lists the messages, and the name of that list."""
    for request in (row, *(_body(row.get(name)) for name in _BODIES)):
        for name in (*LISTS, "input"):
            value = decoded(request.get(name))
            is_text = isinstance(value, str) and (
                name == "contents" or (name == "input" and request is not row)
            )
            if is_text or (isinstance(value, list) and (name != "input" or any(map(is_message, value)))):
                return request, name
    if is_message(row) or not row.keys().isdisjoint(("input", "output", "choices", "prompt", "completion")):
        return None
    others = [name for name, one in row.items() if any(map(is_message, items_in(one)[:1]))]
    return (row, others[0]) if len(others) == 1 else None


def _items(given: Any, name: str) -> list[Any]:
    """A list of messages. Gemini and the Responses API also take one text, and Alpaca lists pairs."""
    if name in ("input", "contents") and isinstance(decoded(given), str):
        return [{"role": "user", "content": given}]
    turns: list[Any] = []
    for item in listed(given, name):
        is_pair = [type(one) for one in items_in(item)] == [str, str] and not is_message(item)
        turns += zip(("user", "assistant"), item, strict=True) if is_pair else [item]
    return turns


def _columns(row: Mapping[str, Any], options: Options) -> tuple[str, str] | None:
    """The fields of an example's request and reply. Beside another reply, `answer` is the expected one."""
    for requests, replies in ((_REQUESTS, (*_REPLIES, "answer")), _SIDES):
        request = options.request or next((name for name in requests if name in row), None)
        reply = options.reply or next((name for name in replies if name in row), None)
        if request and reply:
            there = (
                heading(name) in row or heading(name.partition(".")[0]) in row for name in (request, reply)
            )
            return (request, reply) if all(there) else None
    return None


def _column(row: Mapping[str, Any], role: str, name: str, options: Options) -> list[StateMessage]:
    """The messages in a field, or else the field as one message."""
    cell = field(row, name)
    if cell in (None, [], {}) or not str(cell).strip():
        raise InputError(f"its {name} is empty.")
    if name == "instruction" and word(row, "input").strip():  # Alpaca gives a request in two parts.
        cell = f"{cell}\n\n{row['input']}"
    inner = decoded(cell)
    heads = [*items_in(inner)[:1], inner, *items_in(mapping(inner).get("output"))]
    wraps = any(is_message(one) or not mapping(one).keys().isdisjoint(_ENVELOPES) for one in heads)
    found = (bodies.asked if role == "user" else bodies.answered)(inner) if wraps else []
    content = cell.strip() if isinstance(cell, str) else as_json(cell)
    return messages_of(found or [{"role": role, "content": content}], options.agent)


def _reply(row: Mapping[str, Any], is_open: bool) -> list[Any]:
    """The reply beside a row's messages. Unless it is a response, it counts only if they await one."""
    held = {name: row[name] for name in ("choices", "candidates") if isinstance(row.get(name), list)}
    held |= {"output": row["output"]} if any(map(is_message, items_in(row.get("output")))) else {}
    others = (cell for name in _REPLIES if (cell := row.get(name)) and isinstance(cell, str | list | dict))
    other = next(others, None) if is_open else None
    given = first(row, "response", "response_body") or held or other
    body, items = _body(given), list(items_in(decoded(given)))
    if body.get("error") or isinstance(first(body, "status", "status_code"), int):
        return bodies.answered(body)  # A call that failed has no reply.
    return (
        items if any(map(is_message, items)) else bodies.answered(body) or bodies.as_said("assistant", given)
    )


def _joined(before: list[StateMessage], after: list[StateMessage]) -> list[StateMessage]:
    """Both without what the second repeats: all of the first, or its last turn or two."""

    def said(messages: list[StateMessage]) -> list[tuple[str, str]]:
        return [(message.role, render(message).strip()) for message in messages]

    counts = (count for count in (len(before), 2, 1) if count <= min(len(before), len(after)))
    return before + after[next((n for n in counts if said(before[-n:]) == said(after[:n])), 0) :]


def _body(given: Any) -> Mapping[str, Any]:
    """Logs of HTTP traffic put the body beside the status and the headers."""
    outer = mapping(decoded(given))
    return mapping(decoded(outer.get("body"))) or outer
