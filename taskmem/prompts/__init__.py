"""The prompts, as English and Chinese text files."""

import functools
from importlib import resources
from string import Template

__all__ = ["TASK_SUMMARY_PROMPT_EN", "TASK_SUMMARY_PROMPT_ZH"]


@functools.cache
def _read(name: str, language: str) -> str:
    return (resources.files(__name__) / language / f"{name}.txt").read_text(encoding="utf-8").strip()


def _fill(name: str, zh: bool = False, /, **values: object) -> str:
    """A prompt with its `$variables` filled in. A missing one is an error."""
    return Template(_read(name, "zh" if zh else "en")).substitute(values)


TASK_SUMMARY_PROMPT_EN = _read("summary", "en")
"""The default guidance for the distiller."""

TASK_SUMMARY_PROMPT_ZH = _read("summary", "zh")
"""The default guidance for the distiller with `zh_mode`."""
