"""Runs `evolve` on a study's stored runs from a poor start, with diagnoses or as a random search."""

import warnings
from contextlib import nullcontext
from unittest.mock import patch

from taskmem import Episode, ModelError, Policy, TaskMem, evolve

from .learning import Ask
from .planting import Chat
from .study import Study

POOR_START = Policy(
    encode={"form": "abstractions", "guidance": "Keep to broad principles.", "distill_timeout": 86_400},
    retrieve={"budget": 60, "top_k": 0},
)
"""It has room for one short rule. A strong distiller fits eight into 300 tokens, so that is no poor start."""
RUNS = 120


async def search(study: Study, arm: str, ask: Ask, budget: int, *, at_random: bool) -> None:
    """The arm's store supplies the runs, with the feedback that the arm was given."""
    study.require_learned(arm)
    async with TaskMem(study.store(arm), read_only=True) as memory:
        episodes: list[Episode] = [each async for each in memory.records("episode", limit=RUNS)]
    out = study.folder / "evolved" / f"{arm}{'.random' * at_random}.json"
    out.parent.mkdir(exist_ok=True)
    no_diagnosis = patch("taskmem._lab.evolve.diagnosed", side_effect=ModelError("a random search"))
    with no_diagnosis if at_random else nullcontext(), warnings.catch_warnings(action="ignore"):
        found = await evolve(
            episodes=episodes,
            chat_client=Chat(ask),
            policy=POOR_START,
            budget=budget,
            out=out,
            seed=study.seed,
        )
    print(found, *(f"{c.name}: {c.success:.0%}, {c.tokens:.0f} tokens" for c in found.candidates), sep="\n")
