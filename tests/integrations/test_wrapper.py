"""with_memory, through the real SDK."""

import copy
import json

import httpx
import openai
import pydantic
import pytest
from fixtures import assistant, call, result, system, user
from hypothesis import given, settings
from hypothesis import strategies as st
from loopback import DROP, Raw, Reply, events
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response
from upstream import LESSON, QUESTION, chunk, has_block, serve_responses, sse, stored, teach

from taskmem import InputError, NotFoundError, TaskMemWarning, with_memory
from taskmem._core.runtime.backlog import Backlog
from taskmem.integrations._turns.exchange import Splitter

ASK = {"model": "m", "messages": [user(QUESTION)]}
LOOK_UP = Reply(tool_calls=[("look_up", {"order": 17})])


@pytest.fixture
def sdk(llm):
    with openai.OpenAI(**serve_responses(llm).client_kwargs) as client:
        yield client


@pytest.fixture
async def async_sdk(llm):
    async with openai.AsyncOpenAI(**serve_responses(llm).client_kwargs) as client:
        yield client


def episode_of(client, messages, **options):
    raw = client.chat.completions.with_raw_response.create(model="m", messages=messages, **options)
    return raw.headers["x-taskmem-episode"]


async def test_the_upstream_gets_the_block_and_the_store_gets_the_original(sdk, llm, memory):
    await teach(memory)
    messages = [system("Be brief."), user(QUESTION)]
    before = copy.deepcopy(messages)
    client = with_memory(sdk, memory, user_id="ann")  # In a running event loop, as in a notebook.
    reply = client.chat.completions.create(model="m", messages=messages, extra_body={"mirostat": 2})

    assert type(reply) is ChatCompletion and messages == before
    sent = llm.requests[-1]
    assert sent["messages"][0] == before[0] and LESSON in sent["messages"][-1]["content"]
    assert sent["mirostat"] == 2 and sent.headers["User-Agent"] == sdk.user_agent
    episode = client.memory.episode(reply.id)
    assert [message.content for message in episode.messages] == ["Be brief.", QUESTION, "OK."]
    assert episode.user == "ann" and episode.served


async def test_the_original_client_and_other_routes_get_no_memory(sdk, llm, memory):
    await teach(memory)
    client = with_memory(sdk, memory)
    sdk.chat.completions.create(**ASK)
    assert client.embeddings.create(model="e", input=QUESTION, encoding_format="float").data
    assert client.flush() and await memory.count() == 1
    assert not any(map(has_block, llm.requests))


class Answer(pydantic.BaseModel):
    done: bool


def _chat_helper(client):
    with client.chat.completions.stream(**ASK) as stream:
        return stream.get_final_completion().choices[0].message.content


def _responses_helper(client):
    with client.responses.stream(model="m", input=QUESTION) as stream:
        return stream.get_final_response().output_text


def _lines(client):
    with client.chat.completions.with_streaming_response.create(**ASK, stream=True) as response:
        chunks = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
    return "".join(each["choices"][0]["delta"].get("content", "") for each in chunks)


def _lazy_body(client):
    with client.responses.with_streaming_response.create(model="m", input=QUESTION) as response:
        return response.parse().output_text


WAYS = {
    "stream": lambda c: "".join(
        each.choices[0].delta.content or "" for each in c.chat.completions.create(**ASK, stream=True)
    ),
    "stream helper": _chat_helper,
    "parse": lambda c: c.chat.completions.parse(**ASK, response_format=Answer).choices[0].message.content,
    "options": lambda c: (
        c.with_options(timeout=9).copy().chat.completions.create(**ASK).choices[0].message.content
    ),
    "lines": _lines,
    "responses": lambda c: c.responses.create(model="m", input=QUESTION).output_text,
    "responses parse": lambda c: c.responses.parse(model="m", input=QUESTION, text_format=Answer).output_text,
    "responses helper": _responses_helper,
    "responses lazy body": _lazy_body,
}


