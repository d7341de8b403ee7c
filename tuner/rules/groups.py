"""Gathers stages into groups that could be one kernel, by their index structure alone.

A group forms around a reduction, its anchor. The anchor's spatial axes are the group's rows and its reduce axes the
columns. Other members are reductions of the same shape, stages with a point for each row and column, and stages with a
point for each row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import Block, Buffer, Load, Var
from loomtune.compiler.ir.build import product
from loomtune.compiler.ir.products import Product, as_product
from loomtune.compiler.schedule import Schedule
from loomtune.compiler.schedule.leaves import readers
from loomtune.tuner.rules.stages import Sizes, Stage, consumers_of

# With less reuse of either operand than this, a sum of products is just a reduction.
_LEAST_REUSE = 2


@dataclass
class Member:
    stage: Stage
    # In the anchor's order.
    rows: list[Var]
    columns: list[Var]


@dataclass
class Group:
    # In program order.
    members: list[Member]
    anchor: Member
    product: Product | None = None
    # Stages that only this group's reductions read, many times over: padding, casts, dequantisation.
    prologues: list[Stage] = field(default_factory=list)

    @property
    def stages(self) -> list[Stage]:
        return [*self.prologues, *(member.stage for member in self.members)]

    @property
    def reductions(self) -> list[Member]:
        return [member for member in self.members if member.stage.is_reduction]

    @property
    def wide(self) -> list[Member]:
        """The members that have a point for each row and column, other than reductions."""
        return [member for member in self.members if member.columns and not member.stage.is_reduction]


def product_of(stage: Stage, sizes: Sizes) -> Product | None:
    found = as_product(stage.block) if stage.reduced else None
    return found if found and min(map(sizes.points, (found.left, found.right))) >= _LEAST_REUSE else None


def group_stages(stages: Sequence[Stage], sizes: Sizes) -> list[Group]:
    groups: list[Group] = []
    for stage in stages:
        last = groups[-1] if groups else None
        if last and last.anchor.stage.reduction and (member := _join(stage, last, sizes)):
            last.members.append(member)
            continue
        anchor = Member(stage, stage.spatial, stage.in_memory_order(stage.reduced, sizes))
        group = Group([anchor], anchor, product_of(stage, sizes))
        while stage.reduction and groups and not groups[-1].reductions:
            earlier = groups[-1].anchor.stage
            if consumers_of(earlier, group.stages) or not (member := _join(earlier, group, sizes)):
                break
            group.members.insert(0, member)
            groups.pop()
        groups.append(group)
    return groups


def copy_shared_results(schedule: Schedule, groups: Sequence[Group]) -> bool:
    """Gives later kernels a copy of a reduction's result, so that its own group can keep it on chip. False if none."""
    before = schedule.function
    for group in groups:
        names = {stage.name for stage in group.stages}
        for member in group.reductions if group.product is None else ():
            for position, load in enumerate(member.stage.writes):
                users = readers(before.body, load.buffer)
                ours = [each.stmt.name for each in users if isinstance(each.stmt, Block) and each.stmt.name in names]
                if 1 < len(ours) < len(users):
                    with suppress(RefusalError):
                        schedule.cache_write(member.stage.handle(schedule), position, "global", ours)
    return schedule.function is not before


def adopt_prologues(groups: list[Group], stages: Sequence[Stage], may_inline: Callable[[Stage], bool]) -> list[Group]:
    kept = []
    for group in groups:
        stage = group.anchor.stage
        users = consumers_of(stage, stages)
        owners = [other for other in groups if users and set(users) <= {each.stage for each in other.reductions}]
        if owners and not stage.is_reduction and may_inline(stage):
            owners[0].prologues.append(stage)
        else:
            kept.append(group)
    return kept


def join_siblings(groups: list[Group]) -> list[Group]:
    """Elementwise outputs that stream the same input become one group, which reads it once."""
    joined: list[Group] = []
    for group in groups:
        if joined and not joined[-1].reductions and _is_sibling(group.anchor.stage, joined[-1].stages):
            joined[-1].members.append(group.anchor)
        else:
            joined.append(group)
    return joined


def _is_sibling(stage: Stage, others: Sequence[Stage]) -> bool:
    def own_elements(each: Stage) -> set[Buffer]:
        return {load.buffer for load in each.reads if load.args == each.writes[0].args}

    def conflicts(writer: Stage, user: Stage) -> bool:
        return any(ours.buffer is theirs.buffer for ours in writer.writes for theirs in (*user.reads, *user.writes))

    extents = [axis.extent for axis in stage.spatial]
    return (
        not stage.is_reduction
        and all([axis.extent for axis in other.spatial] == extents for other in others)
        and not any(conflicts(stage, other) or conflicts(other, stage) for other in others)
        and any(own_elements(stage) & own_elements(other) for other in others)
    )


def _join(stage: Stage, group: Group, sizes: Sizes) -> Member | None:
    anchor = group.anchor
    made = {load.buffer for member in group.members for load in member.stage.writes}
    rows: dict[int, Var] = {}
    columns: dict[int, Var] = {}
    for load in stage.reads:
        for member in group.members:
            for theirs in (*member.stage.writes, *member.stage.reads):
                if theirs.buffer is load.buffer:
                    is_aligned = _match(theirs, load, member.rows, rows)
                    _match(theirs, load, member.columns, columns)
                    if load.buffer in made and theirs in member.stage.writes and not is_aligned:
                        return None
    if not rows and not columns and not any(load.buffer in made for load in stage.reads):
        return None
    for position, row in enumerate(anchor.rows):
        spare = [axis for axis in stage.spatial if axis not in rows.values() and axis.extent is row.extent]
        if position not in rows and spare and stage.is_reduction:
            rows[position] = spare[0]
    ordered = [rows[position] for position in sorted(rows)]
    if [axis.extent for axis in ordered] != [row.extent for row in anchor.rows] or len(set(ordered)) < len(ordered):
        return None
    rest = [axis for axis in (*stage.spatial, *stage.reduced) if axis not in ordered]
    if not set(ordered) <= set(stage.spatial) or (
        stage.is_reduction and (not stage.reduction or rest != stage.reduced)
    ):
        return None
    if rest or stage.is_reduction:
        extents = [product(axis.extent for axis in axes if axis.extent) for axes in (rest, anchor.columns)]
        if extents[0] is not extents[1] or (product_of(stage, sizes) is None) != (group.product is None):
            return None
    if set(columns.values()) == set(rest) and len(columns) == len(rest):
        rest = [columns[position] for position in sorted(columns)]
    return Member(stage, ordered, rest)


def _match(theirs: Load, ours: Load, axes: Sequence[Var], found: dict[int, Var]) -> bool:
    """Notes which of our axes stand where theirs do. False if one of theirs has no single counterpart."""
    is_aligned = True
    for their_index, our_index in zip(theirs.args, ours.args, strict=True):
        if isinstance(their_index, Var) and their_index in axes:
            is_aligned &= (
                isinstance(our_index, Var) and found.setdefault(axes.index(their_index), our_index) is our_index
            )
    return is_aligned
