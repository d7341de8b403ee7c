"""Gives a GPU's threads the independent loops of a nest in which nothing is bound, such as a scatter's."""

from __future__ import annotations

from loomtune.compiler.arith.independence import independent
from loomtune.compiler.ir import Block, Const, For, Stmt, Var
from loomtune.compiler.ir.build import all_of, lt, product, unflatten
from loomtune.compiler.ir.index import ceildiv
from loomtune.compiler.ir.stmt import BOUND
from loomtune.compiler.ir.traverse import Rewriter, map_children, walk
from loomtune.compiler.lower.context import Context
from loomtune.compiler.lower.sites import accesses_of, collect_sites, leaf
from loomtune.compiler.lower.storage import has_own_accumulators
from loomtune.compiler.target import WARP

_THREADS = 128


def spread_free_loops(body: Stmt, context: Context, most: int) -> Stmt:
    """Up to `most` loops of the outer perfect nest move outside the others, and become the grid."""
    if any(isinstance(stmt, For) and (stmt.kind == BOUND or "tensorize" in stmt.annotations) for stmt in walk(body)):
        return body
    chain, inner = [], body
    while isinstance(inner, For):
        chain.append(inner)
        inner = inner.body
    if not (free := _free_loops(chain, context)[:most] if chain else []):
        return body
    context.has_spread = True
    for loop in reversed(chain):
        inner = inner if loop in free else loop.around(inner)
    extents = [loop.extent for loop in free]
    total = product(extents)
    count = _THREADS if total.high >= _THREADS * context.target.processors else WARP
    block, thread = Var("block", ceildiv(total, count)), Var("thread", count)
    iteration = block * count + thread

    def guarded(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Block):
            return leaf(stmt.name, stmt.body, all_of([lt(iteration, total), stmt.guard]))
        return map_children(stmt, guarded)

    for declared in context.declared_under.values():
        if free[0].var in declared:
            declared.update((block, thread))
    digits = dict(zip((loop.var for loop in free), unflatten(iteration, extents), strict=True))
    each = guarded(Rewriter(digits).stmt(inner))
    return For(block, For(thread, each, BOUND, "threadIdx.x"), BOUND, "blockIdx.x")


def _free_loops(chain: list[For], context: Context) -> list[For]:
    """Loops whose iterations touch different elements, whatever the rest of the nest is doing."""
    shared = [
        accesses_of(uses)
        for buffer, uses in collect_sites(chain[0], context).items()
        if any(site.is_write for site in uses) and chain[0].var not in context.declared_under.get(buffer, ())
    ]
    free: list[For] = []
    for loop in chain:
        # Dividing by a symbolic size would be slow.
        is_simple = (
            isinstance(loop.extent, Const) and loop.extent.low > 0
            if free
            else loop.extent.variables <= set(context.function.symbols)
        )
        fixed = [each.var for each in free]
        if (
            is_simple
            and has_own_accumulators(loop, context)
            and all(independent(at, [loop.var], fixed) for at in shared)
        ):
            free.append(loop)
    return free
