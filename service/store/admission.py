"""Accepts and cancels jobs. Each sample is answered from the database, merged with a search under way, or queued."""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from loomtune.service.errors import QueueFullError
from loomtune.service.models import JobRequest
from loomtune.service.store import fleet
from loomtune.service.store.database import Now, Row, insert_new
from loomtune.service.store.queue import PLACED, Moves
from loomtune.service.store.schema import IS_ACTIVE, digest, jobs, platforms, samples, searches, tasks, workloads

if TYPE_CHECKING:
    from loomtune.service.intake import Sample, Submitted

_BUDGET = {"seconds", "trials", "strategy", "seed"}
_SPACE = {"schedule", "constants", "reference", "initial"}


class Admission:
    """One job on its way in. `workers` are those that may be given it."""

    def __init__(self, moves: Moves, request: JobRequest, target: str, workers: Sequence[Row], compiler: str) -> None:
        self._moves = moves
        self._connection = moves.connection
        self._request = request
        self._target = target
        self._workers = [worker for worker in workers if fleet.fits(worker, target, request.device, 0)]
        self._compiler = compiler
        self._own_space = request.model_dump(include=_SPACE, exclude_defaults=True)
        counts = sa.select(searches.c.queue, sa.func.count()).where(IS_ACTIVE).group_by(searches.c.queue)
        self._load = Counter(dict(self._connection.execute(counts).all()))

    def admit(self, functions: Sequence[Submitted], notices: Sequence[str], most_queued: int) -> str:
        job_id, request, before = uuid.uuid4().hex, self._request, self._load.total()
        job = {"target": self._target, "device": request.device, "priority": request.priority, "notices": notices}
        self._connection.execute(jobs.insert().values(id=job_id, created_at=Now(), **job))
        for position, function in enumerate(functions):
            task = {"job_id": job_id, "position": position}
            text = {"function": function.name, "script": function.script, "symbols": function.symbols}
            self._connection.execute(tasks.insert(), task | text)
            workload = self._workload(function)
            # One model for all samples, because together they make one dispatch table.
            queue = self._route(max(sample.memory_bytes for sample in function.samples))
            for sample in function.samples:
                search_id, is_reused = self._search(function, workload, sample, queue)
                link = {"search_id": search_id, "is_reused": is_reused, "is_cancelled": False}
                self._connection.execute(samples.insert(), task | link)
            if self._load.total() > max(before, most_queued):
                raise QueueFullError(
                    f"the queue has {before} searches and no room for this job; try again later "
                    f"(the limit of {most_queued} is the setting LOOMTUNE_MAX_QUEUE_LENGTH)"
                )
        return job_id

    def _workload(self, function: Submitted) -> Row:
        text = {"name": function.name, "script": function.script, "symbols": function.symbols}
        self._connection.execute(
            insert_new(self._connection, workloads).values(key=function.key, created_at=Now(), **text)
        )
        return self._connection.execute(workloads.select().where(workloads.c.key == function.key)).one()

    def _route(self, memory_bytes: int) -> str | None:
        sizes = Counter(worker.queue for worker in self._workers if worker.memory_bytes >= memory_bytes)
        return min(sizes, key=lambda queue: (self._load[queue] + 1) / sizes[queue], default=None)

    def _search(self, function: Submitted, workload: Row, sample: Sample, queue: str | None) -> tuple[str, bool]:
        request = self._request
        # A user's trace and checks speak of the user's own names. The rules can work in anyone's.
        text: Submitted | Row = function if self._own_space else workload
        options = self._own_space.copy()
        if request.constants or request.reference:
            options |= {"text": request.module, "function": function.name}
        place = {
            "workload_key": function.key,
            "target": self._target,
            "sizes": ",".join(map(str, sample.sizes)),
            "space": digest(options, text.script) if options else "",
        }
        if not request.more and (answer := self._answer(place)):
            return answer, True
        options |= request.model_dump(include=_BUDGET) | {"sizes": dict(zip(text.symbols, sample.sizes, strict=True))}
        fingerprint = digest(place, options, request.device and request.device.lower())
        twin = self._connection.execute(sa.select(*PLACED).where(searches.c.fingerprint == fingerprint, IS_ACTIVE))
        if search := twin.first():
            self._merge(search, queue)
            return search.id, False
        new = searches.insert().values(
            **place,
            id=uuid.uuid4().hex,
            device=request.device,
            fingerprint=fingerprint,
            script=text.script,
            options=options,
            memory_bytes=sample.memory_bytes,
            priority=request.priority,
            status="queued",
            is_refused=False,
            generation=0,
            deaths=0,
            trial_count=0,
            seconds=0,
            is_record=False,
            created_at=Now(),
            updated_at=Now(),
        )
        search = self._connection.execute(new.returning(*PLACED)).one()
        self._load[queue] += 1
        if queue:
            self._moves.place(search, queue)
        return search.id, False

    def _merge(self, search: Row, queue: str | None) -> None:
        priority = max(search.priority, self._request.priority)
        queue = search.queue or queue
        if queue and search.status == "queued" and (priority, queue) != (search.priority, search.queue):
            self._moves.place(search, queue, priority=priority)
        elif priority > search.priority:
            self._connection.execute(searches.update().where(searches.c.id == search.id).values(priority=priority))

    def _answer(self, place: dict[str, Any]) -> str | None:
        """The latest finished search, if those so far have put in the effort asked for on a platform still in use."""
        query = (
            sa.select(*searches.c["id", "platform_id", "options", "trial_count", "seconds"], platforms.c.device)
            .join(platforms)
            .where(*(searches.c[name] == value for name, value in place.items()))
            .where(searches.c.status == "succeeded", searches.c.latency_us.is_not(None))
            .order_by(searches.c.updated_at.desc())
        )
        if self._workers:
            query = query.where(platforms.c.id.in_({worker.platform_id for worker in self._workers}))
        else:
            query = query.where(platforms.c.compiler == self._compiler)
        by_platform: dict[str, list[Row]] = {}
        for row in self._connection.execute(query):
            if fleet.names_device(self._request.device, row.device):
                by_platform.setdefault(row.platform_id, []).append(row)
        return next((rows[0].id for rows in by_platform.values() if _covers(rows, self._request)), None)


