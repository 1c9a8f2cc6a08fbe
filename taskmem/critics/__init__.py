"""Ready-made critics. Each function here returns a critic to give to `TaskMem(eval_func=...)`."""

from taskmem.critics._checks import combine, expected_answer, repeated_calls, tool_errors
from taskmem.critics._judge import llm_judge

__all__ = ["combine", "expected_answer", "llm_judge", "repeated_calls", "tool_errors"]
