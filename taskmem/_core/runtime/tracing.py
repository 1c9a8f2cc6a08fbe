"""OpenTelemetry spans by the GenAI conventions, for a host that has set up a tracer.

OpenTelemetry is never imported here: a program that has not imported it has no tracer.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_NAMES = {
    "episode": "gen_ai.conversation.id",
    "records": "gen_ai.memory.record.count",
    "model": "gen_ai.request.model",
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "score": "gen_ai.evaluation.score.value",
    "label": "gen_ai.evaluation.score.label",
}


class Span:
    """Sets the attributes of an OpenTelemetry span. Without a tracer it does nothing."""

    def __init__(self, span: Any = None) -> None:
        self._span = span

    def note(self, **values: str | float | Sequence[str] | None) -> None:
        """Set attributes on the span, under their OpenTelemetry GenAI names or else as `taskmem.NAME`."""
        if self._span:
            given = ((name, value) for name, value in values.items() if value is not None)
            self._span.set_attributes({_NAMES.get(name, f"taskmem.{name}"): value for name, value in given})

    def recalled(self, query: Callable[[], str], items: Sequence[Any]) -> None:
        """Record on the span the ids of the rules and notes that were given as advice.

        Their texts and the query are added only if OpenTelemetry's content capture is on.
        """
        self.note(records=len(items), ids=[item.id for item in items])
        if self._span and os.environ.get(_CAPTURE, "").lower() in ("true", "span_only", "span_and_event"):
            records = json.dumps(
                [{"id": item.id, "content": item.text} for item in items], ensure_ascii=False
            )
            self._span.set_attributes({"gen_ai.memory.query.text": query(), "gen_ai.memory.records": records})

    def judged(self, verdict: Any) -> None:
        if verdict is not None:
            self.note(score=verdict.score, label={True: "pass", False: "fail"}.get(verdict.correctness))


_NO_SPAN = Span()


@contextmanager
def traced(operation: str, **values: str | None) -> Iterator[Span]:
    """Open an OpenTelemetry span for a `with` block. Of an error it records only the type, for privacy."""
    trace = sys.modules.get("opentelemetry.trace")
    # Another thread may be half way through importing it.
    provider = trace.get_tracer_provider() if trace and hasattr(trace, "use_span") else None
    if trace is None or provider is None or isinstance(provider, trace.ProxyTracerProvider):
        yield _NO_SPAN
        return
    with provider.get_tracer("taskmem").start_as_current_span(
        operation,
        attributes={"gen_ai.operation.name": operation},
        record_exception=False,
        set_status_on_exception=False,
    ) as current:
        span = Span(current if current.is_recording() else None)
        span.note(**values)
        try:
            yield span
        except BaseException as error:  # A timeout arrives as a cancellation.
            current.set_attribute("error.type", type(error).__name__)
            current.set_status(trace.Status(trace.StatusCode.ERROR))
            raise
