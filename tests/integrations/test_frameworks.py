"""The frameworks, as installed, driving a scripted model through their examples and their streams."""

import runpy
import sys
from types import SimpleNamespace

import openai
import pytest
from _provider import Provider
from flushing import flush
from loopback import Reply
from paths import ROOT
from upstream import LESSON, QUESTION, has_block, serve_responses, stored, teach

from taskmem import with_memory

EXAMPLES = ROOT / "examples"
LOOK_UP = Reply("Let me see.", tool_calls=[("look_up", {"order": 17})])


@pytest.fixture(autouse=True)
def _untraced(llm, monkeypatch):
    quiet = {
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "CREWAI_DISABLE_TELEMETRY": "true",
        "CREWAI_TRACING_ENABLED": "false",
        "LANGSMITH_TRACING": "false",
        "LANGCHAIN_TRACING_V2": "false",
    }
    for name, value in (serve_responses(llm).env | quiet).items():
        monkeypatch.setenv(name, value)


def run_example(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, "scripted"])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def look_up(order: int) -> str:
    """Find an order."""
    return "Shipped"


@pytest.fixture
async def taught(llm, make_memory):
    """A memory with a lesson, and a model that makes one call and then answers."""
    memory = make_memory(eval_func=lambda _: True)
    await teach(memory)
    llm.script(LOOK_UP, "It has shipped.")
    return memory


async def check_run(memory, llm):
    assert await flush(memory, 20)
    assert LESSON in str(llm.requests[0])
    (episode,) = [episode for episode in await stored(memory, "episode") if episode.user == "ann"]
    assert [(step.tools, step.result) for step in episode.steps] == [(("look_up",), "Shipped"), ((), "")]
    assert all(step.verdict for step in episode.steps) and episode.served
    assert episode.steps[-1].action == "It has shipped." and await memory.count() == 3


def test_the_langchain_example_learns_from_a_failed_call(llm, monkeypatch, capsys):
    calls = [Reply(tool_calls=[("book_room", {"day": day})]) for day in ("3 May", "2031-05-03")]
    llm.script(*calls, "Booked.", "Noted.")
    run_example("langchain_agent.py", monkeypatch)
    assert not has_block(llm.requests[0]) and "YYYY-MM-DD" in str(llm.requests[-1]["messages"])
    assert "YYYY-MM-DD" not in capsys.readouterr().out.partition("9 May")[2]


def test_the_openai_agents_example_learns_from_a_failed_call(llm, monkeypatch):
    calls = [Reply(tool_calls=[("convert", {"amount": 20, "currency": name})]) for name in ("euros", "EUR")]
    llm.script(*calls, "18 euros.", "Noted.")
    run_example("openai_agents.py", monkeypatch)
    assert not has_block(llm.requests[0]) and "ISO code" in str(llm.requests[-1]["input"])


@pytest.mark.parametrize("framework", ["pydantic_ai", "crewai"])
def test_an_example_learns_from_feedback(llm, monkeypatch, tmp_path, framework):
    monkeypatch.setenv("CREWAI_STORAGE_DIR", str(tmp_path))
    pytest.importorskip(framework)  # CrewAI holds other packages to older versions, so no extra has it.
    run_example(f"{framework}_agent.py", monkeypatch)
    assert ["three days' notice" in request["messages"][-1]["content"] for request in llm.requests] == [
        False,
        True,
    ]


@pytest.mark.parametrize("placement", ["end", "system"])
async def test_langchain_streams_and_keeps_the_block_out_of_its_state(llm, taught, placement):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    from taskmem.integrations.langchain import MemoryMiddleware

    middleware = MemoryMiddleware(taught, "ann", placement=placement)
    model = ChatOpenAI(model="m", streaming=True)
    agent = create_agent(model, [look_up], system_prompt="Be brief.", middleware=[middleware])
    messages = (await agent.ainvoke({"messages": [("user", QUESTION)]}))["messages"]
    assert messages[0].content == QUESTION and await middleware.aflush()
    assert has_block(llm.requests[0]["messages"][0]) is (placement == "system")
    await check_run(taught, llm)
    await taught.feedback(messages[-1].id, True)


@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
async def test_openai_agents_streams(llm, taught, api):
    import agents

    async with with_memory(openai.AsyncOpenAI(), taught, "ann") as client:
        model = getattr(agents, api)("m", client)
        agent = agents.Agent(name="Clerk", tools=[agents.function_tool(look_up)], model=model)
        run = agents.Runner.run_streamed(agent, QUESTION, run_config=agents.RunConfig(tracing_disabled=True))
        assert [event async for event in run.stream_events()] and run.final_output == "It has shipped."
    await check_run(taught, llm)


