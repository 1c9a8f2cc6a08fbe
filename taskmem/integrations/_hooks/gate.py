"""Decides which sentences of a message become notes, by a logistic regression. It calls no LLM.

`benchmarks/train_gate.py` fits the weights in `topics.npz`. Raise `VERSION` with them: each note records it.
"""

import re
import zlib
from itertools import pairwise
from pathlib import Path

import numpy as np

from taskmem._backends.sentence_embed import DEFAULT_MODEL, SentenceTransformerEmbed
from taskmem._core.errors import TaskMemError
from taskmem._core.model.protocols import Vector
from taskmem._core.model.records import NoteKind
from taskmem._core.text.strings import clip
from taskmem._core.text.words import runs, words
from taskmem.integrations._hooks.prose import sentences, substance

VERSION = "2"
WEIGHTS = Path(__file__).with_name("topics.npz")
KINDS: tuple[NoteKind, ...] = ("preference", "convention", "fact", "insight")
"""The regression's classes, after the first, which is noise."""
LEVELS = {"conservative": 0.85, "balanced": 0.6, "eager": 0.4}
"""The least probability of not being noise at which a sentence is kept. The agent's need 0.12 more."""

_BUCKETS = 16_384
_LONGEST_NOTE = 400
_ACKNOWLEDGES = re.compile(
    r"(?i)(?:understood|got it(?![:—])|noted|will do|sure|ok(?:ay)?|agreed)\b|好的|明白"
)
_QUOTATION = re.compile(r'"[^"]{12,}"|“[^“”]{12,}”|`[^`]{40,}`')
_REFERS_BACK = re.compile(
    r"(?i)^(?:\w+,? )?(?:it|this|that|these|those|they)\b|\b(?:do|use) (?:that|this|it)\b"
)
_CARRIES_ON = re.compile(r"(?i)(?:it|they|this|that|so|because|otherwise|no|not|only|use|instead)\b")
# Words that tie an order to one project: "this repo", "for Acme", "acme-prod-7", a path or a file.
_NAMES_PROJECT = re.compile(
    r"(?i:\b(?:this|that|our|the|their)(?: [\w-]{1,30})? (?:files?|repo|repository|project|codebase|client"
    r"|customer|team|app|service|package|folder|directory|module|cluster|server|branch|database)\b"
    r"|\b(?:our|staging|production|prod)\b|\bhere\W{0,3}$"
    r"|^for (?!me\b|(?:the )?future|all\b|any)[\w -]{1,40}[,:]|项目|仓库|客户)"
    r"|\b(?i:for|at|on|to|in|with|of|the|from|into) (?!(?:Python|Java|Type[Ss]|Go\b|Rust|SQL"
    r"|English|German|French|Spanish|Chinese|PRs?\b|Markdown|I\b))[A-Z]|[a-z] [A-Z]\w{1,30}'s\b"
    r"|[a-z][-_]\d|[a-z][-_][a-z]+[-_][a-z]|\w/|`(?:make|just|npm run|\./)|Dockerfile|Makefile"
    r"|\.(?:py|[cm]?[jt]sx?|json|ya?ml|toml|md|txt|go|rs|rb|java|kt|php|cs|cpp|[ch]|css|html|sql|sh|\w+rc)\b"
)


class Gate:
    """A classifier that picks the sentences of a message that are worth keeping as notes.

    It always uses the default embedder, to which its weights were fitted.
    """

    def __init__(self) -> None:
        with np.load(WEIGHTS) as stored:
            self._weights = {name: stored[name].astype(np.float32) for name in stored}
        self._embedder: SentenceTransformerEmbed | None = SentenceTransformerEmbed(DEFAULT_MODEL)

    async def notes(self, role: str, message: str, level: str, project: str = "") -> dict[NoteKind, str]:
        """Return the message's sentences that are worth remembering, by kind, such as "preference".

        A preference that may concern only this project becomes a "convention", which other projects don't
        get.
        """
        typed = role == "user"
        said = sentences(message, typed=typed)
        if not typed and 0 < len(said) <= 3 and _ACKNOWLEDGES.match(said[0]):
            return {}
        hits: list[tuple[float, int, NoteKind]] = []
        for at, sentence in enumerate(said):
            if not typed and len(sentence.split()) <= 3 and sentence.isascii():  # Such as "Found it."
                sentence = " ".join(said[at : at + 2])
            kind, chance = await self._classify(role, _QUOTATION.sub("`…`", sentence))
            if chance >= LEVELS[level] + 0.12 * (not typed) and (typed or kind != "preference"):
                is_local = kind == "preference" and _names_project(said[: at + 1][-2:], project)
                hits.append((chance, at, "convention" if is_local else kind))
        chosen: dict[NoteKind, set[int]] = {}
        for _, at, kind in sorted(hits, reverse=True):
            wanted = {*chosen.get(kind, ()), at, *_neighbours(said, at) - {hit[1] for hit in hits}}
            if kind not in chosen or sum(len(said[n]) + 1 for n in wanted) <= _LONGEST_NOTE:
                chosen[kind] = wanted
        texts = {kind: " ".join(said[at] for at in sorted(places)) for kind, places in chosen.items()}
        return {
            kind: clip(text, _LONGEST_NOTE) for kind, text in texts.items() if substance(text) > (not typed)
        }

    async def _classify(self, role: str, sentence: str) -> tuple[NoteKind, float]:
        """Return a sentence's likeliest kind, such as "preference", and the chance that it is worth keeping.

        The sentence's embedding is used too, unless its words alone show it is noise or the embedder fails.
        """
        features = wording(role, sentence)
        odds = np.exp(features @ self._weights["wording"])
        if self._embedder and odds[0] < 0.97 * odds.sum():
            try:
                (meaning,) = await self._embedder.embed([sentence])
                odds = np.exp(np.concatenate([features, np.divide(meaning, 2)]) @ self._weights["both"])
            except TaskMemError:
                self._embedder = None
        return KINDS[odds[1:].argmax()], float(odds[1:].sum() / odds.sum())


def wording(role: str, sentence: str) -> Vector:
    """Return a unit vector of a sentence's hashed words, word pairs, stems and first two words.

    Each is hashed once alone and once with `role`, which says whether the user or the assistant spoke.
    """
    said = ["^", *words(sentence), "?" if sentence.endswith(("?", "？")) else "$"]
    stems = (*(f"{word[:4]}-" for word in said), *(f"-{word[-2:]}" for word in said[1:3] if len(word) > 3))
    names = {*said, *map(" ".join, pairwise(said)), " ".join(said[:3]), *stems}
    vector = np.zeros(_BUCKETS, np.float32)
    vector[[zlib.crc32(f"{who} {name}".encode()) % _BUCKETS for name in names for who in ("", role)]] = 1
    vector /= np.linalg.norm(vector)
    return vector


def _names_project(said: list[str], project: str) -> bool:
    """Whether a sentence ties itself to one project, by "this repo", a path or the `project` name."""
    return any(map(_NAMES_PROJECT.search, said)) or bool({*runs(project)[-1:]} & {*runs(" ".join(said))})


def _neighbours(said: list[str], at: int) -> set[int]:
    """Return the positions of the adjacent sentences that are needed to understand `said[at]`.

    For example, "Never do that again." needs the sentence before it.
    """
    needed = {at - 1} if at and _REFERS_BACK.search(said[at]) and substance(said[at - 1]) >= 3 else set()
    if at + 1 < len(said) and (substance(said[at]) < 3 or _CARRIES_ON.match(said[at + 1])):
        needed.add(at + 1)
    return needed
