"""The proxy on a loopback port, between the real SDK and a scripted upstream."""

import asyncio
import json
import re
import signal
import socket
import subprocess
import sys
import threading

import openai
import pytest
from click.testing import CliRunner
from commands import app as command_line
from fixtures import assistant, call, result, user
from flushing import flush
from loopback import DROP, HANG, Raw, Reply, events
from proxies import KEY, serve  # noqa: F401
from upstream import LESSON, QUESTION, Endless, chunk, has_block, sse, stored, teach

from taskmem import ChromaDB, Condenser, TaskMem, TaskMemWarning, blocking
from taskmem.integrations._turns.link import Link
from taskmem.testing import InstantEmbed, ScriptedChat

ASK = {"model": "m", "messages": [user(QUESTION)]}
CHAT = "/v1/chat/completions"


@pytest.fixture
def proxy(serve):
    return serve()


@pytest.mark.parametrize("name", ["episode_id", "response_id"])
async def test_feedback_straight_after_a_reply_teaches_that_user_alone(proxy, llm, name):
    raw = proxy.sdk.chat.completions.with_raw_response.create(**ASK, user="安")
    id = raw.headers["x-taskmem-episode"] if name == "episode_id" else raw.parse().id
    body = {name: id, "verdict": {"correctness": False, "comment": LESSON}}
    assert (
        proxy.http.post("/memory/feedback", json=body, headers={"X-TaskMem-User": "bob"}).status_code == 404
    )
    assert proxy.http.post("/memory/feedback", json=body).status_code == 200

    proxy.http.post(CHAT, json=ASK, headers={"X-TaskMem-User": "安".encode()})
    assert list(proxy.sdk.responses.create(model="m", input=QUESTION, user="安", stream=True))
    proxy.sdk.chat.completions.create(**ASK, user="bob")
    proxy.sdk.chat.completions.create(**ASK)
    assert [LESSON in str(request) for request in llm.requests] == [False, True, True, False, False]
    assert {request.headers["X-TaskMem-User"] for request in llm.requests} == {None}


async def test_one_conversation_keeps_its_episode_and_is_judged_on_answers_alone(serve, llm, make_memory):
    seen = []
    memory = make_memory(eval_func=lambda messages: seen.append(messages[-1].content) or True)
    proxy = serve(Link(memory=memory))
    llm.script(Reply(tool_calls=[("look_up", {"order": 17})]), "<think>Surely right!</think>Done.", "Bye.")
    called = [user(QUESTION), call("look_up", order=17), result("Shipped")]
    ids = {
        proxy.http.post(CHAT, json={"messages": messages, "stream": True}).headers["x-taskmem-episode"]
        for messages in (called[:1], called, [*called, assistant("Done."), user("Thanks")])
    }
    assert await flush(memory, 20)
    assert len(ids) == 1 and sorted(seen) == ["Bye.", "Done.", "Shipped"]
    assert len(proxy.http.get(f"/memory/records/{ids.pop()}").json()["steps"]) == 3
    named = proxy.http.post(CHAT, json=ASK, headers={"X-TaskMem-Episode": "run-7"})
    assert named.headers["x-taskmem-episode"] == (await memory.episode("run-7")).id


async def test_requests_and_answers_arrive_intact(proxy, llm, memory):
    sent = b'{"messages": [ {"role":"user", "content":"Hi", "x": 1} ], "mirostat": 2.50}'
    error = '{"error": {"message": "Slow down.", "extra": [1]}}'
    answer = '{"choices": [{"message": {"content": "Hello"}}],  "timings": {"ms": 1.50}}'
    pieces = [": keep-alive\r\n\r\n", *events([chunk("Hi", "stop")])]
    llm.script(Raw(error, 429, headers={"Retry-After": "7"}), Raw(answer), sse(pieces), Raw("no", 400))

    users = ({"X-TaskMem-User": name} for name in "abc")  # None has anything to recall.
    refused, whole, streamed = (proxy.http.post(CHAT, content=sent, headers=each) for each in users)
    assert (refused.status_code, refused.text, refused.headers["retry-after"]) == (429, error, "7")
    assert (whole.text, streamed.text) == (answer, "".join(pieces))
    assert proxy.http.post(CHAT, content=b"{not json").status_code == 400
    assert [request.raw for request in llm.requests] == [sent, sent, sent, b"{not json"]

    await teach(memory)
    proxy.http.post(CHAT, json={**ASK, "mirostat": 2})
    assert has_block(llm.requests[-1]) and llm.requests[-1]["mirostat"] == 2


