"""What memory's own LLM calls have cost."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from taskmem._core.storage.schema.base import Stored

Purpose: TypeAlias = Literal["distiller", "check", "pick", "critic", "notes", "condenser"]


@dataclass(frozen=True, kw_only=True)
class StoredCost(Stored):
    """The tokens used by some of memory's own LLM calls with one purpose.

    It holds no text, and never changes.
    """

    label = "cost"

    purpose: Purpose
    calls: int = 1
    input_tokens: int = 0
    output_tokens: int = 0
    estimated: int = 0
    """How many of the calls came without the provider's count of tokens."""
