"""Options and output that the commands share."""

import functools
import json
import os
import pkgutil
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, ParamSpec, TypeVar

import anyio
import click

import taskmem
from taskmem._core.errors import InputError
from taskmem._core.model.policy import policy_for
from taskmem._core.model.records import as_json
from taskmem._core.model.scope import parse_tags, period_of
from taskmem._core.text.strings import counted as counted
from taskmem._core.text.strings import printable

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


def tag_option(purpose: str) -> Callable[[_F], _F]:
    """Return the repeatable option `--tag NAME=VALUE`, which the command gets as the dict `tags`."""
    return click.option(
        "--tag",
        "tags",
        multiple=True,
        metavar="NAME=VALUE",
        callback=lambda _, __, v: parse_tags(v),
        help=purpose,
    )


def period_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options `--since` and `--before`, which the command gets as one argument, `period`."""

    @click.option("--since", metavar="DATE", help="Only what was stored on or after this local date or time.")
    @click.option("--before", metavar="DATE", help="Only what was stored before it.")
    @functools.wraps(command)
    def run(since: str | None, before: str | None, **others: Any) -> None:
        command(period=period_of(since, before), **others)

    return run


def scope_options(command: _F) -> _F:
    command = click.option("--project", metavar="NAME", help="Use this project's view.")(command)
    return click.option("--user", metavar="NAME", help="Use this user's view.")(command)


def asynchronous(command: Callable[_P, Awaitable[None]]) -> Callable[_P, None]:
    """Let click call a coroutine function."""

    @functools.wraps(command)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> None:
        anyio.run(functools.partial(command, *args, **kwargs))

    return run


def on_store(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Give an async command the options --store, --user and --project, and let click call it."""
    return store_option(scope_options(asynchronous(command)))


@asynccontextmanager
async def open_memory(
    store: str | None,
    *,
    create: bool = False,
    user: str | None = None,
    project: str | None = None,
    model: str | None = None,
    policy: str | None = None,
    zh: bool = False,
    guidance: str | None = None,
    changes: Mapping[str, Mapping[str, Any]] | None = None,
) -> AsyncIterator["taskmem.TaskMem"]:
    """Open the memory that the options name, with `changes` to its policy. `create` allows a new store."""
    if store and not create:
        require_store(store)
    settings = policy_for(policy, store and folder_of(store)).replace(**changes or {})
    chat = taskmem.OpenAIChatClient(model=model) if model else None
    named = {label: name for label, name in (("user", user), ("project", project)) if name is not None}
    async with taskmem.TaskMem(
        store, chat_client=chat, policy=settings, zh_mode=zh, user_summary_prompt=guidance
    ) as memory:
        yield memory.scoped(**named) if named else memory


def is_store(store: str) -> bool:
    """Return whether `store` is a server's URL, or a folder that already holds a database."""
    from taskmem._backends.chroma.embedded.engine import DATABASE_FILE

    return "://" in store or os.path.exists(os.path.join(os.path.expanduser(store), DATABASE_FILE))


def require_store(store: str) -> None:
    if not is_store(store):
        raise InputError(f"There is no store at {store}. Name one with --store, or run: taskmem import FILE")


def folder_of(store: str) -> str | None:
    """Return the store's folder as an absolute path; None for a server, or if the folder is not there."""
    folder = os.path.expanduser(store)
    return os.path.realpath(folder) if "://" not in store and os.path.isdir(folder) else None


def embedder_named(name: str) -> "taskmem.Embedder":
    """Return the embedder that `--embedder` names: a Hugging Face model, a folder or `openai:MODEL`."""
    from taskmem._backends.choose import embedder_for

    if name.startswith(("instant:", "openai:")):
        return embedder_for(name, False)
    return taskmem.SentenceTransformerEmbed(name)


def load_function(name: str, role: str) -> Any:
    """Import the function that a user named as `module:function`, looking in the working folder too."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise InputError(f"Cannot load the {role} {name!r}: {error}. Name it as module:function.") from error
    if not callable(function):
        raise InputError(f"{name!r} is not a function. Name the {role} as module:function.")
    return function


def confirm(question: str) -> None:
    """Ask the question, and stop the command unless the answer is yes. Without a terminal, ask for --yes."""
    if not sys.stdin.isatty():
        raise click.UsageError(f"{question} It cannot be undone. Confirm it with --yes.")
    click.confirm(f"{question} It cannot be undone.", abort=True, err=True)


def say(text: str = "", *, err: bool = False) -> None:
    """Print text that may come from a store or a file, without its control sequences."""
    click.echo(printable(text), err=err)


def say_json(value: Any) -> None:
    """Print records, or anything that holds them, as JSON."""
    text = json.dumps(value, default=as_json, ensure_ascii=False, indent=2)
    # JSON escapes only the C0 controls; terminals also obey the C1 ones.
    click.echo(text if printable(text) == text else json.dumps(value, default=as_json, indent=2))
