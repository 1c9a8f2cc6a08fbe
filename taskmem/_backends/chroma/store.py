"""The store that taskmem ships with."""

import hashlib
import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from taskmem._backends.chroma.embedded.copies import ReadOnlyStore
from taskmem._backends.chroma.embedded.folder import FolderStore
from taskmem._backends.chroma.places import MemoryStore, ServerStore
from taskmem._backends.chroma.rows import DEFAULT_NAME, ChromaStore
from taskmem._backends.chroma.server.address import Address
from taskmem._core.errors import InputError
from taskmem._core.model.protocols import Embedder
from taskmem._core.storage.view import Reader


class ChromaDB:
    """A store in Chroma: in a folder, on a server, or, given neither, in this object's own memory.

    Nothing is opened before first use. Any number of threads and processes may share a folder or a server.

    Args:
        collection_name: Any text. By default "taskmem", or the only store that the folder holds.
        persist_directory: A folder, created if need be.
        embedding: The embedder; by default the one that the store remembers.
        top_k: How many steps a recall uses, instead of the policy's number.
        url: A Chroma server. Its query may give `token`, `tenant`, `database`, `collection` and `timeout`.
        headers: Sent with every request to the server.
        token: The server's access token; by default TASKMEM_STORE_TOKEN, or for Chroma Cloud CHROMA_API_KEY.
        tenant: The server's tenant; by default the token's.
        database: The server's database, which must exist; by default the token's.
        timeout: Seconds to wait for another process or for an answer; by default TASKMEM_TIMEOUT, or 30.
        verify: A file of certificate authorities to trust. False turns TLS checks off.
    """

    def __init__(
        self,
        collection_name: str | None = None,
        persist_directory: str | os.PathLike[str] | None = None,
        embedding: Embedder | None = None,
        top_k: int | None = None,
        *,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        token: str | None = None,
        tenant: str | None = None,
        database: str | None = None,
        timeout: float | None = None,
        verify: bool | str | os.PathLike[str] = True,
    ) -> None:
        if top_k is not None and (isinstance(top_k, bool) or not isinstance(top_k, int) or top_k < 1):
            raise InputError(f"top_k must be a positive whole number, not {top_k!r:.60}.")
        if url is not None and persist_directory is not None:
            raise InputError("Give a store either persist_directory or url, not both.")
        if url is None and (headers or token or tenant or database):
            raise InputError("headers, token, tenant and database are for a server. Give its url too.")
        self.embedding, self.top_k = embedding, top_k
        self._store: ChromaStore
        if url is not None:
            trust = verify if isinstance(verify, bool) else os.fspath(verify)
            address = Address(url, headers or {}, trust, token=token, tenant=tenant, database=database)
            name = _name(address.options.get("collection") if collection_name is None else collection_name)
            seconds = read_timeout(address.options.get("timeout") if timeout is None else timeout)
            self.location, self._store = address.url, ServerStore(address, name or DEFAULT_NAME, seconds)
        elif persist_directory is not None:
            path = resolve_folder(persist_directory)
            self.location = str(path)
            self._store = FolderStore(path, _name(collection_name), read_timeout(timeout))
        else:
            _name(collection_name)
            self.location, self._store = "memory", MemoryStore()
        self._reader = Reader(self._store)

    def _reader_for(self, read_only: bool) -> Reader:
        if read_only and isinstance(self._store, FolderStore):
            return Reader(ReadOnlyStore(self._store))
        return self._reader

    def __repr__(self) -> str:
        return f"<ChromaDB in {self.location}>"

    async def reindex(
        self, embedding: Embedder | None = None, *, progress: Callable[[int, int], object] | None = None
    ) -> int:
        """Embed every step and note again, with the store's embedder or a new one, and return their number.

        The store switches to the result all at once, so stopping this loses nothing. `progress` is told
        how many records are done, and of how many.
        """
        from taskmem._backends.choose import embedder_for
        from taskmem._backends.chroma.old_store import migrate
        from taskmem._core.storage.database import Database
        from taskmem._core.upkeep.reindex import Converting, reindex

        db = Database(self._reader, Converting(embedding or self.embedding, embedder_for), migrate)
        count = await reindex(db, progress)
        self.embedding = embedding or self.embedding
        return count

    def close(self) -> None:
        """Let go of files and connections. Later use opens them again."""
        self._store.close()


def resolve_folder(folder: str | os.PathLike[str]) -> Path:
    """Return a folder's absolute path, with `~` expanded and symbolic links followed."""
    try:
        text = os.fspath(folder)
        if not text.strip() or "://" in text:
            raise ValueError("a server goes in url=" if text.strip() else "it is empty")
        text.encode()
        return Path(text).expanduser().resolve()
    except (TypeError, ValueError, OSError, RuntimeError) as error:
        raise InputError(f"The store's folder is not a usable path: {error}.") from error


def read_timeout(given: float | str | None) -> float:
    value = os.environ.get("TASKMEM_TIMEOUT") or 30 if given is None else given
    with suppress(TypeError, ValueError):
        if 0 < (seconds := float(value)) < math.inf:
            return seconds
    raise InputError(f"The store's timeout must be a positive number of seconds, not {value!r:.60}.")


def _name(given: str | None) -> str | None:
    """Return the Chroma collection name for `given` or TASKMEM_COLLECTION, or None if neither is set.

    A name that Chroma would refuse is replaced by its letters and digits plus a hash.
    """
    name = os.environ.get("TASKMEM_COLLECTION") or None if given is None else given
    if name is not None and (not isinstance(name, str) or not name.strip()):
        raise InputError(f"collection_name must be text that is not empty, not {name!r:.60}.")
    if name is None or re.fullmatch(
        r"(?=.{3,100}$)(?![\d.]+$)[A-Za-z0-9](\.?[\w-])*(?<![_-])", name, re.ASCII
    ):
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:16]
    return "-".join([*re.findall(r"[A-Za-z0-9]+", name[:40]), digest])
