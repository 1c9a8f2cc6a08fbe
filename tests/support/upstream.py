"""What the tests of the wrapper, the proxy and the frameworks share: the Responses API, and a lesson."""

import itertools
import json
import re
import threading
import time

from fixtures import exchange
from loopback import HANG, Raw, Reply, events

OPEN = '<experience source="taskmem">'
"""The tag that opens the block, as the docs show it."""
QUESTION = "Refund order 17 to my card"
LESSON = "Ask for the receipt before any refund."

_numbers = itertools.count(1)


async def teach(memory):
    """Store a failure whose lesson is recalled for QUESTION."""
    await memory.add_messages(exchange(QUESTION, "Refunded."), verdict=(False, 0.0, LESSON))


async def stored(memory, kind="step"):
    return [record async for record in memory.records(kind)]


def has_block(request):
    return json.dumps(OPEN)[1:-1] in json.dumps(request)


def until(condition, seconds=20):
    """Wait for something that another thread does."""
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.01)


def chunk(content=None, finish_reason=None, **delta):
    choice = {"index": 0, "delta": {"content": content, **delta}, "finish_reason": finish_reason}
    return {"id": "chatcmpl-1", "object": "chat.completion.chunk", "choices": [choice]}


def sse(pieces):
    return Raw(pieces, content_type="text/event-stream")


class Endless:
    """A stream that never finishes. `cut` is set once its reader has hung up."""

    def __init__(self):
        self.cut = threading.Event()

    def __call__(self, _request):
        return sse(self._pieces())

    def _pieces(self):
        try:
            for _ in range(3000):
                yield from events([chunk("more ")], done=False)
                time.sleep(0.01)
            yield HANG
        finally:
            self.cut.set()


def serve_responses(llm):
    """Answer /v1/responses from the same script as chat."""

    def answer(request):
        reply = llm._next(request)
        while callable(reply):
            reply = reply(request)
        reply = Reply(reply) if isinstance(reply, str) else reply
        return _response(reply, request) if isinstance(reply, Reply) else reply

    llm.routes["/v1/responses"] = answer
    return llm


def _response(reply, request):
    n = next(_numbers)
    part = {"type": "output_text", "text": reply.content, "annotations": []}
    message = {"type": "message", "id": f"msg_{n}", "role": "assistant", "content": [part]}
    calls = [
        {"type": "function_call", "id": f"fc_{n}", "call_id": f"call_{n}", "name": name}
        | {"arguments": json.dumps(given)}
        for name, given in reply.tool_calls
    ]
    output = [{**item, "status": "completed"} for item in [message] * bool(reply.content) + calls]
    head = {"id": f"resp_{n}", "object": "response", "created_at": 1, "model": request["model"]}
    head |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    whole = {**head, "status": "completed", "output": output}
    if not request.get("stream"):
        return whole
    sent = [("created", {"response": {**head, "status": "in_progress", "output": []}})]
    for index, item in enumerate(output):
        at = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            at["content_index"] = 0
            sent.append(("output_item.added", {"output_index": index, "item": {**item, "content": []}}))
            sent.append(("content_part.added", {**at, "part": {**part, "text": ""}}))
            pieces = re.findall(r"(?s).{1,4}", reply.content)
            sent += [("output_text.delta", {**at, "delta": piece, "logprobs": []}) for piece in pieces]
            sent.append(("output_text.done", {**at, "text": reply.content, "logprobs": []}))
            sent.append(("content_part.done", {**at, "part": part}))
        else:
            sent.append(("output_item.added", {"output_index": index, "item": {**item, "arguments": ""}}))
            sent.append(("function_call_arguments.delta", {**at, "delta": item["arguments"]}))
        sent.append(("output_item.done", {"output_index": index, "item": item}))
    sent.append(("completed", {"response": whole}))
    values = [{"type": f"response.{k}", "sequence_number": i, **v} for i, (k, v) in enumerate(sent)]
    return sse([f"event: {value['type']}\ndata: {json.dumps(value)}\n\n" for value in values])
