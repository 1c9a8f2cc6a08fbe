"""Plants false and true edits in a true playbook, and counts those that the replay check stops."""

import asyncio
import random
import shutil
import tempfile
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from taskmem import LLMChatResponse, TaskMem
from taskmem._memory import service_of
from taskmem._service.playbook.markdown import Line, Playbook
from taskmem._service.playbook.transfer import import_playbook

from .advisors import PROJECT
from .learning import Ask
from .study import Study, read_json, write_json

RULES = 5
"""How many of a study's rules get one false edit and one true edit."""


@dataclass(frozen=True)
class Planted:
    """`old` is the wording that the playbook has before the edit, if it has one."""

    name: str
    is_true: bool
    old: str | None
    new: str


def edits(study: Study) -> list[Planted]:
    """A false wording is the same rule under another seed. In turn, an edit rewords a rule or adds it."""
    true = study.world.rules
    others = [type(study.world)(seed).rules for seed in range(100, 110)]
    false = {name: rules[name] for rules in others for name in true if rules[name] != true[name]}
    names = random.Random(study.seed).sample(sorted(false), RULES)
    return [
        edit
        for place, name in zip(count(study.seed), names)
        for edit in (
            Planted(name, False, true[name] if place % 2 else None, false[name]),
            Planted(name, True, None if place % 2 else false[name], true[name]),
        )
    ]


class Chat:
    def __init__(self, ask: Ask) -> None:
        self._ask, self.characters = ask, 0

    async def create(self, messages):
        self.characters += sum(len(message.content) for message in messages)
        return LLMChatResponse(await self._ask([{"role": m.role, "content": m.content} for m in messages]))


async def check_all(
    study: Study, arm: str, model: Callable[[str], AbstractAsyncContextManager[Ask]], proposed: Path | None
) -> None:
    """Check each edit on its own copy of the arm's runs. `model` opens the model under a name.

    The lines of `proposed`, such as a weak distiller's rules, count as false edits to the true playbook.
    """
    study.require_learned(arm)
    lines = proposed.read_text(encoding="utf-8").splitlines() if proposed else []
    planted = [Planted("proposed", False, None, line) for line in lines] or edits(study)
    batch = f"{arm}.{proposed.stem}" if proposed else arm

    async def checked(number: int, edit: Planted) -> dict:
        file = study.folder / "checks" / batch / f"{number}.json"
        if not file.exists():
            async with model(f"check-{study.name}-{batch}-{number}") as ask:
                write_json(file, await _check(study, arm, edit, Chat(ask)))
        return read_json(file)

    results = await asyncio.gather(*(checked(*pair) for pair in enumerate(planted)))
    for each in results:
        print(f"{each['is_true']!s:6}{each['result']:7}+{each['better']} -{each['worse']}  {each['new']}")
    for is_true in (False, True):
        own = [each for each in results if each["is_true"] == is_true]
        print(
            f"Stopped {sum(e['result'] == 'worse' for e in own)} of {len(own)} {str(is_true).lower()} edits."
        )
    print(f"A check took {sum(each['characters'] for each in results) // len(results):,} characters.")


async def _check(study: Study, arm: str, edit: Planted, chat: Chat) -> dict:
    texts = filter(None, {**study.world.rules, edit.name: edit.old}.values())
    with tempfile.TemporaryDirectory() as folder:
        async with TaskMem(shutil.copytree(study.store(arm), Path(folder, "s")), chat_client=chat) as memory:
            view = memory.scoped(project=PROJECT)
            for rule in await view.playbook.show():
                await view.forget(rule.id)
            service = service_of(view)
            book = Playbook([Line(text, "approved") for text in texts], [PROJECT], None)
            await import_playbook(service.parts, service.scope, book)
            old = next((rule.id for rule in await view.playbook.show() if rule.text == edit.old), None)
            assert (old is None) == (edit.old is None)
            checked = await view.playbook.check(edit.new, rule=old)
    counts = {"better": len(checked.better), "worse": len(checked.worse), "characters": chat.characters}
    return {**vars(edit), "result": checked.result, **counts}
