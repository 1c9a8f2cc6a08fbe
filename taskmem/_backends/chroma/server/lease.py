"""The right to change a server's tables goes to the client that gets to create a collection of its name."""

import contextlib
import os
import random
import socket
import threading
import time
import uuid

from taskmem._backends.chroma.engine import Collection, Metadata
from taskmem._backends.chroma.server.engine import RemoteEngine
from taskmem._core.errors import StoreError
from taskmem._core.runtime.threads import Abandoned, pause
from taskmem._core.text.strings import printable

LEASE_SECONDS = 15.0


class Lease:
    """It runs out unless renewed, so a holder that died blocks the others only for a while."""

    def __init__(self, engine: RemoteEngine, name: str) -> None:
        self._engine, self._name = engine, name
        self._owner = uuid.uuid4().hex
        self._held: Collection | None = None
        self._renewed, self._thread = 0.0, 0

    def acquire(self, deadline: float) -> None:
        """Wait until `deadline`, a time.monotonic(), at most."""
        wait, self._thread = 0.01, threading.get_ident()
        while True:
            self._renewed = time.monotonic()
            self._held = self._engine.create(self._name, self._label(), None)
            if self._held:
                return
            while holder := self._engine.find(self._name):
                if not isinstance(until := holder.metadata.get("until"), int | float):
                    raise StoreError(
                        f"The collection '{self._name}' is not taskmem's. Choose another collection_name."
                    )
                if until < self._engine.now():
                    self._evict(holder, deadline)
                elif holder.metadata.get("owner") == self._owner:  # An answer or a release was lost.
                    self._held, self._renewed = holder, -LEASE_SECONDS
                    self.renew()
                    return
                elif time.monotonic() > deadline:
                    raise StoreError(
                        f"The store in {self._engine.location} is being written by "
                        f"{printable(str(holder.metadata.get('holder')))}. "
                        "Try again, or raise TASKMEM_TIMEOUT."
                    )
                else:
                    pause(random.uniform(0, wait := min(wait * 1.5, 0.3)))

    def renew(self) -> None:
        """Call before each request. Renewal goes by id, so it fails if the lease has been taken away."""
        is_due = time.monotonic() > self._renewed + LEASE_SECONDS / 3
        if self._held and is_due and self._thread == threading.get_ident():
            asked = time.monotonic()
            self._engine.relabel(self._held.id, self._label())
            holder = self._engine.find(self._name)
            if not holder or holder.id != self._held.id:
                raise StoreError(f"A write to {self._engine.location} stalled and lost its turn. Try again.")
            self._renewed = asked

    def release(self) -> None:
        """Never raises: the work is stored by now, and a lease that is left behind runs out."""
        with contextlib.suppress(StoreError, Abandoned):
            self.renew()
            try:
                self._engine.drop(self._name)
            except StoreError:
                if (holder := self._engine.find(self._name)) and holder.metadata.get("owner") == self._owner:
                    self._engine.drop(self._name)
        self._held = None

    def _evict(self, dead: Collection, deadline: float) -> None:
        """Dropping goes by name. Without a second lease, a late evictor could drop the successor's."""
        right = Lease(self._engine, f"{self._name}.{dead.id[:13]}")
        right.acquire(deadline)
        try:
            if self._engine.find(self._name) == dead:
                self._engine.drop(self._name)
        finally:
            right.release()

    def _label(self) -> Metadata:
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        return {"owner": self._owner, "holder": holder, "until": self._engine.now() + LEASE_SECONDS}
