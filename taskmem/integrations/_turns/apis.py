"""Where Chat Completions, Responses and Messages keep their messages, in requests, replies and streams."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from taskmem._core.history.parse import as_list, get

Json: TypeAlias = dict[str, Any]

_ROUTE = re.compile(r"(?:v1/)?(messages)|(?:v1/|deployments/[^/]+/)?(chat/completions|responses)")
_FILTERED = "content_filter"


class Reply(NamedTuple):
    """A model's finished reply: its id, and its messages in the form that a later request would send back."""

    items: Sequence[Any]
    id: str | None


class Thread(NamedTuple):
    """How a request refers to earlier messages that the provider stores, instead of sending them again.

    `previous` is the id of the last reply, and `conversation` the id of a conversation. `keeps_reply` says
    that the provider will store this request's reply too, so the next request may refer to it.
    """

    previous: str | None = None
    conversation: str | None = None
    keeps_reply: bool = False


class Chat:
    """Reads one request to `/chat/completions` and its reply. Of several choices, only the first is read."""

    def __init__(self) -> None:
        self._id: str | None = None
        self._words: list[str] = []
        self._calls: list[Json] = []
        self._by_index: dict[Any, Json] = {}
        self._failed = False

    def items(self, request: Json) -> list[Any]:
        return as_list(request.get("messages", ""))

    def with_items(self, request: Json, items: Sequence[Any]) -> Json:
        return {**request, "messages": list(items)}

    def thread(self, request: Json) -> Thread:
        return Thread()

    def read_body(self, body: Json) -> Reply | None:
        choice = _first_choice(body)
        message = None if get(choice, "finish_reason") == _FILTERED else get(choice, "message")
        return Reply([{**message, "role": "assistant"}], _name(body.get("id"))) if message else None

    def read_event(self, event: Json) -> Reply | None:
        """Take in a chunk. Return the whole reply if the chunk gives a reason for finishing."""
        self._id = self._id or _name(event.get("id"))
        choice = _first_choice(event)
        delta = get(choice, "delta") or {}
        words = delta.get("content") or delta.get("refusal") or ""
        self._words += [words] if isinstance(words, str) else [get(part, "text") or "" for part in words]
        legacy = [{"function": delta["function_call"]}] if delta.get("function_call") else []
        for piece in delta.get("tool_calls") or legacy:
            self._add_to_call(piece)
        ending = get(choice, "finish_reason")
        if event.get("error") or event.get("object") == "error" or ending in ("error", _FILTERED):
            self._failed = True
        return self.read_done() if ending else None

    def read_done(self) -> Reply | None:
        """Return the reply that the chunks so far add up to, or None if the stream reported an error."""
        message = {"role": "assistant", "content": "".join(self._words), "tool_calls": self._calls}
        return None if self._failed else Reply([message], self._id)

    def _add_to_call(self, piece: Json) -> None:
        call = self._by_index.get(piece.get("index"))
        function = piece.get("function") or piece.get("custom") or {}
        given = function.get("arguments") or function.get("input") or ""
        arguments = given if isinstance(given, str) else json.dumps(given)
        if call is None or (function.get("name") and _starts_another(call, piece.get("id"), arguments)):
            call = self._by_index[piece.get("index")] = {"id": piece.get("id"), "name": "", "arguments": ""}
            self._calls.append(call)
        if function.get("name") != call["name"]:
            call["name"] += function.get("name") or ""
        call["arguments"] += arguments