@pytest.mark.parametrize("way", WAYS)
async def test_each_way_of_calling_recalls_and_records(sdk, llm, memory, way):
    await teach(memory)
    llm.default = '{"done": true}'
    client = with_memory(sdk, memory, "ann")
    assert WAYS[way](client) == llm.default
    assert client.flush() and has_block(llm.requests[-1])
    assert [step.action for step in await stored(memory) if step.user == "ann"] == [llm.default]


async def test_the_async_client_gives_the_sdks_own_types(async_sdk, llm, memory):
    await teach(memory)
    llm.script("One two.", "Three.", "Four five.", "Six.")
    client = with_memory(async_sdk, memory, "ann")
    stream = await client.chat.completions.create(**ASK, stream=True)
    assert isinstance(client, openai.AsyncOpenAI) and type(stream) is openai.AsyncStream
    assert {type(each) async for each in stream} == {ChatCompletionChunk}
    assert type(await client.with_options(timeout=9).chat.completions.create(**ASK)) is ChatCompletion
    async with client.responses.stream(model="m", input=QUESTION) as answer:
        await answer.get_final_response()
    assert type(await client.responses.create(model="m", input=[user(QUESTION)])) is Response
    assert await client.flush() and all(map(has_block, llm.requests))
    actions = {step.action for step in await stored(memory) if step.user}
    assert actions == {"One two.", "Three.", "Four five.", "Six."}


async def test_azure_and_an_older_http_library_keep_working(llm, memory):
    await teach(memory)
    llm.routes["/openai/deployments/m/chat/completions"] = "From Azure."
    endpoint = llm.url.removesuffix("/v1")
    azure = openai.AzureOpenAI(
        azure_endpoint=endpoint, api_key="k", api_version="1", http_client=httpx.Client()
    )
    with with_memory(azure, memory, "ann") as client:
        assert isinstance(client, openai.AzureOpenAI)
        assert WAYS["stream"](client.with_options(timeout=9)) == "From Azure."
    assert has_block(llm.requests[-1]) and await memory.count() == 2


@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_is_judged_when_its_result_comes(sdk, llm, make_memory, stream):
    seen = []
    memory = make_memory(eval_func=lambda messages: seen.append(messages[-1].content) or True)
    await memory.remember("Refunds go to the card.", pinned=True)
    client = with_memory(sdk, memory)
    llm.script(Reply("<think>Hm.</think>", tool_calls=LOOK_UP.tool_calls), "<think>So.</think>Done.")

    def ask(messages):
        reply = client.chat.completions.create(model="m", messages=messages, stream=stream)
        assert not stream or list(reply)
        assert client.flush()

    ask([user(QUESTION)])
    assert not seen and [step.action for step in await stored(memory)] == ['look_up({"order": 17})']
    history = [user(QUESTION), call("look_up", "call_1_0", order=17), result("Shipped", "call_1_0")]
    ask(history)
    assert llm.requests[-1]["messages"] == [*llm.requests[0]["messages"], *history[1:]]
    assert sorted(seen) == ["Done.", "Shipped"]
    (episode,) = await stored(memory, "episode")
    assert [(step.result, step.verdict.correctness) for step in episode.steps] == [
        ("Shipped", True),
        ("", True),
    ]


async def test_the_block_can_go_in_the_system_prompt(sdk, llm, memory):
    await teach(memory)
    client = with_memory(sdk, memory, placement="system")
    client.chat.completions.create(**ASK)
    client.responses.create(model="m", instructions="Be brief.", input=QUESTION)
    chat, responses = llm.requests
    assert LESSON in chat["messages"][0]["content"] and chat["messages"][1:] == ASK["messages"]
    assert responses["instructions"].startswith("Be brief.") and LESSON in responses["instructions"]
    assert responses["input"] == QUESTION


