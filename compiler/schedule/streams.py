"""Primitives that shape how a tiled loop nest reads memory."""

from __future__ import annotations

from loomtune.compiler.arith.digits import depends_only_on
from loomtune.compiler.arith.image import extent_of, is_size
from loomtune.compiler.arith.independence import repeats_walk
from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import TRUE, ZERO, Axis, Block, Buffer, Const, Expr, For, Load, Stmt, Store, Var
from loomtune.compiler.ir.build import call, conjuncts, flatten, is_ordering
from loomtune.compiler.ir.index import ceildiv, terms_of
from loomtune.compiler.ir.stmt import BOUND, REDUCE, SERIAL, SPATIAL, seq
from loomtune.compiler.ir.traverse import Rewriter, fresh_copies, is_safe_anywhere, substitute
from loomtune.compiler.schedule.blocks import axes_of, domain, order_free, require_pure
from loomtune.compiler.schedule.handles import BlockHandle, BlockRef, LoopHandle
from loomtune.compiler.schedule.kinds import bind, parallel
from loomtune.compiler.schedule.leaves import Leaf, buffer_of, leaf_at, leaves_under
from loomtune.compiler.schedule.order import require_any_order
from loomtune.compiler.schedule.state import State, primitive
from loomtune.compiler.schedule.tree import (
    Path,
    edited,
    loop_variable,
    own_nest,
    rebound,
    replaced,
    require_plain,
)


def _chosen_read(
    sch: State, loop: LoopHandle, block: BlockRef, read_buffer_index: int, element: int | None
) -> tuple[Path, Leaf, Load]:
    path, outer = sch.find_loop(loop)
    leaf = leaf_at(sch.find_block(block)[0])
    if outer not in leaf.path:
        raise RefusalError(f"{leaf} is not under loop {outer.var}")
    require_plain(leaf.path[len(path) : -1], f"the read by {leaf}")
    buffer = buffer_of(leaf.path, "read", read_buffer_index)
    reads = leaf.reads[buffer]
    distinct = list(dict.fromkeys(load for load, _ in reads))
    if element is not None and not 0 <= element < len(distinct):
        raise RefusalError(f"{leaf} has no read {element} of {buffer}: it has {len(distinct)}")
    load = distinct[element or 0]
    may_fetch = reads == [(load, TRUE)] if element is None else (load, TRUE) in reads or is_safe_anywhere(load)
    if not may_fetch or any(index.has_load for index in load.args) or leaf.block.guard.has_load:
        raise RefusalError(f"{leaf} must read one element of {buffer}, always, at a place that does not depend on data")
    axes = {axis.var for axis in leaf.block.axes if is_size(extent_of(axis.var))}
    if not all(depends_only_on(index, axes) for index in load.args) or any(isinstance(stmt, Block) for stmt in path):
        raise RefusalError(f"{leaf} must be in no other block, and read {buffer} through axes of fixed extent")
    return path, leaf, load


def _holds_at_zero(condition: Expr, var: Var) -> bool:
    """Whether the condition, if it holds for some value of the variable, holds for zero."""
    if var not in condition.variables:
        return True
    terms = terms_of(condition.args[0])[0] if is_ordering(condition) else {}
    return terms.get(var, 0) > 0 and not any(var in atom.variables for atom in terms if atom is not var)


@primitive()
def cache_under(
    sch: State,
    loop: LoopHandle,
    block: BlockRef,
    read_buffer_index: int,
    storage_scope: str,
    element: int | None = None,
) -> BlockHandle:
    """Copies what a block reads of a buffer under a loop into a cache, first, with a copy of the block's own loops.

        for o: for t: for v: f(x[o, t, v])    ->    for o:
                                                        for t: for v: cache[o, t, v] = x[o, t, v]
                                                        for t: for v: f(cache[o, t, v])

    The copy keeps the loops' bindings, so each thread fetches what it will use: a register buffer with the reader's
    layout. Other blocks under the loop that walk the buffer in the same way read the cache too. `element` picks one of
    several reads by its order of appearance, or a conditional one that is always in bounds. Refuses a buffer that is
    written under the loop, and other reads that are conditional or data-dependent.
    """
    if storage_scope not in ("local", "shared"):
        raise RefusalError(f"the scope must be local or shared, not {storage_scope!r}")
    path, leaf, load = _chosen_read(sch, loop, block, read_buffer_index, element)
    source, under = load.buffer, leaves_under(path)
    if any(source in each.writes for each in under):
        raise RefusalError(f"{source} is written under the loop")
    located, inner = leaf.in_loops(load), [stmt for stmt in leaf.path[len(path) :] if isinstance(stmt, For)]
    tests, needed = conjuncts(leaf.block.guard), located.variables.union(*(each.extent.variables for each in inner))
    kept = [
        each
        for each in inner
        if each.var in needed or each.extent.low <= 0 or not all(_holds_at_zero(test, each.var) for test in tests)
    ]
    # Terms with equal factors are ordered by age, and the copy's subscripts must match its readers' term by term.
    copies = fresh_copies(sorted((each.var for each in kept), key=lambda var: var.serial))
    values: dict[Var, Expr] = {**{each.var: ZERO for each in inner}, **copies}
    used = [axis for axis in leaf.block.axes if axis.var in load.variables]
    axes = fresh_copies(axis.var for axis in used)
    cache = Buffer(sch.new_buffer_name(f"{source.name}_{storage_scope}"), source.shape, source.dtype, storage_scope)
    indices = tuple(substitute(index, axes) for index in load.args)
    fetch: Stmt = Block(
        name := sch.new_block_name(cache.name),
        tuple(Axis(axes[axis.var], SPATIAL, substitute(axis.value, values)) for axis in used),
        Store(cache[indices], source[indices]),
        guard=(guard := substitute(leaf.block.guard, values)),
    )
    for each in reversed(kept):
        fetch = For(copies[each.var], fetch, each.kind, each.thread)
    made = source[tuple(substitute(index, values) for index in located.args)], guard
    outer = [stmt.var for stmt in path if isinstance(stmt, For)]
    served = [
        each
        for each in under
        if each.is_block and source in each.reads
        if each.stmt is leaf.stmt or all(repeats_walk(made, read, outer) for read in each.reading(source))
    ]

    def redirect(reader: Leaf) -> Stmt:
        def moved(read: Load) -> Load:
            is_served = read is load if element is not None and reader.stmt is leaf.stmt else read.buffer is source
            return cache[read.args] if is_served else read

        return Rewriter(on_load=moved).stmt(reader.stmt)

    def prepend(stmt: Stmt) -> Stmt:
        assert isinstance(stmt, For)
        return stmt.around(seq([fetch, stmt.body]))

    sch.commit(edited((path, prepend), *((each.path, redirect(each)) for each in served)), [cache])
    return sch.block_handle(name)


