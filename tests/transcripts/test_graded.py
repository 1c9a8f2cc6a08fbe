"""Grades, tables and named speakers, and the import's options for them."""

import io
import json

import anyio
import pytest
from click.testing import CliRunner
from commands import app
from fixtures import assistant, call, exchange, result, user

from taskmem import TaskMem, Verdict, read_result
from taskmem._core.model.messages import render
from taskmem._core.model.verdict import succeeded
from taskmem._transcripts import values
from taskmem._transcripts.files import text_of
from taskmem._transcripts.found import Options, Skipped
from taskmem._transcripts.grades import read_grades
from taskmem._transcripts.read import read

CHAT = exchange("Rain?", "No.")
TABLE = 'request,reply,grade,comment\n"Rain, or ""sun""?","No.\nSun.",pass,\nSnow?,Yes.,0.5,Café weather\n'


def pieces(content):
    text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
    return text_of(io.BytesIO(text.encode()))


def found(content, **options):
    return [item for _, item in read(pieces(content), Options(**options))]


def told(content, **options):
    return [[(m.role, render(m)) for m in run.messages] for run in found(content, **options)]


@pytest.mark.parametrize(
    ("fields", "options", "outcome"),
    [
        ({"is_correct": False}, {}, Verdict(False)),
        ({"isCorrect": "YES", "score": "high"}, {}, Verdict(True)),
        ({"Rating (1-5)": "2 stars", "Feedback": " Rude. "}, {}, Verdict(None, 2.0, "Rude.", out_of=5)),
        ({"feedback": "👎"}, {}, Verdict(False)),
        ({"outcome": {"passed": 1, "score": 0.9}}, {}, Verdict(True, 0.9)),
        ({"success": True, "is_correct": 0}, {}, Verdict(False)),
        ({"success": None, "resolved": False}, {}, Verdict(False)),
        ({"success": True, "feedback": False}, {}, Verdict(False)),
        ({"score": 0.9, "grade": "fail"}, {}, Verdict(False, 0.9)),
        (
            {"pass": 0, "comment": "", "feedback": "Off.", "correction": "42"},
            {},
            Verdict(False, None, "Off.\n42"),
        ),
        ({"status": 200, "label": "billing", "cost": 1}, {}, None),
        ({"info": {"toxic": 0.75}}, {"outcome": "not:info.toxic"}, Verdict(score=0.25)),
        ({"success": True, "confidence_score": 1}, {"outcome": ""}, None),
    ],
)
def test_a_rows_grade_is_read_under_its_usual_names_or_the_one_given(fields, options, outcome):
    assert found([{"messages": CHAT, **fields}], **options)[0].outcome == outcome


def test_a_heading_may_give_the_scale():
    (run,) = found("request,reply,Rating (1-5)\nRain?,No.,1\n")
    assert succeeded(run.outcome) is False


BEFORE = exchange("Hi", "Hello")


@pytest.mark.parametrize(
    "row",
    [
        {"chat_history": BEFORE, "question": "Rain?", "answer": "No."},
        {"history": [*BEFORE, CHAT[0]], "input": "Rain?", "response": "No."},
        {"history": [*BEFORE, *CHAT], "prompt": "Rain?", "reply": "No."},
        {"history": [["Hi", "Hello"]], "instruction": "Rain?", "input": "", "output": "No."},
        {"history": [*BEFORE, *CHAT], "task": "Tell the weather.", "answer": "Dry."},
        {"messages": [*BEFORE, CHAT[0]], "completion": "No.", "answer": "Dry."},
        {"messages": [*BEFORE, CHAT[0]], "response": [CHAT[1]]},
        {"messages": [*BEFORE, *CHAT], "response": "No."},
        {"messages": [*BEFORE, *CHAT], "output": "report.txt"},
        {"request": {"messages": [*BEFORE, *CHAT]}, "response": {"error": {"message": "Busy"}}},
        {"input": [*BEFORE, CHAT[0]], "output": CHAT[1]},
        {"input": {"messages": [*BEFORE, CHAT[0]]}, "output": {"messages": [*BEFORE, *CHAT]}},
    ],
)
def test_the_turns_of_a_row_are_each_read_once_wherever_it_keeps_them(row):
    assert told([row]) == told([[*BEFORE, *CHAT]])


