"""Running totals shared among threads and blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from loomtune.compiler.arith.independence import independent
from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import TRUE, Axis, Block, Buffer, Const, Expr, Function, Load, Stmt, Store, Var
from loomtune.compiler.ir.build import call, cast, le, lt
from loomtune.compiler.ir.dtypes import widened
from loomtune.compiler.ir.index import ceildiv
from loomtune.compiler.ir.reducers import SCALARS
from loomtune.compiler.ir.scans import Scan, as_scan
from loomtune.compiler.ir.stmt import OPAQUE, REDUCE, SPATIAL, nest, seq, statements
from loomtune.compiler.ir.traverse import Rewriter, fresh_copies
from loomtune.compiler.schedule.handles import BlockHandle
from loomtune.compiler.schedule.separation import is_wrapper
from loomtune.compiler.schedule.state import State, primitive

# How many threads' totals each level combines. A level costs a barrier, and each of these a read of shared memory.
RADIX = 4
_LARGEST_FACTOR = 2**20

_Loops = Sequence[tuple[Var, str]]


def scans_of(function: Function) -> dict[Stmt, Scan]:
    """By top-level statement, in order."""
    found = {}
    for stmt in [] if function.is_handwritten else statements(function.body):
        scan = as_scan(stmt.body if is_wrapper(stmt) else stmt)
        if scan and independent([(scan.output.target, TRUE)], [*scan.rows, scan.position], ()):
            found[stmt] = scan
    return found


@primitive()
def stream_scan(sch: State, which: int, parts: int, threads: int, items: int) -> list[BlockHandle]:
    """Cuts each row of a scan into parts, and those into tiles of `threads` runs of `items` that can go side by side.

        y[0] = x[0]                            for part: totals[part] = sum of its x
        for k: y[k + 1] = y[k] + x[k + 1]  ->  for part: carry = sum of the earlier totals
                                                   for tile: scan each run; scan the runs' sums in a few levels
                                                             y = carry + earlier runs + own run;  carry += tile's sum

    `which` counts the function's scans from 0. Gives every new block, in order; with one part there are no totals.
    Refuses if there is no such scan. One is a top-level nest that keeps its total in its output or in one variable.
    """
    found = list(scans_of(sch.function).items())
    if not 0 <= which < len(found):
        raise RefusalError(f"there is no scan {which}: the function has {len(found)}")
    if not all(1 <= factor <= _LARGEST_FACTOR for factor in (parts, threads, items)):
        raise RefusalError(f"parts, threads and items must each be from 1 to {_LARGEST_FACTOR}")
    old, scan = found[which]
    stream = _Stream(sch, scan, parts, threads, items)
    new = stream.build()
    sch.commit(seq(new if stmt is old else stmt for stmt in statements(sch.function.body)), stream.added)
    return [sch.block_handle(name) for name in stream.names]


class _Stream:
    def __init__(self, sch: State, scan: Scan, parts: int, threads: int, items: int) -> None:
        self._sch, self._scan, self._parts, self._threads, self._items = sch, scan, parts, threads, items
        self._dtype, self._length = widened(scan.total.dtype), scan.position.extent or Const(0)
        (self._identity,) = SCALARS[scan.op].identity([self._dtype])
        self._tiles = ceildiv(self._length, parts * threads * items)
        self.added: list[Buffer] = []
        self.names: list[str] = []

    def build(self) -> Stmt:
        scan, parts = self._scan, self._parts
        outer = [*fresh_copies(scan.rows).values(), Var("part", parts)]
        if parts == 1:
            return nest(outer, self._tiled(outer, self._identity))
        totals = self._buffer("totals", outer, "global")
        summing, within = list(fresh_copies(outer).values()), Var("within", self._tiles * self._threads * self._items)
        term = self._term(summing, summing[-1] * (within.extent or within) + within)
        first = nest(summing, self._reduction("totals", summing, within, totals, term))
        offsets, earlier = self._buffer("offset", outer, "local"), Var("earlier", parts)
        term = call("if_then_else", lt(earlier, outer[-1]), totals[(*outer[:-1], earlier)], self._identity)
        offset = self._reduction("offset", outer, earlier, offsets, term)
        return seq([first, nest(outer, seq([offset, self._tiled(outer, offsets[tuple(outer)])]))])

    def _tiled(self, outer: list[Var], start: Expr) -> Stmt:
        threads, items, tile = self._threads, self._items, Var("tile", self._tiles)
        around = [*((var, SPATIAL) for var in outer), (tile, OPAQUE)]

        def position(thread: Expr, item: Expr) -> Expr:
            return ((outer[-1] * self._tiles + tile) * threads + thread) * items + item

        def each_thread(label: str, make: Callable[..., Stmt], *inner: tuple[Var, str]) -> Stmt:
            own = [(Var("thread", threads), SPATIAL), *inner]
            return self._block(label, around, own, make(*(var for var, _ in own)))

        def at(buffer: Buffer, *indices: Expr) -> Load:
            return buffer[(*outer, tile, *indices)]

        def before(buffer: Buffer, thread: Expr, gap: int) -> Expr:
            return call("if_then_else", le(gap, thread), at(buffer, thread - gap), self._identity)

        lane, run = Var("thread", threads), Var("item", items)
        carry, runs = self._buffer("carry", [*outer, lane], "local"), self._buffer("run", [*outer, tile, lane, run])
        begin = self._block("start", around[:-1], [(lane, SPATIAL)], Store(carry[(*outer, lane)], start))
        steps = [
            each_thread("load", lambda t, j: Store(at(runs, t, j), self._term(outer, position(t, j))), (run, SPATIAL)),
            each_thread(
                "run",
                lambda t, j: Store(at(runs, t, j + 1), self._combined(at(runs, t, j), at(runs, t, j + 1))),
                (Var("item", items - 1), OPAQUE),
            ),
        ]
        scope = "shared" if threads > 1 else "local"
        sums, gap = self._buffer("sums", [*outer, tile, lane], scope), 1
        steps.append(each_thread("sums", lambda t: Store(at(sums, t), at(runs, t, Const(items - 1)))))
        while gap < threads:
            wider, thread = self._buffer("sums", [*outer, tile, lane], scope), Var("thread", threads)
            reached = [before(sums, thread, gap * n) for n in reversed(range(RADIX)) if gap * n < threads]
            steps.append(
                self._block("sums", around, [(thread, SPATIAL)], Store(at(wider, thread), self._combined(*reached)))
            )
            sums, gap = wider, gap * RADIX

        def finished(thread: Var, item: Var) -> Stmt:
            total = self._combined(carry[(*outer, thread)], before(sums, thread, 1), at(runs, thread, item))
            return self._output(outer, position(thread, item), total)

        def carried(thread: Var) -> Stmt:
            return Store(own := carry[(*outer, thread)], self._combined(own, at(sums, Const(threads - 1))))

        thread, item = Var("thread", threads), Var("item", items)
        inside = lt(position(thread, item), self._length)
        steps.append(self._block("store", around, [(thread, SPATIAL), (item, SPATIAL)], finished(thread, item), inside))
        return seq([begin, nest([tile], seq([*steps, each_thread("carry", carried)]))])

    def _combined(self, *values: Expr) -> Expr:
        present = [value for value in values if value is not self._identity]
        return reduce(lambda left, right: call(self._scan.op, left, right), present)

    def _placed(self, outer: Sequence[Var], position: Expr) -> Rewriter:
        values: dict[Var, Expr] = dict(zip(self._scan.rows, outer, strict=False))
        return Rewriter({**values, self._scan.position: position})

    def _term(self, outer: Sequence[Var], position: Expr) -> Expr:
        term = cast(self._placed(outer, position).expr(self._scan.term), self._dtype)
        return call("if_then_else", lt(position, self._length), term, self._identity)

    def _output(self, outer: Sequence[Var], position: Expr, total: Expr) -> Stmt:
        scan, place = self._scan, self._placed(outer, position)
        target, held = place.expr(scan.output.target), place.expr(scan.total)
        assert isinstance(target, Load)
        fill = Rewriter(on_load=lambda load: cast(total, load.dtype) if load is held else load)
        return Store(target, fill.expr(place.expr(scan.output.value)))

    def _buffer(self, label: str, loops: Sequence[Var], scope: str = "local") -> Buffer:
        name = self._sch.new_buffer_name(f"{self._scan.output.target.buffer.name}_{label}_{len(self.added)}")
        self.added.append(Buffer(name, [var.extent or var for var in loops], self._dtype, scope))
        return self.added[-1]

    def _reduction(self, label: str, outer: Sequence[Var], along: Var, result: Buffer, term: Expr) -> Stmt:
        total = result[tuple(outer)]
        around, update = [(var, SPATIAL) for var in outer], Store(total, call(self._scan.op, total, term))
        return self._block(label, around, [(along, REDUCE)], update, init=Store(total, self._identity))

    def _block(
        self, label: str, around: _Loops, own: _Loops, body: Stmt, guard: Expr = TRUE, init: Stmt | None = None
    ) -> Stmt:
        """The loops in `own` around a block. Its statements are given in terms of the loops, and get axes here."""
        axes = tuple(Axis(Var(f"v_{var.name}", var.extent), kind, var) for var, kind in (*around, *own))
        rewrite = Rewriter({axis.value: axis.var for axis in axes}).stmt
        name = f"{self._scan.output.target.buffer.name}_{label}_{len(self.names)}"
        self.names.append(self._sch.new_block_name(name))
        return nest([var for var, _ in own], Block(self.names[-1], axes, rewrite(body), init and rewrite(init), guard))
