"""Which WGSL type carries each value. Only 32-bit types are standard, so the 64-bit ones are a last resort."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import Affine, Call, Expr, Var
from loomtune.compiler.ir.dtypes import BITS, BOOL, FLOATS, INDEX, INTEGER_RANGES, UNSIGNED

# A polynomial in the symbolic sizes that bounds a magnitude: each term's coefficient, by the positions of its symbols.
Reach = dict[tuple[int, ...], float]


def carrier(dtype: str) -> str:
    """The type that holds any value of the dtype. Narrow integers are carried in 32 bits."""
    if dtype in FLOATS and dtype != "float32":
        raise RefusalError(f"the webgpu target does not support {dtype}", code="unsupported")
    if dtype in (BOOL, "float32"):
        return "bool" if dtype == BOOL else "f32"
    if dtype not in INTEGER_RANGES:
        raise RefusalError(f"the webgpu target has no variables of type {dtype}", code="unsupported")
    return f"{'u' if dtype in UNSIGNED else 'i'}{max(BITS.get(dtype, 64), 32)}"


def _fits(expr: Expr) -> bool:
    return expr.low >= -(2**31) and expr.high < 2**31


def _either(*reaches: Reach) -> Reach:
    return {term: max(reach.get(term, 0) for reach in reaches) for term in itertools.chain(*reaches)}


def _sum(parts: Sequence[tuple[Reach, float]]) -> Reach:
    total: Reach = {}
    for reach, factor in parts:
        for term, coefficient in reach.items():
            total[term] = total.get(term, 0) + coefficient * abs(factor)
    return total


class Carriers:
    """An index that is large only if the sizes are is carried in i32 too. `reach` bounds all such indices, so that a
    launch can refuse sizes at which one would overflow."""

    def __init__(self, symbols: Sequence[Var]) -> None:
        self.reach: Reach = {(position,): 1 for position in range(len(symbols))}
        self._reaches: dict[Expr, Reach | None] = {symbol: {(position,): 1} for position, symbol in enumerate(symbols)}

    def bind(self, var: Var, limit: Expr) -> None:
        """The variable is never larger than the limit."""
        if var.dtype in (INDEX, "int64") and not _fits(var):
            self._reaches[var] = self._reach(limit)

    def of(self, expr: Expr) -> str:
        if expr.dtype not in (INDEX, "int64"):
            return carrier(expr.dtype)
        if _fits(expr):
            return "i32"
        if (reach := self._reach(expr)) is None:
            return "i64"
        self.reach = _either(self.reach, reach)
        return "i32"

    def _reach(self, expr: Expr) -> Reach | None:
        if expr not in self._reaches:
            if _fits(expr):
                self._reaches[expr] = {(): max(-expr.low, expr.high)}
            else:
                # What can overflow whatever the sizes are, such as arithmetic on loaded integers, needs 64 bits.
                reach = self._derive(expr)
                self._reaches[expr] = reach if reach is not None and reach.get((), 0) < 2**30 else None
        return self._reaches[expr]

    def _derive(self, expr: Expr) -> Reach | None:
        op = expr.op if isinstance(expr, Call) else ""
        operands = expr.args[1:] if op in ("floormod", "checked_index", "select", "if_then_else") else expr.args
        if not (op or isinstance(expr, Affine)) or any(arg.dtype not in INTEGER_RANGES for arg in operands):
            return None
        reaches = [reach for arg in operands if (reach := self._reach(arg)) is not None]
        if len(reaches) < len(operands):
            return None
        if isinstance(expr, Affine):
            return _sum([*zip(reaches, expr.coefficients, strict=True), ({(): 1}, expr.offset)])
        if op in ("add", "sub"):
            return _sum([(reach, 1) for reach in reaches])
        if op == "mul":
            pairs = itertools.product(reaches[0].items(), reaches[1].items())
            return _sum([({tuple(sorted(left + right)): x}, y) for (left, x), (right, y) in pairs])
        if op in ("floordiv", "div"):
            return _sum([(reaches[0], 1 / max(operands[1].low, 1)), ({(): 1}, 1)])
        keeps_size = ("floormod", "truncmod", "checked_index", "select", "if_then_else", "min", "max", "abs", "neg")
        return _either(*reaches) if op in (*keeps_size, "cast") else None
