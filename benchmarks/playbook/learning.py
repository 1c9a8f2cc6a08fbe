"""The steps that call the distiller. Each can be stopped and run again, and goes on from its store."""

import json
import random
import shutil
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from taskmem import LLMChatResponse, Policy, TaskMem, Verdict

from . import routing
from .advisors import PROJECT, recalling, view
from .attempt import Attempt, save
from .study import FEEDBACK, MEMORY_ARMS, Run, Study, read_json, split_arm, write_json
from .tickets import Tickets
from .world import Message, Task, UsageError, World

Ask = Callable[[list[Message]], Awaitable[str]]
"""Returns a model's reply to a request."""

PATIENT = Policy(encode={"distill_timeout": 86_400})
"""The one setting that is not the default, since a distiller at the desk may take minutes."""
CORRECTIONS = 3


class Distiller:
    """A chat client that notes the size of each answered request in the arm's ledger."""

    model = "benchmark"

    def __init__(self, study: Study, arm: str, ask: Ask | None) -> None:
        self._ledger, self._ask = study.folder / "ledgers" / f"{arm}.json", ask
        resuming = study.store(arm).exists() and self._ledger.exists()
        self._sizes: list[int] = read_json(self._ledger) if resuming else []
        write_json(self._ledger, self._sizes)

    async def create(self, messages: Sequence[Any], /) -> LLMChatResponse:
        request = [
            message if isinstance(message, dict) else {"role": message.role, "content": message.content}
            for message in messages
        ]
        reply = await self._ask(request)
        self._sizes.append(sum(len(message["content"]) for message in request))
        write_json(self._ledger, self._sizes)
        return LLMChatResponse(reply)

    def cost(self) -> dict[str, int]:
        return {"calls": len(self._sizes), "characters": sum(self._sizes)}


async def learn(study: Study, arm: str, ask: Ask | None) -> None:
    """Store the runs that had no memory, and learn. `practice` adds to `bare` the runs that it advised.

    Without `ask`, nothing is distilled, and the arm's advice only quotes runs.
    """
    feedback, suffix = split_arm(arm, MEMORY_ARMS)
    distiller = Distiller(study, arm, ask)
    if feedback == "practice":
        feedback, runs = "bare", study.runs(f"bare{suffix}", study.world.new)
        _copy_store(study, f"bare{suffix}", arm)
    else:
        runs = study.runs("none", study.world.stored)
    async with TaskMem(study.store(arm), chat_client=distiller if ask else None, policy=PATIENT) as memory:
        for run in runs:
            await _store(memory, study.world, run, feedback)
        if ask:
            await memory.scoped(project=PROJECT).learn()
        result = {"runs": len(runs), **distiller.cost(), "playbook": await _playbook(memory)}
    write_json(study.learned_file(arm), result)
    _print(f"{study.name} {arm}", result)


async def change_rules(study: Study, arm: str, ask: Ask) -> None:
    """Correct a copy of the arm's memory under two changed house rules, one run at a time."""
    split_arm(arm, FEEDBACK)
    if study.world_name != "tickets":
        raise UsageError("Only the tickets have rules that change. Name a study such as tickets-1.")
    old, new = (Tickets(study.seed, changed=changed, count=300) for changed in (False, True))
    for name in old.rules:
        if old.rules[name] != new.rules[name]:
            print(f"Was: {old.rules[name]}\nNow: {new.rules[name]}")
    copy = f"change-{arm}"
    distiller, progress = Distiller(study, copy, ask), study.folder / f"{copy}.json"
    steps = read_json(progress) if progress.exists() and study.store(copy).exists() else []
    _copy_store(study, arm, copy)
    async with TaskMem(study.store(copy), chat_client=distiller, policy=PATIENT) as memory:
        for place, task in enumerate(_affected(old, new)):
            if place == len(steps):
                run = await _scripted(new, task, old.tasks[task.number].details["writes"])
                await _store(memory, new, run, split_arm(arm)[0])
                await memory.scoped(project=PROJECT).learn()
                steps.append({**distiller.cost(), "playbook": await _playbook(memory)})
                write_json(progress, steps)
            _print(f"After correction {place // 2 + 1} of the {task.kind} rule", steps[place])


