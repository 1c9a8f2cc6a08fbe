"""Finds secrets in text and replaces them, leaving any JSON around them valid.

Nearly every pattern starts with a literal, which `re` finds at close to the speed of a substring search, and
none backtracks without a bound, so the time taken is linear in the length of the text.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import TypeAlias

from taskmem._core.text.strings import clean

MARK = "[REDACTED]"
MOST_SECRETS = 200
"""The most secrets of one run that are also searched for where they recur without their label."""
# A shorter secret, such as a card's security code, would also be found in amounts.
_SHORTEST_SECRET, _LONGEST_SECRET = 4, 512
_SPACED_NUMBER = re.compile(r"\d[\d .\xa0-]{11,30}\d")

_Span: TypeAlias = tuple[int, int, str]
"""The start and end of a secret, and its replacement."""

_KEY = "[A-Za-z0-9_-]"
_ALNUM = "[A-Za-z0-9]"
# A digit, a capital or a long unbroken run tells a key from hyphenated words such as sk-learn-compatible.
_RANDOM = "(?=[a-z_-]{0,40}+[A-Z0-9]|[a-z_-]{0,24}[a-z]{16})"

_PREFIXED = {
    "sk-": rf"{_RANDOM}{_KEY}{{12,}}+",  # OpenAI, Anthropic and their imitators
    "sk_": rf"(?:(?:live|test)_{_ALNUM}{{10,}}+|{_ALNUM}{{32,}}+)",  # Stripe, ElevenLabs
    "rk_live_": rf"{_ALNUM}{{10,}}+",
    "whsec_": r"[A-Za-z0-9+=]{20,}+",
    "gh": rf"[pousr]_{_ALNUM}{{16,}}+",
    "github_pat_": rf"{_KEY}{{20,}}+",
    "glpat-": rf"{_KEY}{{16,}}+",
    "AKIA": rf"[A-Z0-9]{{12}}{_ALNUM}*+",
    "ASIA": rf"[A-Z0-9]{{16}}(?!{_ALNUM})",
    "AIza": rf"{_KEY}{{30,}}+",
    "ya29.": r"[A-Za-z0-9_.-]{20,}+",
    "GOCSPX-": rf"{_KEY}{{20,}}+",
    "xox": rf"[abeoprs]-{_RANDOM}{_KEY}{{10,}}+",
    "xapp-": rf"\d-{_KEY}{{10,}}+",
    "hooks.slack.com": r"(?:\\*+/[A-Za-z0-9]++){4}",
    "hf_": rf"{_ALNUM}{{30,}}+",
    "gsk_": rf"{_ALNUM}{{30,}}+",
    "xai-": rf"{_ALNUM}{{30,}}+",
    "npm_": rf"{_ALNUM}{{30,}}+",
    "pypi-Ag": rf"{_KEY}{{30,}}+",
    "dop_v1_": rf"{_ALNUM}{{40,}}+",
    "shpat_": rf"{_ALNUM}{{30,}}+",
    "SG.": rf"{_KEY}{{16,32}}+\.{_KEY}{{16,}}+",
    "eyJ": rf"(?<![_-]eyJ){_KEY}{{8,}}+\.{_KEY}{{8,}}+\.{_KEY}*+",  # A JSON Web Token
}


def _word(start: str) -> str:
    """Return a regex that matches `start` only at the beginning of a word.

    An escaped line break, `%20` or a terminal colour code before it also counts as a word boundary.
    """
    start = re.escape(start)
    escapes = (r"\\[nrtbf]", r"\\u[0-9a-fA-F]{4}", "%[0-9a-fA-F]{2}", r"[\[;]\dm", r"[\[;]\d\dm", r"\[[mK]")
    return rf"{start}(?:(?<!{_ALNUM}{start})|{'|'.join(f'(?<={escape}{start})' for escape in escapes)})"


_PRIVATE_KEY = (
    r"-----BEGIN[A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----(?:"
    # Up to the closing line, also across the adjacent string literals that source code splits a key into.
    r"""(?:[^"-]++|-(?!----)|"(?:[\s,+\\]|(?<=\\)n){0,40}+")*+-----END[A-Z0-9 ]{0,40}-----"""
    # A key that was cut off ends with its last line of base 64.
    r"|(?:(?:\s|\\++[nr])*+(?:[A-Za-z0-9+/=]|\\++/){16,}+)*+)"
)
_WHOLE = [(start, re.compile(_word(start) + rest)) for start, rest in _PREFIXED.items()]
_WHOLE.append(("-----BEGIN", re.compile(_PRIVATE_KEY)))

# The rest are matched against lower-case text, and only their group `secret` is replaced.
_CREDENTIAL = r"(?:[a-z0-9._~+/=-]|\\++/)"
_HEADER = r"""authorization[\\"'\]]{0,8}+ ?[:=] ?[\\"']{0,8}+"""
_ARGUMENT = r"""(?P<secret>[^\s"'\\$<\[-][^\s"'\\]{3,256}+)"""
_LABELLED = [
    (label, re.compile(pattern))
    for label, pattern in {
        "bearer": rf"bearer(?:[ \t]{{1,4}}|%20)(?=[a-z._~+/=-]{{0,19}}+\d|[a-z._~+/=-]{{20}})"
        rf"(?P<secret>{_CREDENTIAL}{{8,}}+)",
        "authorization": rf"{_HEADER}(?:(?:bearer|basic|token|api-?key) "
        rf"|(?:[a-z-]{{2,20}} )?(?=[a-z._~+/=-]{{0,40}}+\d)(?={_CREDENTIAL}{{20}}))"
        rf"(?P<secret>{_CREDENTIAL}{{4,}}+)",
        "--password": rf"--password +{_ARGUMENT}",
        "sshpass": rf"""sshpass -p ?\\{{0,7}}+["']?{_ARGUMENT}""",
        "mysql": rf"""mysql(?:dump|admin)?(?: (?!mysql)[^\s|;&"]{{1,80}}+){{0,12}}? -p'?{_ARGUMENT}""",
        "curl": r"""curl(?:\.exe)?(?= )(?s:(?!curl ).){0,2000}? (?:-u|--user)[ =]\\{0,7}+["']?"""
        r"""(?!\d++:\d++\s)[\w.@-]{1,64}+:(?P<secret>[^\s"'\\$]{1,256}+)""",
        "@": r""":\\{0,3}/\\{0,3}/[^\s/:"\\\[]{0,128}+:(?!\d++[/?#,])"""
        r"""(?P<secret>(?:[^\s"\\@:]|:(?!//)|\\{1,4}u[0-9a-f]{4}){1,256}+(?:@[^\s"\\/@?,]{0,64}+(?=@)){0,8}+)@""",
    }.items()
]

_QUOTE = r"""\\{0,7}+["']"""
_SPACE = r"(?:[ \t]|\\{1,4}t){0,40}+"
_ASSIGNMENT = rf"""(?x:
    (?P<suffix>(?:[_-][a-z0-9]{{1,16}}+){{1,3}}+|\d|confirm[a-z]{{0,5}})?+
    (?P<closing>{_QUOTE})?+ [\]*`_~]{{0,3}}+
    (?:
        # A pair of fields, as in Kubernetes: the name is ours, and the value follows.
        (?P<pair>(?:[\s,]|\\{{1,4}}[nr]){{1,60}}+(?:{_QUOTE})?value(?P<closing_value>{_QUOTE})?[ ]?[:=][ ]?)
    |   (?P<sign>
            (?::[ ]?(?:str|string|bytes)\b)?{_SPACE}(?:=>|:=|={{2,3}}(?=[ ]?{_QUOTE})|=(?!=)|[:：])
            (?:[*_~]{{1,3}}(?=[ ]))?{_SPACE}
        |   [ ](?:for[ ][^\s"\\]{{1,40}}+[ ])?(?:is|ist|es|est):?[ ] | 是 | は | \\{{1,4}}u(?:662f|ff1a)
        )
    |   (?P<tag>>)(?=[^\s<"\\]{{1,256}}+<\\{{0,7}}+/)
    |   (?P<gap>[ ]{{1,40}}+(?:\|[ ]{{1,40}}+|to[ ])?|\(|,[ ]?(?={_QUOTE})|\t)
    )
    (?P<emphasis>[*_~]{{1,3}}+(?=[a-z0-9`"']))?
    (?:[bu](?={_QUOTE}))?
    (?:
        # `e` is what escapes a quote at this depth of JSON within JSON. A value that starts with a comma
        # or a bracket is really the gap after a string that ended in the label.
        (?P<e>\\{{0,7}}+)(?P<q>["'`])(?![\s,:}}\]])
        (?P<quoted>(?:(?!(?P=q))[^"\\\n]|(?P=e)\\(?P=e)["\\]|\\++[^"\\\n]){{1,2048}}+)(?P=e)(?P=q)
    |   (?P<bare>(?:
            [!#$%*+./0-9:=?@^_a-z~-] | \\++/ | &(?![\w.-]{{1,64}}+[=;]|&)(?=\w)
            # Punctuation belongs to the value if more of the same follows, and no name or closing bracket.
        |   (?<=\w)[;,|<>()\[\]{{}}](?=[a-z]{{0,40}}+\d\w{{0,256}}+(?![=:)\]}}(]|,[ ]?\w))
        ){{1,4096}}+)(?P<code>[(\[{{])?
    ))"""
_PASSWORDS = {
    **dict.fromkeys(("password", "passwd", "passphrase", "passcode", "pwd", "passwort", "kennwort"), ""),
    **dict.fromkeys(("contraseña", "senha", "mot de passe", "пароль", "パスワード", "비밀번호", "密码"), ""),
    r"\u7801": r"(?:(?<=u5bc6\\u7801)|(?<=u5bc6\\\\u7801))",  # How 密码 ends in escaped JSON.
    "identified by": "",
    "pass": "(?<![a-z]pass)(?<!boarding.pass)(?<!season.pass)(?<!day.pass)(?<!lounge.pass)",
}
_CODES = {
    **dict.fromkeys(("cvv", "cvc", "security code", "security_code", "安全码"), ""),
    "pin": "(?<![a-z]pin)",
}
_NOT_SECRET = "public primary foreign partition sort cache idempotency object s3 row routing dedup hash"
_NAMES = {
    **_PASSWORDS,
    "secret": "",
    "credential": "",
    "key": "(?:(?<=[a-z][_. -]key)|(?<=apikey)|(?<=secretkey)|(?<=accesskey)|(?<=privatekey)|(?<=accountkey))"
    + "".join(f"(?<!{word}.key)" for word in _NOT_SECRET.split()),
    # Tokens that page through results are ordinary ids.
    "token": "(?<!page.token)(?<!pagetoken)(?<!next.token)(?<!nexttoken)(?<!continuation.token)",
    **_CODES,
}
_ASSIGNED = [(name, re.compile(re.escape(name) + before + _ASSIGNMENT)) for name, before in _NAMES.items()]
_SECRET_KEY = re.compile(r"(?:api|secret|access|private|account|subscription).?$")
_FIRST_ARGUMENT = re.compile(r"""(?:define|set\w{0,12}|put)\(\\*["'][\w.]*$""")
_SAME_AGAIN = re.compile(r"[_-]?(?:\d|confirm\w*|again|repeat|new|old|prod\w*|dev|test|staging|key|key_base)")
_ABOUT_IT = re.compile(r".*[_-](?:ids?|name|ur[li]|file|path|dir|arn|ref|type|at|version|address|sha\d*)")
_REFERENCE = re.compile(
    r"\$\{?[a-z_]+\}?|[a-z_]+(?:\.[a-z_]+)+|[*.]+|<.*>|\{.*\}|https?:\\*/.*|\[redacted\]"
    r"|none|null|true|false|yes|no|required"
)
_MESSAGE = re.compile(
    r"\b(?:required|invalid|incorrect|wrong|must|should|too|least|characters|blank|empty|match|enter|password)\b"
)
_DIGIT = re.compile(r"\d")
_OPAQUE = re.compile(r"[a-z].{0,40}?\d|\d.{0,40}?[a-z]|[a-z][!#$%*+=@^]+[a-z]|[a-z]{20}|\d{6}")
_TURN = re.compile(r"[a-z]\d|\d[a-z!#$%*@^]|[a-z][!#$%*@^]")
_DATED = re.compile(r"\d{4}-\d\d-\d\d|^[~.]?/|\.[a-z]{2,4}$")

_COLOUR = re.compile(r"(?:\x1b|\\{1,8}(?:u001[bB]|x1[bB]|033|e))\[[0-9;]{0,40}+[mK]")
_CARD = re.compile(
    r"[2-6](?:(?<![a-z0-9_.+/-].)|(?<=\\[nt].|--.)|(?<=\\u[0-9a-f]{4}.))(?:[0-9]{12,18}+"
    r"|[0-9]{3}(?P<gap>[ .\xa0-])(?:[0-9]{6}(?P=gap)[0-9]{4,5}|[0-9]{4}(?P=gap)[0-9]{4}(?P=gap)[0-9]{4}))"
    r"(?![a-z0-9_]|[.-][0-9])(?P<code>[ ,|]{1,3}[01][0-9][/|](?:20)?[0-9]{2}[ ,|]{1,3}[0-9]{3,4}\b)?"
)
_ISSUED = re.compile(r"(?:4\d|5[1-5]|2[2-7]|35|6[0245])\d{14}|3[47]\d{13}|3[068]\d{12}|62\d{17}")
_NUMBER_OF = re.compile(
    r"(?:(?P<card>card|visa|amex|\bpan\b|\bcc|卡|u5361\\+u53f7|karte|tarjeta|carte|карт)"
    r"|order|tracking|invoice|ticket|imei|serial|\bref(?:erence)?(?![a-z])|订单|单号|(?<![a-z])id|#)[^\d,.;]{0,16}$"
)
_JSON_NUMBER = re.compile(r"""\w(\\*")\s*:\s*(?:\[[\d,\s]*)?$""")


def redact(text: str) -> str:
    """The text with each API key, token, private key, password and card number replaced by `[REDACTED]`."""
    return redacted(text)[0]


def redacted(text: str) -> tuple[str, frozenset[str]]:
    """Return the redacted text and the secrets found. Each is also replaced where it recurs unlabelled."""
    spans = [*_secrets(text), *_coloured_secrets(text)]
    if not spans:
        return text, frozenset()
    found = (text[start:end] for start, end, _ in spans if _SHORTEST_SECRET <= end - start <= _LONGEST_SECRET)
    secrets = frozenset([*dict.fromkeys(found)][:MOST_SECRETS])
    return without_secrets(_replaced(text, spans), secrets), secrets


def without_secrets(text: str, secrets: Collection[str]) -> str:
    """Replace secrets that were found in another text. A card number is matched with any spacing."""
    spans = []
    for secret in secrets:
        number = _SPACED_NUMBER.fullmatch(secret.split(",")[0])
        digits = re.sub(r"\D", "", number[0]) if number else ""
        if (digits[-4:] or secret) in text:
            spelled = "[ .\xa0-]?".join(digits) or re.escape(secret)
            for found in re.finditer(rf"(?:(?<![A-Za-z0-9])|(?<=\\[nt])){spelled}(?![A-Za-z0-9])", text):
                is_value = found[0].isdigit() and _JSON_NUMBER.search(
                    text[max(found.start() - 100, 0) : found.start()]
                )
                quote = is_value[1] if is_value else ""
                spans.append((*found.span(), quote + MARK + quote))
    return _replaced(text, spans)


def _replaced(text: str, spans: Collection[_Span]) -> str:
    kept: list[str] = []
    position = 0
    for start, end, mark in sorted(spans):
        if start >= position:
            kept += (text[position:start], mark)
        position = max(position, end)
    return "".join([*kept, text[position:]]) if kept else text


def _secrets(text: str) -> Iterator[_Span]:
    for start, pattern in _WHOLE:
        if start in text:
            yield from ((*found.span(), MARK) for found in pattern.finditer(text))
    lower = text.replace("İ", "i").lower()  # The one letter that would grow, and so shift every position.
    for label, pattern in _LABELLED:
        if label in lower:
            yield from ((*found.span("secret"), MARK) for found in pattern.finditer(lower))
    for name, pattern in _ASSIGNED:
        position = lower.find(name)
        while position >= 0 and (found := pattern.search(lower, position)):
            if span := _assigned(name, found):
                yield span
            # What was no secret may hold the label of one, as in "password: new_password=…".
            position = (
                found.end() if span else max(found.start("bare"), found.start("quoted"), found.end() - 40)
            )
    yield from filter(None, map(_card, _CARD.finditer(lower)))


def _coloured_secrets(text: str) -> Iterator[_Span]:
    """Yield the secrets that a terminal's colour codes split from their labels."""
    if not any(start in text for start in ("\x1b", "1b[", "1B[", "33[", "\\e[")):
        return
    pieces = _COLOUR.split(text)
    places = list(accumulate(map(len, pieces[:-1])))
    shifts = [0, *accumulate(map(len, _COLOUR.findall(text)))]
    for start, end, mark in _secrets("".join(pieces)):
        yield start + shifts[bisect_right(places, start)], end + shifts[bisect_left(places, end)], mark


def _assigned(name: str, found: re.Match[str]) -> _Span | None:
    """Return the span of the value in a match such as `password=x`, or None if it is no secret."""
    group = "quoted" if found["quoted"] else "bare"
    value = (
        found[group] if found["quoted"] else found[group].rstrip(".:").removesuffix(found["emphasis"] or "**")
    )
    variable = group == "bare" and name in value and value.isidentifier() and not _DIGIT.search(value)
    if found["code"] or not value or value == name or variable or _REFERENCE.fullmatch(value):
        return None
    if not _is_secret(name, value, found):
        return None
    # A bare value under a quoted name is a JSON number, so what replaces it needs quotes of its own.
    number = group == "bare" and ":" in (found["sign"] or found["pair"] or "")
    quote = (found["closing_value" if found["pair"] else "closing"] or "") if number else ""
    return found.start(group), found.start(group) + len(value), quote + MARK + quote


def _is_secret(name: str, value: str, found: re.Match[str]) -> bool:
    """Whether a labelled value is a secret. After a vague label, such as `key`, it must look more random."""
    before, suffix = found.string[max(found.start() - 40, 0) : found.start()], found["suffix"]
    if found["gap"] and found["closing"] and not (found["quoted"] and _FIRST_ARGUMENT.search(before)):
        return False  # Two strings in a list, unlike define('DB_PASSWORD', '…').
    if name in _CODES:
        digits = (4, 6) if name == "pin" else (3, 4, 6)
        return value.isdecimal() and len(value) in digits and not (name == "pin" and (found["gap"] or suffix))
    if _ABOUT_IT.fullmatch(suffix or "") or (name == "pwd" and value.startswith(("/", "~", "\\", "c:"))):
        return False
    opaque = " " not in value and bool(_OPAQUE.search(value))
    random = opaque and len(_TURN.findall(value)) >= 3 and not _DATED.search(value)
    least = 5 if name in _PASSWORDS else 12 if name == "token" else 8
    if name == "key" and not _SECRET_KEY.search(before):
        return random and len(value) >= 16 and not found["gap"] and not set(value) & set("/:")
    in_sql = name == "identified by" or before.endswith(("with ", "encrypted ", "login ", "set"))
    loose = found["gap"] and not (found["quoted"] and (in_sql or found["closing"]))
    if loose or (suffix and not _SAME_AGAIN.fullmatch(suffix)):
        return random and len(value) >= max(least, 8)
    if name == "pass":  # Think of `first_pass=2`, and of a test's "PASS: test_v2".
        return opaque and len(value) >= least and (random or before.endswith("_") or bool(found["quoted"]))
    plain = found["quoted"] or found["tag"] or found["pair"] or found["sign"] == "="
    if name in _PASSWORDS and plain:
        return not (" " in value and _MESSAGE.search(value))
    return opaque and len(value) >= least


def _card(found: re.Match[str]) -> _Span | None:
    """Return the start, end and replacement of a matched number if it is a payment card's, or else None.

    It is if a word such as "card" labels it, or if it has no label and passes the issuer and Luhn checks.
    """
    digits = re.sub(r"\D", "", found[0].removesuffix(found["code"] or ""))
    before = found.string[max(found.start() - 100, 0) : found.start()]
    label = _NUMBER_OF.search(before[-30:])
    luhn = sum(sum(divmod(int(digit) * (1 + at % 2), 10)) for at, digit in enumerate(reversed(digits)))
    if not (label["card"] if label else luhn % 10 == 0 and _ISSUED.fullmatch(digits)):
        return None
    number = _JSON_NUMBER.search(before)
    quote = number[1] if number else ""
    return *found.span(), quote + MARK + quote


def safe(text: str) -> str:
    """Return the text without secrets or invalid characters, fit for the disk, an embedder or an LLM."""
    return redact(clean(text))
