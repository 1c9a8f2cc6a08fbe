"""A token count that needs no vocabulary and errs on the high side."""

import math
import re

_PIECE = re.compile(rb"[A-Z]?[a-z]{1,7}|[A-Z]{1,2}|[^ ]| (?![A-Za-z])")


def estimate_tokens(text: str) -> int:
    """About as many tokens as a byte-level tokenizer makes of the text, and seldom fewer."""
    return math.ceil(1.1 * _PIECE.subn(b"", text.encode("utf-8", "surrogatepass"))[1])
