"""Partial results, for every kind of reducer and every way in which a factor can fit its extent."""

import numpy as np
import pytest

from loomtune.compiler.ir import Block
from loomtune.compiler.ir.traverse import walk
from support.schedules import block, program, refused, scheduled
from support.scripts import run

ARGMAX_INIT = "I[i] = -1; S[i] = T.min_value('float32')"
PICK = "I[i] = T.Select(keep, I[i], k); S[i] = T.Select(keep, S[i], A[i, k])"
# The outputs, the initialiser and the update.
REDUCERS = {
    "sum from three": ("S: float32[3]", "S[i] = 3", "S[i] += A[i, k]"),
    "sum into the output": ("S: float32[3]", None, "S[i] += A[i, k]"),
    "difference": ("S: float32[3]", "S[i] = 1", "S[i] -= A[i, k]"),
    "masked sum": ("S: float32[3]", "S[i] = 0", "if A[i, k] > 0: S[i] += A[i, k]"),
    "product": ("S: float32[3]", "S[i] = 2", "S[i] *= A[i, k] * 0.25 + 1.5"),
    "negative maximum": ("S: float32[3]", "S[i] = -99", "S[i] = T.max(S[i], A[i, k] - 9)"),
    "integer minimum": ("S: int32[3]", "S[i] = 99", "S[i] = T.min(S[i], T.Cast('int32', A[i, k]) + 9)"),
    "any": ("S: bool[3]", "S[i] = False", "S[i] = S[i] or A[i, k] > 3"),
    "all": ("S: bool[3]", "S[i] = True", "S[i] = S[i] and A[i, k] < 4"),
    "parity": ("S: bool[3]", "S[i] = False", "S[i] = S[i] != (A[i, k] > 0)"),
    "pair": ("S: float32[3], Q: float32[3]", "S[i] = 0; Q[i] = 0", "S[i] += A[i, k]; Q[i] += A[i, k] * A[i, k]"),
    "first argmax": ("I: int32[3], S: float32[3]", ARGMAX_INIT, f"keep = S[i] >= A[i, k]; {PICK}"),
    "last argmax": ("I: int32[3], S: float32[3]", ARGMAX_INIT, f"keep = S[i] > A[i, k]; {PICK}"),
    "welford": (
        "N: float32[3], S: float32[3], Q: float32[3]",
        "N[i] = 0; S[i] = 0; Q[i] = 0",
        "N[i] += 1; d = A[i, k] - S[i]; S[i] += d / N[i]; Q[i] += d * (A[i, k] - S[i])",
    ),
    "logsumexp": (
        "M: float32[3], S: float32[3]",
        "M[i] = T.min_value('float32'); S[i] = 0",
        "m = T.max(M[i], A[i, k]); S[i] = S[i] * T.exp(M[i] - m) + T.exp(A[i, k] - m); M[i] = m",
    ),
}
SPLIT = "i, k = sch.get_loops('r'); outer, inner = sch.split(k, [None, {}]); "
FACTORINGS = {
    "dividing": SPLIT.format(5) + "sch.rfactor(inner, 0)",
    "ragged inner": SPLIT.format(4) + "sch.rfactor(inner, 1)",
    "ragged outer": SPLIT.format(4) + "sch.rfactor(outer, -1)",
    "exceeding": SPLIT.format(16) + "sch.rfactor(inner, -2)",
    "whole": "i, k = sch.get_loops('r'); sch.rfactor(k, 0)",
    "twice": SPLIT.format(4) + "sch.rfactor(inner, 0); " + SPLIT.format(3) + "sch.rfactor(outer, 0)",
    "across threads": SPLIT.format(4) + "sch.bind(i, 'blockIdx.x'); sch.bind(inner, 'threadIdx.x')",
    "last block": SPLIT.format(4)
    + "sch.reorder(outer, inner); sch.bind(i, 'blockIdx.y'); partial = sch.rfactor(outer, 0, 'last_block'); "
    + "_, part, lane = sch.get_loops(partial); sch.bind(part, 'blockIdx.x'); sch.bind(lane, 'threadIdx.x')",
}


def reducing(name, length=10):
    outputs, init, update = REDUCERS[name]
    return program(f"A: float32[3, {length}], {outputs}", block("r", f"i=3 k={length}R", update, init=init))


@pytest.mark.parametrize("factoring", FACTORINGS)
@pytest.mark.parametrize("reducer", REDUCERS)
def test_a_reducer_under_a_factoring(reducer, factoring):
    scheduled(reducing(reducer), FACTORINGS[factoring])


