"""SWE-agent and mini-swe-agent histories, where a command may be text and its output a user turn."""

import re
from typing import Any

from taskmem._transcripts.fields import mapping, word

_FENCE = re.compile(r"```(mswea_bash_command|bash)[ \t]*\n")


def with_calls(items: list[Any]) -> list[Any]:
    """The history with such commands as tool calls, and without demonstrations. Others are unchanged."""
    kept = [item for item in items if not mapping(item).get("is_demo") and word(item, "role") != "exit"]
    for position, item in enumerate(kept):
        if word(item, "role") != "assistant" or item.get("tool_calls"):
            continue
        after = kept[position + 1] if position + 1 < len(kept) else None
        words, command = _command(item, answered=word(after, "content").lstrip().startswith("<returncode>"))
        if command:
            call = {"name": "bash", "arguments": {"command": command}}
            kept[position] = {"role": "assistant", "content": words, "tool_calls": [call]}
            if word(after, "role") == "user":
                kept[position + 1] = {**mapping(after), "role": "tool"}
    return kept


def _command(item: dict[str, Any], *, answered: bool) -> tuple[str, str]:
    if "thought" in item and word(item, "action"):
        return word(item, "thought").strip(), item["action"].strip()
    text = word(item, "content")
    fence = _FENCE.search(text)
    # Any chat may show a block of bash; it was a command only if a return code came back.
    if not fence or (fence[1] == "bash" and not answered):
        return text, ""
    command, _, rest = text[fence.end() :].partition("\n```")
    return (text[: fence.start()] + rest).strip(), command.strip()
