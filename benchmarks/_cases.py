"""The sets of the recall benchmark: requests to store with their answers, and new requests to ask.

Each set has two splits that share no asked text. The ranking is developed on one, and the other is reported.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

from _data import Row, read
from languages import read_pairs

NO_ANSWER = "oos"
"""CLINC150's label for a request that is out of scope."""


class Case(NamedTuple):
    text: str
    answer: str


class Cases(NamedTuple):
    stored: list[Case]
    asked: list[Case]
    user: str | None = None
    """Whose they all are. With none, an answer is served only if several requests got it."""


def clinc(data: Path, reported: bool) -> Cases:
    """The first ten examples of each intent are stored."""
    train = _by_label(read(data, "clinc150_train"))
    stored = [
        Case(text, label) for label, texts in train.items() if label != NO_ANSWER for text in texts[:10]
    ]
    others = {label: texts if label == NO_ANSWER else texts[10:14] for label, texts in train.items()}
    return Cases(stored, _flat(_by_label(read(data, "clinc150_val")) if reported else others))


def short(name: str, data: Path, reported: bool) -> Cases:
    """Ten messages of each label are stored."""
    known, new = _messages(name, data, reported)
    asked = _flat(new)
    return Cases(_flat({label: texts[:10] for label, texts in known.items()}), Random(0).sample(asked, 500))


def long_english(fillers: int, data: Path, reported: bool) -> Cases:
    """Two banking messages of one label, among requests to a home assistant."""
    known, new = _messages("banking77", data, reported)
    labels, filler = sorted(known)[reported::2], [row["text"] for row in read(data, "clinc150_train")]
    pad = partial(_padded, labels=labels, telling=2, fillers=fillers, joint=". ", random=Random(reported))
    return Cases(pad(known, filler[::2], count=8), pad(new, filler[1::2], count=5))


def long_chinese(fillers: int, data: Path, reported: bool) -> Cases:
    """Three questions of one label, such as a hotel's price, among requests to find a place."""
    known, new = _messages("crosswoz_zh", data, reported)
    labels = [label for label in sorted(known) if not label.endswith("名称")]
    pad = partial(_padded, labels=labels, telling=3, fillers=fillers, joint="", random=Random(reported))
    old, fresh = ([t for label in part if label not in labels for t in part[label]] for part in (known, new))
    return Cases(pad(known, old, count=24), pad(new, fresh, count=8))


def airline(data: Path, reported: bool) -> Cases:
    """All that the customer said in a run. The answer is its task, which has two other runs in the store."""
    halves: tuple[list[Case], list[Case]] = [], []
    for run in read(data, "tau_airline"):
        said = " ".join(message["content"] for message in run["messages"] if message["role"] == "user")
        halves[(run["meta"]["trial"] >= 2) == reported].append(Case(said, run["task_id"]))
    return Cases(*halves)


def languages(_: Path, reported: bool) -> Cases:
    """One user's model-written requests in many languages, each asked again in other words."""
    written = read_pairs("held_out" if reported else "development")
    pairs = [pair for language in written.values() for pair in language]
    stored, asked = ([Case(pair[side], str(n)) for n, pair in enumerate(pairs)] for side in (0, 1))
    return Cases(stored, asked, "someone")


SETS: dict[str, Callable[[Path, bool], Cases]] = {
    "clinc": clinc,
    "banking": partial(short, "banking77"),
    "crosswoz": partial(short, "crosswoz_zh"),
    "languages": languages,
    "airline": airline,
    "long_english": partial(long_english, 8),
    "longer_english": partial(long_english, 36),
    "long_chinese": partial(long_chinese, 10),
    "longer_chinese": partial(long_chinese, 36),
}


def _messages(name: str, data: Path, reported: bool) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """By label, the messages to store and those to ask. Development uses two halves of the training file."""
    train = _by_label(Random(0).sample(rows := read(data, f"{name}_train"), len(rows)))
    if reported:
        return train, _by_label(read(data, f"{name}_test"))
    return {label: texts[1::2] for label, texts in train.items()}, {
        label: texts[::2] for label, texts in train.items()
    }


def _padded(
    messages: dict[str, list[str]],
    filler: Sequence[str],
    *,
    labels: Sequence[str],
    count: int,
    telling: int,
    fillers: int,
    joint: str,
    random: Random,
) -> list[Case]:
    """`count` long texts for each label. Their telling messages stand anywhere after the first third."""
    cases = []
    for label in [*labels] * count:
        parts = random.sample(filler, fillers)
        for message in random.sample(messages[label], telling):
            parts.insert(random.randint(fillers // 3, len(parts)), message)
        cases.append(Case(joint.join(parts), label))
    return cases


def _by_label(rows: Iterable[Row]) -> dict[str, list[str]]:
    texts = defaultdict(list)
    for row in rows:
        texts[row["label"]].append(row["text"])
    return texts


def _flat(texts: dict[str, list[str]]) -> list[Case]:
    return [Case(text, label) for label in texts for text in texts[label]]
