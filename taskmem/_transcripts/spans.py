"""Reads OpenTelemetry's spans and logs, Langfuse's observations and LangSmith's runs as one kind of span.

The first half of the file finds the spans in a file's records. `sent`, `returned` and `tool_use` then read
what a span says went to a model or a tool, and what came back.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.parse import call_in, first, is_result, items_in, parse, role_of, text_of, typed
from taskmem._core.model.messages import StateMessage, ToolCall, ToolMessage, render
from taskmem._transcripts.fields import decoded, headed, mapping, time_of, word
from taskmem._transcripts.grades import Score, score_in
from taskmem._transcripts.messages import answered, as_message, asked, messages_of, opened

_KINDS = {
    **dict.fromkeys(("llm", "generation", "chat", "chat_model", "text_completion", "completion"), "model"),
    **dict.fromkeys(("generate_content", "ai.generatetext.dogenerate", "ai.streamtext.dostream"), "model"),
    **dict.fromkeys(("tool", "execute_tool", "ai.toolcall"), "tool"),
    **dict.fromkeys(("agent", "invoke_agent"), "agent"),
    **dict.fromkeys(("chain", "embedding", "embeddings", "retriever", "guardrail", "evaluator"), "other"),
}
_KIND_NAMES = (
    *("run_type", "type", "span_kind", "openinference.span.kind"),
    *("gen_ai.operation.name", "traceloop.span.kind", "ai.operationId"),
)
_OF_A_MODEL = ("gen_ai.prompt", "gen_ai.input.messages", "llm.input_messages", "gcp.vertex.agent.llm_request")
# A span's fields as OTLP, the SDKs' exporters, Jaeger, Zipkin, Phoenix, Langfuse and LangSmith name them.
_LOG_TIMES = ("time_unix_nano", "observed_time_unix_nano")
_STARTS = ("start_time_unix_nano", "start_time", "start_timestamp", *_LOG_TIMES)
_PARENTS = ("parent_span_id", "parent_id", "parent_observation_id", "parent_run_id")
_ATTRIBUTES = ("attributes", "span_attributes", "tags", "fields", "values")
_EVENTS = ("events", "span_events", "logs")
_CHILDREN = ("child_runs", "observations", "child_spans", "children", "spans")
_FAILED = ("2", "ERROR", "STATUS_CODE_ERROR")
_REASONS = ("error", "message", "description", "status_message", "otel.status_description", "error.type")
_INPUTS = (
    *("inputs", "input", "gen_ai.input.messages", "input.value", "gcp.vertex.agent.llm_request"),
    *("ai.prompt.messages", "gen_ai.prompt", "langfuse.observation.input", "traceloop.entity.input"),
    "llm.prompts",
)
_OUTPUTS = (
    *("outputs", "output", "gen_ai.output.messages", "output.value", "gcp.vertex.agent.llm_response"),
    *("gen_ai.completion", "langfuse.observation.output", "traceloop.entity.output"),
)
_ARGUMENTS = ("gen_ai.tool.call.arguments", "gcp.vertex.agent.tool_call_args", "ai.toolCall.args")
_RESULTS = ("gen_ai.tool.call.result", "gcp.vertex.agent.tool_response", "ai.toolCall.result")
_WRAPPERS = ("message", "message_content", "tool_call")
_DEPTH = 50


@dataclass
class Span:
    """One piece of work in a trace, such as a model call. A span without an id stands for the trace."""

    trace: str
    id: str = ""
    parent: str = ""
    start: float = 0.0
    error: str = ""
    attributes: dict[str, Any] = field(default_factory=dict)
    """Its attributes, and the other fields of its record, such as `name` and `input`."""
    events: list[dict[str, Any]] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)

    @cached_property
    def kind(self) -> str:
        """Whether this span is a "model" call, a "tool" call, an "agent" or "other".

        The value is cached, so read it only after the last `add`.
        """
        stated = (word(self.attributes, name) for name in _KIND_NAMES)
        if kind := next((_KINDS[name.lower()] for name in stated if name.lower() in _KINDS), None):
            return kind
        if first(self.attributes, "gen_ai.tool.name", "tool.name"):
            return "tool"
        spoke = any(word(event, "event.name").startswith("gen_ai.") for event in self.events)
        return "model" if spoke or any(name.startswith(_OF_A_MODEL) for name in self.attributes) else "other"

    def add(self, other: "Span") -> None:
        """Merge in another record of the same span, such as a log line or a score."""
        self.parent, self.start = other.parent or self.parent, other.start or self.start
        self.error = other.error or self.error
        self.attributes.update(other.attributes)
        self.events += other.events
        self.scores += other.scores


def spans_in(row: Mapping[str, Any]) -> list[Span]:
    """Return the spans in a row that is a span, a trace or a score, or else `[]`.

    The row's keys must be in snake case, as `headed` returns them.
    """
    if not row.keys().isdisjoint(("messages", "traj", "role")):
        return []
    trace = _context(row, "trace_id")
    is_span = "start_time" in row and "type" in row
    is_span |= bool(_context(row, "span_id")) and first(row, *_STARTS, *_ATTRIBUTES) is not None
    is_span |= "id" in row and isinstance(first(row, "attributes", "tags"), dict)  # Zipkin.
    if (trace and is_span) or ("run_type" in row and "inputs" in row):
        return list(_tree(row, trace or word(row, "parent_run_id") or word(row, "id") or word(row, "run_id")))
    if (owner := trace or word(row, "run_id")) and (score := score_in(row)):
        return [Span(owner, scores=[score])]
    whole = {**row, **headed(row.get("trace"))}
    nested = "observations" in row and ("timestamp" in whole or "trace" in row)
    is_langfuse = nested or ("timestamp" in row and first(row, "html_path", "bookmarked") is not None)
    return list(_langfuse(whole, row)) if is_langfuse and word(whole, "id") else []


def spans_within(value: Any, depth: int = 8) -> Iterator[Span]:
    """Yield the spans at any depth of an envelope such as OTLP's, with their resource's attributes."""
    if isinstance(value, dict) and (spans := spans_in(headed(value))):
        yield from spans
    elif isinstance(value, dict | list) and depth:
        shared = _attributes(mapping(value).get("resource"))
        for inner in value.values() if isinstance(value, dict) else value:
            for span in spans_within(inner, depth - 1):
                span.attributes = shared | span.attributes
                yield span


def _context(row: Mapping[str, Any], name: str) -> str:
    context = headed(first(row, "context", "span_context"))
    return word(row, name) or word(row, f"context.{name}") or word(context, name)


def _tree(root: Mapping[str, Any], trace: str) -> Iterator[Span]:
    """Yield the span of a row, and the spans that are nested in it."""
    waiting = [(root, "")]
    while waiting:
        row, parent = waiting.pop()
        span = _span(row, trace or "trace")
        span.id, span.parent = span.id or f"{parent}/{len(waiting)}", span.parent or parent
        yield span
        waiting += [(headed(one), span.id) for one in items_in(first(row, *_CHILDREN)) if mapping(one)]


def _span(row: Mapping[str, Any], trace: str) -> Span:
    start = first(row, *_STARTS, "timestamp")
    if isinstance(start, list):  # JavaScript's seconds and nanoseconds.
        start = sum(time_of(part) * unit for part, unit in zip(start, (1, 1e-9), strict=False))
    link = next(iter(items_in(row.get("references"))), first(row, "parent_span_context", "parent"))
    name = _context(row, "span_id") or word(row, "id") or word(row, "run_id")
    parent = str(first(row, *_PARENTS) or word(headed(link), "span_id"))
    span = Span(trace, name, parent, time_of(start), scores=_scores(row))
    # Phoenix's tables have a column for each attribute, and Langfuse keeps them in its metadata.
    columns = {name.removeprefix("attributes."): row[name] for name in row if name.startswith("attributes.")}
    attributes = dict(_dotted({**columns, **_attributes(decoded(row.get("metadata"))), **_attributes(row)}))
    if first(row, *_LOG_TIMES, "body") is not None:
        _add_event(span, {**row, "attributes": {**attributes, **mapping(_value(row.get("body")))}})
        return span
    span.attributes = {**mapping(decoded(row.get("extra"))), **attributes, **_own_fields(row)}
    for event in items_in(decoded(first(row, *_EVENTS))):
        _add_event(span, headed(event))
    status = {**span.attributes, **headed(row.get("status"))}
    code = first(status, "code", "status_code", "otel.status_code", "level")
    if str(code).upper() in _FAILED or status.get("error") or status.get("error.type"):
        span.error = next(filter(None, (word(status, name) for name in _REASONS)), "[failed]")
    return span


def _add_event(span: Span, event: Mapping[str, Any]) -> None:
    """Record an OpenTelemetry `gen_ai.*` event on its span, as a score, a message or more attributes."""
    fields = _attributes(event)
    name = word(event, "event_name") or word(event, "name") or str(first(fields, "event.name", "event"))
    if name == "gen_ai.evaluation.result":
        value = first(fields, "gen_ai.evaluation.score.value", "gen_ai.evaluation.score.label")
        about = (word(fields, f"gen_ai.evaluation.{part}") for part in ("name", "explanation"))
        span.scores.append(Score(next(about), value, next(about)))
    elif name.startswith("gen_ai.") and name.endswith((".message", ".choice")):
        content = mapping(decoded(fields.get("gen_ai.event.content")))
        span.events.append({**content, **fields, "event.name": name})
    elif name.startswith("gen_ai."):
        span.attributes.update(fields)


def _attributes(holder: Any, depth: int = _DEPTH) -> dict[str, Any]:
    """Return a record's attributes, which it may hold as an object or as a list of keys with values."""
    pairs = decoded(first(mapping(holder), *_ATTRIBUTES))
    listed = (pair for pair in items_in(pairs) if word(pair, "key"))
    return {**mapping(pairs), **{pair["key"]: _value(pair.get("value"), depth) for pair in listed}}


