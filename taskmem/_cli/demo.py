"""`taskmem demo`: runs a simulated agent against the real library, with a store that is never saved."""

import json
import re
import textwrap
from collections.abc import Callable
from typing import NamedTuple

import click
from click.core import ParameterSource

import taskmem
from taskmem._cli.common import asynchronous, json_option, model_option, say, say_json
from taskmem._core.errors import ModelError
from taskmem._core.learn.reply import CHECK
from taskmem._core.model.messages import AssistantMessage, StateMessage, SystemMessage, UserMessage, render
from taskmem.testing import ScriptedChat


class _Ticket(NamedTuple):
    request: str
    subject: str
    right: str
    """The remedy that the house rules call for. The tools give no error for any other."""


_SYSTEM = SystemMessage("You are the support agent of a bike rental service.")
_CHARGE, _TYRE = "a ride that was charged twice", "a flat tyre"
# For each subject, the agent's habit comes first.
_REMEDIES = {_CHARGE: ("refund_charge", "release_hold"), _TYRE: ("apologise", "send_voucher", "swap_bike")}
_TICKETS = (
    _Ticket("I was charged twice for my bike ride on Sunday.", _CHARGE, "release_hold"),
    _Ticket("The bike that I took had a flat tyre.", _TYRE, "send_voucher"),
    _Ticket("My card was charged two times for one rental.", _CHARGE, "release_hold"),
    _Ticket("My front tyre went flat after five minutes.", _TYRE, "swap_bike"),
    _Ticket("I have a flat tyre on your bike.", _TYRE, "swap_bike"),
)
_RULE_CHANGES_BEFORE = 4
_INTRODUCTION = """\
Real: the memory, its search, its edits to the playbook, and the advice that the agent gets.
Simulated: the customers, the tools, the supervisor and the agent. The agent is a script that follows
its habit, unless its advice tells it to use another remedy."""
_NO_MODEL = """\
So is the LLM that keeps the playbook: a script that makes a rule of each correction in its request.
To have a real one do it, run: taskmem demo --model NAME, or taskmem demo --local"""
_PATIENCE = 600  # Seconds. A model on a laptop's CPU may need more than the default allows.


@click.command()
@model_option
@click.option(
    "--local",
    is_flag=False,
    flag_value="",
    metavar="[NAME]",
    help="Learn with a Hugging Face model in this process; by default SmolLM2-1.7B, a 3.4 GB download.",
)
@json_option
@asynchronous
async def demo(model: str | None, local: str | None, as_json: bool) -> None:
    """Show a playbook that grows and is corrected. Needs no key and stores nothing."""
    chat = await _chat(model, local)
    show: Callable[[str], None] = (lambda _: None) if as_json else say
    show(f"{_INTRODUCTION}\n{f'The playbook is kept by {chat.model}.' if chat else _NO_MODEL}\n")
    store, policy = taskmem.ChromaDB(), taskmem.Policy(encode={"distill_timeout": _PATIENCE})
    learner = taskmem.TaskMem(vectorstore=store, chat_client=chat or ScriptedChat(_edits), policy=policy)
    outcomes = []
    async with taskmem.TaskMem(vectorstore=store) as memory:
        for number, ticket in enumerate(_TICKETS, 1):
            if number == _RULE_CHANGES_BEFORE:
                show("The company now swaps a bike that has a flat tyre. Nobody tells the agent.\n")
            show(f"Run {number}")
            outcomes.append(await _run(memory, ticket, show))
            if not outcomes[-1]:
                await _learn(learner, show)
            show("")
        opening = [_SYSTEM, UserMessage("You billed me twice for a single trip.")]
        recall, prompt = await memory.recall(opening), (await memory.retrieval_update(opening))[0].content
    show("For the next customer, the agent's system prompt is now:\n")
    show(textwrap.indent(prompt, "   "))
    if chat and recall.source != "distilled":
        show(f"\nThis advice quotes the runs, because {chat.model} gave no usable rule.")
    if as_json:
        request = opening[-1].content
        say_json({"outcomes": outcomes, "request": request, "system_prompt": prompt, "recall": recall})


async def _run(memory: "taskmem.TaskMem", ticket: _Ticket, show: Callable[[str], None]) -> bool:
    """Have the agent handle a ticket, store the run with its outcome, and return whether it succeeded."""
    history: list[StateMessage] = [_SYSTEM, UserMessage(ticket.request)]
    remedy = _choose(ticket, (await memory.recall(history)).text)
    history += [AssistantMessage(tool_calls=[taskmem.ToolCall(remedy)]), taskmem.ToolMessage("Done.")]
    history.append(AssistantMessage("That is sorted out."))
    comment = None if remedy == ticket.right else f"For {ticket.subject}, use {ticket.right}."
    await memory.add_messages(history, outcome=taskmem.Verdict(comment is None, comment=comment))
    for message in history[1:3]:
        show(f"   {message.role:<10} {render(message)}")
    show(f"   {'FAILED':<10} {comment}" if comment else "   SUCCEEDED")
    return comment is None


async def _learn(learner: "taskmem.TaskMem", show: Callable[[str], None]) -> None:
    try:
        for each in (await learner.learn()).changes:
            show(f"   {'playbook':<10} {each.change}: {each.text}")
    except ModelError as error:
        say(f"Warning: {error}", err=True)


def _choose(ticket: _Ticket, advice: str) -> str:
    """Stand in for the agent: return the tool that the advice names for a ticket, or else the usual tool."""
    remedies = _REMEDIES[ticket.subject]
    told = re.search(rf"(?<!not )\b(?:[Uu]se|[Cc]all) `?({'|'.join(remedies)})", advice)
    return told[1] if told else remedies[0]


def _edits(request: list[StateMessage]) -> str:
    """Stand in for the rule-writing LLM: return JSON edits that make a rule of each failed run's comment.

    A new rule replaces any rule on the same subject.
    """
    playbook, _, runs = request[-1].content.partition("# New runs")
    edits = []
    for number, run in enumerate(runs.partition("# Earlier runs")[0].split("## Run ")[1:], 1):
        for rule, subject in re.findall(r"FAILED\. ((For [^,]{1,80}),.*)", run):
            known = re.findall(rf"^(R\d+) .*: {subject},", playbook, re.MULTILINE)
            edits.append(
                {"op": "replace" if known else "add", "rules": known, "text": rule, "broken_by": [number]}
            )
    return json.dumps({"check": CHECK, "edits": edits})


async def _chat(
    model: str | None, local: str | None
) -> "taskmem.OpenAIChatClient | taskmem.LocalChat | None":
    if local is None:
        return taskmem.OpenAIChatClient(model) if model else None
    if click.get_current_context().get_parameter_source("model") is ParameterSource.COMMANDLINE:
        raise click.UsageError("Give either --model or --local, not both.")
    chat = taskmem.LocalChat(local) if local else taskmem.LocalChat()
    say(f"Loading {chat.model}...", err=True)
    await chat.load()
    return chat
