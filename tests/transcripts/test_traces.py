"""Traces and evaluation logs: one run a trace, with its scores."""

import functools
import io
import json
import random
import sys

import pytest
from fixtures import assistant, call, result, system, user

from taskmem import Verdict
from taskmem._core.model.messages import render
from taskmem._transcripts import values
from taskmem._transcripts.files import text_of
from taskmem._transcripts.found import Options
from taskmem._transcripts.read import read

if sys.version_info >= (3, 14):
    import zipfile
else:
    from backports.zstd import zipfile

CHAT = [
    system("Be brief."),
    user("Rain?"),
    call("sky", "c1", city="Oslo"),
    result("dry", "c1"),
    assistant("No."),
]
TOLD = ["Be brief.", "Rain?", 'sky({"city": "Oslo"})', "dry", "No."]
CALLS = [(CHAT[:2], CHAT[2]), (CHAT[:4], CHAT[4])]


def found(content, **options):
    rows = content if isinstance(content, list) else [content]
    data = content if isinstance(content, bytes) else "\n".join(map(json.dumps, rows)).encode()
    return [item for _, item in read(text_of(io.BytesIO(data)), Options(**options))]


def told(content):
    (run,) = found(content)
    return [render(message) for message in run.messages]


def any_value(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": pairs(value)}}
    return (
        {"arrayValue": {"values": list(map(any_value, value))}}
        if isinstance(value, list)
        else {"stringValue": value}
    )


def pairs(fields):
    return [{"key": key, "value": any_value(value)} for key, value in fields.items() if value is not None]


def span(number, attributes, parent="root", trace="t", **more):
    fields = {
        "traceId": trace,
        "spanId": f"s{number}",
        "parentSpanId": parent,
        "startTimeUnixNano": str(number),
    }
    return {
        "resourceSpans": [{"scopeSpans": [{"spans": [{**fields, "attributes": pairs(attributes), **more}]}]}]
    }


def flat(value, path, wrap):
    if isinstance(value, list):
        inner = {"tool_calls": ".tool_call"}.get(path.rpartition(".")[2], ".message") if wrap else ""
        value = {f"{n}{inner}": one for n, one in enumerate(value)}
    if not isinstance(value, dict):
        return {path: value}
    return {k: v for name, one in value.items() for k, v in flat(one, f"{path}.{name}", wrap).items()}


def in_parts(message):
    if message["role"] == "tool":
        return {
            "role": "tool",
            "parts": [{"type": "tool_call_response", "id": "c1", "response": message["content"]}],
        }
    used = [
        {"type": "tool_call", "id": one["id"], **one["function"]} for one in message.get("tool_calls", [])
    ]
    return {"role": message["role"], "parts": used or [{"type": "text", "content": message["content"]}]}


def genai(number, sent, reply, **more):
    messages = {
        "gen_ai.input.messages": list(map(in_parts, sent)),
        "gen_ai.output.messages": json.dumps([in_parts(reply)]),
    }
    return span(number, {"gen_ai.operation.name": "chat", **messages}, **more)


def logged(number, sent, reply):
    events = [(f"gen_ai.{m['role']}.message", m) for m in sent] + [("gen_ai.choice", {"message": reply})]
    place = {"traceId": "t", "spanId": f"s{number}", "timeUnixNano": number}
    records = [{**place, "eventName": name, "body": any_value(body)} for name, body in events]
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}


def observed(number, sent, reply, **more):
    fields = {
        "id": f"s{number}",
        "traceId": "t",
        "type": "GENERATION",
        "startTime": f"2026-01-01T00:00:{number:02}Z",
    }
    return {**fields, "input": sent, "output": reply, **more}


def smith(number, sent, reply):
    fields = {
        "id": f"s{number}",
        "trace_id": "t",
        "run_type": "llm",
        "start_time": f"2026-01-01 00:00:{number:02}",
    }
    return {
        **fields,
        "inputs": {"messages": [sent]},
        "outputs": {"generations": [[{"text": "", "message": reply}]]},
    }


OFFERED = {"role": "tool", "content": {"type": "function", "function": {"name": "sky", "parameters": {}}}}
PRODUCERS = {
    "genai": genai,
    "genai logs": logged,
    "genai, indexed": lambda n, sent, reply: span(
        n, flat(sent, "gen_ai.prompt", False) | flat([reply], "gen_ai.completion", False)
    ),
    "openinference": lambda n, sent, reply: span(
        n,
        flat(sent, "llm.input_messages", True)
        | flat([reply], "llm.output_messages", True)
        | {"input.value": '[{"ro'},
    ),
    "langfuse": lambda n, sent, reply: observed(n, [*sent, OFFERED], reply),
    "langfuse, encoded twice": lambda n, sent, reply: observed(
        n, json.dumps(json.dumps({"messages": sent})), json.dumps({"choices": [{"message": reply}]})
    ),
    "langsmith": smith,
}