def _covers(finished: Sequence[Row], request: JobRequest) -> bool:
    if request.strategy != "default":
        finished = [row for row in finished if row.options["strategy"] == request.strategy]

    def effort(spent: str, budget: str, other: str) -> float:
        # A search that had only this budget and ended short of it ran out of candidates, or of time for one more.
        asked = [0 if row.options[other] else row.options[budget] or 0 for row in finished]
        return float(sum(max(getattr(row, spent), each) for row, each in zip(finished, asked, strict=True)))

    if request.seconds is None and request.trials is None:
        return bool(finished)
    # With two budgets a search stops at the first that it reaches.
    return (
        any((row.options["seconds"], row.options["trials"]) == (request.seconds, request.trials) for row in finished)
        or (request.seconds is not None and effort("seconds", "seconds", "trials") >= request.seconds)
        or (request.trials is not None and effort("trial_count", "trials", "seconds") >= request.trials)
    )


def cancel(moves: Moves, job_id: str) -> None:
    connection = moves.connection
    is_wanted = sa.and_(samples.c.job_id == job_id, ~samples.c.is_cancelled)
    active = sa.select(*PLACED).where(searches.c.id.in_(sa.select(samples.c.search_id).where(is_wanted)), IS_ACTIVE)
    unfinished = connection.execute(active.with_for_update()).all()
    for search in unfinished:
        is_its = samples.c.search_id == search.id
        connection.execute(samples.update().where(is_its, is_wanted).values(is_cancelled=True))
        if not connection.scalar(sa.select(sa.exists().where(is_its, ~samples.c.is_cancelled))):
            moves.end(search, "cancelled")
        moves.topics.add(search.id)
    if unfinished:
        connection.execute(jobs.update().where(jobs.c.id == job_id).values(cancelled_at=Now()))
