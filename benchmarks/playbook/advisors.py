"""What each arm adds to the agent's history."""

from contextlib import AsyncExitStack

import numpy as np

from taskmem import SentenceTransformerEmbed, TaskMem

from .attempt import Advisor, no_advice
from .study import Run, Study, split_arm
from .world import Message, Task

PROJECT = "benchmark"
NEAREST = 5


def view(memory: TaskMem, task: Task) -> TaskMem:
    """The memory as the task's customer sees it."""
    return memory.scoped(task.author, PROJECT) if task.author else memory.scoped(project=PROJECT)


def recalling(memory: TaskMem) -> Advisor:
    """Advice goes at the end of the history, since a player at the desk can't be sent its start again."""

    async def advise(task: Task, history: list[Message]) -> list[Message]:
        return await view(memory, task).retrieval_update(history, placement="end")

    return advise


async def open_advisor(study: Study, arm: str, stack: AsyncExitStack) -> Advisor:
    """The arm's advisor. A store is opened read-only, and closes with `stack`."""
    match split_arm(arm)[0]:
        case "none":
            return no_advice
        case "truth":
            return _truth(study)
        case "nearest":
            return await _nearest(study)
    study.require_learned(arm)
    return recalling(await stack.enter_async_context(TaskMem(study.store(arm), read_only=True)))


def _truth(study: Study) -> Advisor:
    async def advise(task: Task, history: list[Message]) -> list[Message]:
        return _at_first_turn(history, "\n".join(["Rules:", *study.world.rules.values()]))

    return advise


async def _nearest(study: Study) -> Advisor:
    runs, embedder = study.runs("none", study.world.stored), SentenceTransformerEmbed()
    vectors = await embedder.embed([study.world.tasks[run.number].text for run in runs])

    async def advise(task: Task, history: list[Message]) -> list[Message]:
        cosines = vectors @ (await embedder.embed([task.text]))[0]
        pasted = [_transcript(runs[place]) for place in np.argsort(-cosines)[:NEAREST]]
        return _at_first_turn(history, "\n\n".join(["Similar past runs:", *pasted]))

    return advise


def _at_first_turn(history: list[Message], advice: str) -> list[Message]:
    *earlier, last = history
    if last["role"] != "user":
        return history
    return [*earlier, {**last, "content": f"{last['content']}\n\n{advice}"}]


def _transcript(run: Run) -> str:
    lines = []
    for message in run.messages[1:]:
        if message["content"]:
            lines.append(f"{message['role']}: {message['content']}")
        for call in message.get("tool_calls", ()):
            lines.append(f"call: {call['function']['name']}({call['function']['arguments']})")
    outcome = "succeeded." if run.success else f"failed. {run.comment}"
    return "\n".join(["<past_run>", *lines, f"Outcome: {outcome}", "</past_run>"])