@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_traces_model_calls_are_one_run_in_any_order_and_with_side_calls(producer):
    guard = ([system("Is it safe?"), user("Rain?")], assistant("Safe."))
    title = ([user("Name this chat.")], assistant("A rather long title about rain"))
    spans = [PRODUCERS[producer](n, *pair) for n, pair in enumerate([guard, CALLS[0], *CALLS, title], 1)]
    random.Random(0).shuffle(spans)
    assert told(spans) == TOLD
    assert "left out" in found(spans)[0].notes[0]


def nested(attributes):
    tree = {}
    for name, value in attributes.items():
        *path, last = name.split(".")
        functools.reduce(lambda node, key: node.setdefault(key, {}), path, tree)[last] = value
    return tree


ENVELOPES = {
    "flat": lambda n, up, tags: {"trace_id": "t", "span_id": n, "parent_span_id": up, "attributes": tags},
    "python's console": lambda n, up, tags: {
        "context": {"trace_id": "t", "span_id": n},
        "parent_id": up,
        "attributes": tags,
    },
    "javascript's console": lambda n, up, tags: {
        "traceId": "t",
        "id": n,
        "parentSpanContext": {"spanId": up},
        "attributes": tags,
    },
    "zipkin": lambda n, up, tags: {"traceId": "t", "id": n, "parentId": up, "tags": tags},
    "jaeger": lambda n, up, tags: {
        "traceID": "t",
        "spanID": n,
        "references": [{"spanID": up}],
        "tags": [{"key": key, "type": "string", "value": value} for key, value in tags.items()],
    },
    "a column for each attribute": lambda n, up, tags: {
        "context.trace_id": "t",
        "context.span_id": n,
        "parent_id": up,
        **{f"attributes.{key}": value for key, value in tags.items()},
    },
    "nested attributes": lambda n, up, tags: {
        "trace_id": "t",
        "span_id": n,
        "parent_id": up,
        "attributes": nested(tags),
    },
}


@pytest.mark.parametrize("envelope", ENVELOPES)
@pytest.mark.parametrize("gather", [list, lambda spans: [spans], lambda spans: {"data": [{"spans": spans}]}])
def test_spans_are_read_in_any_envelope(envelope, gather):
    def chat(sent, reply):
        return flat(sent, "llm.input_messages", True) | flat([reply], "llm.output_messages", True)

    recorded = [
        ("1", None, chat(*CALLS[0])),
        ("2", None, {"tool.name": "sky", "output.value": "dry", "error.type": "Stale"}),
        ("3", "2", chat([user("Look outside.")], call("open_window", "c9"))),
        ("4", None, chat(*CALLS[1])),
    ]
    spans = [{**ENVELOPES[envelope](*one), "start_time": one[0]} for one in reversed(recorded)]
    (run,) = found(gather(spans))
    assert [render(message) for message in run.messages] == TOLD and run.messages[3].is_error


def test_a_result_in_an_event_is_taken_out_of_its_bedrock_block():
    block = [{"toolResult": {"toolUseId": "c1", "content": [{"text": "dry"}]}}]
    assert told([logged(1, [*CHAT[:3], result(json.dumps(block), "c1")], CHAT[4])]) == TOLD


def test_traces_that_interleave_stay_apart():
    spans = [genai(n, *pair, trace=trace) for n, pair in enumerate(CALLS) for trace in "ab"]
    assert [(run.id, len(run.messages)) for run in found(spans)] == [("a", 5), ("b", 5)]


@pytest.mark.parametrize("start", [2, 3], ids=["trimmed history", "only the results"])
def test_a_call_that_does_not_repeat_the_history_continues_it(start):
    assert told([genai(1, *CALLS[0]), genai(2, CHAT[start:4], CHAT[4])]) == TOLD


def test_a_reply_that_was_rewritten_is_told_once():
    assert told([genai(1, CHAT[:2], call("sky", "x", town="Oslo")), genai(2, *CALLS[1])]) == TOLD


