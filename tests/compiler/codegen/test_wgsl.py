"""WGSL against the emulator, on kernel IR written by hand."""

import itertools

import numpy as np
import pytest

from loomtune.compiler.codegen.wgsl import emit_wgsl, interface_of
from loomtune.compiler.emulator import emulate
from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import Buffer, Const, Evaluate, For, If, Var
from loomtune.compiler.ir.build import address, call, cast, lt
from loomtune.compiler.ir.intrinsics import BINARY_MATH, INTRINSICS, UNARY_MATH
from loomtune.compiler.ir.kernel import Program
from loomtune.compiler.ir.stmt import UNROLLED
from loomtune.compiler.target import WEBGPU
from support.kernels import Grid, add_atomically, do, local, put, shared
from support.webgpu import device, run_program

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 3.0, -3.0, 2.5, 89.0, -89.0, 1e-20, 1e30, np.inf, -np.inf, np.nan]


def both(program, arrays, sizes=()):
    want = [array.copy() for array in arrays]
    emulate(program, want, sizes)
    return run_program(program, arrays, sizes), want


def elementwise(makers, *arrays, dtype=None):
    """For each maker, what the device and the emulator compute."""
    count = len(arrays[0])
    grid, inputs = Grid(count, 1), [Buffer("in", [count], array.dtype.name) for array in arrays]
    out = Buffer("out", [len(makers), count], dtype or inputs[0].dtype)
    values = [cast(make(*(each[grid.block] for each in inputs)), out.dtype) for make in makers]
    program = grid.program([*inputs, out], *(put(out[n * count + grid.block], each) for n, each in enumerate(values)))
    got, want = both(program, [*arrays, np.zeros((len(makers), count), out.dtype)])
    return zip(got[-1], want[-1], strict=True)


def applied(op):
    return lambda *args: call(op, *args[: INTRINSICS[op].arity])


def pairs(values, dtype):
    return np.array(list(itertools.product(values, repeat=2)), dtype).T.copy()


def test_float_functions():
    random = np.random.default_rng(0)
    ordinary = random.standard_normal((2, 600)) * 10 ** random.uniform(-3, 1, (2, 600))
    x, y = np.hstack([pairs(SPECIAL, "float32"), ordinary]).astype("float32")
    ops = f"{UNARY_MATH} {BINARY_MATH} min max abs neg floordiv lt le eq ne isnan isinf isfinite".split()
    wrong = {}
    for op, (got, want) in zip(ops, elementwise([applied(op) for op in ops], x, y), strict=True):
        # Exponentials lose as many digits as their exponent has, and subnormal numbers may be flushed.
        tolerance = 2e-5 if op in ("exp", "exp10", "pow", "sinh", "cosh", "sigmoid") else 2e-6
        if (bad := ~np.isclose(got, want, tolerance, 1e-37, equal_nan=True)).any():
            wrong[op] = [(x[at], y[at], got[at], want[at]) for at in np.flatnonzero(bad)[:3]]
    assert not wrong


