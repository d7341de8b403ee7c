"""Gets searches moving again: those of lost workers, and those on a queue that nobody serves."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence

import sqlalchemy as sa

from loomtune.service.store import fleet
from loomtune.service.store.database import Row
from loomtune.service.store.queue import Queues, search_of
from loomtune.service.store.schema import IS_ACTIVE, PLACED, samples, searches, workers

MOST_DEATHS = 3
_BATCH = 100

log = logging.getLogger(__name__)


def take_over(queues: Queues) -> None:
    # Listed before the workers are, so that one which has just started is not mistaken for a lost one.
    holders = queues.holders()
    if not holders:
        return
    with queues.database.read() as connection:
        live = set(connection.scalars(sa.select(workers.c.id).where(fleet.IS_LIVE)))
    lost = {workflow: worker for workflow, worker in holders.items() if worker not in live}
    if not lost:
        return
    with queues.moves() as moves:
        stopped = set(moves.connection.scalars(sa.select(workers.c.id).where(workers.c.state == "stopped")))
        for workflow, worker in lost.items():
            if (search := search_of(moves.connection, workflow)) is None:
                moves.outdated.append(workflow)
                continue
            deaths = search.deaths + (worker not in stopped)
            log.info("search taken over", extra={"search": search.id, "worker": worker, "deaths": deaths})
            if deaths < MOST_DEATHS:
                moves.place(search, search.queue, is_resumed=True, deaths=deaths)
            else:
                reason = f"{deaths} workers in a row died or froze while they had this task; the last was {worker}"
                moves.end(search, "failed", reason)


def hand_back(queues: Queues, workflow_id: str) -> None:
    with queues.moves() as moves:
        if search := search_of(moves.connection, workflow_id):
            moves.place(search, search.queue, is_resumed=True)


def adopt(queues: Queues, worker: Row, live: Sequence[Row], job_ids: Collection[str] | None = None) -> None:
    """Moves to the worker's queue what fits it and has no other taker; with `job_ids`, only for those jobs."""
    has_taker = [
        sa.and_(searches.c.queue == queue, searches.c.memory_bytes <= memory)
        for queue, memory in {(each.queue, each.memory_bytes) for each in (*live, worker)}
    ]
    query = sa.select(*PLACED, searches.c.device).where(
        IS_ACTIVE,
        searches.c.status == "queued",
        searches.c.target == worker.target,
        searches.c.memory_bytes <= worker.memory_bytes,
        sa.or_(searches.c.queue.is_(None), ~sa.or_(*has_taker)),
    )
    if job_ids is not None:
        query = query.where(searches.c.id.in_(sa.select(samples.c.search_id).where(samples.c.job_id.in_(job_ids))))
    with queues.database.read() as connection:
        waiting = connection.execute(query.order_by(searches.c.priority.desc(), searches.c.created_at)).all()
    fitting = [search for search in waiting if fleet.names_device(search.device, worker.device)]
    for start in range(0, len(fitting), _BATCH):
        with queues.moves() as moves:
            for search in fitting[start : start + _BATCH]:
                moves.place(search, worker.queue, is_resumed=search.generation > 0)
