"""Checks a note against what the user said, so that neither a tool's result nor the model can plant one."""

import re
from collections.abc import Sequence

from taskmem._core.model.messages import StateMessage, calls_of, speaker_of
from taskmem._core.text.defuse import defuse
from taskmem._core.text.frame import split_block
from taskmem._core.text.keywords import keywords
from taskmem._core.text.redact import safe
from taskmem._core.text.strings import clip
from taskmem._core.text.words import NEGATION, words

_SAID_CHARS = 4000
_PASTED = re.compile(r"^ {0,3}```.*?(?:^ {0,3}```|\Z)|^ {0,3}>[^\n]*", re.MULTILINE | re.DOTALL)
_CLAUSE_END = re.compile(
    r"(?<=[，、。；！？।\n])|(?<=[,.;!?])\s|\s(?=(?:but|and I|without|over|than)\b)", re.I
)
_DENIAL = re.compile(
    r"^(?:over|than)\b|\b(?:(?:do|does|did|ca|wo|is|are)nt|dislik\w*|hate\w*|stop\w*|quit|used to)\b|-free\b",
    re.IGNORECASE,
)
_LITERAL = re.compile(r"[a-z0-9_]++(?:[./@][a-z0-9_-]{2,}+)*+")
_NAME = re.compile(r"(?<=[a-z,] )[A-Z][^\W\d_]+")
# What a note adds to the user's words in turning them into a statement about the user.
_THE_USER = frozenset(
    words("""user usuario usuaria usuário benutzer benutzerin nutzer nutzerin utilisateur utilisatrice
utente gebruiker пользователь пользователя użytkownik kullanıcı المستخدم उपयोगकर्ता
사용자는 사용자의 ユーザー 用户 el la le il der die das ist sein seine su sus es est sa""")
)
_FRAMING = """prefers wants likes always name named called uses using now currently asked says said needs must
when answers responses replies given written prefiere quiere gusta llama tiene bevorzugt möchte mag heißt
préfère aime prefere gosta предпочитает 喜欢 希望 偏好 现在 总是 名字 使用 回答"""


def latest_words(history: Sequence[StateMessage]) -> tuple[str, str]:
    """Return what the user has said since the agent's last answer, and that answer.

    Fenced and quoted text is left out, and so are the words of other speakers in a group.
    """
    said, before = list[str](), ""
    speaker = next((speaker_of(message) for message in reversed(history) if message.role == "user"), "")
    for message in reversed(history):
        if message.role == "user" and speaker_of(message) == speaker:
            said[:0] = filter(None, [split_block(message.content)[0].strip()])
        elif said and message.role == "assistant":
            before = "" if calls_of(message) else message.content
            break
    return clip(safe(_PASTED.sub("", "\n".join(said))).strip(), _SAID_CHARS), before


def is_supported(note: str, kind: str, said: str, older: str, history: Sequence[StateMessage]) -> bool:
    """Return whether what the user `said` bears out a note. It may also draw on the `older` one it replaces.

    Half of its words must be the user's, with all of its numbers and names and the same negations.
    It may have no word that only a tool's result had.
    """
    # "Could you be brief?" states a preference, but no question states a fact.
    clauses = [c for c in _clauses(said) if kind == "preference" or not c.endswith(("?", "？", "؟"))]
    source, terms = " ".join([*clauses, older]).casefold(), _terms(note)
    added, borne_out = terms - _terms(source), terms & _terms(" ".join(clauses))
    if not borne_out or 2 * len(added) > len(terms) or defuse(note) != note:
        return False
    names = {name.casefold() for name in _NAME.findall(note)} - _THE_USER
    if not _literals(note) <= _literals(source) or any(name not in source for name in names):
        return False
    if added and any(added & _terms(clip(m.content, 50_000)) for m in history if m.role == "tool"):
        return False
    denied = borne_out - _terms(" ".join(clause for clause in clauses if not _is_negative(clause)))
    return all(
        bool(_terms(clause) & denied) == _is_negative(clause)
        for clause in _clauses(note)
        if _terms(clause) & borne_out and not (_is_negative(clause) and _terms(clause) <= _terms(older))
    )


def stems(text: str) -> set[str]:
    """Return the first letters of a text's content words, so that "moved" matches "moving"."""
    kept = (word for word in set(words(text)) - _THE_USER if keywords(word) and not "ぁ" <= word <= "ゖ")
    starts = (word[: 2 if "가" <= word <= "힣" else 4] for word in kept)
    return {start[:3] if start[3:] in "aeiouystаеёиуюя" else start for start in starts}


def _clauses(text: str) -> list[str]:
    return [clause.strip() for clause in _CLAUSE_END.split(text.replace("’", "'"))]


def _is_negative(clause: str) -> bool:
    return bool(NEGATION.search(clause) or _DENIAL.search(clause))


def _terms(text: str) -> set[str]:
    """Return what a text is about: its stems, ids and numbers, without the words that frame or negate."""
    return (stems(_DENIAL.sub(" ", NEGATION.sub(" ", text))) - stems(_FRAMING)) | _literals(text)


def _literals(text: str) -> set[str]:
    """Return a text's numbers, ids, paths and addresses."""
    return {word for word in _LITERAL.findall(text.lower()) if not word.replace("_", "").isalpha()}