async def test_other_routes_pass_through(proxy, llm, memory):
    headers = {"Access-Control-Allow-Origin": "*", "Set-Cookie": "who=ann", "X-Request-Id": "r1"}
    llm.routes["/v1/models/a%2Fb"] = Raw('{"id": "a/b"}', headers=headers)
    for _ in range(2):
        answer = proxy.http.get("/v1/models/a%2Fb?x=1&y=%20")
    assert (answer.json(), answer.headers["x-request-id"]) == ({"id": "a/b"}, "r1")
    assert "access-control-allow-origin" not in answer.headers
    assert (llm.requests[-1].path, llm.requests[-1].headers["Cookie"]) == ("/v1/models/a%2Fb?x=1&y=%20", None)
    assert proxy.sdk.embeddings.create(model="e", input="a", encoding_format="float").data
    assert llm.requests[-1].headers["Authorization"] == f"Bearer {KEY}"
    assert proxy.http.delete("/v1/files/f").json()["error"]["type"] == "scripted"
    assert proxy.http.get("/v1/%2e%2e/slots").status_code == 400
    assert await memory.count() == 0


async def test_a_stream_is_relayed_as_it_comes_and_hanging_up_cancels_it(proxy, llm, memory):
    llm.script(endless := Endless())
    with proxy.sdk.chat.completions.create(**ASK, stream=True) as stream:
        assert next(stream).choices[0].delta.content == "more "
        assert not endless.cut.is_set()
    assert endless.cut.wait(20)
    assert proxy.http.get("/memory/records", params={"all": True}).json()["data"] == []


async def test_events_that_are_sent_as_plain_text_are_a_stream_too(proxy, llm, memory):
    endless = Endless()
    llm.script(
        lambda request: Raw(endless(request).body, content_type="text/plain"),
        Raw(events([chunk("Hi", "stop")]), content_type="text/plain"),
    )
    with proxy.sdk.with_options(timeout=20).chat.completions.create(**ASK, stream=True) as stream:
        assert next(stream).choices[0].delta.content == "more "
    assert list(proxy.sdk.chat.completions.create(**ASK, stream=True))
    assert (await memory.episode("chatcmpl-1")).steps[0].action == "Hi"


@pytest.mark.parametrize("share", [False, True])
async def test_feedback_may_leave_out_the_project_but_not_name_another(serve, memory, share):
    proxy = serve(Link(memory=memory, share=share))
    reply = proxy.sdk.chat.completions.create(**ASK, user="ann", extra_headers={"X-TaskMem-Project": "shop"})

    def status(**scope):
        body = {"response_id": reply.id, "verdict": True}
        return proxy.http.post("/memory/feedback", json=body, params=scope).status_code

    assert status(user="ann", project="blog") == status(project="blog") == 404
    assert status(user="ann") == status(project="shop") == 200
    assert status(user="bob") == 404


async def test_hanging_up_cancels_a_call_that_is_not_streamed(proxy, llm):
    endless = Endless()
    llm.script(lambda request: Raw(endless(request).body))
    with pytest.raises(openai.APITimeoutError):
        proxy.sdk.with_options(timeout=1).chat.completions.create(**ASK)
    assert endless.cut.wait(20)


async def test_an_upstream_that_fails_is_reported(serve, llm, memory):
    proxy = serve(timeout=0.5)
    llm.script(DROP, HANG, sse([*events([chunk("Half")], done=False), DROP]))
    with pytest.warns(TaskMemWarning, match="upstream"):
        assert [proxy.http.post(CHAT, json=ASK).status_code for _ in range(2)] == [502, 504]
        with pytest.raises(openai.APIConnectionError):
            list(proxy.sdk.chat.completions.create(**ASK, stream=True))
    assert await memory.count() == 0


