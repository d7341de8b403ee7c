"""Runs an outermost parallel loop, such as TVM puts around scans, on a GPU's threads when nothing else is bound."""

from __future__ import annotations

from loomtune.compiler.ir import Block, For, Stmt, Var
from loomtune.compiler.ir.build import all_of, lt
from loomtune.compiler.ir.index import ceildiv
from loomtune.compiler.ir.stmt import BOUND, PARALLEL
from loomtune.compiler.ir.traverse import Rewriter, map_children, walk
from loomtune.compiler.lower.context import Context
from loomtune.compiler.lower.sites import collect_sites, leaf
from loomtune.compiler.lower.storage import conflict
from loomtune.compiler.target import WARP

_THREADS = 128


def spread_parallel_loop(body: Stmt, context: Context) -> Stmt:
    if not isinstance(body, For) or body.kind != PARALLEL:
        return body
    inner = [stmt for stmt in walk(body.body) if isinstance(stmt, For)]
    if any(loop.kind == BOUND or body.var in loop.extent.variables for loop in inner):
        return body
    if any(conflict(uses, body, False) for uses in collect_sites(body, context).values()):
        return body
    count = _THREADS if body.extent.high >= _THREADS * context.target.processors else WARP
    block, thread = Var("block", ceildiv(body.extent, count)), Var("thread", count)
    iteration = block * count + thread

    def guarded(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Block):
            return leaf(stmt.name, stmt.body, all_of([lt(iteration, body.extent), stmt.guard]))
        return map_children(stmt, guarded)

    each = guarded(Rewriter({body.var: iteration}).stmt(body.body))
    return For(block, For(thread, each, BOUND, "threadIdx.x"), BOUND, "blockIdx.x")
