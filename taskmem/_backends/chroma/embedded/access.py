"""Who may use `taskmem serve`: programs of the user who started it, and whoever has its token."""

import os
import secrets
import socket
import sys
from email.message import Message
from pathlib import Path
from urllib.parse import urlsplit

_CONNECTIONS = Path("/proc/net/tcp")
_CONNECTIONS_V6 = Path("/proc/net/tcp6")


def can_tell_users() -> bool:
    """Whether this system says which user is at the other end of a loopback connection, as Linux does."""
    return _CONNECTIONS.exists()


def is_own_user(connection: socket.socket) -> bool:
    """Whether the other end belongs to this process's user, or to root, whom no folder keeps out."""
    if not can_tell_users():
        return False
    theirs, ours = (
        f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
        for host, port in (connection.getpeername(), connection.getsockname())
    )
    for table in filter(Path.exists, (_CONNECTIONS, _CONNECTIONS_V6)):
        for line in table.read_text().splitlines()[1:]:
            _, local, remote, state, *_, user = line.split()[:8]
            # Only an established connection, state 01, shows its real user. A closed one shows root.
            if local.endswith(theirs) and remote.endswith(ours) and state == "01":
                return int(user) in (0, os.getuid())
    return False


def has_token(headers: Message, token: str) -> bool:
    given = headers.get("x-chroma-token") or headers.get("authorization", "").removeprefix("Bearer ")
    return secrets.compare_digest(given.encode(), token.encode())


def is_from_a_web_page(headers: Message) -> bool:
    """A browser runs as its user, and a page can point its own name at 127.0.0.1."""
    host = urlsplit(f"//{headers.get('host', '')}").hostname
    return host not in ("localhost", "127.0.0.1") or "origin" in headers or "sec-fetch-site" in headers
