"""Writes a function of plain blocks as PyTorch calls, for rows that match no idiom."""

from __future__ import annotations

import math
import string
from collections.abc import Callable
from typing import Any

import torch

from loomtune.compiler.ir import Affine, Buffer, Call, Const, Expr, Function, Load, Store, Var
from loomtune.compiler.ir.dtypes import HALVES, INDEX
from loomtune.compiler.ir.stmt import REDUCE, statements
from loomtune.compiler.ir.traverse import buffers_written
from loomtune.tuner.operands import Nest, covers, overwritten, plain_nest, updates_of

_NAMES = {
    "floordiv": "floor_divide", "floormod": "remainder", "truncmod": "fmod", "min": "minimum", "max": "maximum",
    "and": "logical_and", "or": "logical_or", "not": "logical_not", "select": "where", "if_then_else": "where",
    "shift_left": "bitwise_left_shift", "shift_right": "bitwise_right_shift",
}  # fmt: skip
_REDUCTIONS = {"add": "sum", "max": "amax", "min": "amin"}


def torch_dtype(dtype: str) -> torch.dtype:
    """PyTorch has almost no operations on its wider unsigned types."""
    name = "int64" if dtype == INDEX else dtype if dtype == "uint8" else dtype.removeprefix("u")
    return getattr(torch, name)


def _without_widening(expr: Expr) -> Expr:
    is_widening = isinstance(expr, Call) and expr.op == "cast" and expr.args[0].dtype in HALVES
    return expr.args[0] if is_widening else expr


class _Block:
    """Every value is a tensor with one dimension for each axis, of extent 1 where it does not vary."""

    def __init__(self, nest: Nest, names: dict[Buffer, str], device: str) -> None:
        self.axes = [axis.var for axis in nest.block.axes if axis.var.high > 0]
        self._names, self._device = names, device

    def _shape(self, varying: Any) -> list[int]:
        return [axis.high + 1 if axis in varying else 1 for axis in self.axes]

    def value(self, expr: Expr) -> str:
        if isinstance(expr, Const):
            value = f"float('{expr.value}')" if isinstance(expr.value, float) else expr.value
            return f"torch.full((), {value}, dtype={torch_dtype(expr.dtype)}, device='{self._device}')"
        if isinstance(expr, Var):
            return f"torch.arange({expr.high + 1}, device='{self._device}').view({self._shape([expr])})"
        if isinstance(expr, Load):
            return self._load(expr)
        args = [self.value(arg) for arg in expr.args]
        if isinstance(expr, Affine):
            return f"({' + '.join(f'{a} * {c}' for a, c in zip(args, expr.coefficients, strict=True))} + {expr.offset})"
        assert isinstance(expr, Call)
        if expr.op in ("cast", "checked_index"):
            return f"{args[0]}.to({torch_dtype(expr.dtype)})"
        return f"torch.{_NAMES.get(expr.op, expr.op)}({', '.join(args)})"

    def _load(self, load: Load) -> str:
        name, pairs = self._names[load.buffer], list(zip(load.args, load.buffer.shape, strict=True))
        used = [index for index, extent in pairs if extent.high > 1]
        if len(set(used)) == len(used) and all(i in self.axes and i.high + 1 == e.high for i, e in pairs if e.high > 1):
            order = [used.index(axis) for axis in self.axes if axis in used]
            return f"{name}.reshape({[i.high + 1 for i in used]}).permute({order}).reshape({self._shape(used)})"
        # Both sides of a conditional are computed here, so a guarded subscript may be out of range.
        return f"{name}[{', '.join(f'{self.value(i)}.clamp(0, {e.high - 1})' for i, e in pairs)}]"

    def reduced(self, op: str, term: Expr, kept: list[Expr]) -> str:
        if op == "add" and isinstance(term, Call) and term.op == "mul" and term.args[0] is not term.args[1]:
            factors = [_without_widening(arg) for arg in term.args]
            factors = factors if factors[0].dtype == factors[1].dtype else list(term.args)
            if all(factor.variables for factor in factors) and term.dtype.startswith(("float", "bfloat")):
                letters = dict(zip(self.axes, string.ascii_letters, strict=False))
                own = [[axis for axis in self.axes if axis in factor.variables] for factor in factors]
                words = ["".join(letters[axis] for axis in axes) for axes in (*own, kept)]
                operands = (
                    f"{self.value(f)}.reshape({[a.high + 1 for a in o]})" for f, o in zip(factors, own, strict=True)
                )
                return f"torch.einsum('{words[0]},{words[1]}->{words[2]}', {', '.join(operands)})"
        whole = f"{self.value(term)}.expand({self._shape(self.axes)})"
        dimensions = [position for position, axis in enumerate(self.axes) if axis not in kept]
        left = [axis for axis in self.axes if axis in kept]
        return f"{whole}{f'.{_REDUCTIONS[op]}({dimensions})' if dimensions else ''}.permute({[*map(left.index, kept)]})"


def _assignment(nest: Nest | None, names: dict[Buffer, str], device: str) -> str:
    if nest is None or not isinstance(store := nest.block.body, Store) or not covers(nest, store.target):
        raise NotImplementedError("only blocks with one store to a whole buffer are translated: give a peer file")
    op, term = "add", store.value
    if any(axis.kind == REDUCE for axis in nest.block.axes):
        if not (found := [(op, update[1]) for op in _REDUCTIONS for update in updates_of(nest.block, op)]):
            raise NotImplementedError("only sums, maxima and minima are translated: give a peer file")
        op, term = found[0]
    block, buffer = _Block(nest, names, device), store.target.buffer
    kept = [index for index in store.target.args if index in block.axes]
    is_reduction = math.prod(axis.high + 1 for axis in block.axes) > buffer.size.high
    value = block.reduced(op if is_reduction else "max", term, kept)
    name = names.setdefault(buffer, f"t{len(names)}")
    return f"    {name} = {value}.reshape({[extent.high for extent in buffer.shape]}).to({torch_dtype(buffer.dtype)})"


def translate(function: Function, device: str) -> Callable[..., Any]:
    """The text is generated from the IR alone, with names of our own, so that torch.compile can trace it."""
    inputs = [param for param in function.params if param not in overwritten(function)]
    names = {param: f"t{position}" for position, param in enumerate(inputs)}
    lines = [f"def peer({', '.join(names.values())}):"]
    lines += [_assignment(plain_nest(stmt), names, device) for stmt in statements(function.body)]
    outputs = [names[param] for param in function.params if param in buffers_written(function.body)]
    lines.append(f"    return {''.join(f'{name}.contiguous(), ' for name in outputs)}")
    scope: dict[str, Any] = {"torch": torch}
    exec("\n".join(lines), scope)
    return scope["peer"]
