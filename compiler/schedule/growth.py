"""Limits on what a trace may make of a function, since a few lines can double its blocks or its indices."""

from __future__ import annotations

from functools import lru_cache

from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import Block, Expr, Function, Stmt, Store
from loomtune.compiler.ir.construct import limits
from loomtune.compiler.ir.construct.promote import fits, is_static
from loomtune.compiler.ir.dtypes import INDEX
from loomtune.compiler.ir.traverse import children, operands

MOST_INDEX_NODES = 2000
SPARE_BLOCKS = 500
BLOCKS_FOR_EACH = 16


def require_modest(original: Function, scheduled: Function) -> None:
    (before, largest), (blocks, nodes) = _measure(original.body), _measure(scheduled.body)
    limits.require(blocks, SPARE_BLOCKS + BLOCKS_FOR_EACH * before, "the number of blocks in the scheduled function")
    limits.require(nodes, MOST_INDEX_NODES + largest, "the number of operations in a scheduled index")


# A primitive rebuilds one path of the tree, so all the rest is remembered.
@lru_cache(maxsize=2**14)
def _measure(stmt: Stmt) -> tuple[int, int]:
    """The number of blocks, and the size of the largest index as it would be printed."""
    inside = [_measure(child) for child in children(stmt)]
    own = (stmt.target, stmt.value) if isinstance(stmt, Store) else operands(stmt)
    sizes = [*(size for _, size in inside), *(_sizes(expr)[1] for expr in own)]
    return sum(count for count, _ in inside) + isinstance(stmt, Block), max(sizes, default=0)


@lru_cache(maxsize=2**14)
def _sizes(expr: Expr) -> tuple[int, int]:
    """Its own size, and that of the largest index in it."""
    if expr.dtype == INDEX and not fits(expr, INDEX) and is_static(expr):
        raise RefusalError("a scheduled index does not fit 64 bits", code="limit")
    parts = [_sizes(arg) for arg in expr.args]
    size = 1 + sum(own for own, _ in parts)
    return size, size if expr.dtype == INDEX else max((inner for _, inner in parts), default=0)
