"""Chooses a store's embedder, checks that it made the stored vectors, and caches its answers."""

import re
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any

import numpy as np

from taskmem._core.errors import ModelError, StoreError, TaskMemError
from taskmem._core.model.protocols import Embedder, Vector
from taskmem._core.model.situation import Situation
from taskmem._core.runtime.log import describe, warn
from taskmem._core.runtime.memo import Memo
from taskmem._core.storage.gauge import SIGNED, Gauge, same_model, signature
from taskmem._core.storage.vectors import vectorise
from taskmem._core.text.samples import ENGLISH
from taskmem._core.text.strings import digest

REFERENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
"""The default embedder. Relevance floors are set for it, and other embedders' scores are scaled to match."""

# We compare requests with requests, so both sides get the prefix that a model has for that.
_PREFIXES = {
    r"(?:^|[^a-z0-9])e5-(?:small|base|large)(?!.*instruct)": "query: ",
    r"nomic-embed-text|modernbert-embed": "search_query: ",
    r"embeddinggemma": "task: sentence similarity | query: ",
}
# A name on a server can come to mean another model while a program runs.
_TRUSTED_SECONDS = 60


class Embedding:
    """The embedder of one memory.

    If none is given, `choose` makes the one that the store names, or the default.
    """

    def __init__(self, embedder: Embedder | None, choose: Callable[..., Embedder]) -> None:
        self._embedder = embedder
        self._given = embedder is not None
        self._choose = choose
        self._checked = False
        self._manifest: Mapping[str, Any] = {}
        self._settings_found: Any = None
        self._model: _Model | None = None
        self._told = False

    @property
    def checked(self) -> Embedder | None:
        """The embedder, or None until it has been checked against the store."""
        return self._embedder if self._checked else None

    def settle(self, manifest: Mapping[str, Any]) -> Embedder:
        """Return the embedder to use with a store that has this manifest.

        Call `check` on the manifest first.
        """
        self._settings_found = manifest.get("settings")
        self._embedder = self._embedder or self._choose(
            manifest.get("embedder"), settings=self._settings_found
        )
        self._checked = True
        return self._embedder

    def local(self, manifest: Mapping[str, Any]) -> Embedder | None:
        """Return the store's embedder if it runs in this process, and so costs no money.

        Otherwise return None.
        """
        if not self._given and manifest["embedder"].startswith("openai:"):
            return None
        embedder = self.settle(manifest)
        return embedder if getattr(embedder, "_runs_locally", False) else None

    def described(self) -> dict[str, Any]:
        """Return the values to record in the store's manifest about the embedder that made the latest
        vectors.
        """
        model, held = self._model, self._manifest
        if model is None:  # They were made before `check` saw a reindex.
            raise StoreError("The store's embedder changed during this write. Try again.")
        facts = {} if "embedder" in held else model.identity()
        if model.signature and not held.get("signature"):
            facts["signature"] = model.signature
        # Only over those that it found, or two programs with different settings would take turns for ever.
        if (settings := _settings(model.embedder)) and held.get("settings") == self._settings_found:
            facts["settings"] = settings
        return {"embedder": model.embedder.model, "dimension": model.dimension, **facts}

    async def vectors(self, embedder: Embedder, situations: Sequence[Situation], query: bool) -> list[Vector]:
        """Return a vector for each situation: the one to store it under or, with `query`, the one to search
        with.
        """
        model = self._model
        if model is None or model.embedder is not embedder or not await model.is_unchanged():
            held = self._manifest
            model = _Model(embedder, held.get("prefix", "") if "embedder" in held else None)
            await model.measure(self._tell)
            self._compare(embedder, model)  # Before a user's text goes to a model that may be another.
        vectors = await vectorise(situations, model.embed, model.gauge, query)
        self._compare(embedder, model)
        self._model = model  # Only now, so that nothing is kept of a bad first reply.
        return vectors

    def check(self, manifest: Mapping[str, Any]) -> None:
        """Refuse a store that was embedded with another model."""
        self._manifest = manifest
        if self._model and "embedder" in manifest and self._model.prefix != manifest.get("prefix", ""):
            self._model = None  # A reindex has added the prefix.
        if self._embedder is not None:
            self._compare(self._embedder, self._model)

    def _compare(self, embedder: Embedder, model: "_Model | None") -> None:
        held = self._manifest
        if "embedder" not in held:
            return
        theirs, ours = held["embedder"], embedder.model
        if theirs != ours:
            fault = f"{theirs}, not {ours}. Open it without an embedder to use its own, or convert it"
        elif model is None or not (difference := model.differs(held)):
            return
        else:
            fault = f"{theirs} {difference}. Use the model that it was, or convert the store"
        # Another process may have changed the embedder, or one reply was bad. The next call starts anew.
        self._model, self._checked = None, False
        self._embedder = self._embedder if self._given else None
        raise StoreError(f"This store was embedded with {fault}: taskmem reindex --embedder {ours}")

    def _tell(self) -> None:
        if not self._told:
            self._told = True
            warn(
                "The embedder cannot read this language, so requests in it are matched by their words alone. "
                'A multilingual model would match their meaning: pip install ".[local]", then '
                "taskmem reindex --embedder paraphrase-multilingual-MiniLM-L12-v2"
            )


