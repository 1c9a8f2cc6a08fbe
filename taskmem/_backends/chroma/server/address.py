"""Where a Chroma server is and how to be let in."""

import base64
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from taskmem._core.errors import InputError

_OPTIONS = ("token", "tenant", "database", "collection", "timeout")


@dataclass(frozen=True)
class Address:
    url: str
    """Without credentials or query, and so fit for messages."""
    tenant: str | None
    database: str | None
    collection: str | None
    timeout: str | None
    verify: bool | str
    headers: Mapping[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)


def read_address(
    url: str,
    headers: Mapping[str, str] | None,
    token: str | None,
    tenant: str | None,
    database: str | None,
    verify: bool | str,
) -> Address:
    """Arguments outrank the URL's query, which outranks the environment. No error quotes the URL."""
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except (ValueError, AttributeError):
        usable = False
    if not usable:
        raise InputError("The store's URL must look like http://HOST:PORT or https://HOST.")
    # A plus sign in a token is itself, not a space.
    query = dict(parse_qsl(parts.query.replace("+", "%2B"), keep_blank_values=True))
    if not set(query) <= set(_OPTIONS):
        raise InputError(f"The query of the store's URL takes only these names: {', '.join(_OPTIONS)}.")
    sent = {}
    is_cloud = parts.scheme == "https" and f".{parts.hostname}".endswith(".trychroma.com")
    from_environment = os.environ.get("TASKMEM_STORE_TOKEN") or (
        is_cloud and os.environ.get("CHROMA_API_KEY")
    )
    if token := (token or query.get("token") or from_environment or "").strip():
        sent = {"x-chroma-token": token, "authorization": f"Bearer {token}"}
    if parts.username:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        sent["authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    for name, value in (headers or {}).items():
        sent[str(name).lower()] = value
    for name, value in sent.items():
        if not (
            isinstance(value, str)
            and re.fullmatch(r"[\w-]+:(\S(.*\S)?)?", f"{name}:{value}")
            and value.isascii()
        ):
            raise InputError("The store's token and headers must be one line of ASCII text each.")
    host, prefix = parts.netloc.rpartition("@")[2], parts.path.rstrip("/").removesuffix("/api/v2")
    return Address(
        url=f"{parts.scheme}://{host}{prefix}",
        tenant=tenant or query.get("tenant"),
        database=database or query.get("database"),
        collection=query.get("collection"),
        timeout=query.get("timeout"),
        verify=verify,
        headers=sent,
        secrets=tuple(value.split()[-1] for value in sent.values() if len(value) > 3),
    )
