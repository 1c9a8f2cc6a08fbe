"""How fast is it, against the peers and the floor? Airline steps: recall, then add, at each.

python benchmarks/speed.py DATA [--peer-python PYTHON]

The peers run only with --peer-python, the interpreter of an environment that holds evofabric and mem0ai.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from _data import read

ROWS = {
    "add_ms": "add, median ms",
    "recall_ms": "recall, median ms",
    "start_s": "start to first recall, s",
    "prompt_chars": "LLM prompt, median characters",
    "disk_kb": "disk a step, KB",
    "peak_mb": "peak memory, MB",
    "llm_calls": "LLM calls",
}


class ScriptedLLM(BaseHTTPRequestHandler):
    """Answers at once with words from its prompt, so that every library has something to keep."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    prompts: list[int] = []  # noqa: RUF012 - shared by all requests

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.prompts.append(sum(len(message["content"]) for message in request["messages"]))
        lines = request["messages"][-1]["content"].splitlines()
        answer = " ".join(max(lines, key=len).split()[2:22]) + "."
        if "response_format" in request:
            answer = json.dumps({"memory": [{"id": "0", "text": f"{len(self.prompts)}: {answer}"}]})
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": answer}}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        head = {"id": "scripted", "object": "chat.completion", "created": 0, "model": "scripted"}
        body = json.dumps({**head, "choices": [choice], "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


def run_arm(python: str, arm: str, job: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        job_file, store, result_file = (Path(name, part) for part in ("job.json", "store", "result.json"))
        job_file.write_text(json.dumps(job), encoding="utf-8")
        ScriptedLLM.prompts.clear()
        command = [python, Path(__file__).with_name("_speed_arms.py"), arm, job_file, store, result_file]
        started = time.time()
        done = subprocess.run(command, capture_output=True, text=True, cwd=name)
        if done.returncode:
            raise SystemExit(f"{arm} failed:\n{done.stderr[-3000:]}")
        disk = sum(file.stat().st_size for file in store.rglob("*") if file.is_file())
        return {**json.loads(result_file.read_bytes()), "started": started, "disk": disk}


def replay(python: str, arm: str, job: dict[str, Any]) -> dict[str, float]:
    result = run_arm(python, arm, job)
    return {
        "add_ms": 1000 * median(result["add"]),
        "recall_ms": 1000 * median(result["recall"]),
        "start_s": result["first_recall_at"] - result["started"],
        "prompt_chars": median(ScriptedLLM.prompts or [0]),
        "disk_kb": result["disk"] / len(result["add"]) / 1000,
        "peak_mb": result["peak_bytes"] / 1e6,
        "llm_calls": len(ScriptedLLM.prompts),
        "write_ms": 1000 * median(result["write"] or [0]),
        "steps": len(result["add"]),
    }


def crowd(agents: int, job: dict[str, Any]) -> dict[str, float]:
    result = run_arm(sys.executable, "taskmem", {**job, "agents": agents})
    lags = [1000 * lag for lag in result["lags"]]
    figures = {"lag_p99_ms": quantiles(lags, n=100)[-1], "lag_max_ms": max(lags)}
    return {"steps_a_second": result["steps_a_second"], **figures}


def medians(rounds: list[dict[str, float]]) -> dict[str, float]:
    return {name: median(each[name] for each in rounds) for name in rounds[0]}


def report(result: dict[str, Any]) -> None:
    arms = result["arms"]
    print(f"{'':32}" + "".join(f"{arm:>22}" for arm in arms) + "\n(in brackets: as a multiple of taskmem's)")
    for name, label in ROWS.items():
        ours = arms["taskmem"][name] or 1
        print(
            f"{label:32}" + "".join(f"{f'{a[name]:,.1f} ({a[name] / ours:.2f})':>22}" for a in arms.values())
        )
    for agents, figures in result["agents"].items():
        print(
            f"{agents:>2} agents: {figures['steps_a_second']:.0f} steps a second; event loop lag "
            f"p99 {figures['lag_p99_ms']:.1f} ms, at most {figures['lag_max_ms']:.1f} ms"
        )
    print(f"One bare Chroma write: {arms['floor']['write_ms']:.1f} ms")
    if stream := result.get("stream"):
        share = 1 - stream["llm_calls"] / stream["steps"]
        print(f"Of {stream['steps']:.0f} recalls on a replayed stream, {share:.0%} needed no LLM call.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds tau_airline.jsonl.gz")
    parser.add_argument("--peer-python", help="the interpreter for evofabric and mem0")
    parser.add_argument("--steps", type=int, default=108)
    parser.add_argument("--rounds", type=int, default=3, help="arms take turns; medians are reported")
    parser.add_argument("--stream", type=int, default=1000, help="steps in the replayed stream; 0 skips it")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    episodes = [row["messages"] for row in read(options.data, "tau_airline")]
    server = ThreadingHTTPServer(("127.0.0.1", 0), ScriptedLLM)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    llm = {"base_url": f"http://127.0.0.1:{server.server_port}/v1", "api_key": "none"}
    pythons = dict.fromkeys(("taskmem", "floor"), sys.executable)
    if options.peer_python:
        pythons |= dict.fromkeys(("evofabric", "mem0"), str(Path(options.peer_python).absolute()))
    job = {"llm": llm, "episodes": episodes[: options.steps // 2], "steps": options.steps}
    rounds = [
        {arm: replay(python, arm, job) for arm, python in pythons.items()} for _ in range(options.rounds)
    ]
    adding = {"llm": llm, "episodes": episodes[:64], "steps": 6}
    crowds = [{agents: crowd(agents, adding) for agents in (1, 64)} for _ in range(options.rounds)]
    result = {
        "arms": {arm: medians([each[arm] for each in rounds]) for arm in pythons},
        "agents": {agents: medians([each[agents] for each in crowds]) for agents in (1, 64)},
    }
    if options.stream:
        result["stream"] = replay(
            sys.executable, "taskmem", {**job, "episodes": episodes, "steps": options.stream}
        )
    report(result)
    if options.json:
        options.json.write_text(json.dumps(result, indent=2), encoding="utf-8")


if __name__ == "__main__":
    main()
