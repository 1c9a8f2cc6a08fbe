"""A Claude model behind Anthropic's Messages API."""

from importlib.util import find_spec
from typing import Any

from taskmem._backends.chat import ApiChatClient, Events, Messages, parsed, response_of, text_with_calls
from taskmem._backends.openai_sdk import Clients, model_errors, own_headers
from taskmem._core.errors import ModelError, missing_extra
from taskmem._core.history.parse import get
from taskmem._core.model.messages import ChatStreamChunk

_CURES = {
    401: "Check ANTHROPIC_API_KEY, or api_key in client_kwargs.",
    404: "Check the model's name, and that the base URL does not end in /v1.",
    0: "Check the connection, and ANTHROPIC_BASE_URL or base_url in client_kwargs if one is set.",
}
_MAX_TOKENS = 8192  # The API demands a limit, and thinking counts toward it.


class _AnthropicClients(Clients):
    def __init__(self, options: Any, http: Any) -> None:
        if find_spec("anthropic") is None:
            raise missing_extra("anthropic", "AnthropicChatClient")
        super().__init__(options, http)

    def _new_client(self) -> Any:
        import anthropic

        http = self._options.get("http_client") or anthropic.DefaultAsyncHttpxClient(**self._http)
        options: dict[str, Any] = {**self._options, "http_client": http}
        client = anthropic.AsyncAnthropic(**options)
        _ = client.messages  # The SDK imports this on first use.
        return client


class AnthropicChatClient(ApiChatClient):
    """A model at Anthropic's API. A failed, refused or empty answer raises ModelError.

    `client_kwargs` go to `anthropic.AsyncAnthropic`, `http_client_kwargs` to its HTTP client, and
    `inference_kwargs` into each request. `max_tokens` is 8,192 unless they say otherwise.
    """

    _connections = _AnthropicClients

    async def create_on_stream(self, messages: Messages, **options: Any) -> Events:
        """Yield the answer in chunks if `stream` is on, and then always the whole `LLMChatResponse`."""
        request = {"model": self.model, "max_tokens": _MAX_TOKENS, **self._inference, **options}
        request = own_headers(request | _conversation(messages))
        with model_errors(self.model, _CURES):
            client = await self._clients.current()
            if streamed := request.pop("stream", self.stream):
                async with client.messages.stream(**request) as stream:
                    async for text in stream.text_stream:
                        yield ChatStreamChunk(text)
                    reply = await stream.get_final_message()
            else:
                reply = await client.messages.create(**request)
        reason, usage = get(reply, "stop_reason"), get(reply, "usage")
        if reason == "refusal":
            raise ModelError(f"{self.model} refused to answer.")
        if get(reply, "content") is None or (streamed and reason is None):
            raise ModelError(f"The response from {self.model} holds no whole message. {_CURES[0]}")
        text = "".join(block.text for block in reply.content if block.type == "text")
        read = sum(get(usage, f"{kind}input_tokens") or 0 for kind in ("", "cache_read_", "cache_creation_"))
        ending = "length" if reason in ("max_tokens", "model_context_window_exceeded") else "stop"
        yield response_of(self.model, text, ending, read or None, get(usage, "output_tokens"))


def _conversation(messages: Messages) -> dict[str, Any]:
    """Convert messages into the `system` and `messages` fields of a request to Anthropic.

    Tool calls and their results are sent as plain text, since the request defines no tools.
    """
    texts = [(each.role, text) for each in parsed(messages) if (text := text_with_calls(each).strip())]
    system = "\n\n".join(text for role, text in texts if role == "system")
    turns = [{"role": role.replace("tool", "user"), "content": t} for role, t in texts if role != "system"]
    if not turns:
        return {"messages": [{"role": "user", "content": system}]}
    return {"messages": turns} | ({"system": system} if system else {})