@primitive()
def align(sch: State, block: BlockRef, read_buffer_index: int, multiple: int) -> None:
    """Rotates the axis along which a block reads a buffer, so that every row is walked in step with memory.

        for k in 1001: f(x[i, k])    ->    for k in 1001: f(x[i, (k - i % 4) % 1001])

    Vectors split off the axis are then aligned in every row, but for the first, which wraps round. Refuses a block that
    shares its nest, skips points or depends on their order, and a read that does not walk whole rows of known length.
    """
    leaf = leaf_at(sch.find_block(block)[0])
    require_pure(leaf)
    old = order_free(leaf) if axes_of(leaf.block, REDUCE) else leaf.block
    if old is None or len(own_nest(leaf.path)) > 2 or domain(leaf, once=True) is not TRUE:
        raise RefusalError(f"{leaf} must be alone in its nest and visit each of its points once, in any order")
    buffer = buffer_of(leaf.path, "read", read_buffer_index)
    load = leaf.reads[buffer][0][0]
    along = next((axis.var for axis in old.axes if load.args[-1:] == (axis.var,)), None)
    if along is None or not isinstance(along.extent, Const) or not 1 <= multiple <= min(along.extent.low, 256):
        raise RefusalError(f"{leaf} must read {buffer} along an axis of constant extent, in multiples up to 256")
    start = flatten(load.args, buffer.shape) - along
    if start.has_load or not start.variables <= {axis.var for axis in axes_of(old, SPATIAL)} - {along}:
        raise RefusalError(f"the row of {buffer} that {leaf} reads must depend only on its other spatial axes")
    rotate = Rewriter({along: (along - start % multiple) % along.extent}).stmt
    new = Block(old.name, old.axes, rotate(old.body), old.init and rotate(old.init), old.guard, old.annotations)
    sch.commit(replaced(leaf.path, new))


@primitive()
def reverse(sch: State, loop: LoopHandle) -> None:
    """Runs a loop's independent iterations from the last to the first, so that growing work ends with its least.

        for i in 8: f(i)    ->    for i in 8: f(7 - i)

    Refuses iterations that depend on each other, and what `parallel` refuses.
    """
    path, old = sch.find_loop(loop)
    parallel(sch, loop)
    require_any_order(sch.function, sch.find_loop(loop)[0], old.var)
    sch.commit(replaced(path, old.around(rebound(old.body, {old.var: old.extent - 1 - old.var}))))


@primitive()
def persist(sch: State, loop: LoopHandle, blocks: int) -> list[LoopHandle]:
    """Deals a loop's iterations in turn to a fixed number of thread blocks. Gives the grid loop and the loop within.

        for tile in 500: f(tile)    ->    for b in blockIdx.x(132): for w in (631 - b) // 132: f(w * 132 + b)

    Blocks then work on neighbouring tiles at the same time, so the order of the tiles decides what stays in L2.
    Refuses a loop that is not serial or whose iterations depend on each other, and what `bind` refuses.
    """
    path, old = sch.find_loop(loop)
    if old.kind != SERIAL or old.annotations or not is_size(old.extent) or blocks < 1:
        raise RefusalError(f"loop {old.var} must be serial, bare and of fixed extent, and there must be a block")
    bind(sch, loop, "blockIdx.x")
    require_any_order(sch.function, sch.find_loop(loop)[0], old.var)
    count = max(min(blocks, old.extent.high), 1)
    block = loop_variable(f"{old.var.name}_block", call("min", old.extent, Const(count)))
    wave = loop_variable(f"{old.var.name}_wave", ceildiv(old.extent - block, count))
    body = rebound(old.body, {old.var: wave * count + block})
    sch.commit(replaced(path, For(block, For(wave, body), BOUND, "blockIdx.x")))
    return [sch.loop_handle(block), sch.loop_handle(wave)]
