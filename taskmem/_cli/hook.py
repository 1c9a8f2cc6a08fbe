"""`taskmem hook install` and `uninstall`, which edit Claude Code's settings.

Hook events themselves are dispatched by `__main__`, without importing this module.
"""

import json
import math
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from taskmem._cli import common
from taskmem._core.errors import InputError
from taskmem._core.runtime.files import replacing
from taskmem.integrations._hooks.event import DEFAULTS, EVENTS

_OPTIONS: dict[str, tuple[Any, str | None, str]] = {
    "user": (None, "NAME", "Whose preferences these are; by default, your login name."),
    "project": (None, "NAME", "The project; by default, the path of the repository."),
    "level": (click.Choice(["conservative", "balanced", "eager"]), None, "How readily notes are taken."),
    "budget": (click.IntRange(0), "TOKENS", "The most that the injected block may take."),
    "wait": (click.FloatRange(0, 600), "SECONDS", "The longest that a session's start waits for its block."),
}
_OUR_COMMAND = re.compile(r"""(?:^|[\s/\\'"])taskmem(?:\.exe)?['"]? hook(?:\s|$)""")


def _options(command: Callable[..., None]) -> Callable[..., None]:
    for name, (kind, metavar, text) in reversed(_OPTIONS.items()):
        # With no default of click's, `install` writes only the options that were given.
        about = f"{text} Default: {DEFAULTS[name]}." if DEFAULTS[name] else text
        command = click.option(f"--{name}", type=kind, metavar=metavar, help=about)(command)
    return command


@click.group(no_args_is_help=True, subcommand_metavar="[COMMAND]")
@click.option("--store", metavar="FOLDER|URL", help="The store; by default TASKMEM_STORE, else ./.taskmem.")
@_options
def hook(**options: Any) -> None:
    """Give Claude Code a memory: handle the hook event on standard input.

    It keeps preferences, decisions, root causes, repaired commands and the session's open thread, and injects
    them with the repository's playbook when a session starts or has been compacted. It always exits with
    status 0.
    """
    if any(value is not None for value in options.values()):
        raise InputError("Put the options last, as in: taskmem hook install --level eager")


@hook.command()
@click.argument("file", required=False, type=click.Path(dir_okay=False))
@click.option(
    "--store",
    envvar="TASKMEM_STORE",
    default="~/.taskmem",
    metavar="FOLDER|URL",
    help="By default TASKMEM_STORE, else ~/.taskmem. One store for all projects lets preferences follow you.",
)
@_options
def install(file: str | None, store: str, **options: Any) -> None:
    """Merge the hook's entries into a settings file, by default ~/.claude/settings.json.

    Everything else in the file stays. Running it again replaces the entries.
    """
    store = store if "://" in store else os.path.abspath(os.path.expanduser(store))
    arguments = ["-P", "-m", "taskmem", "hook", "--store", store]
    for name, value in options.items():
        arguments += [] if value is None else [f"--{name}", str(value)]
    timeout = math.ceil(options["wait"] or float(DEFAULTS["wait"])) + 5
    # Claude Code runs a command that has `args` with no shell, and perhaps outside this Python environment.
    entry = {"type": "command", "command": sys.executable, "args": arguments, "timeout": timeout}
    path = _settings_path(file)
    common.say(f"{'Installed' if _update(path, entry) else 'Already installed'} in {path}.")
    if "://" not in store:
        common.say(f"To see what is remembered, run: taskmem list --store {shlex.quote(store)}")


@hook.command()
@click.argument("file", required=False, type=click.Path(dir_okay=False))
def uninstall(file: str | None) -> None:
    """Take the hook's entries out of a settings file. The store stays."""
    path = _settings_path(file)
    common.say(f"Removed from {path}." if _update(path, None) else f"Not installed in {path}.")


def _settings_path(given: str | None) -> Path:
    """Return the real path of Claude Code's settings file, so that writing does not replace a symlink."""
    default = Path(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude", "settings.json")
    return Path(given or default).expanduser().resolve()


def _update(path: Path, entry: dict[str, Any] | None) -> bool:
    """Set taskmem's hook to `entry` for each event in Claude Code's settings file. None removes the hook.

    Return whether the file changed. It keeps its encoding, indent, line ends and permissions.
    """
    try:
        raw = path.read_bytes() if path.exists() else b""
        encoding = json.detect_encoding(raw)
        old = raw.decode(encoding) if raw.strip() else "{}\n"
        if (settings := _with_entry(json.loads(old), entry)) == json.loads(old):
            return False
        indent = re.search(r'^[ \t]+(?=")', old, re.MULTILINE)
        new = json.dumps(settings, indent=indent[0] if indent else 2, ensure_ascii=False)
        new = (new + "\n" * old.endswith("\n")).replace("\n", "\r\n" if "\r\n" in old else "\n")
        with replacing(path) as file:
            file.write(new.encode(encoding, "backslashreplace"))
            if raw:
                shutil.copymode(path, file.name)
    except OSError as error:
        raise InputError(f"{path} cannot be updated: {error.strerror or error}.") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} was left as it is, as it cannot be read as settings: {error}.") from None
    return True


def _with_entry(settings: dict[str, Any], entry: dict[str, Any] | None) -> dict[str, Any]:
    hooks = settings.setdefault("hooks", {})
    for event in EVENTS:
        groups = hooks.setdefault(event, [])
        if not isinstance(groups, list):
            raise ValueError(f"`hooks.{event}` must be a list")
        for group in [group for group in groups if any(map(_is_ours, group.get("hooks", ())))]:
            group["hooks"] = [one for one in group["hooks"] if not _is_ours(one)]
            if not group["hooks"]:
                groups.remove(group)
        if entry:
            groups.append({"hooks": [{**entry, "async": True} if event == "Stop" else entry]})
        elif not groups:
            del hooks[event]
    return {name: value for name, value in settings.items() if value or name != "hooks"}


def _is_ours(entry: dict[str, Any]) -> bool:
    """Whether a hook in Claude Code's settings runs `taskmem hook`, with `args` or as a shell command."""
    return bool(_OUR_COMMAND.search(" ".join([entry.get("command", ""), *entry.get("args", ())])))
