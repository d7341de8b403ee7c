"""Small pipelines written by hand: right with every step, and reported with any step left out."""

import numpy as np
import pytest

from loomtune.compiler.emulator import EmulationError, Problem, emulate
from loomtune.compiler.emulator.memory import numpy_type
from loomtune.compiler.ir import FALSE, NOTHING, TRUE, Buffer, Const, For, If, Var
from loomtune.compiler.ir.build import address, call, eq, lt
from loomtune.compiler.ir.kernel import TensorMap
from loomtune.compiler.ir.stmt import seq
from support.kernels import Grid, do, local, put, shared


def tensor_map(buffer, extents, strides, *rest):
    return TensorMap(buffer, tuple(map(Const, extents)), tuple(map(Const, strides)), *rest)


def operands(dtype, *shapes):
    return [np.random.default_rng(n).integers(-4, 5, shape).astype(numpy_type(dtype)) for n, shape in enumerate(shapes)]


def caught(program, arrays):
    with pytest.raises(EmulationError) as error:
        for seed in range(3):
            emulate(program, arrays, seed=seed)
    return error.value


def matmul(dtype="float16", swizzle=128, is_transposed=False, without=None, parity=0, short_by=0):
    """A warpgroup multiplies 64 x n x depth from a one-stage ring that a producer fills. The last box is ragged."""
    width = numpy_type(dtype).itemsize
    span, step = swizzle // width, 32 // width
    n, depth, wide = 2 * span if is_transposed else 16, 3 * span - 16 // width, "int32" if width == 1 else "float32"
    a, c = Buffer("a", [64, depth], dtype), Buffer("c", [64, n], wide)
    b = Buffer("b", [depth, n] if is_transposed else [n, depth], dtype)
    maps = (
        tensor_map(a, (depth, 64), (depth * width,), (span, 64), swizzle),
        tensor_map(b, (n, depth), (n * width,), (span, span), swizzle)
        if is_transposed
        else tensor_map(b, (depth, n), (depth * width,), (span, n), swizzle),
        tensor_map(c, (n, 64), (n * 4,), (n, 64), 0),
    )
    grid, k, fill, j, i = Grid(1, 160), Var("k", 3), Var("fill", 3), Var("j", span // step), Var("i", n // 2)
    t = grid.thread
    (left, one), (right, two) = shared("left", 64 * span, dtype), shared("right", n * span, dtype, offset=8192)
    (out, three), (bars, four) = shared("out", 64 * n, wide, offset=32768), shared("bars", 2, "uint64", offset=65536)
    (total, five), full, empty = local("total", n // 2, wide), address(bars[0]), address(bars[1])

    def unless_left_out(name, *args):
        return NOTHING if name == without else do(name, *args)

    loads = [do("tma_load", address(left[0]), 0, full, 0, fill * span, 0)]
    if is_transposed:
        loads += [do("tma_load", address(right[e * span * span]), 1, full, 0, e * span, fill * span) for e in range(2)]
        b_operand = address(right[j * step * span]), swizzle, span * swizzle, 8 * swizzle, 1
    else:
        loads += [do("tma_load", address(right[0]), 1, full, 0, fill * span, 0)]
        b_operand = address(right[j * step]), swizzle, 16, 8 * swizzle, 0
    produce = [
        NOTHING if without == "empty" else do("mbarrier_wait", empty, (fill + 1) % 2),
        do("mbarrier_expect", full, (64 + n) * swizzle - short_by),
        *loads,
    ]
    a_operand = address(left[j * step]), swizzle, 16, 8 * swizzle, 0
    consume = [
        NOTHING if without == "full" else do("mbarrier_wait", full, (k + parity) % 2),
        unless_left_out("wgmma_fence"),
        For(j, do("wgmma", address(total[0]), n, lt(0, k + j), *a_operand, *b_operand)),
        unless_left_out("wgmma_commit"),
        do("wgmma_wait", 1 if without == "drain" else 0),
        If(eq(t, 0), unless_left_out("mbarrier_arrive", empty)),
    ]
    row, column = t // 32 * 16 + t % 32 // 4 + i // 2 % 2 * 8, i // 4 * 8 + t % 4 * 2 + i % 2
    finish = [
        For(i, put(out[row * n + column], total[i])),
        unless_left_out("fence_async"),
        unless_left_out("barrier_among", 128),
        If(eq(t, 0), seq([do("tma_store", address(out[0]), 2, 0, 0), unless_left_out("tma_store_wait")])),
    ]
    program = grid.program(
        [a, b, c],
        *(one, two, three, four, five),
        If(eq(t, 0), seq([do("mbarrier_init", full, 1), do("mbarrier_init", empty, 1)])),
        unless_left_out("barrier"),
        If(lt(t, 128), seq([For(k, seq(consume)), *finish]), If(eq(t, 128), For(fill, seq(produce)))),
        shared_bytes=65552,
        tensor_maps=maps,
    )
    x, y = operands(dtype, (64, depth), (depth, n))
    want = x.astype(float) @ y.astype(float)
    return program, [x, y if is_transposed else y.T.copy(), np.zeros((64, n), wide)], want


@pytest.mark.parametrize("swizzle", [32, 64, 128])
@pytest.mark.parametrize("dtype, is_transposed", [("float16", False), ("bfloat16", True), ("int8", False)])
def test_wgmma_reads_what_tma_wrote(dtype, is_transposed, swizzle):
    program, arrays, want = matmul(dtype, swizzle, is_transposed)
    emulate(program, arrays)
    assert (arrays[2] == want).all()


@pytest.mark.parametrize(
    "step",
    [
        "barrier",
        "empty",
        "full",
        "wgmma_fence",
        "wgmma_commit",
        "drain",
        "mbarrier_arrive",
        "fence_async",
        "barrier_among",
        "tma_store_wait",
    ],
)
def test_pipeline_needs(step):
    caught(*matmul(without=step)[:2])


def test_wrong_counts_and_parities():
    assert caught(*matmul(short_by=-16)[:2]).problem is Problem.DEADLOCK
    assert caught(*matmul(short_by=16 * 128)[:2]).problem in (Problem.RACE, Problem.UNINITIALISED)
    caught(*matmul(parity=1)[:2])


def test_tma_swizzle_flips_16_byte_chunks_by_row():
    x, y, i = Buffer("x", [8, 32], "int32"), Buffer("y", [256], "int32"), Var("i", 256)
    (tile, one), (bar, two) = shared("tile", 256, "int32"), shared("bar", 1, "uint64", offset=1024)
    full = address(bar[0])
    program = Grid(1, 1).program(
        [x, y],
        *(one, two, do("mbarrier_init", full, 1), do("mbarrier_expect", full, 1024)),
        *(do("tma_load", address(tile[0]), 0, full, 0, 0, 0), do("mbarrier_wait", full, 0), For(i, put(y[i], tile[i]))),
        tensor_maps=(tensor_map(x, (32, 8), (128,), (32, 8), 128),),
    )
    emulate(program, [np.arange(256, dtype="int32"), seen := np.zeros((8, 32), "int32")])
    assert list(seen[0, ::4]) == [0, 4, 8, 12, 16, 20, 24, 28]
    assert list(seen[5, ::4] - 160) == [20, 16, 28, 24, 4, 0, 12, 8]


def warp_matmul(dtype, without=None):
    """Stages a and b with copy_async, zero-filling a's last row, then runs ldmatrix and mma."""
    run = 16 // numpy_type(dtype).itemsize
    wide, is_transposed = ("float32", True) if run == 8 else ("int32", False)
    a, b, c = Buffer("a", [15 * 2 * run], dtype), Buffer("b", [16 * run], dtype), Buffer("c", [128], wide)
    grid, i, z = Grid(1, 32), Var("i", 4), Var("z", 4)
    t = grid.thread
    (left, one), (right, two) = shared("left", 32 * run, dtype), shared("right", 16 * run, dtype, offset=512)
    (x, three), (y, four), (total, five) = local("x", run, dtype), local("y", run // 2, dtype), local("total", 4, wide)
    b_row = t % 16 if is_transposed else t % 8 * 2 + t // 8 % 2
    program = grid.program(
        [a, b, c],
        *(one, two, three, four, five),
        do("copy_async", address(left[t * run]), address(a[t * run]), run, lt(t, 30)),
        If(lt(t, 16), do("copy_async", address(right[t * run]), address(b[t * run]), run, TRUE)),
        *(do(name) for name in ("copy_async_wait", "warp_barrier") if name != without),
        do("load_matrices", address(x[0]), address(left[(t % 16 * 2 + t // 16) * run]), 4, 0),
        do("load_matrices", address(y[0]), address(right[b_row * run]), 2, int(is_transposed)),
        For(z, put(total[z], 1)),
        do("mma", address(total[0]), address(x[0]), address(y[0])),
        For(i, put(c[(t // 4 + i // 2 * 8) * 8 + t % 4 * 2 + i % 2], total[i])),
    )
    p, q = operands(dtype, (15, 2 * run), (2 * run, 8))
    want = np.vstack([p.astype(float) @ q.astype(float), np.zeros(8)]) + 1
    return program, [p, q if is_transposed else q.T.copy(), np.zeros((16, 8), wide)], want


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_mma(dtype):
    program, arrays, want = warp_matmul(dtype)
    emulate(program, arrays)
    assert (arrays[2] == want).all()


@pytest.mark.parametrize("step", ["copy_async_wait", "warp_barrier"])
def test_copy_async_needs(step):
    assert caught(*warp_matmul("float16", step)[:2]).problem in (Problem.RACE, Problem.UNINITIALISED)


def held_operand(disturb):
    """a comes from registers, and b is an unswizzled identity, so the accumulators repeat a's fragment."""
    grid, i, z, f = Grid(1, 128), Var("i", 8), Var("z", 8), Var("f", 2)
    t, a, c = grid.thread, Buffer("a", [1024], "float16"), Buffer("c", [1024], "float32")
    (right, one), (x, two), (total, three) = (
        shared("right", 256, "float16"),
        local("x", 8, "float16"),
        local("total", 8),
    )
    row, column = t // 8, t % 8 + f * 8
    identity = call("cast", eq(row, column), dtype="float16")
    before, during = disturb(x, total)
    return grid.program(
        [a, c],
        *(one, two, three),
        For(f, put(right[row // 8 * 128 + f * 64 + row % 8 * 8 + t % 8], identity)),
        *(do("fence_async"), do("barrier"), For(z, put(x[z], a[t * 8 + z])), do("wgmma_fence")),
        *(
            stmt
            for extra in (NOTHING, before)
            for stmt in (
                extra,
                do("wgmma", address(total[0]), 16, FALSE, address(x[0]), 0, 0, 0, 0, address(right[0]), 0, 128, 256, 0),
            )
        ),
        *(do("wgmma_commit"), during, do("wgmma_wait", 0), For(i, put(c[t * 8 + i], total[i]))),
    )


def test_wgmma_from_registers():
    arrays = [*operands("float16", 1024), np.zeros(1024, "float32")]
    emulate(held_operand(lambda x, total: (NOTHING, NOTHING)), arrays)
    assert (arrays[0] == arrays[1]).all()
    for disturb, message in [
        (lambda x, total: (put(x[0], 9), NOTHING), "after the wgmma_fence"),
        (lambda x, total: (NOTHING, put(x[0], 9)), "while a wgmma reads"),
        (lambda x, total: (NOTHING, put(total[0], 9)), "while a wgmma accumulates"),
        (lambda x, total: (NOTHING, put(total[1], total[0])), "before the wait"),
    ]:
        assert message in str(caught(held_operand(disturb), arrays))


def test_registers_allocated_in_a_loop_stay_in_use_until_the_wait():
    def program(waits_first):
        grid, k, z, f = Grid(1, 128), Var("k", 2), Var("z", 8), Var("f", 2)
        (right, one), (x, two) = shared("right", 256, "float16"), local("x", 8, "float16")
        (total, three), wait, fill = local("total", 8), do("wgmma_wait", 0), For(z, put(x[z], 1))
        product = do(
            "wgmma", address(total[0]), 16, FALSE, address(x[0]), 0, 0, 0, 0, address(right[0]), 0, 128, 256, 0
        )
        step = [two, *((wait, fill) if waits_first else (fill, wait)), do("wgmma_fence"), product, do("wgmma_commit")]
        start = [one, three, For(f, put(right[f * 128 + grid.thread], 1)), do("fence_async"), do("barrier")]
        return grid.program([], *start, For(k, seq(step)), wait)

    emulate(program(waits_first=True), [])
    assert "while a wgmma reads" in str(caught(program(waits_first=False), []))


@pytest.mark.parametrize("fencer", ["reader", "producer", None])
def test_a_slot_is_refilled_only_after_its_reader_has_fenced(fencer):
    grid, x, y = Grid(1, 33), Buffer("x", [64], "int32"), Buffer("y", [64], "int32")
    (tile, one), (bars, two) = shared("tile", 32, "int32"), shared("bars", 2, "uint64", offset=128)
    t, k, fill, full, empty = grid.thread, Var("k", 2), Var("fill", 2), address(bars[0]), address(bars[1])
    fences = {name: do("fence_async") if name == fencer else NOTHING for name in ("reader", "producer")}
    consume = [
        do("mbarrier_wait", full, k),
        put(y[k * 32 + t], tile[t]),
        fences["reader"],
        do("mbarrier_arrive", empty),
    ]
    produce = [do("mbarrier_wait", empty, 1 - fill), fences["producer"], do("mbarrier_expect", full, 128)]
    produce.append(do("tma_load", address(tile[0]), 0, full, 0, fill * 32))
    program = grid.program(
        [x, y],
        *(one, two, If(eq(t, 0), seq([do("mbarrier_init", full, 1), do("mbarrier_init", empty, 32)])), do("barrier")),
        If(lt(t, 32), For(k, seq(consume)), For(fill, seq(produce))),
        tensor_maps=(tensor_map(x, (64,), (), (32,), 0),),
    )
    arrays = [np.arange(64, dtype="int32"), np.zeros(64, "int32")]
    if fencer == "reader":
        emulate(program, arrays)
        assert (arrays[0] == arrays[1]).all()
    else:
        assert "read with no fence_async" in str(caught(program, arrays))


def test_multicast_and_remote_release():
    def program(last):
        grid, x, y = Grid(2, 1), Buffer("x", [32], "int32"), Buffer("y", [2], "int32")
        (tile, one), (bars, two) = shared("tile", 32, "int32"), shared("bars", 2, "uint64", offset=128)
        b, full, empty = grid.block, address(bars[0]), address(bars[1])
        return grid.program(
            [x, y],
            *(one, two, do("mbarrier_init", full, 1), do("mbarrier_init", empty, 1), do("cluster_barrier")),
            *(do("mbarrier_expect", full, 128), If(eq(b, 0), do("tma_load", address(tile[0]), 0, full, 3, 0))),
            *(do("mbarrier_wait", full, 0), put(y[b], tile[b + 5]), do("mbarrier_arrive_peer", empty, 1 - b)),
            last(empty),
            cluster=2,
            tensor_maps=(tensor_map(x, (32,), (), (32,), 0),),
        )

    arrays = [np.arange(32, dtype="int32"), np.zeros(2, "int32")]
    emulate(program(lambda empty: do("mbarrier_wait", empty, 0)), arrays)
    assert list(arrays[1]) == [5, 6]
    assert " end" in str(caught(program(lambda empty: NOTHING), arrays))


def test_registers_are_a_pool():
    def program(claim):
        grid = Grid(1, 384)
        share = If(lt(grid.thread, 256), do("set_registers", claim, 1), do("set_registers", 40, 0))
        return grid.program([], share, resident_blocks=1)

    emulate(program(232), [])
    assert caught(program(240), []).problem is Problem.DEADLOCK
