"""A run's tags, such as its agent, model or prompt version."""

from collections.abc import Iterable, Mapping
from uuid import UUID

from taskmem._core.errors import InputError
from taskmem._core.text.strings import clean, digest

MOST_TAGS = 32
TAG_CHARS = 256
_LABELS_A_STEP = 64


def checked_tags(tags: object) -> dict[str, str]:
    """Return a caller's tags as strings, sorted by name. Numbers and UUIDs are converted."""
    if not isinstance(tags, Mapping | None):
        raise InputError(f'tags must be a dict of strings, such as {{"agent": "billing"}}, not {tags!r:.60}.')
    if len(given := tags or {}) > MOST_TAGS:
        raise InputError(f"tags is past the limit of {MOST_TAGS}. Keep those that you filter or split by.")
    texts = {name: str(v) if isinstance(v, int | float | UUID) else v for name, v in given.items()}
    for pair in texts.items():
        if not all(isinstance(t, str) and t.strip() and len(t) <= TAG_CHARS and clean(t) == t for t in pair):
            raise InputError(
                f"A tag's name and value must be text of 1 to {TAG_CHARS} characters, not {pair!r:.80}."
            )
    return dict(sorted(texts.items()))


def parse_tags(pairs: Iterable[str]) -> dict[str, str]:
    """Tags from the NAME=VALUE of a command line or a header."""
    split = [pair.partition("=") for pair in pairs]
    if odd := [name for name, sign, _ in split if not sign]:
        raise InputError(f"Write a tag as NAME=VALUE, such as agent=billing, not {odd[0]!r:.60}.")
    return checked_tags({name.strip(): value.strip() for name, _, value in split})


def label_of(tags: Mapping[str, str]) -> str:
    """Return a run's label, which its steps store for filtering: a hash of each tag, joined by spaces."""
    return " ".join(sorted(digest(*pair)[:10] for pair in tags.items()))


def joined_labels(*labels: str) -> tuple[str, ...]:
    """Return the last 64 distinct labels. Any number of runs may share a step, so it cannot keep them all."""
    return tuple(dict.fromkeys(filter(None, labels)))[-_LABELS_A_STEP:]


def has_label(labels: Iterable[str], wanted: str) -> bool:
    """Whether one of the labels has every tag of the label `wanted`."""
    return not wanted or any(set(wanted.split()) <= set(label.split()) for label in labels)
