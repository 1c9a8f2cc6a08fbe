"""An embedder with no model, for tests and for benchmarks of the store."""

import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from anyio.lowlevel import checkpoint
from numpy.typing import NDArray

from taskmem._backends.arguments import check_positive
from taskmem._core.text.words import runs, words


class InstantEmbed:
    """An embedder that hashes words and pairs of Chinese characters: it sees overlap, never meaning.

    Its vectors are the same in every process, and a store made with it reopens without being given it.
    """

    _runs_locally = True

    def __init__(self, dimension: int = 384) -> None:
        check_positive(dimension=dimension)
        self.dimension, self.model = dimension, f"instant:{dimension}"

    async def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return one unit vector for each text."""
        await checkpoint()
        vectors = np.zeros((len(texts), self.dimension), np.float32)
        for vector, text in zip(vectors, texts, strict=True):
            for term in set(_terms(text)):
                code = zlib.crc32(term.encode())
                # Signs make collisions cancel out, so that long unrelated texts stay far apart.
                vector[code % self.dimension] += 1 if code >> 31 else -1
            if not vector.any():
                vector[0] = 1
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors


def _terms(text: str) -> Iterator[str]:
    for run in runs(text.replace("_", " ")):
        parts = [run] if run.isascii() else words(run)
        yield from ("".join(parts[start : start + 2]) for start in range(max(len(parts) - 1, 1)))
