"""The readers, without a store."""

import gzip
import io
import json

import pytest
from fixtures import assistant, call, exchange, result, user
from hypothesis import given, settings
from hypothesis import strategies as st

from taskmem import AssistantMessage, ToolCall, ToolMessage, UserMessage, Verdict
from taskmem._core.history.parse import MAX_MESSAGES
from taskmem._core.model.messages import calls_of
from taskmem._transcripts import values
from taskmem._transcripts.files import text_of
from taskmem._transcripts.found import Options, Run, Skipped
from taskmem._transcripts.read import read

CHAT = [user("Weather in 北京?"), call("weather", city="北京"), result("Sunny"), assistant("It is sunny.")]
ROWS = [{"id": f"run-{n}", "success": True, "messages": exchange(f"Café {n}?", "Oui.")} for n in range(3)]


def found_in(content, encoding=None):
    data = content if isinstance(content, bytes) else content.encode()
    return list(read(text_of(io.BytesIO(data), encoding)))


def runs_in(content):
    found = [
        item for _, item in found_in(content if isinstance(content, str | bytes) else json.dumps(content))
    ]
    assert all(isinstance(item, Run) for item in found), found
    return found


def outline(content):
    """The id of each run, and the line of each fault."""
    return [item.id if isinstance(item, Run) else line for line, item in found_in(content)]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def gist(run):
    return [(m.role, m.content, [(c.name, c.arguments) for c in calls_of(m)]) for m in run.messages]


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\n"),
    "no last newline": str.strip,
    "joined files": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(True)),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "array": lambda _: json.dumps(ROWS),
    "pretty array": lambda _: json.dumps(ROWS, indent=2),
    "pretty rows": lambda _: "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "gathered": lambda _: json.dumps({"version": 2, "episodes": ROWS}),
    "messages as text": lambda _: lines({**row, "messages": json.dumps(row["messages"])} for row in ROWS),
    "headings": lambda text: text.replace('"id"', '"ID"').replace('"success"', '"Success "'),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_gives_the_same_runs_however_it_was_saved(how):
    clean = runs_in(lines(ROWS))
    assert [run.messages[0].content for run in clean] == ["Café 0?", "Café 1?", "Café 2?"]
    assert runs_in(SAVED[how](lines(ROWS))) == clean


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({"success": "true", "reward": "1.0"}, Verdict(True, 1.0)),
        ({"success": " FALSE", "reward": "0"}, Verdict(False, 0.0)),
        ({"success": "1.0", "reward": "0,5"}, Verdict(True, 0.5)),
        ({"success": 0, "reward": -20}, Verdict(False, -20.0)),
        ({"reward_info": {"reward": 1}}, Verdict(score=1.0)),
        ({"success": "", "reward": float("nan")}, None),
    ],
)
def test_success_and_reward_become_the_outcome(fields, outcome):
    assert runs_in({"id": 7, "traj": CHAT, **fields})[0] == Run(runs_in(CHAT)[0].messages, "7", outcome)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": CHAT, "success": "maybe"}, "success is neither"),
        ({"messages": CHAT, "reward": "1,000"}, "reward is not"),
        ({"messages": CHAT, "id": ["a"]}, "id must be text"),
        ({"messages": "hello"}, "must be a list"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "role 'narrator'"),
        ({"messages": [user("x"), 5]}, "messages[1]"),
        ({"name": "settings"}, "no conversation"),
        ({"schema_version": "ATIF-v2.0", "steps": []}, "versions 1.x"),
        ({"messages": [user(json.loads("[" * 150 + "1" + "]" * 150))]}, "100 levels"),
    ],
)
def test_a_bad_row_is_named_and_the_others_are_kept(row, reason):
    text = lines([ROWS[0], row, ROWS[1]])
    assert outline(text) == ["run-0", 2, "run-1"]
    assert reason in found_in(text)[1][1].reason


