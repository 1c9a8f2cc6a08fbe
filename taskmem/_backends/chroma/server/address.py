"""Reads a Chroma server's address and credentials from a URL, arguments and the environment."""

import base64
import os
import re
from collections.abc import Mapping
from urllib.parse import parse_qsl, unquote, urlsplit

from taskmem._core.errors import InputError

_OPTIONS = ("token", "tenant", "database", "collection", "timeout")


class Address:
    """A Chroma server's URL, with its options (such as the token and tenant) and its request headers.

    Keyword arguments override the URL's query, which overrides the environment. Errors never quote the URL,
    since it may hold credentials.
    """

    def __init__(self, url: str, headers: Mapping[str, str], verify: bool | str, **given: str | None) -> None:
        try:
            parts = urlsplit(url.strip())
            is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except (ValueError, AttributeError):
            is_usable = False
        if not is_usable:
            raise InputError("The store's URL must look like http://HOST:PORT or https://HOST.")
        host, prefix = parts.netloc.rpartition("@")[2], parts.path.rstrip("/").removesuffix("/api/v2")
        self.url = f"{parts.scheme}://{host}{prefix}"
        """The URL without credentials or query, which messages may show."""
        self.verify = verify

        # A plus sign in a token is itself, not a space.
        self.options = dict(parse_qsl(parts.query.replace("+", "%2B"), keep_blank_values=True))
        if not set(self.options) <= set(_OPTIONS):
            raise InputError(f"The query of the store's URL takes only these names: {', '.join(_OPTIONS)}.")
        self.options |= {name: value for name, value in given.items() if value}

        token = self.options.get("token") or os.environ.get("TASKMEM_STORE_TOKEN", "")
        if not token and parts.scheme == "https" and f".{parts.hostname}".endswith(".trychroma.com"):
            token = os.environ.get("CHROMA_API_KEY", "")
        token = token.strip()
        self.headers = {"x-chroma-token": token, "authorization": f"Bearer {token}"} if token else {}
        if parts.username:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            self.headers["authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        self.headers |= {str(name).lower(): value for name, value in headers.items()}
        for name, value in self.headers.items():
            is_ascii = isinstance(value, str) and value.isascii()
            if not (is_ascii and re.fullmatch(r"[\w-]+:(\S(.*\S)?)?", f"{name}:{value}")):
                raise InputError("The store's token and headers must be one line of ASCII text each.")
