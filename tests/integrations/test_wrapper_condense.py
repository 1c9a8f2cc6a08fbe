"""The wrapper with a Condenser."""

import functools
import json
import threading

import anyio
import openai
import pytest
from fixtures import assistant, call, result, system, user
from loopback import Raw
from upstream import LESSON, QUESTION, serve_responses, stored, teach

from taskmem import Condenser, TaskMemWarning, with_memory
from taskmem._core.text.replies import share_that_fits
from taskmem._memory import service_of
from taskmem.testing import ScriptedChat

SUMMARY = "Eight orders were looked up."
OVERFLOW = Raw(json.dumps({"error": {"message": "Too long.", "code": "context_length_exceeded"}}), 400)
TURNS = [m for n in range(8) for m in (call("look_up", order=n), result(f"line {n} " * 100))]
HISTORY = [system("Be brief."), user(QUESTION), *TURNS]


@pytest.fixture
def sdk(llm):
    with openai.OpenAI(**serve_responses(llm).client_kwargs) as client:
        yield client


async def test_the_request_fits_with_its_block_and_the_real_steps_are_stored(sdk, llm, memory):
    await memory.remember(LESSON, pinned=True)
    condenser = Condenser(ScriptedChat(SUMMARY), 1200)
    tools = [{"type": "function", "function": {"name": "look_up", "description": "word " * 200}}]
    client = with_memory(sdk, memory, condenser=condenser)
    reply = client.chat.completions.create(model="m", messages=HISTORY, tools=tools)
    sent = llm.requests[-1]["messages"]
    assert SUMMARY in str(sent) and LESSON in str(sent) and condenser.count(sent, tools=tools) <= 1200
    episode = await memory.episode(reply.id)
    assert len(episode.steps) == 9 and SUMMARY not in str(episode)


async def test_a_history_that_is_condensed_at_first_sight_is_stored_once_without_reasoning(sdk, llm, memory):
    turns = ((assistant(f"<think>Hm.</think>Answer {n}."), user(f"line {n} " * 100)) for n in range(8))
    history = [user(QUESTION), *(message for turn in turns for message in turn)]
    client = with_memory(sdk, memory, condenser=Condenser(ScriptedChat(SUMMARY), 1200))
    client.chat.completions.create(model="m", messages=history)
    assert client.flush() and SUMMARY in str(llm.requests[-1])
    assert await memory.count() == 9 and "Hm." not in str(await stored(memory))


async def test_a_limit_that_was_guessed_too_low_does_not_stick(sdk, llm, memory):
    await memory.remember(LESSON, pinned=True)
    history = [system("word " * 500), user(QUESTION), assistant("Which card?"), user("The red one.")]
    client = with_memory(sdk, memory, condenser=Condenser(ScriptedChat(SUMMARY), 100_000))
    ask = {"model": "m", "messages": history, "extra_headers": {"X-TaskMem-Episode": "run"}}
    llm.script(OVERFLOW)
    with pytest.warns(TaskMemWarning, match="protected messages"), pytest.raises(openai.BadRequestError):
        client.chat.completions.create(**ask)
    client.chat.completions.create(**ask, max_tokens=10)
    assert LESSON in str(llm.requests[-1])


