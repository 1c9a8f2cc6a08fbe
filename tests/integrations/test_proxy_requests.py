"""The proxy reads requests as real clients send them, and says so when it cannot."""

import gzip
import json
import warnings
import zlib

import pytest
from fixtures import user
from flushing import flush
from proxies import serve  # noqa: F401
from upstream import LESSON, QUESTION, stored

from taskmem import TaskMemWarning
from taskmem.integrations._proxy.forward import zstd
from taskmem.integrations._turns.link import Link

ASK = {"model": "m", "messages": [user(QUESTION)]}
CHAT = "/v1/chat/completions"
PACKERS = {"gzip": gzip.compress, "zstd": zstd.compress, "deflate": zlib.compress}


@pytest.fixture(autouse=True)
def _messages(llm):
    llm.routes["/v1/messages"] = lambda _: {
        "id": f"msg_{len(llm.requests)}",
        "content": [{"type": "text", "text": f"Done, part {len(llm.requests)}."}],
    }


def launch(device, session, **more):
    return json.dumps({"device_id": device, "account_uuid": "", "session_id": session, **more})


@pytest.mark.parametrize(
    ("first", "second", "is_same_user"),
    [
        (launch("d1", "s1", cc_entrypoint="cli"), launch("d1", "s2", cc_entrypoint="sdk-cli"), True),
        ('{"login": "ann", "session_id": 1}', '{"login": "ann", "session_id": 2}', True),
        ("user_d1_account__session_1-a", launch("d1", "s2"), True),
        (launch("d1", "s1"), launch("d2", "s1"), False),
        ('{"session_id": "s1"}', '{"session_id": "s2"}', False),
        ("ann_session_1", "ann_session_2", False),
    ],
)
async def test_a_user_is_named_by_what_stays_between_launches(serve, llm, first, second, is_same_user):
    http = serve().http
    reply = http.post("/v1/messages", json={**ASK, "metadata": {"user_id": first}}).json()
    verdict = {"correctness": False, "comment": LESSON}
    http.post("/memory/feedback", json={"response_id": reply["id"], "verdict": verdict})
    http.post("/v1/messages", json={**ASK, "metadata": {"user_id": second}})
    assert (LESSON in str(llm.requests[1])) == is_same_user
    assert llm.requests[1]["metadata"] == {"user_id": second}


@pytest.mark.parametrize("encoding", PACKERS)
async def test_a_compressed_body_gets_memory_within_the_limit(serve, llm, memory, encoding):
    http, headers = serve(max_body=5000).http, {"Content-Encoding": encoding}
    packed = PACKERS[encoding](json.dumps(ASK).encode())
    http.post(CHAT, content=packed, headers=headers)
    assert (llm.requests[0].raw, llm.requests[0].headers["Content-Encoding"]) == (packed, encoding)
    await memory.remember(LESSON, pinned=True)
    http.post(CHAT, content=packed, headers=headers)
    assert LESSON in str(llm.requests[1]) and "Content-Encoding" not in llm.requests[1].headers
    large = PACKERS[encoding](json.dumps({**ASK, "padding": " " * 5000}).encode())
    assert http.post(CHAT, content=large, headers=headers).status_code == 413 and len(llm.requests) == 2


@pytest.mark.parametrize(
    ("path", "body", "encoding"),
    [
        (CHAT, b"\x1b\x00", "br"),
        (CHAT, b"cut off", "gzip"),
        (CHAT, b'{"messages": "Hi"}', "identity"),
        ("/v1/models/m:generateContent", b"{}", "identity"),
    ],
)
async def test_a_request_without_memory_is_passed_on_and_reported_once(serve, llm, path, body, encoding):
    http = serve().http
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("default", TaskMemWarning)
        for _ in range(3):
            http.post(path, content=body, headers={"Content-Encoding": encoding})
    assert [request.raw for request in llm.requests] == [body] * 3 and len(caught) == 1


async def test_a_thread_that_anthropic_holds_is_one_episode_across_proxies(serve, llm, memory, make_memory):
    await memory.remember(LESSON, pinned=True)
    other = make_memory()
    proxies, thread = [serve().http, serve(Link(memory=other)).http], {"type": "create"}
    for http, text in zip([proxies[0], *proxies], ["Refund it.", "Here it is.", "Thanks."], strict=True):
        reply = http.post("/v1/messages", json={"messages": [user(text)], "thread": thread}).json()
        thread = {"type": "continue", "previous_message_id": reply["id"]}
    assert await flush(other, 20)
    (episode,) = await stored(memory, "episode")
    assert len((await memory.episode(episode.id)).steps) == 3
    assert [LESSON in str(request) for request in llm.requests] == [True, False, False]
