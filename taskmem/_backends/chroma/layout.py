"""The Chroma collections of a store: the one with its name holds the rows, and `NAME.index.*` the index."""

import hashlib
import re
import uuid
from collections.abc import Sequence

from taskmem._backends.chroma.engine import Collection, Engine, replay_log
from taskmem._core.errors import StoreError
from taskmem._core.storage.schema import FORMAT

DEFAULT_NAME = "taskmem"
LABEL = {"taskmem": FORMAT, "generation": 0}
"""The metadata of the rows' collection. With `generation`, earlier releases can tell that it is too new."""

# Every write rereads the log since the last flush, and a flush costs as much as the collection is large.
_FLUSH = {"space": "ip", "sync_threshold": 128}
_SEARCHED_INDEX = {**_FLUSH, "max_neighbors": 24, "ef_construction": 100, "ef_search": 600}
_UNUSED_INDEX = {**_FLUSH, "max_neighbors": 4, "ef_construction": 4}


def chroma_name(name: str) -> str:
    """`name` itself if Chroma takes it with our suffixes, else a stand-in that is always the same."""
    if re.fullmatch(r"(?=.{3,100}$)(?![\d.]+$)[A-Za-z0-9](\.?[\w-])*(?<![_-])", name, re.ASCII):
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:16]
    return "-".join([*re.findall(r"[A-Za-z0-9]+", name[:40]), digest])


def is_store(collection: Collection) -> bool:
    return "taskmem" in collection.metadata and "generation" in collection.metadata


def default_name(collections: Sequence[Collection], location: str) -> str:
    """The store that a folder's path alone stands for."""
    names = sorted(collection.name for collection in collections if is_store(collection))
    if not names or DEFAULT_NAME in names:
        return DEFAULT_NAME
    if len(names) > 1:
        raise StoreError(
            f"{location} holds several stores: {', '.join(names)}. "
            "Choose one with ChromaDB(collection_name=...) or TASKMEM_COLLECTION."
        )
    return names[0]


class Layout:
    """Finds a store's collections, refuses those that are not its own, and creates them on first write."""

    def __init__(self, engine: Engine, name: str) -> None:
        self.engine, self.name = engine, name
        self._found: dict[str, Collection] = {}
        self._opening, self.writes = uuid.uuid4().hex, 0
        self.root = self.find("")
        """The collection of the rows, if it existed when it was last looked for."""

    @property
    def edition(self) -> tuple[str, int]:
        """Changes with each write through this object, and differs from that of any other."""
        return self._opening, self.writes

    def find(self, suffix: str) -> Collection | None:
        """The collection `NAME.suffix`, or `NAME` itself for no suffix."""
        name = f"{self.name}.{suffix}" if suffix else self.name
        if name not in self._found and (found := self.engine.find(name)):
            self._vet(found, is_root=not suffix)
            self._found[name] = found
        if not suffix:
            self.root = self._found.get(name)
        return self._found.get(name)

    def make(self, suffix: str) -> Collection:
        if found := self.find(suffix):
            return found
        name = f"{self.name}.{suffix}" if suffix else self.name
        self.engine.create(
            name, *(({"taskmem": FORMAT}, _SEARCHED_INDEX) if suffix else (LABEL, _UNUSED_INDEX))
        )
        # A repeated request may have made it, or another writer, or a stranger.
        if not (made := self.find(suffix)):
            raise self._foreign(name)
        # While the log is empty: indexing records twice cuts some of them out of Chroma's graph.
        replay_log(self.engine, made.id)
        return made

    def drop(self, suffix: str) -> None:
        if found := self.find(suffix):
            self.engine.drop(found.name)
            self._found.pop(found.name, None)

    def look_again(self) -> None:
        """Forget the collections, after one has been relabelled."""
        self._found.clear()
        self.find("")

    def _vet(self, found: Collection, *, is_root: bool) -> None:
        version = found.metadata.get("taskmem")
        if isinstance(version, int) and version > FORMAT:
            raise StoreError(
                f"The store in {self.engine.location} has format {version}, newer than this taskmem's "
                f"({FORMAT}). It was left untouched. Upgrade taskmem to open it."
            )
        if not isinstance(version, int) or is_store(found) != is_root:
            raise self._foreign(found.name)

    def _foreign(self, name: str) -> StoreError:
        return StoreError(
            f"The collection '{name}' in {self.engine.location} was written by something other than this "
            "store, and was left untouched. Choose another collection_name or another folder."
        )
