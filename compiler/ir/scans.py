"""Reads a loop nest as running totals: sums, products, extremes and the like."""

from __future__ import annotations

from typing import NamedTuple

from loomtune.compiler.ir.build import call, lt, other_operand
from loomtune.compiler.ir.expr import ZERO, Expr, Load, Var
from loomtune.compiler.ir.reducers import SCALARS
from loomtune.compiler.ir.stmt import PARALLEL, SERIAL, Allocate, For, Stmt, Store, statements
from loomtune.compiler.ir.traverse import loads, substitute


class Scan(NamedTuple):
    """At each position of each row, `total` combines the terms so far by `op`, and then `output` is stored."""

    rows: list[Var]
    position: Var
    op: str
    term: Expr
    total: Load
    output: Store


def as_scan(nest: Stmt) -> Scan | None:
    """Says nothing of whether two rows or positions store to one element."""
    rows = []
    while isinstance(nest, For) and nest.kind in (SERIAL, PARALLEL):
        rows.append(nest.var)
        nest = nest.body
    match statements(nest):
        case [Store() as first, For(body=Store() as update) as loop]:
            found = _in_place(rows, first, loop, update)
        case [Allocate(buffer=own), Store() as first, For() as loop] if first.target.buffer is own:
            found = _in_variable(rows, first, loop)
        case _:
            return None
    if found is None or loop.kind != SERIAL:
        return None
    extents = [var.extent or ZERO for var in (*rows, found.position)]
    if any(extent.has_load or not extent.variables.isdisjoint(rows) for extent in extents):
        return None
    target, value = found.output.target, found.output.value
    read = [*loads(found.term), *(load for load in loads(value) if load is not found.total)]
    is_apart = {load.buffer for load in read}.isdisjoint((found.total.buffer, target.buffer))
    is_placed = not any(index.has_load for index in target.args)
    return found if is_apart and is_placed and found.term.is_pure and value.is_pure else None


def _step(value: Expr, before: Expr) -> tuple[str, Expr] | None:
    steps = ((op, term) for op in SCALARS if (term := other_operand(value, op, before)))
    return next(steps, None) if value.dtype == before.dtype else None


def _in_place(rows: list[Var], first: Store, loop: For, update: Store) -> Scan | None:
    """`y[0] = a`, then `y[k + 1] = y[k] + x[k]`."""
    before = substitute(update.target, {loop.var: loop.var - 1})
    if not (step := _step(update.value, before)) or substitute(before, {loop.var: ZERO}) is not first.target:
        return None
    position = Var("position", call("max", loop.extent, ZERO) + 1)
    term, target = (substitute(each, {loop.var: position - 1}) for each in (step[1], update.target))
    if substitute(term, {position: ZERO}) is not first.value:
        term = call("if_then_else", lt(position, 1), first.value, term)
    assert isinstance(target, Load)
    return Scan(rows, position, step[0], term, target, Store(target, target))


def _in_variable(rows: list[Var], first: Store, loop: For) -> Scan | None:
    """`total = a`, then `total += x[k]` and `y[k] = f(total)`."""
    total = first.target
    match statements(loop.body):
        case [Store() as update, Store() as output] if update.target is total and loop.var not in total.variables:
            if not (step := _step(update.value, total)) or output.target.buffer is total.buffer:
                return None
            op, term = step
            if (first.value,) != SCALARS[op].identity([total.dtype]):
                term = call("if_then_else", lt(loop.var, 1), call(op, first.value, term), term)
            return Scan(rows, loop.var, op, term, total, output)
    return None
