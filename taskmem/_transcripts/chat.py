"""Rows that hold one run: a list of messages, a request with its response, or a graded example."""

from collections.abc import Iterator, Mapping
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.values import as_json, first, items_in
from taskmem._core.model.messages import StateMessage, render
from taskmem._transcripts import bodies
from taskmem._transcripts.bodies import LISTS, is_message, messages_of
from taskmem._transcripts.fields import decoded, field, headed, heading, id_of, listed, mapping, word
from taskmem._transcripts.found import Options, Run
from taskmem._transcripts.grades import finished

_BODIES = ("request", "request_body", "body")
_TASKS = ("task", "problem")
_REQUESTS = (
    *("request", "prompt", "question", "instruction", "input", "query", "user_message", "user_input"),
    *("user_prompt", "user_query", "user_request", "customer_message", "message", *_TASKS),
)
_REPLIES = (
    *("reply", "response"),
    *(
        f"{whose}_{what}"
        for whose in ("agent", "model", "assistant", "ai", "bot", "llm", "actual", "generated", "predicted")
        for what in ("reply", "response", "message", "output", "answer", "text")
    ),
    *("prediction", "pred", "generation", "completion", "output"),
)
_ANSWER = "answer"
"""This holds the reply only where nothing else does. Otherwise it is the answer that was expected."""
_SIDES = (("user", "human", "customer"), ("assistant", "ai", "agent", "bot"))
"""These hold what was said only as a pair. Alone, one of them holds a name."""
_EARLIER = ("history", "chat_history")
"""Beside a request and its reply, these list the turns before them."""
_ENVELOPES = ("messages", "contents", "choices", "candidates", "generations")
_USUAL = Options()


def recognises(row: Mapping[str, Any], options: Options = _USUAL) -> bool:
    """Whether a row, with headings for keys, holds a run."""
    if options.messages:
        return field(row, options.messages) is not None
    return _is_request(row) or ("input" in row and "model" in row) or _columns(row, options) is not None


def read(given: Mapping[str, Any], options: Options = _USUAL) -> Iterator[Run]:
    """A row's conversation. Nothing else of the row is stored but its id, its user and its outcome."""
    row = headed(given)
    name = None if options.id and field(row, options.id) else id_of(row.get("id", row.get("episode_id")))
    yield finished(Run(_messages(row, options), name, task=_task(row)), given, options)


def _messages(row: Mapping[str, Any], options: Options) -> list[StateMessage]:
    if options.messages:
        messages = messages_of(listed(field(row, options.messages), options.messages), options.agent)
        for role, name in (("user", options.request), ("assistant", options.reply)):
            messages = _joined(messages, _column(row, role, name, options)) if name else messages
        return messages
    columns = _columns(row, options)
    earlier = _earlier(row, columns[0]) if columns and not (options.request or options.reply) else []
    if columns and earlier is not None:
        asked = _column(row, "user", columns[0], options)
        replied = _column(row, "assistant", columns[1], options)
        turns = _joined(messages_of(earlier, options.agent), _joined(asked, replied))
        return [*messages_of(bodies.system_of(row)), *turns]
    request = _request(row)
    messages = messages_of(_sent(request), options.agent)
    if options.reply:
        replied = _column(row, "assistant", options.reply, options)
    else:
        is_open = bool(messages) and messages[-1].role != "assistant"
        replied = messages_of(_reply(row, is_open), options.agent)
    return [*messages_of(bodies.system_of(request)), *_joined(messages, replied)]


def _joined(before: list[StateMessage], after: list[StateMessage]) -> list[StateMessage]:
    """Both without what the second repeats: all of the first, or its last turn or two."""

    def said(messages: list[StateMessage]) -> list[tuple[str, str]]:
        return [(message.role, render(message).strip()) for message in messages]

    counts = (count for count in (len(before), 2, 1) if count <= min(len(before), len(after)))
    return before + after[next((n for n in counts if said(before[-n:]) == said(after[:n])), 0) :]


def _is_request(row: Mapping[str, Any]) -> bool:
    """Whether the row lists messages, or holds a request's body."""
    request = _request(row)
    is_body = request is not row or (bool(_body(row.get("response"))) and "instruction" not in row)
    has_input = isinstance(request.get("input"), list) or (is_body and "input" in request)
    return has_input or any(name in request for name in LISTS)


