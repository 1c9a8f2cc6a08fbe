"""The store that taskmem ships with."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from taskmem._backends.chroma.layout import DEFAULT_NAME, chroma_name
from taskmem._backends.chroma.places import InFolder, InMemory, OnServer, Place
from taskmem._backends.chroma.rows import ChromaStore
from taskmem._backends.chroma.server.address import read_address
from taskmem._core.errors import InputError
from taskmem._core.model.protocols import Embedder
from taskmem._core.storage.reader import Reader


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
        token: The server's access token; by default TASKMEM_STORE_TOKEN.
        tenant: The server's tenant.
        database: The server's database, which must exist.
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
        place: Place
        if url is not None:
            trust = verify if isinstance(verify, bool) else os.fspath(verify)
            address = read_address(url, headers, token, tenant, database, trust)
            name = _name(address.collection if collection_name is None else collection_name) or DEFAULT_NAME
            self.location = address.url
            place = OnServer(address, name, read_timeout(address.timeout if timeout is None else timeout))
        elif persist_directory is not None:
            path = resolve_folder(persist_directory)
            self.location = str(path)
            place = InFolder(path, _name(collection_name), read_timeout(timeout))
        else:
            _name(collection_name)
            self.location = "memory"
            place = InMemory()
        self._store = ChromaStore(place)
        self._reader = Reader(self._store)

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
    """The one path for all the spellings of a folder."""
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
    try:
        if 0 < (seconds := float(value)) < math.inf:
            return seconds
    except (TypeError, ValueError):
        pass
    raise InputError(f"The store's timeout must be a positive number of seconds, not {value!r:.60}.")


def _name(given: str | None) -> str | None:
    name = os.environ.get("TASKMEM_COLLECTION") or None if given is None else given
    if name is not None and (not isinstance(name, str) or not name.strip()):
        raise InputError(f"collection_name must be text that is not empty, not {name!r:.60}.")
    return name and chroma_name(name)
