"""`Policy`, which holds a memory's settings, with its presets and the reading and writing of policy.json."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar, get_args

from taskmem._core.errors import InputError
from taskmem._core.runtime.files import replacing

_FILE_VERSION = 1
_FILE_BYTES = 1_000_000
# Settings that earlier releases wrote to their files. They are ignored there.
_GONE = (
    *("unit", "max_distilled", "next_steps", "shared_steps", "max_lessons", "retire_after"),
    *("trail_weight", "action_weight", "vote_weight", "usefulness_weight", "history_weight"),
)

FORMS = ("lessons", "skills", "tools", "abstractions", "skills_and_abstractions")

PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "agentkb": {
        "retrieve": {"strategy": "semantic", "top_k": 2, "candidates": 10, "plan_steps": 0},
        "manage": {"merge": "off"},
    },
    "lightweight": {
        "store": {"max_items": 5000},
        "retrieve": {"top_k": 2, "plan_steps": 3, "budget": 1000},
        "manage": {"merge": "similar", "max_age_days": 90.0, "every": 200},
    },
    "riva": {"encode": {"form": "skills_and_abstractions"}, "retrieve": {"first_top_k": 4}},
    "cerebra": {"encode": {"form": "tools"}, "retrieve": {"top_k": 2, "plan_steps": 2}},
}


def _number(default: Any, low: float, high: float) -> Any:
    return field(default=default, metadata={"range": (low, high)})


def _choice(*choices: str) -> Any:
    """Declare a setting that takes one of these words. The first is the default."""
    return field(default=choices[0], metadata={"choices": choices})


@dataclass(frozen=True, kw_only=True)
class Encode:
    """The settings for how a critic judges an agent's steps, and how an LLM turns runs into rules."""

    judge: str = _choice("last", "each")
    form: str = _choice(*FORMS)
    guidance: str = ""
    window: int = _number(64_000, 700, 2_000_000)
    critic_timeout: float = _number(60.0, 0.001, 86_400)
    distill_timeout: float = _number(60.0, 0.001, 86_400)


@dataclass(frozen=True, kw_only=True)
class Keep:
    """The settings for which steps may be recalled, and how much is stored."""

    admit: str = _choice("all", "judged", "successful")
    max_items: int | None = _number(None, 0, 1_000_000_000)
    max_message_chars: int = _number(200_000, 200, 20_000_000)


@dataclass(frozen=True, kw_only=True)
class Retrieve:
    """The settings for how a recall searches, and how much advice it returns."""

    strategy: str = _choice("hybrid", "semantic", "keyword", "llm")
    serve: str = _choice("all", "approved")
    top_k: int = _number(3, 0, 100)
    budget: int = _number(2000, 0, 1_000_000)
    candidates: int = _number(40, 1, 300)
    floor: float = _number(0.475, 0, 1)
    keyword_weight: float = _number(0.5, 0, 2)
    plan_steps: int = _number(12, 0, 100)
    first_top_k: int | None = _number(None, 1, 100)
    first_floor: float | None = _number(None, 0, 1)
    first_budget: int | None = _number(None, 0, 1_000_000)
    max_notes: int = _number(8, 0, 100)
    note_floor: float = _number(0.25, 0, 1)
    holdout: float = _number(0.0, 0, 1)
    mask: str = _choice("others", "always", "never")


@dataclass(frozen=True, kw_only=True)
class Manage:
    """The settings for what `maintain` merges as duplicates and deletes as too old, and how often it runs."""

    merge: str = _choice("same", "similar", "off")
    max_age_days: float | None = _number(None, 0, 1_000_000)
    every: int | None = _number(None, 1, 1_000_000_000)


_Part = TypeVar("_Part", Encode, Keep, Retrieve, Manage)


