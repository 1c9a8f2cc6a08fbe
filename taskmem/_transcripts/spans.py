"""Reads OTLP's spans and logs, Langfuse's observations and LangSmith's runs as one kind of span."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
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
_KIND_NAMES = ("openinference.span.kind", "gen_ai.operation.name", "traceloop.span.kind", "ai.operationId")
_OF_A_MODEL = ("gen_ai.prompt", "gen_ai.input.messages", "llm.input_messages", "gcp.vertex.agent.llm_request")
_OTLP = ("resource_spans", "batches", "resource_logs")
_SCOPES = ("scope_spans", "instrumentation_library_spans", "scope_logs")
_DEPTH = 100


@dataclass
class Span:
    """One piece of work in a trace, or what one record says of it. Without an id it is the trace itself."""

    trace: str
    id: str = ""
    parent: str = ""
    start: float = 0.0
    name: str = ""
    stated: str = ""
    """The kind that its format gives it."""
    input: Any = None
    output: Any = None
    error: str = ""
    attributes: dict[str, Any] = field(default_factory=dict)
    events: list[dict[str, Any]] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)
    """What else an option may name."""

    @property
    def kind(self) -> str:
        """One of model, tool, agent and other."""
        stated = (self.stated, *(word(self.attributes, name) for name in _KIND_NAMES))
        if kind := next((_KINDS[name.lower()] for name in stated if name.lower() in _KINDS), None):
            return kind
        if first(self.attributes, "gen_ai.tool.name", "tool.name"):
            return "tool"
        spoke = any(word(event, "event.name").startswith("gen_ai.") for event in self.events)
        return "model" if spoke or any(name.startswith(_OF_A_MODEL) for name in self.attributes) else "other"

    def add(self, other: "Span") -> None:
        """Take in another record of the same span."""
        for name in ("parent", "start", "name", "stated", "input", "output", "error"):
            setattr(self, name, getattr(other, name) or getattr(self, name))
        self.attributes.update(other.attributes)
        self.fields.update(other.fields)
        self.events += other.events
        self.scores += other.scores


def spans_in(row: Mapping[str, Any]) -> list[Span] | None:
    """The spans in a row that has headings for keys; None if it is of no tracing format."""
    if "run_type" in row and "inputs" in row:
        return list(_langsmith(row))
    if any(isinstance(row.get(name), list) for name in (*_OTLP, *_SCOPES)):
        resources = first(row, *_OTLP)
        return [span for one in ([row] if resources is None else items_in(resources)) for span in _otlp(one)]
    if isinstance(row.get("trace"), dict) and not headed(row["trace"]).keys().isdisjoint(("batches", *_OTLP)):
        return spans_in(headed(row["trace"]))
    if "messages" in row or "traj" in row:
        return None
    if (owner := word(row, "trace_id") or word(row, "run_id")) and (score := score_in(row)):
        return [Span(owner, scores=[score])]
    if word(row, "trace_id") and "start_time" in row and "type" in row:
        return [_observation(row)]
    trace = {**row, **headed(mapping(row.get("trace")))}
    nested = "observations" in row and ("timestamp" in trace or "trace" in row)
    if word(trace, "id") and (
        nested or ("timestamp" in row and first(row, "html_path", "bookmarked") is not None)
    ):
        return list(_langfuse(trace, row))
    return None


def _otlp(resource: Any) -> Iterator[Span]:
    resource = headed(mapping(resource))
    shared = _attributes(resource.get("resource"))
    for scope in (headed(mapping(scope)) for scope in items_in(first(resource, *_SCOPES))):
        for record in (headed(mapping(one)) for one in items_in(first(scope, "spans", "log_records"))):
            span = Span(word(record, "trace_id"), word(record, "span_id"), word(record, "parent_span_id"))
            span.fields = shared.copy()
            if "log_records" in scope:
                span.start = time_of(first(record, "time_unix_nano", "observed_time_unix_nano"))
                _add_event(
                    span,
                    word(record, "event_name"),
                    {**_attributes(record), **mapping(_value(record.get("body")))},
                )
            else:
                span.start, span.name = time_of(record.get("start_time_unix_nano")), word(record, "name")
                span.attributes, status = _attributes(record), mapping(record.get("status"))
                if status.get("code") in (2, "2", "STATUS_CODE_ERROR") or "error.type" in span.attributes:
                    span.error = word(status, "message") or word(span.attributes, "error.type") or "[failed]"
                for event in items_in(record.get("events")):
                    _add_event(span, word(event, "name"), _attributes(event))
            if span.trace:
                yield span


def _add_event(span: Span, name: str, fields: dict[str, Any]) -> None:
    """A message is kept as an event. Other events of the conventions carry attributes of their span."""
    name = name or word(fields, "event.name")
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
    pairs = first(mapping(holder), "attributes", "values")
    if isinstance(pairs, dict):
        return dict(pairs)
    return {word(pair, "key"): _value(mapping(pair).get("value"), depth) for pair in items_in(pairs)}


def _value(given: Any, depth: int = _DEPTH) -> Any:
    """OTLP's `AnyValue` as the value that it holds."""
    kind, value = next(iter(mapping(given).items()), ("", None))
    if kind.startswith("array") and depth:
        return [_value(one, depth - 1) for one in items_in(mapping(value).get("values"))]
    return _attributes(value, depth - 1) if kind.startswith("kvlist") and depth else value


