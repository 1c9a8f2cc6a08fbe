"""Picks the sentences out of a message, leaving out code, logs, pasted documents and lists of files."""

import re

_MOST_CHARS = 40_000
_MOST_SENTENCES = 200
_LONGEST_SENTENCE = 600

_FENCED = re.compile(r'(```|~~~|""").*?(?:\1|\Z)', re.DOTALL)
_BULLET = re.compile(r"^\s*+(?:[-*+•✅✓]|\d{1,3}[.)])\s+")
_HEADING = re.compile(r"#{1,6} ")
# A line that is indented, starts with a symbol or a log level, assigns a value, or ends as code does.
_CODE_OR_LOG = re.compile(
    r"^(?:\t| {4})|^\s*+(?:[>|<{}\[\"$@]|//|/\*|--|#[^\s#]|\d+ ?[→\t|]|\d{4}-\d\d-\d\d[T ]\d|[\w.]+ [-+:]?= "
    r"|(?:npm )?(?:ERR|ERROR|WARN|WARNING|INFO|DEBUG|FAILED|E|SELECT|INSERT|UPDATE|CREATE)\b"
    r"|Traceback |Caused by: |(?:[\w.]*(?:Error|Exception|Warning)|error|warning|fatal|hint|note|panic)"
    r"(?:\[\w+\])?: )|[{};]\s*$"
)
# An entry in a list of files, such as "Added `src/app.py`: the new route".
_FILE_ENTRY = re.compile(r"(?:\S+ +)?`?[\w./~-]*\.[a-z]{1,9}`?(?: *$|:| +[-–—(])")
# A line that announces a paste, such as "Here is the README:" or "The ticket says:".
_PASTE_LEAD = re.compile(
    r"(?:\b(?:here(?:'s| is| are)|this is|below is|past(?:ing|ed)|attached|contents? of|from (?:the|our|my))"
    r"\b.{0,60}(?:\b(?:file|readme|docs?|logs?|output|config|guide|spec|e-?mail|ticket|contents?|trace|page)"
    r"|\.\w{2,4})\b.{0,40}|\b(?:says|reads|wrote|prints|shows):)$",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<!\be\.g\.)(?<!\bi\.e\.)(?<!\bvs\.)(?<=[.!?])\s+|(?<=[。！？])")
_WORD = re.compile(r"[\u3400-\u9fff]{1,2}|[^\W\u3400-\u9fff][\w'./-]*")
_AGREEING = """a an and as at but do for go going great i i'd i'll in is it it's just let's lets like no now
of ok okay on one option please prefer rather second first so sounds good sure thanks that that's the then
this to we we'll with yeah yep yes you your always never idea approach plan way other latter former ahead
agreed decided suggestion proposal version thank looks lgtm perfect nice cool continue keep"""
_AGREEING_WORDS = frozenset(_AGREEING.split())


def sentences(message: str, *, typed: bool) -> list[str]:
    """Return the sentences of a message. `typed` means that a person wrote it, and may have pasted text in.

    A heading is put before the text under it, as in "Root cause: The pool had no timeout."
    """
    text = message[:_MOST_CHARS].replace("’", "'")
    lines = _FENCED.sub(lambda code: "" if "\n" in code[0] else code[0], text).splitlines()
    found: list[str] = []
    label = ""
    for line in _without_paste(lines) if typed else lines:
        plain = _BULLET.sub("", line).replace("**", "").strip()
        if _HEADING.match(plain) or (plain.endswith(":") and len(plain.split()) <= 4):
            label = plain.strip("#: ")
        elif plain and not _is_code_or_log(line) and not _FILE_ENTRY.match(plain):
            parts = _SENTENCE_END.split(f"{label}: {plain}" if label else plain)
            found += [" ".join(part.split()) for part in parts if part.strip()]
            label = label if typed and _BULLET.match(line) else ""
    return [sentence for sentence in found if len(sentence) <= _LONGEST_SENTENCE][:_MOST_SENTENCES]


def substance(text: str) -> int:
    """Count the words of a text that are not filler or agreement. "ok, sounds good" counts 0."""
    return sum(word.lower().rstrip(".") not in _AGREEING_WORDS for word in _WORD.findall(text))


def _without_paste(lines: list[str]) -> list[str]:
    """Return the lines that a person wrote around a pasted document or log that has no code fence."""
    for at, line in enumerate(lines[:-1]):
        if (_HEADING.match(line) and len(lines) - at > 3) or _PASTE_LEAD.search(line.strip()[-160:]):
            return lines[: at + 1]
    pasted = [at for at, line in enumerate(lines) if _is_code_or_log(line) or _HEADING.match(line)]
    if len(pasted) < 2:
        return lines
    end = next((at for at in range(pasted[-1], len(lines)) if not lines[at].strip()), len(lines))
    return lines[: pasted[0]] + lines[end:]


def _is_code_or_log(line: str) -> bool:
    return bool(line.strip() and not _BULLET.match(line) and _CODE_OR_LOG.search(line))
