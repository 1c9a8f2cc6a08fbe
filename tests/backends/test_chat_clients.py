import asyncio
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from loopback import DROP, HANG, Loopback, Raw, Reply, events

from taskmem import (
    AssistantMessage,
    ChatStreamChunk,
    InputError,
    LLMChatResponse,
    LocalChat,
    ModelError,
    OpenAIChatClient,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from taskmem._backends import hub
from taskmem._core.text.replies import without_reasoning
from taskmem.testing import ScriptedChat

HI = [UserMessage("Hi")]
PIECE = {"choices": [{"index": 0, "delta": {"content": "Half an"}}]}
needs_local = pytest.mark.skipif(not hub.has_local_extra(), reason="needs the extra 'local'")


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
async def chat(request, llm):
    async with OpenAIChatClient(model="m", stream=request.param, client_kwargs=llm.client_kwargs) as client:
        yield client


async def test_chunks_come_only_when_streaming_and_then_one_response(chat, llm):
    llm.script("Check the settings.")
    *chunks, response = [event async for event in chat.create_on_stream(HI)]
    assert (response.content, response.finish_reason) == ("Check the settings.", "stop")
    assert chunks == [ChatStreamChunk(word) for word in ("Check ", "the ", "settings.") if chat.stream]
    assert llm.requests == [
        {"model": "m", "stream": chat.stream, "messages": [{"role": "user", "content": "Hi"}]}
    ]


@pytest.mark.parametrize(
    ("reply", "content"),
    [
        ("<think>Hmm.</think>\nYes.", "Yes."),
        (Reply([{"type": "thinking", "text": "Hmm."}, {"type": "text", "text": "Yes."}]), "Yes."),
        (Reply("Yes.", usage=False), "Yes."),
    ],
)
async def test_odd_answers_are_read(chat, llm, reply, content):
    llm.script(reply)
    assert (await chat.create(HI)).content == content


async def test_a_cut_off_answer_says_so(chat, llm):
    llm.script(Reply("First,", finish_reason="length"))
    response = await chat.create(HI, stream_options={"include_usage": True})
    assert response == LLMChatResponse("First,", "length", 11, 7)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Reply(None), "no text"),
        (Reply(refusal="I cannot."), "refused.*I cannot"),
        (Reply("<think>So", finish_reason="length"), "token limit"),
        ({"choices": []}, "no choices"),
        ({"choices": None}, "no choices"),
        (Raw("<html>Sign in</html>", content_type="text/html"), "no choices"),
        (Raw("{not json"), "OpenAI-compatible"),
        (401, "OPENAI_API_KEY"),
        (404, "/v1"),
        (500, "500"),
        (DROP, "Connection"),
    ],
)
async def test_no_answer_is_a_model_error(chat, llm, reply, cause):
    llm.script(reply)
    with pytest.raises(ModelError, match=cause):
        await chat.create(HI)


@pytest.mark.parametrize(
    "ending", [[], [DROP], ["data: {oops\n\n"], events([{"error": {"message": "Busy"}}])]
)
async def test_a_broken_stream_is_not_taken_for_an_answer(llm, ending):
    llm.script(Raw([*events([PIECE], done=False), *ending], content_type="text/event-stream"))
    async with OpenAIChatClient("m", True, llm.client_kwargs) as chat:
        with pytest.raises(ModelError):
            await chat.create(HI)


async def test_a_hung_call_can_be_cancelled_and_the_client_used_again(chat, llm):
    with anyio.CancelScope() as scope:
        loop = asyncio.get_running_loop()
        llm.script(lambda _: loop.call_soon_threadsafe(scope.cancel) and HANG)
        await chat.create(HI)
    assert scope.cancelled_caught
    assert (await chat.create(HI)).content == "OK."


async def test_any_shape_of_message_is_sent_as_chat_completions(chat, llm):
    await chat.create(
        [
            {"role": "developer", "content": [{"type": "text", "text": "Be brief \ud800"}]},
            AssistantMessage(tool_calls=[ToolCall("look", '{"a": 1}')]),
            ToolMessage("seen"),
        ]
    )
    system, turn, result = llm.requests[0]["messages"]
    assert system == {"role": "system", "content": "Be brief \ufffd"}
    assert turn["tool_calls"][0]["function"] == {"name": "look", "arguments": '{"a": 1}'}
    assert result["tool_call_id"] == turn["tool_calls"][0]["id"] != ""


