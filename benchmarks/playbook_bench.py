"""Does a strong agent learn private rules from its graded runs? Run: playbook_bench.py ROOT COMMAND ...

All results go in the folder ROOT, and every command goes on from what is there. Use one ROOT for each model.
A study is a world and a seed:

  tickets-1   An airline's tickets under eight house rules.
  coding-1    A repository whose CI enforces eight conventions. The agent has one shell tool.
  banking-1   Banking77's messages and 77 queues with opaque codes. `prepare banking-1 DATA` draws them.

The 60 `stored` tasks are played with no memory, and learned from. Each arm is then scored on 48 `new` ones:

  none        No advice.
  truth       The true rules.
  nearest     The five nearest stored runs, whole, with the grader's comments.
  changes     taskmem. A failure came with the grader's comment: the right changes, or CI's log.
  reasons     taskmem. A failure came with the rules that apply to the task.
  bare        taskmem. A failure came with no comment.
  noisy       `changes`, but one verdict in five is the opposite of the truth, and has no comment.
  practice    `bare`, after it has also learned from its own 48 runs. It is scored on 48 `further` tasks.

On a learned arm, `change` alters two rules, `online` counts the distiller's calls as runs arrive, `check`
plants false and true edits, and `evolve` searches for a policy.

A suffix, as in `changes.2`, keeps another try of an arm apart.

With a model at an OpenAI-compatible endpoint (set OPENAI_BASE_URL and OPENAI_API_KEY):

  playbook_bench.py ROOT play tickets-1 none truth nearest --model MODEL
  playbook_bench.py ROOT learn tickets-1 changes --model MODEL
  playbook_bench.py ROOT play tickets-1 changes --model MODEL
  playbook_bench.py ROOT report tickets-1

The coding world runs the model's shell commands with your rights and no sandbox, so `play` asks for
--allow-shell. Use a container. It needs bash and git.

With any model that has a terminal, at the desk:

  playbook_bench.py ROOT serve &                  Writes the players' command, ROOT/desk.
  playbook_bench.py ROOT shifts tickets-1 none    Prints the names of new shifts. Give each to a fresh player:
      "Run `ROOT/desk brief SHIFT` and do what it says, until it says that your shift is over."
  playbook_bench.py ROOT learn tickets-1 changes &    With no --model, it prints a NAME for a player:
      "Run `ROOT/desk request NAME` and do what it says, until it says that you are done."
  ROOT/desk status                                Lists what is not finished.

To learn an arm again, give it a new suffix. Restart the desk after taskmem's code has changed.
"""

import argparse
import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from playbook import desk, endpoint, evolving, learning, planting, report, shifts
from playbook.mailbox import Mailbox
from playbook.study import Study, write_json
from playbook.world import UsageError


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", type=lambda text: Path(text).expanduser().resolve())
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose)
        added.add_argument("study", nargs="+" if name == "report" else None, help="such as tickets-1")
        return added

    commands.add_parser("serve", help="Open the desk, for all studies and arms.")
    command("rules", "Print the true rules.")
    prepare = command("prepare", "Draw a banking study's messages, and make its stored runs.")
    prepare.add_argument("data", type=Path, help="the folder with banking77_train.jsonl.gz and _test")
    prepare.add_argument("--stored", type=positive, default=3, help="corrected routings for each queue")
    prepare.add_argument("--tests", type=positive, default=77, help="held-out messages in all")
    play = command("play", "Let a model at an endpoint play the arms' unplayed tasks.")
    play.add_argument("--model", required=True)
    play.add_argument("--jobs", type=positive, default=4, help="tasks at a time")
    play.add_argument("--allow-shell", action="store_true", help="run the model's commands on this machine")
    plan = command("shifts", "Put the arms' unplayed tasks into shifts for the desk.")
    plan.add_argument("--size", type=positive, default=12, help="the most tasks in a shift")
    for each in (play, plan):
        each.add_argument("arms", nargs="+")
        each.add_argument("--parts", nargs="+", choices=("stored", "new", "further"), help="which tasks")
    learn = command("learn", "Store the played runs with an arm's feedback, and learn from them.")
    learn.add_argument("--no-distiller", action="store_true", help="only store the runs, to measure quoting")
    change = command("change", "Change two house rules, and correct a copy of an arm's memory run by run.")
    online = command("online", "Replay the runs of `none` in order, learning on recall, and count the calls.")
    online.add_argument("--runs", type=positive, default=120, help="past 108, play `--parts further` first")
    check = command("check", "Plant false and true edits, and count those that the replay check stops.")
    check.add_argument("--proposed", type=Path, help="instead, add each line of this file as a rule")
    evolve = command("evolve", "Evolve a policy on an arm's runs, from a poor start.")
    evolve.add_argument("--budget", type=positive, default=4, help="candidates in all")
    evolve.add_argument("--random", action="store_true", help="draw the candidates, with no diagnosis")
    for each in (learn, change, online, check, evolve):
        each.add_argument("arm")
        each.add_argument("--model", help="the distiller; without it, requests wait for a player at the desk")
    scores = command("report", "Print the scores. Several studies are pooled.")
    scores.add_argument("--json", type=Path, help="also write the figures to this file")
    return parser.parse_args()


