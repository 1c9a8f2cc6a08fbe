"""The ways that docs/wrapper.md shows for Gemini and LiteLLM, with their real SDKs on loopback.

Each SDK pins an older version of one of our dependencies, so neither is in the extra `test`.
To run these tests: pip install google-genai litellm
"""

import pytest
from fixtures import user
from upstream import QUESTION

from taskmem import Condenser
from taskmem.testing import ScriptedChat

NOTE = "Refunds need a receipt."
LANE = "Code ZX-107 means lane 1."


def candidate(part):
    return {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}


@pytest.fixture
def genai():
    return pytest.importorskip("google.genai")


@pytest.mark.parametrize("role", ["user", "tool"])
async def test_gemini_gets_advice_through_a_tool_loop_and_the_run_is_stored(genai, llm, memory, role):
    types = genai.types
    await memory.remember(NOTE, pinned=True)
    await memory.remember(LANE)
    llm.routes["/v1/models/m:generateContent"] = llm._next
    llm.script(candidate({"functionCall": {"name": "look", "args": {}}}), candidate({"text": "Done."}))
    client = genai.Client(
        api_key="k", http_options={"base_url": llm.url.removesuffix("/v1"), "api_version": "v1"}
    )

    async def turn(contents):
        contents = await memory.retrieval_update(contents)
        return [*contents, client.models.generate_content(model="m", contents=contents).candidates[0].content]

    contents = await turn([types.UserContent(QUESTION)])
    answer = types.Part.from_function_response(name="look", response={"output": "Code ZX-107"})
    contents = await turn([*contents, types.Content(role=role, parts=[answer])])
    first, second = (request["contents"] for request in llm.requests)
    assert NOTE in str(first) and second[:1] == first and LANE in str(second[2])
    episode = await memory.episode((await memory.add_messages(contents)).episode_id)
    assert [message.content for message in episode.messages] == [QUESTION, "", "Code ZX-107", "Done."]


async def test_geminis_contents_are_condensed_to_contents(genai):
    types = genai.types
    contents = [types.UserContent(QUESTION)]
    for rows in (*[100] * 20, 9000):
        answer = types.Part.from_function_response(name="look", response={"output": "row " * rows})
        contents += [types.ModelContent(types.Part.from_function_call(name="look", args={}))]
        contents += [types.UserContent(answer)]
    condenser = Condenser(ScriptedChat("Rows were read."), 2000)
    sent = await condenser.condense(contents)
    assert condenser.count(sent) <= 2000 and all(isinstance(item, types.Content) for item in sent)
    assert "Rows were read." in sent[1].parts[0].text and sent[-1].parts[0].function_response


@pytest.mark.filterwarnings("ignore:.*`ReadOnly` qualifier")
@pytest.mark.parametrize("model", ["openai/m", "hosted_vllm/m"])
async def test_litellm_gets_advice_and_its_replies_are_stored(llm, memory, monkeypatch, model):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # Else importing it fetches a price list.
    litellm = pytest.importorskip("litellm")
    await memory.remember(NOTE, pinned=True)
    messages = await memory.retrieval_update([user(QUESTION)], placement="end")
    reply = litellm.completion(model=model, messages=messages, api_base=llm.url, api_key="k")
    recorded = await memory.add_messages([*messages, reply.choices[0].message])
    assert NOTE in str(llm.requests[0]["messages"])
    assert [message.content for message in (await memory.episode(recorded.episode_id)).messages] == [
        QUESTION,
        "OK.",
    ]
