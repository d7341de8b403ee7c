"""Times best-schedule lookups by key on a small and a large database, beside /healthz and during a large parse."""

from __future__ import annotations

import argparse
import http.client
import json
import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
from installation import Installation, module_of, postgres, row_sum
from standin import StandInEngine

from loomtune.service.core import Service
from loomtune.service.models import JobRequest
from loomtune.service.settings import Settings
from loomtune.service.store.schema import digest, searches, trials, workloads
from loomtune.service.worker.process import Worker

TRIALS_PER_SEARCH = 100
CLIENTS = 4


def fill(database_url: str, trial_count: int) -> list[str]:
    """Stores one search through a worker, and copies it under other keys. Returns the keys."""
    settings = Settings(database_url=database_url)
    with closing(Service(settings)) as service:
        worker = Worker(settings, service.queues, service.signals, StandInEngine(TRIALS_PER_SEARCH, padding_lines=20))
        service.job(service.submit(JobRequest(module=row_sum(), trials=TRIALS_PER_SEARCH)).id, wait=60)
        worker.stop()
        with service.database.read() as connection:
            rows = {
                table: connection.execute(table.select()).mappings().all() for table in (workloads, searches, trials)
            }
        keys = [digest(index) for index in range(trial_count // TRIALS_PER_SEARCH)]
        names = {workloads: ["key"], searches: ["id", "workload_key"], trials: ["search_id"]}
        for start in range(0, len(keys), 100):
            with service.database.write() as connection:
                for table, originals in rows.items():
                    changes = [dict.fromkeys(names[table], key) for key in keys[start : start + 100]]
                    connection.execute(table.insert(), [{**row, **each} for each in changes for row in originals])
    return keys


def request_times(url: str, paths: Sequence[str], goes_on: Callable[[], bool]) -> list[float]:
    times = []
    with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        while goes_on():
            started = time.perf_counter()
            connection.request("GET", random.choice(paths))
            response = connection.getresponse()
            body = response.read()
            times.append(time.perf_counter() - started)
            assert response.status == 200, body
    return times


def load(url: str, paths: Sequence[str], clients: int, seconds: float) -> list[float]:
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(clients) as pool:
        each = pool.map(lambda _: request_times(url, paths, lambda: time.monotonic() < deadline), range(clients))
        return [taken for times in each for taken in times]


def during_parse(url: str, paths: Sequence[str]) -> dict[str, float]:
    text = module_of(*(row_sum(8 + index, name=f"f{index}") for index in range(5000)))
    started = time.monotonic()
    with ThreadPoolExecutor(1) as pool, httpx.Client(timeout=120, trust_env=False) as client:
        posted = pool.submit(client.post, f"{url}/v1/schedules/apply?function=f0", content=text)
        times = request_times(url, paths, lambda: not posted.done())
        posted.result().raise_for_status()
    return {
        "module_bytes": len(text),
        "seconds": round(time.monotonic() - started, 1),
        "median_ms": round(statistics.median(times) * 1e3, 2),
        "slowest_ms": round(max(times) * 1e3, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=["postgresql", "sqlite"], default="postgresql")
    parser.add_argument("--trials", type=int, nargs=2, default=[10_000, 1_000_000], metavar=("FEW", "MANY"))
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args()
    with ExitStack() as stack:
        cases = {}
        for count in options.trials:
            server = stack.enter_context(postgres()) if options.database == "postgresql" else None
            installation = stack.enter_context(Installation(server and server.url))
            paths = [f"/v1/workloads/{key}/best?target=cpu" for key in fill(installation.database_url, count)]
            url = installation.start("serve", "--no-worker", "--port", 0).url
            cases[f"lookup, {count} trials"] = (url, paths)
        cases["healthz"] = (url, ["/healthz"])
        latencies, rates = {name: [] for name in cases}, {name: [] for name in cases}
        # The cases take turns, so that a busy spell of the machine falls on all alike.
        for _ in range(options.turns):
            for name, case in cases.items():
                latencies[name] += load(*case, 1, 0.5)
                rates[name].append(len(load(*case, CLIENTS, 1)))
        for name in cases:
            median, rate = round(statistics.median(latencies[name]) * 1e3, 3), statistics.median(rates[name])
            print(json.dumps({"database": options.database, "case": name, "median_ms": median, "per_second": rate}))
        print(json.dumps({"database": options.database, "case": "lookup during a parse", **during_parse(url, paths)}))


if __name__ == "__main__":
    main()