@pytest.mark.parametrize(
    "error",
    [
        'data: {"error": {"message": "Out of memory."}}\n\n',
        'data: {"object": "error", "message": "Out of memory."}\n\n',
        'event: error\ndata: {"message": "Out of memory."}\n\n',
        'error: {"message": "Out of memory."}\n\n',
    ],
)
async def test_a_stream_that_reports_an_error_is_not_a_step_even_if_it_ends_well(proxy, llm, memory, error):
    pieces = [*events([chunk("Half")], done=False), error, *events([chunk(" way")])]
    llm.script(sse(pieces))
    assert proxy.http.post(CHAT, json={**ASK, "stream": True}).text == "".join(pieces)
    assert await flush(memory, 20) and await memory.count() == 0


async def test_64_streams_at_once_lose_no_step(proxy, llm, memory):
    together = threading.Barrier(64, timeout=60)

    def echo(request):
        together.wait()
        return f"About {request['user']}."

    async def ask(client, n):
        stream = await client.chat.completions.create(**ASK, user=f"u{n}", stream=True)
        return "".join([each.choices[0].delta.content or "" async for each in stream])

    llm.default = echo
    async with openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key=KEY, max_retries=0) as client:
        answers = await asyncio.gather(*(ask(client, n) for n in range(64)))
    assert await flush(memory, 60)
    expected = {f"u{n}": f"About u{n}." for n in range(64)}
    assert answers == list(expected.values())
    assert {step.user: step.action for step in await stored(memory)} == expected


async def test_memories_can_be_searched_listed_inspected_and_deleted(proxy, memory):
    await teach(memory.scoped("ann"))
    await memory.scoped("ann").remember("Ann pays by card.")
    get, ann = proxy.http.get, {"user": "ann"}
    assert LESSON in get("/memory/search", params={"q": QUESTION, **ann}).json()["text"]
    assert get("/memory/search", params={"q": QUESTION}).json()["text"] == ""
    assert get("/memory/records").json() == {"data": [], "has_more": False}
    assert get("/memory/records", params={"all": True, "limit": 1}).json()["has_more"]
    (step,) = get("/memory/records", params={"kind": "step", **ann}).json()["data"]
    path = f"/memory/records/{step['id']}"
    assert get(path, params=ann).json()["verdict"]["comment"] == LESSON
    assert get("/memory/stats").json()["pending"] == 0
    assert LESSON in get("/memory/report").text
    assert LESSON not in get("/memory/report", params={"user": "bob"}).text

    assert get(path, params={"user": "bob"}).status_code == 404
    assert proxy.http.delete(path, params={"user": "bob"}).status_code == 404
    assert proxy.http.delete(path, params=ann).status_code == 200
    assert await memory.count() == 0


async def test_the_routes_are_documented_and_explain_bad_input(proxy):
    page = proxy.http.get("/docs").text
    assert all(path in page for path in proxy.http.get("/openapi.json").json()["paths"])
    assert "response_id" in page and "<script" not in page
    for body, status, words in [
        ({"verdict": True}, 400, "episode_id"),
        ({"episode_id": "x", "verdict": {}}, 400, "blank"),
        ({"episode_id": "x", "verdict": "good"}, 400, "not a verdict"),
        ({"episode_id": "x", "verdict": True, "scor": 1}, 422, "scor"),
        ({"episode_id": "x", "verdict": False}, 404, "no episode"),
    ]:
        answer = proxy.http.post("/memory/feedback", json=body)
        assert answer.status_code == status and words in answer.json()["error"]["message"]
    for body in (
        [],
        {"episode_id": "x", "verdict": {"scor": 1}},
        {"episode_id": "x", "verdict": {"score": ""}},
    ):
        message = proxy.http.post("/memory/feedback", json=body).json()["error"]["message"]
        assert "object" in message and not re.search(r"\bdict|tuple|\bstr\b|None|Verdict", message)