@asynccontextmanager
async def distiller(options: argparse.Namespace, name: str = "") -> AsyncIterator[learning.Ask]:
    if options.model:
        model = endpoint.Endpoint(options.model, options.root / "replies")
        async with model.client:
            yield model.ask
    else:
        name = name or f"{options.command}-{options.study}-{options.arm}"
        mailbox = Mailbox(options.root, name)
        with mailbox.opened():
            print(f"Waiting for a distiller at: {options.root / 'desk'} request {name}", flush=True)
            yield mailbox.ask


async def play(study: Study, options: argparse.Namespace) -> None:
    if study.world_name == "coding" and not options.allow_shell:
        raise UsageError(
            "This runs the model's shell commands with your rights. To agree, add --allow-shell."
        )
    model = endpoint.Endpoint(options.model, options.root / "replies")
    async with model.client:
        for arm in options.arms:
            await endpoint.play(study, arm, study.to_play(arm, options.parts), model, options.jobs)


async def run_on_study(study: Study, options: argparse.Namespace) -> None:
    match options.command:
        case "rules":
            print(*study.world.rules.values(), sep="\n")
        case "prepare":
            await learning.prepare_banking(study, options.data, options.stored, options.tests)
        case "play":
            await play(study, options)
        case "shifts":
            for arm in options.arms:
                planned = shifts.plan(study, arm, study.to_play(arm, options.parts), options.size)
                print(f"{study.name} {arm}:", *(shift.name for shift in planned))
        case "learn" if options.no_distiller:
            await learning.learn(study, options.arm, None)
        case "learn":
            async with distiller(options) as ask:
                await learning.learn(study, options.arm, ask)
        case "change":
            async with distiller(options) as ask:
                await learning.change_rules(study, options.arm, ask)
        case "check":
            await planting.check_all(study, options.arm, partial(distiller, options), options.proposed)
        case "evolve":
            async with distiller(
                options, f"evolve-{study.name}-{options.arm}{'-random' * options.random}"
            ) as ask:
                await evolving.search(study, options.arm, ask, options.budget, at_random=options.random)
        case "online":
            async with distiller(options) as ask:
                await learning.learn_online(study, options.arm, ask, options.runs)


async def main(options: argparse.Namespace) -> None:
    options.root.mkdir(parents=True, exist_ok=True)
    if options.command == "serve":
        await desk.serve(options.root)
    elif options.command == "report":
        rows = report.figures([Study(options.root, name) for name in options.study])
        print(report.table(rows))
        if options.json:
            write_json(options.json, rows)
    else:
        await run_on_study(Study(options.root, options.study), options)


if __name__ == "__main__":
    try:
        asyncio.run(main(parse()))
    except UsageError as error:
        sys.exit(str(error))
