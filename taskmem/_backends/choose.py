"""Chooses the embedding model for a store when the caller has named none."""

from collections.abc import Mapping
from typing import Any

from taskmem._backends import hub
from taskmem._backends.instant_embed import InstantEmbed
from taskmem._backends.sentence_embed import DEFAULT_MODEL, MULTILINGUAL_MODEL, SentenceTransformerEmbed
from taskmem._core.errors import InputError
from taskmem._core.model.protocols import Embedder


def embedder_for(model: str | None, zh: bool = False, settings: Mapping[str, Any] | None = None) -> Embedder:
    """Create the embedder named `model` with these `settings`, both as recorded in a store.

    A new store passes None and gets the default embedder. With `zh` (Chinese) it gets a multilingual one
    instead, if `taskmem[local]` is installed.
    """
    if model is None:
        return SentenceTransformerEmbed(MULTILINGUAL_MODEL if zh and hub.has_local_extra() else DEFAULT_MODEL)
    settings = settings if isinstance(settings, Mapping) else {}  # An export may have been edited.
    kind, _, rest = model.partition(":")
    if kind == "instant" and rest.isdecimal():
        return InstantEmbed(int(rest))
    if kind == "openai":
        from taskmem._backends.openai_embed import reopen

        return reopen(rest, settings)
    # SentenceTransformerEmbed remembers only `owner/name` or a path, so any other name is the user's own.
    if "/" in model or "\\" in model:
        return SentenceTransformerEmbed(model, revision=settings.get("revision"))
    raise InputError(
        f"taskmem cannot load the embedder {model!r} by its name. Pass your own as ChromaDB(embedding=...), "
        f"or name a Hugging Face model in full, such as {DEFAULT_MODEL}."
    )
