"""Finds out whether memory helps an agent, by running the same tasks with and without it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from statistics import fmean
from typing import Any

from tqdm import tqdm

from taskmem._backends.chroma.store import ChromaDB
from taskmem._core.errors import InputError
from taskmem._core.model.policy import Policy, policy_for
from taskmem._core.model.protocols import Embedder
from taskmem._core.runtime.log import warn
from taskmem._lab.runner import Agent, Runner, Score, Tasks, Trial, check_arguments, load_tasks
from taskmem._lab.statistics import paired_interval
from taskmem._memory import TaskMem


@dataclass(frozen=True)
class Arm:
    """One side of the experiment: the means of its `trials`, and how many of them raised an error.

    `latency` is in seconds. `tokens` and `llm_calls` include `memory_tokens` and `memory_calls`, which
    memory's own LLM used. What it used on the training tasks is spread over the scored ones.
    """

    success: float
    injected_tokens: float
    tokens: float
    llm_calls: float
    memory_tokens: float
    memory_calls: float
    latency: float
    errors: int
    trials: Sequence[Trial] = field(repr=False)


@dataclass(frozen=True)
class Evaluation:
    """An agent's results with and without memory, and the gain in success with a 95% interval.

    Print it for a table.
    """

    with_memory: Arm
    without_memory: Arm
    difference: float
    interval: tuple[float, float]

    def __str__(self) -> str:
        lines = [f"{'':16}  success  injected   tokens  LLM calls  seconds  errors"]
        for name, arm in (("without memory", self.without_memory), ("with memory", self.with_memory)):
            costs = f"{arm.injected_tokens:>10.0f}{arm.tokens:>9.0f}{arm.llm_calls:>11.2f}{arm.latency:>9.2f}"
            lines.append(f"{name:16}{arm.success:>9.1%}{costs}{arm.errors:>8}")
        if (arm := self.with_memory).memory_calls:
            spent = f"{arm.memory_tokens:.0f} of those tokens and {arm.memory_calls:.2f} of the calls"
            lines.append(f"Memory's own LLM took {spent} a task, training included.")
        low, high = (100 * bound for bound in self.interval)
        finding = "Memory helps" if low > 0 else "Memory hurts" if high < 0 else "No clear effect"
        gain = f"{100 * self.difference:+.1f} points on {len(arm.trials)} tasks"
        return "\n".join([*lines, f"{finding}: {gain} (95% interval {low:+.1f} to {high:+.1f})."])


async def evaluate(
    agent: Agent,
    tasks: Tasks,
    *,
    train: Tasks = (),
    question: str = "question",
    answer: str = "answer",
    score: Score | None = None,
    concurrency: int = 4,
    progress: bool = True,
    embedding: Embedder | None = None,
    **memory_options: Any,
) -> Evaluation:
    """Run `await agent(question, memory)` on each task twice: with advice from memory, and without any.

    Both memories are temporary. Each task's result is stored as the outcome of the run that the agent added.

    Args:
        agent: Returns its answer, as text or an `LLMChatResponse`; or how its run ended, as a `Verdict`; or a
            dict with `answer` or `outcome`, and optionally the `tokens` and `llm_calls` that it used.
        tasks: A JSON Lines file, dicts, (question, answer) pairs or, if the agent reports outcomes, texts.
        train: Tasks that memory learns from first. They are not scored.
        question: The field of a task that holds its question.
        answer: The field that holds its right answer.
        score: `score(answer, expected)` judges an answer. The default ignores case and punctuation.
        concurrency: How many tasks run at once.
        progress: Show a progress bar on a terminal.
        embedding: The embedder, if not the default.
        memory_options: Passed to `TaskMem`, such as `chat_client`, `eval_func` and `policy`.
    """
    check_arguments(memory_options, concurrency=concurrency)
    scored, training = (load_tasks(each, question, answer, score) for each in (tasks, train))
    if not scored:
        raise InputError("There are no tasks to evaluate on.")
    # A holdout meant for production would leave some of the tasks "with memory" without it.
    policy = policy_for(memory_options.pop("policy", None)).replace(retrieve={"holdout": 0.0})
    total = len(training) + 2 * len(scored)
    async with (
        TaskMem(vectorstore=ChromaDB(embedding=embedding), policy=policy, **memory_options) as learning,
        TaskMem(vectorstore=ChromaDB(embedding=embedding), policy=Policy(retrieve={"holdout": 1})) as silent,
    ):
        with tqdm(total=total, unit="task", disable=None if progress else True, leave=False) as bar:
            runner = Runner(agent, score, concurrency, bar.update)
            without = arm_of(await runner.run(scored, silent))
            trained = await runner.run(training, learning, "train")
            with_memory = arm_of(await runner.run(scored, learning), trained)
    if not any(trial.recalls for trial in with_memory.trials):
        warn("The agent never called recall or retrieval_update on the memory it was given.")
    gain = paired_interval(*([trial.success for trial in arm.trials] for arm in (with_memory, without)))
    return Evaluation(with_memory, without, gain.mean, (gain.low, gain.high))


def arm_of(trials: Sequence[Trial], trained: Sequence[Trial] = ()) -> Arm:
    """Return the mean success and cost of these trials (attempts at tasks), as one side of an experiment.

    `trained` are the trials that memory learned from first. Only memory's own LLM use in them is added.
    """
    errors = sum(bool(trial.error) for trial in trials)
    if errors == len(trials):
        raise InputError(f"await agent(question, memory) raised on every task. The first: {trials[0].error}")
    if crashes := [trial.error for trial in (*trained, *trials) if trial.error]:
        warn(f"The agent raised on {len(crashes)} tasks, which count as failed. The first: {crashes[0]}")
    means = {
        f.name: fmean(getattr(trial, f.name) for trial in trials) for f in fields(Arm) if f.type is float
    }
    for whole, part in (("tokens", "memory_tokens"), ("llm_calls", "memory_calls")):
        share = sum(getattr(trial, part) for trial in trained) / len(trials)
        means[whole] += share
        means[part] += share
    return Arm(**means, errors=errors, trials=trials)
