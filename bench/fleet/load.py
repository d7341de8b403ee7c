"""Measures what one worker costs PostgreSQL, idle and busy, and what the service adds to a job's time.

The worker is real but its engine makes up trials, at the rate and size of a GPU's. Linux only: it reads /proc.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import httpx
import sqlalchemy as sa
from installation import Installation, Postgres, postgres, row_sum
from standin import StandInEngine

from loomtune.service.core import Service
from loomtune.service.settings import Settings
from loomtune.service.worker.process import Worker

TRIALS_PER_SECOND = 70
SEARCH_SECONDS = 2
_COUNTERS = sa.text(
    "SELECT sum(xact_commit + xact_rollback), pg_current_wal_lsn() - '0/0', pg_database_size(current_database()) "
    "FROM pg_stat_database"
)


def processor_seconds(server: Postgres) -> float:
    """Of the server, its children, and those of its children that have ended."""
    leader = (server.folder / "data" / "postmaster.pid").read_text().split()[0]
    children = Path(f"/proc/{leader}/task/{leader}/children").read_text().split()
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in (leader, *children)]
    return sum(int(ticks) for each in fields for ticks in each[11:15]) / os.sysconf("SC_CLK_TCK")


def measure(service: Service, server: Postgres, seconds: float, act: Callable[[], object]) -> dict[str, float]:
    def counters() -> list[float]:
        with service.database.read() as connection:
            return [time.monotonic(), processor_seconds(server), *map(float, connection.execute(_COUNTERS).one())]

    before = counters()
    while time.monotonic() < before[0] + seconds:
        act()
    elapsed, *changes = (late - early for early, late in zip(before, counters(), strict=True))
    names = ["cores", "transactions_per_second", "wal_bytes_per_second", "stored_bytes_per_second"]
    rates = {name: round(change / elapsed, 4) for name, change in zip(names, changes, strict=True)}
    # One more listens for signals.
    return rates | {"worker_connections": service.database.engine.pool.checkedin() + 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    seconds, sizes = parser.parse_args().seconds, itertools.count(8)
    with postgres() as server, Installation(server.url) as installation:
        url = installation.start("serve", "--no-worker", "--port", 0).url
        settings, engine = Settings(database_url=server.url), StandInEngine(TRIALS_PER_SECOND // 2, 1, 20)
        service = installation.enter_context(closing(Service(settings)))
        installation.callback(Worker(settings, service.queues, service.signals, engine).stop)
        client = installation.enter_context(httpx.Client(base_url=url, timeout=90, trust_env=False))

        def job(trials: int = TRIALS_PER_SECOND * SEARCH_SECONDS) -> float:
            started = time.perf_counter()
            posted = client.post("/v1/jobs", json={"module": row_sum(next(sizes)), "trials": trials}).json()
            assert client.get(f"/v1/jobs/{posted['id']}?wait=60").json()["status"] == "succeeded"
            return time.perf_counter() - started

        job()
        print(json.dumps({"case": "idle", **measure(service, server, seconds, lambda: time.sleep(1))}))
        print(json.dumps({"case": "busy", **measure(service, server, seconds, job)}))
        engine.pace = 0
        overhead = round(statistics.median(job(1) for _ in range(30)) * 1e3, 1)
        print(json.dumps({"case": "POST to result of a search that takes no time", "median_ms": overhead}))


if __name__ == "__main__":
    main()
