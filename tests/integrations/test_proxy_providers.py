"""The proxy between each provider's own client and its API."""

import anthropic
import openai
import pytest
from _loops import APIS, client_for, tool_loop
from _provider import Provider
from fixtures import user
from flushing import flush
from proxies import serve  # noqa: F401
from upstream import QUESTION, has_block, stored

from taskmem import OpenAIChatClient
from taskmem.integrations._turns.link import Link

MESSAGE = {"id": "m1", "type": "message", "role": "assistant", "content": [{"type": "text", "text": "Hi."}]}


@pytest.mark.parametrize("api", APIS)
async def test_requests_only_grow_across_two_proxies(serve, memory, make_memory, api):
    for n in range(3):
        await memory.remember(f"Code ZX-{n}07 means lane {n}.")
    with Provider([("ship", {"parcel": n}) for n in range(3)]) as provider:
        urls = [serve(Link(memory=each), provider.url).url for each in (memory, make_memory())]
        clients = (client_for(api, url) for url in urls * 2)
        results = [f"Code ZX-{n}07" for n in range(3)]
        list(tool_loop(api, clients.__next__, "Be brief.", "Ship them", results, stream=True))
    assert (provider.hits, provider.refused) == (3, [])
    assert str(provider.served[-1].request).count("means lane") == 3


@pytest.mark.parametrize(("given", "sent"), [("own", "own"), ("secret", "operator")])
async def test_each_client_gives_its_key_or_the_token_in_its_own_header(serve, llm, memory, given, sent):
    await memory.remember("Be brief.", pinned=True)
    llm.routes |= {"/v1/messages": MESSAGE, "/v1/deployments/d/chat/completions": "Hi."}
    url = serve(token="secret", upstream_key="operator").url
    options = {"api_key": given, "default_headers": {"X-TaskMem-Token": "secret"} if given == "own" else {}}
    for base in (url, f"{url}/v1"):
        client = anthropic.Anthropic(base_url=base, **options)
        client.messages.create(model="m", max_tokens=9, messages=[user(QUESTION)])
    azure = openai.AzureOpenAI(azure_endpoint=url, api_version="1", **options)
    azure.chat.completions.create(model="d", messages=[user(QUESTION)])
    names = ("authorization", "x-api-key", "api-key")
    keys = [{(each.headers[name] or "").removeprefix("Bearer ") for name in names} for each in llm.requests]
    assert keys == [{sent, ""}] * 3 and llm.requests[2].headers["api-key"] == sent
    assert all(map(has_block, llm.requests))


async def test_a_distiller_that_is_pointed_at_the_proxy_is_not_recorded(serve, llm, memory, make_memory):
    chat = OpenAIChatClient("m", client_kwargs={"base_url": f"{serve().url}/v1", "api_key": "k"})
    learner = make_memory(chat_client=chat)
    await learner.add_messages([user(QUESTION), {"role": "assistant", "content": "No."}], outcome=False)
    assert await learner.learn() == 1 and await flush(memory, 20)
    assert len(llm.requests) == 1 and len(await stored(memory)) == 1


async def test_a_body_of_too_many_parts_is_refused_before_it_is_decoded(serve, llm):
    http, parts = serve().http, b'{"messages": [{"role": "user", "content": [%b[]]}]}' % (b"[]," * 500_000)
    refused = http.post("/v1/chat/completions", content=parts)
    assert (refused.status_code, refused.json()["error"]["code"]) == (413, "too_many_parts")
    assert http.post("/memory/feedback", content=parts).status_code == 413 and not llm.requests
