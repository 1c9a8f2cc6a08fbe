"""Handles a coding agent's hook event. This runs on every prompt, so it imports next to nothing.

It records where the session's transcript is, and prints any advice that is ready for the agent. Other work
goes to a process of its own, which finishes even if the agent has moved on or quit.
"""

import json
import os
import sys

from taskmem._core.runtime.files import replacing

DEFAULTS = {
    "store": "./.taskmem",
    "user": "",
    "project": "",
    "level": "balanced",
    "budget": "2000",
    "wait": "10",
}
EVENTS = ("SessionStart", "UserPromptSubmit", "Stop", "PreCompact", "SessionEnd")


def from_arguments(arguments: list[str]) -> None:
    """Handle the event on standard input. A fault goes to standard error and never fails the agent."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    given = {name.lstrip("-"): value for name, value in zip(words[::2], words[1::2], strict=False) if value}
    try:
        if len(words) % 2 or not given.keys() <= DEFAULTS.keys():
            raise ValueError("its options are wrong, so nothing was done. See: taskmem hook --help")
        store = os.environ.get("TASKMEM_STORE") or DEFAULTS["store"]
        _respond(json.loads(sys.stdin.buffer.read()), {**DEFAULTS, "store": store, **given})
    except json.JSONDecodeError:
        print("taskmem hook: standard input is not a hook event in JSON.", file=sys.stderr)
    except Exception as error:  # noqa: BLE001 - a hook must not fail the agent
        print(f"taskmem hook: {ascii(str(error))[1:-1]:.400}", file=sys.stderr)


def state_folder(store: str) -> str:
    """Return the folder for per-session state files: inside a local store, so they are deleted with it."""
    if "://" not in store:
        return os.path.join(store, "hooks")
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(home, "taskmem", "hooks", _hashed(store))


def file_stem(session: str) -> str:
    """Return a session's id, or its hash if the id is no safe file name."""
    plain = session.isascii() and session.replace("-", "").replace("_", "").isalnum() and len(session) < 100
    return session if plain else _hashed(session)


def _respond(event: object, options: dict[str, str]) -> None:
    if not isinstance(event, dict):
        raise ValueError("standard input is not a hook event.")
    name = event.get("hook_event_name")
    if name not in EVENTS or event.get("agent_id"):  # An event with an agent's id comes from a subagent.
        return
    cwd = os.path.abspath(event.get("cwd") or ".")
    root = os.environ.get("CLAUDE_PROJECT_DIR")
    if root and (cwd + os.sep).startswith(os.path.join(os.path.abspath(root), "")):
        cwd = os.path.abspath(root)
    store = options["store"]
    if "://" not in store:
        store = os.path.abspath(os.path.expanduser(store))
        os.makedirs(store, 0o700, exist_ok=True)
    folder = state_folder(store)
    os.makedirs(folder, 0o700, exist_ok=True)
    transcript = event.get("transcript_path") or ""
    session = {
        "id": str(event.get("session_id") or transcript or "unnamed"),
        "transcript": transcript and os.path.abspath(os.path.expanduser(transcript)),
        "cwd": cwd,
        **{key: options[key] for key in ("user", "project", "level")},
    }
    stem = os.path.join(folder, file_stem(session["id"]))
    # With this file, a session that is killed before it stops is still read when the next one starts.
    with replacing(f"{stem}.session") as file:
        file.write(json.dumps(session).encode())
    if name != "UserPromptSubmit":
        job = {"event": name, "store": store, "session": session, "budget": int(options["budget"])}
        job["compacted"] = event.get("source") == "compact"
        # Claude Code stands still during these two events, and they have nothing to tell it.
        wait = 0 if name in ("PreCompact", "SessionEnd") else float(options["wait"])
        if problem := _run_worker(json.dumps(job), folder, wait):
            print(f"taskmem hook: {problem}", file=sys.stderr)
    if name in ("SessionStart", "UserPromptSubmit") and os.path.exists(f"{stem}.unread"):
        os.unlink(f"{stem}.unread")
        with open(f"{stem}.progress", "rb") as saved:
            if block := json.load(saved).get("block"):
                print(json.dumps({"hookSpecificOutput": {"hookEventName": name, "additionalContext": block}}))


def _run_worker(job: str, folder: str, wait: float) -> str | None:
    """Start a worker and wait for it up to `wait` seconds. Return what went wrong, if anything."""
    import subprocess

    log = os.path.join(folder, "faults.log")
    with open(log, "wb" if os.path.exists(log) and os.path.getsize(log) > 100_000 else "ab") as faults:
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", "taskmem.integrations._hooks.worker"],
            cwd=folder,  # The project's own modules and .env file must not be loaded.
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=faults,
            start_new_session=True,
            creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
        )
    assert worker.stdin
    with worker.stdin:
        worker.stdin.write(job.encode())
    try:
        return f"its work failed. The cause is in {log}" if wait and worker.wait(wait) else None
    except subprocess.TimeoutExpired:
        return f"not done after {wait:g} s, so the rest goes on in the background."


def _hashed(text: str) -> str:
    from taskmem._core.text.strings import digest

    return digest(text)