async def test_a_browser_is_told_what_to_do(serve):
    proxy, browser = serve(token="open-sesame"), {"Accept": "text/html,*/*"}
    for path, headers, status, words in [
        ("/", {}, 401, "as the password"),
        ("/", {"Sec-Fetch-Site": "cross-site"}, 403, "in a new tab"),
        ("/<b>", {"X-TaskMem-Token": "open-sesame"}, 404, "<b>: Not Found. /docs lists"),
    ]:
        answer = proxy.http.get(path, headers=browser | headers)
        assert (
            answer.status_code == status and words in answer.text and "json" in answer.headers["content-type"]
        )
    assert "WWW-Authenticate" in proxy.http.get("/", headers=browser).headers


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "rebound.example.test"},
    ],
    ids=str,
)
async def test_web_pages_are_turned_away(proxy, llm, headers):
    for method, path in [
        ("POST", CHAT),
        ("OPTIONS", CHAT),
        ("GET", "/memory/records"),
        ("GET", "/memory/report"),
    ]:
        assert proxy.http.request(method, path, json=ASK, headers=headers).status_code == 403
    form = proxy.http.post(CHAT, content=json.dumps(ASK), headers={"Content-Type": "text/plain"})
    assert form.status_code == 415 and not llm.requests


async def test_a_token_guards_every_route_but_health_and_stays_here(serve, llm):
    proxy = serve(token="open-sesame", upstream_key="our-key")
    paths = ["/v1/models", "/memory/records", "/memory/stats", "/memory/report", "/docs", "/openapi.json"]
    for headers in ({}, {"X-TaskMem-Token": "open"}, {"Authorization": "Bearer other"}):
        assert {proxy.http.get(path, headers=headers).status_code for path in paths} == {401}
    assert proxy.http.get("/health").json() == {"status": "ok"} and not llm.requests
    assert proxy.http.get("/docs", auth=("", "open-sesame")).status_code == 200

    proxy.sdk.chat.completions.create(**ASK, extra_headers={"X-TaskMem-Token": "open-sesame"})
    proxy.sdk.with_options(api_key="open-sesame").chat.completions.create(**ASK)
    assert [request.headers["Authorization"] for request in llm.requests] == [
        f"Bearer {KEY}",
        "Bearer our-key",
    ]
    assert "open-sesame" not in "".join(str(request.headers) for request in llm.requests)


async def test_bodies_have_a_limit(serve, llm):
    proxy = serve(max_body=1000)
    assert proxy.http.post(CHAT, json={**ASK, "pad": "x" * 1000}).status_code == 413
    assert proxy.http.post("/memory/feedback", content=iter([b"x" * 600] * 2)).status_code == 413
    assert not llm.requests and proxy.http.post(CHAT, json=ASK).status_code == 200


async def test_an_overflow_is_condensed_and_tried_once_more(serve, llm, memory):
    proxy = serve(Link(memory=memory, condenser=Condenser(ScriptedChat("So far so good."), 100_000)))
    history = [user(QUESTION)]
    for n in range(8):
        history += [call("look_up", order=n), result(f"line {n} " * 100)]
    overflow = Raw('{"error": {"code": "context_length_exceeded"}}', 400)
    llm.script(overflow, "Done.", overflow, overflow)
    assert proxy.http.post(CHAT, json={"messages": history, "stream": True}).status_code == 200
    assert "So far so good." in str(llm.requests[1]) and len(llm.requests[1].raw) < len(llm.requests[0].raw)
    assert proxy.http.post(CHAT, json={"messages": history}).text == overflow.body
    assert len(llm.requests) == 4


@pytest.mark.parametrize("header", ["User", "Project", "Episode", "Tags"])
async def test_a_header_that_is_not_utf8_names_nobody(proxy, memory, header):
    headers = {f"X-TaskMem-{header}": b"name=Jos\xe9"}
    with pytest.warns(TaskMemWarning, match="not stored"):
        reply = proxy.http.post(CHAT, json=ASK, headers=headers)
    assert reply.status_code == 200 and "x-taskmem-episode" not in reply.headers


