"""Tunes every static, unscheduled function in a folder of modules, and reports those that get no verified kernel.

    python bench/tune_all.py ../shared/conformance/modules

Several engines share the device, so the latencies mean nothing and are not shown. Candidates that were wrong, crashed
or did not build are listed too, as are functions that only the default schedule could serve.
"""

from __future__ import annotations

import argparse
import fnmatch
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import For, Function
from loomtune.compiler.ir.key import workload_key
from loomtune.compiler.ir.stmt import SERIAL
from loomtune.compiler.ir.traverse import walk
from loomtune.compiler.script import parse
from loomtune.tuner import devices
from loomtune.tuner.candidates import DEFAULT
from loomtune.tuner.devices.host import usable_cores
from loomtune.tuner.engine import Engine
from loomtune.tuner.records import OK, REFUSED, Task


def _is_plain(function: Function) -> bool:
    is_scheduled = any(isinstance(stmt, For) and stmt.kind != SERIAL for stmt in walk(function.body))
    return not (function.symbols or function.is_handwritten or is_scheduled)


def tasks(paths: list[Path], trials: int, strategy: str) -> Iterator[tuple[str, Task]]:
    seen = set()
    for path in paths:
        text = path.read_text("utf-8-sig")
        for name, function in parse(text).functions.items():
            if _is_plain(function) and (key := workload_key(function)) not in seen:
                seen.add(key)
                yield f"{path.stem}:{name}", Task(text, name, trials=trials, strategy=strategy)


def tune(engine: Engine, label: str, task: Task) -> Counter[str]:
    trials = []
    try:
        with engine.search(task) as search:
            while not search.is_done:
                trials += search.round()
            outcome = search.finish()
    except RefusalError as error:
        print(f"{label} FAILED: {error}", flush=True)
        return Counter(failed=1)
    faulty = [trial for trial in (*trials, *outcome.finalists) if trial.status not in (OK, REFUSED)]
    for trial in {trial.status: trial for trial in faulty}.values():
        print(f"{label} {trial.status}: {trial.reason[:200]!r} {trial.key}", flush=True)
    if outcome.best is None:
        print(f"{label} FAILED: {outcome.reason[:400]}", flush=True)
    elif outcome.best.candidate[0]["rule"] == DEFAULT:
        print(f"{label} has only the default schedule: {trials[0].reason[:200]!r} {trials[0].key}", flush=True)
    return Counter([*(f"{trial.status} trials" for trial in trials), "tuned" if outcome.best else "failed"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("modules", nargs="*", default=["*"], help="patterns of names")
    parser.add_argument("--target", default=None)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--strategy", default="default", help="random reaches the rules' rarer corners")
    options = parser.parse_args()
    target, start = options.target or devices.default_target(), time.perf_counter()
    paths = sorted(options.folder.glob("*.py"))
    paths = [path for path in paths if any(fnmatch.fnmatch(path.stem, pattern) for pattern in options.modules)]
    waiting = list(tasks(paths, options.trials, options.strategy))[::-1]
    engines = max(usable_cores() // 3, 1) if target == "cuda" else 1

    def work(_: int) -> Counter[str]:
        counts: Counter[str] = Counter()
        with Engine(target, processes=max(usable_cores() // engines, 1)) as engine:
            while waiting:
                counts += tune(engine, *waiting.pop())
        return counts

    with ThreadPoolExecutor(engines) as threads:
        counts = sum(threads.map(work, range(engines)), Counter[str]())
    print(
        f"{', '.join(f'{count} {what}' for what, count in counts.most_common())} in {time.perf_counter() - start:.0f} s"
    )
    return int(bool(counts["failed"]))


if __name__ == "__main__":
    sys.exit(main())
