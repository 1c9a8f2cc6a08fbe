"""The open thread of a session: a note that tells the next session the goal and the next step."""

import re
from dataclasses import dataclass, field
from typing import Any

from taskmem._core.text.strings import clip
from taskmem._transcripts.fields import mapping, word
from taskmem.integrations._hooks.prose import substance

_LONGEST = 200
_TASK_CREATED = re.compile(r"Task #(\d+) created successfully: (.+)")
_STATES_NEXT = re.compile(
    r"^(?:next(?: steps?| up)?|to ?do|remaining(?: work)?|still to do|what's left)\b(?! time)|\bnext step\b"
    r"|\b(?:still (?:needs?|have|has) to|remains? to|left to do|what remains|tomorrow|next session)\b"
    r"|\b(?:I'll|I will|we'll|we should)\b.{3,80}\bnext\W*$|下一步|接下来",
    re.IGNORECASE,
)
_NEXT_LABEL = re.compile(r"^(?:the )?next(?: steps?| up)?(?: is(?: to)?|[:,])? +", re.IGNORECASE)


@dataclass
class Thread:
    """Where a session's work stands: its first request (`goal`), its latest `request`, and the next step."""

    goal: str = ""
    request: str = ""
    next_step: str = ""
    tasks: list[tuple[str, str]] = field(default_factory=list)
    """The id and the subject of each unfinished task on the agent's own list."""

    @property
    def text(self) -> str:
        parts = {
            "Goal": self.goal,
            "Last request": self.request,
            "Next step": self.next_step or "none stated",
        }
        lines = (f"{name}: {clip(said, _LONGEST).rstrip('.:')}." for name, said in parts.items() if said)
        return " ".join(lines).replace("?.", "?") if self.goal else ""

    def read_request(self, sentences: list[str]) -> None:
        """Take the user's sentences as the goal or the latest request, unless they only agree."""
        request = " ".join([one for one in sentences if substance(one) >= 2][:2])
        if not self.goal:
            self.goal = request
        elif substance(request) >= 3 and request != self.goal:
            self.request, self.next_step = request, ""

    def read_next_step(self, sentences: list[str]) -> None:
        if stated := [one for one in sentences if _STATES_NEXT.search(one) and substance(one) >= 3]:
            self.next_step = _NEXT_LABEL.sub("", stated[0])

    def read_task_call(self, arguments: Any) -> None:
        """Update the unfinished tasks from the arguments of the agent's TodoWrite or TaskUpdate tool call."""
        if isinstance(todos := mapping(arguments).get("todos"), list):
            self._set_tasks(
                [("", word(one, "content")) for one in todos if word(one, "status") != "completed"]
            )
        elif word(arguments, "status") in ("completed", "deleted"):
            self._set_tasks([task for task in self.tasks if task[0] != str(arguments.get("taskId"))])

    def read_result(self, result: str) -> None:
        """Add an unfinished task if this tool result announces one: "Task #3 created successfully: ..."."""
        if created := _TASK_CREATED.match(result):
            self._set_tasks([*self.tasks, (created[1], created[2])])

    def _set_tasks(self, tasks: list[tuple[str, str]]) -> None:
        self.tasks, self.next_step = tasks, tasks[0][1] if tasks else ""