async def learn_online(study: Study, arm: str, ask: Ask, count: int) -> None:
    """Replay played runs as a service meets them: a recall before each turn, then the graded run."""
    feedback, copy = split_arm(arm, FEEDBACK)[0], f"online-{arm}"
    runs = study.runs("none", range(count))
    distiller, progress = Distiller(study, copy, ask), study.folder / f"{copy}.json"
    result = read_json(progress) if progress.exists() and study.store(copy).exists() else {"runs": 0}
    async with TaskMem(study.store(copy), chat_client=distiller, policy=PATIENT) as memory:
        advise = recalling(memory)
        for run in runs[result["runs"] :]:
            task, shown = study.world.tasks[run.number], []
            for message in run.messages:
                if message["role"] == "assistant":
                    shown = await advise(task, shown)
                shown.append(message)
            await _store(memory, study.world, Run(**vars(run) | {"shown": shown}), feedback)
            result = {"runs": run.number + 1, **distiller.cost(), "playbook": await _playbook(memory)}
            write_json(progress, result)
    _print(f"{result['calls'] / result['runs']:.2f} calls a run over {result['runs']} runs", result)


async def prepare_banking(study: Study, data: Path, stored: int, tests: int) -> None:
    """Draw the messages, and route the stored ones at random, as an agent without the codes would."""
    if study.world_name != "banking" or study.messages_file.exists():
        raise UsageError("Name a banking study that has not been prepared yet, such as banking-1.")
    write_json(study.messages_file, routing.draw(data, study.seed, stored, tests))
    world, rng = study.world, random.Random(study.seed)
    for number in world.stored:
        save(study, "none", await Attempt(world, world.tasks[number]).finish(rng.choice(list(world.rules))))


async def _store(memory: TaskMem, world: World, run: Run, feedback: str) -> None:
    task = world.tasks[run.number]
    comment = {"reasons": " ".join(task.reasons), "bare": None}.get(feedback, run.comment)
    is_right = run.success != (feedback == "noisy" and random.Random(run.number).random() < 0.2)
    grade = Verdict(is_right, comment=None if run.success or is_right else comment)
    await view(memory, task).add_messages(
        run.shown,
        outcome=grade,
        verdict=grade if world.has_critic else None,
        episode_id=f"task-{run.number}",
        share=task.author is not None,
    )


def _copy_store(study: Study, source: str, copy: str) -> None:
    study.require_learned(source)
    if not study.store(copy).exists():
        draft = study.store(f".{copy}")
        shutil.rmtree(draft, ignore_errors=True)
        shutil.copytree(study.store(source), draft).rename(study.store(copy))


def _affected(old: Tickets, new: Tickets) -> list[Task]:
    """Unplayed tickets whose right changes differ under the new rules: a delay and an upgrade in turn."""
    unplayed = new.tasks[new.further.stop :]
    differing = [task for task in unplayed if task.details != old.tasks[task.number].details]
    piles = ([task for task in differing if task.kind == kind] for kind in ("delay", "upgrade"))
    return [task for pair in list(zip(*piles, strict=False))[:CORRECTIONS] for task in pair]


async def _scripted(world: Tickets, task: Task, writes: list[tuple[str, dict[str, Any]]]) -> Run:
    """A run that looks up the customer and the reservation, and then makes these changes."""
    look_ups = [
        ("get_user_details", {"user_id": task.author}),
        ("get_reservation_details", {"reservation_id": task.details["reservation_id"]}),
    ]
    attempt = Attempt(world, task)
    for turn in (look_ups, writes):
        await attempt.act([(name, json.dumps(arguments)) for name, arguments in turn])
    return await attempt.finish("Done as the customer asked.")


async def _playbook(memory: TaskMem) -> list[str]:
    return [rule.text async for rule in memory.scoped(project=PROJECT).records("rule")]


def _print(title: str, result: dict[str, Any]) -> None:
    rules = result["playbook"]
    print(f"{title}: {len(rules)} rules, from {result['calls']} calls of {result['characters']:,} characters")
    print(*(f"- {rule}" for rule in rules), sep="\n", flush=True)
