"""What the library raises and warns with."""


class TaskMemError(Exception):
    """The root of every error that taskmem raises."""


class InputError(TaskMemError, ValueError):
    """An argument, a file or a setting cannot be used. Nothing was stored."""


class ContextError(InputError):
    """The messages that a condenser must keep whole do not fit its limit."""


class NotFoundError(TaskMemError, LookupError):
    """No record or episode that this view may use has the given id."""


class StoreError(TaskMemError):
    """The store cannot be opened, read or written."""


class ReadOnlyError(StoreError):
    """A memory that was opened read-only was asked to write."""


class RemovedError(TaskMemError):
    """An integration's write was dropped, because its run was forgotten or its user erased after the request
    began.
    """


class ModelError(TaskMemError):
    """An embedder or a chat model cannot be loaded or gave no usable answer."""


class TaskMemWarning(UserWarning):
    """Memory carried on with less than it should have, such as a step left unjudged."""


def missing_extra(extra: str, feature: str) -> InputError:
    """The error for a feature whose optional packages are not installed."""
    return InputError(
        f"{feature} needs the '{extra}' extra. In the taskmem checkout, run: pip install \".[{extra}]\""
    )