async def test_responses_keep_their_instructions_when_condensed(sdk, llm, memory):
    items = [user(QUESTION)]
    for n in range(8):
        items.append({"type": "function_call", "call_id": f"c{n}", "name": "look_up", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": f"c{n}", "output": f"line {n} " * 100})
    client = with_memory(sdk, memory, condenser=Condenser(ScriptedChat(SUMMARY), 1200))
    client.responses.create(model="m", instructions="Be brief.", input=items)
    sent = llm.requests[-1]
    assert (
        sent["instructions"] == "Be brief."
        and SUMMARY in str(sent["input"])
        and sent["input"][-1] == items[-1]
    )


async def test_an_overflow_is_retried_once_and_the_next_turn_is_spared_it(llm, memory):
    await teach(memory)
    llm.default = lambda request: OVERFLOW if len(request.raw) > 6000 else "Done."
    condenser = Condenser(ScriptedChat(SUMMARY), 100_000)
    async with with_memory(
        openai.AsyncOpenAI(**llm.client_kwargs), memory, "ann", condenser=condenser
    ) as client:
        answer = (await client.chat.completions.create(model="m", messages=HISTORY)).choices[0].message
        assert answer.content == "Done." and len(llm.requests) == 2
        await client.chat.completions.create(model="m", messages=[*HISTORY, answer, user("Thanks")])
        assert len(llm.requests) == 3
    assert [len(episode.steps) for episode in await stored(memory, "episode") if episode.user] == [10]


@pytest.mark.parametrize(
    ("reply", "condense", "requests"), [(OVERFLOW, True, 2), (OVERFLOW, False, 1), (400, True, 1)]
)
async def test_an_error_that_condensing_does_not_cure_reaches_the_caller(
    sdk, llm, memory, reply, condense, requests
):
    llm.default = reply
    client = with_memory(
        sdk, memory, condenser=Condenser(ScriptedChat(SUMMARY), 100_000) if condense else None
    )
    with pytest.raises(openai.BadRequestError):
        client.chat.completions.create(model="m", messages=HISTORY)
    assert len(llm.requests) == requests


async def test_a_request_that_cannot_be_condensed_goes_as_it_is(sdk, llm, memory):
    messages = [system("word " * 500), user(QUESTION)]
    client = with_memory(sdk, memory, condenser=Condenser(ScriptedChat(SUMMARY), 100))
    with pytest.warns(TaskMemWarning, match="protected messages"):
        client.chat.completions.create(model="m", messages=messages)
    assert llm.requests[-1]["messages"] == messages


@pytest.mark.parametrize(
    ("error", "share"),
    [
        ("maximum context length is 8192 tokens. However, you requested 16384 tokens (16000 tokens in", 0.4),
        ('{"type":"exceed_context_size_error","n_prompt_tokens":8192,"n_ctx":2048}', 0.2),
        ("prompt is too long: 400,000 tokens > 200,000 maximum", 0.4),
        ("Your input exceeds the context window of this model.", 0.5),
        (
            "This model's maximum context length is 32768 tokens. However, you requested 768 output tokens "
            "and your prompt contains 40000 input tokens, for a total of 40768 tokens.",
            0.64,
        ),
        ("input length and `max_tokens` exceed context limit: 160000 + 40000 > 120000, decrease it", 0.4),
        ("Invalid request: Your request exceeded model token limit: 4000", 0.4),
        ('{"code":400,"message":"Range of input length should be [1, 4000]","request_id":"a1-9999"}', 0.4),
        ('{"error":{"code":"1261","message":"Prompt exceeds max length"}}', 0.5),
        ("prompt token count of 128000 exceeds the limit of 64000", 0.4),
        ("The input token count (20000) exceeds the maximum number of tokens allowed (10000).", 0.4),
        ("This conversation won't fit in the model's context.", 0.5),
        ("输入长度超过了模型的上限", 0.5),
        ("max_tokens: 99999 > 64000, which is the maximum allowed number of output tokens", None),
        ("Invalid 'tools[0].name': string too long. Expected a string with maximum length 64.", None),
        ("1" * 99_999 + "max_" * 99_999, None),
        ("Rate limit of 30000 tokens a minute; you asked for 40000 tokens.", None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_overflow_says_how_much_would_fit(error, share):
    assert share_that_fits(error, 8000) == pytest.approx(share)


@pytest.mark.filterwarnings("ignore::taskmem.TaskMemWarning")
@pytest.mark.parametrize("hung", [["write"], ["read", "write"]], ids="+".join)
async def test_condensing_does_not_wait_for_a_store_that_is_down(sdk, llm, memory, monkeypatch, hung):
    back, gave_up, db = threading.Event(), [], service_of(memory).parts.db

    async def late(real, *args, **kwargs):
        with anyio.move_on_after(60) as waiting:
            while not back.is_set():
                await anyio.sleep(0.01)
        gave_up.append(waiting.cancelled_caught)
        return await real(*args, **kwargs)

    for name in hung:
        monkeypatch.setattr(db, name, functools.partial(late, getattr(db, name)))
    condenser = Condenser(ScriptedChat(SUMMARY), 1200)
    client = with_memory(sdk, memory, condenser=condenser, deadline=0.05 if "read" in hung else 60)
    client.chat.completions.create(model="m", messages=HISTORY)
    assert SUMMARY in str(llm.requests[-1]) and not gave_up
    back.set()
    assert client.flush()
    restarted = Condenser(chat := ScriptedChat("Another."), 1200, memory=memory.scoped("(anonymous)"))
    assert SUMMARY in str(await restarted.condense(HISTORY)) and not chat.calls
