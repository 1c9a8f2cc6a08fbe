"""Words an example from a run as a quote, which is one item of the block."""

from taskmem._core.advice.wording import score_of, shown_action, shown_comment
from taskmem._core.model.records import Rule
from taskmem._core.model.verdict import succeeded
from taskmem._core.storage.examples import Example, action_of
from taskmem._core.storage.public import tools_of
from taskmem._core.text.phrases import excerpt, long_excerpt, phrase

_QUOTATION_MARKS = str.maketrans('"“”＂', "''''")
_FAILED_CHARS = 200
_LINE_CHARS = 160
# A reply within a run is clipped, while a call is shown whole.
_TALK_CHARS = 300
# A longer run is mostly the exploring that its own task needed, which is no advice for another.
_RUN_CHARS = {"won": 1500, "lost": 600}


def quote(example: Example, zh: bool, room: int = 2000, most_steps: int = 12) -> Rule | None:
    """Return the quote as a `Rule` with its step's id, or None if there is nothing that may be shown.

    A correction, or an action that worked, gets up to `room` characters, and a run shows `most_steps` steps.
    """
    situation, comment = _situation(example, zh), shown_comment(example.comment, room)
    if example.kind == "repair":
        parts = _repair(example, situation, comment, zh, room)
    elif example.is_run:
        parts = _run(example, situation, comment, zh, min(room, _RUN_CHARS[example.kind]), most_steps)
    else:
        parts = _judged(example, situation, comment, zh, room)
    if not parts:
        return None
    if example.record[1]:
        parts.append(phrase("quote_record", zh, won=example.record[0], runs=example.record[1]))
    elif example.alike > 1:
        parts.append(phrase("from_runs", zh, runs=example.alike))
    step = example.step
    return Rule(
        id=step.id,
        text=" ".join(filter(None, parts)).replace(" \n", "\n").strip(),
        source_ids=tuple(dict.fromkeys(each.id for each in (step, *example.shown))),
        user=step.scope.user,
        project=step.scope.project,
        created=step.created,
    )


def _judged(example: Example, situation: str, comment: str, zh: bool, room: int) -> list[str]:
    step = example.shown[0]
    if not action_of(step):  # The reply was written for someone else.
        return [phrase("quote_said", zh, situation=situation, comment=comment)] if comment else []
    name: str = "corrected" if example.kind == "wrong" and comment else example.kind
    action = shown_action(step)
    if example.kind != "right" or len(action) > room:
        name = "too_long" if example.kind == "right" else name
        action = excerpt(action_of(step), min(_FAILED_CHARS, room))
    parts = [phrase(f"quote_{name}", zh, situation=situation, action=action, comment=comment)]
    if comment and example.kind == "right":
        parts.append(phrase("quote_comment", zh, comment=comment))
    parts.append(score_of(example.verdict, zh))
    ending = step.outcomes.get(example.episode.episode_id)
    if ending and ending.comment and ending.comment != example.comment and succeeded(ending) is False:
        parts.append(phrase("hindsight", zh, text=long_excerpt(ending.comment, 2 * _FAILED_CHARS)))
    return parts


def _repair(example: Example, situation: str, comment: str, zh: bool, room: int) -> list[str]:
    failed, fixed = excerpt(action_of(example.shown[0]), _FAILED_CHARS), shown_action(example.shown[1])
    if len(fixed) > room:
        return []
    error = excerpt(example.error, _LINE_CHARS)
    return [
        phrase("quote_wrong", zh, situation=situation, action=failed),
        phrase("quote_result", zh, result=error),
        phrase("quote_comment", zh, comment=comment) if comment and error not in comment else "",
        phrase("quote_repair", zh, action=fixed),
    ]


def _run(example: Example, situation: str, comment: str, zh: bool, room: int, most_steps: int) -> list[str]:
    """List a run's actions in order. If one is hidden or they are too long, give only the comment."""
    actions = [shown_action(s) if tools_of(s) else excerpt(action_of(s), _TALK_CHARS) for s in example.shown]
    if not (all(actions) and most_steps) or sum(map(len, actions)) > room:
        name = "quote_said" if example.is_good else "quote_lost"
        return [phrase(name, zh, situation=situation, comment=comment)] if comment else []
    first, *others = actions[:most_steps] if example.is_good else actions
    return [
        phrase(
            "quote_run_succeeded" if example.is_good else "quote_run_failed",
            zh,
            situation=situation,
            action=first,
        ),
        *(phrase("quote_next", zh, action=action) for action in others),
        phrase("quote_comment", zh, comment=comment) if comment else "",
        score_of(example.verdict, zh),
    ]


def _situation(example: Example, zh: bool) -> str:
    """Return how a quote opens: with its request, or with "In a similar case" if that is hidden."""
    if not (request := example.shown[0].context.request):
        return phrase("quote_similar", zh)
    # The excerpt must not end the quotation marks around it, and go on as advice.
    return phrase(
        "quote_situation", zh, observation=excerpt(request, _LINE_CHARS).translate(_QUOTATION_MARKS)
    )
