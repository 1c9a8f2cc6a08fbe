"""Takes a hook event. This runs on every prompt, so it imports next to nothing.

It notes where the session's transcript is, and injects the block that is ready, if any. Other work goes to a
process of its own, which finishes even if the agent has moved on or quit.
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
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    given = {name.lstrip("-"): value for name, value in zip(words[::2], words[1::2], strict=False)}
    if len(words) % 2 or not given.keys() <= DEFAULTS.keys():
        _complain("its options are wrong, so nothing was done. See: taskmem hook --help")
    else:
        respond(given)


def respond(given: dict[str, str]) -> None:
    """Handle the event on standard input. A fault goes to standard error and never reaches the agent."""
    defaults = {**DEFAULTS, "store": os.environ.get("TASKMEM_STORE") or DEFAULTS["store"]}
    options = {name: given.get(name) or default for name, default in defaults.items()}
    try:
        _respond(json.loads(sys.stdin.buffer.read()), options)
    except json.JSONDecodeError:
        _complain("standard input is not a hook event in JSON.")
    except Exception as error:  # noqa: BLE001 - a hook must not fail the agent
        _complain(f"{type(error).__name__}: {ascii(str(error))[1:-1]:.200}")


def state_folder(store: str) -> str:
    """Where cursors are kept. Inside a store's folder, they go when the store is deleted."""
    if "://" not in store:
        return os.path.join(store, "hooks")
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(home, "taskmem", "hooks", _hashed(store))


def file_stem(session: str) -> str:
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
    # With this note, a session that is killed before it stops is still read when the next one starts.
    with replacing(f"{stem}.session") as file:
        file.write(json.dumps(session).encode())
    if name != "UserPromptSubmit":
        job = {"event": name, "store": store, "session": session, "budget": int(options["budget"])}
        job["compacted"] = event.get("source") == "compact"
        # Claude Code stands still during these two events, and they have nothing to tell it.
        wait = 0 if name in ("PreCompact", "SessionEnd") else float(options["wait"])
        _hand_over(json.dumps(job), folder, wait)
    if name in ("SessionStart", "UserPromptSubmit"):
        _inject(stem, name)


def _inject(stem: str, event: str) -> None:
    """Print the block that a worker has left for the session, once."""
    try:
        os.unlink(f"{stem}.unread")
    except FileNotFoundError:
        return
    with open(f"{stem}.progress", "rb") as file:
        block = json.load(file).get("block")
    if block:
        print(json.dumps({"hookSpecificOutput": {"hookEventName": event, "additionalContext": block}}))


def _hand_over(job: str, folder: str, wait: float) -> None:
    import subprocess

    # The worker runs outside the project, whose modules and .env file are none of its business.
    worker = subprocess.Popen(
        [sys.executable, "-P", "-m", "taskmem.integrations._hooks.worker"],
        cwd=folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
        creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
    )
    assert worker.stdin and worker.stdout
    worker.stdin.write(job.encode())
    worker.stdin.close()
    if not wait:
        return
    try:
        worker.wait(wait)
    except subprocess.TimeoutExpired:
        _complain(f"not done after {wait:g} s, so the rest goes on in the background.")
    else:
        for fault in json.loads(worker.stdout.read() or '["its worker ended without an answer."]'):
            _complain(fault)


def _hashed(text: str) -> str:
    from taskmem._core.text.strings import digest

    return digest(text)


def _complain(text: str) -> None:
    print(f"taskmem hook: {text}", file=sys.stderr)
