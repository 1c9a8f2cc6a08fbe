"""Random operations against a simple model. Each fails at its first write, then at its second, and so on.

After every failure the store must equal the model before the operation or after it, and once the operation
has gone through, after it. A new kind of write joins this test as a method of `Model`.
"""

import contextlib
import copy
import itertools
import os
import random
from dataclasses import dataclass, field

import pytest
from faults import failing
from fixtures import exchange

from taskmem import NotFoundError, Policy, StoreError, Verdict
from taskmem._core.history.parse import parse
from taskmem._core.model.scope import Scope
from taskmem._core.storage.schema import episode_row
from taskmem._core.write.bulk import Finished
from taskmem._memory import service_of
from taskmem._service.playbook.markdown import read_playbook
from taskmem._service.playbook.transfer import import_playbook
from taskmem.testing import ScriptedChat

SEEDS = range(int(os.environ.get("MODEL_SEEDS", "1")))


@dataclass
class Model:
    """Each operation changes the model, and returns the same operation on a memory."""

    steps: dict = field(default_factory=dict)
    """The questions, the most recently judged last. Questions that differ in case are twins."""
    episodes: dict = field(default_factory=dict)
    """The question, the outcome and the served question of each run."""
    notes: set = field(default_factory=set)
    removed: set = field(default_factory=set)
    lessons: set = field(default_factory=set)
    """The runs from which a rule has been learned."""
    reviewed: dict = field(default_factory=dict)
    """The status and the text of each reviewed rule, by id. These outlive their evidence."""
    users: dict = field(default_factory=dict)
    """Who shared each run of the project."""

    def add(self, chance, name):
        known = list(self.steps)
        question = chance.choice([f"where is {name}", *known[-1:]])
        twins = [each.capitalize() for each in known if each.capitalize() not in self.removed | {*known}]
        question = chance.choice([question, *twins[-1:]])
        served = chance.choice(known) if known else None
        self.steps[question] = self.steps.pop(question, None)
        self.episodes[name] = (question, None, served)

        async def operation(memory):
            ids = [await step_id(memory, served)] if served else []
            await memory.add_messages(exchange(question, "here"), verdict=True, served=ids, episode_id=name)

        return operation

    def feedback(self, chance, _):
        name, won = chance.choice(sorted(self.episodes)), chance.random() < 0.5
        question, _, served = self.episodes[name]
        self.episodes[name] = (question, won, served)
        return lambda memory: memory.feedback(name, won)

    def learn(self, chance, _):
        name = chance.choice(sorted(self.episodes))
        self.lessons.add(name)

        async def operation(memory):
            parts = service_of(memory).parts
            runs = await parts.distiller.alike_together([episode_row(Scope(), name)])
            await parts.distiller.distil(ScriptedChat(f"- Mind {name}. [1]"), Scope(), runs)

        return operation

    def review(self, chance, name):
        """A lesson if there is one, or else a step's quote."""
        status, text = chance.choice(["approved", "rejected"]), f"Look under the {name} first."
        lesson, question = min(self.lessons, default=None), chance.choice(sorted(self.steps))
        self.lessons.discard(lesson)
        self.reviewed[lesson or question] = (status, text)

        async def operation(memory):
            rules = [
                rule.id async for rule in memory.records("rule") if rule.text in (f"Mind {lesson}.", text)
            ]
            await memory.review(rules[0] if lesson else await step_id(memory, question), status, text)

        return operation

    def import_playbook(self, _, name):
        texts = [f"Ask for the {thing} of {name}." for thing in ("date", "colour")]
        self.reviewed |= {text: ("approved", text) for text in texts}
        book = read_playbook("".join(f"- {text}\n" for text in texts))
        return lambda memory: import_playbook(service_of(memory).parts, Scope(), book)

    def remember(self, _, name):
        self.notes.add(text := f"Order A-{name} ships late.")
        return lambda memory: memory.remember(text)

    def import_runs(self, _, name):
        names = [f"{name}-a", f"{name}-b"]
        self.steps |= dict.fromkeys(names)
        self.episodes |= {each: (each, True, None) for each in names}

        async def operation(memory):
            service = service_of(memory)
            histories = [await service.history(parse(exchange(each, "here"))) for each in names]
            runs = zip(histories, names, strict=True)
            await service.add_runs([Finished(*run, Verdict(True), {0: Verdict(True)}) for run in runs])

        return operation

    def forget_run(self, chance, _):
        name = chance.choice(sorted(self.episodes))
        question = self.episodes.pop(name)[0]
        self.lessons.discard(name)
        if all(other[0] != question for other in self.episodes.values()):
            self._remove(question)
        return lambda memory: memory.forget(name)

    def forget_step(self, chance, _):
        self._remove(question := chance.choice(sorted(self.steps)))

        async def operation(memory):
            await memory.forget(await step_id(memory, question))

        return operation

    def share(self, chance, name):
        user = self.users[name] = chance.choice(["ann", "bob"])
        return lambda memory: memory.scoped(user, "shop").add_messages(
            exchange("where is tea", name), outcome=True, episode_id=name, share=True
        )

    def erase(self, chance, _):
        gone = chance.choice(sorted(self.users.values()))
        self.users = {name: user for name, user in self.users.items() if user != gone}
        return lambda memory: memory.erase(gone)

    def maintain(self, *_):
        for older, newer in itertools.combinations(list(self.steps), 2):
            if older.lower() == newer.lower():
                self._remove(older, survivor=newer)
        return lambda memory: memory.maintain()

    def _remove(self, gone, survivor=None):
        del self.steps[gone]
        self.removed.add(gone)
        self.episodes = {
            name: (
                survivor if question == gone else question,
                outcome,
                survivor if served == gone else served,
            )
            for name, (question, outcome, served) in self.episodes.items()
            if survivor or question != gone
        }
        self.lessons &= self.episodes.keys()

    def state(self):
        rules = {*(("learned", f"Mind {name}.") for name in self.lessons), *self.reviewed.values()}
        runs = {name: run[:2] for name, run in self.episodes.items()}
        tried = {
            q: [won for _, won, served in self.episodes.values() if served == q and won is not None]
            for q in self.steps
        }
        return (
            {q: (len(won), sum(won)) for q, won in tried.items()},
            runs,
            self.notes,
            rules,
            sorted(2 * [*self.users]),
        )


