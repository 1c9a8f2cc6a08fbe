"""Reads a view's episodes with how each ended, and groups them by tag."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from taskmem._core.errors import InputError
from taskmem._core.model.verdict import Verdict, ending_of, succeeded
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.schema import StoredEpisode, StoredStep
from taskmem._core.storage.standing import verdict_of
from taskmem._core.storage.transaction import PAGE, Transaction
from taskmem._service.service import Service


class Run(NamedTuple):
    episode: StoredEpisode
    ending: Verdict | None
    steps_right: bool | None
    """False if any step was judged wrong, and None if none was judged or the steps were not needed."""

    @property
    def success(self) -> bool | None:
        return succeeded(self.ending)

    @property
    def went_well(self) -> bool | None:
        """How it ended or, where nothing says so, how its steps were judged."""
        return self.steps_right if self.success is None else self.success


async def runs_of(service: Service) -> list[Run]:
    """Every episode that the view lists, newest first. The store is free for others between pages."""
    pages = batches(await service.read(lambda tx: tx.ids(StoredEpisode, service.scope.listed)), PAGE)
    found = [run for page in pages for run in await service.read(functools.partial(runs_in, page))]
    return sorted(found, key=lambda run: run.episode.created)[::-1]


def runs_in(rows: Sequence[str], tx: Transaction) -> list[Run]:
    """Steps are read only for the episodes of a holdout, and for those that no outcome decides."""
    episodes = [episode for episode in tx.get(StoredEpisode, rows).values() if not episode.ambiguous]
    needed = {e.id: e.steps for e in episodes if e.held_out is not None or succeeded(e.outcome) is None}
    steps = tx.get(StoredStep, {name for names in needed.values() for name in names})
    found = []
    for episode in episodes:
        verdicts = [verdict_of(steps[name]) for name in needed.get(episode.id, ()) if name in steps]
        judged = [each for each in map(succeeded, verdicts) if each is not None]
        ending = ending_of(episode.outcome, verdicts[-1] if verdicts else None)
        found.append(Run(episode, ending, all(judged) if judged else None))
    return found


def split(found: Sequence[Run], tag: str) -> list[tuple[str | None, list[Run]]]:
    """The runs by their value of a tag, largest group first. Those without it come last, under None."""
    if tag not in (names := {name for run in found for name in run.episode.labels}):
        cure = f"Their tags: {', '.join(sorted(names)[:20])}." if names else "Tags are stored with a run."
        raise InputError(f"No episode here has the tag {tag!r}. {cure}")
    groups: dict[str | None, list[Run]] = defaultdict(list)
    for run in found:
        groups[run.episode.labels.get(tag)].append(run)
    return sorted(groups.items(), key=lambda group: (group[0] is None, -len(group[1]), group[0]))


def tagged(found: Sequence[Run], tags: Mapping[str, str]) -> list[Run]:
    """The runs that have all these tags. A mistyped tag must not look like an empty store."""
    for name, value in tags.items():
        if value not in (groups := dict(split(found, name))):
            values = ", ".join([each for each in groups if each is not None][:20])
            raise InputError(f"No episode here has the tag {name}={value}. Its values: {values}.")
        found = groups[value]
    return list(found)