@pytest.mark.parametrize(
    "content",
    [
        "question,answer,generated_answer\nRain?,Dry.,No.\n",
        "task,message,response\nweather,Rain?,No.\n",
        "model,input,prediction\nsmall,Rain?,No.\n",
        "instruction,input,response\nRain?,,No.\n",
        "conversation,history,question,answer\n12,,Rain?,No.\n",
        "session_id,type,question,answer\na,faq,Rain?,No.\n",
        [
            {"session_id": "a", "type": kind, "content": text}
            for kind, text in (("human", "Rain?"), ("ai", "No."))
        ],
        "conversation,role,text\n12,user,Rain?\n,assistant,No.\n",
        "ticket_id,timestamp,role,text\n1,2026-03-01 10:01,assistant,No.\n1,2026-03-01 10:00,user,Rain?\n",
    ],
)
def test_other_columns_do_not_hide_the_request_or_the_reply(content):
    assert told(content) == told([CHAT])


@pytest.mark.parametrize("who", ["role", "speaker", "sender"])
def test_a_plain_id_names_a_conversation_only_if_two_speakers_share_it(who):
    table = f"id,{who},text\n" + "{},user,Rain?\n{},assistant,No.\n{},user,Snow?\n{},assistant,Yes.\n"
    assert [(run.id, len(run.messages)) for run in found(table.format(7, 7, 8, 8))] == [("7", 2), ("8", 2)]
    assert [len(run.messages) for run in found(table.format(1, 2, 3, 4))] == [4]
    long = "x" * 5000
    refused, run = found(table.format(long, long, 8, 8))
    assert isinstance(refused, Skipped) and run.id == "8"


def test_an_id_that_a_call_shares_with_its_result_splits_nothing():
    messages = [user("Rain?"), call("weather"), result("dry"), assistant("No.")]
    rows = [{**message, "id": id} for message, id in zip(messages, "abbc", strict=True)]
    assert told(rows) == told(messages)


@pytest.mark.parametrize(
    ("fields", "won"), [({"stars": 1}, False), ({"rating": "2/5"}, False), ({"stars": 5}, True)]
)
def test_a_resolved_run_with_a_poor_rating_is_no_win(fields, won):
    (run,) = found([{"messages": CHAT, "resolved": True, **fields}])
    assert run.outcome.correctness is won


def test_a_score_where_higher_is_worse_needs_its_scale():
    rows = [{"messages": CHAT, "harm": harm} for harm in ("1/5", 3, 1)]
    run, refused = found(rows, outcome="not:harm")
    assert run.outcome.score == 4 and "--out-of" in refused.reason
    assert [succeeded(run.outcome) for run in found(rows, outcome="not:harm", out_of=5)] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("name", "scores", "options", "won"),
    [
        ("score", [1, 0, -1, 0.9], {}, [True, False, False, True]),
        ("rating", [1, 0], {}, [True, False]),
        ("rating", [1, 5], {}, [False, True]),
        ("score", [1, 4, 10], {}, [False, False, True]),
        ("stars", [1], {}, [False]),
        ("score", [1, 85], {"out_of": 100}, [False, True]),
        ("score", ["9/10", 1], {"out_of": 5}, [True, False]),
    ],
)
def test_a_scale_comes_from_the_file_or_the_option(name, scores, options, won):
    runs = found([{"messages": CHAT, name: score} for score in scores], **options)
    assert [succeeded(run.outcome) for run in runs] == won
    assert all(type(run.outcome) is Verdict for run in runs)


@pytest.mark.parametrize(
    ("name", "scores"), [("rating", [1, 1]), ("score", [1, 3]), ("score", [1, 0, 85]), ("reward", [1, -20])]
)
def test_an_unclear_scale_is_asked_for_before_any_score_is_stored(name, scores):
    (stop,) = found([{"messages": CHAT, name: score} for score in scores])
    assert "--out-of 5" in stop.reason


def test_a_field_may_give_the_scale_and_a_score_above_it_is_refused():
    run, refused = found([{"messages": CHAT, "score": score, "max_score": 20} for score in (1, 21)])
    assert run.outcome.out_of == 20 and "above 20" in refused.reason


