"""LLM-guided retrieval: a model reads the situation and picks from a shortlist of steps."""

import re
from collections.abc import Awaitable, Callable, Sequence

import anyio

from taskmem._core.errors import ModelError
from taskmem._core.model.messages import LLMChatResponse, Situation, UserMessage
from taskmem._core.runtime.log import warn
from taskmem._core.runtime.loops import own_work
from taskmem._core.storage.masking import Masker
from taskmem._core.storage.runs import Example, action_of
from taskmem._core.storage.schema import StoredStep
from taskmem._core.text.frame import excerpt, long_excerpt
from taskmem._core.text.replies import without_reasoning
from taskmem.prompts import _fill

_NUMBER = re.compile(r"(?<![\w.])\d{1,3}(?![\da-z]|\.\d)", re.ASCII)
_NONE = re.compile(r"\W*(?:none|0|无|没有)\W*", re.IGNORECASE)


async def pick(
    ask: Callable[[UserMessage], Awaitable[LLMChatResponse]],
    situation: Situation,
    shortlist: Sequence[Example],
    masker: Masker,
    top_k: int,
    zh: bool,
    seconds: float,
) -> list[Example]:
    """Have an LLM choose up to `top_k` past examples from a shortlist. On failure, return the first ones."""

    def case(step: StoredStep) -> str:
        seen, done = (masker.text(t, [step.id]) for t in (step.situation.observation, action_of(step)))
        return f"{long_excerpt(seen, 200)} -> {excerpt(done, 120)}"

    cases = "\n".join(f"{number}. {case(each.step)}" for number, each in enumerate(shortlist, 1))
    now = "\n".join(long_excerpt(t, 400) for t in dict.fromkeys((situation.request, situation.observation)))
    asked = UserMessage(_fill("pick", zh, cases=cases, now=now, count=top_k))
    try:
        with anyio.fail_after(seconds), own_work():
            response = await ask(asked)
        reply = without_reasoning(response.content)
        numbers = dict.fromkeys(int(number) for number in _NUMBER.findall(reply))
        picked = [shortlist[number - 1] for number in numbers if 1 <= number <= len(shortlist)]
        if not picked and not _NONE.fullmatch(reply):
            raise ModelError("its answer named no step")
    except Exception as error:  # noqa: BLE001 - memory never takes the agent down
        warn("The LLM failed to choose steps, so the ranking's best are served.", error)
        picked = list(shortlist)
    return picked[:top_k]