async def step_id(memory, question):
    return (await service_of(memory).history(parse(exchange(question, "here")))).step_ids[0]


async def state_of(memory):
    async def every(kind, project=None):
        return [record async for record in memory.records(kind) if record.project == project]

    shared = [
        *(s.action for s in await every("step", "shop")),
        *(e.id for e in await every("episode", "shop")),
    ]
    return (
        {step.task: (step.trials, step.wins) for step in await every("step")},
        {
            run.id: (*(s.task for s in run.steps), run.outcome and run.outcome.correctness)
            for run in await every("episode")
        },
        {note.text for note in await every("note")},
        {(rule.status, rule.text) for rule in await every("rule")},
        sorted(shared),
    )


def operations(chance, model):
    """Every kind of operation in a random order, with the states before and after it."""
    others = ["add", "feedback", "feedback", "learn", "review", "import_playbook", "remember", "import_runs"]
    others += ["forget_run", "forget_step", "maintain", "erase"]
    kinds = ["add"] * 4 + ["feedback", "share", "share"] + chance.sample(others, len(others))
    for turn, kind in enumerate(kinds):
        before = copy.deepcopy(model.state())
        operation = getattr(model, kind if model.episodes else "add")(chance, f"run{turn}")
        yield f"{turn} {kind}", operation, before, model.state()


async def assert_found(memory, model):
    for rule in [rule async for rule in memory.records("rule") if rule.status == "rejected"]:
        await memory.review(rule.id, "approved")
    for question in model.steps:
        considered = (await memory.recall(question, explain=True)).explanation
        assert await step_id(memory, question) in [each.id for each in considered if each.reason != "floor"]


@pytest.mark.parametrize("seed", SEEDS)
async def test_in_a_folder_an_operation_that_fails_and_is_repeated_ends_as_if_it_ran_once(make_memory, seed):
    memory = make_memory(policy=Policy(retrieve={"mask": "never"}))
    chance, model = random.Random(seed), Model()
    for name, operation, before, after in operations(chance, model):
        for number in itertools.count():
            with (
                failing(number, lands=chance.random() < 0.5) as failed,
                contextlib.suppress(StoreError, NotFoundError),
            ):
                await operation(memory)
            if not failed:
                break
            assert await state_of(memory) in (before, after), (name, number)
        assert await state_of(memory) == after, name
    await assert_found(memory, model)


@pytest.mark.parametrize("seed", SEEDS)
async def test_clients_agree_with_the_model_whatever_befalls_each_request(network, connect, seed):
    """Delayed and repeated requests arrive during later operations, long after they were sent."""
    chance, model, clients = random.Random(seed), Model(), [connect() for _ in range(3)]
    faults = [network.drop, network.lose_answer, network.delay, network.repeat]
    for name, operation, before, after in operations(chance, model):
        writer, witness = chance.sample(clients, 2)
        await witness.recall("where is it")  # From now on it keeps the vectors.
        for number in itertools.count():
            with (
                writer.link.at_request(number, chance.choice(faults)) as met,
                contextlib.suppress(StoreError, NotFoundError),
            ):
                await operation(writer)
            if not met:
                break
            if met[0].is_write:
                assert await state_of(witness) in (before, after), (name, number)
        if chance.random() < 0.4:
            network.pass_time()
            await witness.count()
            network.deliver()
        assert await state_of(witness) == after, name
    network.deliver()
    for memory in (*clients, connect()):
        assert await state_of(memory) == model.state()
    for memory in clients:
        await assert_found(memory, model)
