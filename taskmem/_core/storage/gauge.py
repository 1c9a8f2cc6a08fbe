"""Measures an embedder on sample sentences: the scale of its cosines, the languages it reads, and a
fingerprint.
"""

import base64
import hashlib
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence

import numpy as np

from taskmem._core.model.protocols import Vector
from taskmem._core.text.languages import foreign_script, may_be_foreign
from taskmem._core.text.samples import ABOUT_ABROAD, ENGLISH, languages_in

# Two wordings of one of the English samples have this mean cosine with the default model.
_REWORDING = 0.64
_GAINS = (0.9, 1.25)
# A model reads a language if it puts rewordings at least this share of the way from unrelated to identical.
_READS = 0.3
# Words take over from the embedding as the share of a text that the model cannot read rises between these.
_READABLE, _UNREADABLE = 0.1, 0.4
# An English-only model puts the other languages of the Latin script about this near to their mean, or nearer.
_LOOKS_FOREIGN = 0.35
_SIGNATURE_BYTES = 96
# Quantised weights stay well above this.
_SAME_MODEL = 0.9

SIGNED = ENGLISH[:4]
"""The sample texts whose embeddings make up a model's `signature`."""


class Gauge:
    """The measurements of one embedder.

    `english` holds its vectors for the English samples, or None for the default embedder. `readable` is its
    own estimate of how much of a text it can read. `tell` warns the user of a request that it cannot read.
    """

    def __init__(
        self,
        embed: Callable[[Sequence[str]], Awaitable[Vector]],
        english: Vector | None,
        readable: Callable[[str], float] | None,
        tell: Callable[[], None],
    ) -> None:
        self._embed, self._readable, self.tell = embed, readable, tell
        self._english = None if english is None else _direction(english)
        contrast = _REWORDING if english is None else _contrast(english)
        # One that only counts words, or is made for another language, cannot be judged against English.
        self._comparable = contrast >= _READS
        self.gain = 1.0
        """What brings a query's inner products to the default model's scale."""
        if english is not None and self._comparable:
            own = _without(english, _direction(english))
            alike = np.sum(own[::2] * own[1::2]) / np.sum(own[::2] ** 2)
            self.gain = float(np.clip(_REWORDING / alike, *_GAINS))
        self._scripts: dict[str, tuple[bool, Vector]] = {}
        self._abroad: Vector | None = None

    async def trust(self, text: str, embedding: Vector) -> float:
        """Return how well the embedder reads this text's language, from 0 (not at all) to 1."""
        script, share = foreign_script(text)
        unread = 0.0
        if share or may_be_foreign(text):
            reads, mean = await self._measured(script)
            if not reads:
                unread = share or float(await self._looks_foreign(embedding, mean))
        if self._readable and not text.isascii():
            unread = max(unread, 1 - self._readable(text))
        return min(1.0, max(0.0, (_UNREADABLE - unread) / (_UNREADABLE - _READABLE)))

    def common(self, texts: Iterable[str]) -> Vector | None:
        """Return the directions that the embedder gives to all texts, and to all in the same script as these.

        They are orthogonal unit rows, which a query subtracts. None for the default embedder, which needs no
        correction.
        """
        if self._english is None:
            return None
        rows = [self._english]
        for script in sorted({script for script, share in map(foreign_script, texts) if share > _READABLE}):
            reads, mean = self._scripts[script]
            if reads:
                for row in rows:
                    mean = _without(mean, row)
                if (length := float(np.linalg.norm(mean))) > 1e-3:
                    rows.append(mean / length)
        return np.array(rows)

    async def _measured(self, script: str) -> tuple[bool, Vector]:
        """Return whether the embedder reads a script such as Cyrillic, and the mean direction of its vectors
        for that.
        """
        if script not in self._scripts:
            languages = languages_in(script)
            vectors = await self._embed([text for texts in languages for text in texts])
            best = max(map(_contrast, np.split(vectors, len(languages))))
            self._scripts[script] = best >= _READS or not self._comparable, _direction(vectors)
        return self._scripts[script]

    async def _looks_foreign(self, embedding: Vector, foreign: Vector) -> bool:
        """Whether a short text in Latin letters is embedded nearer to other languages than to English."""
        if self._abroad is None:
            self._abroad = await self._embed(ABOUT_ABROAD)
        rows = np.vstack([embedding, foreign, self._abroad])
        if self._english is not None:
            rows = _without(rows, self._english)
            rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        to_foreign, *to_english = rows[1:] @ rows[0]
        return bool(to_foreign > max(_LOOKS_FOREIGN, *to_english))


def signature(signed: Vector) -> str:
    """Return a short fingerprint of a model, made from its embeddings of `SIGNED`.

    Similar models get similar ones.
    """
    own = (signed - signed.mean(axis=0)).ravel()
    sketch = signs(list(map(str, range(_SIGNATURE_BYTES))), len(own)) @ own
    scaled = 127 * sketch / max(float(np.abs(sketch).max()), 1e-12)
    return base64.b64encode(scaled.round().astype(np.int8).tobytes()).decode()


def same_model(one: str, other: str) -> bool:
    """Whether two signatures come from the same weights."""
    if one == other:
        return True
    ours, theirs = (np.frombuffer(base64.b64decode(each), np.int8).astype(float) for each in (one, other))
    return bool(ours @ theirs > _SAME_MODEL * np.linalg.norm(ours) * np.linalg.norm(theirs))


def signs(terms: Collection[str], dimension: int) -> Vector:
    """Return for each term a row of `dimension` numbers, each 1 or -1, which look random but depend only on
    the term.
    """
    size = -(-dimension // 8)
    data = b"".join(hashlib.shake_128(term.encode("utf-8", "surrogatepass")).digest(size) for term in terms)
    bits = np.unpackbits(np.frombuffer(data, np.uint8)).reshape(len(terms), -1)[:, :dimension]
    return 2 * bits.astype(np.float32) - 1


def _contrast(samples: Vector) -> float:
    """Return how well an embedder tells rewordings from unrelated texts, from 0 to 1. The samples come in
    pairs.
    """
    cosines = samples[::2] @ samples[1::2].T
    unrelated = float(cosines[~np.eye(len(cosines), dtype=bool)].mean())
    return (float(cosines.diagonal().mean()) - unrelated) / max(1 - unrelated, 1e-3)


def _direction(rows: Vector) -> Vector:
    total: Vector = rows.sum(axis=0)
    return total / max(float(np.linalg.norm(total)), 1e-12)


def _without(vectors: Vector, direction: Vector) -> Vector:
    rest: Vector = vectors - (vectors @ direction)[..., None] * direction
    return rest
