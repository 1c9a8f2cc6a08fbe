"""Sentence embeddings computed in this process."""

import functools
import re
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal

import anyio.to_thread
import numpy as np
from numpy.typing import NDArray

from taskmem._backends import hub
from taskmem._backends.encoders import OnnxMiniLM, TorchModel
from taskmem._core.errors import InputError, missing_extra
from taskmem._core.runtime.batching import Grouped
from taskmem._core.storage.embedding import REFERENCE_MODEL
from taskmem._core.text.strings import clean

DEFAULT_MODEL = REFERENCE_MODEL
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

_CHARS_PER_TOKEN = 16  # Well above any real text's average, so clipping drops only what is never read.
_TEXTS_PER_CALL = 64  # After this many, another caller gets a turn, and a cancelled call's thread stops.
_LOADING = threading.Lock()


class SentenceTransformerEmbed:
    """A sentence-transformers model, named as on Hugging Face or by its folder, and loaded on first use.

    With `backend="auto"` the default model runs on onnxruntime, and any other model or device on torch,
    which needs the extra `local`. Both give the same vectors, so a store may be opened with either.
    `revision` is a commit, a tag or a branch on the hub. A store keeps the commit that it was embedded with.
    """

    _runs_locally = True

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        device: str | None = None,
        backend: Literal["auto", "onnx", "torch"] = "auto",
        *,
        revision: str | None = None,
    ) -> None:
        if not isinstance(model, str | Path) or not str(model).strip():
            raise InputError(f"model must be a model's name or folder, such as {DEFAULT_MODEL!r}.")
        if backend not in ("auto", "onnx", "torch"):
            raise InputError(f"backend must be 'auto', 'onnx' or 'torch', not {backend!r}.")
        if revision is not None and not re.fullmatch(r"\w[\w.-]*", str(revision)):
            raise InputError(f"revision must be a commit, a tag or a branch, not {revision!r:.60}.")
        self.model = _canonical(str(model))
        self.revision = None if revision is None else str(revision)
        self.device = None if device is None else str(device)
        fits_onnx = self.model == DEFAULT_MODEL and self.device in (None, "cpu") and revision is None
        if backend == "onnx" and not fits_onnx:
            raise InputError(f"backend='onnx' runs only {DEFAULT_MODEL} on the CPU. Use backend='auto'.")
        self.backend = "onnx" if fits_onnx and backend != "torch" else "torch"
        if self.backend == "torch" and not hub.has_local_extra():
            raise missing_extra("local", f"Running {self.model} on torch")
        self._encoder: OnnxMiniLM | TorchModel | None = None
        self._runs: Grouped[list[str]] = Grouped()

    @property
    def _stored_settings(self) -> dict[str, Any]:
        """What a store keeps, to load the same weights again. Not the default's: a revision needs torch."""
        commit = self._encoder and self._encoder.commit
        return {"revision": commit} if commit and (self.revision or self.model != DEFAULT_MODEL) else {}

    async def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """One unit vector for each text. The model reads only a text's start: 256 tokens by default."""
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise InputError("embed takes a list of strings.")
        parts = [
            await anyio.to_thread.run_sync(
                self._encode, texts[start : start + _TEXTS_PER_CALL], abandon_on_cancel=True
            )
            for start in range(0, len(texts), _TEXTS_PER_CALL)
        ]
        return np.concatenate(parts) if parts else np.empty((0, 0), np.float32)

    def readable(self, text: str) -> float:
        """The share of the text's opening tokens that the model knows; 1 until `embed` has loaded it."""
        return self._encoder.readable(clean(text[:400])) if self._encoder else 1.0

    def _encode(self, texts: Sequence[str]) -> NDArray[np.float32]:
        if self._encoder is None:
            with _LOADING:
                self._encoder = (
                    _onnx() if self.backend == "onnx" else _torch(self.model, self.device, self.revision)
                )
        limit = self._encoder.max_tokens * _CHARS_PER_TOKEN
        encoder = self._encoder

        def run(batch: Sequence[tuple[list[str], Future[Any]]]) -> None:
            distinct = list(dict.fromkeys(text for job, _ in batch for text in job))
            vectors = dict(zip(distinct, encoder.encode(distinct), strict=True))
            for job, result in batch:
                result.set_result(np.array([vectors[text] for text in job]))

        # A run uses several cores. Many at once would be no faster, and would leave the event loop none.
        found: NDArray[np.float32] = self._runs.submit([_opening(text, limit) for text in texts], run)
        return found


# Embedders share what they load, so a process with many memories holds one copy of the weights.
_onnx = functools.cache(OnnxMiniLM)
_torch = functools.lru_cache(maxsize=2)(TorchModel)


def _opening(text: str, limit: int) -> str:
    """The part of a text that the model can reach. Padding makes no tokens, so it doesn't count."""
    if len(text) > limit:
        text = " ".join(text[: limit * 16].split())[:limit]
    return clean(text)


def _canonical(model: str) -> str:
    """One name for a model, however it was spelt: a folder's absolute path, or its full name on the hub."""
    folder = Path(model).expanduser()
    if folder.is_absolute() or model.startswith(".") or (folder / "config.json").is_file():
        return str(folder.resolve())
    name = model if "/" in model else f"sentence-transformers/{model}"
    return next(
        (known for known in (DEFAULT_MODEL, MULTILINGUAL_MODEL) if known.lower() == name.lower()), name
    )
