"""Takes free prose out of a call's arguments. A summary for a colleague retells what the user said."""

import json
import re
from collections.abc import Callable
from typing import Any

from taskmem._core.text.words import UNSPACED

PLACEHOLDER = "<text>"

_DEEPEST = 40
_CODE_FIELD = re.compile(
    r"(?:^|_|(?<=[a-z])(?=[A-Z]))(?i:commands?|cmd|args|argv|script|code|sql|expression|pattern|path|patch)$"
)
_SQL = re.compile(
    r"\s*(?:(?:SELECT|INSERT|UPDATE|DELETE|CREATE|ALTER|WITH|SHOW|EXPLAIN)\s(?=.*?\b[A-Z]{2,}\b)"
    r"|select\s.*?\sfrom\s.*?[=*(;])",
    re.DOTALL,
)
_OPENS_AS_SENTENCE = re.compile(r"[A-Z][a-z]*[,:]? [A-Za-z]")
_CODE_SIGN = re.compile(r"[=<>{}\[\]|*\\;]|\w[(/_.]\w|\(\)|(?<!\S)--?[A-Za-z]")
_PLACEHOLDERS = re.compile(r"<[a-z_]{1,40}>")
_UNSPACED = re.compile(f"[{UNSPACED}]")
_QUOTED = re.compile(r"""(?<![\w"'])(["'])((?:[^"'\n]|(?<=\w)'(?=\w)){1,2000}+)\1""")
_HEREDOC = re.compile(
    r"""(<<-? ?(["']?)(\w{1,40}+)\2[^\n]{0,400}+\n)(.*?)(?=\n\t{0,20}+\3\b|\Z)""", re.DOTALL
)
# Code has at least one sign of code in this many words.
_WORDS_A_SIGN = 2
# Inside code, a quoted text of fewer words is taken for a value, such as a name or a pattern.
_WORDS_IN_A_SENTENCE = 3


def without_prose(arguments: str, is_held: Callable[[str], bool]) -> str:
    """The arguments with a placeholder for each text of several words, unless that is code, such as SQL.

    `is_held` says whether the reader's own conversation has a text, as it has an option that its
    instructions list. Such a text stays.
    """

    def literal(text: str) -> str:
        return PLACEHOLDER if _is_prose(text, _WORDS_IN_A_SENTENCE) and not is_held(text.lower()) else text

    def document(body: str) -> str:
        """A body with any sign of code may be a script, so it loses only its sentences."""
        if not _CODE_SIGN.search(body):
            return literal(body)
        return "\n".join(
            literal(line) if _OPENS_AS_SENTENCE.match(line.lstrip("#*-> \t")) else line
            for line in body.split("\n")
        )

    def in_code(code: str) -> str:
        """Code holds text in quotes, and a shell command also in a here-document."""
        code = _QUOTED.sub(lambda found: found[1] + literal(found[2]) + found[1], code)
        return _HEREDOC.sub(lambda found: found[1] + document(found[4]), code)

    def walk(value: Any, name: str, depth: int) -> Any:
        if depth > _DEEPEST:
            return PLACEHOLDER
        if isinstance(value, dict):
            return {key: walk(inner, key, depth + 1) for key, inner in value.items()}
        if isinstance(value, list):
            return [walk(inner, name, depth + 1) for inner in value]
        if not isinstance(value, str) or is_held(value.lower()):
            return value
        if name.lower().endswith("query"):  # A search in plain words retells what the user asked.
            return in_code(document(value))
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