def _columns(row: Mapping[str, Any], options: Options) -> tuple[str, str] | None:
    """The fields of an example's request and reply."""
    for requests, replies in ((_REQUESTS, (*_REPLIES, _ANSWER)), _SIDES):
        request = options.request or next((name for name in requests if name in row), None)
        reply = request and (options.reply or next((name for name in replies if name in row), None))
        if request and reply:
            there = (
                heading(name) in row or heading(name.partition(".")[0]) in row for name in (request, reply)
            )
            return (request, reply) if all(there) else None
    return None


def _earlier(row: Mapping[str, Any], request: str) -> list[Any] | None:
    """The turns that came before an example. None if the row's own messages are the whole run."""
    lists = {name: items for name in LISTS if isinstance(items := decoded(row.get(name)), list)}
    if not lists:
        return None if _is_request({k: v for k, v in row.items() if k not in LISTS}) else []
    if request in _TASKS or not set(lists) <= set(_EARLIER):
        return None
    turns: list[Any] = []
    for item in next(iter(lists.values())):
        is_pair = len(items_in(item)) == 2 and not is_message(item)  # Alpaca's request and reply.
        turns += zip(("user", "assistant"), item, strict=True) if is_pair else [item]
    return turns


def _column(row: Mapping[str, Any], role: str, name: str, options: Options) -> list[StateMessage]:
    """The messages in a field, or else the field as one message."""
    cell = field(row, name)
    if cell in (None, [], {}) or not str(cell).strip():
        raise InputError(f"its {name} is empty.")
    if name == "instruction" and word(row, "input").strip():  # Alpaca gives a request in two parts.
        cell = f"{cell}\n\n{row['input']}"
    inner = decoded(cell)
    heads = inner[:1] if isinstance(inner, list) else [inner]
    wraps = any(is_message(one) or not mapping(one).keys().isdisjoint(_ENVELOPES) for one in heads)
    found = (bodies.asked if role == "user" else bodies.answered)(inner) if wraps else []
    content = cell.strip() if isinstance(cell, str) else as_json(cell)
    return messages_of(found or [{"role": role, "content": content}], options.agent)


def _sent(request: Mapping[str, Any]) -> list[Any]:
    """A request's messages. Gemini and the Responses API also take one text."""
    name = next((name for name in (*LISTS, "input") if request.get(name) is not None), None)
    if name is None:
        raise InputError("its list of messages is null.")
    if name in ("input", "contents") and isinstance(text := decoded(request[name]), str):
        return [{"role": "user", "content": text}]
    return listed(request[name], name)


def _reply(row: Mapping[str, Any], is_open: bool) -> list[Any]:
    """The reply beside a row's messages. Unless it is a response, it counts only if they await one."""
    held = {name: row[name] for name in ("choices", "candidates") if isinstance(row.get(name), list)}
    held |= {"output": row["output"]} if any(map(is_message, items_in(row.get("output")))) else {}
    others = (cell for name in _REPLIES if (cell := row.get(name)) and isinstance(cell, str | list | dict))
    other = next(others, None) if is_open else None
    given = first(row, "response", "response_body") or held or other
    body, items = _body(given), items_in(decoded(given))
    if body.get("error") or isinstance(first(body, "status", "status_code"), int):
        return bodies.answered(body)  # A call that failed has no reply.
    if found := bodies.answered(body) or (list(items) if any(map(is_message, items)) else []):
        return found
    is_text = isinstance(given, str) and given.strip() and not body
    return [{"role": "assistant", "content": given}] if is_text else bodies.as_said("assistant", given)


def _task(row: Mapping[str, Any]) -> str | None:
    """Only evolution reads a task's id, so one that cannot be used does not cost the row."""
    try:
        return id_of(row.get("task_id"))
    except InputError:
        return None


def _request(row: Mapping[str, Any]) -> Mapping[str, Any]:
    if any(name in row for name in LISTS):
        return row
    return next((body for name in _BODIES if (body := _body(row.get(name)))), row)


def _body(given: Any) -> Mapping[str, Any]:
    """Logs of HTTP traffic put the body beside the status and the headers."""
    outer = mapping(decoded(given))
    return mapping(decoded(outer.get("body"))) or outer
