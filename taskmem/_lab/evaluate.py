"""Does memory help this agent? The same tasks are run with and without it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from tqdm import tqdm

from taskmem._core.errors import InputError
from taskmem._core.model.policy import Policy, policy_for
from taskmem._core.model.protocols import Embedder
from taskmem._core.runtime.log import warn
from taskmem._lab.runner import Agent, Score, Trial, check_whole, isolated_memory, run_tasks
from taskmem._lab.statistics import paired_interval
from taskmem._lab.tasks import Tasks, load_tasks


@dataclass(frozen=True)
class Arm:
    """Means over the tasks of one arm, with `latency` in seconds, and how many of the tasks raised.

    `tokens` and `llm_calls` include `memory_tokens` and `memory_calls`: what writing rules
    took, with that of the training tasks spread over the scored ones.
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
    """Both arms, and the difference in success with its paired 95% interval. Print it for a table."""

    with_memory: Arm
    without_memory: Arm
    difference: float
    interval: tuple[float, float]

    def __str__(self) -> str:
        lines = [
            f"{'':16}{'success':>9}{'injected':>10}{'tokens':>9}{'LLM calls':>11}{'seconds':>9}{'errors':>8}"
        ]
        for name, arm in (("without memory", self.without_memory), ("with memory", self.with_memory)):
            costs = f"{arm.injected_tokens:>10.0f}{arm.tokens:>9.0f}{arm.llm_calls:>11.2f}{arm.latency:>9.2f}"
            lines.append(f"{name:16}{arm.success:>9.1%}{costs}{arm.errors:>8}")
        if (arm := self.with_memory).memory_calls:
            spent = f"{arm.memory_tokens:.0f} of those tokens and {arm.memory_calls:.2f} of the calls"
            lines.append(f"Memory's own LLM took {spent} a task, training included.")
        low, high = self.interval
        finding = "Memory helps" if low > 0 else "Memory hurts" if high < 0 else "No clear effect"
        lines.append(
            f"{finding}: {100 * self.difference:+.1f} points on {len(self.with_memory.trials)} tasks "
            f"(95% interval {100 * low:+.1f} to {100 * high:+.1f})."
        )
        return "\n".join(lines)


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
    """Run `await agent(question, memory)` on each task, with a memory that learns and one that is silent.

    Each arm has an in-memory store of its own. After a task, its outcome goes to whatever the agent added.

    Args:
        agent: Returns its answer, as text or an `LLMChatResponse`; or how its run ended, as a `Verdict`; or a
            dict with `answer` or `outcome`, and optionally the `tokens` and `llm_calls` that it used.
        tasks: A JSON Lines file, dicts, (question, answer) pairs or, if the agent reports outcomes, texts.
        train: Tasks that memory learns from first. They are not scored.
        question: The field of a task that holds its question.
        answer: The field that holds its right answer.
        score: `score(answer, expected)` gives the verdict. By default they must match, case and
            punctuation aside.
        concurrency: How many tasks run at once.
        progress: Show a progress bar on a terminal.
        embedding: The embedder, if not the default.
        memory_options: Passed to `TaskMem`, such as `chat_client`, `eval_func` and `policy`.
    """
    scored, warm_up = (load_tasks(each, question, answer, matched=score is None) for each in (tasks, train))
    if not scored:
        raise InputError("There are no tasks to evaluate on.")
    check_whole("concurrency", concurrency, 1)
    if "path" in memory_options or "vectorstore" in memory_options:
        raise InputError("evaluate makes its own isolated stores. To start from experience, pass train=.")
    if isinstance(policy := memory_options.get("policy"), Policy | str | os.PathLike):
        # A holdout meant for production would leave some of the tasks "with memory" without it.
        memory_options["policy"] = policy_for(policy).replace(retrieve={"holdout": 0.0})
    silent = Policy(retrieve={"holdout": 1.0})
    total = len(warm_up) + 2 * len(scored)
    async with (
        isolated_memory(embedding, **memory_options) as learning,
        isolated_memory(embedding, policy=silent) as control,
    ):
        with tqdm(total=total, unit="task", disable=None if progress else True, leave=False) as bar:
            how: dict[str, Any] = {"score": score, "concurrency": concurrency, "on_done": bar.update}
            without = arm_of(await run_tasks(agent, scored, control, **how))
            trained = await run_tasks(agent, warm_up, learning, label="train", **how)
            with_memory = arm_of(await run_tasks(agent, scored, learning, **how), trained)
    if not any(trial.recalls for trial in with_memory.trials):
        warn("The agent never called recall or retrieval_update on the memory it was given.")
    gain = paired_interval(*([float(t.success) for t in arm.trials] for arm in (with_memory, without)))
    return Evaluation(with_memory, without, gain.mean, (gain.low, gain.high))


def arm_of(trials: Sequence[Trial], trained: Sequence[Trial] = ()) -> Arm:
    if crashes := [trial.error for trial in trained if trial.error]:
        warn(f"The agent raised on {len(crashes)} training tasks. The first: {crashes[0]}")
    errors = [trial.error for trial in trials if trial.error]
    if len(errors) == len(trials):
        raise InputError(
            f"The agent raised on every task ({errors[0]}). It is called as: await agent(question, memory)"
        )
    if errors:
        warn(f"The agent raised on {len(errors)} tasks, which count as failed. The first: {errors[0]}")
    measures = (
        "success",
        "injected_tokens",
        "tokens",
        "llm_calls",
        "memory_tokens",
        "memory_calls",
        "latency",
    )
    means = {name: fmean(getattr(trial, name) for trial in trials) for name in measures}
    for whole, part in (("tokens", "memory_tokens"), ("llm_calls", "memory_calls")):
        share = sum(getattr(trial, part) for trial in trained) / len(trials)
        means[whole] += share
        means[part] += share
    return Arm(**means, errors=len(errors), trials=trials)
