"""`learn_with` has the memory learn through the wrapped client."""

import gc
import inspect

import anthropic
import openai
import pytest
from fixtures import user
from upstream import LESSON, QUESTION, stored

from taskmem import InputError, with_memory

CLIENTS = [
    openai.OpenAI,
    openai.AsyncOpenAI,
    openai.AzureOpenAI,
    openai.AsyncAzureOpenAI,
    anthropic.Anthropic,
    anthropic.AsyncAnthropic,
]


async def done(result):
    return await result if inspect.isawaitable(result) else result


@pytest.mark.parametrize("wrapped_before", [False, True])
@pytest.mark.parametrize("kind", CLIENTS)
async def test_the_named_model_learns_and_its_calls_are_no_runs(llm, memory, kind, wrapped_before):
    def answer(request):
        text = f"- {LESSON}" if request["model"] == "teacher" else "Refunded."
        return {"id": "m1", "content": [{"type": "text", "text": text}]} if "max_tokens" in request else text

    paths = (
        "messages",
        "chat/completions",
        *(f"deployments/{m}/chat/completions" for m in ("agent", "teacher")),
    )
    llm.routes |= {f"/v1/{path}": answer for path in paths}
    is_claude = "Anthropic" in kind.__name__
    options = {"api_version": "1"} if "Azure" in kind.__name__ else {}
    url = llm.url.removesuffix("/v1") if is_claude else llm.url
    sdk = kind(base_url=url, api_key="k", default_headers={"X-Team": "shop"}, **options)
    client = with_memory(with_memory(sdk, memory) if wrapped_before else sdk, memory, learn_with="teacher")

    route, limit = (client.messages, {"max_tokens": 9}) if is_claude else (client.chat.completions, {})
    reply = await done(route.create(model="agent", messages=[user(QUESTION)], **limit))
    await done(client.feedback(reply.id, (False, 0, LESSON)))
    assert await done(client.flush())
    await done(client.memory.learn())
    assert {(each["model"], each.headers["X-Team"]) for each in llm.requests[1:]} == {("teacher", "shop")}
    assert [rule.text for rule in await stored(memory, "rule")] == [LESSON]
    assert await memory.count("episode") == 1


def test_wrappers_of_one_folder_share_their_pending_work(llm, tmp_path):
    sdk = openai.OpenAI(**llm.client_kwargs)
    first = with_memory(sdk, tmp_path, learn_with="teacher")
    gc.collect()
    assert with_memory(sdk, tmp_path)._link.backlog is first._link.backlog


def test_a_blank_model_is_refused_at_once(llm, memory):
    with pytest.raises(InputError, match="name of a chat model"):
        with_memory(openai.OpenAI(**llm.client_kwargs), memory, learn_with="")
