"""Primitives that reshape loops and keep the order of their iterations."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from loomtune.compiler.arith.prove import prove
from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import ONE, TRUE, ZERO, Allocate, Block, Const, Expr, For, Let, Stmt, Var
from loomtune.compiler.ir.build import binary, flatten, le, lt, product, unflatten
from loomtune.compiler.ir.expr import LARGEST_SIZE
from loomtune.compiler.ir.index import ceildiv
from loomtune.compiler.ir.stmt import BOUND, SERIAL, nest, seq
from loomtune.compiler.ir.traverse import children, fresh_copies, map_children, walk
from loomtune.compiler.schedule.handles import BlockRef, LoopHandle, Sample
from loomtune.compiler.schedule.state import State, primitive
from loomtune.compiler.schedule.tree import Path, block_names, guarded, loop_variable, rebound, replaced, unused_name

DEEPEST_NEST = 64
_MOST_PARTS = 16


def require_serial(loop: For) -> None:
    if loop.kind != SERIAL:
        raise RefusalError(f"loop {loop.var} is already {f'bound to {loop.thread}' if loop.thread else loop.kind}")


def _require_bare(loop: For) -> None:
    """As in TVM, a parallel, vectorized or unrolled loop may be reshaped, and the new loops are serial."""
    if loop.kind == BOUND:
        require_serial(loop)
    if loop.annotations:
        raise RefusalError(f"loop {loop.var} has annotations, which would be lost")


def _depth(stmt: Stmt) -> int:
    depth = 1
    while isinstance(stmt, For):
        stmt, depth = stmt.body, depth + 1
    return depth + max(map(_depth, children(stmt)), default=0)


def _require_room(path: Path, extra: int) -> None:
    if len(path) + extra + _depth(path[-1]) > DEEPEST_NEST + 3:
        raise RefusalError(f"loops and blocks may be nested at most {DEEPEST_NEST} deep", code="limit")


def _factors(sch: State, factors: Sequence[int | Sample | None]) -> list[int | None]:
    """None marks the one to work out."""
    values = [sch.get(each) if isinstance(each, Sample) else each for each in factors]
    values = [None if isinstance(old, Sample) and new == -1 else new for old, new in zip(factors, values, strict=True)]
    if not values or values.count(None) > 1:
        raise RefusalError("there must be at least one factor, and at most one may be None")
    for value in values:
        if value is not None and value < 1:
            raise RefusalError(f"factors must be positive, not {value}")
    return values


@primitive("loop *factors | preserve_unit_iters disable_predication")
def split(
    sch: State,
    loop: LoopHandle,
    factors: Sequence[int | Sample | None],
    preserve_unit_iters: bool = True,
    disable_predication: bool = False,
) -> list[LoopHandle]:
    """Splits a loop into nested loops of these extents. One may be None. A tail gets a guard.

        for i in 10: B[i]    ->    for i_0 in 3: for i_1 in 4: if i_0*4 + i_1 < 10: B[i_0*4 + i_1]

    Refuses a loop that is bound or annotated, factors below 1 or with too small a product, and
    `disable_predication` where a guard is needed.
    """
    path, old = sch.find_loop(loop)
    _require_bare(old)
    values = _factors(sch, factors)
    _require_room(path, len(values) - 1)
    known = math.prod(value or 1 for value in values)
    if known > LARGEST_SIZE:
        raise RefusalError(f"the factors multiply to more than {LARGEST_SIZE}", code="limit")
    if None not in values and not prove(le(old.extent, known)):
        raise RefusalError(f"the factors multiply to {known}, which may not cover the {old.extent} of loop {old.var}")
    extents = [ceildiv(old.extent, known) if value is None else Const(value) for value in values]
    variables = [loop_variable(f"{old.var.name}_{number}", extent) for number, extent in enumerate(extents)]
    index = flatten(variables, extents)
    guard = lt(index, old.extent)
    if guard is not TRUE and not isinstance(old.extent, Const) and product(extents) is old.extent:
        guard = TRUE
    if disable_predication and guard is not TRUE:
        raise RefusalError(f"the factors do not divide the extent {old.extent} of loop {old.var}, so it needs a guard")
    sch.commit(replaced(path, nest(variables, guarded(rebound(old.body, {old.var: index}), guard))))
    return [sch.loop_handle(var) for var in variables]


@primitive()
def fuse(sch: State, *loops: LoopHandle, preserve_unit_iters: bool = True) -> LoopHandle:
    """Fuses directly nested loops, given outermost first, into one.

        for i in 4: for j in 6: B[i, j]    ->    for f in 24: B[f // 6, f % 6]

    Refuses loops that are bound or annotated, that have other statements between them, or whose extents
    depend on each other.
    """
    if not loops:
        raise RefusalError("there must be at least one loop")
    path, outer = sch.find_loop(loops[0])
    chain = [outer]
    for handle in loops[1:]:
        inner = chain[-1].body
        if not (isinstance(inner, For) and inner.var is sch.variable(handle)):
            raise RefusalError(f"loop {sch.get(handle).var} is not the whole body of loop {chain[-1].var}")
        if inner.extent.has_load or any(each.var in inner.extent.variables for each in chain):
            raise RefusalError(f"the extent of loop {inner.var} varies inside loop {outer.var}")
        chain.append(inner)
    for each in chain:
        _require_bare(each)
    moving = [each for each in chain if each.extent is not ONE] or chain[-1:]
    extents = [each.extent for each in moving]
    if sum(extent.low < 0 for extent in extents) > 1 and sum(not prove(le(0, extent)) for extent in extents) > 1:
        extents = [binary("max", extent, 0) for extent in extents]
    fused = loop_variable("_".join(each.var.name for each in chain) + "_fused", product(extents))
    values: dict[Var, Expr] = {each.var: ZERO for each in chain}
    values.update(zip((each.var for each in moving), unflatten(fused, extents), strict=True))
    sch.commit(replaced(path, For(fused, rebound(chain[-1].body, values))))
    return sch.loop_handle(fused)


@primitive()
def add_unit_loop(sch: State, block_or_loop: BlockRef | LoopHandle) -> LoopHandle:
    """Puts a loop of one iteration around a block or loop, to have something to bind.

    B[()]    ->    for u in 1: B[()]
    """
    path, stmt = sch.find(block_or_loop)
    _require_room(path, 1)
    sch.commit(replaced(path, For(unit := Var("u", ONE), stmt)))
    return sch.loop_handle(unit)


@primitive("loop *factors | preserve_unit_iters")
def loop_partition(
    sch: State, loop: LoopHandle, factors: Sequence[int | Sample | None], preserve_unit_iters: bool = True
) -> list[LoopHandle]:
    """Cuts a loop into consecutive loops of these extents. None, or else a last loop, takes what is left.

        for i in 10: B[i]    ->    for i0 in 3: B_i0[i0];  for i1 in 7: B_i1[3 + i1]

    Refuses a loop that is bound or annotated, and extents that add up to the whole loop or more.
    """
    path, old = sch.find_loop(loop)
    _require_bare(old)
    values = _factors(sch, factors)
    values += [None] * (None not in values)
    rest = old.extent - sum(value or 0 for value in values)
    if not prove(lt(0, rest)):
        raise RefusalError(f"the factors leave nothing of the extent {old.extent} of loop {old.var}")
    inner = list(walk(old.body))
    if len(values) > _MOST_PARTS or len(values) * len(inner) > 10_000:
        raise RefusalError(f"at most {_MOST_PARTS} parts and 10,000 statements may result", code="limit")
    taken, parts, start = block_names(sch.function.body), list[For](), ZERO + 0
    for number, value in enumerate(values):
        var = loop_variable(f"{old.var.name}{number}", rest if value is None else value)
        body = rebound(old.body, {old.var: start + var})
        declared = [each for stmt in walk(body) for each in _declared(stmt)]
        parts.append(For(var, _renamed(rebound(body, fresh_copies(declared)), f"_{var.name}", taken)))
        start = start + parts[-1].extent
    sch.commit(replaced(path, seq(parts)))
    return [sch.loop_handle(part.var) for part in parts]


def _declared(stmt: Stmt) -> list[Var]:
    if isinstance(stmt, Block):
        return [axis.var for axis in stmt.axes]
    return [stmt.var] if isinstance(stmt, For | Let) else []


def _renamed(stmt: Stmt, suffix: str, taken: set[str]) -> Stmt:
    if isinstance(stmt, Allocate):
        raise RefusalError(f"the loop allocates {stmt.buffer}, which its parts cannot share")
    if isinstance(stmt, Block):
        stmt = dataclasses.replace(stmt, name=unused_name(stmt.name + suffix, taken))
        taken.add(stmt.name)
    return map_children(stmt, lambda child: _renamed(child, suffix, taken))
