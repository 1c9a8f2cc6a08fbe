"""Joins the spans of a trace into one run.

Each model call repeats the conversation so far, so calls that follow on from each other form a thread. The
run is the threads that did the work. Side calls, such as a guardrail's or a subagent's, are left out.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile

from taskmem._core.errors import InputError
from taskmem._core.history.parse import as_list, first
from taskmem._core.model.messages import AssistantMessage, StateMessage, ToolMessage, calls_of, pair_results
from taskmem._transcripts import results
from taskmem._transcripts.fields import word
from taskmem._transcripts.finish import finished
from taskmem._transcripts.found import Options, Run, Skipped
from taskmem._transcripts.spans import Span, returned, sent, tool_use

_NO_TEXT = (
    "the trace records no messages. Turn on their capture where it is made, as with "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT, or export it with inputs and outputs."
)
_OPEN_THREADS = 200
"""How many of the latest threads a call may continue. The limit keeps the work linear."""
_DEPTH = 100
_Exchange = tuple[list[StateMessage], list[StateMessage]]
_SIDE_CALLS = "model calls beside the conversation, such as a guardrail's or a subagent's, are left out."


@dataclass(eq=False)
class _Thread:
    """A conversation with a model, pieced together from the calls that continue each other."""

    messages: list[StateMessage] = field(default_factory=list)
    last_call: int = 0
    last_input: Sequence[tuple[str, ...]] = ()
    reply_at: int = 0
    """Where in the messages the reply to the last input begins."""

    def began(self, marks: Sequence[tuple[str, ...]]) -> bool:
        """Return whether a model call's input starts with all the input of this conversation's last call.

        `marks` has the role, text and tool calls of each message in the new input.
        """
        return marks[: len(self.last_input)] == self.last_input

    @property
    def acted(self) -> bool:
        return any(map(calls_of, self.messages))


def read(name: str, spans: Mapping[str, Span], options: Options) -> Iterator[Run | Skipped]:
    """Yield the run that a trace records, or a `Skipped` if the trace has no model call."""
    ordered = sorted(spans.values(), key=lambda span: (bool(span.id), span.start))
    above = {span.id: _ancestors(span, spans) for span in ordered}
    own = [span for span in ordered if "tool" not in above[span.id]]
    tools, models, agents = ([one for one in own if one.kind == kind] for kind in ("tool", "model", "agent"))
    # The outermost spans hold the request and the final answer.
    outer = [span for span in own if not above[span.id] and span.kind in ("agent", "other")] + agents[:1]
    threads = _threads(_exchanges(models, above))
    asked, answer = _ends(outer)
    kept = _working(threads, answer)
    asked = asked or list(takewhile(lambda m: m.role != "assistant", threads[0].messages if threads else ()))
    if asked and (not kept or (tools and not any(thread.acted for thread in kept))):
        # No model call shows the tools' use, so the run is told from the request, the tools and the answer.
        used: list[StateMessage] = []
        for call, result in map(tool_use, tools):
            used += [AssistantMessage("", (call,)), *[result] * bool(result.content)]
        messages = [*asked, *used, *(answer or (kept[-1].messages[-1:] if kept else []))]
    elif kept:
        later = (message for thread in kept[1:] for message in thread.messages if message.role != "system")
        messages = _with_results([*kept[0].messages, *later], tools)
    elif models or tools:
        raise InputError(_NO_TEXT)
    else:
        yield Skipped("the trace has no model call.", bad=False)
        return
    aside = len(kept) < len(threads) or len(models) < sum(span.kind == "model" for span in ordered)
    row = {key: value for span in reversed(ordered) for key, value in span.attributes.items() if value}
    scores = [score for span in ordered for score in span.scores]
    yield finished(Run(as_list(messages), name, notes=[_SIDE_CALLS] * aside), row, options, scores)


def _ancestors(span: Span, spans: Mapping[str, Span]) -> dict[str, Span]:
    """Return a span's nearest ancestor of each kind ("model", "tool", "agent", "other"), keyed by kind."""
    above: dict[str, Span] = {}
    for _ in range(_DEPTH):
        if not span.parent or span.parent not in spans or span.parent == span.id:
            break
        span = spans[span.parent]
        above.setdefault(span.kind, span)
    return above


def _exchanges(models: Sequence[Span], above: Mapping[str, Mapping[str, Span]]) -> Iterator[_Exchange]:
    """Yield the input messages and the reply of each model call. Of nested spans for a call, use the inner.

    `above` maps each span's id to its nearest ancestor of each kind.
    """
    found = [(span, request, returned(span)) for span in models if (request := sent(span))]
    wrappers: set[str] = set()
    for inner in (span.id for span, _, reply in found if reply):
        while "model" in above[inner] and (inner := above[inner]["model"].id) not in wrappers:
            wrappers.add(inner)
    agents = {span.id: _agent(span, above[span.id].get("agent")) for span, *_ in found}
    has_several = len(set(agents.values())) > 1
    for span, request, reply in (exchange for exchange in found if exchange[0].id not in wrappers):
        # Some producers give the whole conversation back, and not just the reply.
        reply = reply[max((at + 1 for at, m in enumerate(reply) if m.role == "user"), default=0) :]
        name = agents[span.id] if has_several else ""
        reply = [replace(m, name=name or m.name) if isinstance(m, AssistantMessage) else m for m in reply]
        yield request, reply


