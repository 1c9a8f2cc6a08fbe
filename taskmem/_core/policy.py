"""The tunables of a memory, in four frozen parts."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from taskmem._core.errors import InputError

_FILE_VERSION = 1


def _number(default: Any, low: float, high: float) -> Any:
    return field(default=default, metadata={"range": (low, high)})


def _choice(*choices: str) -> Any:
    """One of several words; the first is the default."""
    return field(default=choices[0], metadata={"choices": choices})


@dataclass(frozen=True, kw_only=True)
class Encode:
    """How steps are judged and distilled."""

    judge: str = _choice("last", "each")
    form: str = _choice("lessons", "skills", "tools", "abstractions")
    critic_timeout: float = _number(60.0, 0.001, 86_400)
    distill_timeout: float = _number(60.0, 0.001, 86_400)


@dataclass(frozen=True, kw_only=True)
class Keep:
    """What is admitted and kept."""

    max_message_chars: int = _number(200_000, 200, 20_000_000)


@dataclass(frozen=True, kw_only=True)
class Retrieve:
    """What is recalled, and how much of it."""

    top_k: int = _number(3, 1, 100)
    budget: int = _number(800, 0, 1_000_000)
    candidates: int = _number(40, 1, 300)
    floor: float = _number(0.47, 0, 1)
    keyword_weight: float = _number(0.5, 0, 2)
    trail_weight: float = _number(0.1, 0, 1)
    action_weight: float = _number(0.4, 0, 2)
    vote_weight: float = _number(1.0, 0, 2)
    usefulness_weight: float = _number(0.1, 0, 1)
    max_notes: int = _number(8, 0, 100)
    note_floor: float = _number(0.3, 0, 1)
    holdout: float = _number(0.0, 0, 1)


@dataclass(frozen=True, kw_only=True)
class Manage:
    """What is retired, and what `maintain` merges and forgets."""

    retire_after: int = _number(8, 1, 1_000_000)


_Part = TypeVar("_Part", Encode, Keep, Retrieve, Manage)


@dataclass(frozen=True, init=False)
class Policy:
    """The tunables. Give each part as a dict of changes: `Policy(retrieve={"top_k": 5})`."""

    encode: Encode
    store: Keep
    retrieve: Retrieve
    manage: Manage

    def __init__(
        self,
        *,
        encode: Encode | Mapping[str, Any] | None = None,
        store: Keep | Mapping[str, Any] | None = None,
        retrieve: Retrieve | Mapping[str, Any] | None = None,
        manage: Manage | Mapping[str, Any] | None = None,
    ) -> None:
        object.__setattr__(self, "encode", _build("encode", Encode, encode))
        object.__setattr__(self, "store", _build("store", Keep, store))
        object.__setattr__(self, "retrieve", _build("retrieve", Retrieve, retrieve))
        object.__setattr__(self, "manage", _build("manage", Manage, manage))

    def replace(self, **parts: Mapping[str, Any]) -> Self:
        """A copy with some fields changed: `policy.replace(retrieve={"floor": 0.5})`."""
        merged = dataclasses.asdict(self)
        for name, changes in parts.items():
            if name not in merged or not isinstance(changes, Mapping):
                raise InputError(f"A policy has the parts {', '.join(merged)}, each a dict; not {name!r}.")
            merged[name].update(changes)
        return type(self)(**merged)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy as versioned JSON, replacing the file in one step."""
        target = Path(path).expanduser()
        draft = target.with_name(f"{target.name}.{os.getpid()}.tmp")
        text = json.dumps({"version": _FILE_VERSION, **dataclasses.asdict(self)}, indent=2)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(text + "\n", encoding="utf-8")
            draft.replace(target)
        except OSError as error:
            raise InputError(f"Cannot write the policy to {path}: {error.strerror}.") from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote. Fields that it leaves out keep their defaults."""
        try:
            data = json.loads(Path(path).expanduser().read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read a policy from {path}: {error}") from error
        if not isinstance(data, dict) or data.pop("version", None) != _FILE_VERSION:
            raise InputError(
                f'{path} is not a policy with "version": {_FILE_VERSION}. '
                "If a newer taskmem wrote it, upgrade taskmem."
            )
        return cls().replace(**data)


def _build(name: str, kind: type[_Part], given: _Part | Mapping[str, Any] | None) -> _Part:
    if not isinstance(given, kind | Mapping | None):
        raise InputError(f"Policy's {name} must be a dict of settings, not a {type(given).__name__}.")
    values = dataclasses.asdict(given) if isinstance(given, kind) else dict(given or {})
    fields = {spec.name: spec for spec in dataclasses.fields(kind)}
    for key, value in values.items():
        if key not in fields:
            raise InputError(f"Policy has no {name}.{key}. Its {name} part has: {', '.join(fields)}.")
        if wanted := _fault(fields[key], value):
            raise InputError(f"Policy's {name}.{key} must be {wanted}, not {value!r}.")
    return kind(**values)


def _fault(spec: dataclasses.Field[Any], value: Any) -> str | None:
    """What the value should have been, or None if it is fine."""
    if value is None and spec.default is None:
        return None
    if choices := spec.metadata.get("choices"):
        return None if value in choices else "one of " + ", ".join(choices)
    if "range" not in spec.metadata:
        return None if isinstance(value, bool) else "True or False"
    low, high = spec.metadata["range"]
    whole = spec.type in (int, int | None)
    number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
    return None if number and low <= value <= high else f"a {'whole ' * whole}number from {low} to {high}"
