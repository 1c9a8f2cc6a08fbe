"""The command that serves the proxy."""

import ctypes
import os
import platform
import re
import socket
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import anyio
import click

import taskmem
from taskmem._cli.common import (
    load_function,
    model_option,
    policy_option,
    say,
    store_option,
    tag_option,
    zh_option,
)
from taskmem._core.errors import InputError, missing_extra
from taskmem._memory import service_of

if TYPE_CHECKING:
    from taskmem.integrations._turns.link import Link

_SECONDS = click.FloatRange(0, min_open=True)
_FUNCTION = re.compile(r"[\w.]+:[\w.]+")
_LOCAL = ("localhost", "127.0.0.1", "::1")
_STOPPING_SECONDS = 10
_M_ARENA_MAX = -8


@click.command(context_settings={"show_default": True})
@click.option("--upstream", required=True, metavar="URL", help="The base URL of the real endpoint.")
@click.option("--port", type=click.IntRange(0, 65535), default=8100, help="0 takes any free port.")
@click.option("--host", default="127.0.0.1", help="Any address but loopback needs --token.")
@click.option(
    "--token", envvar="TASKMEM_PROXY_TOKEN", show_envvar=True, help="Guards every route but health."
)
@store_option
@model_option
@policy_option
@zh_option
@click.option("--critic", metavar="MODULE:FUNCTION", help="Judges each reply, in the background.")
@click.option("--rubric", metavar="TEXT", help="Has --model judge each reply by this.")
@click.option("--placement", type=click.Choice(["end", "system"]), default="end", help="Of the block.")
@click.option("--budget", type=click.IntRange(0), metavar="TOKENS", help="For the block.")
@click.option("--deadline", type=_SECONDS, default=10.0, metavar="SECONDS", help="How long recall may take.")
@click.option("--share", is_flag=True, help="The users of a project learn from each other's steps.")
@click.option("--extract", type=click.Choice(["background", "inline"]), help="Take notes on what users say.")
@click.option("--condense", type=click.IntRange(1), metavar="TOKENS", help="Keep requests within this.")
@tag_option("Stored with each run. May be repeated.")
@click.option("--read-only", is_flag=True, help="Serve what is stored, and record nothing.")
@click.option("--max-body", type=click.IntRange(1), default=32 * 2**20, metavar="BYTES", help="Of a request.")
@click.option("--timeout", type=_SECONDS, default=600.0, metavar="SECONDS", help="For a silent upstream.")
def proxy(upstream: str, host: str, port: int, token: str | None, **options: Any) -> None:
    """Serve an endpoint for OpenAI's and Anthropic's APIs that adds memory."""
    try:
        import uvicorn

        from taskmem.integrations._proxy.app import create_app
    except ModuleNotFoundError as error:
        raise missing_extra("server", "The proxy") from error
    from taskmem.integrations._proxy.forward import upstream_url
    from taskmem.integrations._proxy.guard import is_loopback

    token = (token or "").strip() or None
    if token is None and not is_loopback(host):
        raise InputError(
            f"Others can reach {host}, so it needs a token. Give --token or set TASKMEM_PROXY_TOKEN."
        )
    if _is_own(upstream, host, port):
        raise InputError("--upstream is this proxy's own address. Name the real endpoint, or another --port.")
    # The variable that points an agent at the proxy is easily set for the proxy as well.
    if (options["model"] or options["critic"]) and _is_own(os.environ.get("OPENAI_BASE_URL", ""), host, port):
        raise InputError(
            "OPENAI_BASE_URL is this proxy's own address, so its LLM calls would be recorded and judged "
            "without end. Unset it for this command, or point it at the upstream."
        )
    _use_one_heap()
    limits = {name: options.pop(name) for name in ("max_body", "timeout")}
    link = _link(str(upstream_url(upstream)), **options)
    app = create_app(
        link, upstream, token=token, upstream_key=os.environ.get("TASKMEM_UPSTREAM_KEY"), **limits
    )
    with _listen(host, port) as listener:
        # A store that cannot be opened is an error now, and the first request need not load the embedder.
        anyio.run(_warm_up, link.memory)
        port = listener.getsockname()[1]
        say(f"Serving {_address(host, port)}/v1", err=True)
        reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        login = " (give the token as the password)" if token else ""
        say(f"The report page: {_address(reachable, port)}/memory/report{login}", err=True)
        # The access log would hold query strings, and with them searches and some providers' keys.
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            ws="none",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_STOPPING_SECONDS,
        )
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _use_one_heap() -> None:
    """Make all threads share one heap. With glibc's heap for each thread, freed memory is not reused."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _address(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def _is_own(url: str, host: str, port: int) -> bool:
    """Return whether a URL plainly leads to the address that the proxy listens on."""
    with suppress(ValueError):
        parts = urlsplit(url)
        here = host in (*_LOCAL, "0.0.0.0", "::") and parts.hostname in _LOCAL
        return parts.port == port and (here or parts.hostname == host)
    return False


def _link(
    upstream: str,
    *,
    store: str,
    model: str | None,
    policy: str | None,
    zh: bool,
    critic: str | None,
    rubric: str | None,
    condense: int | None,
    read_only: bool,
    **options: Any,
) -> "Link":
    from taskmem.critics import llm_judge
    from taskmem.integrations._turns.link import Link

    if critic is not None and rubric is not None:
        raise InputError("Give --critic or --rubric, not both. taskmem.critics.combine joins critics.")
    if critic is not None and not _FUNCTION.fullmatch(critic):
        raise InputError(f"--critic takes module:function, not {critic!r}. For a rubric, use --rubric.")
    if rubric is not None and (not rubric.strip() or _FUNCTION.fullmatch(rubric)):
        raise InputError("--rubric takes words for the LLM judge. For module:function, use --critic.")
    if not model and (rubric or condense):
        raise InputError(f"{'--rubric' if rubric else '--condense'} needs an LLM. Name one with --model.")
    # What users say to a local upstream should not reach OpenAI for want of a variable.
    at_upstream = {"base_url": upstream, "api_key": os.environ.get("TASKMEM_UPSTREAM_KEY")}
    where = {} if os.environ.get("OPENAI_BASE_URL") else at_upstream
    chat = taskmem.OpenAIChatClient(model, client_kwargs=where) if model else None
    own = None if critic is None else load_function(critic, "critic")
    judge = llm_judge(chat, rubric, zh_mode=zh) if chat and rubric else own
    memory = taskmem.TaskMem(
        store, chat_client=chat, eval_func=judge, policy=policy, zh_mode=zh, read_only=read_only
    )
    condenser = taskmem.Condenser(chat, condense, zh_mode=zh) if chat and condense else None
    return Link(memory=memory, condenser=condenser, tool="proxy", **options)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port} ({error.strerror}). Try another --port.") from error
    # Connections inherit this, and asyncio does not set it on a socket made this way.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _warm_up(memory: "taskmem.TaskMem") -> None:
    """Open the store and load its embedder ahead of the first request, without calling an LLM."""
    await (await service_of(memory).embedder()).embed(["ready"])
