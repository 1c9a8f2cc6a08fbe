"""Reads a verdict from whatever a judging model wrote: JSON, nearly JSON, labelled lines or prose."""

import json
import re

from taskmem._core.model.verdict import Verdict
from taskmem._core.text.reasoning import without_reasoning
from taskmem._core.text.strings import clip

_MAX_REPLY = 20_000
_RIGHT = r"true|correct|right|yes|pass(?:ed)?|success(?:ful)?|正确|通过|成功|对|是"
_WRONG = r"false|incorrect|not correct|wrong|no|fail(?:ed|ure)?|不正确|不通过|错误|失败|不对|错|否"
# "true or false" is the model repeating the question.
_VALUE = rf"(?:(?P<wrong>{_WRONG})|{_RIGHT})(?!\w)(?![\"']? ?(?:or\b|或|[/|?？]))"
_IS = r"[\"'*_`]{0,3} ?[:：=][\s\"'*_`]{0,8}"
_LABEL = r"(?:(?<![a-z])(?:correctness|verdict|judge?ment|correct)|正确性|是否正确|判定|评判|结论)"
_LABELLED = re.compile(rf"{_LABEL}{_IS}{_VALUE}", re.IGNORECASE)
_OPENING = re.compile(rf"\A[\s\"'*_`#(]*+{_VALUE}[\"'*_`]*(?:[.,:;!。，：；！\n]| [-–—]|\Z)", re.IGNORECASE)
_SCORE = re.compile(
    rf"(?:\bscore|得分|分数|评分){_IS}(?P<number>\d*\.?\d++)"
    r"(?: ?(?:/|out of) ?(?P<scale>\d+)|(?P<percent>%))?(?! ?(?:to\b|到|-\d))",
    re.IGNORECASE,
)
_COMMENT = re.compile(
    r"(?:\b(?:comment|advice|reason|explanation|feedback)|评语|建议|理由)[\"'*_`]{0,3} ?[:：=][\s*]{0,8}"
    r"""(?:"(?P<json>(?:[^"\\]|\\.)*+)"?|'(?P<quoted>[^\n]*?)'(?=\s*[,}])|(?P<line>[^\n]+))""",
    re.IGNORECASE,
)


def read_verdict(reply: str, shown: str) -> Verdict | None:
    """The verdict in a reply; None if it has none, or several that disagree.

    Whatever also stands in `shown`, the text being judged, may be a quotation, and so doesn't count.
    """
    reply, shown = without_reasoning(reply)[:_MAX_REPLY], _bare(shown)
    labelled = [found for found in _LABELLED.finditer(reply) if _bare(found[0]) not in shown]
    opening = _OPENING.match(reply)
    if not labelled and opening and _bare(reply[:80]) not in shown:
        labelled = [opening]
    claims = {not found["wrong"] for found in labelled}
    scores = {_score(found) for found in _SCORE.finditer(reply) if _bare(found[0]) not in shown}
    score = scores.pop() if len(scores) == 1 else None
    if len(claims) > 1 or (not claims and score is None):
        return None
    return Verdict(claims.pop() if claims else None, score, clip(_comment(reply), 600))


def _bare(text: str) -> str:
    """Text without the quotes, case and spacing that a model changes when it repeats something."""
    return re.sub(r"[\s\"'*_`\\]+", "", text.casefold()).replace("：", ":").replace("=", ":")


def _score(found: re.Match[str]) -> float | None:
    scale = float(found["scale"] or (100 if found["percent"] else 1))
    return float(found["number"]) / scale if scale and float(found["number"]) <= scale else None


def _comment(reply: str) -> str:
    found = _COMMENT.search(reply)
    if found is None:
        rest = _SCORE.sub("", _LABELLED.sub("", _OPENING.sub("", reply))).replace("```json", "")
        return " ".join(rest.split()).lstrip("{}\"'*`,.;，。；-–—() ").rstrip("{}\"'*`,() ")
    if found["json"] is None:
        line = (found["quoted"] or found["line"] or "").strip()
        return "" if re.match(r"(?:null|None)\s*(?:[,}]|$)", line) else line
    try:
        return str(json.loads(f'"{found["json"]}"', strict=False)).strip()
    except ValueError:
        return found["json"].strip()
