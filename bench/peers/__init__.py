"""PyTorch's side of a board. These functions run in child processes, which alone import it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from loomtune.compiler.target import Target

_rows: dict[Path, Any] = {}


def prepare(
    path: Path, target: Target, schedule: str, sizes: Mapping[str, int], modes: Sequence[str]
) -> dict[str, Any]:
    from peers.row import Row

    _rows[path] = Row(path, target, schedule, sizes)
    return _rows[path].prepare(modes)


def time_row(path: Path) -> dict[str, Any]:
    return _rows.pop(path).time()
