"""Each provider's own blocks and items are read as the calls, results and errors that they are."""

import pytest
from fixtures import assistant, call, result, user

from taskmem import AssistantMessage, InputError, SystemMessage, ToolCall, ToolMessage, UserMessage
from taskmem._core.history.parse import MAX_PARTS, parse
from taskmem._core.model.messages import render
from taskmem._core.text.replies import without_reasoning

CITY = {"city": "Oslo"}


def turns(key, ask, use, answer, reply, *, agent="assistant", tool="user"):
    said = [("user", [ask]), (agent, use), (tool, [answer]), (agent, [reply])]
    return [{"role": role, key: parts} for role, parts in said]


def shapes(failed):
    error = {"isError": True} if failed else {}
    ask, reply = {"text": "Rain?"}, {"text": "No."}
    typed = ({"type": "text", **ask}, {"type": "text", **reply})
    response = {"error" if failed else "output": "dry"}
    used = {"toolUseId": "c", "content": [{"text": "dry"}], "status": "error" if failed else "success"}
    kept = {"state": "output-error", "errorText": "dry"} if failed else {"state": "done", "output": "dry"}
    return {
        "gemini": turns(
            "parts",
            ask,
            [
                {"text": "Hm", "thought": True},
                {"thoughtSignature": "x", "functionCall": {"name": "sky", "args": CITY}},
            ],
            {"function_response": {"name": "sky", "response": response}, "text": None},
            reply,
            agent="model",
        ),
        "bedrock": turns(
            "content",
            ask,
            [
                {"reasoningContent": {}},
                {"toolUse": {"toolUseId": "c", "name": "sky", "input": CITY}},
                {"cachePoint": {}},
            ],
            {"toolResult": used},
            reply,
        ),
        "ai sdk": turns(
            "content",
            typed[0],
            [{"type": "tool-call", "toolCallId": "c", "toolName": "sky", "input": CITY}],
            {
                "type": "tool-result",
                "toolCallId": "c",
                "output": {"type": "error-text" if failed else "text", "value": "dry"},
            },
            typed[1],
            tool="tool",
        ),
        "ai sdk ui": [
            {"role": "user", "parts": [typed[0]]},
            {
                "role": "assistant",
                "parts": [
                    {"type": "step-start"},
                    {"type": "tool-sky", "toolCallId": "c", "input": CITY, **kept},
                ],
            },
            {"role": "assistant", "parts": [typed[1]]},
        ],
        "opentelemetry": turns(
            "parts",
            {"type": "text", "content": "Rain?"},
            [{"type": "tool_call", "id": "c", "name": "sky", "arguments": CITY}],
            {"type": "tool_call_response", "id": "c", "response": "dry", **error},
            {"type": "text", "content": "No."},
            tool="tool",
        ),
        "inspect": [
            {"role": " User ", "message": "Rain?"},
            {**assistant(""), "tool_calls": [{"id": "c", "function": "sky", "arguments": CITY}]},
            {
                **result("" if failed else "dry"),
                "function": "sky",
                "error": {"message": "dry"} if failed else None,
            },
            {"role": "assistant", "message": {"content": [typed[1]]}},
        ],
        "mcp": [
            user("Rain?"),
            {"type": "mcp_call", "id": "c", "name": "sky", "arguments": CITY, **response},
            assistant("No."),
        ],
    }


@pytest.mark.parametrize("failed", [False, True])
@pytest.mark.parametrize("shape", shapes(False))
def test_a_call_and_its_result_or_error_are_read(shape, failed):
    ask, use, answer, reply = parse(shapes(failed)[shape])
    assert [render(m) for m in (ask, use, reply)] == ["Rain?", 'sky({"city": "Oslo"})', "No."]
    assert (answer.role, bool(answer.is_error)) == ("tool", failed)
    assert answer.content == ('{"error": "dry"}' if failed and shape == "gemini" else "dry")


