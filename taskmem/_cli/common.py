"""Options and output that the commands share."""

import dataclasses
import functools
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import anyio
import click

import taskmem
from taskmem._core.errors import InputError
from taskmem._core.text import printable

_P = ParamSpec("_P")
_F = TypeVar("_F", bound=Callable[..., Any])

store_option = click.option(
    "--store",
    envvar="TASKMEM_STORE",
    default="./.taskmem",
    show_default=True,
    show_envvar=True,
    metavar="FOLDER|URL",
    help="A folder, or the URL of a Chroma server.",
)
model_option = click.option(
    "--model",
    envvar="TASKMEM_MODEL",
    show_envvar=True,
    metavar="NAME",
    help="The LLM to use, at OPENAI_BASE_URL with OPENAI_API_KEY.",
)
policy_option = click.option(
    "--policy",
    envvar="TASKMEM_POLICY",
    show_envvar=True,
    metavar="FILE|PRESET",
    help="A policy file or a preset's name. Default: policy.json in the store's folder, if it is there.",
)
zh_option = click.option("--zh", is_flag=True, help="Chinese prompts, and a multilingual embedder if new.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def scope_options(command: _F) -> _F:
    command = click.option("--project", metavar="NAME", help="Use this project's view.")(command)
    return click.option("--user", metavar="NAME", help="Use this user's view.")(command)


def asynchronous(command: Callable[_P, Awaitable[None]]) -> Callable[_P, None]:
    """Let click call a coroutine function."""

    @functools.wraps(command)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> None:
        anyio.run(functools.partial(command, *args, **kwargs))

    return run


@asynccontextmanager
async def open_memory(
    store: str,
    *,
    create: bool = False,
    user: str | None = None,
    project: str | None = None,
    model: str | None = None,
    policy: "taskmem.Policy | str | None" = None,
    zh: bool = False,
) -> AsyncIterator["taskmem.TaskMem"]:
    """The view that the options name. Only commands that write may create a folder."""
    if not create and "://" not in store and not Path(store).expanduser().exists():
        raise InputError(f"There is no store at {store}. Name one with --store, or run: taskmem import FILE")
    chat = taskmem.OpenAIChatClient(model=model) if model else None
    async with taskmem.TaskMem(store, chat_client=chat, policy=policy, zh_mode=zh) as memory:
        yield memory.scoped(user, project)


def say(text: str = "", *, err: bool = False) -> None:
    """Print text that may come from a store or a file, without its control sequences."""
    click.echo(printable(text), err=err)


def say_json(value: Any) -> None:
    """Print records, or anything that holds them, as JSON."""
    text = json.dumps(value, default=dataclasses.asdict, ensure_ascii=False, indent=2)
    # JSON escapes only the C0 controls; terminals also obey the C1 ones.
    click.echo(text if printable(text) == text else json.dumps(value, default=dataclasses.asdict, indent=2))