async def test_each_user_opts_in_to_extraction_with_a_header(proxy, llm, memory):
    llm.default = "Noted.\n<taskmem-notes>\n- fact: The user lives in Oslo.\n</taskmem-notes>"
    ask = {"model": "m", "messages": [user("I live in Oslo.")], "stream": True}
    stream = proxy.sdk.chat.completions.create(
        **ask, user="ann", extra_headers={"X-TaskMem-Extract": "inline"}
    )
    assert "".join(each.choices[0].delta.content or "" for each in stream) == "Noted."
    assert list(proxy.sdk.chat.completions.create(**ask, user="bob"))
    assert ["taskmem-notes" in str(request) for request in llm.requests] == [True, False]
    assert await flush(memory, 20)
    assert [note.user for note in await stored(memory, "note")] == ["ann"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--host", "0.0.0.0"], "needs a token"),
        (["--upstream", "localhost:8080"], "must be a URL"),
        (["--rubric", "Is it polite?"], "--model"),
        (["--condense", "4000"], "--model"),
        (["--extract", "background"], "--model"),
        (["--critic", "json:nothing"], "Cannot load the critic"),
        (["--critic", "polite"], "module:function"),
        (["--critic", "mine: critic", "--model", "m"], "use --rubric"),
        (["--critic", ""], "module:function"),
        (["--rubric", "mine:critic", "--model", "m"], "use --critic"),
        (["--upstream", "http://localhost:8100"], "--upstream is this proxy's own"),
    ],
)
def test_the_command_refuses_what_cannot_work(llm, tmp_path, monkeypatch, options, words):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it went on to listen"))
    done = CliRunner().invoke(
        command_line, ["proxy", "--upstream", llm.url, "--store", str(tmp_path), *options]
    )
    assert done.exit_code == 1 and words in done.output


def test_the_command_refuses_to_be_its_own_judge(llm, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it went on to listen"))
    monkeypatch.setenv("OPENAI_BASE_URL", "http://localhost:8100/v1")
    options = ["--upstream", llm.url, "--store", str(tmp_path), "--model", "m", "--rubric", "Polite?"]
    done = CliRunner().invoke(command_line, ["proxy", *options])
    assert done.exit_code == 1 and "OPENAI_BASE_URL" in done.output


@pytest.mark.parametrize("critic", [["--critic", "mine:critic"], ["--model", "judge", "--rubric", "Polite?"]])
def test_the_command_judges_replies_and_finishes_its_work_when_stopped(llm, tmp_path, critic):
    (tmp_path / "mine.py").write_text("def critic(messages):\n    return False, 0.0, 'Rude.'\n")
    verdict = '{"correctness": false, "score": 0.0, "comment": "Rude."}'
    llm.default = lambda request: Reply(verdict, delay=0.5) if request["model"] == "judge" else "No."
    with blocking(TaskMem(vectorstore=ChromaDB("taskmem", tmp_path / "db", InstantEmbed()))) as memory:
        memory.remember("This store uses the instant embedder.")
    arguments = ["proxy", "--upstream", llm.url.removesuffix("/v1"), "--port", "0", "--store", "db", *critic]
    with subprocess.Popen(
        [sys.executable, "-m", "taskmem", *arguments], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = server.stderr.readline().split()[-1]
            assert "/memory/report" in server.stderr.readline()
            with openai.OpenAI(base_url=url, api_key=KEY) as client:
                client.chat.completions.create(**ASK)
        finally:
            server.send_signal(signal.SIGTERM)
        assert server.communicate(timeout=60)[1] == ""
    with blocking(tmp_path / "db") as memory:
        assert [step.verdict.comment for step in memory.records("step")] == ["Rude."]
    assert [KEY in str(request.headers) for request in llm.requests][1:] in ([], [False])
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.filterwarnings("ignore:The model wrote notes")
async def test_inline_notes_never_take_the_place_of_the_answer(proxy, llm):
    llm.script("<taskmem-notes>none</taskmem-notes>", "Hello.")
    inline = {"X-TaskMem-Extract": "inline"}
    stream = proxy.sdk.chat.completions.create(**ASK, user="ann", stream=True, extra_headers=inline)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "Hello."
