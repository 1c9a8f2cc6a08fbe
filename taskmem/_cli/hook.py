"""`taskmem hook` and `taskmem hook install`. An event from an agent skips this module: see `__main__`."""

import math
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from taskmem._cli import common
from taskmem.integrations._hooks import settings
from taskmem.integrations._hooks.event import DEFAULTS, respond

_OPTIONS: dict[str, tuple[Any, str | None, str]] = {
    "user": (None, "NAME", "Whose preferences these are; by default, your login name."),
    "project": (None, "NAME", "The project; by default, the path of the repository."),
    "level": (
        click.Choice(["conservative", "balanced", "eager"]),
        None,
        "How readily a turn becomes a note.",
    ),
    "budget": (click.IntRange(0), "TOKENS", "The most that the injected block may take."),
    "wait": (click.FloatRange(0, 600), "SECONDS", "The longest that a session's start waits for its block."),
}


def _options(command: Callable[..., None]) -> Callable[..., None]:
    for name, (kind, metavar, text) in reversed(_OPTIONS.items()):
        # With no default of click's, `install` writes only the options that were given.
        about = f"{text} Default: {DEFAULTS[name]}." if DEFAULTS[name] else text
        command = click.option(f"--{name}", type=kind, metavar=metavar, help=about)(command)
    return command


@click.group(invoke_without_command=True, subcommand_metavar="[COMMAND]")
@common.store_option
@_options
@click.pass_context
def hook(context: click.Context, /, **options: Any) -> None:
    """Give Claude Code a memory: handle the hook event on standard input.

    It keeps preferences, decisions, root causes, repaired commands and the session's open thread, and injects
    them with the repository's playbook when a session starts or has been compacted. It always exits with
    status 0.
    """
    if context.invoked_subcommand:
        typed = click.core.ParameterSource.COMMANDLINE
        given = {
            name: value for name, value in options.items() if context.get_parameter_source(name) is typed
        }
        context.default_map = {context.invoked_subcommand: given}
    elif sys.stdin.isatty():
        click.echo(context.get_help())
    else:
        respond(_as_text(options))


@hook.command()
@click.argument("file", required=False, type=click.Path(dir_okay=False))
@click.option(
    "--store",
    envvar="TASKMEM_STORE",
    default="~/.taskmem",
    show_default=True,
    show_envvar=True,
    metavar="FOLDER|URL",
    help="One store for all projects lets preferences follow you.",
)
@_options
def install(file: str | None, store: str, **options: Any) -> None:
    """Merge the hook's entries into a settings file, by default ~/.claude/settings.json.

    Everything else in the file stays. Running it again replaces the entries.
    """
    store = store if "://" in store else os.path.abspath(os.path.expanduser(store))
    flags = [
        word for name, value in _as_text({"store": store, **options}).items() for word in (f"--{name}", value)
    ]
    path = _settings_path(file)
    timeout = math.ceil(options["wait"] or float(DEFAULTS["wait"])) + 5
    changed = settings.merge(path, settings.entry_for(flags, timeout))
    common.say(f"{'Installed' if changed else 'Already installed'} in {path}.")
    if "://" not in store:
        common.say(f"To see what is remembered, run: taskmem list --store {shlex.quote(store)}")


@hook.command()
@click.argument("file", required=False, type=click.Path(dir_okay=False))
def uninstall(file: str | None) -> None:
    """Take the hook's entries out of a settings file. The store stays."""
    path = _settings_path(file)
    common.say(f"Removed from {path}." if settings.merge(path, None) else f"Not installed in {path}.")


def _settings_path(given: str | None) -> Path:
    return Path(
        given or Path(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude", "settings.json")
    ).expanduser()


def _as_text(options: dict[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in options.items() if value is not None}
