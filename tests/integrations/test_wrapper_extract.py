"""Notes taken by the wrapper, in the background and inline."""

import openai
import pytest
from fixtures import assistant, call, result, user
from loopback import Reply, events
from upstream import chunk, serve_responses, sse, stored

from taskmem import InputError, TaskMemWarning, with_memory
from taskmem.testing import ScriptedChat

SAID = "I live in Oslo."
NOTE = "The user lives in Oslo."
ANSWER = "Noted, as 1 < 2."
WITH_NOTES = f"{ANSWER}\n<taskmem-notes>\n- fact: {NOTE}\n</taskmem-notes>"
ASK = {"model": "m", "messages": [user(SAID)]}


@pytest.fixture
def sdk(llm):
    with openai.OpenAI(**serve_responses(llm).client_kwargs) as client:
        yield client


def chat_stream(client):
    return "".join(
        c.choices[0].delta.content or "" for c in client.chat.completions.create(**ASK, stream=True)
    )


def responses_stream(client):
    seen = list(client.responses.create(model="m", input=SAID, stream=True))
    text = "".join(event.delta for event in seen if event.type == "response.output_text.delta")
    assert "Oslo" not in str(seen) and seen[-1].response.output_text == text
    return text


WAYS = {
    "chat": lambda client: client.chat.completions.create(**ASK).choices[0].message.content,
    "chat stream": chat_stream,
    "responses": lambda client: client.responses.create(model="m", input=SAID).output_text,
    "responses stream": responses_stream,
}


@pytest.mark.parametrize("way", WAYS)
async def test_inline_notes_are_kept_and_never_shown(sdk, llm, memory, way):
    llm.script(WITH_NOTES, "Ends in <task")
    client = with_memory(sdk, memory, "ann", extract="inline")
    assert WAYS[way](client) == ANSWER and client.flush()
    assert len(llm.requests) == 1 and "<taskmem-notes>" in str(llm.requests[0])
    (note,) = await stored(memory, "note")
    (step,) = await stored(memory)
    assert (note.text, note.user, note.provenance.source, step.action) == (
        NOTE,
        "ann",
        step.episode_id,
        ANSWER,
    )
    assert WAYS[way](client) == "Ends in <task"


@pytest.mark.filterwarnings("ignore:The model wrote notes")
@pytest.mark.parametrize("way", WAYS)
async def test_a_model_that_writes_only_notes_is_asked_again_without_them(sdk, llm, memory, way):
    llm.script("<taskmem-notes>\n- KIND: one short sentence\n</taskmem-notes>", ANSWER)
    client = with_memory(sdk, memory, "ann", extract="inline")
    assert WAYS[way](client) == ANSWER and client.flush()
    assert ["taskmem-notes" in str(request) for request in llm.requests] == [True, False]
    assert [step.action for step in await stored(memory)] == [ANSWER]


@pytest.mark.filterwarnings("ignore:The model wrote notes")
@pytest.mark.parametrize("beside", [{"function_call": None, "tool_calls": []}, {"reasoning_content": "Hm."}])
async def test_neither_an_empty_field_nor_reasoning_passes_for_an_answer(sdk, llm, memory, beside):
    notes = {"role": "assistant", "content": WITH_NOTES.removeprefix(ANSWER), **beside}
    llm.script({"choices": [{"index": 0, "message": notes, "finish_reason": "stop"}]}, ANSWER)
    assert WAYS["chat"](with_memory(sdk, memory, "ann", extract="inline")) == ANSWER


@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_with_notes_is_an_answer_and_keeps_its_arguments(sdk, llm, memory, stream):
    llm.script(Reply(WITH_NOTES.removeprefix(ANSWER), tool_calls=[("write", {"text": WITH_NOTES})]))
    client = with_memory(sdk, memory, "ann", extract="inline")
    list(client.chat.completions.create(**ASK, stream=stream))
    assert client.flush() and len(llm.requests) == 1 and await memory.count("note") == 1
    assert [step.action.count("<taskmem-notes>") for step in await stored(memory)] == [1]


