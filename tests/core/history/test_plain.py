"""What nobody said is neither stored nor matched on."""

import json

import pytest
from fixtures import assistant, call, result, system, user

from taskmem._core.history import history
from taskmem._core.history.parse import parse
from taskmem._core.model.scope import Scope
from taskmem._core.text.frame import CLOSE, OPEN, plain

NOTE = "nabcdefgh2345"
BLOCK = f"{OPEN}\nReference data.\n- The green badge opens it. [{NOTE}]\n{CLOSE}"
PNG = "iVBORw0KGgo" + "QUJD" * 200


def read(messages):
    return history.read_history(parse(messages), Scope(), 200_000)


@pytest.mark.parametrize("own", ["Sunny\n", ""])
@pytest.mark.parametrize("attach", ["text", "part"])
def test_a_history_is_the_same_with_our_block_at_the_end_of_its_messages(own, attach):
    def run(add):
        return read(
            [system(add("Be brief.")), user(add("Rain?")), call("look"), result(add(own)), call("go")]
        )

    def add(text):
        parts = [text, BLOCK] if text else [BLOCK]
        return "\n\n".join(parts) if attach == "text" else [{"type": "text", "text": part} for part in parts]

    assert run(add).step_ids == run(str).step_ids
    assert run(add).served == [NOTE] * 3 and "badge" not in str(run(add).messages)


@pytest.mark.parametrize(
    "echo",
    [
        result(f"Found: {BLOCK} (cached)"),
        result(json.dumps({"memory": BLOCK})),
        result(json.dumps({"body": json.dumps([BLOCK]).replace("<", "\\u003c")})),
        result(repr({"memory": BLOCK})),
        result(BLOCK.removesuffix(CLOSE) + "[truncated]"),
        assistant(f"I was told:\n{BLOCK}"),
        call("delegate", prompt=f"Open it.\n{BLOCK}"),
    ],
    ids=range(7),
)
def test_an_echo_of_our_block_is_neither_stored_nor_credited(echo):
    found = read([user("Open the door."), call("recall"), echo])
    assert len(found.messages) == 3 and "badge" not in str(found.messages) and not found.served


@pytest.mark.parametrize(
    ("text", "read_as"),
    [
        ("\x1b[1m\x1b[38;5;9merror\x1b[0m\x1b(B: \x1b]8;;file:///a\x07a.rs\x1b]8;;\x07\x1b[K", "error: a.rs"),
        (json.dumps({"out": "\x1b[31m失败 😀\x1b[0m"}), '{"out": "失败 😀"}'),
        ("Got " + json.dumps({"body": json.dumps(["é"])}), 'Got {"body": "[\\"é\\"]"}'),
        (f"![](data:image/png;base64,{PNG}==)\nWhy?", "![]([image])\nWhy?"),
        (f"data:image/png;base64,{PNG}\nWhy?", "[image]\nWhy?"),
        (f"data:application/pdf;base64,{'A' * 76}\n{'B' * 76}\nCC== Why?", "[file] Why?"),
        (json.dumps({"screenshot": PNG}), '{"screenshot": "[image]"}'),
        ("1 a.py\n\n<system-reminder>\nIs it <malware>?\n</system-reminder>\n", "1 a.py"),
        ("<tool_use_error>No such file.</tool_use_error>", "No such file."),
        ("<persisted-output>\nToo large.\n</persisted-output>", "Too large."),
        (r'C:\Users\u12345 and "C:\\u12345" and "C:\Users\u12345"', None),
        ("grep '<system-reminder>x</system-reminder>' [0m", None),
    ],
    ids=range(12),
)
def test_a_result_is_read_as_a_person_would(text, read_as):
    assert plain(text, result=True) == (read_as or text) == plain(read_as or text, result=True)


def test_a_users_own_escapes_stay():
    assert read([user(text := 'Why does "\\u00e9" print oddly?')]).messages[0].content == text


def test_many_long_runs_are_redacted_once(monkeypatch):
    redacted = []
    monkeypatch.setattr(history, "redacted", lambda text: (redacted.append(len(text)) or text, frozenset()))
    runs = [[user(f"{run} {n} " + "lorem " * 20_000) for n in range(3)] for run in range(40)]
    first = [read(run) for run in runs]
    redacted.clear()
    assert [read(run) for run in runs] == first and not redacted
