"""The open thread of a session: its goal and its next step."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from taskmem._core.text.strings import clip
from taskmem._transcripts.fields import word
from taskmem.integrations._hooks.gate import substance
from taskmem.integrations._hooks.prose import FILE, sentences

_LONGEST = 200
_NO_STEP = "none stated"
_CREATED = re.compile(r"Task #([0-9]{1,9}) created successfully: (.+)")
_NEXT = re.compile(
    r"^(?:next(?: steps?| up)?|to ?do|remaining(?: work)?|still to do|what's left)\b(?! time)|\bnext step\b"
    r"|\b(?:still (?:needs?|have|has) to|remains? to|left to do|what remains|tomorrow|next session)\b"
    r"|\b(?:I'll|I will|we'll|we should)\b.{3,80}\bnext\W*$|下一步|接下来",
    re.IGNORECASE,
)
_NEXT_LABEL = re.compile(r"^(?:the )?next(?: steps?| up)?(?: is(?: to)?|[:,])? +", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Thread:
    """The goal is the session's first request, and `request` its latest."""

    goal: str = ""
    request: str = ""
    next_step: str = ""
    tasks: tuple[tuple[str, str], ...] = ()
    """The id and the subject of each task that the agent has created and not finished."""
    created: int = 0

    @property
    def text(self) -> str:
        if not self.goal:
            return ""
        parts = {
            "Goal": self.goal,
            "Last request": self.request,
            "Next step": self.next_step or _NO_STEP,
        }
        return " ".join(f"{name}: {said.rstrip('.:')}." for name, said in parts.items() if said).replace(
            "?.", "?"
        )

    def after_user(self, turn: str, noted: str = "") -> "Thread":
        """`noted` is the part of the turn that became notes. That part is no request."""
        said = _without_file_lists(sentences(turn, typed=True))
        asked = [one for one in said if one not in noted and substance(one) >= 2]
        request = clip(" ".join(asked[:2]), _LONGEST)
        if not self.goal:
            return replace(self, goal=request)._with_next(said)
        if substance(request) >= 3 and request != self.goal:
            return replace(self, request=request, next_step="")._with_next(said)
        return self._with_next(said)

    def after_assistant(self, turn: str) -> "Thread":
        return self._with_next(_without_file_lists(sentences(turn, typed=False)))

    def after_plan(self, arguments: Mapping[str, Any]) -> "Thread":
        """Follow the agent's own to-do list: a call of TodoWrite, TaskCreate or TaskUpdate."""
        if isinstance(todos := arguments.get("todos"), list):
            waiting = (word(todo, "content") for todo in todos if word(todo, "status") != "completed")
            return replace(self, next_step=_one_line(next(waiting, "")))
        tasks, subject = dict(self.tasks), _one_line(word(arguments, "subject"))
        if (name := arguments.get("taskId")) is None:  # Tasks are numbered in order; the result confirms it.
            return self._with_tasks(tasks | {str(self.created + 1): subject}, self.created + 1)
        if str(name) not in tasks:
            return self
        finished = word(arguments, "status") in ("completed", "deleted")
        return self._with_tasks(
            tasks | {str(name): "" if finished else subject or tasks[str(name)]}, self.created
        )

    def after_result(self, result: str) -> "Thread":
        """Give a new task the number that the harness gave it, which differs if the list is older."""
        if not (found := _CREATED.match(result)):
            return self
        subject = _one_line(found[2])
        tasks = {name: text for name, text in self.tasks if text != subject}
        return self._with_tasks(tasks | {found[1]: subject}, max(self.created, int(found[1])))

    def _with_tasks(self, tasks: Mapping[str, str], created: int) -> "Thread":
        waiting = sorted(
            ((name, text) for name, text in tasks.items() if text), key=lambda task: int(task[0])
        )
        return replace(
            self, tasks=tuple(waiting), created=created, next_step=waiting[0][1] if waiting else ""
        )

    def _with_next(self, said: list[str]) -> "Thread":
        stated = next((one for one in said if _NEXT.search(one) and substance(one) >= 3), None)
        return replace(self, next_step=clip(_NEXT_LABEL.sub("", stated), _LONGEST)) if stated else self


def has_next_step(thread: str) -> bool:
    """Whether the text of a thread leaves something to do."""
    return not thread.endswith(f"{_NO_STEP}.")


def _one_line(text: str) -> str:
    return clip(" ".join(text.split()), _LONGEST)


def _without_file_lists(said: list[str]) -> list[str]:
    """The sentences, each cut short where it starts to list files."""
    kept = []
    for sentence in said:
        names = list(FILE.finditer(sentence))
        cut = sentence[: names[0].start()].rstrip("` (:") + " …" if len(names) > 2 else sentence
        if substance(cut):
            kept.append(cut)
    return kept
