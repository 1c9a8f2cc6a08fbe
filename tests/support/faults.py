"""Makes Chroma fail from a chosen write on, as a kill or a full disk does."""

import contextlib
import itertools

import pytest

from taskmem import StoreError
from taskmem._backends.chroma.embedded.engine import LocalEngine
from taskmem._backends.chroma.server.engine import RemoteEngine


@contextlib.contextmanager
def failing(after, *, lands=False):
    """Lets `after` writes through. With `lands`, the first that fails is stored anyway. Yields the failed."""
    count, failed = itertools.count(), []

    def guarded(real):
        def write(engine, *arguments):
            if (number := next(count)) < after:
                return real(engine, *arguments)
            if lands and number == after:
                real(engine, *arguments)
            failed.append(real.__name__)
            raise StoreError("The disk is full.")

        return write

    with pytest.MonkeyPatch.context() as patch:
        for engine, name in itertools.product(
            (LocalEngine, RemoteEngine), ("create", "write", "delete", "relabel", "drop")
        ):
            patch.setattr(engine, name, guarded(getattr(engine, name)))
        yield failed
