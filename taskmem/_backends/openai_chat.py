"""A chat model behind an OpenAI-compatible API."""

from typing import Any

from taskmem._backends.chat import ApiChatClient, Events, Messages, parsed, response_of
from taskmem._backends.openai_sdk import model_errors, not_an_answer, own_headers
from taskmem._core.errors import ModelError
from taskmem._core.history.parse import get
from taskmem._core.model.messages import ChatStreamChunk, ToolCall, ToolMessage, calls_of, pair_results
from taskmem._core.text.strings import clean, clip


class OpenAIChatClient(ApiChatClient):
    """A model at any Chat Completions endpoint. A failed, refused or empty answer raises ModelError.

    `client_kwargs` go to `openai.AsyncOpenAI`, `http_client_kwargs` to its HTTP client, and
    `inference_kwargs` into each request. Nothing else is sent, since models differ in what they accept.
    """

    async def create_on_stream(self, messages: Messages, **options: Any) -> Events:
        """Yield the answer in chunks if `stream` is on, and then always the whole `LLMChatResponse`."""
        request = {"model": self.model, "stream": self.stream, **self._inference, **options}
        request["messages"] = _as_dicts(messages)
        with model_errors(self.model):
            client = await self._clients.current()
            reply = await client.chat.completions.create(**own_headers(request))
            events, part = ([], "delta") if request["stream"] else ([reply], "message")
            if request["stream"]:
                async with reply:
                    async for event in reply:
                        events.append(event)
                        if text := _text(event, part):
                            yield ChatStreamChunk(text)
        if not any(map(_choice, events)):
            raise not_an_answer(self.model, "choices")
        if refusal := "".join(_text(event, part, "refusal") for event in events):
            raise ModelError(f"{self.model} refused to answer: {clip(refusal, 200)}")
        reason = next(filter(None, (get(_choice(event), "finish_reason") for event in events[::-1])), None)
        if request["stream"] and reason is None:
            raise ModelError(f"The stream from {self.model} ended before its answer did. Try again.")
        usage = next(filter(None, (get(event, "usage") for event in events[::-1])), None)
        tokens = get(usage, "prompt_tokens"), get(usage, "completion_tokens")
        yield response_of(self.model, "".join(_text(event, part) for event in events), reason, *tokens)


def _choice(event: Any) -> Any:
    """Return the first choice of a reply or a stream event, or None. The SDK validates no field."""
    return next((choice for choice in get(event, "choices") or () if not get(choice, "index")), None)


def _text(event: Any, part: str, field: str = "content") -> str:
    """Return the `content` or `refusal` in a reply's `message`, or in a stream event's `delta`."""
    content = get(get(_choice(event), part), field) or ""
    if not isinstance(content, list):
        return str(content)
    spoken = (item for item in content if get(item, "type") in (None, "text", "output_text"))
    return "".join(item if isinstance(item, str) else get(item, "text") or "" for item in spoken)


def _as_dicts(messages: Messages) -> list[dict[str, Any]]:
    """Convert messages to OpenAI's format, giving each tool call an id and each tool result its call's id."""
    dicts, waiting = list[dict[str, Any]](), list[ToolCall]()
    for position, message in enumerate(parsed(messages)):
        dicts.append({"role": message.role, "content": clean(message.content)})
        if isinstance(message, ToolMessage):
            [answered] = pair_results(waiting, [message])
            dicts[-1]["tool_call_id"] = message.tool_call_id if answered is None else waiting.pop(answered).id
        elif calls := calls_of(message):
            waiting = [
                ToolCall(call.name, clean(call.arguments), call.id or f"call_{position}_{number}")
                for number, call in enumerate(calls)
            ]
            dicts[-1]["tool_calls"] = [
                {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
                for c in waiting
            ]
    return dicts
