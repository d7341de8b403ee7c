"""Tries a node as a user would, with curl: a server, a separate worker, a job, its best schedule, and a restart.

After the restart the worker is one that spoils two kernels, which must cost one trial each. Prints JSON lines.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from installation import Installation, row_sum


def curl(url: str, body: str | None = None) -> Any:
    sending = [] if body is None else ["--data-binary", "@-"]
    command = ["curl", "--silent", "--show-error", "--noproxy", "*", "--max-time", "100", *sending, url]
    answer = json.loads(subprocess.run(command, input=body or "", stdout=subprocess.PIPE, text=True, check=True).stdout)
    assert "detail" not in answer, answer
    return answer


def report(case: str, **figures: object) -> None:
    print(json.dumps({"case": case, **figures}), flush=True)


def tune(url: str, module: str, query: str) -> dict[str, Any]:
    started = time.monotonic()
    path = f"{url}/v1/jobs/{curl(f'{url}/v1/jobs?{query}', module)['id']}"
    job = curl(f"{path}?wait=90")
    seconds, [task] = time.monotonic() - started, job["tasks"]
    assert job["status"] == "succeeded", job
    trials = curl(f"{path}/trials")["items"]
    best = {name: task["best"][name] for name in ("device", "latency_us", "limit_us", "bytes_per_second")}
    report(query, seconds=round(seconds, 2), trials=Counter(each["status"] for each in trials), **best)
    return task | {"trials": trials}


def repeat_locally(installation: Installation, module: str, target: str) -> float:
    command = [sys.executable, "-P", "-m", "loomtune.service", "tune", "-", "--target", target, "--json"]
    started = time.monotonic()
    printed = subprocess.check_output(command, input=module, text=True, env=installation.environment)
    assert json.loads(printed)["tasks"][0]["is_reused"]
    return round(time.monotonic() - started, 2)


def rehearse(installation: Installation, module: str, target: str, seconds: float) -> None:
    started = time.monotonic()
    server = installation.start("serve", "--no-worker", "--port", 0)
    worker = installation.start("worker", "--target", target)
    worker.logged("worker started")
    report("started", url=server.url, seconds=round(time.monotonic() - started, 2))
    task = tune(server.url, module, f"target={target}&seconds={seconds:g}")
    assert curl(f"{server.url}/v1/best?target={target}", module) == task["best"]
    for process in (server, worker):
        process.process.terminate()
    assert [each.process.wait(20) for each in (server, worker)] == [0, 0]

    server = installation.start("serve", "--no-worker", "--port", 0)
    worker = installation.start("worker", "--target", target, program=Path(__file__).with_name("spoilt_worker.py"))
    assert curl(f"{server.url}/v1/best?target={target}", module) == task["best"]
    assert curl(f"{server.url}/v1/workloads/{task['workload']}/best?target={target}") == task["best"]
    report("the same record after a restart", schedule=task["best"]["schedule"])
    worker.logged("worker started")
    report("tune with no server, answered from the database", seconds=repeat_locally(installation, module, target))
    trials = tune(server.url, row_sum(512, 2048), f"target={target}&trials=12")["trials"]
    failed = [each for each in trials if each["status"] in ("crashed", "timeout")]
    report("faults", reasons=[f"{each['status']}: {each['reason']}" for each in failed])
    # Candidates with one source share one launch, and so its verdict.
    assert {each["status"] for each in failed} == {"crashed", "timeout"} and len(failed) < len(trials) / 2
    assert worker.process.poll() is None
    report("passed", seconds=round(time.monotonic() - started, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", type=Path)
    parser.add_argument("--target", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=4, help="for the module's search")
    options = parser.parse_args()
    with Installation() as installation:
        try:
            rehearse(installation, options.module.read_text(), options.target, options.seconds)
        except BaseException:
            installation.print_logs()
            raise


if __name__ == "__main__":
    main()
