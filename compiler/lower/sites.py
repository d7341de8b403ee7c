"""Lists where a kernel touches each buffer, which is all that the storage and race analyses look at."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loomtune.compiler.arith.digits import Access
from loomtune.compiler.ir import FALSE, NOTHING, TRUE, Block, Buffer, Expr, For, Load, Seq, Stmt, Store, Var
from loomtune.compiler.ir.stmt import statements
from loomtune.compiler.ir.traverse import loads, operands, walk
from loomtune.compiler.lower.context import Context


def leaf(name: str, body: Stmt, guard: Expr = TRUE) -> Stmt:
    return NOTHING if body is NOTHING or guard is FALSE else Block(name, (), body, guard=guard)


@dataclass(slots=True, eq=False)
class Place:
    """A leaf and the loops around it."""

    block: Block
    path: tuple[For, ...]
    # The variables that the leaf's effect depends on, directly or through values made earlier in those loops.
    uses: set[Var]


class Site(NamedTuple):
    load: Load
    is_write: bool
    place: Place

    @property
    def access(self) -> Access:
        return self.load, self.place.block.guard


class Sites(dict[Buffer, list[Site]]):
    """Each buffer's sites in program order, with a store after the loads that feed it."""

    def __init__(self) -> None:
        super().__init__()
        self.places: dict[Block, Place] = {}


def accesses_of(sites: Sequence[Site]) -> list[Access]:
    return [site.access for site in sites]


def leaves(stmt: Stmt, path: tuple[For, ...] = ()) -> Iterator[tuple[Block, tuple[For, ...]]]:
    if isinstance(stmt, Block):
        yield stmt, path
    elif isinstance(stmt, For):
        yield from leaves(stmt.body, (*path, stmt))
    elif isinstance(stmt, Seq):
        for each in stmt.stmts:
            yield from leaves(each, path)


def touches(stmt: Stmt, variables: set[Var] | None = None) -> Iterator[tuple[Load, bool]]:
    """Each element read or written, in order. Adds the variables that appear to `variables`."""
    for each in walk(stmt):
        if own := operands(each):
            if variables is not None:
                variables.update(*[expr.variables for expr in own])
            for load in loads(*own):
                yield load, False
        if isinstance(each, Store):
            yield each.target, True


def collect_sites(body: Stmt, context: Context) -> Sites:
    sites = Sites()
    made_from: dict[Buffer, set[Var]] = {}
    flows = []
    for block, path in leaves(body):
        place = sites.places[block] = Place(block, path, set())
        touched = list(touches(block, place.uses))
        place.uses.update(*(loop.extent.variables for loop in path))
        flows.append((place, touched, {loop.var for loop in path}))
        for load, is_write in touched:
            if load.buffer not in context.private:
                sites.setdefault(load.buffer, []).append(Site(load, is_write, place))
    # Values also flow backwards, round a loop.
    known = -1
    while known < (known := sum(map(len, made_from.values()))):
        for place, touched, enclosing in flows:
            for load, is_write in touched:
                if not is_write and load.buffer in made_from:
                    place.uses |= made_from[load.buffer] & enclosing
            for load, is_write in touched:
                if is_write:
                    made_from.setdefault(load.buffer, set()).update(place.uses & enclosing)
    return sites


def is_unconditional(site: Site) -> bool:
    """Whether the first statement of the leaf that touches the site's buffer is a plain store to its element."""
    for stmt in statements(site.place.block.body):
        if any(load.buffer is site.load.buffer for load, _ in touches(stmt)):
            return isinstance(stmt, Store) and stmt.target is site.load
    return False
