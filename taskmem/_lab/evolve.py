"""Searches for a better policy, and adopts it only if it wins on tasks that the search never saw."""

import json
import os
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from tqdm import trange

from taskmem._backends.choose import embedder_for
from taskmem._core.errors import InputError, ModelError
from taskmem._core.model.messages import SystemMessage, UserMessage
from taskmem._core.model.policy import FORMS, Policy, policy_for, sibling, write_json
from taskmem._core.model.protocols import ChatClient, Embedder
from taskmem._core.runtime.log import warn
from taskmem._core.text.frame import long_excerpt, phrase
from taskmem._core.text.replies import json_in, without_reasoning
from taskmem._core.text.strings import digest
from taskmem._lab.fitness import AgentArena, Episodes, Fitness, ReplayArena, SharedEmbed, load_runs
from taskmem._lab.runner import Agent, Runner, Score, Tasks, check_arguments, load_tasks
from taskmem._lab.statistics import paired_interval
from taskmem._memory import TaskMem, service_of
from taskmem.prompts import _fill

# The settings that the search changes, each with the part of the policy that holds it.
_SETTINGS = {"guidance": "encode", "form": "encode", "budget": "retrieve", "top_k": "retrieve"}
_RANDOM_VALUES = {"budget": (500, 1000, 2000, 3000, 4500), "top_k": (0, 1, 3, 6, 10)}
_FAILURES_SHOWN, _FAILURE_CHARS = 10, 5000
# A cheaper policy must save this share of the tokens, and be shown to lose less success than this.
_LEAST_SAVING, _HARMLESS_LOSS = 0.1, 0.02


@dataclass(frozen=True)
class Candidate:
    """A policy that was tried, with its share of successes, and its mean tokens and seconds for a task.

    `change` names the settings in which it differs from the incumbent, the policy that the search started
    from. `diagnosis` is the LLM's reason for trying it.
    """

    name: str
    policy: Policy
    success: float
    tokens: float
    latency: float
    change: str = ""
    diagnosis: str = ""


@dataclass(frozen=True)
class Evolution:
    """What `evolve` found. `policy` is the one now in force. Print it for a table.

    `candidates` are all that were tried, and `front` those that no other beats on both success and tokens.
    `winner` is the best of them and `incumbent` the starting policy, both measured again on held-out tasks;
    `interval` bounds the winner's gain in success at 95%. `measure` says what the figures mean, `reason` why
    the winner was adopted or not, and `changes` has the old and the new value of each changed setting.
    """

    adopted: bool
    policy: Policy
    winner: Candidate
    incumbent: Candidate
    interval: tuple[float, float]
    measure: str
    reason: str
    changes: dict[str, tuple[Any, Any]]
    front: list[Candidate] = field(repr=False)
    candidates: list[Candidate] = field(repr=False)

    def __str__(self) -> str:
        def row(each: Candidate, remark: str = "") -> str:
            return f"  {each.name:14}{each.success:>8.1%}{each.tokens:>8.0f}  {remark}".rstrip()

        lines = [textwrap.fill(self.measure, 100), f"Best of {len(self.candidates):<8} success  tokens"]
        lines += [*(row(each, each.change) for each in self.front), "Held out", row(self.incumbent)]
        if self.changes:
            low, high = (f"{100 * bound:+.1f}" for bound in self.interval)
            gain = f"{100 * (self.winner.success - self.incumbent.success):+.1f} points ({low} to {high})"
            lines += [row(self.winner, gain), f"What {self.winner.name} changes"]
            lines += [f"  {name}: {old!r} -> {new!r}" for name, (old, new) in self.changes.items()]
            lines += [textwrap.fill(f"Why: {self.winner.diagnosis}", 100)] * bool(self.winner.diagnosis)
        finding = f"Adopted {self.winner.name}" if self.adopted else "Kept the incumbent"
        return "\n".join([*lines, f"{finding}: {self.reason}."])


