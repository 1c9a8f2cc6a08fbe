"""A critic that asks an LLM."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from taskmem._core.errors import InputError, ModelError
from taskmem._core.history.parse import parse
from taskmem._core.model.messages import StateMessage, SystemMessage, UserMessage, render
from taskmem._core.model.protocols import ChatClient
from taskmem._core.model.verdict import Verdict
from taskmem._core.text.frame import split_block
from taskmem._core.text.phrases import long_excerpt
from taskmem._core.text.reasoning import without_reasoning
from taskmem._core.text.redact import redact
from taskmem._core.write.costs import as_critic
from taskmem.critics._reading import read_verdict
from taskmem.critics._turns import AsyncCritic, turn_positions
from taskmem.prompts import _fill

_MIN_CHARS = 1000
_OUR_TAGS = re.compile(r"<(?=[\s/]{0,8}(?:conversation|step))", re.IGNORECASE)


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
        history = parse(messages)
        if not (turns := turn_positions(history)):
            return None
        step = _step(history[turns[-1] :], max_chars // 2)
        before = _before(history[: turns[-1]], max_chars - len(step))
        case = _fill("judge_case", zh_mode, rubric=rubric, conversation=before, step=step)
        response = await as_critic(chat_client).create([instructions, UserMessage(case)])
        if verdict := read_verdict(response.content, before + step):
            return verdict
        raise ModelError(
            "The judge's reply holds no clear verdict. Try a clearer rubric or a stronger model."
        )

    return critic


def _step(messages: Sequence[StateMessage], room: int) -> str:
    """The turn and what came back from it, in equal shares of the room."""
    shown = messages[: room // 100]
    return "\n".join(_line(message, room // len(shown)) for message in shown)


def _before(messages: Sequence[StateMessage], room: int) -> str:
    """The instructions and the task, then as many of the latest messages as fit."""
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
    """A message on one line, so that its text cannot pose as another message."""
    content = split_block(message.content)[0]
    spoken = replace(message, content=without_reasoning(content) if message.role == "assistant" else content)
    label = f"{message.role}: "
    return label + _OUR_TAGS.sub("(", long_excerpt(redact(render(spoken)), limit - len(label) - 1))
