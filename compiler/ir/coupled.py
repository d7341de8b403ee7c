"""Classifies updates whose components depend on each other, by evaluating them rather than by their spelling."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from loomtune.compiler.ir.build import COMPARISONS
from loomtune.compiler.ir.dtypes import BITS, BOOL, FLOATS, lowest
from loomtune.compiler.ir.expr import Call, Const, Expr
from loomtune.compiler.ir.reducers import LOGSUMEXP, MAX, MIN, MOMENTS, WELFORD, Reducer, arg_extreme
from loomtune.compiler.ir.traverse import nodes

Exprs = tuple[Expr, ...]

# An update built from these alone sees nothing of its operands but their order, so a few points decide what it does.
_ORDERING: dict[str, Callable[..., float]] = {
    **COMPARISONS,
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
    "not": operator.not_,
    "isnan": math.isnan,
    "select": lambda condition, a, b: a if condition else b,
    "if_then_else": lambda condition, a, b: a if condition else b,
    "max": lambda a, b: a if a >= b or math.isnan(a) else b,
    "min": lambda a, b: a if a <= b or math.isnan(a) else b,
    "cast": lambda a: a,
}
_ARITHMETIC: dict[str, Callable[..., float]] = {
    **_ORDERING,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": lambda a, b: a / b if b else math.nan,
    "exp": lambda a: math.exp(min(a, 700)),
}
_LARGEST_FORM = 200


class Form(NamedTuple):
    reducer: Reducer
    # For each of the reducer's components, its position in the state and the operand or constant that it takes in.
    order: tuple[int, ...]
    values: Exprs
    is_positional: bool = False
    skips_nan: bool = False


@lru_cache(maxsize=256)
def classify(state: Exprs, updates: Exprs, operands: Exprs) -> Form | None:
    parts = [node for node in nodes(*updates) if node not in state and node not in operands]
    calls = [node for node in parts if isinstance(node, Call)]
    constants = [node for node in parts if isinstance(node, Const) and node.dtype != BOOL]
    if len(parts) > _LARGEST_FORM or not all(isinstance(node, Call | Const) for node in parts):
        return None
    if not constants and all(node.op in _ORDERING and (node.op != "cast" or _widens(node)) for node in calls):
        return _selection(state, updates, operands) if len(state) == len(operands) <= 2 else None
    if not 2 <= len(state) <= 4 or len(operands) > len(state) or not all(map(_is_real_arithmetic, calls)):
        return None
    # Any other constant could be a threshold that the sample points miss.
    special = [each for each in constants if each.value not in (-math.inf, lowest(each.dtype), -1, 0, 1)]
    choices = (*operands, *special[:1], Const(1, "float64"), Const(0, "float64"))
    for order in itertools.permutations(range(len(state))):
        for reducer in (LOGSUMEXP, WELFORD, MOMENTS) if len(state) == 3 else (LOGSUMEXP,):
            slots, results = [state[n] for n in order], [updates[n] for n in order]
            if any(slot.dtype not in FLOATS for slot in slots[reducer is WELFORD :]):
                continue
            for values in itertools.product(choices, repeat=len(state)):
                if {*operands, *special} <= set(values) and _agrees(reducer, slots, results, values):
                    return Form(reducer, order, values)
    return None


def _widens(conversion: Call) -> bool:
    source, result = conversion.args[0], conversion
    if source.dtype in FLOATS or result.dtype in FLOATS:
        return source.dtype in FLOATS and result.dtype in FLOATS and BITS[source.dtype] < BITS[result.dtype]
    # Recognition leaves an operand's integer cast outside it only where the cast keeps the value.
    return result.dtype != BOOL


def _is_real_arithmetic(node: Call) -> bool:
    return node.op in _ARITHMETIC and (node.op not in ("cast", "div") or node.dtype in FLOATS)


def _evaluate(results: Sequence[Expr], point: Mapping[Expr, float]) -> list[float]:
    known = dict(point)

    def value(expr: Expr) -> float:
        if expr not in known:
            if isinstance(expr, Const):
                return expr.value
            assert isinstance(expr, Call)
            known[expr] = _ARITHMETIC[expr.op](*map(value, expr.args))
        return known[expr]

    return list(map(value, results))


def _selection(state: Exprs, updates: Exprs, operands: Exprs) -> Form | None:
    for order, values in itertools.product(itertools.permutations(range(len(state))), itertools.permutations(operands)):
        slots, results = [state[n] for n in order], [updates[n] for n in order]
        is_paired = results[-1].dtype == values[-1].dtype and (len(state) == 1 or slots[0].dtype not in FLOATS)
        if is_paired and (form := _selects(slots, results, values)):
            return form._replace(order=order)
    return None


def _selects(slots: Sequence[Expr], results: Sequence[Expr], values: Exprs) -> Form | None:
    def outcome(held: float, offered: float) -> str:
        """Which side wins when the held index is the smaller and when it is the larger: "keep" is "kk"."""
        letters = ""
        for indices in ((3, 4), (4, 3)):
            ours, theirs = [indices[0], held][-len(slots) :], [indices[1], offered][-len(slots) :]
            got = _evaluate(results, dict(zip((*slots, *values), (*ours, *theirs), strict=True)))
            letters += "k" if _same(got, ours) else "t" if _same(got, theirs) else "?"
        return letters

    # The values fall on both sides of the indices, to expose a comparison of one with the other.
    tables = {(outcome(low, high), outcome(high, low), outcome(low, low)) for low, high in ((1, 2), (2, 5), (5, 6))}
    rising, falling, tie = tables.pop()
    if tables or {rising, falling} != {"kk", "tt"} or "?" in tie:
        return None
    is_max, first_on_tie = rising == "tt", tie[0] == "k"
    first_nan, skips_nan, is_positional = first_on_tie, False, tie[0] == tie[1]
    if slots[-1].dtype in FLOATS:
        held, offered, both = outcome(math.nan, 1), outcome(1, math.nan), outcome(math.nan, math.nan)
        if offered not in ("kk", "tt") or (held == "kk" and "?" in both):
            return None
        skips_nan = offered == "kk"
        # An update that takes a NaN and then drops it forgets all that came before, which no order-free form can
        # copy. It is given the form in which the NaN stays.
        if held == "kk" and not skips_nan:
            first_nan, is_positional = both[0] == "k", is_positional or both[0] == both[1]
    if len(slots) == 1:
        return Form(MAX if is_max else MIN, (), values, skips_nan=skips_nan)
    return Form(arg_extreme(is_max, first_on_tie, first_nan), (), values, is_positional, skips_nan)


def _same(got: Sequence[float], wanted: Sequence[float]) -> bool:
    pairs = zip(got, wanted, strict=True)
    return all(math.isclose(a, b, rel_tol=1e-9, abs_tol=1e-12) or (math.isnan(a) and math.isnan(b)) for a, b in pairs)


def _samples(reducer: Reducer) -> Iterator[tuple[Sequence[float], Sequence[float]]]:
    for ours, theirs in itertools.permutations((0.37, -1.9, 4.3, -310.0, 2.1e4), 2):
        if reducer is LOGSUMEXP:
            yield (ours, 2.7, -0.3, 1e6), (theirs, 0.6, 1e5, -1.7)
        else:
            yield from (((count, ours, 0.8 * count), (3, theirs, 1.3)) for count in (2, 1, 1e7))
            yield (0, 0, 0), (5, theirs, 0.2)


def _agrees(reducer: Reducer, slots: Sequence[Expr], results: Sequence[Expr], values: Exprs) -> bool:
    for ours, theirs in _samples(reducer):
        point = dict(zip(slots, ours, strict=False))
        point |= {value: number for value, number in zip(values, theirs, strict=False) if not isinstance(value, Const)}
        left, right = ([Const(n, "float64") for n in _evaluate(side, point)] for side in (slots, values))
        if not _same(_evaluate(results, point), _evaluate(reducer.combine(left, right), {})):
            return False
    return True