async def evolve(
    agent: Agent | None = None,
    tasks: Tasks | None = None,
    *,
    episodes: Episodes | None = None,
    out: str | os.PathLike[str] = "policy.json",
    policy: Policy | str | os.PathLike[str] | None = None,
    budget: int = 8,
    seed: int = 0,
    question: str = "question",
    answer: str = "answer",
    score: Score | None = None,
    concurrency: int = 4,
    progress: bool = True,
    embedding: Embedder | None = None,
    **memory_options: Any,
) -> Evolution:
    """Try several policies on temporary stores, and save the best if it beats the present policy.

    Give either `episodes`, or `agent` and `tasks` as to `evaluate`, whose other arguments mean the same here.
    The `chat_client` reads the failures and proposes each next policy. Without one, policies are random.

    Args:
        episodes: Recorded runs for the `chat_client` to replay: a memory, files, rows or lists of messages.
        out: The policy file. The search is saved beside it, and resumes on the same inputs and seed.
        policy: The policy to beat. By default the one in `out`, or else the default policy.
        budget: How many policies are tried in all, those of a resumed search included.
        seed: Decides which tasks are held out, and the random policies.
    """
    check_arguments(memory_options, budget=budget, concurrency=concurrency)
    saved = Policy.load(out) if Path(out).expanduser().exists() else None
    incumbent = policy_for(saved if policy is None else policy)
    if guidance := memory_options.pop("user_summary_prompt", None):
        incumbent = incumbent.replace(encode={"guidance": guidance})
    chat, zh = memory_options.get("chat_client"), bool(memory_options.get("zh_mode"))
    if embedding is None and isinstance(episodes, TaskMem):
        embedding = await service_of(episodes).embedder()
    embedder = SharedEmbed(embedding or embedder_for(None, zh))
    arena: AgentArena | ReplayArena
    if agent is not None and tasks is not None and episodes is None:
        loaded = load_tasks(tasks, question, answer, score)
        arena = AgentArena(Runner(agent, score, concurrency), loaded, seed, embedder, memory_options)
    elif agent is not None or tasks is not None or episodes is None:
        raise InputError("Give either an agent and its tasks, or episodes= to replay.")
    elif chat is None:
        raise InputError("Replaying episodes needs an LLM. Pass chat_client=, or --model.")
    else:
        arena = ReplayArena(await load_runs(episodes), seed, embedder, memory_options)
    measured: dict[tuple[Policy, bool], Fitness] = {}

    async def measure(policy: Policy, held_out: bool = False) -> Fitness:
        if (policy, held_out) not in measured:
            always_served = policy.replace(retrieve={"holdout": 0.0})
            measured[policy, held_out] = await arena.measure(always_served, held_out=held_out)
        return measured[policy, held_out]

    # Figures that were measured under other fixed settings, or with another model, would not be comparable.
    fixed = _with_settings(incumbent, _settings_of(Policy()))
    inputs = digest(arena.inputs, str([embedder.model, getattr(chat, "model", bool(chat)), seed, zh, fixed]))
    tried = _resume(search_file := sibling(out, "evolution"), inputs, incumbent)

    async def propose(parent: Candidate) -> tuple[Policy, str]:
        try:
            if chat:
                proposed, diagnosis = await diagnosed(chat, tried, parent, await measure(parent.policy), zh)
                if all(each.policy != proposed for each in tried):
                    return proposed, diagnosis
        except ModelError as error:
            warn("The LLM proposed no policy, so one is drawn at random.", error)
        return _at_random(parent.policy, Random(f"{seed}:{len(tried)}"), with_form=bool(chat)), ""

    _save(search_file, inputs, tried)  # A folder that cannot be written to is found before the work.
    for number in trange(len(tried), budget, unit="policy", disable=None if progress else True, leave=False):
        proposed, diagnosis = await propose(pareto_front(tried)[0]) if tried else (incumbent, "")
        name = f"try-{number + 1}" if tried else "incumbent"
        tried.append(Candidate(name, proposed, *_figures(await measure(proposed)), diagnosis=diagnosis))
        _save(search_file, inputs, tried)

    tried = [replace(each, change=", ".join(_changes(incumbent, each.policy))) for each in tried]
    best, *_ = front = pareto_front(sorted(tried, key=lambda each: bool(each.change)))
    # Only the best meets the held-out tasks: choosing among several there would overfit those tasks too.
    theirs, ours = await measure(incumbent, held_out=True), await measure(best.policy, held_out=True)
    adopted, reason = _decide(ours, theirs) if best.change else (False, "no candidate did better")
    if adopted and saved != best.policy:
        (saved or incumbent).save(sibling(out, "previous"))
        best.policy.save(out)
    return Evolution(
        adopted=adopted,
        policy=best.policy if adopted else incumbent,
        winner=Candidate(best.name, best.policy, *_figures(ours), best.change, best.diagnosis),
        incumbent=Candidate("incumbent", incumbent, *_figures(theirs)),
        interval=paired_interval(ours.results, theirs.results)[1:],
        measure=arena.meaning,
        reason=reason,
        changes=_changes(incumbent, best.policy),
        front=front,
        candidates=tried,
    )


