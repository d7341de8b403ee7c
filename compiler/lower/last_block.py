"""Work that follows a grid loop in the same kernel is done by whichever block finishes that loop last.

The order in which it reads the others' results is fixed by the program, so the outcome does not depend on which it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from loomtune.compiler.arith.independence import independent
from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import Allocate, Block, Buffer, Const, For, If, Seq, Stmt, Store
from loomtune.compiler.ir.build import address, call, cast, eq, flatten, lt, product
from loomtune.compiler.ir.stmt import BOUND, GRID_AXES, perform, seq
from loomtune.compiler.ir.traverse import walk
from loomtune.compiler.lower.barriers import BARRIER
from loomtune.compiler.lower.context import Context
from loomtune.compiler.lower.launch import Launch, is_block_loop
from loomtune.compiler.lower.sites import Site, Sites, accesses_of
from loomtune.compiler.lower.storage import GpuPlacement, Homes


@dataclass
class Tail:
    launch: Launch
    context: Context
    sequence: Seq
    start: int
    # The grid axes that have finished when the tail runs.
    axes: list[str]
    leaves: set[Block] = field(init=False)

    def __post_init__(self) -> None:
        inside = walk(seq(self.sequence.stmts[self.start :]))
        self.leaves = {stmt for stmt in inside if isinstance(stmt, Block)}

    def hand_over(self, parts: Sequence[Stmt]) -> Stmt:
        launch = self.launch
        others = [axis for axis in launch.block_extents if axis not in self.axes]
        extents = [launch.block_extents[axis] for axis in others]
        counters = self.context.add_workspace(Buffer("finished", [product(extents)], "int32"), zeroed=True)
        counter = counters[flatten([launch.block_digits[axis] for axis in others], extents)]
        peers = cast(product(launch.block_extents[axis] for axis in self.axes), "int32")
        flag = Buffer("is_last", [1], "int32", "shared")
        before_us = call("atomic_add", address(counter), Const(1, "int32"))
        reset = seq([perform("fence"), Store(counter, Const(0, "int32"))])
        count = [perform("fence"), Store(flag[0], cast(eq(before_us, peers - 1), "int32")), If(eq(flag[0], 1), reset)]
        signal = [Allocate(flag), BARRIER, If(lt(launch.thread, 1), seq(count)), BARRIER]
        return seq([*parts[: self.start], *signal, If(eq(flag[0], 1), seq(parts[self.start :]))])


def _grid_axes(stmt: Stmt) -> set[str | None]:
    return {loop.thread for loop in walk(stmt) if isinstance(loop, For) and loop.thread in GRID_AXES}


def find_tail(body: Stmt, launch: Launch, context: Context) -> Tail | None:
    if launch.cluster > 1 or context.target.kind == "webgpu":
        return None
    bound: set[str | None] = set()
    while True:
        if isinstance(body, For) and (body.kind == BOUND or body.extent is Const(1)):
            bound.add(body.thread)
            body = body.body
        elif isinstance(body, Seq) and (spread := [n for n, part in enumerate(body.stmts) if _grid_axes(part) - bound]):
            if spread[-1] < len(body.stmts) - 1:
                axes = [axis for axis in launch.block_extents if axis not in bound]
                is_never_empty = all(launch.block_extents[axis].low > 0 for axis in axes)
                return Tail(launch, context, body, spread[-1] + 1, axes) if is_never_empty else None
            body = body.stmts[-1]
        else:
            return None


def check_blocks(sites: Sites, homes: Homes, placement: GpuPlacement, launch: Launch, tail: Tail | None) -> None:
    """Blocks cannot wait for each other, so over the whole kernel each must keep to its own part of global memory."""
    block_loops = [loop for loop in launch.loops if is_block_loop(loop)]

    def keeps_apart(chosen: Sequence[Site], axes: Sequence[str]) -> bool:
        places = {site.place for site in chosen}
        if all(site.is_write for site in chosen) or len(places) == 1:
            # Where no loop of an axis is used, only the first block along it runs the statement.
            used = {loop.thread for place in places for loop in place.path if loop.var in place.uses}
            axes = [axis for axis in axes if axis in used]
        # Loops that every access shares make an easier proof than the digits of a block's number.
        loops = [loop for loop in block_loops if loop.thread in axes]
        is_shared = all(loop in place.path for place in places for loop in loops)
        if is_shared and independent(accesses_of(chosen), [loop.var for loop in loops], ()):
            return True
        return independent(placement.hardware_accesses(chosen), [launch.block_digits[axis] for axis in axes], ())

    for buffer, uses in sites.items():
        if not block_loops or homes.scope_of(buffer) != "global" or not any(site.is_write for site in uses):
            continue
        # Placement has proved it for outermost loops.
        if all(set(site.place.path[: len(block_loops)]).issuperset(block_loops) for site in uses):
            continue
        early = [site for site in uses if not tail or site.place.block not in tail.leaves]
        checks = [(early, list(launch.block_digits))]
        if tail and len(early) < len(uses):
            checks.append((uses, [axis for axis in launch.block_digits if axis not in tail.axes]))
        if any(any(site.is_write for site in chosen) and not keeps_apart(chosen, axes) for chosen, axes in checks):
            raise RefusalError(
                f"thread blocks of one kernel would pass values through {buffer.name}, "
                "but they cannot wait for each other",
                code="race",
            )
