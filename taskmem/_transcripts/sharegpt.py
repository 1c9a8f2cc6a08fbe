"""ShareGPT turns, with tool calls as turns of their own or in `<tool_call>` tags."""

from typing import Any

from taskmem._transcripts.fields import decoded, mapping, word

_SPEAKERS = {
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "function-response", "tool_response"), "tool"),
}
_CALLERS = ("function_call", "function-call", "tool_call")


def recognises(item: Any) -> bool:
    """Some data sets give these speakers the keys `role` and `content`."""
    return "value" in item if word(item, "from") else word(item, "role") in (*_SPEAKERS, *_CALLERS)


def as_messages(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """One turn in OpenAI's shape."""
    speaker = (word(turn, "from") or word(turn, "role")).strip().lower()
    said: Any = turn.get("value", turn.get("content"))
    role = _SPEAKERS.get(speaker, speaker)
    if speaker in _CALLERS:
        words, tagged = _tagged(said, "tool_call") if isinstance(said, str) else ("", [])
        calls = [call for body in tagged or [said] for call in _calls(body)]
        return [{"role": "assistant", "content": words if tagged or not calls else "", "tool_calls": calls}]
    if role == "assistant" and isinstance(said, str):
        words, tagged = _tagged(said, "tool_call")
        if tagged and all(groups := [_calls(body) for body in tagged]):
            return [{"role": role, "content": words, "tool_calls": [c for group in groups for c in group]}]
    if role == "tool" and isinstance(said, str) and (results := _tagged(said, "tool_response")[1]):
        return [{"role": role, "content": result} for result in results]
    return [{**turn, "role": role, "content": said}]


def _calls(body: Any) -> list[Any]:
    found = decoded(body)
    calls = found if isinstance(found, list) else [found]
    return [call for call in calls if word(mapping(call).get("function", call), "name")]


def _tagged(text: str, tag: str) -> tuple[str, list[str]]:
    """The text outside the tags, and the text in each pair of them."""
    before, *parts = text.split(f"<{tag}>")
    pairs = [part.partition(f"</{tag}>") for part in parts]
    return "".join([before, *(pair[2] for pair in pairs)]).strip(), [pair[0].strip() for pair in pairs]
