"""Reads a function as a list of stages, and inlines those that are not worth storing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import prod

from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import ONE, TRUE, Block, Buffer, Call, Const, Expr, For, Function, Load, Store, Var
from loomtune.compiler.ir.build import flatten
from loomtune.compiler.ir.dtypes import INDEX, size_of
from loomtune.compiler.ir.intrinsics import BINARY_MATH, UNARY_MATH
from loomtune.compiler.ir.reducers import Reduction, recognise
from loomtune.compiler.ir.stmt import REDUCE, SERIAL, SPATIAL, moving_axes, statements
from loomtune.compiler.ir.traverse import expressions, loads, nodes, substitute, walk
from loomtune.compiler.schedule import BlockHandle, LoopHandle, Schedule
from loomtune.compiler.schedule.index_map import Mapper

# Stands in for a symbolic size that no sample gives.
_TYPICAL_SIZE = 1024
_COSTLY = {*UNARY_MATH.split(), *BINARY_MATH.split(), "div"}


class Sizes:
    """Numbers for extents, for choosing tiles only: a schedule must be right whatever the symbols turn out to be."""

    def __init__(self, function: Function, samples: Mapping[str, int] | None = None) -> None:
        self._values = {var: Const((samples or {}).get(var.name, _TYPICAL_SIZE)) for var in function.symbols}

    def at(self, expr: Expr) -> Expr:
        return substitute(expr, self._values)

    def of(self, extent: Expr | None) -> int:
        return max(self.at(extent).high, 1) if extent is not None else 1

    def points(self, axes: Iterable[Var]) -> int:
        return prod(self.of(axis.extent) for axis in axes)

    def nbytes(self, buffer: Buffer) -> int:
        return self.of(buffer.nbytes)

    def stride(self, load: Load, axis: Var) -> int:
        """How far the element moves in memory as the axis advances, on average for a divided axis."""
        offset = self.at(flatten(load.args, load.buffer.shape))
        at_rest = {var: Const(0) for var in offset.variables}
        steps = max(self.of(axis.extent) - 1, 1)
        moved = substitute(offset, {**at_rest, axis: Const(steps)}) - substitute(offset, at_rest)
        return -(-abs(moved.low) // steps) if isinstance(moved, Const) else self.of(load.buffer.size)


@dataclass(eq=False)
class Stage:
    """One block alone in a nest of serial loops, one for each axis. Axes of extent 1 are left out of every list."""

    block: Block
    # The axis that each loop feeds, outermost first.
    loop_axes: Sequence[Var | None]

    @property
    def name(self) -> str:
        return self.block.name

    @cached_property
    def spatial(self) -> list[Var]:
        return moving_axes(self.block, SPATIAL)

    @cached_property
    def reduced(self) -> list[Var]:
        return moving_axes(self.block, REDUCE)

    @cached_property
    def is_reduction(self) -> bool:
        return any(axis.kind == REDUCE for axis in self.block.axes)

    @cached_property
    def reduction(self) -> Reduction | None:
        return recognise(self.block) if self.is_reduction else None

    @cached_property
    def writes(self) -> list[Load]:
        return list(dict.fromkeys(stmt.target for stmt in walk(self.block) if isinstance(stmt, Store)))

    @cached_property
    def reads(self) -> list[Load]:
        own = self.writes if self.block.init else ()
        return [load for load in loads(*expressions(self.block)) if load not in own]

    @cached_property
    def work(self) -> int:
        """Roughly the instructions for one point."""
        calls = [node for node in nodes(*expressions(self.block.body)) if isinstance(node, Call)]
        return sum(6 if call.op in _COSTLY else 1 for call in calls if call.args[0].dtype != INDEX)

    @cached_property
    def has_math(self) -> bool:
        calls = (node for node in nodes(*expressions(self.block.body)) if isinstance(node, Call))
        return any(call.op in _COSTLY and call.op != "div" for call in calls)

    def read_index(self, buffer: Buffer) -> int:
        return list(dict.fromkeys(load.buffer for load in self.reads)).index(buffer)

    def handle(self, schedule: Schedule) -> BlockHandle:
        return schedule.get_sblock(self.name)

    def arrange(self, schedule: Schedule, *groups: Sequence[Var]) -> list[LoopHandle]:
        """Reorders the nest into the groups of axes and fuses each into one loop. An empty group gets a unit loop."""
        block = self.handle(schedule)
        loops = schedule.get_loops(block)
        of_axis = dict(zip(self.loop_axes, loops, strict=True))
        members = [[of_axis[axis] for axis in group] for group in groups]
        reducing = {axis.var for axis in self.block.axes if axis.kind == REDUCE}
        for axis, loop in zip(self.loop_axes, loops, strict=True):
            if axis is None or axis.high == 0:
                alike = [
                    n for n, group in enumerate(groups) if all((var in reducing) == (axis in reducing) for var in group)
                ]
                if alike:
                    members[alike[-1 if axis in reducing else 0]].append(loop)
        members = [group or [schedule.add_unit_loop(block)] for group in members]
        if (order := [loop for group in members for loop in group]) != loops and order[1:]:
            schedule.reorder(*order)
        return [schedule.fuse(*group) if group[1:] else group[0] for group in members]

    def flatten(self, schedule: Schedule, *groups: Sequence[Var]) -> list[LoopHandle]:
        """Like `arrange`, but each group becomes one axis, so a flat temporary is read with no digits to rejoin."""
        if all(len(group) < 2 for group in groups):
            return self.arrange(schedule, *groups)
        axes = [axis.var for axis in self.block.axes]
        schedule.transform_block_layout(block := self.handle(schedule), _joining(axes, _extents(axes), groups))
        return schedule.get_loops(block)

    def largest_read(self, sizes: Sizes) -> Load | None:
        return max(self.reads, key=lambda load: sizes.nbytes(load.buffer), default=None)

    def in_memory_order(self, axes: Sequence[Var], sizes: Sizes) -> list[Var]:
        """The axes, with those that step least through the largest input last."""
        load = self.largest_read(sizes)
        if load is None or not load.variables.issuperset(axes):
            return list(axes)
        return sorted(axes, key=lambda axis: -sizes.stride(load, axis))


def is_fixed(axes: Iterable[Var]) -> bool:
    """Whether no extent is symbolic."""
    return all(isinstance(axis.extent, Const) for axis in axes)


def _extents(axes: Sequence[Var]) -> list[Expr]:
    return [axis.extent or ONE for axis in axes]


def _joining(names: Sequence[Expr], extents: Sequence[Expr], groups: Sequence[Sequence[Expr]]) -> Mapper:
    places = [[names.index(name) for name in group] for group in groups]
    return lambda *at: [flatten([at[n] for n in each], [extents[n] for n in each]) for each in places]


def flatten_cache(schedule: Schedule, block: BlockHandle, like: Load, *groups: Sequence[Expr]) -> None:
    """Gives the block's output, which is subscripted as `like` is, one dimension for each group of subscripts."""
    schedule.transform_layout(block, ("write", 0), _joining(like.args, like.buffer.shape, groups))


