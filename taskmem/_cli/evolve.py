"""The command that searches for a better policy, or puts the previous one back."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

import taskmem
from taskmem._cli import common
from taskmem._cli.common import say, say_json
from taskmem._core.model.policy import PRESETS, Policy, policy_for, store_file
from taskmem._memory import service_of


@click.command(context_settings={"show_default": True})
@click.argument("files", nargs=-1, type=click.Path(exists=True))
@click.option("--agent", metavar="MODULE:FUNCTION", help="An async agent(question, memory) to run.")
@click.option("--tasks", metavar="FILE", help="The agent's tasks, as JSON Lines.")
@click.option("--question", default="question", metavar="FIELD", help="A task's question.")
@click.option("--answer", default="answer", metavar="FIELD", help="A task's right answer.")
@click.option("--concurrency", type=click.IntRange(min=1), default=4, help="Tasks at once.")
@click.option("--budget", type=click.IntRange(min=1), default=8, help="Candidates to try in all.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Seeds the search.")
@click.option("--out", metavar="FILE", help="For the winner. Default: --policy, or the store's policy.json.")
@click.option("--restore", is_flag=True, help="Put back the policy that was last replaced, and do no search.")
@common.model_option
@common.policy_option
@common.zh_option
@common.json_option
@common.on_store
async def evolve(
    files: tuple[str, ...], out: str | None, restore: bool, store: str, as_json: bool, **options: Any
) -> None:
    """Search for a better policy, and adopt it if it wins on held-out tasks.

    The --model replays the store's runs, or those in FILES; or else --agent works on --tasks. The model
    diagnoses the failures, and proposes the next policy. The same command resumes a search.
    """
    policy, agent, model, zh = (options.pop(name) for name in ("policy", "agent", "model", "zh"))
    view = {name: options.pop(name) for name in ("user", "project")}
    own = store_file(common.folder_of(store))
    out = out or (policy if policy not in PRESETS else None) or str(own or "policy.json")
    if restore:
        restored = Policy.restore(out)
        return say_json({"policy": restored}) if as_json else say(f"Restored the previous policy in {out}.")
    if bool(agent) != bool(options["tasks"]) or (agent and files):
        raise click.UsageError("Give --agent with --tasks, or FILES, or neither to replay the store.")
    if policy or not Path(out).expanduser().exists():
        options["policy"] = policy_for(policy, common.folder_of(store))
    # A policy that is meant for the store must be measured with the store's embedder.
    uses_store = not (agent or files) or (Path(out).expanduser().resolve() == own and common.is_store(store))
    async with common.open_memory(store, zh=zh, **view) if uses_store else nullcontext() as memory:
        result = await taskmem.evolve(
            common.load_function(agent, "agent") if agent else None,
            episodes=None if agent else files or memory,
            embedding=await service_of(memory).embedder() if memory else None,
            chat_client=taskmem.OpenAIChatClient(model) if model else None,
            out=out,
            zh_mode=zh,
            **options,
        )
    saved = f"\nSaved to {out}. To undo: taskmem evolve --restore --out {out}" if result.adopted else ""
    return say_json(result) if as_json else say(f"{result}{saved}")
