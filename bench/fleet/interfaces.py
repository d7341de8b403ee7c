"""Times what a user waits for, on the cpu target: whole commands, and requests to a server that has a worker.

Each figure is the least of several runs. Prints JSON lines.
"""

from __future__ import annotations

import argparse
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack

import httpx
import numpy as np
from installation import Installation, module_of, postgres, row_sum

_rows = itertools.count(64)


def report(case: str, act: Callable[[], object], runs: int) -> None:
    """`act` may return its own time."""
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        result = act()
        times.append(result if isinstance(result, float) else time.perf_counter() - started)
    print(json.dumps({"case": case, "ms": round(min(times) * 1e3, 1)}), flush=True)


def commands(installation: Installation, runs: int) -> None:
    def command(line: str, module: str) -> None:
        name, *options = line.split()
        arguments = [sys.executable, "-P", "-m", "loomtune.service", name, "-", *options]
        place = {"env": installation.environment, "cwd": installation.folder}
        done = subprocess.run(arguments, input=module.encode(), capture_output=True, **place)
        assert done.returncode == 0, done.stderr.decode()

    np.savez(installation.folder / "in.npz", A=np.ones((8, 64), np.float32))
    command("tune --target cpu --trials 1", row_sum())
    report("tune, one trial", lambda: command("tune --target cpu --trials 1", row_sum(next(_rows))), runs)
    report("tune, answered from the database", lambda: command("tune --target cpu", row_sum()), runs)
    for line in ("best --target cpu", "apply", "run --target cpu --inputs in.npz --outputs out.npz"):
        report(line.split()[0], lambda line=line: command(line, row_sum()), runs)


def requests(installation: Installation, runs: int) -> None:
    server = installation.start("serve", "--port", 0, "--target", "cpu")
    server.logged("worker started")
    http = installation.enter_context(httpx.Client(base_url=f"{server.url}/v1", timeout=120, trust_env=False))

    def post(path: str, module: str) -> dict:
        return http.post(path, content=module).raise_for_status().json()

    def until_task(condition: Callable[[dict], object]) -> float:
        started, seconds = time.perf_counter(), None
        with http.stream("GET", f"jobs/{post('jobs?trials=3', row_sum(next(_rows)))['id']}/events") as events:
            for line in events.iter_lines():
                if seconds is None and line.startswith("data:") and condition(json.loads(line[5:])["tasks"][0]):
                    seconds = time.perf_counter() - started
        assert seconds
        return seconds

    report("POST to running", lambda: until_task(lambda task: task["status"] != "queued"), runs)
    report("POST to first trial", lambda: until_task(lambda task: task["trials"]), runs)
    report("POST to result, three trials", lambda: until_task(lambda task: task["status"] == "succeeded"), runs)
    report("POST /v1/jobs, answered from the database", lambda: post("jobs", row_sum()), runs)
    report("POST /v1/best", lambda: post("best", row_sum()), runs)
    report("POST /v1/best, in other names", lambda: post("best", row_sum(block=f"b{next(_rows)}")), runs)

    def large() -> float:
        module, started = module_of(*(row_sum(next(_rows), name=f"f{n}") for n in range(500))), time.perf_counter()
        job, seconds = post("jobs", module), time.perf_counter() - started
        post(f"jobs/{job['id']}/cancel", "")
        return seconds

    report("POST /v1/jobs, 500 new functions", large, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=["postgresql", "sqlite"], default="sqlite")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    with ExitStack() as stack:
        server = stack.enter_context(postgres()) if options.database == "postgresql" else None
        installation = stack.enter_context(Installation(server and server.url))
        commands(installation, options.runs)
        requests(installation, options.runs)


if __name__ == "__main__":
    main()
