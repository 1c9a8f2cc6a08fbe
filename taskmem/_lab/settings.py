"""The settings that a search may change, and the values that it may give them."""

from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

from taskmem._core.model.policy import Policy

# What deletes is not here, since a small trial cannot show what that costs in a large store.
# Nor is a lower floor: no fitness here rewards keeping silent about other subjects.
VALUES: dict[str, tuple[Any, ...]] = {
    "encode.form": ("lessons", "skills", "tools", "abstractions", "skills_and_abstractions"),
    "encode.window": (8000, 16_000, 32_000, 64_000),
    "store.admit": ("successful", "judged", "all"),
    "retrieve.strategy": ("hybrid", "semantic", "keyword", "llm"),
    "retrieve.top_k": (1, 2, 3, 4, 6),
    "retrieve.first_top_k": (1, 4, 8, None),
    "retrieve.budget": (800, 1200, 2000, 3000),
    "retrieve.floor": (0.475, 0.53, 0.6),
    "retrieve.candidates": (10, 20, 40, 100),
    "retrieve.keyword_weight": (0.0, 0.25, 0.5, 1.0),
    "retrieve.plan_steps": (0, 3, 6, 12, 24),
}
NEED_AN_LLM = frozenset({"encode.form", "encode.window", "retrieve.strategy=llm"})


def choices(fixed: Collection[str]) -> dict[str, list[Any]]:
    """`VALUES` without what `fixed` names: a whole setting, or one value as "setting=value"."""
    free = (name for name in VALUES if name not in fixed)
    return {name: [value for value in VALUES[name] if f"{name}={value}" not in fixed] for name in free}


def settings_of(policy: Policy) -> dict[str, Any]:
    """Each setting by its dotted name."""
    return {f"{part}.{name}": value for part, own in asdict(policy).items() for name, value in own.items()}


def with_values(policy: Policy, values: Mapping[str, Any]) -> Policy:
    parts: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        part, field = name.split(".")
        parts.setdefault(part, {})[field] = value
    return policy.replace(**parts)


def changes(old: Policy, new: Policy) -> dict[str, tuple[Any, Any]]:
    """Every setting that differs, with its old and its new value."""
    before = settings_of(old)
    return {name: (before[name], now) for name, now in settings_of(new).items() if now != before[name]}
