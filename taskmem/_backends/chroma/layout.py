"""The Chroma collections of a store: `NAME` holds its rows, and `NAME.index.*` its vectors."""

import uuid

from taskmem._backends.chroma.engine import Collection, Engine
from taskmem._core.errors import StoreError
from taskmem._core.storage.schema import FORMAT

DEFAULT_NAME = "taskmem"
LABEL = {"taskmem": FORMAT, "generation": 0}
"""The metadata of the rows' collection. Earlier releases need `generation` to report a newer format."""

# Every write rereads the log since the last flush, and a flush costs as much as the collection is large.
_FLUSH = {"space": "ip", "sync_threshold": 128}
_SEARCHED_INDEX = {**_FLUSH, "max_neighbors": 24, "ef_construction": 100, "ef_search": 600}
_UNUSED_INDEX = {**_FLUSH, "max_neighbors": 4, "ef_construction": 4}


def is_store(collection: Collection) -> bool:
    """Whether this is the main collection of a store, in any format."""
    return "taskmem" in collection.metadata and "generation" in collection.metadata


class Layout:
    """Finds and creates a store's collections. A collection that taskmem did not write raises StoreError.

    The methods take the `suffix` of the collection `NAME.suffix`, or "" for `NAME` itself.
    """

    def __init__(self, engine: Engine, name: str) -> None:
        self.engine, self.name = engine, name
        self.edition = uuid.uuid4().int
        """Goes up with each write through this object. No two Layouts start at the same number."""
        self._found: dict[str, Collection] = {}
        self.find("")

    @property
    def root(self) -> Collection | None:
        """The collection of the rows, if it existed when it was last looked for."""
        return self._found.get("")

    def find(self, suffix: str, *, afresh: bool = False) -> Collection | None:
        if (afresh or suffix not in self._found) and (found := self.engine.find(self._named(suffix))):
            version = found.metadata.get("taskmem")
            if isinstance(version, int) and version > FORMAT:
                raise StoreError(
                    f"The store in {self.engine.location} has format {version}, newer than this taskmem's "
                    f"({FORMAT}). It was left untouched. Upgrade taskmem to open it."
                )
            if not isinstance(version, int) or is_store(found) == bool(suffix):
                raise StoreError(
                    f"The collection '{found.name}' in {self.engine.location} was written by something other "
                    "than this store, and was left untouched. Choose another collection_name or folder."
                )
            self._found[suffix] = found
        return self._found.get(suffix)

    def make(self, suffix: str) -> Collection:
        """Return a collection, creating it if need be."""
        if found := self.find(suffix):
            return found
        metadata, hnsw = ({"taskmem": FORMAT}, _SEARCHED_INDEX) if suffix else (LABEL, _UNUSED_INDEX)
        self.engine.create(self._named(suffix), metadata, hnsw)
        # It is looked up again, since another client may have been faster.
        if not (made := self.find(suffix)):
            raise StoreError(f"The collection '{self._named(suffix)}' was dropped as it was made. Try again.")
        self.engine.load(made.id)
        return made

    def drop(self, suffix: str) -> None:
        if found := self.find(suffix):
            self.engine.drop(found.name)
            self._found.pop(suffix, None)

    def _named(self, suffix: str) -> str:
        return f"{self.name}.{suffix}" if suffix else self.name