@pytest.mark.parametrize("size", [1, 4, 9])
@pytest.mark.parametrize("reducer", ["negative maximum", "first argmax", "welford"])
def test_a_symbolic_extent(reducer, size):
    scheduled(reducing(reducer, "n"), FACTORINGS["ragged inner"], [size])


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("factor", [3, 7, 8])
def test_a_rank_zero_output(axis, factor):
    function = program("A: float32[7], S: float32[]", block("r", "k=7R", "S[()] += A[k]", init="S[()] = 5"))
    sch = scheduled(function, f"_, k = sch.split(*sch.get_loops('r'), [None, {factor}]); sch.rfactor(k, {axis})")
    assert [extent.low for extent in sch.function.temporaries[0].shape] == [factor]


def test_the_guard_of_a_spatial_tail_stays_on_both_blocks():
    trace = SPLIT.format(4) + "sch.split(i, [None, 2]); sch.rfactor(inner, 0)"
    sch = scheduled(reducing("sum from three"), trace)
    assert all(stmt.guard.variables for stmt in walk(sch.function.body) if isinstance(stmt, Block))


def test_axes_keep_their_places_as_in_tvm():
    function = program("A: float32[6, 4], S: float32[4]", block("r", "k=6R i=4", "S[i] += A[k, i]", init="S[i] = 0"))
    sch = scheduled(function, "outer, _ = sch.split(sch.get_loops('r')[0], [2, 3]); sch.rfactor(outer, 0)")
    assert [(axis.kind, axis.var.extent.low) for axis in sch.get("r_rf").axes] == [
        ("spatial", 2), ("reduce", 3), ("spatial", 4),
    ]  # fmt: skip


def test_partials_of_half_precision_sums_do_not_saturate():
    function = program("A: float16[4100], S: float16[]", block("r", "k=4100R", "S[()] += A[k]", init="S[()] = 0"))
    sch = scheduled(function, "k, _ = sch.split(*sch.get_loops('r'), [1, None]); sch.rfactor(k, 0)", A=np.ones(4100))
    assert run(sch.function, A=np.ones(4100))["S"] == 4100


@pytest.mark.parametrize("factoring", ["exceeding", "across threads"])
def test_infinities_and_nan_survive(factoring):
    rows = [[-np.inf] * 10, [1] * 9 + [np.nan], [np.inf] + [0] * 9]
    function = program("A: float32[3, 10], S: float32[3]", block("r", "i=3 k=10R", "S[i] = T.max(S[i], A[i, k])"))
    sch = scheduled(function, FACTORINGS[factoring], A=rows, S=[-np.inf] * 3)
    np.testing.assert_array_equal(run(sch.function, A=rows, S=[-np.inf] * 3)["S"], [-np.inf, np.nan, np.inf])


def test_welford_keeps_its_precision_beside_a_large_mean():
    rows = 1e4 + np.arange(30).reshape(3, 10) % 3
    sch = scheduled(reducing("welford"), FACTORINGS["exceeding"], A=rows)
    np.testing.assert_allclose(run(sch.function, A=rows)["Q"], rows.var(axis=1) * 10, rtol=2e-3)


@pytest.mark.parametrize(
    "update",
    [
        "S[i] = A[i, k] - S[i]",
        "S[i] = S[i] * 0.5 + A[i, k]",
        "S[i] = A[i, k]",
        "S[i] = T.max(S[i] + A[i, k], 0.0)",
        "if S[i] < 3: S[i] += A[i, k]",
        "S[i] += S[i] * A[i, k]",
    ],
)
def test_what_only_looks_like_a_reducer(update):
    function = program("A: float32[3, 10], S: float32[3]", block("r", "i=3 k=10R", update, init="S[i] = 1"))
    assert "not a known" in refused(function, FACTORINGS["dividing"])
    assert "unknown reducer" in refused(function, FACTORINGS["across threads"])
    assert "order matters" in refused(function, SPLIT.format(5) + "sch.reorder(inner, outer)")
    scheduled(function, SPLIT.format(4) + "sch.reorder(outer, inner, i)")


@pytest.mark.parametrize(
    ("trace", "reason"),
    [
        ("sch.rfactor(i, 0)", "not a reduce loop"),
        ("sch.rfactor(k, 2)", "from -2 to 1"),
        ("sch.rfactor(k, -3)", "from -2 to 1"),
        ("sch.rfactor(k, 0, 'atomic')", "combine must be"),
        ("sch.unroll(k); sch.rfactor(k, 0)", "already unroll"),
        ("f = sch.fuse(i, k); sch.rfactor(f, 0)", "both a spatial and a reduce"),
        ("sch.read_at(k, 'r', 0, 'local'); sch.rfactor(k, 0)", "exactly one block"),
    ],
)
def test_refusals(trace, reason):
    assert reason in refused(reducing("sum from three"), f"i, k = sch.get_loops('r'); {trace}")
