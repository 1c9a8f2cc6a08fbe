"""Hides one user's words and personal values in the steps and rules that another user reads."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice

from taskmem._core.model.messages import (
    AssistantMessage,
    Context,
    StateMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
    calls_of,
    message_with,
    speaker_of,
)
from taskmem._core.model.scope import ANONYMOUS, Scope
from taskmem._core.model.tools import error_line
from taskmem._core.model.verdict import Verdict
from taskmem._core.personal.prose import asks_who
from taskmem._core.personal.values import ProseFilter, Said, Values, folded, holds, masked, values_in
from taskmem._core.storage.runs import Example
from taskmem._core.storage.schema import StoredEpisode, StoredPrompt, StoredRule, StoredStep, episode_row
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.note_identity import statement

KEPT_VALUES = 400
"""The most personal values that a run stores. If it has more, each served step is searched again."""
_STEPS_READ = 400

Mask = Callable[[str], str]


class Masker:
    """Hides other users' words and personal values, such as emails, from the user `reader`.

    Call `load` with the steps and rules first. `mode` is "never", "others" (other users' records) or
    "always". With "others", values that appear in the reader's own messages (`held`) stay visible.
    """

    def __init__(self, mode: str, reader: Scope, held: Sequence[StateMessage] = ()) -> None:
        self._mode, self._user = mode, None if reader.user == ANONYMOUS else reader.user
        text = cache(
            lambda: folded("\n".join(each.text for each in _texts(held if mode == "others" else ())))
        )
        self._is_held = cache(lambda value: holds(text(), value))
        self._runs: dict[str, Values] = {}
        self._steps: dict[str, Values] = {}
        self._near: list[StoredStep] = []

    def is_foreign(self, scope: Scope) -> bool:
        """Whether masking is on and records in `scope` may belong to someone other than the reader."""
        return self._mode != "never" and (self._user is None or scope.owner != self._user)

    def hides(self, scope: Scope) -> bool:
        """Whether to hide personal values, such as emails, when the reader is shown a record from `scope`."""
        return self._mode == "always" or self.is_foreign(scope)

    def note_near(self, steps: Iterable[StoredStep]) -> None:
        """Keep the steps that a search found. They show which replies and values several users share."""
        self._near += steps

    def load(self, tx: Transaction, steps: Iterable[StoredStep], rules: Iterable[StoredRule] = ()) -> None:
        """Read the personal values to hide, such as emails, from the runs behind these steps and rules."""
        unmasked = [step for rule in rules if self._may_tell(rule) for step in rule.source_ids]
        every = (*steps, *tx.get(StoredStep, unmasked).values())
        wanted = {step.id: step for step in every if self.hides(step.scope) and step.id not in self._steps}
        rows = {name: _episodes_of(step) for name, step in wanted.items()}
        unread = {row for own in rows.values() for row in own} - self._runs.keys()
        self._runs |= {row: values_of(tx, run) for row, run in tx.get(StoredEpisode, unread).items()}
        for name, step in wanted.items():
            runs = [self._runs[row] for row in rows[name] if row in self._runs]
            is_whole = rows[name][0] in self._runs and all(len(run) < KEPT_VALUES for run in runs)
            values = _values_of_step(step, is_whole)
            for run in runs:
                values |= run
            self._steps[name] = values

    def text(self, text: str, step_ids: Iterable[str]) -> str:
        """Return the text without the personal values of these steps' runs."""
        values = {value: kind for name in step_ids for value, kind in self._steps.get(name, {}).items()}
        return masked(text, values, self._is_held)

    def step(self, step: StoredStep, *, with_reply: bool = False) -> StoredStep:
        """Mask a step's personal values. In another user's step, also drop the prompts and tool results.

        The agent's reply to that user is dropped too, unless `with_reply` is set or others got it as well.
        """
        if self.is_foreign(step.scope):
            calls, without_echo = self._without_prose(step)
            reply = step.action.content if (with_reply and not calls) or self.shows_reply(step) else ""
            bare = replace(step, context=Context(), lead=(), results=(), latest=())
            step = replace(with_texts(bare, without_echo), action=AssistantMessage(reply, calls))
        if not (values := self._steps.get(step.id)):
            return step
        mask = cache(partial(masked, values=values, is_held=self._is_held))
        return replace(with_texts(step, mask), episode_id=mask(step.episode_id))

    def shows_reply(self, step: StoredStep) -> bool:
        """Whether the reader may see the agent's text reply in a step: it was sent to them, or is generic.

        A reply is generic if the agent also gave it to a different user, for a different request.
        """
        if calls_of(step.action) or not self.is_foreign(step.scope):
            return not calls_of(step.action)
        reply = step.action.content
        return self._is_common(step, lambda one: one.action.content == reply and not calls_of(one.action))

    def example(self, example: Example, *, with_reply: bool = False) -> Example:
        ids = [step.id for step in steps_in([example])]
        judged = example.shown[0]
        is_echoed = not example.is_run and self.is_foreign(judged.scope)
        without_echo = self._without_prose(judged, example.error)[1] if is_echoed else str

        def mask(text: str) -> str:
            return self.text(without_echo(text), ids)

        shown = tuple(self.step(step, with_reply=with_reply) for step in example.shown)
        return replace(
            example,
            step=shown[0] if example.step is example.shown[0] else self.step(example.step),
            shown=shown,
            verdict=example.verdict and verdict_with(example.verdict, mask),
            error=mask(example.error),
        )

    def rule(self, rule: StoredRule) -> StoredRule:
        return replace(rule, text=self.text(rule.text, rule.source_ids)) if self._may_tell(rule) else rule

    def _without_prose(self, step: StoredStep, error: str = "") -> tuple[tuple[ToolCall, ...], Mask]:
        """Return a step's tool calls without the free text in their arguments, such as the body of an email.

        Also return a function that removes that text from error messages which repeat it.
        """
        said = [step.context.task, step.context.request]
        said += [message.content for message in step.lead if message.role == "user"]

        def may_stay(word: str) -> bool:
            """A personal value gets a placeholder of its own later, and a label is in others' calls too."""
            return word.lower() in self._steps.get(step.id, ()) or self._is_common(
                step, lambda other: any(f'"{word}"' in call.arguments for call in calls_of(other.action))
            )

        prose = ProseFilter("\n".join(said), self._is_held, may_stay)
        calls = tuple(ToolCall(call.name, prose.arguments(call.arguments)) for call in calls_of(step.action))
        results = (
            error_line(each) for each in (*step.results, *step.latest) if isinstance(each, ToolMessage)
        )
        return calls, partial(prose.without_echo, errors=[error, *results])

    def _is_common(self, step: StoredStep, has_it: Callable[[StoredStep], bool]) -> bool:
        """Whether `has_it` is true of a similar step that answered another user's different request."""
        others = (other for other in self._near if has_it(other) and _asker(other) != _asker(step))
        return any(statement(other.context.request) != statement(step.context.request) for other in others)

    def _may_tell(self, rule: StoredRule) -> bool:
        """Whether a rule needs masking: no person wrote it, and it was learned from unmasked runs."""
        return self._mode != "never" and not (rule.masked or rule.reworded)


def steps_in(examples: Iterable[Example]) -> list[StoredStep]:
    return [step for each in examples for step in (each.step, *each.shown)]


def values_in_run(tx: Transaction, episode: StoredEpisode) -> Values:
    """Return the personal values of a run, including those in the comments on it."""
    values = values_in(Said("comment", one.verdict.comment or "") for one in episode.outcomes)
    for step in tx.get(StoredStep, episode.steps).values():
        values |= _values_of_step(step, len(episode.personal or ()) < KEPT_VALUES)
    return {**values, **values_of(tx, episode)}


def values_of(tx: Transaction, episode: StoredEpisode) -> Values:
    """Return the personal values stored with a run. If it stores none, search its first and last steps."""
    if (values := episode.personal) is None:
        names = (*episode.steps[: _STEPS_READ // 2], *episode.steps[_STEPS_READ // 2 :][-_STEPS_READ // 2 :])
        prompt = tx.one(StoredPrompt, episode.prompt) if episode.prompt else None
        steps = list(tx.get(StoredStep, names).values())
        turns = [message for step in steps for message in (*step.lead, step.action)]
        messages = [*(prompt.messages if prompt else ()), *turns, *(steps[-1].results if steps else ())]
        values = with_values({}, [*messages, *episode.tail], 0)
    owner = folded(episode.scope.owner or "")
    return {owner: "user_id", **values} if len(owner) > 4 and not owner.isalpha() else values


def with_values(known: Values, messages: Sequence[StateMessage], start: int) -> dict[str, str]:
    """Return the `known` personal values, such as emails, plus those found in `messages[start:]`."""

    def given() -> str:
        return folded("\n".join(message.content for message in messages if message.role == "user"))

    values = values_in(_texts(messages[max(start - 1, 0) :]), given)
    values = {**known, **values, **{value: kind for value, kind in known.items() if kind != "id"}}
    if len(values) > KEPT_VALUES:  # Names are kept first, since a later search cannot tell them by shape.
        return dict(islice(sorted(values.items(), key=lambda pair: pair[1] != "name"), KEPT_VALUES))
    return values


def mask_text(tx: Transaction, text: str, step_ids: Collection[str]) -> str:
    """Return the text without the personal values of these steps' runs, whoever reads it."""
    masker = Masker("always", Scope())
    masker.load(tx, tx.get(StoredStep, step_ids).values())
    return masker.text(text, step_ids)


def mask_all(tx: Transaction, texts: Sequence[str], scope: Scope) -> list[str]:
    """Mask the personal values in `texts`: those detected there, and those of any run visible to `scope`."""
    whole, values = folded("\n".join(texts)), values_in(Said("comment", text) for text in texts)
    for episode in tx.all(StoredEpisode, scope.listed):
        values |= {value: kind for value, kind in values_of(tx, episode).items() if value in whole}
    return [masked(text, values) for text in texts]


def with_texts(step: StoredStep, change: Mask) -> StoredStep:
    """Return the step with `change` applied to each of its texts."""

    def each(messages: Sequence[StateMessage]) -> tuple[StateMessage, ...]:
        return tuple(message_with(message, change) for message in messages)

    task, request, previous = map(change, (step.context.task, step.context.request, step.context.previous))
    return replace(
        step,
        context=replace(step.context, task=task, request=request, previous=previous),
        lead=each(step.lead),
        action=message_with(step.action, change),
        results=each(step.results),
        latest=each(step.latest),
        verdicts=tuple(replace(one, verdict=verdict_with(one.verdict, change)) for one in step.verdicts),
        outcomes={name: verdict_with(outcome, change) for name, outcome in step.outcomes.items()},
    )


def verdict_with(verdict: Verdict, change: Mask) -> Verdict:
    return replace(verdict, comment=change(verdict.comment)) if verdict.comment else verdict


def _asker(step: StoredStep) -> str:
    """Return the user that a step belongs to or, if the user is unknown, the id of the step's run."""
    return step.episode_id if (owner := step.scope.owner) is None or owner == ANONYMOUS else owner


def _episodes_of(step: StoredStep) -> list[str]:
    """Return the record ids of the run that first took a step, and then of the runs that commented on it."""
    commented = (name for name, outcome in step.outcomes.items() if outcome.comment)
    judged = (name for one in step.verdicts if one.verdict.comment for name in one.episodes[-1:])
    names = dict.fromkeys((step.episode_id, *commented, *judged))
    return [episode_row(step.scope, name) for name in names]


def _values_of_step(step: StoredStep, is_listed: bool) -> dict[str, str]:
    """Return the personal values, such as emails, in a step's texts, each with its kind.

    With `is_listed`, the run's record already has the values found when the step was added. Then only later
    text is searched: verdicts' comments, and the result of a repeated call.
    """
    verdicts = (*(one.verdict for one in step.verdicts), *step.outcomes.values())
    own = () if is_listed else (UserMessage(step.context.task), *step.lead, step.action, *step.results)
    comments = (Said("comment", verdict.comment) for verdict in verdicts if verdict.comment)
    return values_in([*_texts([*own, *step.latest]), *comments], lambda: folded(step.context.request))


def _texts(messages: Sequence[StateMessage]) -> Iterator[Said]:
    for before, message in zip([None, *messages], messages, strict=False):
        if message.content:
            is_asked = message.role == "user" and before is not None and before.role == "assistant"
            yield Said(message.role, message.content, bool(before and is_asked and asks_who(before.content)))
        if message.role == "user" and speaker_of(message):
            yield Said("tool", f'full_name="{speaker_of(message)}"')
        yield from (Said("call", call.arguments) for call in calls_of(message))
