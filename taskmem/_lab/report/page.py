"""Puts the page together: one HTML document that holds its style, its script and its data."""

import base64
import hashlib
import json
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from importlib import resources
from string import Template
from typing import Any

from taskmem._core.runtime.threads import batches
from taskmem._lab.report.answers import answers_to, by_tag, outcomes_of
from taskmem._lab.report.entries import advice_of, whole_runs
from taskmem._lab.summary import Json, groups_of, summary_of
from taskmem._memory import TaskMem, service_of

RUNS_A_READ = 50
_TAGS = 5


async def overview_of(memory: TaskMem, tags: Mapping[str, str] | None = None) -> Json:
    """Return the report page's data, without the runs' messages. `rows` lists run ids, newest first."""
    service = service_of(memory)
    found, summary = await summary_of(service, tags or {})
    answers = answers_to(summary)
    for name, _ in Counter(name for run in found for name in run.episode.labels).most_common(_TAGS):
        answers[f"by {name}"] = by_tag(name, groups_of(found, name))
    return {
        "made": time.time(),
        "scope": {"user": service.scope.user, "project": service.scope.project, "tags": tags or {}},
        "read_only": service.parts.db.read_only,
        "outcomes": outcomes_of(summary),
        "projects": [name for name, _ in Counter(run.episode.scope.project for run in found).most_common()],
        "answers": {name: asdict(answer) for name, answer in answers.items()},
        "advice": await advice_of(service, summary["playbook"]["rules"], found),
        "rows": [run.episode.id for run in found],
    }


async def render_report(
    memory: TaskMem, *, episodes: int = 500, megabytes: float = 25, tags: Mapping[str, str] | None = None
) -> str:
    """Return the report as HTML that needs no server.

    It holds the newest `episodes` runs and the runs that advice cites, as far as they fit in `megabytes`.
    """
    service, overview = service_of(memory), await overview_of(memory, tags)
    cited = [row for item in overview["advice"] for row in item["runs"]] if episodes else []
    room, runs, prompts = megabytes * 1e6, list[Json](), dict[str, int]()
    for page in batches([*dict.fromkeys((*overview["rows"][:episodes], *cited))], RUNS_A_READ):
        before = len(runs)
        for run in await service.read(partial(whole_runs, service.scope, page)):
            prompt = run.pop("prompt")  # Most runs share theirs, so the file has each once.
            if (size := len(_json([run, "" if prompt in prompts else prompt]).encode())) <= room:
                runs.append(run | {"prompt": prompts.setdefault(prompt, len(prompts))})
                room -= size
        if len(runs) == before:
            break
    return page_of({"overview": overview, "file": {"runs": runs, "prompts": [*prompts]}})


def page_of(data: Json) -> str:
    """Return the HTML. Unless `data` has the runs under `file`, the page fetches them from the proxy."""

    def text(name: str) -> str:
        return (resources.files(__package__) / name).read_text(encoding="utf-8")

    style = text("page.css")
    script = "".join(text(f"{name}.js") for name in ("dom", "overview", "runs", "actions", "app"))
    return Template(text("page.html")).substitute(
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
        connect="'none'" if "file" in data else "'self'",
        data=_json(data),
    )


def _json(value: Any) -> str:
    """Return JSON with `<` escaped, so that stored text cannot close the script element around it."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
