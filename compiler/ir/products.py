"""Reads a block as a matrix product, from which operand each of its axes appears in."""

from __future__ import annotations

from typing import NamedTuple

from loomtune.compiler.ir.build import cast
from loomtune.compiler.ir.dtypes import BITS, BOOL, FLOATS, HALVES, INDEX, is_integer
from loomtune.compiler.ir.expr import Call, Expr, Var
from loomtune.compiler.ir.intrinsics import INTRINSICS
from loomtune.compiler.ir.reducers import SCALARS, SUM, recognise
from loomtune.compiler.ir.stmt import REDUCE, SPATIAL, Block, moving_axes


class Product(NamedTuple):
    """`result[batch, left, right] += a[batch, left, depth] * b[batch, right, depth]`, without axes of extent 1."""

    a: Expr
    b: Expr
    batch: list[Var]
    left: list[Var]
    right: list[Var]
    depth: list[Var]

    def swapped(self) -> Product:
        return Product(self.b, self.a, self.batch, self.right, self.left, self.depth)


def unwidened(value: Expr) -> Expr:
    """Without the casts around it that change no value."""
    while isinstance(value, Call) and value.op == "cast":
        inner = value.args[0]
        if value.dtype in FLOATS and inner.dtype in FLOATS:
            is_exact = BITS[inner.dtype] < BITS[value.dtype]
        else:
            is_exact = (
                is_integer(value.dtype) and inner.dtype in BITS and (inner.low, inner.high) == (value.low, value.high)
            )
            is_exact &= is_integer(inner.dtype)
        if not is_exact:
            break
        value = inner
    return value


def multiplicands(term: Expr) -> tuple[Expr, ...]:
    """The two factors of a product of values, under any casts, or nothing."""
    while isinstance(term, Call) and term.op == "cast":
        term = term.args[0]
    return term.args if isinstance(term, Call) and term.op == "mul" and term.dtype != INDEX else ()


def _like(value: Expr, other: Expr) -> Expr:
    """Bytes that are multiplied with halves become halves, which hold every byte exactly."""
    is_byte = isinstance(value, Call) and value.op == "cast" and value.args[0].dtype in ("int8", "uint8")
    return cast(value.args[0], other.dtype) if is_byte and value.dtype in FLOATS and other.dtype in HALVES else value


def as_product(block: Block) -> Product | None:
    """`b` is the operand that has the result's last axis."""
    reduction = recognise(block)
    if reduction is None or reduction.reducer is not SUM:
        return None
    term = reduction.values[0]
    term = unwidened(term) if term.dtype in FLOATS else term
    if not isinstance(term, Call) or term.op != "mul" or not all(side.has_load for side in term.args):
        return None
    a, b = map(unwidened, term.args)
    return _of_operands(block, _like(a, b), _like(b, a))


def as_pairing(block: Block) -> Product | None:
    """A reduction that reuses two operands as a product does but combines them otherwise, as distances do."""
    reduction = recognise(block)
    if reduction is None or reduction.reducer not in SCALARS.values():
        return None
    term, operands = reduction.values[0], dict[Expr, None]()
    spatial = term.variables.intersection(moving_axes(block, SPATIAL))
    pending = {term: None}
    while pending:
        node, _ = pending.popitem()
        if not spatial <= node.variables:
            operands |= {unwidened(node): None} if node.variables else {}
        elif isinstance(node, Call) and not INTRINSICS[node.op].lazy:
            pending |= dict.fromkeys(node.args)
        else:
            return None
    if len(operands) != 2 or not all(each.has_load and each.dtype not in (BOOL, INDEX) for each in operands):
        return None
    found, plain = _of_operands(block, *operands), as_product(block)
    return None if plain and plain.left and plain.right else found


def _of_operands(block: Block, a: Expr, b: Expr) -> Product | None:
    spatial, depth = moving_axes(block, SPATIAL), moving_axes(block, REDUCE)
    if spatial and spatial[-1] not in b.variables:
        a, b = b, a
    batch = [axis for axis in spatial if axis in a.variables and axis in b.variables]
    left = [axis for axis in spatial if axis not in b.variables]
    return (
        Product(a, b, batch, left, [axis for axis in spatial if axis not in (*batch, *left)], depth) if depth else None
    )
