"""Embeddings from an OpenAI-compatible API."""

import os
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray

from taskmem._backends.arguments import check_model, check_positive
from taskmem._backends.openai_sdk import Clients, model_errors, not_an_answer
from taskmem._core.errors import InputError
from taskmem._core.history.parse import get
from taskmem._core.runtime.threads import batches
from taskmem._core.text.strings import check_texts, clean, digest

_TIMEOUT = 30.0  # Every recall waits for an embedding, and the SDK alone would wait ten minutes a try.
_BATCH, _MAX_CHARS, _FEWEST_CHARS = 32, 2000, 128


class OpenAIEmbed:
    """A model at any `/embeddings` endpoint. `client_kwargs` go to `openai.AsyncOpenAI`.

    `dimensions` asks for shorter vectors where the model offers them. Only the first `max_chars`
    characters of a text are sent. A request that the server refuses is tried in smaller parts.
    """

    def __init__(
        self,
        model: str = "text-embedding-3-small",
        client_kwargs: Mapping[str, Any] | None = None,
        *,
        dimensions: int | None = None,
        max_chars: int = _MAX_CHARS,
    ) -> None:
        check_positive(max_chars=max_chars, dimensions=1 if dimensions is None else dimensions)
        check_model(model, "an embedding model")
        self.model = f"openai:{model}" + (f"#{dimensions}" if dimensions else "")
        self._request = {"model": model, **({"dimensions": dimensions} if dimensions else {})}
        self._max_chars = max_chars
        self._clients = Clients({"timeout": _TIMEOUT, **(client_kwargs or {})})
        self._address = (client_kwargs or {}).get("base_url")

    @property
    def _stored_settings(self) -> dict[str, Any]:
        """The settings that a store keeps, so that `reopen` can make the same embedder."""
        return {"endpoint": _endpoint(self._address), "max_chars": self._max_chars}

    async def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return one unit vector for each text."""
        check_texts(texts)
        if not texts:
            return np.empty((0, 0), np.float32)
        inputs = [clean(text[: self._max_chars]).strip() or "." for text in texts]  # Blank input is refused.
        with model_errors(self.model):
            rows = [row for some in batches(inputs, _BATCH) for row in await self._ask(some)]
            vectors = np.array(rows, np.float32)
        if vectors.ndim != 2 or not np.isfinite(vectors).all() or not vectors.any(axis=1).all():
            raise not_an_answer(self.model, "usable vectors")
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors

    async def aclose(self) -> None:
        """Close this event loop's connections. A later call opens new ones."""
        await self._clients.aclose()

    async def _ask(self, texts: list[str]) -> list[Any]:
        """Request a vector for each text. If refused, retry with fewer texts, or half of a lone text."""
        client = await self._clients.current()
        try:
            reply = await client.embeddings.create(input=texts, encoding_format="float", **self._request)
        except Exception as error:
            is_refused, half = getattr(error, "status_code", 0) in (400, 413, 422), len(texts) // 2
            if is_refused and half:
                return await self._ask(texts[:half]) + await self._ask(texts[half:])
            if is_refused and len(texts[0]) > _FEWEST_CHARS:
                return await self._ask([texts[0][: len(texts[0]) // 2]])
            raise
        data = sorted(get(reply, "data") or (), key=lambda item: get(item, "index") or 0)
        if len(data) != len(texts):
            raise not_an_answer(self.model, "vector for each text")
        return [get(item, "embedding") for item in data]


def reopen(name: str, settings: Mapping[str, Any]) -> OpenAIEmbed:
    """Recreate the embedder that a store has recorded as `openai:NAME`, from its recorded `settings`.

    The server's address and key come from the environment, never from the store.
    """
    if not (os.environ.get("OPENAI_API_KEY") or os.environ.get("OPENAI_BASE_URL")):
        raise InputError(
            f"The embedder openai:{name} is reached through an API. Set OPENAI_API_KEY or OPENAI_BASE_URL, "
            "or pass ChromaDB(embedding=OpenAIEmbed(...))."
        )
    if settings.get("endpoint") not in (None, _endpoint(None)):
        raise InputError(
            f"This memory was embedded with openai:{name} at another address than OPENAI_BASE_URL gives, so "
            "no text was sent. Set it to that address, or pass ChromaDB(embedding=OpenAIEmbed(...)). "
            f"To move a store to this address: taskmem reindex --embedder openai:{name}"
        )
    model, _, size = name.rpartition("#")
    model, dimensions = (model, int(size)) if model and size.isdecimal() else (name, None)
    return OpenAIEmbed(model, dimensions=dimensions, max_chars=settings.get("max_chars", _MAX_CHARS))


def _endpoint(address: object) -> str:
    """Return a hash of a server's address, so that a store can recognise it without keeping it."""
    url = urlsplit(str(address or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1").strip())
    return digest(url.scheme, url.netloc.rpartition("@")[2].lower(), url.path.rstrip("/"))
