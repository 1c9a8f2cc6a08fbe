"""Which Chroma collections make up a store.

The collection with the store's own name holds the ledger. Its metadata, the label, holds the manifest, the
journal's first round, an edition that grows with each change to the tables, and a generation. The searched
tables are named after the generation, so one change of the label switches to a new index.
"""

import hashlib
import json
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from taskmem._backends.chroma.engine import Collection, Engine, Metadata, replay_log
from taskmem._core.errors import StoreError
from taskmem._core.storage.rows import SEARCHED, Table

Shelf: TypeAlias = Table | Literal["parts", "journal"]
"""What a collection holds."""
DEFAULT_NAME = "taskmem"
VERSION = 1
ROUNDS_A_COLLECTION = 64
"""Chroma's index keeps every deleted record, so the journal moves on to a new collection now and then."""

# Every write rereads the log since the last flush, and a flush costs as much as the collection is large.
_FLUSH = {"space": "ip", "sync_threshold": 128}
_SEARCHED_INDEX = {**_FLUSH, "max_neighbors": 24, "ef_construction": 100, "ef_search": 600}
_UNUSED_INDEX = {**_FLUSH, "max_neighbors": 4, "ef_construction": 4}
_VALUE = 250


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
        self._engine, self.name = engine, name
        self._found: dict[str, Collection | None] = {}
        self.manifest: Mapping[str, Any] = {}
        self.generation = self.round = self.edition = 0
        self.time = 0.0
        self._next_edition: int | None = None
        if root := self.root:
            try:
                label = root.metadata
                self.generation, self.round = int(label["generation"]), int(label.get("round", 0))
                self.edition, self.time = int(label.get("edition", 0)), float(label.get("time", 0))
                self.manifest = json.loads("".join(label[f"m{n}"] for n in range(label["m"])))
            except (KeyError, ValueError, TypeError):
                raise self._foreign(name) from None

    @property
    def root(self) -> Collection | None:
        return self.find("ledger")

    def find(self, shelf: Shelf, number: int | None = None, *, again: bool = False) -> Collection | None:
        """`number` is a generation, or for the journal a round. With `again`, absence is not trusted."""
        name = self._name(shelf, number)
        if name not in self._found or (again and not self._found[name]):
            found = self._engine.find(name) if shelf == "ledger" or self.root else None
            if found:
                self._vet(found, root=shelf == "ledger")
            self._found[name] = found
        return self._found[name]

    def existing(self) -> list[Collection]:
        shelves: tuple[Shelf, ...] = ("ledger", *SEARCHED, "parts")
        rounds = range(max(self.round - 1, 0), self.round + 2)
        every = [*map(self.find, shelves), *(self.find("journal", number) for number in rounds)]
        return list({found.id: found for found in every if found}.values())

    def make(self, shelf: Shelf, number: int | None = None) -> Collection:
        if found := self.find(shelf, number):
            return found
        if shelf != "ledger":
            self.make("ledger")
        name = self._name(shelf, number)
        label = self._label() if shelf == "ledger" else {"taskmem": VERSION}
        made = self._engine.create(name, label, _SEARCHED_INDEX if shelf in SEARCHED else _UNUSED_INDEX)
        self._found = {name: made} if shelf == "ledger" else {**self._found, name: made}
        # A repeated request may have made it, or another writer, or a stranger.
        if not (made := self.find(shelf, number, again=True)):
            raise self._foreign(name)
        # While the log is empty: indexing records twice cuts some of them out of Chroma's graph.
        replay_log(self._engine, made.id)
        return made

    def drop(self, shelves: Iterable[Shelf], number: int) -> None:
        for shelf in shelves:
            if found := self.find(shelf, number):
                self._engine.drop(found.name)
                self._found[found.name] = None

    def drop_old_journal(self) -> None:
        if self.round > ROUNDS_A_COLLECTION:
            self.drop(["journal"], self.round - 1 - ROUNDS_A_COLLECTION)

    def revise(self) -> int:
        """Call before changing a table. Returns the edition that `publish` will announce."""
        # By the clock, so that a store restored from a backup does not count the same numbers again.
        self._next_edition = self._next_edition or max(self.edition + 1, int(time.time() * 1000))
        return self._next_edition

    def publish(self) -> None:
        """Let other processes know if the tables have changed."""
        if self._next_edition:
            self.commit()

    def commit(self, manifest: Mapping[str, Any] | None = None) -> None:
        """Write the label as the attributes now have it, in one write."""
        root = self.make("ledger")
        self.manifest = self.manifest if manifest is None else json.loads(json.dumps(dict(manifest)))
        self.edition, self._next_edition = self._next_edition or self.edition, None
        self._engine.keep_turn()
        self._engine.relabel(root.id, self._label())
        self._found[root.name] = root._replace(metadata=self._label())

    def _label(self) -> Metadata:
        text = json.dumps(self.manifest)
        values = {f"m{n}": text[at : at + _VALUE] for n, at in enumerate(range(0, len(text), _VALUE))}
        state = {"round": self.round, "edition": self.edition, "time": repr(self.time)}
        return {"taskmem": VERSION, "generation": self.generation, **state, "m": len(values), **values}

    def _vet(self, found: Collection, *, root: bool) -> None:
        version = found.metadata.get("taskmem")
        if isinstance(version, int) and version > VERSION:
            raise StoreError(
                f"The store in {self._engine.location} has format {version}, newer than this taskmem's "
                f"({VERSION}). It was left untouched. Upgrade taskmem to open it."
            )
        if not isinstance(version, int) or is_store(found) != root:
            raise self._foreign(found.name)

    def _name(self, shelf: Shelf, number: int | None) -> str:
        if shelf == "journal":
            return f"{self.name}.journal.{(number or 0) // ROUNDS_A_COLLECTION}"
        if shelf in SEARCHED:
            return f"{self.name}.{shelf}.{self.generation if number is None else number}"
        return self.name if shelf == "ledger" else f"{self.name}.{shelf}"

    def _foreign(self, name: str) -> StoreError:
        return StoreError(
            f"The collection '{name}' in {self._engine.location} was written by something other than this "
            "store, and was left untouched. Choose another collection_name or another folder."
        )
