"""Checks a note against what the user said, so that neither a tool's result nor the model can plant one."""

import re
from collections.abc import Sequence

from taskmem._core.model.messages import StateMessage, calls_of, speaker_of
from taskmem._core.text.frame import defuse, split_block
from taskmem._core.text.redact import safe
from taskmem._core.text.strings import clip
from taskmem._core.text.words import NEGATION, keywords, words

_SAID_CHARS = 4000
_PASTED = re.compile(r"^ {0,3}```.*?(?:^ {0,3}```|\Z)|^ {0,3}>[^\n]*", re.MULTILINE | re.DOTALL)
_FIRST_PERSON = r"(?:I|we|ich|wir|yo|je|eu|я)\b"
_CLAUSE_END = re.compile(
    r"(?<=[，、。；！？।\n])|(?<=[,.;!?])\s|\s(?=(?:but|aber|pero|mais|mas|но|without|instead of"
    r"|rather than|over|than)\b"
    rf"|(?:and|und|y|et|и|because|so) (?:{_FIRST_PERSON}|my\b|do\b|don|never))",
    re.IGNORECASE,
)
_DENIAL = re.compile(
    r"\b(?:(?:do|does|did|ca|wo|is|are|have|has|would|should)nt|neither|dislik\w*|hate\w*|stop\w*|quit|skip\w*"
    r"|^over|^than|g[ai]ven? up|used to)\b|-free\b|讨厌|戒",
    re.IGNORECASE,
)
_PRONOUN = re.compile(r"(?:he|she|they|él|ella|er|elle|он|она)\b ?|[他她]", re.IGNORECASE)
# Whom a clause is about, if that may be someone or something other than the speaker.
_SUBJECT = re.compile(
    r"(?:\b(?:my|our) |^(?!(?:it|this|that|there|here|what|you)\b))((?:[\w'-]{1,30} ){1,3}?)"
    r"(?:(?:is|are|was|has|does)(?:n'?t)?|(?:like|love|hate|prefer|live|work|want|need|eat|drink|play|speak"
    r"|use|drive|own|keep|take)s)\b|^(?:mis?|meine?|mon|ma|mes|meu|minha|mi[oa]|мо[йяи]) (\w+)"
    rf"|^({_PRONOUN.pattern})|^我的?([爸妈哥姐弟妹儿女老朋同孩妻丈父母])",
    re.IGNORECASE,
)
_SPEAKER = re.compile(rf"\b{_FIRST_PERSON}", re.IGNORECASE)
_OWN = re.compile(rf"(?:\w+ )?{_FIRST_PERSON}|我", re.IGNORECASE)
_CHANGE = re.compile(
    r"\b(?:now|any ?more|instead|actually|changed?|moved?|switch\w*|updated?|correction|rather|forget|wrong"
    r"|meant|these days|new \w+ (?:\w+ )?is|ahora|mud\w+|cambi\w+|jetzt|inzwischen"
    r"|umgezogen|maintenant|désormais|agora|adesso|теперь|переехал\w?)\b|现在|改|换|搬|其实|更正|今は|이제",
    re.IGNORECASE,
)
_ADDITION = re.compile(
    r"\b(?:also|too|as well|another|second|besides|in addition|también|además|auch|außerdem|aussi"
    r"|também|anche|тоже|также)\b|也|还|另外",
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
# What a person has only one of, so that stating it anew is a change.
_ONLY_ONE = "lives name called address age old employer timezone birthday vive wohnt habite mora 住"


def latest_words(history: Sequence[StateMessage]) -> tuple[str, str]:
    """Return what the user has said since the agent's last answer, and that answer.

    Code blocks and block quotes are left out, and so are the words of other people in a group chat.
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
    """Return whether `note`, a model's statement about the user, is backed by what the user `said`.

    Half of the note's words and all of its numbers and names must come from `said` or from `older`, the note
    it replaces. Negations must agree. No word may come only from a tool's result or a remark on someone else.
    """
    # "Could you be brief?" states a preference, but no question states a fact.
    stated = [c for c in _clauses(said) if kind == "preference" or not c[0].endswith(("?", "？", "؟"))]
    terms, named = _terms(note), _stems(note).union(words(note))
    source = " ".join([*(clause for clause, _ in stated), older]).casefold()
    clauses = [clause for clause, subject in stated if not subject or subject & named]
    added, borne_out = terms - _terms(source), terms & _terms(" ".join(clauses))
    if terms - added - borne_out - _terms(older):  # It was said, but of someone whom the note does not name.
        return False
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
        for clause, _ in _clauses(note)
        if _terms(clause) & borne_out and not (_is_negative(clause) and _terms(clause) <= _terms(older))
    )


def is_change(note: str, said: str, older: str) -> bool:
    """Return whether what the user `said` really withdraws `older`, a stored fact that `note` would replace.

    Trusting the model on this would let an egg allergy replace a nut allergy.
    """
    was = _terms(older)
    denials = (_terms(clause) for clause, _ in _clauses(said) if _is_negative(clause))
    if any(terms & was and (terms <= was or was <= terms) for terms in denials):
        return True
    shared = _stems(f"{note} {said}") & _stems(older)
    is_restated = shared & _stems(_ONLY_ONE) and _clauses(older)[0][1] == _clauses(note)[0][1]
    return bool(shared and (_CHANGE.search(said) or is_restated) and not _ADDITION.search(said))


def _stems(text: str) -> set[str]:
    """Return the first letters of a text's content words, so that "moved" matches "moving"."""
    kept = (word for word in set(words(text)) - _THE_USER if keywords(word) and not "ぁ" <= word <= "ゖ")
    starts = (word[: 2 if "가" <= word <= "힣" else 4] for word in kept)
    return {start[:3] if start[3:] in "aeiouystаеёиуюя" else start for start in starts}


def _clauses(text: str) -> list[tuple[str, set[str]]]:
    """Split a text into clauses, each paired with the words that name its subject, such as a sister.

    The set is empty if the subject is the speaker. A clause without a subject of its own takes that of the
    one before it in the same sentence.
    """
    clauses, subject = list[tuple[str, set[str]]](), set[str]()
    for clause in map(str.strip, _CLAUSE_END.split(text.replace("’", "'"))):
        if (found := _SUBJECT.search(clause)) and not _SPEAKER.search(who := found[found.lastindex or 0]):
            subject = _terms(who) - _stems("team project")
            if _PRONOUN.fullmatch(who):  # "She" may be anyone in the last two clauses.
                subject = set(words(who)).union(*(_terms(earlier) for earlier, _ in clauses[-2:]))
        elif _OWN.match(clause):
            subject = set()
        clauses.append((clause, subject))
        subject = set() if clause.endswith((".", "!", "?", "。")) else subject
    return clauses


def _is_negative(clause: str) -> bool:
    return bool(NEGATION.search(clause) or _DENIAL.search(clause))


def _terms(text: str) -> set[str]:
    """Return the word stems, ids and numbers that say what a text is about: "prefers no tea" gives "tea"."""
    return (_stems(_DENIAL.sub(" ", NEGATION.sub(" ", text))) - _stems(_FRAMING)) | _literals(text)


def _literals(text: str) -> set[str]:
    """Return a text's numbers, ids, paths and addresses."""
    return {word for word in _LITERAL.findall(text.lower()) if not word.replace("_", "").isalpha()}
