"""Measures the search loop itself: trials a second, each phase, memory over many trials, and warm starts.

python bench/throughput.py MODULE [--trials 5000] [--near OTHER_MODULE]
"""

from __future__ import annotations

import argparse
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path

from loomtune.compiler.script import parse, select_function
from loomtune.tuner import devices, workload
from loomtune.tuner.engine import Engine
from loomtune.tuner.records import OK, Neighbour, Task, Trial


def resident_mib(engine: Engine) -> dict[str, int]:
    def of(pid: int | None) -> int:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) if pid else 0
        return pages * os.sysconf("SC_PAGE_SIZE") >> 20

    builders = max(of(child.pid) for child in engine.pool.children)
    return {"worker": of(os.getpid()), "device": of(engine.station.pid), "largest_builder": builders}


def report(label: str, engine: Engine, task: Task, neighbours: Sequence[Neighbour] = ()) -> list[Trial]:
    trials: list[Trial] = []
    with engine.search(task, neighbours=neighbours) as search:
        while not search.is_done:
            trials += search.round()
        outcome = search.finish()
        memory = resident_mib(engine)
    verified = len({trial.digest for trial in trials if trial.status == OK})
    record = {
        "run": label,
        "trials": len(trials),
        "verified_per_second": round(verified / outcome.seconds, 1),
        "seconds": round(outcome.seconds, 2),
        "latency_us": outcome.best and outcome.best.latency_us,
        "reason": outcome.reason,
        "median_ms": {phase: round(search.pipeline.usual(phase) * 1e3, 1) for phase in search.pipeline.durations},
        "resident_mib": memory,
    }
    print(json.dumps(record), flush=True)
    return trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("module", type=Path)
    parser.add_argument("--target", default=None)
    parser.add_argument("--trials", type=int, default=0, help="then search again and again until this many are done")
    parser.add_argument("--seconds", type=float, help="then search once with this budget")
    parser.add_argument("--near", type=Path, help="a module of a similar shape, to tune cold and then warm")
    options = parser.parse_args()
    text, start = options.module.read_text(), time.perf_counter()
    with Engine(options.target or devices.default_target()) as engine:
        engine.wait_until_warm()
        print(json.dumps({"device": engine.info.model, "start_up_seconds": round(time.perf_counter() - start, 2)}))
        trials = report("default", engine, Task(text))
        if options.near:
            report("cold", engine, task := Task(options.near.read_text()))
            report("warm", engine, task, [Neighbour(workload.features(select_function(parse(text), None)), trials)])
        if options.seconds:
            report("budget", engine, Task(text, seconds=options.seconds))
        done = 0
        while done < options.trials:
            task = Task(text, trials=min(options.trials - done, 500), strategy="random", seed=done)
            done += len(report(f"from trial {done}", engine, task))


if __name__ == "__main__":
    main()
