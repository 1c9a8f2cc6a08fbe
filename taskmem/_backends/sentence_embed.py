"""Sentence embeddings computed in this process."""

import copy
import ctypes
import functools
import os
import re
import threading
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import numpy as np
from anyio import to_thread
from numpy.typing import NDArray

from taskmem._backends import hub
from taskmem._backends.arguments import check_model
from taskmem._core.errors import InputError, ModelError, missing_extra
from taskmem._core.runtime.log import describe
from taskmem._core.runtime.threads import batches
from taskmem._core.storage.embedding import REFERENCE_MODEL
from taskmem._core.text.strings import check_texts, clean

DEFAULT_MODEL = REFERENCE_MODEL
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

# The commit is fixed because stored vectors must match those made later.
_ONNX_EXPORT = ("Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9")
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
        if revision is not None and not re.fullmatch(r"\w[\w.-]*", str(revision)):
            raise InputError(f"revision must be a commit, a tag or a branch, not {revision!r:.60}.")
        self.model = _canonical(check_model(model, "an embedding model"))
        self.revision = None if revision is None else str(revision)
        self.device = None if device is None else str(device)
        fits_onnx = self.model == DEFAULT_MODEL and self.device in (None, "cpu") and revision is None
        if backend not in ("auto", "onnx" if fits_onnx else "auto", "torch"):
            raise InputError(f"backend must be 'auto', 'torch' or, for {DEFAULT_MODEL} on the CPU, 'onnx'.")
        self.backend = "onnx" if fits_onnx and backend != "torch" else "torch"
        if self.backend == "torch" and not hub.has_local_extra():
            raise missing_extra("local", f"Running {self.model} on torch")
        self._encoder: _OnnxMiniLM | _TorchModel | None = None

    @property
    def _stored_settings(self) -> dict[str, Any]:
        """The model's Hugging Face commit, which a store records in order to load the same weights again.

        It is empty for the default model, where naming a commit would make the store need torch.
        """
        commit = self._encoder and self._encoder.commit
        return {"revision": commit} if commit and (self.revision or self.model != DEFAULT_MODEL) else {}

    async def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return one unit vector for each text. The model reads only the start: 256 tokens by default."""
        check_texts(texts)
        calls = batches(texts, _TEXTS_PER_CALL)
        parts = [await to_thread.run_sync(self._encode, some, abandon_on_cancel=True) for some in calls]
        return np.concatenate(parts) if parts else np.empty((0, 0), np.float32)

    def readable(self, text: str) -> float:
        """Return the share of a text's first tokens that are in the model's vocabulary (1 until loaded)."""
        if self._encoder is None:
            return 1.0
        ids = self._encoder.token_ids(clean(text[:400]))
        return 1 - ids.count(self._encoder.unknown_id) / max(len(ids), 1)

    def _encode(self, texts: Sequence[str]) -> NDArray[np.float32]:
        if self._encoder is None:
            with _LOADING:
                is_onnx = self.backend == "onnx"
                self._encoder = _onnx() if is_onnx else _torch(self.model, self.device, self.revision)
        texts = [_opening(text, self._encoder.max_tokens * _CHARS_PER_TOKEN) for text in texts]
        # One call uses several cores. Many at once would be no faster, and would leave the event loop none.
        with self._encoder.lock:
            return np.asarray(self._encoder.encode(texts), np.float32)


class _OnnxMiniLM:
    """Runs all-MiniLM-L6-v2 on onnxruntime, at full precision."""

    max_tokens, commit = 256, None

    def __init__(self) -> None:
        # Official builds report to Microsoft, and only this switch acts before their first report.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        vocabulary, weights = (hub.fetch(*_ONNX_EXPORT, n) for n in ("tokenizer.json", "onnx/model.onnx"))
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = _threads(), 3
        options.enable_mem_pattern = False  # Plans are kept for each input shape, and ours keep changing.
        # Idle workers would otherwise spin, taking the cores that the agent and the store need next.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._tokenizer = _tokenizer(vocabulary, self.max_tokens)
            self._session = onnxruntime.InferenceSession(str(weights), options, ["CPUExecutionProvider"])
        except Exception as error:  # Both libraries raise direct subclasses of Exception.
            cure = f"Delete {vocabulary.parents[2]} to download it again."
            raise ModelError(f"Cannot read the embedding model ({describe(error)}). {cure}") from error
        if hasattr(os, "register_at_fork"):
            # A forked child lacks the session's threads, and would wait for them for ever as it freed it.
            session = ctypes.py_object(self._session)
            os.register_at_fork(after_in_child=lambda: ctypes.pythonapi.Py_IncRef(session))
        self.unknown_id, self.lock = self._tokenizer.token_to_id("[UNK]"), threading.Lock()

    def encode(self, texts: Sequence[str]) -> Any:
        """Return each text's mean token vector, at unit length. Texts of one length run as a batch."""
        rows, sums = [self._tokenizer.encode(text).ids for text in texts], np.empty((len(texts), 384), "f")
        for length in set(map(len, rows)):
            alike = [place for place, row in enumerate(rows) if len(row) == length]
            # Over 512 tokens a batch is no faster, and onnxruntime keeps the memory of the largest.
            for places in batches(alike, 512 // length):
                ids = np.array([rows[place] for place in places], np.int64)
                feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
                sums[places] = self._session.run(None, feed)[0].sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def token_ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)


