"""Tunes operators for this CPU, then times each winner in turns with PyTorch, and products with NumPy's BLAS too.

    python bench/cpu.py 'softmax*' 'matmul_1024*' --seconds 10

Each figure is the median over rounds of the mean time of a call from Python, on the same warm inputs. PyTorch
allocates its result in each call; NumPy and the tuned kernel write to an array that exists.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import statistics
import time
import timeit
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from cpu_cases import CASES, OPERATORS, Case

from loomtune.compiler.script import parse, select_function
from loomtune.compiler.target import Target
from loomtune.tuner.build import build
from loomtune.tuner.engine import Engine
from loomtune.tuner.records import Outcome, Task
from loomtune.tuner.runtime.cpu import CpuProgram
from loomtune.tuner.runtime.plan import evaluate

_ROUND_SECONDS = 0.04
# Idle BLAS and OpenMP threads spin for a while, and would take cores from whoever is timed next.
_REST_SECONDS = 0.15


def tune(engine: Engine, case: Case, seconds: float | None) -> Outcome:
    with engine.search(Task(case.module, seconds=seconds)) as search:
        while not search.is_done:
            search.round()
        return search.finish()


def contenders(case: Case, target: Target, schedule: str) -> dict[str, Callable[[], Any]]:
    """Checks the kernel against PyTorch on the way."""
    built = build(select_function(parse(case.module), None), target, schedule)
    *inputs, output = tensors = [
        torch.randn([evaluate(size, ()) for size in param["shape"]]).to(getattr(torch, param["dtype"]))
        for param in built.plan["params"]
    ]
    tensors += [torch.zeros(evaluate(each["nbytes"], ()), dtype=torch.uint8) for each in built.plan["workspace"]]
    call = CpuProgram(built.plan, built.binary).bind([tensor.data_ptr() for tensor in tensors])
    call.keep_alive = tensors
    peer = OPERATORS[case.operator].peer
    call()
    expected = peer(torch, *(tensor.double() for tensor in inputs)).double()
    roundoff = torch.finfo(output.dtype).eps if output.is_floating_point() else 0
    tolerance = max(roundoff, 1e-4) * float(expected.abs().max())
    torch.testing.assert_close(output.double(), expected, rtol=0, atol=tolerance)
    found = {"loomtune": call, "pytorch": lambda: peer(torch, *inputs)}
    if case.operator in ("matmul", "gemv"):
        arrays = [tensor.numpy() for tensor in (*inputs, output)]
        found["numpy"] = lambda: np.matmul(*arrays)
    return found


def in_turns(calls: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Microseconds."""
    repeats = {name: int(_ROUND_SECONDS / min(timeit.repeat(call, number=1))) + 1 for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(_REST_SECONDS)
            call()
            times[name].append(timeit.timeit(call, number=repeats[name]) / repeats[name] * 1e6)
    return {name: round(statistics.median(each), 2) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="which cases to run")
    parser.add_argument("--seconds", type=float, help="of tuning for each case; by default the search stops itself")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with Engine("cpu") as engine:
        torch.set_num_threads(engine.info.target.processors)
        for case in CASES:
            if not any(fnmatch.fnmatch(case.name, pattern) for pattern in options.patterns):
                continue
            outcome = tune(engine, case, options.seconds)
            record: dict[str, Any] = {"case": case.name, "tuning_seconds": round(outcome.seconds, 1)}
            if outcome.best is not None:
                record["us"] = times = in_turns(
                    contenders(case, engine.info.target, outcome.best.schedule), options.rounds
                )
                peers = [time for name, time in times.items() if name != "loomtune"]
                record |= {"speedup": round(min(peers) / times["loomtune"], 2), "candidate": outcome.best.candidate}
            print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