@pytest.mark.parametrize(
    ("item", "read"),
    [
        ({"type": "apply_patch_call", "operation": {"path": "a"}}, ['apply_patch({"path": "a"})']),
        ({"type": "computer_call", "actions": [{"type": "wait"}]}, ['computer([{"type": "wait"}])']),
        ({"type": "function_call", "name": "find", "namespace": "crm", "arguments": ""}, ["crm.find({})"]),
        ({"type": "program", "call_id": "p", "code": "f()"}, ["program(f())"]),
        ({"type": "program_output", "call_id": "p", "result": "7"}, ["7"]),
        (
            {"type": "code_interpreter_call", "code": "1+1", "outputs": [{"type": "logs", "logs": "2"}]},
            ["code_interpreter(1+1)", '{"type": "logs", "logs": "2"}'],
        ),
        ({"type": "image_generation_call", "result": "QUJD"}, ["image_generation({})", "[image]"]),
        (
            {"type": "computer_call_output", "output": {"type": "computer_screenshot", "file_id": "f"}},
            ["[image]"],
        ),
        ({"type": "current_time_reminder", "current_time": 1}, []),
        ({"type": "additional_tools", "role": "developer", "tools": [{}]}, []),
        ({"id": "msg_1"}, []),
        ({"type": "agent_message", "content": "From a peer"}, ["[agent_message]"]),
        (user([{"type": "text", "text": "See"}, {"type": "hologram", "bytes": "QUJD"}]), ["See\n[hologram]"]),
        (user([{"type": "hologram", "bytes": "QUJD"}]), ["[hologram]"]),
        ({"role": "user", "parts": [{"hologram": {"a": 1}}]}, ["[hologram]"]),
        ({"role": "system", "content": [{"type": "tool_addition", "tool": {}}]}, ["[tool_addition]"]),
        ({"role": "system", "output_config": {"effort": "low"}}, [""]),
        (assistant([{"type": "compaction", "content": "So far", "encrypted_content": "x"}]), []),
        (
            assistant(
                [{"type": "web_search_tool_result", "content": [{"type": "hit", "encrypted_content": "x"}]}]
            ),
            ["", '{"type": "hit"}'],
        ),
    ],
)
def test_an_item_keeps_what_it_says_and_nothing_opaque(item, read):
    assert [render(message) for message in parse([user("Go."), item])[1:]] == read


@pytest.mark.parametrize(
    "item",
    [
        {"type": "apply_patch_call_output", "status": "failed"},
        {"type": "web_search_call", "action": {}, "status": "failed"},
        {
            "type": "shell_call_output",
            "output": [{"stdout": "", "outcome": {"type": "exit", "exit_code": 2}}],
        },
        {"type": "function_call_output", "output": "boom", "extra": {"returncode": 1}},
        user([{"type": "web_search_tool_result", "content": {"type": "web_search_tool_result_error"}}]),
    ],
)
def test_a_failure_is_marked_wherever_the_provider_states_it(item):
    assert parse([item])[-1].is_error
    assert not parse([result([{"type": "job", "status": "failed", "exit_code": 1}])])[0].is_error


def test_an_unknown_item_neither_ends_a_turn_nor_stands_for_a_history():
    one = {"type": "function_call", "name": "f", "arguments": "{}"}
    assert parse([one, {"type": "novel"}, one]) == [
        AssistantMessage("", (ToolCall("f"),) * 2),
        SystemMessage("[novel]"),
    ]
    with pytest.raises(InputError, match=r"\[novel\] are no messages"):
        parse([{"type": "novel", "content": "Hi"}])


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"role": "user", "utterance": "Hi"}, "text under 'utterance'"),
        ({"role": "assistant", "content": "", "body": "It is dry."}, "text under 'body'"),
        ({"role": "tool", "payload": {"a": 1}}, "text under 'payload'"),
        ({"role": "assistant", "content": "On it.", "apiCalls": [{"f": 1}]}, "calls under 'apiCalls'"),
        (user([""] * (MAX_PARTS + 1)), "200,000 parts"),
        (user([{"type": "tool_result", "content": [""] * MAX_PARTS}]), "200,000 parts"),
    ],
    ids=range(6),
)
def test_a_message_that_cannot_be_read_is_refused_with_its_place(item, cause):
    with pytest.raises(InputError, match=rf"messages\[1\].*({cause})"):
        parse([user("Go."), item])


def test_a_message_that_is_empty_is_no_fault():
    blank = [{**assistant(None), "agent": "main", "reasoning_content": "Hm, so."}, result(None)]
    assert [(m.role, m.content) for m in parse(blank)] == [("assistant", ""), ("tool", "")]


def test_the_users_calls_and_their_results_stay_the_users():
    toggled = {**call("toggle", on=True), "role": "user"}
    read = parse([toggled, result("Off"), call("check"), result("Fine")])
    assert read[:2] == [
        UserMessage('[the user called] toggle({"on": true})'),
        UserMessage("[result for the user] Off"),
    ]
    assert isinstance(read[3], ToolMessage)


async def test_who_spoke_is_stored_and_shown(memory):
    def chat(first, agent):
        return [{**user("I am vegan."), "name": first}, {**call("book"), "name": agent}]

    recorded = await memory.add_messages(chat("Priya", "booker"))
    episode = await memory.episode(recorded.episode_id)
    assert [m.name for m in episode.messages] == ["Priya", "booker"]
    assert episode.steps[0].action == "booker: book({})"
    assert (await memory.add_messages(chat("Priya", None))).step_ids == []
    assert (await memory.add_messages(chat("Olaf", "booker"))).step_ids


@pytest.mark.parametrize(
    "answer",
    [
        "Put it in a <reasoning> tag, then answer.",
        "Use `<think>` to open and `</think>` to close.",
        "Write <thinking>like this</thinking>\nand go on.",
        "End it with </think> and answer.",
        "Like so:\n```xml\n<reasoning>\nwhy\n</reasoning>\n```",
        "请使用<think>标签。",
    ],
)
def test_an_answer_that_mentions_a_reasoning_tag_stays_whole(answer):
    assert without_reasoning(answer) == answer == without_reasoning(f"<think>Use ```.</think>\n{answer}")
