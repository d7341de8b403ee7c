"""Runs jobs on real CPU workers while workers and the API are killed, a worker is frozen and the database crashes.

Exits with 1 unless every accepted job succeeds, no trial is stored twice and every takeover is in time.
"""

from __future__ import annotations

import argparse
import json
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import httpx
import sqlalchemy as sa
from installation import Installation, Postgres, Process, free_port, postgres, row_sum, until

from loomtune.service.store.database import Database, Row
from loomtune.service.store.schema import searches, trials, workers
from loomtune.tuner.records import key_of

LONGEST_TAKEOVER = 30


class FaultRun:
    def __init__(self, installation: Installation, server: Postgres | None, worker_count: int) -> None:
        self.installation, self.server, self.port = installation, server, free_port()
        self.accepted: list[str] = []
        self.takeovers: list[float] = []
        self.faults: Counter[str] = Counter()
        # All at once on an empty database, as a fleet's first start would be.
        self.workers = {each.process.pid: each for each in [self.start_worker() for _ in range(worker_count)]}
        self.api = self.start_api()
        self.database = installation.enter_context(closing(Database(installation.database_url)))
        self.http = installation.enter_context(httpx.Client(base_url=self.api.url, timeout=60, trust_env=False))
        for worker in self.workers.values():
            worker.logged("worker started")

    def start_worker(self) -> Process:
        return self.installation.start("worker", "--target", "cpu")

    def start_api(self) -> Process:
        return self.installation.start("serve", "--no-worker", "--port", self.port)

    def ask(self, method: str, path: str, **options: object) -> dict | None:
        """None while the API or the database is down."""
        with suppress(httpx.TransportError):
            if (response := self.http.request(method, path, **options)).status_code != 503:
                return response.raise_for_status().json()
        return None

    def submit(self, index: int, **budget: int) -> None:
        body = {"module": row_sum(8 + index, 256), "target": "cpu", **budget}
        self.accepted.append(until(lambda: self.ask("POST", "/v1/jobs", json=body))["id"])

    def submit_all(self, count: int) -> None:
        for index in range(count):
            self.submit(index, trials=2)
            time.sleep(0.25)

    def search_under_way(self) -> Row:
        """A new long search, once it has stored a trial and so has something to lose."""
        self.submit(1000 + self.faults.total(), trials=12, priority=1)
        query = sa.select(searches, workers.c.pid).join(workers, workers.c.id == searches.c.worker_id)
        query = query.where(searches.c.priority == 1, searches.c.trial_count > 0, searches.c.status == "running")
        return until(lambda: self.first(query), 300)

    def first(self, query: sa.Select) -> Row | None:
        with self.database.read() as connection:
            return connection.execute(query).first()

    def await_takeover(self, search: Row) -> None:
        started = time.monotonic()
        is_taken = sa.or_(searches.c.worker_id != search.worker_id, searches.c.status == "succeeded")
        taken = until(lambda: self.first(searches.select().where(searches.c.id == search.id, is_taken)))
        if taken.worker_id != search.worker_id:
            self.takeovers.append(round(time.monotonic() - started, 1))
        until(lambda: self.first(searches.select().where(searches.c.id == search.id, searches.c.status != "running")))

    def kill_worker(self) -> None:
        search = self.search_under_way()
        self.workers.pop(search.pid).process.kill()
        replacement = self.start_worker()
        self.workers[replacement.process.pid] = replacement
        self.await_takeover(search)

    def freeze_worker(self) -> None:
        search = self.search_under_way()
        process = self.workers[search.pid].process
        with ExitStack() as held:
            # SQLite cannot take its one write lock away from a frozen process, so this one must not be holding it.
            if self.database.is_sqlite:
                held.enter_context(self.database.write())
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.05)
        try:
            self.await_takeover(search)
        finally:
            process.send_signal(signal.SIGCONT)

    def kill_api(self) -> None:
        self.api.process.kill()
        self.api.process.wait()
        self.api = self.start_api()
        self.api.logged("serving")

    def crash_database(self) -> None:
        assert self.server
        self.search_under_way()
        self.server.crash()
        time.sleep(3)
        self.server.start()

    def inflict(self, rounds: int) -> None:
        faults = [self.kill_worker, self.kill_api, self.freeze_worker, *[self.crash_database] * bool(self.server)]
        for fault in faults * rounds:
            fault()
            self.faults[fault.__name__] += 1

    def ending(self, job_id: str) -> str | None:
        job = self.ask("GET", f"/v1/jobs/{job_id}", params={"wait": 30})
        return job["status"] if job and job["status"] not in ("queued", "running") else None

    def verdict(self) -> dict[str, object]:
        endings = Counter(until(lambda each=each: self.ending(each), 180) for each in self.accepted)
        with self.database.read() as connection:
            stored = Counter((row.search_id, key_of(row.candidate)) for row in connection.execute(trials.select()))
            counted = connection.scalar(sa.select(sa.func.sum(searches.c.trial_count)))
        repeated = stored.total() - len(stored)
        survivors = sum(worker.process.poll() is None for worker in self.workers.values())
        is_sound = not repeated and counted == stored.total() and survivors == len(self.workers)
        is_prompt = 0 < max(self.takeovers, default=0) <= LONGEST_TAKEOVER
        return {
            "passed": is_sound and is_prompt and set(endings) == {"succeeded"},
            "jobs": endings,
            "faults": self.faults,
            "trials": stored.total(),
            "stored_twice": repeated,
            "takeover_seconds": self.takeovers,
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=["postgresql", "sqlite"], default="postgresql")
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3, help="times that each fault is inflicted")
    parser.add_argument("--worker-timeout", type=float, default=10)
    options, started = parser.parse_args(), time.monotonic()
    with ExitStack() as stack:
        server = stack.enter_context(postgres()) if options.database == "postgresql" else None
        installation = Installation(server and server.url, worker_timeout_seconds=options.worker_timeout)
        stack.enter_context(installation)
        result: dict[str, object] = {"passed": False}
        try:
            run = FaultRun(installation, server, options.workers)
            with ThreadPoolExecutor(1) as pool:
                submitting = pool.submit(run.submit_all, options.jobs)
                run.inflict(options.rounds)
                submitting.result()
            result = run.verdict()
        finally:
            if not result["passed"]:
                installation.print_logs()
    print(json.dumps({"database": options.database, **result, "seconds": round(time.monotonic() - started)}))
    return 0 if result["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