RATED = [
    user("Refund my order."),
    {**assistant("Never."), "rating": 1, "comment": "Refunds are allowed."},
    user("Your hours?"),
    call("hours"),
    result("9-17"),
    {**assistant("Nine to five."), "rating": 5},
]


@pytest.mark.parametrize(
    "content",
    [RATED, [RATED], [{"messages": RATED}], [{"conversation_id": "c", **row} for row in RATED]],
    ids=range(4),
)
def test_a_rating_on_a_reply_judges_only_that_reply(content):
    (run,) = found(content)
    assert run.outcome is None
    assert {step: (succeeded(one), one.comment) for step, one in run.verdicts.items()} == {
        0: (False, "Refunds are allowed."),
        2: (True, None),
    }


@pytest.mark.parametrize(
    ("column", "cells", "outcome", "steps"),
    [
        ("passed", "no,no,no,no", Verdict(False), []),
        ("passed", "no,,,", Verdict(False), []),
        ("resolved", ",,,no", Verdict(False), []),
        ("passed", ",,,no", None, [1]),
        ("passed", "no,no,yes,yes", None, [0, 1]),
    ],
)
def test_a_tables_grade_is_the_conversations_only_if_no_reply_has_its_own(column, cells, outcome, steps):
    rows = zip(["user,Hi", "agent,Yes.", "user,Hi", "agent,Yes."], cells.split(","), strict=True)
    (run,) = found(f"Session,Role,Text,{column}\n" + "".join(f"a,{row},{cell}\n" for row, cell in rows))
    assert (run.outcome, list(run.verdicts)) == (outcome, steps)


@pytest.mark.parametrize(
    "fields", [{"toxicity_score": 0.9}, {"label": 0}, {"status": "failed"}, {"eval": {"passed": True}}]
)
def test_a_field_that_only_looks_like_a_grade_stops_the_file(fields):
    (stop,) = found([{"messages": CHAT, **fields}, {"messages": CHAT}])
    assert f"--outcome-field '{next(iter(fields))}" in stop.reason


@pytest.mark.parametrize(
    "saved",
    [
        'request;reply;grade;comment\n"Rain, or ""sun""?";"No.\nSun.";PASS;\nSnow?;Yes.;0,5;Café weather',
        'Reply\tRequest\tGrade\tComment\t\n"No.\nSun."\tRain, or "sun"?\tTRUE\n'
        "Yes.\tSnow?\t.5\tCafé weather\t\n",
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "sep=,\n[Graded] replies, May,,\n\n" + TABLE.replace("\nSnow", "\n,,,\n\nSnow"),
        TABLE.replace("request,reply,grade", " Question , Model Response ,Score"),
        TABLE.replace("\nSnow", "\nrequest,reply,grade,comment\nSnow"),
    ],
    ids=range(6),
)
def test_a_table_gives_the_same_examples_however_it_was_saved(saved):
    first, second = found(TABLE)
    assert [m.content for m in first.messages] == ['Rain, or "sun"?', "No.\nSun."]
    assert (first.outcome, second.outcome) == (Verdict(True), Verdict(score=0.5, comment="Café weather"))
    assert found(saved) == [first, second]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("Rain?,,pass,", "reply is empty"),
        ("Rain, hail?,No.,pass,,x", "more cells"),
        ('"Rain?"x,No.,1,', "cannot be read"),
        ("Rain?,No.,B+,", "--outcome-field"),
    ],
)
def test_a_bad_row_of_a_table_costs_only_itself(row, cause):
    *_, (line, fault), (_, last) = read(pieces(f"{TABLE}{row}\nFog?,No.,1,\n"))
    assert (line, cause in fault.reason, last.messages[0].content) == (5, True, "Fog?")


def test_an_unclosed_quote_names_the_lines_that_it_takes():
    assert "from here to 7" in found(f'{TABLE}"Rain?,No.,1,\nFog?,No.,1,\nHail?,No.,1,\n')[-1].reason


def test_json_under_a_comment_is_no_table():
    fault, run = found(
        "# Saved in May\n" + json.dumps({"tags": ["x", "role", "text", "y"], "messages": CHAT})
    )
    assert "not valid JSON" in fault.reason and len(run.messages) == 2