@pytest.mark.parametrize("restart", [False, True])
async def test_previous_response_id_continues_the_episode(sdk, llm, make_memory, restart):
    memory = make_memory(eval_func=lambda _: True)
    llm.script(LOOK_UP, "Done.")
    client = with_memory(sdk, memory)
    first = client.responses.create(model="m", instructions="Be brief.", input=QUESTION)
    if restart:
        await memory.aclose()
        client = with_memory(sdk, make_memory(eval_func=lambda _: True))
    output = [{"type": "function_call_output", "call_id": first.output[0].call_id, "output": "Shipped"}]
    second = client.responses.create(model="m", previous_response_id=first.id, input=output)
    assert client.flush() and llm.requests[-1]["input"] == output
    episode = client.memory.episode(second.id)
    assert episode.id == client.memory.episode(first.id).id
    assert [(step.task, step.result) for step in episode.steps] == [(QUESTION, "Shipped"), (QUESTION, "")]
    assert all(step.verdict for step in episode.steps)


@pytest.mark.parametrize("options", [{}, {"project": "shop", "share": True}])
async def test_a_held_history_that_is_redacted_or_clipped_in_the_store_is_stored_once(
    sdk, llm, memory, options
):
    client, said = with_memory(sdk, memory, "ann", **options), f"I am ann@example.com, key ghp_{'a1B2' * 9}"
    llm.script(Reply(said, tool_calls=[("look_up", {"who": said})]), LOOK_UP, said, "Done.")
    reply = client.responses.create(model="m", instructions="Be brief.", input=said)
    for text in (f"{said} " + "word " * 30_000, "Shipped"):
        output = [{"type": "function_call_output", "call_id": reply.output[-1].call_id, "output": text}]
        reply = client.responses.create(model="m", previous_response_id=reply.id, input=output)
    client.responses.create(model="m", previous_response_id=reply.id, input="Thanks")
    assert client.flush() and (await memory.count("episode"), await memory.count("step")) == (1, 4)


async def test_a_conversation_that_the_provider_holds_is_one_episode(sdk, memory):
    client = with_memory(sdk, memory)
    for words in ("Hello", QUESTION):
        client.responses.create(model="m", conversation="conv_1", input=words)
    assert [m.content for m in (await memory.episode("conv_1")).messages][1:] == [
        "Hello",
        "OK.",
        QUESTION,
        "OK.",
    ]


@pytest.mark.parametrize("held_as", ["previous_response_id", "conversation"])
async def test_workers_take_turns_at_a_history_that_the_provider_holds(
    sdk, make_memory, monkeypatch, held_as
):
    write = Backlog.write
    monkeypatch.setattr(Backlog, "write", lambda *given, delay=0: write(*given, delay=0.3))
    monkeypatch.setattr("taskmem.integrations._turns.outage._WRITE_SECONDS", 60)
    judged = []
    workers = [with_memory(sdk, make_memory(eval_func=judged.append)) for _ in range(2)]
    said, name = ["Hello", QUESTION, "Thank you"], "conv_1" if held_as == "conversation" else None
    for worker, words in zip([*workers, workers[0]], said, strict=True):
        reply = worker.responses.create(model="m", input=words, **{held_as: name})
        name = name if held_as == "conversation" else reply.id
    assert all(worker.flush() for worker in workers)
    assert [message.content for message in max(judged, key=len) if message.role == "user"] == said
    assert (workers[0].memory.count("episode"), workers[0].memory.count("step")) == (1, 3)


@pytest.mark.parametrize("options", [{}, {"user_id": "ann", "project": "shop", "share": True}])
async def test_an_answer_regenerated_in_another_worker_is_a_new_episode(sdk, make_memory, options):
    one, other = (with_memory(sdk, make_memory(), **options) for _ in range(2))
    first = one.responses.create(model="m", input=QUESTION)
    replies = [
        worker.responses.create(model="m", input=words, previous_response_id=first.id)
        for worker, words in ((one, "Now."), (other, "Later."))
    ]
    assert one.flush() and other.flush()
    episodes = [one.memory.episode(reply.id) for reply in replies]
    said = [[message.content for message in each.messages if message.role == "user"] for each in episodes]
    assert said == [[QUESTION, "Now."], [QUESTION, "Later."]]


