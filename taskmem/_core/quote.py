"""Rules without an LLM: each step's verdict, quoted with what to do first."""

from collections.abc import Sequence

from taskmem._core.evidence import comment_of, excerpt, long_excerpt, phrase, standing
from taskmem._core.records import Rule, Step


def quote(steps: Sequence[Step], zh: bool) -> list[Rule]:
    """One rule for each step, in the same order and under the step's id."""
    return [
        Rule(
            id=step.id,
            text=_text(step, steps, zh),
            source_ids=(step.id,),
            user=step.user,
            project=step.project,
            created=step.created,
            trials=step.trials,
            wins=step.wins,
        )
        for step in steps
    ]


def _text(step: Step, steps: Sequence[Step], zh: bool) -> str:
    judged = standing(step, steps)
    comment = long_excerpt(comment_of(step), 400)
    situation = phrase("quote_situation", zh, observation=excerpt(step.observation, 160))
    if step.task and step.task != step.observation:
        situation += phrase("quote_task", zh, task=excerpt(step.task, 80))
    name = "corrected" if judged == "wrong" and comment else judged
    text = phrase(f"quote_{name}", zh, situation=situation, action=excerpt(step.action, 200), comment=comment)
    if step.verdict and step.verdict.correctness is None and step.verdict.score is not None:
        text += " " + phrase("score", zh, score=f"{step.verdict.score:g}")
    if step.result and step.tools and judged in ("wrong", "run_failed", "unjudged"):
        text += " " + phrase("quote_result", zh, result=excerpt(step.result, 120))
    return " ".join(text.split())
