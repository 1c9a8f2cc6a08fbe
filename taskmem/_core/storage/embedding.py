"""Turns an agent's situation (its task, request, latest observation and tool calls) into a vector.

A vector has two parts: a weighted sum of the embeddings of the situation's texts, and a hash of the tools
called so far. The embedder is first measured on sample sentences, and checked to be the one that made the
stored vectors. Those depend on the weights here, so changing one means embedding every store again.
"""

import base64
import hashlib
import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from time import monotonic
from typing import Any

import numpy as np

from taskmem._core.errors import ModelError, StoreError, TaskMemError
from taskmem._core.model.messages import Situation, start_and_end
from taskmem._core.model.protocols import Embedder, Vector
from taskmem._core.runtime.log import describe, warn
from taskmem._core.runtime.memo import Memo
from taskmem._core.text.samples import ABOUT_ABROAD, ENGLISH, languages_in
from taskmem._core.text.strings import digest
from taskmem._core.text.words import foreign_script, fragments, has_english, keywords, may_be_foreign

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
    """Measures which languages an embedding model understands, and how to scale its similarity scores.

    `english` holds the model's vectors for our English sample sentences, or None for the default model.
    `readable` returns the share of a text that is in the model's vocabulary. `tell` warns the user that the
    model cannot read their language.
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
        """Return the directions that all of this model's embeddings share, which a search subtracts as noise.

        There is one orthogonal unit vector for English, and one for each other writing system in `texts`.
        Return None for the default model, which needs no correction.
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
        """Return whether the embedder understands a script such as Cyrillic, and the script's mean vector."""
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
    """Fingerprint a model by its embeddings of sample texts. Similar models get similar ones."""
    own = (signed - signed.mean(axis=0)).ravel()
    sketch = signs(list(map(str, range(_SIGNATURE_BYTES))), len(own)) @ own
    scaled = 127 * sketch / max(float(np.abs(sketch).max()), 1e-12)
    return base64.b64encode(scaled.round().astype(np.int8).tobytes()).decode()


def same_model(one: str, other: str) -> bool:
    """Whether two fingerprints from `signature` are close enough to come from the same embedding model."""
    if one == other:
        return True
    ours, theirs = (np.frombuffer(base64.b64decode(each), np.int8).astype(float) for each in (one, other))
    return bool(ours @ theirs > _SAME_MODEL * np.linalg.norm(ours) * np.linalg.norm(theirs))


