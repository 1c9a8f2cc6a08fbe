"""Reads OpenTelemetry's spans and logs, Langfuse's observations and LangSmith's runs as one kind of span."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from taskmem._core.history.values import first, items_in
from taskmem._transcripts.fields import decoded, headed, mapping, time_of, word
from taskmem._transcripts.grades import Score, score_in

_KINDS = {
    **dict.fromkeys(
        ("llm", "generation", "chat", "chat_model", "text_completion", "generate_content"), "model"
    ),
    **dict.fromkeys(("completion", "ai.generatetext.dogenerate", "ai.streamtext.dostream"), "model"),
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
_DEPTH = 50


@dataclass
class Span:
    """One piece of work in a trace, or what one record says of it. Without an id it is the trace itself."""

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
        """One of model, tool, agent and other. Ask only once all of its records are in."""
        stated = (word(self.attributes, name) for name in _KIND_NAMES)
        if kind := next((_KINDS[name.lower()] for name in stated if name.lower() in _KINDS), None):
            return kind
        if first(self.attributes, "gen_ai.tool.name", "tool.name"):
            return "tool"
        spoke = any(word(event, "event.name").startswith("gen_ai.") for event in self.events)
        return "model" if spoke or any(name.startswith(_OF_A_MODEL) for name in self.attributes) else "other"

    def add(self, other: "Span") -> None:
        """Take in another record of the same span."""
        self.parent, self.start = other.parent or self.parent, other.start or self.start
        self.error = other.error or self.error
        self.attributes.update(other.attributes)
        self.events += other.events
        self.scores += other.scores


def spans_in(row: Mapping[str, Any]) -> list[Span]:
    """The spans of a row, with headings for keys, that is itself a span, a trace or a score."""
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
    whole = {**row, **headed(mapping(row.get("trace")))}
    nested = "observations" in row and ("timestamp" in whole or "trace" in row)
    is_langfuse = nested or ("timestamp" in row and first(row, "html_path", "bookmarked") is not None)
    return list(_langfuse(whole, row)) if is_langfuse and word(whole, "id") else []


def spans_within(value: Any, depth: int = 8) -> Iterator[Span]:
    """The spans anywhere in an envelope, such as OTLP's or Jaeger's, with their resource's attributes."""
    if isinstance(value, dict) and (spans := spans_in(headed(value))):
        yield from spans
    elif isinstance(value, dict | list) and depth:
        shared = _attributes(mapping(value).get("resource"))
        for inner in value.values() if isinstance(value, dict) else value:
            for span in spans_within(inner, depth - 1):
                span.attributes = shared | span.attributes
                yield span


def _context(row: Mapping[str, Any], name: str) -> str:
    context = headed(mapping(first(row, "context", "span_context")))
    return word(row, name) or word(row, f"context.{name}") or word(context, name)


def _tree(root: Mapping[str, Any], trace: str) -> Iterator[Span]:
    """A span and those that are nested in it."""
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
    parent = str(first(row, *_PARENTS) or word(headed(mapping(link)), "span_id"))
    span = Span(trace, name, parent, time_of(start), scores=_scores(row))
    # Phoenix's tables have a column for each attribute, and Langfuse keeps them in its metadata.
    columns = {name.removeprefix("attributes."): row[name] for name in row if name.startswith("attributes.")}
    attributes = dict(_dotted({**columns, **_attributes(decoded(row.get("metadata"))), **_attributes(row)}))
    if first(row, *_LOG_TIMES, "body") is not None:
        _add_event(span, {**row, "attributes": {**attributes, **mapping(_value(row.get("body")))}})
        return span
    span.attributes = {**mapping(decoded(row.get("extra"))), **attributes, **_own_fields(row)}
    for event in items_in(decoded(first(row, *_EVENTS))):
        _add_event(span, headed(mapping(event)))
    status = {**span.attributes, **headed(mapping(row.get("status")))}
    code = first(status, "code", "status_code", "otel.status_code", "level")
    if str(code).upper() in _FAILED or status.get("error") or status.get("error.type"):
        span.error = next(filter(None, (word(status, name) for name in _REASONS)), "[failed]")
    return span


def _add_event(span: Span, event: Mapping[str, Any]) -> None:
    """A message is kept as an event. Other events of the conventions carry attributes of their span."""
    fields = _attributes(event)
    name = word(event, "event_name") or word(event, "name") or str(first(fields, "event.name", "event"))
    if name == "gen_ai.evaluation.result":
        value = first(fields, "gen_ai.evaluation.score.value", "gen_ai.evaluation.score.label")
        about = (word(fields, f"gen_ai.evaluation.{part}") for part in ("name", "explanation"))
        span.scores.append(Score(next(about), value, next(about)))
    elif name.startswith("gen_ai.") and name.endswith((".message", ".choice")):
        span.events.append(
            {**mapping(decoded(fields.get("gen_ai.event.content"))), **fields, "event.name": name}
        )
    elif name.startswith("gen_ai."):
        span.attributes.update(fields)


def _attributes(holder: Any, depth: int = _DEPTH) -> dict[str, Any]:
    """Attributes from an object, or from a list of keys with values."""
    pairs = decoded(first(mapping(holder), *_ATTRIBUTES))
    listed = (pair for pair in items_in(pairs) if word(pair, "key"))
    return {**mapping(pairs), **{pair["key"]: _value(pair.get("value"), depth) for pair in listed}}


def _value(given: Any, depth: int = _DEPTH) -> Any:
    """OTLP's `AnyValue` as the value that it holds. Any other value stays as it is."""
    kind, value = next(iter(mapping(given).items()), ("", None))
    if not kind.lower().endswith("value") or not depth:
        return given
    if kind.startswith("array"):
        return [_value(one, depth - 1) for one in items_in(mapping(value).get("values"))]
    return _attributes(value, depth - 1) if kind.startswith("kvlist") else value


def _dotted(attributes: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Attributes that a viewer has nested, under their dotted names. OpenInference numbers its messages."""
    for name, value in attributes.items():
        numbered = (path := prefix + name).startswith("llm.") and isinstance(value, list | dict)
        if value is not None and not numbered:
            yield path, value
        if (numbered or isinstance(value, dict)) and path.count(".") < 12:
            yield from _dotted(mapping(value) or {str(n): one for n, one in enumerate(value)}, f"{path}.")


def _scores(row: Mapping[str, Any]) -> list[Score]:
    """The scores that a row lists, or else LangSmith's summary of its feedback."""
    listed = items_in(decoded(first(row, "scores", "feedback", "feedbacks")))
    summaries = {key: mapping(one) for key, one in mapping(decoded(row.get("feedback_stats"))).items()}
    return [score for one in listed if (score := score_in(headed(mapping(one))))] or [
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
