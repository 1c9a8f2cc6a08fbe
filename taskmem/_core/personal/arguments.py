"""Takes free prose out of a call's arguments. A summary for a colleague retells what the user said."""

import json
import re
from collections.abc import Callable
from typing import Any

from taskmem._core.text.words import UNSPACED

PLACEHOLDER = "<text>"

_DEEPEST = 40
_CODE_FIELD = re.compile(
    r"(?:^|_|(?<=[a-z])(?=[A-Z]))(?i:commands?|cmd|args|argv|script|code|sql|query|expression|pattern|path|patch)$"
)
_SQL = re.compile(
    r"\s*(?:(?:SELECT|INSERT|UPDATE|DELETE|CREATE|ALTER|WITH)\s(?=.*?\b[A-Z]{2,}\b)|select\s.*?\sfrom\s.*?[=*(;])",
    re.DOTALL,
)
_OPENS_AS_SENTENCE = re.compile(r"[A-Z][a-z]*[,:]? [A-Za-z]")
_CODE_SIGN = re.compile(r"[=<>{}\[\]|*\\;]|\w[(/_.]\w|\(\)|(?<!\S)--?[A-Za-z]")
_PLACEHOLDERS = re.compile(r"<[a-z_]{1,40}>")
_UNSPACED = re.compile(f"[{UNSPACED}]")
_QUOTED = re.compile(r"""(?<![\w"'])(["'])((?:[^"'\n]|(?<=\w)'(?=\w)){1,2000}+)\1""")
# Code has at least one sign of code in this many words.
_WORDS_A_SIGN = 2
# Inside code, a quoted text of fewer words is taken for a value, such as a name or a pattern.
_WORDS_IN_A_SENTENCE = 3


def without_prose(arguments: str, is_held: Callable[[str], bool]) -> str:
    """The arguments with a placeholder for each text of several words, unless that is code or a query.

    `is_held` says whether the reader's own conversation has a text, as it has an option that its
    instructions list. Such a text stays.
    """

    def in_code(code: str) -> str:
        def literal(found: re.Match[str]) -> str:
            is_told = _is_prose(found[2], _WORDS_IN_A_SENTENCE) and not is_held(found[2].lower())
            return f"{found[1]}{PLACEHOLDER}{found[1]}" if is_told else found[0]

        return _QUOTED.sub(literal, code)

    def walk(value: Any, name: str, depth: int) -> Any:
        if depth > _DEEPEST:
            return PLACEHOLDER
        if isinstance(value, dict):
            return {key: walk(inner, key, depth + 1) for key, inner in value.items()}
        if isinstance(value, list):
            return [walk(inner, name, depth + 1) for inner in value]
        if not isinstance(value, str) or is_held(value.lower()):
            return value
        return PLACEHOLDER if not _CODE_FIELD.search(name) and _is_prose(value, 2) else in_code(value)

    try:
        given = json.loads(arguments)
    except (ValueError, RecursionError):
        return str(walk(arguments, "", 0))
    kept = walk(given, "", 0)
    return arguments if kept == given else json.dumps(kept, ensure_ascii=False)


def _is_prose(text: str, least_words: int) -> bool:
    text = _PLACEHOLDERS.sub("x", text)
    spelled = sum(any(map(str.isalpha, word)) for word in text.split())
    count = spelled + len(_UNSPACED.findall(text)) // 3
    is_code = _SQL.match(text) or _WORDS_A_SIGN * len(_CODE_SIGN.findall(text)) >= count
    return count >= least_words and bool(_OPENS_AS_SENTENCE.match(text) or not is_code)