def _value(given: Any, depth: int = _DEPTH) -> Any:
    """Unwrap OTLP's `AnyValue`, such as `{"stringValue": "a"}`. Return any other value as it is."""
    kind, value = next(iter(mapping(given).items()), ("", None))
    if not kind.lower().endswith("value") or not depth:
        return given
    if kind.startswith("array"):
        return [_value(one, depth - 1) for one in items_in(mapping(value).get("values"))]
    return _attributes(value, depth - 1) if kind.startswith("kvlist") else value


def _dotted(attributes: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield nested attributes under dotted names. OpenInference's lists get numbers, as in `llm.x.0`."""
    for name, value in attributes.items():
        numbered = (path := prefix + name).startswith("llm.") and isinstance(value, list | dict)
        if value is not None and not numbered:
            yield path, value
        if (numbered or isinstance(value, dict)) and path.count(".") < 12:
            yield from _dotted(mapping(value) or {str(n): one for n, one in enumerate(value)}, f"{path}.")


def _scores(row: Mapping[str, Any]) -> list[Score]:
    """Return the scores that a row lists, or else those in LangSmith's summary of its feedback."""
    listed = items_in(decoded(first(row, "scores", "feedback", "feedbacks")))
    summaries = {key: mapping(one) for key, one in mapping(decoded(row.get("feedback_stats"))).items()}
    return [score for one in listed if (score := score_in(headed(one)))] or [
        Score(key, value, " ".join(str(said) for said in items_in(stats.get("comments")) if said))
        for key, stats in summaries.items()
        for value in (mapping(stats.get("values")) if stats.get("avg") is None else [stats["avg"]])
    ]


def _langfuse(trace: Mapping[str, Any], row: Mapping[str, Any]) -> Iterator[Span]:
    whole = Span(trace["id"], attributes=_own_fields(trace), scores=_scores(trace))
    for name, value in trace.items():  # The table's export has a column of values for each score.
        if name not in ("tags", "scores", "observations", "input", "output"):
            numbers = [one for one in items_in(decoded(value)) if isinstance(one, int | float)]
            whole.scores += [Score(name.removesuffix("_numeric").removesuffix("_api"), n) for n in numbers]
    yield whole
    observations = items_in(decoded(row.get("observations"))) or items_in(trace.get("observations"))
    yield from (span for one in observations if mapping(one) for span in _tree(headed(one), whole.trace))


def _own_fields(row: Mapping[str, Any]) -> dict[str, Any]:
    held = (*_CHILDREN, *_EVENTS, "attributes", "trace")
    return {name: value for name, value in row.items() if name not in held and value not in (None, "")}


def sent(span: Span) -> list[StateMessage]:
    """Return the messages that a span took in, with its system prompt."""
    events = [_spoken(event) for event in _events(span) if event["event.name"] != "gen_ai.choice"]
    spelled = [*(_unflattened(span, name) for name in ("llm.input_messages", "gen_ai.prompt")), events]
    messages = _messages(span, "user", _INPUTS, spelled)
    system = decoded(span.attributes.get("gen_ai.system_instructions"))
    system = system or word(decoded(first(span.attributes, *_OUTPUTS)), "instructions")
    told = parse([{"role": "system", "content": system}]) if system and messages else []
    return messages if messages and messages[0].role == "system" else [*told, *messages]


def returned(span: Span) -> list[StateMessage]:
    """Return the messages that a span gave back."""
    events = [_spoken(event) for event in _events(span) if event["event.name"] == "gen_ai.choice"]
    spelled = [_unflattened(span, name) for name in ("llm.output_messages", "gen_ai.completion")]
    text, calls = (span.attributes.get(f"ai.response.{name}") for name in ("text", "toolCalls"))
    own = [{"role": "assistant", "content": text, "tool_calls": decoded(calls)}] if text or calls else []
    return _messages(span, "assistant", _OUTPUTS, [*spelled, events[:1], own])


def tool_use(span: Span) -> tuple[ToolCall, ToolMessage]:
    """Return the call and the result that a tool's span records."""
    named = span.attributes
    name = first(named, "gen_ai.tool.name", "tool.name", "ai.toolCall.name", "name", "operation_name")
    call_id = str(first(named, "gen_ai.tool.call.id", "tool_call.id", "tool.id", "ai.toolCall.id") or "")
    # Strands records both as the span's events.
    said = {event["event.name"]: first(event, "content", "message") for event in span.events}
    arguments = first(named | said, *_ARGUMENTS, "tool_arguments", *_INPUTS, "gen_ai.tool.message")
    output = first(named | said, *_RESULTS, "tool_response", *_OUTPUTS, "gen_ai.choice")
    if mapping(decoded(output)).keys() == {"output"}:  # LangSmith wraps what is no object.
        output = decoded(output)["output"]
    message = mapping(decoded(output))
    result = ToolMessage(text_of(output), call_id, is_error=message.get("isError") is True or None)
    with suppress(InputError):  # The output may be a tool's whole message, or any data with a `role`.
        if role_of(message) == "tool" and isinstance(whole := parse([message])[0], ToolMessage):
            result = whole
    if span.error:
        result = replace(result, content=result.content or span.error, is_error=True)
    return call_in({"name": str(name or "tool"), "arguments": arguments, "id": result.tool_call_id}), result


def _messages(
    span: Span, role: str, raw_names: tuple[str, ...], spelled: list[list[Any]]
) -> list[StateMessage]:
    """Return a trace span's input messages if `role` is "user", and otherwise its output messages.

    Try the attributes `raw_names` as API bodies, then the message lists in `spelled`, then those attributes
    as plain text. After a broken source, plain text is not tried, and finding nothing raises InputError.
    """
    raw = [value for name in raw_names if (value := span.attributes.get(name))]
    faults: list[InputError] = []

    def in_body(value: Any) -> list[Any]:
        return [] if isinstance(opened(value), str) else (asked if role == "user" else answered)(value)

    def as_text(value: Any) -> list[Any]:
        return [] if faults else as_message(role, value)

    forms: Any = ((in_body, raw), (list, spelled), (as_text, raw))
    for find, value in ((find, value) for find, given in forms for value in given):
        try:
            messages = messages_of([mended for item in find(value) for mended in _mended(item)])
            if any(map(render, messages)):
                return messages
        except InputError as error:
            faults.append(error)
    if faults:
        raise faults[0]
    return []


def _mended(item: Any) -> Iterator[Any]:
    """Yield a span's message, moving tool calls that were logged as its content to `tool_calls`.

    Yield nothing for a tool's definition that was logged as a message.
    """
    content = mapping(item).get("content")
    if word(item, "role") == "tool" and word(content, "type") == "function" and "tool_call_id" not in item:
        return
    listed = items_in(decoded(content))
    are_calls = listed and all(word(one, "type") == "function" and "id" in one for one in listed)
    yield {"role": "assistant", "tool_calls": listed} if are_calls else item


def _unflattened(span: Span, prefix: str) -> list[Any]:
    """Rebuild the messages that a span spells out in attributes such as `PREFIX.0.tool_calls.1.name`."""
    tree: dict[str, Any] = {}
    for key, value in span.attributes.items():
        if key.startswith(f"{prefix}."):
            names = [name for name in key[len(prefix) + 1 :].split(".", 12) if name not in _WRAPPERS]
            node = tree
            for name in names[:-1]:
                node = inner if isinstance(inner := node.setdefault(name, {}), dict) else {}
            node[names[-1] if names else ""] = value
    role = "user" if prefix.endswith(("prompt", "input_messages")) else "assistant"
    items = [{"role": role, **mapping(item)} for item in items_in(_with_lists(tree))]
    for item in items:
        if tool := item.get("function_call_name"):
            item["function_call"] = {"name": tool, "arguments": item.get("function_call_arguments_json")}
        parts = items_in(decoded(item.get("content")))
        if item["role"] != "tool" and parts and all(word(part, "type") for part in parts):
            item["content"] = parts
    return items


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and all(name.isascii() and name.isdigit() and len(name) < 9 for name in node):
        return [_with_lists(node[name]) for name in sorted(node, key=int)]
    return {name: _with_lists(inner) for name, inner in node.items()}


def _events(span: Span) -> list[Mapping[str, Any]]:
    listed = span.events or items_in(decoded(span.attributes.get("events")))
    return [event for event in listed if word(event, "event.name")]


def _spoken(event: Mapping[str, Any]) -> dict[str, Any]:
    """Return the message in an event such as `gen_ai.user.message`."""
    role = event["event.name"].removeprefix("gen_ai.").removesuffix(".message").replace("choice", "assistant")
    body = mapping(decoded(event.get("message"))) or event
    content = decoded(given := first(body, "content", "message"))
    is_parts = role != "tool" or any(is_result(typed(part)[0]) for part in items_in(content))
    said = content if is_parts and isinstance(content, list) else given
    turn = {"role": role, "content": said, "tool_calls": decoded(body.get("tool_calls"))}
    return {**turn, "tool_call_id": body.get("id")} if role == "tool" else turn