@pytest.mark.filterwarnings("ignore:The model wrote notes")
async def test_an_async_stream_of_only_notes_is_asked_again(llm, memory):
    llm.script(WITH_NOTES.removeprefix(ANSWER), ANSWER, WITH_NOTES)
    async with with_memory(
        openai.AsyncOpenAI(**llm.client_kwargs), memory, "ann", extract="inline"
    ) as client:
        for _ in range(2):
            stream = await client.chat.completions.create(**ASK, stream=True)
            assert "".join([c.choices[0].delta.content or "" async for c in stream]) == ANSWER


@pytest.mark.parametrize("ending", [[chunk(finish_reason="stop")], []], ids=["reason", "none"])
async def test_notes_split_at_every_character_are_stripped(sdk, llm, memory, ending):
    llm.script(*(sse(events([*map(chunk, text), *ending])) for text in (WITH_NOTES, "Ends in <task")))
    client = with_memory(sdk, memory, "ann", extract="inline")
    assert [chat_stream(client) for _ in range(2)] == [ANSWER, "Ends in <task"]
    assert client.flush() and await memory.count("note") == 1


async def test_structured_output_is_left_alone(sdk, llm, memory):
    llm.default = WITH_NOTES
    ann, bob = (with_memory(sdk, memory, name, extract="inline") for name in ("ann", "bob"))
    form = {"type": "json_object"}
    assert ann.chat.completions.create(**ASK, response_format=form).choices[0].message.content == WITH_NOTES
    assert bob.responses.create(model="m", input=SAID, text={"format": form}).output_text == WITH_NOTES
    assert not any("taskmem-notes" in str(request) for request in llm.requests)
    assert ann.flush() and await memory.count("note") == 0


async def test_background_notes_come_once_from_the_original_words_and_stay_with_their_user(
    sdk, llm, make_memory
):
    extractor = ScriptedChat(f"- fact: {NOTE}")
    memory = make_memory(chat_client=extractor)
    ann, bob = (
        with_memory(sdk, memory, name, project="shop", share=True, extract=mode, budget=0)
        for name, mode in (("ann", "background"), ("bob", None))
    )
    llm.script(Reply(tool_calls=[("weather", {})]))
    ann.chat.completions.create(**ASK)
    ann.chat.completions.create(model="m", messages=[user(SAID), call("weather"), result("Snow")])
    bob.chat.completions.create(**ASK)
    assert ann.flush() and len(extractor.calls) == 1 and SAID in extractor.calls[0][-1].content
    assert llm.requests[0]["messages"] == ASK["messages"]
    assert [(note.text, note.user) for note in await stored(memory, "note")] == [(NOTE, "ann")]


async def test_a_new_note_replaces_the_one_that_was_served(sdk, llm, memory):
    older = await memory.scoped("ann").remember("The user lives in Bergen.", pinned=True)
    llm.script(WITH_NOTES.replace(NOTE, f"{NOTE} (replaces {older.id})"))
    client = with_memory(sdk, memory, "ann", extract="inline")
    client.chat.completions.create(**ASK)
    assert client.flush() and [note.text for note in client.memory.recall("").notes] == [NOTE]


async def test_a_failing_extractor_costs_neither_the_reply_nor_the_step(sdk, make_memory):
    memory = make_memory(chat_client=ScriptedChat(RuntimeError("Down.")))
    client = with_memory(sdk, memory, "ann", extract="background")
    with pytest.warns(TaskMemWarning, match="Extracting notes failed"):
        assert WAYS["chat"](client) == "OK." and client.flush()
    assert await memory.count() == 1


async def test_background_extraction_needs_an_llm(sdk, memory):
    with pytest.raises(InputError, match="chat_client"):
        with_memory(sdk, memory, extract="background")


async def test_a_cited_note_is_credited_once(sdk, llm, memory):
    note = await memory.scoped("ann").remember(NOTE, pinned=True)
    llm.default = f"In Oslo [{note.id}]."
    client = with_memory(sdk, memory, "ann")
    history = [user("Where do I live?"), assistant(llm.default), user("Are you sure?")]
    for messages in (history[:1], history):
        client.chat.completions.create(model="m", messages=messages)
    assert client.flush() and (await memory.get(note.id)).wins == 1
