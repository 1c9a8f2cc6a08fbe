"""The `taskmem` command."""

import io
import sys


def main() -> None:
    # Windows gives a pipe its legacy code page, which lacks most of the characters that a store can hold.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    arguments = sys.argv[1:]
    # A hook runs on every prompt, and click's exit status for a bad option would block that prompt.
    if arguments[:1] == ["hook"] and _is_event(arguments[1:]):
        from taskmem.integrations._hooks.event import from_arguments

        from_arguments(arguments[1:])
        return
    from taskmem._cli.app import app

    app(prog_name="taskmem")


def _is_event(rest: list[str]) -> bool:
    """Return whether a coding agent ran `taskmem hook`: only options follow, and stdin is no terminal."""
    words = [
        word
        for before, word in zip(["", *rest], rest, strict=False)
        if not word.startswith("-") and (not before.startswith("--") or "=" in before)
    ]
    return not words and not {"-h", "--help"} & set(rest) and not (sys.stdin and sys.stdin.isatty())


if __name__ == "__main__":
    main()