def _agent(span: Span, agent: Span | None) -> str:
    stated = first(agent.attributes, "gen_ai.agent.name", "name", "operation_name") if agent else None
    return word(span.attributes, "gen_ai.agent.name") or str(stated or "")


def _threads(exchanges: Iterator[_Exchange]) -> list[_Thread]:
    threads: list[_Thread] = []
    for number, (request, reply) in enumerate(exchanges):
        marks = [_mark(message) for message in request]
        recent = sorted(threads[:-_OPEN_THREADS:-1], key=lambda one: not one.began(marks))
        going_on = ((one, at) for one in recent if (at := _news_at(one, request, marks)) is not None)
        thread, start = next(going_on, (_Thread(), 0))
        if not thread.messages:
            threads.append(thread)
        thread.messages += [message for message in request[start:] if not start or message.role != "system"]
        thread.last_call, thread.last_input, thread.reply_at = number, marks, len(thread.messages)
        thread.messages += reply
    return threads


def _news_at(
    thread: _Thread, request: Sequence[StateMessage], marks: Sequence[tuple[str, ...]]
) -> int | None:
    """Return where the new messages start in a model call's `request`, or None if it doesn't extend `thread`.

    `thread` is a conversation so far. If the call retries or rewrites the last reply, that reply is removed
    from `thread`. `marks` has the role, text and tool calls of each message in `request`.
    """
    last, known = thread.messages[-1], len(thread.last_input)
    mark, ids = _mark(last), {call.id for call in calls_of(last) if call.id}
    is_extended = thread.began(marks)
    for at in range(known, len(request) - 1) if is_extended else reversed(range(len(request) - 1)):
        if marks[at] == mark or any(call.id in ids for call in calls_of(request[at])):
            return at + 1
    # A retry replaces the reply, and so does a framework that rewrites a reply before it sends it back.
    if is_extended and (known == len(request) or request[known].role == "assistant"):
        del thread.messages[thread.reply_at :]
        return known
    # With a stored conversation, the input is only what is new: the results of the calls before.
    at, new = next(((at, one) for at, one in enumerate(request) if one.role != "system"), (0, None))
    return at if isinstance(new, ToolMessage) and new.tool_call_id in ids else None


def _mark(message: StateMessage) -> tuple[str, ...]:
    """Return a message's role, text and tool calls, to recognise it in a later model call's input."""
    made = (call.name + call.arguments for call in calls_of(message))
    return (message.role, message.content.strip(), *made)


def _ends(outer: Sequence[Span]) -> tuple[list[StateMessage], list[StateMessage]]:
    """Return the request and the final answer that a trace's outermost spans state, if they do."""
    asked: list[StateMessage] = []
    answer: list[StateMessage] = []
    for span in outer:
        with suppress(InputError):  # An application's own input may be anything.
            asked = asked or sent(span)
            answer = answer or [m for m in returned(span) if m.role == "assistant" and m.content][-1:]
    return asked, answer


def _working(threads: Sequence[_Thread], answer: Sequence[StateMessage]) -> list[_Thread]:
    """Return the trace's conversations that used tools or gave the final `answer`, except those of subagents.

    If none qualifies, return the conversation in which the assistant wrote the most.
    """
    final = [thread for thread in threads if answer and _mark(thread.messages[-1]) == _mark(answer[0])][-1:]
    kept: list[_Thread] = []
    for thread in threads:
        # One that runs while another waits for it is a subagent's.
        if thread in final or (thread.acted and not (kept and kept[-1].last_call > thread.last_call)):
            kept.append(thread)

    def said(thread: _Thread) -> int:
        return sum(len(message.content) for message in thread.messages if message.role == "assistant")

    return kept or sorted(threads, key=said)[-1:]


def _with_results(messages: Sequence[StateMessage], tools: Sequence[Span]) -> list[StateMessage]:
    """Add to the messages what only the tools' spans record: failures, and the last calls' results."""
    ids = {call.id for message in messages for call in calls_of(message) if call.id}
    recorded: dict[str, list[ToolMessage]] = {}
    for call, result in map(tool_use, tools):
        recorded.setdefault(call.id if call.id in ids else call.name, []).append(result)
    turns = results.turns_of(messages)
    for turn in reversed(turns):  # From the end, since earlier calls may be another trace's.
        places = {number: at for at, number in enumerate(pair_results(turn.reply.tool_calls, turn.results))}
        for number, call in reversed(list(enumerate(turn.reply.tool_calls))):
            if same := recorded.get(call.id) or recorded.get(call.name):
                span = replace(same.pop(), tool_call_id=call.id)
                if number in places and span.is_error:
                    turn.results[places[number]] = replace(turn.results[places[number]], is_error=True)
                elif number not in places and span.content:
                    turn.results.insert(len(places), span)
    return results.messages_in(turns)