async def test_settings_reach_the_server_which_needs_no_key_and_is_retried(llm):
    llm.script(500, 429, "Third time.")
    async with OpenAIChatClient(
        "m",
        client_kwargs={"base_url": llm.url, "api_key": ""},
        inference_kwargs={"temperature": 0, "seed": 1},
        http_client_kwargs={"cookies": {"team": "a"}},
    ) as chat:
        assert (await chat.create("Hi", seed=2)).content == "Third time."
    last = llm.requests[-1]
    assert (last["temperature"], last["seed"], last.headers["Cookie"]) == (0, 2, "team=a")


async def test_errors_name_the_cure_and_no_secret(llm):
    with pytest.raises(ModelError, match="Set OPENAI_API_KEY"):
        await OpenAIChatClient("m").create(HI)
    with pytest.raises(InputError, match="base_uri"):
        await OpenAIChatClient("m", client_kwargs={**llm.client_kwargs, "base_uri": 1}).create(HI)
    key = "sk-" + "a1" * 12
    llm.script(Raw(json.dumps({"error": {"message": f"Bad key {key}"}}), 401))
    with pytest.raises(ModelError, match="Bad key") as caught:
        await OpenAIChatClient("m", client_kwargs=llm.client_kwargs).create(HI)
    assert key not in str(caught.value)


def test_one_client_serves_many_loops_and_threads():
    with Loopback(default=lambda request: request["messages"][0]["content"]) as llm:
        chat = OpenAIChatClient("m", client_kwargs=llm.client_kwargs)

        def ask(number):
            return anyio.run(chat.create, str(number), backend=("asyncio", "trio")[number % 2]).content

        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(ask, range(6))) == list("012345")
        assert ask(6) == "6"
        assert len(chat._clients._by_loop) == 1  # Clients of loops that ended are let go.


def test_making_clients_imports_nothing_heavy():
    code = (
        "import sys, taskmem; taskmem.OpenAIChatClient('m'); taskmem.SentenceTransformerEmbed();"
        "taskmem.OpenAIEmbed(); taskmem.LocalChat;"
        "sys.exit(sorted({'openai', 'torch', 'onnxruntime', 'huggingface_hub'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (" Plain. ", "Plain."),
        ("<think>a</think>One <THINK>b</THINK>two", "One two"),
        ("the template opened it</think>Answer", "Answer"),
        ("Answer<thinking>cut off", "Answer"),
        ("<think>a<think>b</think>c</think>Answer", "Answer"),
    ],
)
def test_reasoning_is_removed(text, answer):
    assert without_reasoning(text) == answer


async def test_scripted_chat_plays_its_script_and_repeats_the_last_reply():
    async def shout(messages):
        return messages[0].content.upper()

    chat = ScriptedChat([ModelError("down"), shout, "Two words"])
    with pytest.raises(ModelError, match="down"):
        await chat.create(HI)
    assert (await chat.create([{"role": "user", "content": "Hi"}])).content == "HI"
    assert (await chat.create(HI)).content == "Two words"
    assert [event.content async for event in chat.create_on_stream(HI)] == ["Two ", "words", "Two words"]
    assert chat.calls == [HI] * 4


def test_local_chat_without_its_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(hub, "has_local_extra", lambda: False)
    with pytest.raises(InputError, match=r'pip install ".\[local\]"'):
        LocalChat()


@pytest.fixture(scope="module")
def local():
    return LocalChat("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu", max_new_tokens=12)


@needs_local
async def test_local_chat_answers(local):
    [response] = [event async for event in local.create_on_stream("What is the capital of France?")]
    assert "Paris" in response.content
    assert response.finish_reason == "stop"
    with pytest.raises(ModelError, match="Shorten it"):
        await local.create("word " * 9000)


@needs_local
async def test_local_chat_runs_off_the_loop_and_stops_when_cancelled(local):
    await local.load()
    loop, threads = asyncio.get_running_loop(), []

    def on_token(*_):
        threads.append(threading.current_thread())
        loop.call_soon_threadsafe(scope.cancel)

    with local._load()[1].register_forward_pre_hook(on_token):
        with anyio.CancelScope() as scope:
            await local.create("Tell me a long story.")
        await local.load()  # Waits for the abandoned call to let go of the model.
    assert scope.cancelled_caught
    assert 1 <= len(threads) < 6
    assert threading.current_thread() not in threads


@needs_local
async def test_a_folder_without_a_model_is_a_model_error(tmp_path):
    with pytest.raises(ModelError, match="Cannot load"):
        await LocalChat(str(tmp_path)).load()
