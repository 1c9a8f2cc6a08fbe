"""Converts records to and from JSON, and holds the dictionary with which they are compressed."""

import functools
from typing import Any

from pydantic import TypeAdapter

# Compression starts from these strings, which small records would otherwise spell out. Part of the format.
DICTIONARY = (
    b'"provenance":{"source":"importance":"kind":"text":"source_ids":"evidence":"updated":"steps":["s'
    b'"digest":"prompt":"p"tail_results":"served":"scope":{"user":"project":"trials":"wins":"pending":true,'
    b'"verdicts":[{"at":"outcomes":{"verdict":{"correctness":false,"correctness":true,"score":1.0,"comment":"'
    b" that with this have from your please would like you the and for "
    b'{"id":"s","created":17,"episode_id":"e","parent":"s","context":{"task":"","request":"","previous":"'
    b'","trail":["",""]},"lead":[["user",""]],"action":["assistant","",["call_"]],"results":[["tool","{\\"'
    b'\\": \\"\\", \\"",false]],"ends":["e"]}'
)
_cached_adapter = functools.cache(TypeAdapter[Any])


def adapter(kind: Any) -> TypeAdapter[Any]:
    """Return the pydantic adapter that writes one kind of record as JSON, and validates it when read."""
    return _cached_adapter(kind)
