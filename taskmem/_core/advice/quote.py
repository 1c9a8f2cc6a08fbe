"""Rules without an LLM: what is known of a step, quoted with what to do first."""

from taskmem._core.advice.wording import score_of, shown_action, shown_comment
from taskmem._core.model.actions import is_command
from taskmem._core.model.records import Rule
from taskmem._core.storage.evidence import Evidence, action_of
from taskmem._core.storage.public import tools_of
from taskmem._core.storage.schema import StoredStep
from taskmem._core.storage.standing import judgement_of, runs_of
from taskmem._core.text.phrases import excerpt, long_excerpt, phrase

_QUOTATION_MARKS = str.maketrans('"“”＂', "''''")
_FAILED_CHARS = 200
_PLAN_CHARS = 500
_TASK_CHARS = 80
# What was merely said in a won run is an example, and not worth the room of a command.
_TALK_CHARS = 300


def quote(evidence: Evidence, zh: bool, room: int = 2000, own_task: str = "") -> Rule:
    """A rule under the step's id. Its correction, or the action that worked, gets up to `room` characters.

    The step's task is left out where it would read the same as `own_task`, that of the run which is advised.
    """
    step = evidence.step
    plan = _plan(evidence, room)
    sources = (evidence.stored, *plan, *filter(None, [evidence.repair]))
    return Rule(
        id=step.id,
        text=_text(evidence, _situation(evidence, zh, own_task), plan, zh, room),
        source_ids=tuple(source.id for source in sources),
        user=step.user,
        project=step.project,
        created=step.created,
        trials=step.trials,
        wins=step.wins,
    )


def _text(evidence: Evidence, situation: str, plan: list[StoredStep], zh: bool, room: int) -> str:
    stored, judged, comment = evidence.stored, evidence.standing, shown_comment(evidence.comment, room)
    name: str = "corrected" if judged == "wrong" and comment else "wrong" if judged == "failed" else judged
    action = shown_action(stored)
    if judged not in ("right", "run_succeeded"):
        action = excerpt(action_of(stored), min(_FAILED_CHARS, room))
    elif len(action) > (room if judged == "right" or _is_act(stored) else min(room, _TALK_CHARS)):
        name, action = "too_long", excerpt(action_of(stored), min(_FAILED_CHARS, room))
    elif judged == "run_succeeded" and is_command(stored.action):
        name = "command"
    parts = [phrase(f"quote_{name}", zh, situation=situation, action=action, comment=comment)]
    if name != "too_long":
        parts += [phrase("quote_next", zh, action=shown_action(step)) for step in plan]
    if comment and name not in ("corrected", "commented"):
        parts.append(phrase("quote_comment", zh, comment=comment))
    parts.append(score_of(judgement_of(stored) or evidence.step.outcome, zh).strip())
    ended = [run.won for run in runs_of(stored) if run.won is not None]
    if judged == "run_succeeded" and not all(ended):
        parts.append(phrase("quote_record", zh, won=sum(ended), runs=len(ended)))
    if evidence.hindsight:
        parts.append(phrase("hindsight", zh, text=long_excerpt(evidence.hindsight, 200)))
    if judged in ("wrong", "failed", "run_failed", "unjudged") and evidence.then not in comment:
        parts.append(phrase("quote_result", zh, result=excerpt(evidence.then, 160)))
    if evidence.repair and len(repair := shown_action(evidence.repair)) <= room:
        parts.append(phrase("quote_repair", zh, action=repair))
    return " ".join(filter(None, parts)).replace(" \n", "\n").strip()


def _situation(evidence: Evidence, zh: bool, own_task: str) -> str:
    """A judged step is known by the request that it served, more than by the tool result before it."""
    step, situation = evidence.step, evidence.stored.situation
    if situation.after_tool and step.verdict:
        return phrase("quote_situation", zh, observation=_quoted(evidence.request, 160))
    # The start of a JSON result says what kind it is; the rest costs many tokens and says little.
    limit = 60 if step.observation.startswith(("{", "[{", "[[")) else 160
    text = phrase("quote_situation", zh, observation=_quoted(step.observation, limit))
    if evidence.telling:
        return text + phrase("quote_telling", zh, line=_quoted(evidence.telling, 160))
    task = evidence.request if situation.after_tool else step.task
    if task in ("", step.observation) or task[:_TASK_CHARS] == own_task[:_TASK_CHARS]:
        return text
    return text + phrase("quote_task", zh, task=_quoted(task, _TASK_CHARS))


def _plan(evidence: Evidence, room: int) -> list[StoredStep]:
    """The calls and commands that came next, as far as they fit whole and with none left out between."""
    shown, left = [], min(room, _PLAN_CHARS)
    for step in filter(_is_act, evidence.plan) if _is_act(evidence.stored) else ():
        if (left := left - len(action_of(step))) < 0:
            break
        shown.append(step)
    return shown


def _is_act(step: StoredStep) -> bool:
    return bool(tools_of(step)) or is_command(step.action)


def _quoted(text: str, limit: int) -> str:
    """An excerpt that cannot end the quotation marks around it and go on as advice."""
    return excerpt(text, limit).translate(_QUOTATION_MARKS)
