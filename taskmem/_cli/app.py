"""The `taskmem` command. Each subcommand's module is imported only when it is needed."""

import warnings
from importlib import import_module
from typing import Any

import click

from taskmem._core.errors import TaskMemError, TaskMemWarning
from taskmem._core.text.strings import printable

_COMMANDS = {
    "demo": "demo:demo",
    "import": "transfer:import_files",
    "export": "transfer:export",
    "learn": "learn:learn",
    "review": "review:review",
    "playbook": "playbook:playbook",
    "recall": "browse:recall",
    "list": "browse:list_records",
    "show": "browse:show",
    "remember": "browse:remember",
    "forget": "browse:forget",
    "erase": "erase:erase",
    "stats": "stats:stats",
    "report": "stats:report",
    "maintain": "maintain:maintain",
    "evolve": "evolve:evolve",
    "check": "upkeep:check",
    "reindex": "upkeep:reindex",
    "proxy": "proxy:proxy",
    "serve": "upkeep:serve",
    "hook": "hook:hook",
    "mcp": "mcp:mcp",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, name = _COMMANDS[cmd_name].split(":")
        command: click.Command = getattr(import_module(f"taskmem._cli.{module}"), name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("default", TaskMemWarning)
            warnings.showwarning = _show_warning
            try:
                return super().invoke(ctx)
            except TaskMemError as error:
                raise click.ClickException(printable(str(error))) from error


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    click.echo(f"Warning: {printable(str(message))}", err=True)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="taskmem")
def app() -> None:
    """A memory that stops LLM agents from repeating their mistakes."""