def pareto_front(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the candidates that no other beats on both success and tokens, the most successful first."""
    return sorted((c for c in candidates if _rank(c, candidates) == 1), key=lambda each: -each.success)


def _rank(own: Candidate, candidates: Sequence[Candidate]) -> int:
    """Return 1 plus the number of candidates that are no worse in success or tokens, and better in one."""
    as_good = (each for each in candidates if each.success >= own.success and each.tokens <= own.tokens)
    return 1 + sum(each.success > own.success or each.tokens < own.tokens for each in as_good)


async def diagnosed(
    chat: ChatClient, tried: Sequence[Candidate], parent: Candidate, fitness: Fitness, zh: bool
) -> tuple[Policy, str]:
    """Ask the LLM to improve the `parent` policy, given its failures in `fitness` and the policies `tried`.

    Return the policy that the LLM proposes, and its explanation of the failures.
    """
    rows = [
        {"name": c.name, "rank": _rank(c, tried), "success": round(c.success, 3), "tokens": round(c.tokens)}
        | _settings_of(c.policy)
        for c in tried
    ]
    failures = (long_excerpt(each, _FAILURE_CHARS) for each in fitness.failures[:_FAILURES_SHOWN])
    shown = [
        "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        "\n".join([phrase("heading_playbook", zh), *(f"- {long_excerpt(r, 1000)}" for r in fitness.rules)]),
        *(f"{phrase('heading_case', zh, number=n)}\n{text}" for n, text in enumerate(failures, 1)),
    ]
    task = _fill("evolve", zh, parent=parent.name, forms=", ".join(FORMS))
    answer = await chat.create([SystemMessage(task), UserMessage("\n\n".join(shown))])
    data = json_in(without_reasoning(answer.content))
    try:
        return _with_settings(parent.policy, data["settings"]), long_excerpt(str(data["diagnosis"]), 1000)
    except (InputError, TypeError, KeyError, AttributeError) as error:
        raise ModelError(f"its proposal cannot be used: {error}") from error


def _at_random(policy: Policy, random: Random, *, with_form: bool) -> Policy:
    """Return the policy with a random advice budget, `top_k` and, if `with_form`, form of rules."""
    choices: dict[str, Any] = {"form": FORMS, **_RANDOM_VALUES} if with_form else _RANDOM_VALUES
    return _with_settings(policy, {name: random.choice(values) for name, values in choices.items()})


def _decide(ours: Fitness, theirs: Fitness) -> tuple[bool, str]:
    """Return whether to adopt the best policy found, and the reason.

    `ours` is that policy's result on the held-out tasks, and `theirs` is the present policy's.
    """
    gain = paired_interval(ours.results, theirs.results, level=0.8)
    if gain.low > 0:
        return True, "it has more success on the held-out tasks than luck is likely to give"
    if gain.mean < 0 or not any(ours.results):
        return False, "the winner has less success on the held-out tasks, or none"
    if ours.tokens >= (1 - _LEAST_SAVING) * theirs.tokens:
        return False, "the winner's gain on the held-out tasks may be luck, and it saves few tokens or none"
    if gain.low < -_HARMLESS_LOSS:
        return False, "the winner is cheaper, but the held-out tasks are too few to show that it is no worse"
    return True, f"it does as well on held-out tasks with {1 - ours.tokens / theirs.tokens:.0%} fewer tokens"


def _resume(file: Path, inputs: str, incumbent: Policy) -> list[Candidate]:
    """Return the policies that an earlier search saved in `file`, so that this search can go on from them.

    Return none unless that search had the same `inputs` hash and tried `incumbent`, the present policy.
    """
    try:
        data = json.loads(file.read_bytes()) if file.is_file() else {"inputs": None}
        rows: Any = data["candidates"] if data["inputs"] == inputs else []
        tried = [Candidate(**row | {"policy": Policy(**row["policy"])}) for row in rows]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the search in {file}: {error}. Move it away to start anew.") from error
    return tried if any(each.policy == incumbent for each in tried) else []


def _save(file: Path, inputs: str, tried: Sequence[Candidate]) -> None:
    write_json(file, {"inputs": inputs, "candidates": [*map(asdict, tried)]})


def _figures(fitness: Fitness) -> tuple[float, float, float]:
    return fmean(fitness.results), fitness.tokens, fitness.latency


def _settings_of(policy: Policy) -> dict[str, Any]:
    return {name: getattr(getattr(policy, part), name) for name, part in _SETTINGS.items()}


def _with_settings(policy: Policy, values: Mapping[str, Any]) -> Policy:
    for name in _SETTINGS.keys() & values.keys():
        policy = policy.replace(**{_SETTINGS[name]: {name: values[name]}})
    return policy


def _changes(old: Policy, new: Policy) -> dict[str, tuple[Any, Any]]:
    """Return the settings that differ, such as {"retrieve.top_k": (3, 6)}."""
    before, after = _settings_of(old), _settings_of(new)
    return {f"{part}.{n}": (before[n], after[n]) for n, part in _SETTINGS.items() if before[n] != after[n]}
