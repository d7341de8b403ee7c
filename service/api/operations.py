"""Health and Prometheus metrics."""

from collections.abc import Iterator

import sqlalchemy as sa
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from loomtune.service.api.access import READ
from loomtune.service.api.context import service_of
from loomtune.service.store import fleet
from loomtune.service.store.database import Database, Now
from loomtune.service.store.schema import platforms, searches, workers

router = APIRouter()

_PROBE = sa.select(sa.literal_column("1", sa.Integer))


class Metrics(Collector):
    """The fleet's figures come from the database, so every server reports the same and workers need no port."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.registry = CollectorRegistry()
        self.registry.register(self)
        labels = ["method", "route", "status"]
        self.requests = Histogram("loomtune_request_seconds", "Time to answer", labels, registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        counts = GaugeMetricFamily("loomtune_searches", "Searches", labels=["target", "status"])
        trials = CounterMetricFamily("loomtune_trials", "Trials stored")
        waits = GaugeMetricFamily("loomtune_longest_wait_seconds", "Age of the oldest queued search", labels=["target"])
        members = GaugeMetricFamily("loomtune_workers", "Workers", labels=["target", "device", "status"])
        kinds = searches.c["target", "status"]
        age = (Now() - sa.func.min(searches.c.created_at)).label("age")
        totals = sa.select(
            *kinds, sa.func.count().label("number"), sa.func.sum(searches.c.trial_count).label("made"), age
        )
        states = sa.select(*platforms.c["target", "device"], fleet.STATUS).join(workers).where(~workers.c.is_private)
        listed = states.subquery()
        with self._database.read() as connection:
            stored = 0
            for row in connection.execute(totals.group_by(*kinds)):
                counts.add_metric([row.target, row.status], row.number)
                stored += row.made
                if row.status == "queued":
                    waits.add_metric([row.target], row.age)
            trials.add_metric([], stored)
            for *labels, count in connection.execute(sa.select(listed, sa.func.count()).group_by(*listed.c)):
                members.add_metric(labels, count)
        yield from (counts, trials, waits, members)


def _probe(database: Database) -> None:
    with database.read() as connection:
        connection.execute(_PROBE)


@router.get("/healthz")
async def health(http: Request) -> dict[str, str]:
    """200 while the database answers, else 503."""
    await run_in_threadpool(_probe, (await service_of(http)).database)
    return {"status": "ok"}


@router.get("/metrics", dependencies=[READ], response_class=PlainTextResponse)
def metrics(http: Request) -> Response:
    return Response(generate_latest(http.app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)
