"""What the prover and the independence test affirm must hold at every point of a small iteration space."""

import itertools
import operator
import random

import numpy as np
import pytest

from loomtune.compiler.arith.digits import bounds_under, dimension
from loomtune.compiler.arith.independence import independent
from loomtune.compiler.arith.prove import is_natural, prove
from loomtune.compiler.ir import TRUE, Affine, Buffer, Const, Var
from loomtune.compiler.ir.build import all_of, binary, call, eq, flatten, le, lt, product, unflatten
from loomtune.compiler.ir.index import ceildiv, terms_of

OPERATIONS = {
    "mul": operator.mul, "floordiv": np.floor_divide, "floormod": np.mod, "min": np.minimum, "max": np.maximum,
    "lt": operator.lt, "eq": operator.eq, "ne": operator.ne, "and": np.logical_and, "or": np.logical_or,
    "not": np.logical_not,
}  # fmt: skip
pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.parametrize("seed", range(3))]


class Space:
    """Four loops, some with extents that depend on a symbol, and every point of them."""

    def __init__(self, draw):
        self.draw, self.symbol = draw, Var("n")
        n, self.is_symbolic = self.symbol, draw.random() < 0.3
        extents = [2, 3, 4, 5, *([n, n, ceildiv(n, 2), n + 1, 2 * n, n * (n + 1)] if self.is_symbolic else [])]
        self.loops = [Var(name, draw.choice(extents)) for name in "abcd"]
        ranges = [range(5) if self.is_symbolic else [1], *[range(5)] * 4]
        self.points = dict(zip([n, *self.loops], np.array(list(itertools.product(*ranges))).T, strict=True))
        inside = np.all([self.points[var] < self.value(var.extent) for var in self.loops], axis=0)
        self.points = {var: values[inside] for var, values in self.points.items()}

    def value(self, expr):
        if isinstance(expr, Var):
            return self.points[expr]
        if isinstance(expr, Const):
            return np.full_like(self.points[self.symbol], expr.value)
        args = [self.value(arg) for arg in expr.args]
        if isinstance(expr, Affine):
            return sum(map(operator.mul, args, expr.coefficients)) + expr.offset
        return OPERATIONS[expr.op](*args)

    def holds(self, condition):
        return self.value(condition).astype(bool)

    def index(self, depth=2):
        draw = self.draw
        chosen = draw.sample(self.loops, draw.randint(1, 3))
        if depth == 0 or draw.random() < 0.3:
            if draw.random() < 0.6:
                return flatten(chosen, [var.extent + draw.choice([0, 0, 0, 1, -1]) for var in chosen])
            return sum(var * draw.choice([1, 1, 2, 3, 4, 8, 12, -1, -4]) for var in chosen) + draw.randint(-2, 3)
        inner = self.index(depth - 1)
        by = draw.choice([2, 3, 4, 6, *([self.symbol, self.symbol + 1] if self.is_symbolic else [])])
        return draw.choice(
            [
                lambda: inner // by,
                lambda: inner % by,
                lambda: inner * by + self.index(depth - 1),
                lambda: inner - self.index(depth - 1),
                lambda: inner * chosen[0],
                lambda: binary(draw.choice(["min", "max"]), inner, self.index(0)),
            ]
        )()

    def condition(self, about=None):
        index, draw = about or self.index(), self.draw
        values = self.value(index)
        limits = [int(values.max()) + draw.randint(-1, 1), int(values.min()), self.index(0), self.symbol]
        limit = draw.choice(limits[: 3 + self.is_symbolic])
        return draw.choice([lt, lt, le, eq, lambda a, b: le(b, a)])(index, limit)

    def guard(self, about):
        parts = [self.condition(self.draw.choice([about, self.index(0)])) for _ in range(self.draw.randint(0, 2))]
        return all_of(parts)


def test_what_is_proved_is_true(seed):
    draw, proved = random.Random(seed), 0
    for _ in range(300):
        space = Space(draw)
        index = space.index()
        facts, claim = space.guard(index), space.condition(index + space.index(0) * draw.randint(0, 1))
        if draw.random() < 0.2:
            claim = call(draw.choice(["and", "or"]), claim, space.condition(index))
        if prove(claim, [facts]):
            proved += claim is not TRUE
            assert space.holds(claim)[space.holds(facts)].all(), (claim, facts, [var.extent for var in space.loops])
    assert proved > 20