@dataclass(frozen=True, init=False)
class Policy:
    """A memory's settings. Give each part as a dict of changes: `Policy(retrieve={"top_k": 5})`."""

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

    @classmethod
    def preset(cls, name: str) -> Self:
        """Return the ready-made policy with this name: agentkb, lightweight, riva or cerebra."""
        if name not in list(PRESETS):
            raise InputError(f"There is no preset {name!r}. Choose one of {', '.join(PRESETS)}.")
        return cls(**PRESETS[name])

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
        write_json(Path(path).expanduser(), {"version": _FILE_VERSION, **dataclasses.asdict(self)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote. Fields that it leaves out keep their defaults."""
        try:
            with Path(path).expanduser().open("rb") as file:
                data = json.loads(file.read(_FILE_BYTES))
        except RecursionError:
            raise InputError(f"{path} is nested too deeply to be a policy, which has two levels.") from None
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read a policy from {path}: {error}") from error
        return cls._from_data(data, path)

    @classmethod
    def _from_data(cls, data: Any, path: object) -> Self:
        if not isinstance(data, dict) or str(data.pop("version", "")).strip() not in ("1", "1.0"):
            raise InputError(
                f'{path} is not a policy with "version": {_FILE_VERSION}. '
                "If a newer taskmem wrote it, upgrade taskmem."
            )
        for part, settings in data.items():
            if isinstance(settings, dict):
                data[part] = {name: value for name, value in settings.items() if name not in _GONE}
        return cls().replace(**data)

    @classmethod
    def restore(cls, path: str | os.PathLike[str]) -> Self:
        """Put back the policy that this file held before `taskmem evolve` last replaced it, and return it.

        The two policies are swapped, so restoring again undoes the restore.
        """
        previous = sibling(path, "previous")
        if not previous.is_file():
            raise InputError(f"There is nothing to restore: evolution has replaced no policy in {path}.")
        restored = cls.load(previous)
        current = cls.load(path) if Path(path).expanduser().is_file() else cls()
        restored.save(path)
        current.save(previous)
        return restored


def policy_for(given: Policy | str | os.PathLike[str] | None, location: str | None = None) -> Policy:
    """Return the policy for a `Policy`, a preset's name or a path. For None, read the store's policy.json."""
    if isinstance(given, Policy):
        return given
    if given is None:
        own = store_file(location)
        return Policy.load(own) if own and os.path.isfile(own) else Policy()
    if given in PRESETS:
        return Policy.preset(str(given))
    if not os.path.exists(os.path.expanduser(given)):
        raise InputError(f"There is no policy file {given}, and the presets are {', '.join(PRESETS)}.")
    return Policy.load(given)


def store_file(location: str | None) -> Path | None:
    """Return the path of a store's policy.json, or None if the store is not a folder."""
    return Path(location, "policy.json") if location and os.path.isabs(location) else None


def sibling(path: str | os.PathLike[str], role: str) -> Path:
    """Return the path of a file beside a policy file: the role "previous" gives policy.previous.json."""
    file = Path(path).expanduser()
    return file.parent / f"{file.name.removesuffix('.json')}.{role}.json"


def write_json(target: Path, value: Any) -> None:
    try:
        with replacing(target, 0o666) as file:
            file.write(json.dumps(value, indent=2).encode() + b"\n")
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.") from error


def for_turn(policy: Policy, *, first: bool) -> Policy:
    """Return the policy with its `first_*` settings applied if this is a run's `first` request for advice.

    `first_top_k`, `first_floor` and `first_budget`, where set, replace `top_k`, `floor` and `budget`.
    """
    settings = policy.retrieve
    own = {"top_k": settings.first_top_k, "floor": settings.first_floor, "budget": settings.first_budget}
    changes: dict[str, Any] = {name: value for name, value in own.items() if value is not None}
    return policy.replace(retrieve=changes) if first and changes else policy


def _build(name: str, kind: type[_Part], given: _Part | Mapping[str, Any] | None) -> _Part:
    if not isinstance(given, kind | Mapping | None):
        raise InputError(f"Policy's {name} must be a dict of settings, not a {type(given).__name__}.")
    values = dict(given) if isinstance(given, Mapping) else dict(vars(given or kind()))
    fields = {spec.name: spec for spec in dataclasses.fields(kind)}
    for key, value in values.items():
        if key not in fields:
            raise InputError(f"Policy has no {name}.{key}. Its {name} part has: {', '.join(fields)}.")
        if fields[key].type in (int, int | None) and isinstance(value, float) and value.is_integer():
            value = values[key] = int(value)
        if wanted := _fault(fields[key], value):
            raise InputError(f"Policy's {name}.{key} must be {wanted}, not {value!r}.")
    return kind(**values)


def _fault(spec: dataclasses.Field[Any], value: Any) -> str | None:
    """Return what a bad setting should be, such as "a number from 0 to 1", or None if it is valid."""
    if value is None and type(None) in get_args(spec.type):
        return None
    if choices := spec.metadata.get("choices"):
        return None if value in choices else "one of " + ", ".join(choices)
    if spec.type is str:
        return None if isinstance(value, str) else "text"
    low, high = spec.metadata["range"]
    whole = spec.type in (int, int | None)
    number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
    return None if number and low <= value <= high else f"a {'whole ' * whole}number from {low} to {high}"
