"""Finds Hugging Face models on disk, and downloads only those that are not there."""

import os
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from taskmem._core.errors import ModelError
from taskmem._core.runtime.log import describe


def has_local_extra() -> bool:
    """Whether the packages of `taskmem[local]`, such as torch, are installed. They are not imported."""
    return all(find_spec(name) for name in ("sentence_transformers", "transformers", "torch"))


def fetch(repository: str, revision: str, name: str) -> Path:
    """Return the path of a repository's file at a commit, downloading the file if it is not in the cache."""
    if (cached := _folder(repository) / "snapshots" / revision / name).is_file():
        return cached
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # The hub client lets its HTTP library's own errors through.
        raise _unavailable(repository, error) from error


def load(
    model: str, loader: Callable[[str, bool], Any], needed: str = "config.json", revision: str | None = None
) -> Any:
    """Load a Hugging Face model by calling `loader(source, offline)`, from disk if possible.

    The cached model is used only if the file `needed` is cached too, or is known not to exist on the hub.
    Another library may have skipped that file, and without it the model silently gives different results.
    """
    cache, commit = _folder(model), commit_of(model, revision)
    try:
        if Path(model).expanduser().is_dir():
            return loader(str(Path(model).expanduser()), True)
        if commit and any((cache / part / commit / needed).exists() for part in ("snapshots", ".no_exist")):
            with suppress(OSError, ValueError, TypeError):  # An interrupted download lacks other files.
                return loader(str(cache / "snapshots" / commit), True)
        return loader(model, False)
    except Exception as error:  # The errors of torch, transformers and safetensors have no common base.
        raise _unavailable(model, error) from error


def commit_of(repository: str, revision: str | None) -> str | None:
    """Return the commit that a branch or a tag stood for when it was downloaded, or else `revision`."""
    named = _folder(repository) / "refs" / (revision or "main")
    return named.read_text().strip() if named.is_file() else revision


def _folder(repository: str) -> Path:
    env = os.environ.get
    home = env("HF_HOME") or Path(env("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(cache)).expanduser() / f"models--{repository.replace('/', '--')}"


def _unavailable(model: str, error: Exception) -> ModelError:
    return ModelError(
        f"Cannot load the model {model} ({describe(error)}). Check its name and device. "
        "Its first use needs the network, or a copy in the Hugging Face cache (HF_HOME)."
    )
