"""Who is asking: what a request's headers and fields say of its user, project and run."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

EPISODE_HEADER = "x-taskmem-episode"
CALLER_HEADERS = tuple(f"x-taskmem-{name}" for name in ("user", "project", "episode", "extract", "tags"))

_CLAUDE_CODE = ("account_uuid", "device_id")
"""Of the fields in Claude Code's `user_id`, those that say who is asking. The others describe the launch."""
_OLDER_CLAUDE_CODE = re.compile(r"user_(?P<device_id>[^_]+)_account_(?P<account_uuid>[^_]*)_session_.+")


class Caller(NamedTuple):
    """The user, project, run and options that a request names. `tags` is text: NAME=VALUE, NAME=VALUE."""

    user: str | None = None
    project: str | None = None
    episode_id: str | None = None
    extract: str | None = None
    tags: str | None = None


def caller_of(headers: Mapping[str, str], request: Mapping[str, Any]) -> Caller:
    """Return who is asking, from our headers (named in lower case) or else the request's own fields."""
    user, *rest = (headers.get(name) or None for name in CALLER_HEADERS)
    named = (request.get("user"), request.get("safety_identifier"))
    return Caller(user or next((_stable(str(name)) for name in named if name not in (None, "")), None), *rest)


def _stable(user: str) -> str:
    """Return a user id without any session id in it, so that each launch of a client is the same user.

    `{"device_id": "d1", "account_uuid": "", "session_id": "s7"}` becomes `device_id=d1`.
    """
    with suppress(ValueError, RecursionError):
        fields = older.groupdict() if (older := _OLDER_CLAUDE_CODE.match(user)) else json.loads(user)
        if isinstance(fields, dict) and (older or "session_id" in fields):
            names = _CLAUDE_CODE if set(_CLAUDE_CODE) <= set(fields) else sorted(set(fields) - {"session_id"})
            return ",".join(f"{name}={fields[name]}" for name in names if fields[name] != "") or user
    return user
