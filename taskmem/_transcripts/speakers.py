"""Chats whose turns name a speaker instead of a role, as those of several agents do."""

from collections.abc import Sequence
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.parse import ROLES, parse
from taskmem._core.model.messages import StateMessage, calls_of, speaker_of
from taskmem._transcripts.fields import mapping, word
from taskmem._transcripts.text_calls import calls_in

_SPEAKER = ("speaker", "source", "sender", "author", "from", "agent", "agent_name")
_SAID = ("content", "text", "message", "utterance", "parts")
_CALLERS = ("function_call", "function-call", "tool_call")
"""ShareGPT gives a call a turn of its own, under one of these speakers."""
_ROLES = {
    **ROLES,
    **dict.fromkeys(("user_proxy", "client"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "gemini", *_CALLERS), "assistant"),
    **dict.fromkeys(("environment", "env", "observation", "tool_response"), "tool"),
    **dict.fromkeys(("function_response", "function-response"), "tool"),
}
# AutoGen's events that repeat another, or that nobody heard.
_UNHEARD = ("ToolCallSummaryMessage", "ThoughtEvent", "ModelClientStreamingChunkEvent", "SelectSpeakerEvent")


def recognises(item: Any) -> bool:
    named = any(word(item, name) for name in _SPEAKER)
    return (
        named
        and "role" not in item
        and (any(name in item for name in _SAID) or {"from", "value"} <= set(item))
    )


def party_of(item: Any) -> str:
    """The role of an item that has not been read yet. A speaker who has only a name counts as the agent."""
    name = (_speaker(item) or word(item, "type")).lower()
    return _ROLES.get(name, "assistant" if _speaker(item) else "tool")


def with_roles(items: Sequence[Any], agent: str | None) -> list[Any]:
    """The turns with a role each. Beside a user, a speaker who has only a name is an agent."""
    speakers = [_speaker(item) for item in items]
    roles = {_ROLES.get(speaker.lower()) for speaker in speakers}
    names = list(dict.fromkeys(name for name in speakers if name and name.lower() not in _ROLES))
    # One stranger beside a user and an assistant may be anything.
    if names and not agent and ("user" not in roles or ("assistant" in roles and len(names) == 1)):
        raise InputError(
            f"the role {names[0][:40]!r} is unknown. Use system, user, assistant or tool, "
            "or say with --agent NAME which speaker is the agent."
        )
    turns = zip(items, speakers, strict=True)
    return [
        _turn(item, speaker) if speaker else item
        for item, speaker in turns
        if word(item, "type") not in _UNHEARD
    ]


def as_agent(messages: Sequence[StateMessage], agent: str) -> list[StateMessage]:
    """The chat as one speaker lived it: what any other said or did is a user's turn."""
    wanted = agent.strip().casefold()

    def is_agent(message: StateMessage) -> bool:
        name = (speaker_of(message) or message.role).casefold()
        return wanted in (name, name.partition(" (")[0])

    def as_heard(message: StateMessage) -> Any:
        fields = {"content": message.content, "name": speaker_of(message), "tool_calls": calls_of(message)}
        return {"role": "assistant" if is_agent(message) else "user", **fields}

    return parse([as_heard(one) if one.role in ("user", "assistant") else one for one in messages])


def _speaker(item: Any) -> str:
    names = (word(item, name) for name in (_SPEAKER if recognises(item) else ("role",)))
    return next(filter(None, names), "").strip()


def _turn(item: dict[str, Any], speaker: str) -> dict[str, Any]:
    known = _ROLES.get(speaker.lower())
    turn = {**item, "role": known or "assistant", **({} if known else {"name": speaker})}
    if "utterance" in item:
        turn.setdefault("content", item["utterance"])
    if speaker.lower() in _CALLERS and (calls := calls_in(item.get("value", item.get("content")))):
        return {"role": "assistant", "tool_calls": calls}
    if isinstance(listed := item.get("content"), list):
        if word(item, "type") == "ToolCallRequestEvent":
            return {**turn, "content": "", "tool_calls": listed}
        if word(item, "type") == "ToolCallExecutionEvent":
            return {"role": "tool", "content": [{**mapping(one), "type": "tool_result"} for one in listed]}
    return turn
