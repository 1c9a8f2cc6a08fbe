"""Stores what a session taught."""

from collections.abc import AsyncIterator
from contextlib import suppress

from taskmem._core.errors import NotFoundError
from taskmem._core.model.messages import AssistantMessage, ToolMessage, UserMessage, calls_of
from taskmem._core.model.records import Episode, Provenance, Rule
from taskmem._core.model.verdict import Verdict
from taskmem._core.storage.schema import StoredEpisode
from taskmem._core.text.strings import digest
from taskmem._memory import TaskMem, service_of
from taskmem.integrations._hooks import topics
from taskmem.integrations._hooks.capture import Lessons
from taskmem.integrations._hooks.repairs import Attempt
from taskmem.integrations._hooks.session import Progress, Session

_REPAIR = "repair-"
_REPAIRS_READ = 30
_NO_REQUEST = "Work on this project."


async def keep(view: TaskMem, session: Session, progress: Progress, lessons: Lessons) -> None:
    """Each write can be repeated without harm, so a capture that was cut short is simply done again."""

    def origin(branch: str | None) -> Provenance:
        return Provenance(source=session.id, tool="claude-code", branch=branch, rules_version=topics.VERSION)

    for kept, branch in lessons.notes:
        note = await view.remember(
            kept.text, kind=kept.kind, importance=kept.importance, provenance=origin(branch)
        )
        progress.known.append(digest(note.text))
    for request, failed, worked in lessons.repairs:
        advice = f"Run `{worked.command}` instead of `{failed.command}`, which fails with: {failed.error}"
        await _keep_repair(view, request, failed, worked, advice)
        progress.known.append(digest(advice))
    if lessons.working:
        await _forget_needless_repairs(view, lessons.working)
    for request, reply in lessons.citations:
        turn = [UserMessage(request or _NO_REQUEST), AssistantMessage(reply)]
        await view.add_messages(turn, episode_id=f"cited-{digest(session.id)}", served=progress.served)
    if (text := progress.thread.text) != progress.saved_thread:
        thread = await view.remember(text, kind="open_thread", provenance=origin(progress.branch))
        progress.saved_thread, progress.thread_id = text, thread.id


async def stored_repairs(view: TaskMem) -> AsyncIterator[tuple[Episode, Rule | None]]:
    """The project's latest repairs, newest first, each with the rule that a review made of it, if any.

    A repair is an episode of two steps: the command that failed, and the one that worked.
    """
    service = service_of(view)
    names = await service.read(
        lambda tx: [one.episode_id for one in tx.all(StoredEpisode, service.scope.owned)]
    )
    reviewed = [rule async for rule in view.records("rule") if rule.status != "learned"]
    for name in [name for name in reversed(names) if name.startswith(_REPAIR)][:_REPAIRS_READ]:
        with suppress(NotFoundError):  # Another session has just forgotten it.
            repair = await view.episode(name)
            yield repair, next((rule for rule in reviewed if repair.steps[0].id in rule.source_ids), None)


async def _keep_repair(view: TaskMem, request: str, failed: Attempt, worked: Attempt, advice: str) -> None:
    name = _REPAIR + digest(failed.command, worked.command)
    with suppress(NotFoundError):
        if len((await view.episode(name)).steps) > 1:
            return
    history = [
        UserMessage(request or _NO_REQUEST),
        AssistantMessage("", [failed.call]),
        ToolMessage(failed.error, failed.call.id, is_error=True),
    ]
    await view.add_messages(history, verdict=Verdict(False, 0.0, advice), episode_id=name, served=())
    history += [AssistantMessage("", [worked.call]), ToolMessage("Succeeded.", worked.call.id)]
    await view.add_messages(history, verdict=Verdict(True, 1.0), episode_id=name, served=())


async def _forget_needless_repairs(view: TaskMem, working: set[str]) -> None:
    """Forget each repair that replaces a command which now works, unless someone has reviewed it."""
    async for repair, review in stored_repairs(view):
        failed, *others = [call.arguments for message in repair.messages for call in calls_of(message)]
        if failed in working and failed not in others and review is None:
            with suppress(NotFoundError):
                await view.forget(repair.id)
