"""Lists, newest first, in pages that stay put while rows are added."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from loomtune.compiler.errors import RefusalError
from loomtune.service.store.database import Row


def bad_cursor() -> RefusalError:
    return RefusalError("after: not a cursor of this list", code="invalid")


def newest_first(
    connection: sa.Connection,
    query: sa.Select[*tuple[Any, ...]],
    order: tuple[sa.Column[float], sa.Column[str]],
    after: str | None,
    limit: int,
) -> tuple[Sequence[Row], str | None, bool]:
    """The rows, the cursor of the last, and whether more follow. `order` is a time and an identifier."""
    time, identifier = order
    if after is not None:
        if not (parts := re.fullmatch(r"([0-9]{1,12}\.[0-9]+)_([0-9a-z-]+)", after)):
            raise bad_cursor()
        query = query.where(sa.tuple_(time, identifier) < (float(parts[1]), parts[2]))
    rows = connection.execute(query.order_by(time.desc(), identifier.desc()).limit(limit + 1)).all()
    page = rows[:limit]
    cursor = f"{page[-1]._mapping[time]!r}_{page[-1]._mapping[identifier]}" if page else after
    return page, cursor, len(rows) > limit