def test_independent_iterations_never_meet(seed):
    draw, affirmed = random.Random(seed), 0
    for _ in range(300):
        space = Space(draw)
        first = [space.index(draw.randint(0, 2)) for _ in range(draw.randint(1, 2))]
        if draw.random() < 0.3:
            first = unflatten(first[0], [Const(50), Const(draw.randint(2, 5))])
        others = [
            [each + draw.choice([0, 1, -1, 3, *space.loops]) for each in first] for _ in range(draw.randint(0, 2))
        ]
        buffer, shared = Buffer("x", [1000] * len(first), "float32"), space.guard(first[0])
        accesses = [
            (buffer[tuple(each)], draw.choice([shared, shared, space.guard(each[0])])) for each in (first, *others)
        ]
        a, b, *_ = draw.sample(space.loops, 2)
        across, fixed = draw.choice([([a], []), ([a], [b]), ([a, b], []), ([a // 2], [b]), ([a % 2], [a // 2])])
        if not independent(accesses, across, fixed):
            continue
        affirmed += 1
        owners = {}
        for load, guard in accesses:
            keys = np.array([space.value(each) for each in (space.symbol, *fixed, *load.args)]).T
            values = np.array([space.value(each) for each in across]).T
            for key, value in zip(*(side[space.holds(guard)].tolist() for side in (keys, values)), strict=True):
                assert owners.setdefault(tuple(key), value) == value, (
                    accesses,
                    across,
                    fixed,
                    [var.extent for var in space.loops],
                )
    assert affirmed > 20


def test_digits_reach_every_subscript_once(seed):
    draw, described = random.Random(seed), 0
    for _ in range(200):
        space = Space(draw)
        index = space.index(1)
        subscripts = [index, index + draw.choice([0, 1, 2, space.loops[3]])]
        guards = [space.guard(each) for each in subscripts]
        terms, offset = terms_of(index)
        low, high = bounds_under(terms, guards[0])
        reached = space.value(index)[space.holds(guards[0])] - offset
        assert ((low <= reached) & (reached <= high)).all()
        if space.is_symbolic or (form := dimension(subscripts, guards, space.loops[:1])) is None:
            continue
        described += 1
        places = itertools.product(*(range(digit.extent.low) for digit in form.digits))
        offsets = [sum(digit.stride * at for digit, at in zip(form.digits, place, strict=True)) for place in places]
        assert len(set(offsets)) == len(offsets)
        for subscript, guard in zip(subscripts, guards, strict=True):
            assert set(space.value(subscript - form.outer)[space.holds(guard)]) <= set(offsets), (subscripts, guards)
    assert described > 20


def test_padding_that_a_guard_cuts_off_does_not_reach_the_next_group(seed):
    group, high, low = Var("group", 2 + seed), Var("high", 2), Var("low", 8)
    element = Buffer("x", [48], "float32")[(group * 8 + high * 8 + low,)]
    assert independent([(element, lt(high * 8 + low, 8))], [group], ())
    assert not independent([(element, lt(high * 8 + low, 9))], [group], ())


def test_bounds_and_signs_hold_at_every_point(seed):
    draw = random.Random(seed)
    for _ in range(300):
        space = Space(draw)
        values = space.value(index := space.index())
        assert index.low <= values.min() <= values.max() <= index.high, (index, [var.extent for var in space.loops])
        assert values.min() >= 0 or not is_natural(index)


def test_digits_of_symbolic_extents_join_again(seed):
    n, m = Var("n"), Var("m")
    shape = [[n, m], [Const(3), n + 1, Const(8)], [n, ceildiv(m, 4), n]][seed]
    fused = Var("fused", product(shape))
    digits = unflatten(fused, shape)
    assert flatten(digits, shape) is fused
    assert all(prove(lt(digit, extent)) for digit, extent in zip(digits, shape, strict=True))
    assert flatten(digits, [extent + 1 for extent in shape]) is not fused


def test_a_symbolic_reshape_is_taken_apart(seed):
    """TVM spells one as the digits of the flat offset, the first of them wrapped."""
    n, m = Var("n"), Var("m")
    shape = [[n, m], [n, Const(4), m], [m + 1, n * 2, Const(8)]][seed]
    axes = [Var("axis", extent) for extent in shape]
    first, *others = unflatten(flatten(axes, shape), shape)
    assert [first % shape[0], *others] == axes
    for heads in (4, 5):
        fused = axes[0] * 4 + Var("head", heads)
        assert (fused % (shape[0] * 4) is fused) == (heads == 4)
