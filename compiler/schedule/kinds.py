"""Primitives that say how a loop's iterations run. They check block axes; lowering proves the rest."""

from __future__ import annotations

from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import Block, For, Stmt, Var
from loomtune.compiler.ir.stmt import (
    BOUND,
    CLUSTER_AXIS,
    GRID_AXES,
    OPAQUE,
    PARALLEL,
    SPATIAL,
    THREAD_AXES,
    UNROLLED,
    VECTORIZED,
    VIRTUAL_AXES,
    WARP_AXES,
)
from loomtune.compiler.ir.traverse import map_children
from loomtune.compiler.schedule.blocks import order_free
from loomtune.compiler.schedule.handles import LoopHandle
from loomtune.compiler.schedule.leaves import Leaf
from loomtune.compiler.schedule.state import State, primitive
from loomtune.compiler.schedule.tree import Path, replaced

_REDUCING_AXES = (*THREAD_AXES, *WARP_AXES, CLUSTER_AXIS)
_AXES = (*GRID_AXES, *_REDUCING_AXES, *VIRTUAL_AXES)


def _checked(path: Path, var: Var, may_reduce: bool, how: str) -> Stmt:
    """The statement, with each reduction that the loop feeds in its order-free form."""
    stmt = path[-1]
    if not isinstance(stmt, Block):
        return map_children(stmt, lambda child: _checked((*path, child), var, may_reduce, how))
    kinds = {axis.kind for axis in stmt.axes if var in axis.value.variables} - {SPATIAL}
    if not kinds or var.high == 0:
        return stmt
    if OPAQUE in kinds or not may_reduce:
        what = "an opaque" if OPAQUE in kinds else "a reduce"
        raise RefusalError(f"loop {var} feeds {what} axis of block {stmt.name}, so it cannot be {how}")
    if (block := order_free(Leaf(path))) is None:
        raise RefusalError(f"loop {var} cannot be {how}: block {stmt.name} reduces over it with an unknown reducer")
    return block


def _mark(sch: State, loop: LoopHandle, kind: str, thread: str | None = None) -> None:
    path, old = sch.find_loop(loop)
    body = old.body
    if kind != UNROLLED:
        may_reduce = kind == VECTORIZED or thread in _REDUCING_AXES
        body = _checked((*path, body), old.var, may_reduce, f"bound to {thread}" if thread else kind)
    sch.commit(replaced(path, For(old.var, body, kind, thread, old.annotations)))


@primitive()
def parallel(sch: State, loop: LoopHandle) -> None:
    """Shares a loop's iterations among CPU cores.

        for i in n: ...    ->    for i in T.parallel(n): ...

    Refuses a loop that feeds a reduce or opaque axis.
    """
    _mark(sch, loop, PARALLEL)


@primitive()
def vectorize(sch: State, loop: LoopHandle) -> None:
    """Runs a loop's iterations as the lanes of a vector.

        for i in 4: ...    ->    for i in T.vectorized(4): ...

    Refuses a loop that feeds an opaque axis, or a reduce axis whose reducer is unknown.
    """
    _mark(sch, loop, VECTORIZED)


@primitive()
def unroll(sch: State, loop: LoopHandle) -> None:
    """Asks for a loop to be unrolled.

    for i in 4: ...    ->    for i in T.unroll(4): ...
    """
    _mark(sch, loop, UNROLLED)


@primitive()
def bind(sch: State, loop: LoopHandle, thread_axis: str) -> None:
    """Binds a loop to `blockIdx.*`, `cluster`, `threadIdx.*`, `warpgroup`, `warp`, `quad`, `lane` or `vthread.*`.

        for i in 128: ...    ->    for i in T.thread_binding(128, "threadIdx.x"): ...

    A reduce loop may be bound to a thread, warp or cluster axis, which makes an allreduce. Refuses other axis names,
    opaque axes, unknown reducers, and a reduce loop on `blockIdx` or `vthread` (use `rfactor` first).
    """
    if thread_axis not in _AXES:
        raise RefusalError(f"{thread_axis!r} is not a thread axis; use one of {', '.join(_AXES)}")
    _mark(sch, loop, BOUND, thread_axis)
