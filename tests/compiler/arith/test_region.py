import itertools
import random

import pytest

from loomtune.compiler.arith.image import solve
from loomtune.compiler.arith.region import fills, span
from loomtune.compiler.ir import ONE, TRUE, ZERO, Const, Var
from loomtune.compiler.ir.build import all_of, lt
from loomtune.compiler.ir.index import ceildiv
from loomtune.compiler.ir.traverse import Rewriter


def reshaped(draw, shape, factors):
    """Indices, loops and a guard that cover the shape once, after random splits, fusions and swaps."""
    loops = [Var(f"i{n}", extent) for n, extent in enumerate(shape)]
    indices, guard = list(loops), TRUE
    for _ in range(draw.randint(1, 4)):
        at, choice = draw.randrange(len(loops)), draw.random()
        if choice < 0.5 or at + 1 == len(loops):
            old, factor = loops[at], draw.choice(factors)
            loops[at : at + 1] = outer, inner = Var("o", ceildiv(old.extent, factor)), Var("n", factor)
            values, guard = {old: outer * factor + inner}, all_of([guard, lt(outer * factor + inner, old.extent)])
        elif choice < 0.85:
            outer, inner = loops[at : at + 2]
            loops[at : at + 2] = [fused := Var("f", outer.extent * inner.extent)]
            values = {outer: fused // inner.extent, inner: fused % inner.extent}
        else:
            draw.shuffle(loops)
            continue
        indices, guard = list(map(Rewriter(values).expr, indices)), Rewriter(values).expr(guard)
    return indices, loops, guard


def points(loops):
    for point in itertools.product(*(range(var.high + 1) for var in loops)):
        yield dict(zip(loops, map(Const, point), strict=True))


def test_whole_nests_fill_their_shape_at_any_size():
    draw = random.Random(0)
    for _ in range(300):
        shape = [Const(draw.choice([1, 12, 1000, 4097, 2**16])) for _ in range(3)]
        indices, loops, guard = reshaped(draw, shape, [3, 4, 32, 100])
        assert fills(indices, loops, guard, shape) == [(ZERO, extent) for extent in shape], (indices, guard)


@pytest.mark.parametrize("factor", [1, 64])
def test_symbolic_nests(factor):
    n, m = Var("n"), Var("m")
    outer, inner = Var("o", ceildiv(n * m, factor)), Var("i", factor)
    flat = outer * factor + inner
    assert fills([flat // m, flat % m], [outer, inner], lt(flat, n * m), [n, m]) == [(ZERO, n), (ZERO, m)]


def test_strides_and_diagonals_fill_nothing():
    i, shape = Var("i", 10**9), [Const(2 * 10**9)] * 2
    assert fills([i * 2, ZERO], [i], TRUE, shape) is None
    assert fills([i, i], [i], TRUE, shape) is None
    assert fills([i, ONE], [i], lt(i % 2, 1), shape) is None


def test_boxes_and_solutions_agree_with_enumeration():
    draw = random.Random(1)
    for _ in range(120):
        shape = [Const(draw.randint(1, 5)) for _ in range(2)]
        indices, loops, guard = reshaped(draw, shape, [2, 3])
        cut = draw.randint(0, len(loops))
        if draw.random() < 0.3:
            indices = [indices[0] * draw.choice([1, 2, -1]) + indices[1], ZERO]
        inner, wanted = loops[cut:], [Var("x", bounds=(-9, 20)), Var("y", bounds=(-9, 20))]
        box, solution = fills(indices, inner, guard, shape), solve(indices, inner, guard, wanted)
        for fixed in points(loops[:cut]):
            at = Rewriter(fixed).expr
            each = [Rewriter(fixed | point).expr for point in points(inner)]
            touched = {tuple(map(value, indices)) for value in each if value(guard) is TRUE}
            for dimension, index in enumerate(indices):
                base, extent = (at(part).low for part in span(index, inner))
                assert all(base <= element[dimension].low < base + extent for element in touched)
            for element in itertools.product(*(map(Const, range(extent.low)) for extent in shape)):
                if box and all(0 <= (x - at(b)).low < e.low for x, (b, e) in zip(element, box, strict=True)):
                    assert element in touched
                if solution and not solution.free:
                    here = Rewriter(fixed | dict(zip(wanted, element, strict=True))).expr
                    assert (here(solution.condition) is TRUE) == (element in touched)
                    assert element not in touched or tuple(here(solution.value(i)) for i in indices) == element
