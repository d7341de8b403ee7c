"""Answers "what is the best schedule?". No query here reads the trials, so none slows down as they grow."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import sqlalchemy as sa

from loomtune.service.errors import NotFoundError
from loomtune.service.models import Best, Page, Standing, TargetKind, Workload
from loomtune.service.store.database import Row
from loomtune.service.store.fleet import names_device
from loomtune.service.store.paging import newest_first
from loomtune.service.store.schema import IS_RECORD, platforms, searches, workloads
from loomtune.tuner.records import compiler_version

# Traces, the script that they apply to, and the script that they are wanted for.
Translate = Callable[[tuple[str, ...], str, str], Sequence[str]]

_newer = platforms.alias("newer")
_IS_REPLACED = sa.exists().where(
    _newer.c.target == platforms.c.target,
    _newer.c.device == platforms.c.device,
    _newer.c.started_at > platforms.c.started_at,
)
RECORD = (
    *searches.c["workload_key", "target", "sizes", "status", "script", "latency_us", "schedule", "constants"],
    *searches.c["profile", "updated_at"],
    *platforms.c["device", "compiler", "toolkit", "machine", "started_at"],
    _IS_REPLACED.label("is_replaced"),
)
_RECORDS = (
    sa.select(*RECORD, workloads.c.symbols, workloads.c.script.label("first_script"))
    .select_from(searches.join(platforms).join(workloads))
    .where(searches.c.workload_key == sa.bindparam("key"), IS_RECORD)
)


class Asker(NamedTuple):
    """The function whose names an answer must use."""

    script: str
    symbols: Sequence[str]


def sizes_of(row: Row, symbols: Sequence[str]) -> dict[str, int]:
    return dict(zip(symbols, map(int, row.sizes.split(",") if row.sizes else ()), strict=True))


def _is_stale(row: Row) -> bool:
    return bool(row.is_replaced or row.compiler != compiler_version())


def _entry(row: Row, asker: Asker, translate: Translate) -> dict[str, Any]:
    is_foreign = row.schedule and not row.constants and row.script != asker.script
    return {
        "sizes": sizes_of(row, asker.symbols),
        "latency_us": row.latency_us,
        "schedule": translate((row.schedule,), row.script, asker.script)[0] if is_foreign else row.schedule,
        "constants": row.constants,
        "limit_us": row.profile["limit_us"],
        "bytes_per_second": row.profile["bytes"] / row.latency_us * 1e6,
        "flops_per_second": row.profile["flops"] / row.latency_us * 1e6,
        "is_final": row.status == "succeeded",
        "is_stale": _is_stale(row),
        "measured_at": row.updated_at,
    }


def best_of(
    rows: Sequence[Row], asker: Asker, translate: Translate, shape: Mapping[str, Sequence[int]] | None = None
) -> Best:
    """`rows` has one record for each sample. Where no size is asked for, the largest sample speaks for all."""
    rows = sorted(rows, key=lambda row: (row.profile["bytes"], row.sizes))
    index = len(rows) - 1
    if shape and len(rows) > 1:
        from loomtune.tuner.runtime.plan import nearest

        table = [sizes_of(row, asker.symbols) for row in rows]
        wanted = [shape[name][0] if name in shape else largest for name, largest in table[-1].items()]
        index = nearest([list(sizes.values()) for sizes in table], wanted)
    chosen = rows[index]
    # A dispatch table has one script, so it leaves out samples that other constants won.
    entries = {row.sizes: _entry(row, asker, translate) for row in rows if row.constants == chosen.constants}
    return Best(
        **entries[chosen.sizes],
        workload=chosen.workload_key,
        target=chosen.target,
        device=chosen.device,
        compiler=chosen.compiler,
        toolkit=chosen.toolkit,
        machine=chosen.machine,
        script=chosen.script if chosen.constants else asker.script,
        dispatch=list(entries.values()),  # type: ignore[arg-type]
    )


def find(connection: sa.Connection, keys: Sequence[str], target: str | None, device: str | None) -> list[Row]:
    """A record for each sample of the first key that has any, all from one device model."""
    seen: list[Row] = []
    for key in keys:
        rows = connection.execute(_RECORDS, {"key": key}).all()
        seen.extend(rows)
        if rows := [row for row in rows if target in (None, row.target) and names_device(device, row.device)]:
            kinds = get_args(TargetKind)
            lead = min(rows, key=lambda row: (kinds.index(row.target), _is_stale(row), -row.started_at))
            alike = [row for row in rows if (row.target, row.device) == (lead.target, lead.device)]
            # A finished search has passed the last check, and one that is under way has not.
            alike.sort(key=lambda row: (row.status != "succeeded", _is_stale(row), row.latency_us), reverse=True)
            return list({row.sizes: row for row in alike}.values())
    asked = "".join(f" {word} {name}" for word, name in (("for", target), ("on", device)) if name)
    others = ", ".join(sorted({f"{row.target} on {row.device}" for row in seen}))
    elsewhere = f" (it has records for {others})" if others else ""
    raise NotFoundError(f"this workload has no record{asked}; tune it first{elsewhere}")


def list_workloads(connection: sa.Connection, after: str | None, limit: int) -> Page[Workload]:
    order = (workloads.c.created_at, workloads.c.key)
    rows, cursor, has_more = newest_first(connection, workloads.select(), order, after, limit)
    items = {row.key: Workload(**row._asdict(), records=[]) for row in rows}
    groups = (searches.c.workload_key, searches.c.target, platforms.c.device)
    fastest = sa.select(*groups, sa.func.min(searches.c.latency_us).label("latency_us")).join(platforms)
    for row in connection.execute(fastest.where(searches.c.workload_key.in_(items), IS_RECORD).group_by(*groups)):
        items[row.workload_key].records.append(Standing(**row._asdict()))
    return Page(items=list(items.values()), cursor=cursor, has_more=has_more)