def has_outdated_vectors(manifest: Mapping[str, Any]) -> bool:
    """Whether release 0.1.0 made the store's vectors.

    It combined texts otherwise, so they should be made again.
    """
    return "embedder" in manifest and "prefix" not in manifest


def index_name(manifest: Mapping[str, Any]) -> str:
    """Return the name for a store's first vector index.

    It depends only on the embedder, so two writers agree on it.
    """
    return digest(manifest["embedder"], str(manifest["dimension"]))[:8]


async def identity_of(embedder: Embedder) -> dict[str, Any]:
    """Return what a new store's manifest records of its embedder, such as its name and dimension."""
    model = _Model(embedder, None)
    await model.measure(lambda: None)
    await model.embed(SIGNED[:1])
    return model.identity()


class _Model:
    """An embedder with what has been measured of it, and a cache.

    `prefix` is put before every text; None means the one that the model's makers prescribe.
    """

    def __init__(self, embedder: Embedder, prefix: str | None) -> None:
        needed = (text for name, text in _PREFIXES.items() if re.search(name, embedder.model.lower()))
        self.embedder = embedder
        self.prefix = next(needed, "") if prefix is None else prefix
        self.dimension: int | None = None
        self.signature: str | None = None
        self.gauge: Gauge | None = None
        self._signed_at = monotonic()
        self._embedded: Memo[str, Vector] = Memo(4096)

    async def measure(self, tell: Callable[[], None]) -> None:
        name, english = self.embedder.model, None
        if name.startswith("instant:"):  # The test double, whose cosines are plain overlap in any language.
            return
        if name != REFERENCE_MODEL:
            english = await self._ask(ENGLISH)
            self.signature, self._signed_at = signature(english[: len(SIGNED)]), monotonic()
        self.gauge = Gauge(self._ask, english, getattr(self.embedder, "readable", None), tell)

    async def is_unchanged(self) -> bool:
        if self.signature and monotonic() - self._signed_at > _TRUSTED_SECONDS:
            if not same_model(self.signature, signature(await self._ask(SIGNED))):
                return False
            self._signed_at = monotonic()
        return True

    async def embed(self, texts: Sequence[str]) -> dict[str, Vector]:
        # Most parts of a situation were seen a step earlier, so they are cached.
        found = {text: vector for text in texts if (vector := self._embedded.get(text)) is not None}
        if fresh := [text for text in dict.fromkeys(texts) if text not in found]:
            rows = zip(fresh, await self._ask(fresh), strict=True)
            found |= {text: self._embedded.put(text, row.copy()) for text, row in rows}
        return found

    def identity(self) -> dict[str, Any]:
        return {
            "embedder": self.embedder.model,
            "dimension": self.dimension,
            "prefix": self.prefix,
            "signature": self.signature,
            "settings": _settings(self.embedder),
        }

    def differs(self, manifest: Mapping[str, Any]) -> str | None:
        """Describe how this model differs from the one that made the store's vectors. None if it does not."""
        if self.dimension not in (None, manifest["dimension"]):
            return f"at {manifest['dimension']} dimensions, and it now gives {self.dimension}"
        if self.signature and not same_model(self.signature, manifest.get("signature") or self.signature):
            return "when that name stood for another model"
        return None

    async def _ask(self, texts: Sequence[str]) -> Vector:
        """Embed the texts as unit vectors.

        Raises ModelError if the reply has the wrong shape or is not finite.
        """
        name, inputs = self.embedder.model, [self.prefix + text for text in texts]
        try:
            matrix = np.asarray(await self.embedder.embed(inputs), dtype=np.float32)
            if not matrix.any(axis=-1).all():  # A fault, unless it counts words and says so again.
                matrix = np.asarray(await self.embedder.embed(inputs), dtype=np.float32)
        except TaskMemError:
            raise
        except Exception as error:
            raise ModelError(f"The embedder {name} failed: {describe(error)}") from error
        if matrix.ndim != 2 or len(matrix) != len(texts) or not matrix.size or not np.isfinite(matrix).all():
            raise ModelError(
                f"The embedder {name} must return one finite vector for each text; "
                f"for {len(texts)} texts it gave shape {matrix.shape}."
            )
        if self.dimension not in (None, matrix.shape[1]):
            raise ModelError(
                f"The embedder {name} gave {matrix.shape[1]} dimensions after {self.dimension}. "
                "Try again. If its model has changed, run: taskmem reindex"
            )
        self.dimension = matrix.shape[1]
        unit: Vector = matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), np.float32(1e-12))
        return unit


def _settings(embedder: Embedder) -> dict[str, Any]:
    """Return the settings that a store may record of one of our embedders.

    A user's own may hold keys, so it has none.
    """
    return dict(getattr(embedder, "_stored_settings", {}))
