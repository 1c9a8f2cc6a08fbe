"""Merges our entries into a Claude Code settings file."""

import copy
import json
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.runtime.files import replacing
from taskmem._transcripts.fields import mapping, word
from taskmem.integrations._hooks.event import EVENTS

_OURS = re.compile(r"""(?:^|[\s/\\'"])taskmem(?:\.exe)?['"]? hook(?:\s|$)""")


def entry_for(options: Sequence[str], timeout: int) -> dict[str, Any]:
    """Our entry for an event. Claude Code runs a `command` that has `args` directly, with no shell.

    The command is this Python's full path, as the agent may run where this environment is not active.
    """
    arguments = ["-P", "-m", "taskmem", "hook", *options]
    return {"type": "command", "command": sys.executable, "args": arguments, "timeout": timeout}


def merge(path: Path, entry: dict[str, Any] | None) -> bool:
    """Make `entry` our entry for each event, or with None remove ours. Returns whether the file changed."""
    path = Path(os.path.realpath(path.expanduser()))  # A link into a dotfiles repository stays a link.
    try:
        raw = path.read_bytes() if path.exists() else b""
        encoding = json.detect_encoding(raw)
        text = raw.decode(encoding)
        before = json.loads(text) if text.strip() else {}
        after = _merged(before, entry)
        if after != before:
            with replacing(path) as file:
                file.write(_in_style_of(text, after).encode(encoding, "backslashreplace"))
                if path.exists():
                    shutil.copymode(path, file.name)
    except OSError as error:
        raise InputError(f"{path} cannot be updated: {error.strerror or error}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} was left as it is, as it cannot be read as settings: {error}.") from None
    return bool(after != before)


def _merged(settings: Any, entry: dict[str, Any] | None) -> dict[str, Any]:
    if not isinstance(settings, dict) or not isinstance(settings.get("hooks", {}), dict):
        raise InputError("the file and its `hooks` must each be a JSON object")
    merged = copy.deepcopy(settings)
    hooks = merged.setdefault("hooks", {})
    for event in EVENTS:
        groups = hooks.setdefault(event, [])
        if not isinstance(groups, list):
            raise InputError(f"`hooks.{event}` must be a list")
        wanted = [{**entry, "async": True} if event == "Stop" else entry] if entry else []
        for group in list(groups):
            listed = group.get("hooks") if isinstance(group, dict) else None
            if isinstance(listed, list) and (ours := [at for at, one in enumerate(listed) if _is_ours(one)]):
                others = [one for one in listed if not _is_ours(one)]
                group["hooks"], wanted = [*others[: ours[0]], *wanted, *others[ours[0] :]], []
                if not group["hooks"]:
                    groups.remove(group)
        if wanted:
            groups.append({"hooks": wanted})
        if not groups and settings.get("hooks", {}).get(event) != []:
            del hooks[event]
    if not hooks and settings.get("hooks") != {}:
        del merged["hooks"]
    return merged


def _is_ours(entry: Any) -> bool:
    """Whether the entry runs `taskmem hook`, as a command with `args` or as one line for a shell."""
    words = [word(entry, "command"), *map(str, mapping(entry).get("args") or ())]
    return bool(_OURS.search(" ".join(words)))


def _in_style_of(original: str, settings: dict[str, Any]) -> str:
    """The settings with the indent, the escapes and the line ends that the file had."""
    indent = re.search(r'^[ \t]+(?=")', original, re.MULTILINE)
    escaped = original.isascii() and "\\u" in original
    text = json.dumps(settings, indent=indent[0] if indent else 2, ensure_ascii=escaped)
    text += "\n" if original.endswith("\n") or not original.strip() else ""
    return text.replace("\n", "\r\n") if "\r\n" in original else text