def traffic(stages: Sequence[Stage], sizes: Sizes) -> int:
    """The bytes that must cross device memory if the stages run as one kernel."""
    made = {load.buffer for stage in stages for load in stage.writes}
    used = {load.buffer for stage in stages for load in stage.reads}
    points = max(sizes.points([*stage.spatial, *stage.reduced]) for stage in stages)
    return sum(min(sizes.nbytes(buffer), points * size_of(buffer.dtype)) for buffer in made ^ used)


def stages_of(function: Function) -> list[Stage]:
    """Nests of any other form, scheduled ones among them, are not listed."""
    found = []
    for nest in statements(function.body):
        variables = []
        while isinstance(nest, For) and nest.kind == SERIAL and nest.extent.variables <= set(function.symbols):
            variables.append(nest.var)
            nest = nest.body
        if not isinstance(nest, Block) or nest.guard is not TRUE:
            continue
        fed = {axis.value: axis.var for axis in nest.axes if axis.var.high > 0 or isinstance(axis.value, Var)}
        is_one_to_one = len(fed) >= sum(axis.var.high > 0 for axis in nest.axes) and all(
            value in variables and isinstance(value, Var) and value.extent is axis.extent for value, axis in fed.items()
        )
        is_plain = not any(isinstance(stmt, Block | For) for stmt in walk(nest.body))
        is_typed = all(axis.kind in (SPATIAL, REDUCE) for axis in nest.axes)
        if is_one_to_one and is_plain and is_typed and all(var in fed or var.high == 0 for var in variables):
            found.append(Stage(nest, [fed.get(var) for var in variables]))
    return [stage for stage in found if stage.writes]


def stage_named(schedule: Schedule, block: BlockHandle) -> Stage:
    name = schedule.get(block).name
    return next(stage for stage in stages_of(schedule.function) if stage.name == name)


def consumers_of(stage: Stage, stages: Sequence[Stage]) -> list[Stage]:
    made = {load.buffer for load in stage.writes}
    return [other for other in stages if other is not stage and any(load.buffer in made for load in other.reads)]


def inline_stages(schedule: Schedule, sizes: Sizes, repeats_math: bool = True) -> list[Stage]:
    """Leaves reductions, outputs, and stages whose values are used too often to recompute.

    No stage that is left reads an output: each reads the value that the output is a copy of. A CPU reloads
    an exponential from its cache faster than it repeats it.
    """
    stages = stages_of(schedule.function)
    for name in [stage.name for stage in reversed(stages)]:
        stage = next(stage for stage in stages if stage.name == name)
        readers = consumers_of(stage, stages)
        if not readers:
            continue
        is_inlined = not stage.is_reduction and all(_is_cheap_in(stage, reader, sizes) for reader in readers)
        if not repeats_math and stage.has_math:
            uses = sum(sizes.points([*reader.spatial, *reader.reduced]) for reader in readers)
            is_inlined &= uses <= sizes.points(stage.spatial)
        outputs = [n for n, load in enumerate(stage.writes) if load.buffer in schedule.function.params]
        if is_inlined or (outputs and stage.is_reduction):
            with suppress(RefusalError):
                block = stage.handle(schedule)
                for position in outputs:
                    schedule.cache_write(block, position, "global", [reader.handle(schedule) for reader in readers])
                if is_inlined:
                    schedule.compute_inline(block)
            stages = stages_of(schedule.function)
    return stages


def _is_cheap_in(producer: Stage, reader: Stage, sizes: Sizes) -> bool:
    uses = [load for load in reader.reads if load.buffer is producer.writes[0].buffer]
    if len(uses) * len(producer.reads) > 16:
        return False
    if sizes.points([*reader.spatial, *reader.reduced]) <= sizes.points(producer.spatial):
        return True
    innermost = reader.reduced or reader.spatial[-1:]
    is_hoistable = all(load.variables.isdisjoint(innermost) for load in uses)
    # A lone widening cast is cheaper to repeat than its result is to load.
    made = producer.writes[0]
    is_cast = producer.work <= 1 and [
        (load.args, size_of(load.dtype) < size_of(made.dtype)) for load in producer.reads
    ] == [(made.args, True)]
    return is_hoistable or is_cast or (not reader.reduced and producer.work <= 12)