def _langfuse(trace: Mapping[str, Any], row: Mapping[str, Any]) -> Iterator[Span]:
    whole = Span(trace["id"], input=trace.get("input"), output=trace.get("output"), fields=_light(trace))
    listed = (score_in(headed(mapping(one))) for one in items_in(decoded(trace.get("scores"))))
    whole.scores = [score for score in listed if score]
    for name, value in trace.items():  # The table's export has a column of values for each score.
        if name not in ("tags", "scores", "observations", "input", "output"):
            numbers = [one for one in items_in(decoded(value)) if isinstance(one, int | float)]
            whole.scores += [
                Score(name.removesuffix("_numeric").removesuffix("_api"), one) for one in numbers
            ]
    yield whole
    observations = items_in(decoded(row.get("observations"))) or items_in(trace.get("observations"))
    yield from (
        _observation({**headed(one), "trace_id": whole.trace}) for one in observations if mapping(one)
    )


def _observation(row: Mapping[str, Any]) -> Span:
    names = (word(row, name) for name in ("trace_id", "id", "parent_observation_id"))
    span = Span(next(names), next(names), next(names), time_of(row.get("start_time")), word(row, "name"))
    span.stated, span.input, span.output = word(row, "type"), row.get("input"), row.get("output")
    span.error = (word(row, "status_message") or "[failed]") if row.get("level") == "ERROR" else ""
    span.attributes = dict(mapping(decoded(mapping(decoded(row.get("metadata"))).get("attributes"))))
    span.fields = _light(row)
    return span


def _langsmith(root: Mapping[str, Any]) -> Iterator[Span]:
    waiting = [(root, word(root, "trace_id") or word(root, "parent_run_id") or word(root, "id"), "")]
    while waiting:
        run, trace, parent = waiting.pop()
        name = word(run, "id") or word(run, "run_id") or f"{parent}/{len(waiting)}"
        span = Span(trace or name, name, word(run, "parent_run_id") or parent, time_of(run.get("start_time")))
        span.name, span.stated, span.error = word(run, "name"), word(run, "run_type"), word(run, "error")
        span.input, span.output = run.get("inputs"), run.get("outputs")
        span.fields = {**mapping(decoded(run.get("extra"))), **_light(run)}
        listed = (score_in(headed(mapping(one))) for one in items_in(first(run, "feedback", "feedbacks")))
        span.scores = [score for score in listed if score] or [
            Score(key, value, " ".join(str(said) for said in items_in(stats.get("comments")) if said))
            for key, stats in mapping(decoded(run.get("feedback_stats"))).items()
            for value in (
                [stats["avg"]]
                if mapping(stats).get("avg") is not None
                else mapping(mapping(stats).get("values"))
            )
        ]
        yield span
        waiting += [(headed(mapping(child)), span.trace, name) for child in items_in(run.get("child_runs"))]


def _light(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in ("observations", "child_runs", "trace")}