class Responses:
    """Reads one request to `/responses` and its reply. `instructions` counts as the system message."""

    def __init__(self) -> None:
        self._output: list[Any] = []

    def items(self, request: Json) -> list[Any]:
        given = request.get("input") or []
        conversation = [{"role": "user", "content": given}] if isinstance(given, str) else as_list(given)
        return [{"role": "system", "content": request.get("instructions") or ""}, *conversation]

    def with_items(self, request: Json, items: Sequence[Any]) -> Json:
        system, *conversation = items
        plain = isinstance(request.get("input"), str) and len(conversation) == 1
        changed = {**request, "input": conversation[0]["content"] if plain else conversation}
        return {**changed, "instructions": system["content"]} if system["content"] else changed

    def thread(self, request: Json) -> Thread:
        previous, named = _name(request.get("previous_response_id")), request.get("conversation")
        return Thread(previous, _name(get(named, "id") or named), request.get("store") is not False)

    def read_body(self, body: Json) -> Reply | None:
        if body.get("status") not in (None, "completed", "incomplete") or body.get("error"):
            return None
        if get(body.get("incomplete_details"), "reason") == _FILTERED:
            return None
        return Reply(body.get("output") or self._output, _name(body.get("id")))

    def read_event(self, event: Json) -> Reply | None:
        if event.get("type") == "response.output_item.done":  # Some servers do not repeat these at the end.
            self._output.append(event["item"])
        ends = event.get("type") in ("response.completed", "response.incomplete")
        return self.read_body(event["response"]) if ends else None


class Messages:
    """Reads one request to Anthropic's `/messages` and its reply. `system` counts as the system message."""

    def __init__(self) -> None:
        self._message: Json = {}
        self._blocks: dict[Any, Json] = {}
        self._pieces: dict[tuple[Any, str], list[str]] = {}

    def items(self, request: Json) -> list[Any]:
        conversation = as_list(request.get("messages", ""))
        return [{"role": "system", "content": request.get("system") or ""}, *conversation]

    def with_items(self, request: Json, items: Sequence[Any]) -> Json:
        system, *conversation = items
        changed = {**request, "messages": conversation}
        return {**changed, "system": system["content"]} if system["content"] else changed

    def thread(self, request: Json) -> Thread:
        thread = request.get("thread")
        return Thread(_name(get(thread, "previous_message_id")), keeps_reply=bool(thread))

    def read_body(self, body: Json) -> Reply | None:
        if body.get("stop_reason") == "refusal" or not body.get("content"):
            return None
        return Reply([{"role": "assistant", "content": body["content"]}], _name(body.get("id")))

    def read_event(self, event: Json) -> Reply | None:
        kind, index = event.get("type"), event.get("index")
        if kind == "message_start":
            self._message = dict(event["message"])
            self._blocks = dict(enumerate(self._message.get("content") or ()))
        elif kind == "content_block_start":
            self._blocks[index] = dict(event["content_block"])
        elif kind == "content_block_delta":
            for name, piece in event["delta"].items():
                if name != "type" and isinstance(piece, str):
                    self._pieces.setdefault((index, name), []).append(piece)
        elif kind == "message_delta":
            self._message |= event["delta"]
        return self._whole() if kind == "message_stop" else None

    def _whole(self) -> Reply | None:
        for (index, name), pieces in self._pieces.items():
            block, text = self._blocks[index], "".join(pieces)
            if name != "partial_json":
                block[name] = (block.get(name) or "") + text
            elif text:
                block["input"] = text  # The parser spells equal JSON alike, as text or as a value.
        return self.read_body({**self._message, "content": list(self._blocks.values())})


Api: TypeAlias = Chat | Responses | Messages


def api_for(path: str) -> Api | None:
    """Return a new reader for the API at this path, such as `chat/completions`, or None for other routes."""
    if (route := _ROUTE.fullmatch(path.partition("?")[0].strip("/"))) is None:
        return None
    return Messages() if route[1] else Responses() if route[2] == "responses" else Chat()


def _starts_another(call: Json, id: Any, arguments: str) -> bool:
    """Return whether a streamed piece with this `id` and `arguments` begins a new tool call after `call`.

    The piece's index cannot tell, because some servers give all tool calls the same index and no id.
    """
    return id != call["id"] if id else call["arguments"].endswith("}") and arguments.startswith("{")


def _first_choice(body: Json) -> Any:
    return next((choice for choice in body.get("choices") or () if not get(choice, "index")), None)


def _name(value: Any) -> str | None:
    """Return the value if it is an id that both the store and a header can take, or else None."""
    usable = isinstance(value, str) and value.strip() and len(value) <= 512 and value.isprintable()
    return value if usable else None