async def test_runs_with_one_opening_keep_their_own_episodes_and_outcomes(sdk, llm, memory):
    client = with_memory(sdk, memory)
    ids = {}
    for name in "ab":
        message = call("look_up", name, order=17)
        llm.script({"id": name, "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}]})
        ids[name] = episode_of(client, [user(QUESTION)])
    for name in "ab":
        assert (
            episode_of(client, [user(QUESTION), call("look_up", name, order=17), result(name, name)])
            == ids[name]
        )
    client.feedback("a", True)
    await memory.feedback(ids["b"], False)
    assert [(await memory.episode(ids[name])).outcome.correctness for name in "ab"] == [True, False]


async def test_a_retry_keeps_its_episode_and_a_regenerated_answer_starts_one(sdk, llm, make_memory):
    memory = make_memory()
    client = with_memory(sdk, memory)
    first = episode_of(client, [user("Hi")])
    history = [user("Hi"), assistant("OK."), user(QUESTION)]
    llm.script(500)
    with pytest.raises(openai.InternalServerError):
        episode_of(client, history)
    assert episode_of(client, history) == first
    llm.script("Again.")
    assert episode_of(client, history) != first

    await memory.aclose()
    later = with_memory(sdk, make_memory())
    assert episode_of(later, [*history, assistant("OK."), user("Thanks")]) == first


async def test_retries_of_a_history_that_is_new_to_memory_make_one_episode(sdk, llm, memory):
    client = with_memory(sdk, memory)
    history = [user(QUESTION), call("look_up", order=17), result("Shipped")]
    llm.script(500, 429)
    for _ in range(2):
        with pytest.raises(openai.APIStatusError):
            episode_of(client, history)
    last = episode_of(client, history)
    assert client.flush() and [episode.id for episode in await stored(memory, "episode")] == [last]


async def test_a_response_id_is_enough_for_feedback_through_a_view(sdk, memory):
    client = with_memory(sdk, memory.scoped(project="shop"))
    reply = client.chat.completions.create(**ASK, user="ann")
    with pytest.raises(NotFoundError):
        with_memory(sdk, memory.scoped(project="blog")).feedback(reply.id, False)
    client.feedback(episode_id=reply.id, outcome=True)
    assert (await memory.episode(reply.id)).outcome.correctness


async def test_a_long_conversation_is_stored_in_order(sdk, llm, memory):
    client = with_memory(sdk, memory)
    messages = []
    for n in range(12):
        llm.script(f"answer {n}")
        messages.append(user(f"question {n}"))
        messages.append(client.chat.completions.create(model="m", messages=messages).choices[0].message)
    assert client.flush()
    (episode,) = await stored(memory, "episode")
    assert [step.action for step in episode.steps] == [f"answer {n}" for n in range(12)]


async def test_users_do_not_see_each_other(sdk, llm, memory):
    ann, anyone = with_memory(sdk, memory, "ann"), with_memory(sdk, memory)
    reply = ann.chat.completions.create(**ASK, user="bob")
    with pytest.raises(NotFoundError):
        with_memory(sdk, memory, "bob").feedback(reply.id, False)
    ann.feedback(reply.id, (False, 0.0, LESSON))
    await teach(memory.scoped("(anonymous)"))

    def learns(**options):
        anyone.chat.completions.create(**ASK, **options)
        return LESSON in str(llm.requests[-1])

    assert learns(user="ann") and learns() and learns(extra_headers={"X-TaskMem-User": "ann"})
    assert "X-TaskMem-User" not in llm.requests[-1].headers
    assert not learns(user="bob")


@pytest.mark.parametrize("share", [False, True])
async def test_a_project_shares_steps_only_when_asked(sdk, llm, memory, share):
    ann, bob = (with_memory(sdk, memory, name, project="shop", share=share) for name in ("ann", "bob"))
    ann.memory.remember("Ann's card ends in 4242.", pinned=True)
    ann.feedback(ann.chat.completions.create(**ASK).id, (False, 0.0, LESSON))
    bob.chat.completions.create(**ASK)
    assert (LESSON in str(llm.requests[-1])) is share and "4242" not in str(llm.requests[-1])


async def test_a_stream_that_is_abandoned_or_broken_is_not_a_step(sdk, async_sdk, llm, memory):
    client = with_memory(sdk, memory)
    llm.default = "One two three four."
    with client.chat.completions.create(**ASK, stream=True) as stream:
        next(stream)
    with client.responses.create(model="m", input=QUESTION, stream=True) as stream:
        next(stream)
    async with await with_memory(async_sdk, memory).chat.completions.create(**ASK, stream=True) as stream:
        await anext(stream)
    llm.script(sse(events([chunk("Half")], done=False)), sse([*events([chunk("Half")], done=False), DROP]))
    assert list(client.chat.completions.create(**ASK, stream=True))
    with pytest.raises((openai.APIConnectionError, httpx.RemoteProtocolError)):  # By the SDK's version.
        list(client.chat.completions.create(**ASK, stream=True))
    assert client.flush() and await memory.count() == 0


async def test_a_stream_is_a_step_once_its_last_chunk_is_read(sdk, llm, memory):
    calls = [{"id": id, "function": {"name": "look_up", "arguments": f'{{"order": {id}}}'}} for id in "12"]
    pieces = events([chunk(tool_calls=calls[:1]), chunk(tool_calls=calls[1:]), chunk(finish_reason="stop")])
    llm.script(sse([piece.replace("\n", "\r\n") for piece in pieces]))
    client = with_memory(sdk, memory)
    stream = client.chat.completions.create(**ASK, stream=True)
    next(each for each in stream if each.choices[0].finish_reason)
    assert (await memory.episode("chatcmpl-1")).steps[0].tools == ("look_up", "look_up")
    stream.close()


@pytest.mark.parametrize("spell", [json.dumps, dict], ids=["text", "object"])
async def test_streamed_calls_with_one_index_and_no_id_stay_apart(sdk, llm, memory, spell):
    calls = [{"index": 0, "id": "", "function": {"name": "f", "arguments": spell({"n": n})}} for n in (1, 2)]
    llm.script(sse(events([*(chunk(tool_calls=[each]) for each in calls), chunk(finish_reason="stop")])))
    assert list(with_memory(sdk, memory).chat.completions.create(**ASK, stream=True))
    made = (await memory.episode("chatcmpl-1")).messages[-1].tool_calls
    assert [(each.name, each.arguments) for each in made] == [("f", '{"n": 1}'), ("f", '{"n": 2}')]


async def test_what_memory_cannot_read_goes_through(sdk, llm, memory):
    client = with_memory(sdk, memory)
    odd = [{"role": "narrator", "content": QUESTION}]
    with pytest.warns(TaskMemWarning, match="goes through unchanged"):
        client.chat.completions.create(model="m", messages=odd)
    assert llm.requests[-1]["messages"] == odd
    llm.script(Raw("<html>", content_type="text/html"), {"choices": []})
    with pytest.warns(TaskMemWarning, match="not stored"):
        assert client.chat.completions.create(**ASK) == "<html>"
    assert client.chat.completions.create(**ASK).choices == []
    assert client.flush() and await memory.count() == 0


@pytest.mark.parametrize(
    "options",
    [
        {"user_id": ""},
        {"placement": "top"},
        {"share": True},
        {"deadline": 0},
        {"budget": -1},
        {"condenser": 9},
    ],
)
async def test_bad_options_are_refused_at_once(sdk, memory, options):
    with pytest.raises(InputError):
        with_memory(sdk, memory, **options)


def test_bad_arguments_are_named(sdk):
    with pytest.raises(InputError, match=r"anthropic SDK.*not a str"):
        with_memory("client", "folder")
    with pytest.raises(InputError, match="a TaskMem, a folder or a URL"):
        with_memory(sdk, None)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from([b"data: a", b"\n", b"\r\n", b"\n\n", "北".encode()])), st.integers(1, 9))
def test_a_stream_is_cut_into_the_same_events_however_it_arrives(parts, size):
    whole = b"".join(parts)

    def split(step):
        splitter = Splitter()
        found = [event for at in range(0, len(whole), step) for event in splitter.feed(whole[at : at + step])]
        return [*found, *splitter.end()]

    assert split(size) == split(10_000) and b"".join(split(size)) == whole