def signs(terms: Collection[str], dimension: int) -> Vector:
    """Return for each term `dimension` pseudo-random numbers, each 1 or -1, seeded by the term."""
    size = -(-dimension // 8)
    data = b"".join(hashlib.shake_128(term.encode("utf-8", "surrogatepass")).digest(size) for term in terms)
    bits = np.unpackbits(np.frombuffer(data, np.uint8)).reshape(len(terms), -1)[:, :dimension]
    return 2 * bits.astype(np.float32) - 1


def _contrast(samples: Vector) -> float:
    """Return how well an embedder tells rewordings from unrelated texts, from 0 to 1.

    `samples` are embeddings in pairs: 0 and 1 are two wordings of one sentence, as are 2 and 3, and so on.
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


Embed = Callable[[Sequence[str]], Awaitable[Mapping[str, Vector]]]
"""A function from texts to their unit-length embeddings, by text."""

TRAIL_DIMENSIONS = 64
_TRAIL_SHARE = 0.15
_REQUEST_WEIGHT = 0.5
_TASK_WEIGHT = 0.25
# Embedding is most of a step's cost, and the ends of a tool result say what kind of result it is.
_RESULT_CHARS = 256
# Two wordings of a request share fewer words than meaning, so their words count for this much more.
_KEYWORD_GAIN = 1.25
_LEAST_OWN = 0.02
# Up to this share of a batch's requests in another language is no reason to change the embedder.
_STRAY = 0.1
_COURTESY_CHARS = 100
_COURTESIES = keywords(
    "yes yeah yep ok okay sure fine good great right correct sounds thanks thank much go ahead proceed "
    "continue confirm done hi hello hey help need status result success successful true false null none "
    "what which why how recommend suggest think advise best option idea else more next now tell explain mean "
    "one any other all try again 推荐 建议 "
    "谢谢 对 行 嗯 继续 确认 成功 完成"
)


async def vectorise(
    situations: Sequence[Situation], embed: Embed, gauge: Gauge | None, query: bool = False
) -> list[Vector]:
    """Return a vector for each situation of an agent: its texts' embedding plus a hash of its tool calls.

    A vector to store has length 1. A vector to search with (`query`) is scaled so that its scores are
    comparable with the default model's. `gauge` holds the embedder's measurements for that.
    """
    parts = [weighted_texts(situation) for situation in situations]
    embedded = await embed([text for weights in parts for text in weights])
    trust = {text: await gauge.trust(text, vector) if gauge else 1.0 for text, vector in embedded.items()}
    legible = {text: _legible(text, vector, trust[text]) for text, vector in embedded.items()}
    vectors = []
    for situation, texts in zip(situations, parts, strict=True):
        rows = np.array([legible[text] for text in texts])
        weights = np.array(list(texts.values()), np.float32)
        content = _content(rows, weights / weights.sum(), gauge.common(texts) if gauge else None, query)
        if query and gauge:
            gains = [_KEYWORD_GAIN + trust[text] * (gauge.gain - _KEYWORD_GAIN) for text in texts]
            content *= np.average(gains, weights=weights)
        trail = _trail_vector(situation.trail)
        vectors.append(np.concatenate([(1 - _TRAIL_SHARE) ** 0.5 * content, _TRAIL_SHARE**0.5 * trail]))
    requests = {situation.request for situation in situations}
    unread = [request for request in requests if not trust.get(request, 1) and not has_english(request)]
    if gauge and len(unread) > _STRAY * len(requests):
        gauge.tell()
    return vectors


def weighted_texts(situation: Situation) -> dict[str, float]:
    """Return the texts to embed for a situation (observation, request and task), each with its weight."""
    observation = situation.observation
    if situation.after_tool:
        observation = start_and_end(observation, _RESULT_CHARS)
    weights: dict[str, float] = {}
    for text, weight in (
        (observation, 1.0),
        (situation.request, _REQUEST_WEIGHT),
        (situation.task, _TASK_WEIGHT),
    ):
        weights[text] = weights.get(text, 0.0) + weight * substance(text)
    return weights


def content_cosine(nearness: float, one: tuple[str, ...], other: tuple[str, ...]) -> float:
    """Return the text similarity of two agent states, given the inner product (`nearness`) of their vectors.

    The vectors also encode the tools called so far (`one` and `other`), so that part is subtracted.
    """
    return (nearness - _TRAIL_SHARE * float(_trail_vector(one) @ _trail_vector(other))) / (1 - _TRAIL_SHARE)


def substance(text: str) -> float:
    """Return how much a text says, from 0.1 to 1. "Yes, thanks" gets 0.1, as any conversation may hold it."""
    if len(text) > _COURTESY_CHARS:
        return 1.0
    return min(1.0, max(0.1, len(keywords(text) - _COURTESIES) / 2))


def _content(rows: Vector, weights: Vector, common: Vector | None, query: bool) -> Vector:
    """Combine the embeddings in `rows` into one vector, by a weighted sum.

    For a search (`query`), first subtract `common`: the directions that all the model's embeddings share.
    """
    if common is not None:
        shared = rows @ common.T @ common
        own = min(1.0, float(weights @ np.linalg.norm(rows - shared, axis=1)))
        if own > _LEAST_OWN:
            # A plain sum would add up what the texts share, and so dilute what they say.
            said = _unit(weights @ (rows - shared))
            return said / own if query else _unit(own * said + (1 - own**2) ** 0.5 * _unit(weights @ shared))
    return _unit(weights @ rows)


def _legible(text: str, embedding: Vector, trust: float) -> Vector:
    """Mix a hash of the text's words into its embedding, as far as the model cannot read its language.

    A model gives all unreadable texts much the same vector, and the hash tells them apart.
    """
    if trust == 1 or not (pieces := fragments(text)):
        return embedding
    return _unit(trust * embedding + (1 - trust) * _hashed(pieces, len(embedding)))


@lru_cache(maxsize=2048)
def _trail_vector(trail: tuple[str, ...]) -> Vector:
    calls = ["", *filter(None, trail)]
    latest = _feature(f"turn {trail[-1:]}") + _feature(f"turns {trail[-2:]}") + _feature(f"call {calls[-1]}")
    return _unit(latest + _feature(*sorted(set(calls))))


@lru_cache(maxsize=2048)
def _feature(*terms: str) -> Vector:
    return _hashed(dict.fromkeys(terms, 1.0), TRAIL_DIMENSIONS)


def _hashed(terms: Mapping[str, float], dimension: int) -> Vector:
    """Return a unit vector for a weighted set of terms. Two such vectors are as alike as their sets."""
    return _unit(np.array(list(terms.values()), np.float32) @ signs(terms, dimension))


def _unit(vector: Vector) -> Vector:
    return (vector / max(float(vector @ vector) ** 0.5, 1e-12)).astype(np.float32, copy=False)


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
    """Holds a memory's embedder, and checks that it is the one that made the store's vectors.

    If none is given, `choose` creates the one that the store has recorded, or the default.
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
        """The embedder, or None until it has been compared with the one that the store has recorded."""
        return self._embedder if self._checked else None

    def settle(self, manifest: Mapping[str, Any]) -> Embedder:
        """Return the caller's embedder, or create the one named in the store's metadata (`manifest`).

        Call `check(manifest)` first.
        """
        self._settings_found = manifest.get("settings")
        self._embedder = self._embedder or self._choose(
            manifest.get("embedder"), settings=self._settings_found
        )
        self._checked = True
        return self._embedder

    def local(self, manifest: Mapping[str, Any]) -> Embedder | None:
        """Return the store's embedder if it runs in this process (and so is free), or else None."""
        if not self._given and manifest["embedder"].startswith("openai:"):
            return None
        embedder = self.settle(manifest)
        return embedder if getattr(embedder, "_runs_locally", False) else None

    def described(self) -> dict[str, Any]:
        """Return the current embedder's name, dimension and other details, for the store to record."""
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
        """Embed an agent's situations (task, request, observation) to store or, with `query`, to search."""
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
        """Raise StoreError if the store's metadata (`manifest`) names another embedding model than ours."""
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
    """Whether the store must be embedded again because taskmem 0.1.0 built its vectors, in another way."""
    return "embedder" in manifest and "prefix" not in manifest


def index_name(manifest: Mapping[str, Any]) -> str:
    """Name a store's first vector index after its embedder, so that concurrent writers pick the same name."""
    return digest(manifest["embedder"], str(manifest["dimension"]))[:8]


async def identity_of(embedder: Embedder) -> dict[str, Any]:
    """Return the details that a new store records about its embedder, such as the name and the dimension."""
    model = _Model(embedder, None)
    await model.measure(lambda: None)
    await model.embed(SIGNED[:1])
    return model.identity()


class _Model:
    """Wraps an embedder with a cache of embeddings, and with its measured dimension and fingerprint.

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
        """Embed the texts as unit vectors. Raise ModelError for a misshapen or non-finite reply."""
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
    """Return the settings that a store records in order to recreate one of taskmem's own embedders.

    Return {} for a user's embedder, whose settings may hold API keys.
    """
    return dict(getattr(embedder, "_stored_settings", {}))
