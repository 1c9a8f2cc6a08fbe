"""Recognises an upstream's complaint that a request is longer than its context window."""

import re

STATUSES = (400, 413, 422, 500)

_OVERFLOW = re.compile(
    r"context[ _](?:length|size|window|limit)|(?:prompt|input) is too long|too many (?:input )?tokens"
    r"|maximum (?:prompt length|model length|number of tokens)|`inputs` tokens",
    re.IGNORECASE,
)
_COUNTS = re.compile(
    r"(\d[\d,]{2,10})\)? (?:\w+ )?(?:tokens|maximum)|\"n_(?:ctx|prompt_tokens)\": ?(\d{3,9})"
)
_MARGIN = 0.8
_BLIND_SHARE = 0.5


def share_that_fits(error: str) -> float | None:
    """How much of the request to send next time; None if the error is about something else."""
    if not _OVERFLOW.search(error):
        return None
    # Such an error gives the window and the request's size, in either order, before any other count.
    found = (int((one or other).replace(",", "")) for one, other in _COUNTS.findall(error))
    counts = list(dict.fromkeys(found))[:2]
    return _MARGIN * min(counts) / max(counts) if len(counts) == 2 and min(counts) else _BLIND_SHARE