@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatModel"])
async def test_pydantic_ai_streams(llm, taught, api):
    from pydantic_ai import Agent
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    async def drain(_, events):
        async for _ in events:
            pass

    async with with_memory(openai.AsyncOpenAI(), taught, "ann") as client:
        agent = Agent(
            getattr(models, api)("m", provider=OpenAIProvider(openai_client=client)), tools=[look_up]
        )
        assert (await agent.run(QUESTION, event_stream_handler=drain)).output == "It has shipped."
    assert all(request["stream"] for request in llm.requests)
    await check_run(taught, llm)


async def test_one_langchain_agent_serves_many_users(llm, memory):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    from taskmem.integrations.langchain import MemoryMiddleware

    middleware, ask = MemoryMiddleware(memory), {"messages": [("user", QUESTION)]}
    agent = create_agent(ChatOpenAI(model="m"), middleware=[middleware])
    reply = agent.invoke(ask, context=SimpleNamespace(user_id="ann"))["messages"][-1]
    middleware.feedback(reply.id, (False, 0.0, LESSON))
    await agent.ainvoke(ask, context={"user_id": "ann"})
    agent.invoke(ask, {"configurable": {"user_id": "ann"}})
    agent.invoke(ask, context={"user_id": 7})
    agent.invoke(ask)
    named = MemoryMiddleware(memory, lambda context: context["customer"])
    create_agent(ChatOpenAI(model="m"), middleware=[named]).invoke(ask, context={"customer": "ann"})
    assert [LESSON in str(request) for request in llm.requests] == [False, True, True, False, False, True]


def ship(parcel: int) -> dict:
    """Ship a parcel."""
    return {"code": f"ZX-{parcel}07"}


@pytest.fixture
async def depot(memory):
    """A strict provider that makes three calls, and a note for each result."""
    for n in range(3):
        await memory.scoped("ann").remember(f"Code ZX-{n}07 means lane {n}.")
    with Provider([("ship", {"parcel": n}) for n in range(3)]) as provider:
        yield provider


def check_depot(depot):
    assert (depot.hits, depot.refused) == (3, [])
    assert str(depot.served[-1].request).count("means lane") == 3


async def test_langchain_requests_only_grow(depot, memory):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    from taskmem.integrations.langchain import MemoryMiddleware

    model = ChatOpenAI(model="m", base_url=depot.url)
    agent = create_agent(model, [ship], middleware=[MemoryMiddleware(memory, "ann")])
    assert not has_block(str(agent.invoke({"messages": [("user", "Ship them")]})))
    check_depot(depot)


@pytest.mark.parametrize("stream", [False, True])
async def test_pydantic_ai_requests_only_grow_on_anthropics_model(depot, memory, stream):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    from taskmem.integrations.pydantic_ai import MemoryCapability

    async def drain(_, events):
        async for _ in events:
            pass

    capability = MemoryCapability(memory)
    model = AnthropicModel("m", provider=AnthropicProvider(base_url=depot.url, api_key="k"))
    agent = Agent(model, tools=[ship], instructions="Be brief.", capabilities=[capability])
    ask = {"deps": SimpleNamespace(user_id="ann"), "event_stream_handler": drain if stream else None}
    run = await agent.run("Ship them", **ask)
    check_depot(depot)
    assert "means lane" not in str(run.all_messages_json()) and await capability.aflush()
    episode = await memory.episode(run.response.provider_response_id)
    assert (episode.user, len(episode.steps), episode.steps[0].result) == ("ann", 4, '{"code":"ZX-007"}')

    await memory.forget(next(note.id for note in await stored(memory, "note") if "lane 1" in note.text))
    await agent.run("Thanks", message_history=run.all_messages(), **ask)
    assert not depot.refused and str(depot.served[-1].request).count("signature") == 2


async def test_pydantic_ai_takes_advice_in_its_instructions_and_feedback_without_a_providers_id(memory):
    from pydantic_ai import Agent, ModelResponse, TextPart
    from pydantic_ai.models.function import FunctionModel

    from taskmem.integrations.pydantic_ai import MemoryCapability

    capability = MemoryCapability(memory, placement="system")
    model = FunctionModel(lambda _, info: ModelResponse([TextPart(str(LESSON in (info.instructions or "")))]))
    agent = Agent(model, capabilities=[capability])
    first = await agent.run(QUESTION)
    await capability.afeedback(first.response.provider_response_id, (False, 0.0, LESSON))
    second = await agent.run(QUESTION)
    assert (first.output, second.output) == ("False", "True") and LESSON not in str(second.all_messages())
