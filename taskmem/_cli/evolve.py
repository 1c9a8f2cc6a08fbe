"""The command that searches for a better policy, or puts the previous one back."""

from pathlib import Path
from typing import Any

import click

import taskmem
from taskmem._cli.common import (
    asynchronous,
    folder_of,
    is_store,
    json_option,
    load_function,
    model_option,
    open_memory,
    policy_option,
    say,
    say_json,
    scope_options,
    store_option,
    zh_option,
)
from taskmem._core.model.policy import PRESETS, Policy, policy_for, store_file
from taskmem._memory import service_of


@click.command()
@click.argument("files", nargs=-1, type=click.Path(exists=True))
@click.option(
    "--agent", metavar="MODULE:FUNCTION", help="An async agent(question, memory) to run on --tasks."
)
@click.option("--tasks", metavar="FILE", help="The agent's tasks, as JSON Lines.")
@click.option("--question", default="question", show_default=True, metavar="FIELD", help="A task's question.")
@click.option("--answer", default="answer", show_default=True, metavar="FIELD", help="A task's right answer.")
@click.option(
    "--concurrency", type=click.IntRange(min=1), default=4, show_default=True, help="Tasks at once."
)
@click.option(
    "--budget", type=click.IntRange(min=1), default=8, show_default=True, help="Candidates to try in all."
)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Seeds the search.")
@click.option(
    "--out",
    metavar="FILE",
    help="Where the winner goes. Default: the --policy file, or the store's policy.json.",
)
@click.option("--restore", is_flag=True, help="Put back the policy that was last replaced, and do no search.")
@store_option
@scope_options
@model_option
@policy_option
@zh_option
@json_option
@asynchronous
async def evolve(
    files: tuple[str, ...],
    agent: str | None,
    tasks: str | None,
    out: str | None,
    restore: bool,
    store: str,
    user: str | None,
    project: str | None,
    model: str | None,
    policy: str | None,
    zh: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Search for a better policy, and adopt it if it wins on held-out tasks.

    The --model decides the store's episodes again, or those in FILES; or else --agent works on --tasks. The
    model diagnoses the failures, and proposes the next policy. The same command resumes a search.
    """
    named = policy if policy not in PRESETS else None
    own = store_file(folder_of(store))
    target = out or named or str(own or "policy.json")
    if restore:
        restored = Policy.restore(target)
        return (
            say_json({"policy": restored}) if as_json else say(f"Restored the previous policy in {target}.")
        )
    if bool(agent) != bool(tasks) or (agent and files):
        raise click.UsageError("Give --agent with --tasks, or FILES, or neither to replay the store.")
    chat = taskmem.OpenAIChatClient(model=model) if model else None
    options |= {"out": target, "zh_mode": zh, "chat_client": chat}
    if policy or not Path(target).expanduser().exists():
        options["policy"] = policy_for(policy, folder_of(store))
    if agent:
        options |= {"agent": load_function(agent, "agent"), "tasks": tasks}
    elif files:
        options["episodes"] = files
    replays_store = not agent and not files
    if replays_store or (Path(target).expanduser().resolve() == own and is_store(store)):
        async with open_memory(store, user=user, project=project, zh=zh) as memory:
            if replays_store:
                options["episodes"] = memory
            # Floors and weights hold only for the embedder that they were tuned with.
            result = await taskmem.evolve(embedding=await service_of(memory).embedder(), **options)
    else:
        result = await taskmem.evolve(**options)
    if as_json:
        return say_json(result)
    say(str(result))
    if result.adopted:
        say(f"Saved to {target}. To undo: taskmem evolve --restore --out {target}")
    return None