class _TorchModel:
    """Runs any model that sentence-transformers can load, on any device."""

    def __init__(self, model: str, device: str | None, revision: str | None) -> None:
        def load(source: str, offline: bool) -> Any:
            from sentence_transformers import SentenceTransformer

            return SentenceTransformer(source, device=device, revision=revision, local_files_only=offline)

        self._model = hub.load(model, load, "modules.json", revision)
        self.commit = hub.commit_of(model, revision)
        self.max_tokens = min(int(self._model.max_seq_length or 512), 32_768)
        # The model's tokenizer changes its own settings on each call, so `token_ids` uses a copy.
        self._tokenizer, self.lock = copy.deepcopy(self._model.tokenizer), threading.Lock()
        self.unknown_id: Any = getattr(self._tokenizer, "unk_token_id", None)

    def encode(self, texts: Sequence[str]) -> Any:
        try:
            return self._model.encode(texts, normalize_embeddings=True, show_progress_bar=False)
        except RuntimeError as error:
            raise ModelError(f"The embedding model failed ({describe(error)}). Try device='cpu'.") from error

    def token_ids(self, text: str) -> list[int]:
        if self.unknown_id is None:  # Such a tokenizer knows every text, and may take other arguments.
            return []
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


# Embedders share what they load, so a process with many memories holds one copy of the weights.
_onnx = functools.cache(_OnnxMiniLM)
_torch = functools.lru_cache(maxsize=2)(_TorchModel)


def _tokenizer(vocabulary: Path, max_tokens: int) -> Any:
    """Load a tokenizer that truncates to `max_tokens` and never pads, with either API of `tokenizers`."""
    library: Any = import_module("tokenizers")
    tokenizer = library.Tokenizer.from_file(str(vocabulary))
    if hasattr(tokenizer, "compile"):
        tokenizer.padding, tokenizer.truncation = None, library.Truncation(max_length=max_tokens)
        return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_tokens)
    return tokenizer


def _threads() -> int:
    """Return OMP_NUM_THREADS if it is set, or else up to four of the cores that this process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (asked.isdecimal() and int(asked)) or min(cores or 1, 4)


def _opening(text: str, limit: int) -> str:
    """Return a text's first `limit` characters, collapsing whitespace first if the text is longer."""
    if len(text) > limit:
        text = " ".join(text[: limit * 16].split())[:limit]
    return clean(text)


def _canonical(model: str) -> str:
    """Return the one name that a store keeps for a model: an absolute path, or its full name on the hub."""
    folder = Path(model).expanduser()
    if folder.is_absolute() or model.startswith(".") or (folder / "config.json").is_file():
        return str(folder.resolve())
    name = model if "/" in model else f"sentence-transformers/{model}"
    return {known.lower(): known for known in (DEFAULT_MODEL, MULTILINGUAL_MODEL)}.get(name.lower(), name)
