"""Chooses which message gets taskmem's block of advice, appends the block, and edits blocks already there."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from taskmem._core.history.inject import append_text, content_of, text_part, with_content, with_fields
from taskmem._core.history.parse import get, is_part, items_in, parse_item, role_of
from taskmem._core.model.messages import StateMessage
from taskmem._core.text.frame import CLOSE, OPEN

# Other outputs of the Responses API have a fixed form, such as a screenshot or an exit code with streams.
_TEXT_OUTPUTS = ("function_call_output", "custom_tool_call_output", "apply_patch_call_output")
_BLOCK = re.compile(rf"(\n{{0,2}})({OPEN}(?:[^<]++|(?!{OPEN}|{CLOSE})<)*+{CLOSE})")
_MIX_WITH_TEXT = ("text", "image", "document", "file", "audio", "video")


@dataclass
class Round:
    """One turn of a conversation: the positions of the messages sent to the model, and of its replies.

    The sent ones, `asked`, include a leading system prompt, so advice has a place even with no user.
    """

    start: int
    asked: list[int] = field(default_factory=list)
    replied: list[int] = field(default_factory=list)


def rounds_of(parsed: Sequence[Sequence[StateMessage]]) -> list[Round]:
    """Split a conversation into one or more turns, each being the input to the model and its reply.

    `parsed` has each of the caller's messages converted to taskmem's message classes.
    """
    rounds = [Round(0)]
    for position, messages in enumerate(parsed):
        roles = {message.role for message in messages}
        if "assistant" in roles:
            rounds[-1].replied.append(position)
        elif roles - {"system"} and rounds[-1].replied:
            rounds.append(Round(position, [position]))
        elif roles - {"system"} or (roles and position == 0):
            rounds[-1].asked.append(position)
    return rounds


def read_rounds(items: Sequence[Any]) -> list[Round]:
    return rounds_of([parse_item(item) for item in items])


def holder_of(items: Sequence[Any], rounds: Sequence[Round], number: int) -> int | None:
    """Return the position in `items` of the last message in turn `number` that can take advice, or None.

    `rounds` are the conversation's turns, each being the input to the model and the model's reply.
    """
    if number and any(_from_program(items[position]) for position in rounds[number - 1].replied):
        return None
    asked = rounds[number].asked
    usable = (at for at in reversed(asked) if at or len(asked) == 1 or role_of(items[at]) != "system")
    return next((at for at in usable if attached(items[at], OPEN) is not None), None)


def attached(item: Any, block: str) -> Any:
    """Return a copy of a message with the advice text `block` appended, or None if it cannot take text.

    Advice goes inside a tool result that ends the message. Content gets the same text whether it is a string
    or a single text part, since clients switch between the two when they move a prompt-cache marker.
    """
    role, content = role_of(item), content_of(item)
    if role is None and (_type(item) not in _TEXT_OUTPUTS or _from_program(item)):
        return None
    if role and not isinstance(content, str | list | tuple | None):
        return append_text(item, block)
    content = _extended(content or "", block, result=role in (None, "tool"))
    return None if content is None else with_content(item, content)


def with_blocks(item: Any, change: Callable[[str], str]) -> Any:
    """Return a message with `change` applied to each advice block in it, or None if nothing is left.

    In a tool's result, only a block at the very end counts, since the tool may have quoted one.
    """
    role, content = role_of(item), content_of(item)
    changed = content if role == "assistant" else _changed(content, change, result=role in (None, "tool"))
    if changed == content:
        return item
    return with_content(item, changed) if changed or role in (None, "tool") else None


def _extended(content: Any, block: str, *, result: bool) -> Any:
    if isinstance(content, str):
        return f"{content}\n\n{block}" if content or result else block
    if not isinstance(content, list | tuple):
        return None
    *before, last = content
    if isinstance(last, str):
        return [*before, f"{last}\n\n{block}"]
    if _type(last) in ("text", "input_text", "") and isinstance(text := get(last, "text"), str):
        return [*before, with_fields(last, {"text": f"{text}\n\n{block}"})]
    if results := [at for at, part in enumerate(content) if _type(part) == "tool_result"]:
        at = results[-1]
        if (inner := _extended(get(content[at], "content") or "", block, result=True)) is None:
            return None
        return [*content[:at], with_fields(content[at], {"content": inner}), *content[at + 1 :]]
    # Search results and tool references must stand alone in a result, and so might a type not yet known.
    kinds = filter(None, map(_type, content))
    if result and not all(any(name in kind for name in _MIX_WITH_TEXT) for kind in kinds):
        return None
    return [*content, text_part(f"\n\n{block}", content)] if all(map(is_part, content)) else None


def _changed(content: Any, change: Callable[[str], str], *, result: bool) -> Any:
    if isinstance(content, str):
        return _changed_text(content, change, result) if OPEN in content else content
    if not isinstance(content, list):
        return content
    parts = []
    for part in content:
        name = "content" if _type(part) == "tool_result" else "text"
        before = part if isinstance(part, str) else get(part, name)
        if (after := _changed(before, change, result=result or name == "content")) == before:
            parts.append(part)
        elif after or name == "content":
            parts.append(after if isinstance(part, str) else with_fields(part, {name: after}))
    return parts


def _changed_text(text: str, change: Callable[[str], str], result: bool) -> str:
    def changed(found: re.Match[str]) -> str:
        if result and (found[1] != "\n\n" or found.end() < len(text)):
            return found[0]
        return found[1] + block if (block := change(found[2])) else ""

    return _BLOCK.sub(changed, text)


def _from_program(item: Any) -> bool:
    """Whether a tool call came from code that the model wrote, which advice in the result would break."""
    parts = (item, *items_in(content_of(item)))
    return any((caller := get(part, "caller")) and get(caller, "type") != "direct" for part in parts)


def _type(part: Any) -> str:
    return str(get(part, "type") or "")