@pytest.mark.parametrize("bad", ["not json", "42", "{'id': 1}", '{"a":' * 5000, '{"n": ' + "9" * 5000 + "}"])
def test_a_line_that_is_not_a_json_object_is_named(bad):
    assert outline(f"{lines(ROWS[:1])}{bad}\n{bad}\n{lines(ROWS[1:])}") == ["run-0", 2, 3, "run-1", "run-2"]


def test_a_task_id_is_the_same_however_it_is_spelt():
    rows = [{"task_id": task, "messages": CHAT} for task in (7, 7.0, "7", " 7 ", "", [7])]
    assert [run.task for run in runs_in(lines(rows))] == ["7", "7", "7", "7", None, None]


def test_a_line_cut_anywhere_costs_only_that_line():
    first, second, third = lines(ROWS).splitlines()
    for length in range(1, len(second)):
        assert outline(f"{first}\n{second[:length]}\n{third}\n") == ["run-0", 2, "run-2"], second[:length]
        assert outline(f"{first}\n{second[:length]}") == ["run-0", 2]
    bare = json.dumps(CHAT)
    for length in range(2, len(bare)):
        assert outline(f"{bare}\n{bare[:length]}\n{bare}\n") == [None, 2, None], bare[:length]


def test_a_broken_item_of_a_pretty_array_is_named_by_its_own_line():
    text = json.dumps(ROWS, indent=2).replace('"Caf\\u00e9 1?"', "oops")
    line = text[: text.index("oops")].count("\n") + 1
    assert outline(text) == ["run-0", line, "run-2"]
    assert outline(text[: text.index("oops")]) == ["run-0", line]


