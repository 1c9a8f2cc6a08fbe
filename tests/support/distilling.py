"""Short ways to script the distiller's replies, to store runs for it, and to read the playbook."""

import json
import re
from itertools import count

from fixtures import exchange, system

from taskmem.testing import ScriptedChat

ASK = "I want a refund for my order, it was delivered some days ago."
OLD = "Refund an order that was delivered up to 30 days ago."
NEW = "Refund an order only up to 14 days after its delivery."

_numbers = count(1)


def edits(*changes):
    """A reply in the form that the distiller is asked for."""
    return json.dumps({"check": "B E G", "notes": "I compared the runs.", "edits": changes})


def edit(op, text=None, **fields):
    return {"op": op, "text": text, **fields}


def new_runs(messages):
    """The numbers of the new runs in a request."""
    new = messages[-1].content.partition("\n# Earlier runs")[0]
    return [int(number) for number in re.findall(r"^## Run (\d+)", new, re.MULTILINE)]


def rule_number(messages, text):
    """The name that a request gives to the rule with this text, such as "R2"."""
    return re.search(rf"^(R\d+) .*: {re.escape(text)}$", messages[-1].content, re.MULTILINE)[1]


class Distiller(ScriptedChat):
    """Answers every call with the edits that `will` was last given.

    An edit names its `rules` by their texts, and cites all the new runs unless it has `runs` of its own.
    """

    def __init__(self, *changes):
        super().__init__(self._answer)
        self.will(*changes)

    def will(self, *changes):
        self._changes = changes

    @property
    def request(self):
        """What the last call was shown."""
        return self.calls[-1][-1].content

    def _answer(self, messages):
        def numbered(change):
            rules = [rule_number(messages, text) for text in change.get("rules", ())]
            return {"runs": new_runs(messages), **change, "rules": rules}

        return edits(*map(numbered, self._changes))


async def store_run(view, outcome=False, *, prompt=None, ask=ASK, **options):
    """Store a run of one reply, unlike any before it."""
    opening = [system(prompt)] if prompt else []
    history = [*opening, *exchange(ask, f"This is answer {next(_numbers)}.")]
    return await view.add_messages(history, outcome=outcome, **options)


async def playbook(view):
    """The stored rules by their texts."""
    return {rule.text: rule async for rule in view.records("rule")}


def changes(learned):
    return [(each.change, each.text) for each in learned.changes]