def test_a_tools_span_gives_its_failure_and_hides_its_subagent():
    tool = span(
        2,
        {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "sky"},
        status={"code": 2, "message": "down"},
    )
    inner = genai(3, [user("Look outside.")], call("open_window"), parent="s2")
    (run,) = found([genai(1, *CALLS[0]), tool, inner])
    assert [render(m) for m in run.messages] == [*TOLD[:3], "down"] and run.messages[-1].is_error
    assert told([genai(1, *CALLS[0]), inner, genai(4, *CALLS[1])]) == TOLD
    (run,) = found([genai(1, *CALLS[0]), tool, inner, genai(4, *CALLS[1])])
    assert [render(m) for m in run.messages] == TOLD and run.messages[3].is_error


def test_agents_that_hand_over_keep_their_names():
    agents = [observed(n, None, None, type="AGENT", name=name) for n, name in ((1, "scout"), (3, "writer"))]
    turns = [
        observed(n + 1, *pair, parentObservationId=f"s{n}") for n, pair in zip((1, 3), CALLS, strict=True)
    ]
    assert told([*agents, *turns])[2:] == [f"scout: {TOLD[2]}", "dry", "writer: No."]


def test_a_trace_without_model_text_is_told_from_its_tools_or_refused():
    silent, tool = observed(1, None, None), observed(2, {"city": "Oslo"}, "dry", type="TOOL", name="sky")
    trace = {"id": "t", "timestamp": "2026", "input": {"question": "Rain?"}, "output": "No."}
    assert told({**trace, "observations": [silent, tool]}) == TOLD[1:]
    assert "no result" in found({**trace, "observations": [silent, {**tool, "output": None}]})[0].reason
    assert "records no messages" in found(silent)[0].reason
    assert "cut off" in found(observed(1, json.dumps(CHAT)[:60], "No."))[0].reason
    assert not found(span(1, {"http.method": "GET"}))[0].bad


@pytest.mark.parametrize(
    ("scores", "field", "outcome"),
    [
        ([("toxicity", 0.9), ("User Feedback", 0)], None, Verdict(score=0.0, comment="why")),
        ([("toxicity", 0.9)], None, Verdict(comment="toxicity 0.9: why")),
        ([("toxicity", 0.9)], "not:toxicity", Verdict(score=0.1, comment="why")),
        ([("correctness", 1), ("tone", 0.2)], "tone", Verdict(score=0.2, comment="why")),
    ],
)
def test_a_score_grades_a_run_only_if_its_direction_is_known(scores, field, outcome):
    listed = [{"traceId": "t", "name": name, "value": value, "comment": "why"} for name, value in scores]
    whole = {
        "id": "t",
        "timestamp": "2026",
        "userId": "bo",
        "scores": listed,
        "observations": [observed(1, *CALLS[1])],
    }
    stats = {name: {"n": 1, "avg": value, "comments": ["why"]} for name, value in scores}
    for rows in (whole, [observed(1, *CALLS[1]), *listed], {**smith(1, *CALLS[1]), "feedback_stats": stats}):
        assert [run.outcome for run in found(rows, outcome=field)] == [outcome]
    assert found(whole, user="user_id")[0].user == "bo"


SAMPLES = [
    {
        "id": n,
        "epoch": 1,
        "target": "secret",
        "messages": [user("attachment://a"), assistant("No.")],
        "attachments": {"a": "Rain?"},
        "scores": {"judge": {"value": value, "explanation": why}},
    }
    for n, (value, why) in enumerate([("C", "No."), ("I", "It pours."), ("P", "")])
]


@pytest.mark.parametrize("form", ["json", "large json", zipfile.ZIP_DEFLATED, zipfile.ZIP_ZSTANDARD])
def test_inspects_samples_come_with_their_scores(form, monkeypatch):
    content = {"version": 2, "eval": {"task": "t"}, "samples": SAMPLES, "reductions": []}
    if form == "large json":
        monkeypatch.setattr(values, "_FIRST_WINDOW", 400)
        monkeypatch.setattr(values, "MAX_RECORD_CHARS", 400)
    elif form != "json":
        with zipfile.ZipFile(stream := io.BytesIO(), "w", form) as archive:
            archive.writestr("header.json", "{}")
            for sample in SAMPLES:
                archive.writestr(f"samples/{sample['id']}_epoch_1.json", json.dumps(sample))
        content = stream.getvalue()
        assert "cut off" in found(content[:-30])[0].reason
    runs = found(content)
    assert [run.outcome for run in runs] == [
        Verdict(True),
        Verdict(False, comment="It pours."),
        Verdict(score=0.5),
    ]
    assert runs[0].messages[0].content == "Rain?" and "secret" not in str(runs)