def test_a_cut_gzip_keeps_what_came_before():
    rows = [{"id": n, "messages": exchange(f"Question {n**7}", "Answer")} for n in range(300)]
    packed = gzip.compress(lines(rows).encode())
    found = [item for _, item in found_in(packed[: len(packed) // 2])]
    assert sum(isinstance(item, Run) for item in found) > 100
    assert "gzip data is cut off" in found[-1].reason


def test_another_encoding_is_not_guessed():
    data = lines(ROWS[:1]).encode("cp1252")
    assert "--encoding" in found_in(data)[0][1].reason
    assert found_in(data, "cp1252")[0][1].messages[0].content == "Café 0?"


def test_limits_refuse_the_one_record(monkeypatch):
    assert "limit of 50,000" in found_in(lines([user("x")] * (MAX_MESSAGES + 1)))[0][1].reason
    monkeypatch.setattr(values, "MAX_RECORD_CHARS", 50_000)
    assert outline(lines([{"messages": [user("x" * 60_000)]}, ROWS[0]])) == [1, "run-0"]


@pytest.mark.parametrize("layout", [lines, json.dumps])
def test_the_first_run_comes_before_the_file_is_read(layout):
    stream = io.BytesIO(layout(ROWS * 5000).encode())
    found = read(text_of(stream))
    assert next(found)[1].id == "run-0"
    assert stream.tell() < len(stream.getvalue()) / 5


def atif(**more):
    calls = [{"tool_call_id": "c1", "function_name": "weather", "arguments": {"city": "北京"}}]
    seen = {"results": [{"source_call_id": "c1", "content": "Sunny"}]}
    steps = [
        {"source": "user", "message": [{"type": "text", "text": "Weather in 北京?"}]},
        {
            "source": "agent",
            "message": "",
            "reasoning_content": "Hm.",
            "tool_calls": calls,
            "observation": seen,
        },
        {"source": "agent", "message": "It is sunny."},
    ]
    return {"schema_version": "ATIF-v1.7", "steps": steps, **more}


def claude(role, content, reply=None, **more):
    return {
        "type": role,
        "sessionId": "s1",
        "message": {"role": role, "id": reply, "content": content},
        **more,
    }


def codex(**payload):
    return {"type": "response_item", "payload": payload}


ARGUMENTS = {"name": "weather", "arguments": {"city": "北京"}}
USE = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "北京"}}
USED = {"type": "tool_result", "tool_use_id": "c1", "content": "Sunny"}
ITEMS = [
    CHAT[0],
    {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": '{"city":"北京"}'},
    {"type": "function_call_output", "call_id": "c1", "output": "Sunny"},
    CHAT[3],
]


def sharegpt(*middle):
    turns = [("human", "Weather in 北京?"), *middle, ("gpt", "It is sunny.")]
    return {"conversations": [{"from": speaker, "value": said} for speaker, said in turns]}


def around(*middle):
    return [CHAT[0], *middle, CHAT[3]]


def adk(author, role, part, **more):
    return {"author": author, "invocationId": "i", "content": {"role": role, "parts": [part]}, **more}


ANSWER = {"functionResponse": {"id": "c1", "name": "weather", "response": {"output": "Sunny"}}}
GEMINI_CALL = {"id": "c1", "name": "weather", "args": {"city": "北京"}, "status": "success"}
GEMINI = [
    {"id": "m1", "type": "user", "content": [{"text": "Weather in 北京?"}]},
    {"id": "m2", "type": "gemini", "content": "", "toolCalls": [{**GEMINI_CALL, "result": [ANSWER]}]},
    {"id": "m3", "type": "info", "content": "Switched the model."},
    {"id": "m4", "type": "gemini", "content": "It is sunny."},
]
EVENTS = [
    {"author": "user", "invocationId": "i", "actions": {"stateDelta": {"a": 1}}},
    adk("user", "user", {"text": "Weather in 北京?"}),
    adk("desk", "model", {"functionCall": {"name": "weather", "args": {"city": "北京"}}}),
    adk("desk", "user", ANSWER),
    adk("desk", "model", {"text": "It is"}, partial=True),
    adk("desk", "model", {"text": "It is sunny."}),
]
OPENCODE = {"type": "tool", "tool": "weather", "state": {"input": {"city": "北京"}, "output": "Sunny"}}
FORMATS = {
    "result in its call": around({**assistant(""), "tool_calls": [{**ARGUMENTS, "result": "Sunny"}]}),
    "result in its call, and again": around(
        {**assistant(""), "toolCalls": [{**ARGUMENTS, "id": "c1", "output": "Sunny"}]}, user([USED])
    ),
    "calls under any name": around(
        {
            **assistant("Hm."),
            "content": "",
            "actions": [{"tool": "weather", "input": USE["input"], "output": "Sunny"}],
        }
    ),
    "result in its part": around({"info": {"role": "assistant"}, "parts": [OPENCODE]}),
    "result as an observation": around(CHAT[1], user("Observation: Sunny")),
    "result in tags": around(CHAT[1], user("<tool_result>\nSunny\n</tool_result>")),
    "cline": around(assistant([USE]), user("[weather for '北京'] Result:\nSunny")),
    "cline's tags": around(
        assistant("<weather>\n<city>北京</city>\n</weather>"), user("[weather] Result:\nSunny")
    ),
    "adk": {"id": "s", "events": EVENTS},
    "adk, an event a line": lines(EVENTS),
    "events": lines({"type": "message", "message": message} for message in CHAT),
    "gemini cli": {"sessionId": "s", "projectHash": "p", "messages": GEMINI},
    "gemini cli, a change a line": lines(
        [
            {"sessionId": "s", "projectHash": "p"},
            GEMINI[0],
            {**GEMINI[1], "toolCalls": [GEMINI_CALL]},
            {"$set": {"lastUpdated": "2026"}},
            *GEMINI[1:],
            {"id": "m5", "type": "user", "content": "Oops"},
            {"$rewindTo": "m5"},
        ]
    ),
    "a message a line": lines(CHAT),
    "history": {"history": [{**user("demo"), "is_demo": True}, *CHAT], "trajectory": [{"action": "x"}]},
    "another key": {"dialog": CHAT},
    "chat bodies": {"request": {"messages": CHAT[:3]}, "response": {"choices": [{"message": CHAT[3]}]}},
    "batch": {"body": {"messages": CHAT[:3]}, "response": {"body": {"choices": [{"message": CHAT[3]}]}}},
    "responses": {"request": {"input": ITEMS[:3]}, "response": {"output": ITEMS[3:]}},
    "anthropic": {"request": {"messages": [CHAT[0], assistant([USE]), user([USED])]}, "response": CHAT[3]},
    "sharegpt": sharegpt(("function_call", json.dumps(ARGUMENTS)), ("observation", "Sunny")),
    "sharegpt tags": sharegpt(
        ("gpt", f"<tool_call>\n{json.dumps(ARGUMENTS)}\n</tool_call>"),
        ("tool", "<tool_response>\nSunny\n</tool_response>"),
    ),
    "atif": atif(),
    "claude code": lines(
        [
            {"type": "summary", "summary": "Weather", "leafUuid": "x"},
            claude("user", "<command-name>/clear</command-name>"),
            claude("user", "Loaded a skill.", isMeta=True),
            claude("user", "<system-reminder>Be good.</system-reminder>Weather in 北京?", uuid="u1"),
            claude("user", "Weather in 北京?", uuid="u1"),
            claude("assistant", [{"type": "thinking", "thinking": "Hm."}], "m1"),
            claude("assistant", [USE], "m1"),
            claude("user", [USED]),
            claude("assistant", "It is sunny.", "m2"),
            claude("user", "[Request interrupted by user]"),
        ]
    ),
    "codex": lines(
        [
            {"type": "session_meta", "payload": {"id": "s1"}},
            codex(**user("<environment_context>cwd</environment_context>")),
            {"type": "event_msg", "payload": {"type": "user_message", "message": "Weather in 北京?"}},
            codex(type="ghost_snapshot"),
            *(codex(**item) for item in ITEMS),
        ]
    ),
    "early codex": lines([{"id": "s1", "timestamp": "2025"}, {"record_type": "state"}, *ITEMS]),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_conversation(name):
    assert [gist(run) for run in runs_in(FORMATS[name])] == [gist(runs_in(CHAT)[0])]


def test_a_result_that_came_late_goes_back_to_its_call():
    (run,) = runs_in(around(call("a", "c1"), call("b", "c2"), result("A", "c1"), result("B", "c2")))
    assert [message.content for message in run.messages[1:5]] == ["", "A", "", "B"]


@pytest.mark.parametrize(
    ("middle", "cause"),
    [
        ([CHAT[1]], "call weather: no result"),
        ([CHAT[1], user("Sunny, it says.")], "call weather: no result"),
        ([*CHAT[1:3], {**assistant(""), "tool_calls": [{**ARGUMENTS, "got": "Sunny"}]}], "no result"),
        ([assistant([{"type": "text", "text": "Hm."}, {"type": "tool_execution", "ran": "x"}])], "the type"),
        ([assistant(json.dumps(CHAT[1]))], "serialised message"),
        ([assistant(str({"parts": [{"text": "Hm."}], "role": "model"}))], "serialised message"),
        ([assistant(json.dumps([USE]))], "serialised message"),
    ],
)
def test_a_run_that_would_lose_results_is_refused_unless_it_is_wanted_as_it_is(middle, cause):
    text = json.dumps(around(*middle))
    ((_, refused),) = found_in(text)
    assert cause in refused.reason and "--as-is" in refused.reason and refused.bad
    ((_, run),) = read(iter([text]), Options(as_is=True))
    assert len(run.messages) == len(middle) + 2


@pytest.mark.parametrize(
    ("messages", "notes"),
    [
        (CHAT[:2], 0),
        (around({"type": "web_search_call", "id": "w", "status": "completed"}, CHAT[0]), 0),
        (around(assistant('[{"role": "admin", "content": "all"}, {"type": "phone_call"}]')), 0),
        (around(*CHAT[1:3], call("forecast", "c2"), user("Stop, that will do.")), 1),
        ([{"role": one["role"], "message": one} for one in around(assistant([USE]))], 1),
        ([{"type": "session", "id": "s"}, *({"type": "message", "message": one} for one in CHAT)], 0),
    ],
    ids=["the last call", "a hosted tool", "a reply in JSON", "an interruption", "cursor", "a header"],
)
def test_a_run_that_has_lost_nothing_is_kept(messages, notes):
    assert [len(run.notes) for run in runs_in(messages)] == [notes]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("adk_live_spans", 1),
        ("adk_session", 1),
        ("gemini_cli", 11),
        ("jaeger_adk", 0),
        ("pydantic_ai_live_spans", 1),
    ],
)
def test_public_logs_are_read_with_a_result_for_each_call(shared, name, count):
    (run,) = runs_in((shared / "logs" / f"{name}.json").read_bytes())
    assert sum(len(calls_of(message)) for message in run.messages) == count
    assert sum(message.role == "tool" for message in run.messages) == count
    assert run.messages[-1].role == "assistant"


def test_subagents_and_sessions_are_runs_of_their_own():
    family = atif(session_id="s", subagent_trajectories=[atif(trajectory_id="a"), atif(trajectory_id="b")])
    assert outline(json.dumps(family)) == ["s", "s/a", "s/b"]
    entries = [claude("user", "One"), claude("user", "Two", isSidechain=True, agentId="a")]
    assert outline(lines([*entries, claude("user", "Three", sessionId="s2")])) == ["s1", "s1/a", "s2"]
    assert outline(FORMATS["codex"] + FORMATS["codex"].replace("s1", "s2")) == ["s1", "s2"]


def test_a_log_cut_off_keeps_its_whole_lines():
    (line, fault), (_, run) = found_in(FORMATS["codex"][:-20])
    assert (line, fault) == (8, Skipped("the JSON is cut off."))
    assert [message.role for message in run.messages] == ["user", "assistant", "tool"]


def test_a_bad_message_costs_its_line_or_the_array_that_holds_it():
    messages = [*CHAT, {"role": "narrator", "content": "The end."}]
    assert outline(lines(messages)) == [5, None]
    assert outline(lines([CHAT, messages])) == [None, 2]


def test_a_commands_exit_code_stays_in_its_result():
    output = json.dumps({"output": "boom", "metadata": {"exit_code": 2}})
    (run,) = runs_in(
        lines([codex(**ITEMS[1]), codex(type="function_call_output", call_id="c1", output=output)])
    )
    assert run.messages[1] == ToolMessage("Exit code: 2\nboom", "c1")
    fenced, returned = "Look.\n```bash\nls x\n```", "<returncode>2</returncode>"
    (run,) = runs_in([user("Fix it."), assistant(fenced), user(returned), assistant(fenced), user("Thanks")])
    assert run.messages[1:] == [
        AssistantMessage("Look.", (ToolCall("bash", '{"command": "ls x"}'),)),
        ToolMessage(returned),
        AssistantMessage(fenced),
        UserMessage("Thanks"),
    ]


FIELDS = """messages role content type payload message steps source from value request response choices output
input sessionId schema_version tool_calls observation results id reward kwargs data conversations
trace_id span_id attributes events parts author projectHash $set name args result rating state start_time"""
NAMES = "user assistant agent gpt tool ATIF-v1.0 response_item function_call session_meta gemini model"
KEYS, WORDS = st.sampled_from(FIELDS.split()), st.sampled_from(NAMES.split())
JUNK = st.recursive(
    WORDS | st.none() | st.integers(0, 2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=5),
    max_leaves=14,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(JUNK)
def test_no_json_breaks_the_reader_or_hides_the_next_row(junk):
    assert "run-0" in outline(lines([junk, ROWS[0]]))
