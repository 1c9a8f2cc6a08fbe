"""A critic that asks an LLM."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from taskmem._core.errors import InputError, ModelError
from taskmem._core.model.messages import StateMessage, SystemMessage, UserMessage, render
from taskmem._core.model.protocols import ChatClient
from taskmem._core.model.verdict import Verdict
from taskmem._core.text.frame import long_excerpt, split_block
from taskmem._core.text.redact import redact
from taskmem._core.text.replies import without_reasoning
from taskmem._core.write.costs import as_critic
from taskmem.critics._checks import AsyncCritic, split_at_step
from taskmem.prompts import _fill

_MIN_CHARS = 1000
_OUR_TAGS = re.compile(r"<(?=[\s/]{0,8}(?:conversation|step))", re.IGNORECASE)
# A field of a JSON object or a labelled line: `"score": 0.3` or `**Score:** 3/10`.
_IS = r"[\"'*]{0,3} ?[:：=][\s\"'*]{0,8}"
# "true or false" is the model repeating the question.
_RIGHT_OR_WRONG = (
    r"(?:(false|incorrect|not correct|wrong|no|fail(?:ed|ure)?|不正确|不通过|错误|失败|不对|错|否)"
    r"|true|correct|right|yes|pass(?:ed)?|success(?:ful)?|正确|通过|成功|对|是)\b(?!\W? ?(?:or\b|[或/|]))"
)
_CORRECTNESS = re.compile(
    rf"(?i)(?:\b(?:correctness|verdict|correct)|正确性|是否正确|判定|评判|结论){_IS}{_RIGHT_OR_WRONG}"
)
# A word that only begins a phrase, as in "Verdict: no errors found", may mean its opposite.
_GOES_ON = re.compile(r" +\w++(?![:：=])")
# Without a label, "yes", "no" and "right" may answer any question: "No, nothing is wrong."
_OPENING = re.compile(
    rf"(?i)\A[\s\"'*#]*+(?!(?:yes|no|right|是|否)\b){_RIGHT_OR_WRONG}"
    r"[\"'*]*(?:[.,:;!。，：；！\n]| [-–—]|\Z)"
)
# A score counts only if its field ends with it. The 1 of "1 on a scale of 5" is not the best score.
_SCORE = re.compile(
    rf"(?i)(?:\bscore|得分|分数|评分){_IS}(\d*\.?\d++)(?: ?(?:/|out of) ?(\d++)|(%))?+"
    r"(?=[\"'* ]*+(?:[.,](?!\d)|[;}。，；\r\n]|[-–—] \D|\w+[:：=]|\Z))"
)
# The prompt asks the judge to retell the step in this field. Any label in there is the agent's own.
_RETOLD = re.compile(r'"did" ?: ?"(?:[^"\\]|\\.)*+"')
_COMMENT = re.compile(
    r"""(?i)(?:\b(?:comment|reason)|评语|建议|理由)["'*]{0,3} ?[:：][\s*]{0,8}"""
    r"""(?:"((?:[^"\\]|\\.)*+)|(?!null\b)(\S.*))"""
)


def llm_judge(
    chat_client: ChatClient, rubric: str | None = None, *, zh_mode: bool = False, max_chars: int = 8000
) -> AsyncCritic:
    """Has a chat model judge the newest step against a rubric, which is plain text.

    The model sees at most `max_chars` characters of the history, redacted. A reply with no clear verdict
    raises ModelError, which leaves the step unjudged.
    """
    if not callable(getattr(chat_client, "create", None)):
        raise InputError("llm_judge needs a chat client, such as OpenAIChatClient(model=...).")
    if not isinstance(rubric, str | None):
        raise InputError(f"rubric must be text, not a {type(rubric).__name__}.")
    if not isinstance(max_chars, int) or max_chars < _MIN_CHARS:
        raise InputError(f"max_chars must be a whole number of at least {_MIN_CHARS}, not {max_chars!r}.")
    rubric = rubric or _fill("judge_rubric", zh_mode)
    instructions = SystemMessage(_fill("judge", zh_mode))

    async def critic(messages: Iterable[Any]) -> Verdict | None:
        earlier, newest = split_at_step(messages)
        if not (newest := newest[: max_chars // 200]):
            return None
        step = "\n".join(_line(message, max_chars // 2 // len(newest)) for message in newest)
        before = _conversation(earlier, max_chars - len(step))
        case = _fill("judge_case", zh_mode, rubric=rubric, conversation=before, step=step)
        response = await as_critic(chat_client).create([instructions, UserMessage(case)])
        return _read_verdict(without_reasoning(response.content)[:20_000], _bare(before + step))

    return critic


def _read_verdict(reply: str, judged: str) -> Verdict:
    """Parse the judging LLM's reply: JSON, labelled lines, or prose such as "Wrong. Ask first."

    A verdict that also appears in `judged`, the conversation being judged, is ignored as a quotation.
    """
    reply = _RETOLD.sub("", reply)
    labelled = [found for found in _CORRECTNESS.finditer(reply) if _bare(found[0]) not in judged]
    claims = {not found[1] for found in labelled if not _GOES_ON.match(reply, found.end())}
    comment = ""
    if not claims and (found := _OPENING.match(reply)) and _bare(reply[:80]) not in judged:
        claims, comment = {not found[1]}, _SCORE.sub("", reply[found.end() :])
    marks = [found for found in _SCORE.finditer(reply) if _bare(found[0]) not in judged]
    scores = {float(found[1]) / (100 if found[3] else max(int(found[2] or 1), 1)) for found in marks}
    score = scores.pop() if len(scores) == 1 and max(scores) <= 1 else None
    if len(claims | {not found[1] for found in labelled}) > 1 or (not claims and score is None):
        raise ModelError("The judge's reply holds no clear verdict. Try a clearer rubric or another model.")
    if found := _COMMENT.search(reply):
        comment = found[1] or (found[2] or "").rstrip(",} ").strip("'")
        with suppress(ValueError):
            comment = json.loads(f'"{found[1]}"', strict=False) if found[1] else comment
    return Verdict(claims.pop() if claims else None, score, comment.strip()[:600])


def _bare(text: str) -> str:
    """Return a text without the quotes, case and spacing that a model changes when it repeats something."""
    return re.sub(r"[\s\"'*`\\]+", "", text.casefold()).replace("=", ":").replace("：", ":")


def _conversation(messages: Sequence[StateMessage], room: int) -> str:
    """Return the system prompt and the task, then as many of the latest messages as fit."""
    share, lines = room // 4, {}
    openings = {message.role: n for n, message in reversed(list(enumerate(messages)))}
    wanted = [openings[role] for role in ("system", "user") if role in openings]
    gap = "[...]\n"
    room -= 2 * len(gap)
    for position in dict.fromkeys([*wanted, *reversed(range(len(messages)))]):
        line = _line(messages[position], share)
        if (room := room - len(line) - 1) < 0:
            break
        lines[position] = line
    return "\n".join(gap * (n > 0 and n - 1 not in lines) + lines[n] for n in sorted(lines))


def _line(message: StateMessage, limit: int) -> str:
    """Return a message on one line, so that its text cannot pose as another message."""
    content = split_block(message.content)[0]
    spoken = replace(message, content=without_reasoning(content) if message.role == "assistant" else content)
    label = f"{message.role}: "
    return label + _OUR_TAGS.sub("(", long_excerpt(redact(render(spoken)), limit - len(label) - 1))
