"""Reads a worker's resident memory as it searches one new shape after another. Prints JSON lines."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
from pathlib import Path

import httpx
from installation import Installation, row_sum


def resident_mib(pid: int | str) -> int:
    return int(Path("/proc", str(pid), "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20


def children_of(pid: int) -> list[str]:
    return subprocess.check_output(["pgrep", "--parent", str(pid)], text=True).split()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--trials", type=int, default=8000)
    options = parser.parse_args()
    with Installation() as installation:
        server = installation.start("serve", "--no-worker", "--port", 0)
        pid, trials = installation.start("worker", "--target", options.target).process.pid, 0
        with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client:
            while trials < options.trials:
                module = row_sum(256 + trials, 4096)
                budget = {"target": options.target, "trials": min(options.trials, 400)}
                job = client.post("/v1/jobs", content=module, params=budget).raise_for_status().json()
                (task,) = client.get(f"/v1/jobs/{job['id']}", params={"wait": 100}).json()["tasks"]
                assert task["status"] == "succeeded", task
                trials += task["trials"]
                memory = {"worker_mib": resident_mib(pid), "children_mib": sum(map(resident_mib, children_of(pid)))}
                print(json.dumps({"trials": trials, **memory}), flush=True)


if __name__ == "__main__":
    main()