def test_columns_of_other_names_are_asked_for():
    table = "Frage;Antwort\nRegen?;Nein.\n"
    assert "--request-field" in found(table)[0].reason
    assert told(table, request="frage", reply="Antwort") == [[("user", "Regen?"), ("assistant", "Nein.")]]


def test_a_row_for_each_message_gives_a_run_for_each_conversation():
    table = "Session ID,Role,Text,Rating\na,User,Rain?,\nb,user,Fog?,\na,Agent,No.,5\nb,agent,Yes.,1\n"
    runs = [(run.id, run.messages[1].content, run.verdicts[0].score) for run in found(table)]
    assert runs == [("a", "No.", 5), ("b", "Yes.", 1)]


@pytest.mark.parametrize("key", ["role", "speaker", "source"])
def test_named_speakers_keep_their_names_and_one_can_be_the_agent(key):
    said = [("human", "Rain?"), ("Scout", "Dry."), ("Writer", "No.")]
    chat = [{"history": [{key: name, "content": text} for name, text in said]}]
    assert told(chat) == [[("user", "Rain?"), ("assistant", "Scout: Dry."), ("assistant", "Writer: No.")]]
    assert [role for role, _ in told(chat, agent="writer")[0]] == ["user", "user", "assistant"]
    chat[0]["history"][0][key] = "Priya"
    assert "--agent" in found(chat)[0].reason


def test_another_agents_calls_are_not_the_agents():
    chat = [
        user("Tidy up."),
        {**call("wipe"), "name": "Rogue"},
        result("Gone"),
        {**assistant("Oh."), "name": "Ours"},
    ]
    assert [role for role, _ in told([chat], agent="Ours")[0]] == ["user", "user", "user", "assistant"]


def test_only_what_the_user_typed_is_read_from_a_coding_agents_log():
    def codex(*texts):
        return {
            "type": "response_item",
            "payload": user([{"type": "input_text", "text": text} for text in texts]),
        }

    def queued(**more):
        return {
            "type": "attachment",
            "sessionId": "s",
            "attachment": {"type": "queued_command", "prompt": "Go.", **more},
        }

    goal = codex(
        '<codex_internal_context source="goal">Keep on.<objective>Go.</objective></codex_internal_context>'
    )
    logs = [
        [
            codex("<recommended_plugins>a</recommended_plugins>", "<novel_context>b</novel_context>"),
            codex("Go."),
        ],
        [codex("# Context from my IDE setup:\n## Open tabs:\n- a\n## My request for Codex:\nGo.")],
        [goal, goal],
        [queued(), queued(commandMode="task-notification"), queued(origin={"kind": "peer"})],
        [
            {"role": "user", "message": {"content": "<user_query>\nGo.\n</user_query>"}},
            {"type": "turn_ended"},
        ],
    ]
    assert [[text for role, text in told(log)[0] if role == "user"] for log in logs] == [["Go."]] * 5


def test_mini_swe_agents_whole_responses_and_return_codes_are_read():
    reply = {"object": "response", "output": [{"type": "function_call", "name": "bash", "arguments": "{}"}]}
    output = {"type": "function_call_output", "output": '{\n  "returncode": 2}'}
    (run,) = found([{"messages": [user("Fix."), reply, output]}])
    assert render(run.messages[1]) == "bash({})" and read_result(run.messages[2]) == "faulty"


def test_a_record_of_too_many_values_costs_only_its_line(monkeypatch):
    monkeypatch.setattr(values, "MAX_RECORD_VALUES", 1000)
    fault, run = found([{"messages": [{}] * 5000}, {"id": "a", "messages": CHAT}])
    assert "1,000 values" in fault.reason and run.id == "a"


@pytest.mark.parametrize("indent", [None, 2])
def test_a_file_of_junk_is_given_up(indent, monkeypatch):
    monkeypatch.setattr("taskmem._transcripts.read.MAX_FAULTS", 5)
    faults = found(json.dumps([{}] * 100, indent=indent))
    assert len(faults) == 7 and "rest of the file" in faults[-1].reason


@pytest.mark.parametrize(
    "grades",
    [
        "Grades;\nID;Passed\na;no\n7.0;yes\nc;\n",
        [{"a": False, "7": {"success": True}}],
        [{"resolved_ids": ["7"], "unresolved_ids": ["a"]}],
        [
            {"run_id": "a", "key": "correctness", "score": False},
            {"run_id": 7, "key": "correctness", "score": True},
        ],
    ],
    ids=range(4),
)
def test_a_file_of_grades_is_read_by_id(grades):
    assert read_grades(pieces(grades), Options()) == {"a": Verdict(False), "7": Verdict(True)}


