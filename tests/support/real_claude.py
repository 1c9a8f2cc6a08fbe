"""The real Claude Code, with a home of its own and a scripted model on a loopback port.

It is the npm package @anthropic-ai/claude-code. Put `claude` on PATH, or its path in CLAUDE_CODE_PATH.
"""

import json
import os
import select
import shutil
import subprocess
import time
import uuid
from collections import deque
from contextlib import contextmanager
from functools import partial

from huggingface_hub.constants import HF_HOME
from loopback import Raw
from paths import ROOT

PROGRAM = shutil.which(os.environ.get("CLAUDE_CODE_PATH") or "claude")
_KEY = "dummy-key"
_PATIENCE_SECONDS = 120


def bash(command, **more):
    """A reply that calls the Bash tool."""
    return {"name": "Bash", "input": {"command": command, **more}}


class ClaudeCode:
    """Launches the client in `project`. Its model is `server`, which gives the scripted replies in order.

    A reply is text, or a dict with a tool's `name` and `input`. `asked` lists the agent's requests.
    """

    def __init__(self, folder, server):
        self.home, self.project = folder / "home", folder / "shop"
        self.settings = self.home / ".claude" / "settings.json"
        self.base_url = server.url.removesuffix("/v1")
        self.asked = []
        self._replies = deque()
        server.routes["/v1/messages"] = self._answer
        self.settings.parent.mkdir(parents=True)
        subprocess.run(["git", "init", "--quiet", self.project], check=True)
        # These are the answers to the questions of a first launch.
        answers = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": [_KEY]},
            "projects": {str(self.project): {"hasTrustDialogAccepted": True}},
        }
        (self.home / ".claude.json").write_text(json.dumps(answers))

    def script(self, *replies):
        self._replies.extend(replies)

    def run(self, prompt, *options):
        """Run `claude -p`, as a script does. Return the launch's first request as text."""
        before = len(self.asked)
        subprocess.run(
            [PROGRAM, "-p", prompt, *options],
            **self._setting(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            timeout=_PATIENCE_SECONDS,
            check=True,
        )
        return json.dumps(self.asked[before], ensure_ascii=False)

    @contextmanager
    def terminal(self, *options):
        """Launch it as a person does, and leave with /exit."""
        ours, theirs = os.openpty()
        streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
        process = subprocess.Popen([PROGRAM, *options], **self._setting(), **streams, start_new_session=True)
        try:
            terminal = Terminal(ours, self.settings.parent)
            terminal.wait_for_screen("❯")
            yield terminal
            terminal.enter("/exit", lambda: process.poll() is not None)
        finally:
            process.kill()
            process.wait()
            os.close(ours)
            os.close(theirs)

    def _setting(self):
        env = {
            "HOME": str(self.home),
            "PATH": os.defpath,
            "TERM": "xterm-256color",
            "ANTHROPIC_BASE_URL": self.base_url,
            "ANTHROPIC_API_KEY": _KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            # The hooks run this checkout, with the embedder that is already on this machine.
            "PYTHONPATH": str(ROOT),
            "HF_HOME": HF_HOME,
            "HF_HUB_OFFLINE": "1",
        }
        return {"cwd": self.project, "env": env}

    def _answer(self, request):
        reply = "OK."
        if request.get("tools"):  # The client's own small requests, such as for a title, have none.
            self.asked.append(request)
            reply = self._replies.popleft() if self._replies else reply
        return Raw(list(_stream(reply, request["model"])), content_type="text/event-stream")


class Terminal:
    """The keyboard and the screen of a launch."""

    def __init__(self, descriptor, folder):
        self._descriptor, self._folder = descriptor, folder
        self._shown = b""

    def press(self, keys):
        self._shown = b""
        os.write(self._descriptor, keys.encode())

    def enter(self, text, is_taken):
        """Type a line, and press Return until `is_taken()`. A dialog ignores Return just after it opens."""
        self.press(text)
        self.wait_for_screen(*text.split())  # Sent together with the text, Return would be part of a paste.
        self.wait_until(is_taken, lambda: self.press("\r"))

    def say(self, text, answer):
        """Enter a line, and wait until the transcript holds `answer`."""
        transcripts = partial(self._folder.glob, "projects/*/*.jsonl")
        self.enter(text, lambda: any(answer.encode() in path.read_bytes() for path in transcripts()))

    def wait_for_screen(self, *words):
        """Wait until any of the words is drawn. Only changed cells are, so a word may come in pieces."""
        self.wait_until(lambda: any(word.encode() in self._shown for word in words))

    def wait_until(self, condition, each_second=lambda: None):
        for _ in range(_PATIENCE_SECONDS):
            each_second()
            until = time.monotonic() + 1
            while time.monotonic() < until:
                if condition():
                    return
                if select.select([self._descriptor], [], [], 0.1)[0]:
                    self._shown += os.read(self._descriptor, 65536)
        raise TimeoutError(f"Claude Code last drew: {self._shown[-3000:]!r}")


def _stream(reply, model):
    """The server-sent events of an Anthropic message with one block."""
    name = uuid.uuid4().hex
    if isinstance(reply, str):
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": reply}
    else:
        block = {"type": "tool_use", "id": f"toolu_{name}", "name": reply["name"], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(reply["input"])}
    usage = {"input_tokens": 11, "output_tokens": 7}
    message = {"id": f"msg_{name}", "type": "message", "role": "assistant", "model": model, "content": []}
    ending = {"stop_reason": "end_turn" if isinstance(reply, str) else "tool_use"}
    for kind, fields in {
        "message_start": {"message": {**message, "usage": usage}},
        "content_block_start": {"index": 0, "content_block": block},
        "content_block_delta": {"index": 0, "delta": delta},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": ending, "usage": usage},
        "message_stop": {},
    }.items():
        yield f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"