def test_division_is_correctly_rounded():
    x, y = np.random.default_rng(0).integers(0, 2**32, (2, 4000), "uint32").view("float32")
    ((got, want),) = elementwise([applied("div")], x, y)
    is_normal = (abs(np.stack([x, y, want])) > 2.0**-125).all(axis=0)
    assert (got == want)[is_normal].all()


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_integers(dtype):
    info = np.iinfo(dtype)
    values = [0, 1, 3, 7, 31, 32, 100, info.max, info.min, info.min // 3, -(info.min < 0)]
    ops = "add sub mul div floordiv floormod truncmod min max bitwise_and bitwise_xor shift_left shift_right neg abs "
    ops = (ops + "bitwise_not popcount clz lt le eq").split()
    makers = [*map(applied, ops), lambda a, b: a // 4 + a % 3, lambda a, b: cast(cast(a, "int8"), "int32")]
    for op, (got, want) in zip([*ops, "constants", "casts"], elementwise(makers, *pairs(values, dtype)), strict=True):
        np.testing.assert_array_equal(got, want, op)


def test_booleans_and_casts():
    makers = [applied(op) for op in ("and", "or", "not", "eq", "min", "bitwise_xor", "bitwise_not", "add")]
    for got, want in elementwise(makers, *pairs([False, True], "bool")):
        assert (got == want).all()
    x = np.array([-1.9, 1.9, 0, -0.0, 100.5], "float32")
    makers = [lambda x, to=to: cast(x, to) for to in ("int8", "int32", "int64", "bool")]
    for got, want in elementwise([*makers, lambda x: call("reinterpret", x, dtype="int32")], x, dtype="int32"):
        assert (got == want).all()


def test_constants_are_neither_rejected_nor_folded():
    def constant(value):
        return Const(value, "float32")

    makers = [
        lambda x: constant(3e38) * 2,
        lambda x: call("log", constant(0)),
        lambda x: x / 0,
        lambda x: constant(0) / x,
    ]
    makers += [lambda x: x * 0, lambda x: x - x]
    makers += [lambda x, value=value: constant(value) for value in (np.inf, np.nan, np.finfo("float32").min, -0.0)]
    for got, want in elementwise(makers, np.array([1, 0, np.inf, np.nan], "float32")):
        np.testing.assert_array_equal(got, want)


def test_vector_copies_through_shared_memory():
    x, y, grid, i = Buffer("x", [128], "float32"), Buffer("y", [128], "float32"), Grid(1, 32), Var("i", 4)
    (tile, one), (held, two), t = shared("tile", 128), local("held", 4), grid.thread
    program = grid.program(
        [x, y],
        *(one, two, do("copy", address(tile[t * 4]), address(x[t * 4]), 4), do("barrier")),
        For(i, put(held[i], tile[127 - t * 4 - i] + x[i]), UNROLLED),
        do("copy", address(y[t * 4]), address(held[0]), 4),
    )
    got, want = both(program, [np.arange(128, dtype="float32"), np.zeros(128, "float32")])
    assert (got[1] == want[1]).all()
    assert emit_wgsl(program, WEBGPU).count("array<vec4<f32>") == 3


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_atomics(dtype):
    total, grid = Buffer("total", [3], dtype), Grid(5, 48)
    program = grid.program([total], Evaluate(add_atomically(total[grid.thread % 3], 2)))
    assert list(run_program(program, [np.ones(3, dtype)])[0]) == [161] * 3


def test_checked_index_is_lazy():
    x, at, fault = Buffer("x", [4], "float32"), Buffer("at", [4], "int32"), Buffer("fault", [1], "int32")
    grid = Grid(1, 4)
    index = cast(at[grid.thread], "index")
    element = call("checked_index", index, Const(4))
    body = put(x[grid.thread], call("if_then_else", lt(index, 9), cast(element, "float32"), Const(-1, "float32")))
    program = Program("main", (x, at), (fault,), (), (grid.kernel(body),), (fault,), fault)
    assert list(run_program(program, [np.zeros(4, "float32"), np.array([3, 9, 0, 1], "int32")])[0]) == [3, -1, 0, 1]
    with pytest.raises(RefusalError, match="out of range"):
        run_program(program, [np.zeros(4, "float32"), np.array([3, -1, 0, 1], "int32")])


def test_symbolic_sizes_stay_in_32_bits():
    n, m = Var("n"), Var("m")
    x, grid = Buffer("x", [n], "int32"), Grid(n, 1)
    program = grid.program([x], put(x[grid.block], cast(grid.block * m // 7, "int32")), symbols=[n, m])
    assert interface_of(emit_wgsl(program, WEBGPU))["features"] == []
    # More blocks than one row of a dispatch has.
    assert (run_program(program, [np.zeros(70001, "int32")], [70001, 3])[0] == np.arange(70001) * 3 // 7).all()
    with pytest.raises(RefusalError, match="32 bits"):
        run_program(program, [np.zeros(70001, "int32")], [70001, 40000])


def test_long_loops_are_right_or_refused():
    n, x, grid = Var("n"), Buffer("x", [1], "int32"), Grid(1, 1)
    i = Var("i", n)
    program = grid.program([x], For(i, If(lt(x[0], 10**6), put(x[0], x[0] + 1))), symbols=[n])
    try:
        assert run_program(program, [np.zeros(1, "int32")], [70000])[0] == 70000
    except RefusalError as error:
        assert "llvmpipe" in device().info.model and "65535 loop iterations" in str(error)
    assert run_program(program, [np.zeros(1, "int32")], [60000])[0] == 60000


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_unsupported_types_are_refused_by_name(dtype):
    x, y, grid = Buffer("weights", [1], dtype), Buffer("y", [1], "float32"), Grid(1, 1)
    with pytest.raises(RefusalError, match=f"support {dtype}, the type of weights"):
        emit_wgsl(grid.program([x]), WEBGPU)
    with pytest.raises(RefusalError, match=f"support {dtype}"):
        emit_wgsl(grid.program([y], put(y[0], cast(cast(y[0], dtype), "float32"))), WEBGPU)


def test_unsupported_intrinsics_are_refused_by_name():
    with pytest.raises(RefusalError, match="grid_barrier"):
        emit_wgsl(Grid(1, 1).program([], do("grid_barrier")), WEBGPU)
    with pytest.raises(RefusalError, match="subgroups of 8"):
        emit_wgsl(Grid(1, 32).program([], do("shuffle_xor", Const(0, "int32"), 16)), WEBGPU._replace(warp=8))
