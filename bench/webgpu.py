"""Tunes float32 sums, softmaxes and a product for WebGPU and for CUDA, and prints their times side by side.

    python bench/webgpu.py --seconds 5

Both targets are timed by the tuner: on the device's clock, over rotating copies of the operands.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
from collections import Counter
from pathlib import Path
from typing import Any

from cpu_cases import Case

from loomtune.tuner import devices
from loomtune.tuner.engine import Engine
from loomtune.tuner.records import OK, Task

CASES = [
    Case("sum", {"k": 2**24}),
    Case("softmax", {"i": 4096, "k": 4096}),
    Case("matmul", {"i": 1024, "j": 1024, "k": 1024}),
]


def tune(engine: Engine, case: Case, seconds: float | None) -> dict[str, Any]:
    trials = []
    with engine.search(Task(case.module, seconds=seconds)) as search:
        while not search.is_done:
            trials += search.round()
        outcome = search.finish()
    return {
        "case": case.name,
        "device": f"{engine.info.model}, {engine.info.toolkit}",
        "us": outcome.best and outcome.best.latency_us,
        "candidate": outcome.best and outcome.best.candidate,
        "seconds": round(outcome.seconds, 1),
        "outcomes": Counter(trial.status if trial.status == OK else trial.reason[:300] for trial in trials),
        "trials": [(trial.latency_us, trial.candidate) for trial in trials],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="which cases to run")
    parser.add_argument("--seconds", type=float, help="of tuning for each case; by default the search stops itself")
    parser.add_argument("--targets", nargs="+", default=[kind for kind in ("webgpu", "cuda") if devices.count(kind)])
    parser.add_argument("--log", type=Path, help="a file to add every trial to")
    options = parser.parse_args()
    cases = [case for case in CASES if any(fnmatch.fnmatch(case.name, pattern) for pattern in options.patterns)]
    for target in options.targets:
        with Engine(target) as engine:
            engine.wait_until_warm()
            for case in cases:
                record = {"target": target, **tune(engine, case, options.seconds)}
                if options.log:
                    with options.log.open("a") as log:
                        print(json.dumps(record), file=log)
                print(json.dumps(record | {"trials": len(record["trials"])}), flush=True)


if __name__ == "__main__":
    main()