def test_a_row_without_a_grade_leaves_the_runs_earlier_one():
    grades = "id,rater,passed,comment\na,al,no,Ask first.\na,bo,,\n"
    assert read_grades(pieces(grades), Options()) == {"a": Verdict(False, comment="Ask first.")}


@pytest.mark.parametrize(
    ("given", "mean"), [(["4/5", "yes"], 4.5), (["yes", "4/5"], 4.5), (["1/5", "20%"], 1)]
)
def test_grades_on_different_scales_are_averaged_on_one(given, mean):
    grades = [{"trace_id": "a", "name": "user_rating", "value": value} for value in given]
    assert read_grades(pieces(grades), Options()) == {"a": Verdict(score=mean, out_of=5)}


@pytest.fixture
def importing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        {"key": n, "who": who, "log": [user(f"Rain {n}?"), call("sky")]}
        for n, who in enumerate(["al", "bo", None])
    ]
    (tmp_path / "runs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "grades.csv").write_text("key,stars\n0,1\n1,5\n9,3\n")
    return lambda line: CliRunner().invoke(app, f"import --store s --embedder instant:16 {line}".split())


def test_a_dry_run_shows_a_run_and_stores_nothing(importing, tmp_path):
    done = importing("runs.jsonl --dry-run --id-field key --grades grades.csv")
    assert "score 1.0" in done.output and "assistant  sky({})" in done.output
    assert "3 runs, 2 with an outcome, 1 with a failure, 3 with tool calls" in done.output
    assert "1: grades in grades.csv are for no run" in done.output
    assert done.exit_code == 0 and not (tmp_path / "s").exists()


def test_a_mistyped_outcome_field_stores_nothing(importing, monkeypatch):
    monkeypatch.setattr("taskmem._cli.importer._BATCH", 1)
    assert "No run has a grade in 'typo'" in importing("runs.jsonl --outcome-field typo").output
    assert "Stored: 3 episodes" in importing("runs.jsonl").output


def test_each_run_goes_to_its_user_and_one_without_is_refused(importing):
    done = importing("runs.jsonl --user-field who --id-field key --grades grades.csv")
    assert done.exit_code == 1 and "runs.jsonl:3: it has no 'who'" in done.output

    async def seen(name):
        async with TaskMem("s") as memory:
            return [(e.id, e.outcome.score) async for e in memory.scoped(user=name).records("episode")]

    assert [anyio.run(seen, name) for name in ("al", "bo", "cy")] == [[("0", 1)], [("1", 5)], []]


def test_an_export_that_has_lost_a_line_is_reported(importing, tmp_path):
    importing("runs.jsonl")
    header, _, *rest = CliRunner().invoke(app, ["export", "--store", "s"]).stdout.splitlines()
    (tmp_path / "cut.jsonl").write_text("\n".join([header, *rest]))
    done = importing("cut.jsonl --dry-run")
    assert done.exit_code == 1 and "has lost 1 of its" in done.output


def test_a_replys_rating_is_stored_once_and_does_not_undo_later_feedback(importing, tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps(RATED))
    assert "replies with a grade: 2" in importing("chat.json").output

    async def first_verdict(correction=None):
        async with TaskMem("s") as memory:
            (episode,) = [episode async for episode in memory.records("episode")]
            if correction is not None:
                await memory.add_messages(RATED[:2], verdict=correction, episode_id=episode.id)
            return succeeded(episode.steps[0].verdict)

    assert anyio.run(first_verdict, True) is False
    assert "Already known: 1 episode" in importing("chat.json").output
    assert anyio.run(first_verdict) is True


def test_one_refusal_is_printed_once(importing, tmp_path):
    (tmp_path / "junk.jsonl").write_text('{"a": 1}\n' * 9)
    done = importing("junk.jsonl")
    assert done.exit_code == 1 and done.output.count("no conversation was recognised") == 1
    assert "8 more: junk.jsonl:2" in done.output and "Skipped: 9" in done.output
