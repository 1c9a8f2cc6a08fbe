"""Decodes the body of a request, within the limits on its size."""

import gzip
import io
import json
import sys
import zlib
from typing import Any

from taskmem.integrations._proxy.guard import Refused

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_MOST_PARTS = 1_000_000
"""Decoding JSON cannot be interrupted. No model's window holds a request with more parts than this."""


def decoded(body: bytes, encoding: str, most: int) -> Any:
    """The JSON value in a body with this Content-Encoding, or None if it holds none that we can read."""
    try:
        match encoding.strip().lower():
            case "gzip" | "x-gzip":
                body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(most + 1)
            case "zstd":
                body = zstd.ZstdFile(io.BytesIO(body)).read(most + 1)
            case "deflate":
                body = zlib.decompressobj().decompress(body, most + 1)
        if len(body) > most:
            raise Refused(
                413, "body_too_large", f"Unpacked, the body is past {most:,} bytes. See --max-body."
            )
        if len(body) > _MOST_PARTS and sum(map(body.count, b",[{")) > _MOST_PARTS:
            message = (
                f"The body has over {_MOST_PARTS:,} commas and opening brackets. Send fewer, larger parts."
            )
            raise Refused(413, "too_many_parts", message)
        return json.loads(body)
    except (ValueError, RecursionError, OSError, EOFError, zlib.error, zstd.ZstdError):
        return None
