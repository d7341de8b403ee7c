"""Each kind of report, beside the correct kernel that must not get it."""

import numpy as np
import pytest

from loomtune.compiler.emulator import EmulationError, Problem, emulate, launch
from loomtune.compiler.emulator.models import MODELS
from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import NOTHING, TRUE, Buffer, Const, Evaluate, For, If, Let, Var, While
from loomtune.compiler.ir.build import address, call, cast, eq, lt
from loomtune.compiler.ir.kernel import Program
from loomtune.compiler.ir.stmt import PARALLEL, seq
from support.kernels import Grid, add_atomically, do, local, put, shared

X, Y = Buffer("x", [64], "float32"), Buffer("y", [64], "float32")
RAMP = np.arange(64, dtype="float32")


def run(program, seed=0):
    y = np.zeros(64, "float32")
    emulate(program, [RAMP.copy(), y], seed=seed)
    return y


def reported(program, problem):
    for seed in range(3):
        with pytest.raises(EmulationError) as caught:
            run(program, seed)
        assert caught.value.problem in problem, caught.value
    return str(caught.value)


# A read that races with the first write is an uninitialised read when it happens to come first.
UNORDERED = (Problem.RACE, Problem.UNINITIALISED)


def exchange(sync, partner):
    grid = Grid(1, 64)
    tile, allocate = shared("tile", 64)
    t = grid.thread
    return grid.program([X, Y], allocate, put(tile[t], X[t]), sync, put(Y[t], tile[partner(t)]))


def test_block_barrier_orders_the_block():
    assert (run(exchange(do("barrier"), lambda t: 63 - t)) == RAMP[::-1]).all()
    assert "tile[" in reported(exchange(NOTHING, lambda t: 63 - t), UNORDERED)


def test_warp_barrier_orders_only_the_warp():
    assert run(exchange(do("warp_barrier"), lambda t: t // 32 * 32))[40] == 32
    reported(exchange(do("warp_barrier"), lambda t: 63 - t), UNORDERED)


def test_shuffle_orders_no_memory():
    reported(exchange(do("shuffle_xor", Const(0, "int32"), 1), lambda t: t // 32 * 32), UNORDERED)


def test_write_after_read():
    grid = Grid(1, 64)
    t = grid.thread
    reported(grid.program([X, Y], put(Y[t], X[63 - t]), put(X[t], 0)), [Problem.RACE])


def test_blocks_are_not_ordered_by_their_barriers():
    grid = Grid(2, 1)
    message = reported(grid.program([X, Y], do("barrier"), put(Y[0], 1), do("barrier")), [Problem.RACE])
    assert "y[0]" in message and "block 0" in message and "block 1" in message


def test_kernels_are_ordered_and_workspace_starts_unwritten():
    grid, scratch = Grid(64, 1), Buffer("scratch", [64], "float32")
    fill, drain = grid.kernel(put(scratch[grid.block], X[grid.block])), grid.kernel(put(Y[grid.block], scratch[5]))
    assert (run(Program("main", (X, Y), (scratch,), (), (fill, drain))) == 5).all()
    reported(Program("main", (X, Y), (scratch,), (), (drain,)), [Problem.UNINITIALISED])


def test_buffers_that_share_bytes():
    grid = Grid(1, 32)
    t = grid.thread
    (first, one), (second, two) = shared("first", 32), shared("second", 32, "float64", offset=64)
    start = [one, two, put(first[t], X[t]), do("barrier"), put(Y[t], first[31 - t])]
    assert run(grid.program([X, Y], *start, do("barrier"), put(second[t], 1)))[0] == 31
    reported(grid.program([X, Y], *start, put(second[t], 1)), UNORDERED)
    stale = [do("barrier"), put(second[t], 1), do("barrier"), put(Y[t], first[t])]
    reported(grid.program([X, Y], *start, *stale), [Problem.UNINITIALISED])


def last_block(without=None):
    grid = Grid(8, 8)
    b, t = grid.block, grid.thread
    partial, counter = Buffer("partial", [64], "float32"), Buffer("counter", [1], "int32")
    ticket, allocate = shared("ticket", 1, "int32")
    steps = {
        "written": do("barrier"),
        "release": do("fence"),
        "acquire": do("fence"),
        "told": do("barrier"),
        "reset": If(eq(t, 0), put(counter[0], 0)),
    } | {without: NOTHING}
    k = Var("k", 8)
    return grid.program(
        [X, Y],
        allocate,
        put(partial[b * 8 + t], X[b * 8 + t]),
        steps["written"],
        If(eq(t, 0), seq([steps["release"], put(ticket[0], add_atomically(counter[0])), steps["acquire"]])),
        steps["told"],
        If(eq(ticket[0], 7), seq([For(k, put(Y[t], Y[t] + partial[k * 8 + t])), steps["reset"]])),
        workspace=[partial],
        zeroed=[counter],
    )


def test_last_block_combine():
    for seed in range(5):
        assert (run(last_block(), seed)[:8] == RAMP.reshape(8, 8).sum(0)).all()
    reported(last_block("reset"), [Problem.DIRTY_WORKSPACE])


@pytest.mark.parametrize("step", ["written", "release", "acquire", "told"])
def test_last_block_combine_needs(step):
    reported(last_block(step), UNORDERED)


def test_plain_access_races_with_atomics():
    grid = Grid(1, 64)
    bump, look = Evaluate(add_atomically(Y[0])), put(X[grid.thread], Y[0])
    assert run(grid.program([X, Y], bump, do("barrier"), look))[0] == 64
    reported(grid.program([X, Y], bump, look), [Problem.RACE])


def cluster_swap(without=None, expected=4):
    grid = Grid(4, 1)
    b = grid.block
    (inbox, one), (arrived, two) = shared("inbox", 1), shared("arrived", 1, "uint64", offset=8)
    mbarrier = address(arrived[0])
    steps = {
        "init": do("mbarrier_init", mbarrier, 1),
        "fence": do("fence_mbarriers"),
        "start": seq([do("cluster_arrive"), do("cluster_wait")]),
        "expect": do("mbarrier_expect", mbarrier, expected),
        "send": do("peer_send", address(inbox[0]), 1 - b % 2, X[b], mbarrier),
        "wait": do("mbarrier_wait", mbarrier, 0),
        "read": put(Y[b], inbox[0]),
    }
    return grid.program([X, Y], one, two, *(steps[name] for name in steps if name not in (without or ())), cluster=2)


def test_clusters():
    for seed in range(5):
        assert list(run(cluster_swap(), seed)[:4]) == [1, 0, 3, 2]
    for step in ("init", "fence", "start"):
        assert "before its init" in reported(cluster_swap([step]), [Problem.RACE])
    reported(cluster_swap(["wait"]), UNORDERED)
    assert " end" in reported(cluster_swap(["wait", "read"]), [Problem.RACE])
    assert "0 arrivals and 4 bytes" in reported(cluster_swap(expected=8), [Problem.DEADLOCK])


@pytest.mark.parametrize("op", [("barrier",), ("warp_barrier",), ("cluster_barrier",), ("shuffle_xor", X[0], 1)])
def test_some_threads_skip_a_collective(op):
    grid = Grid(1, 64)
    assert "only" in reported(grid.program([X, Y], If(lt(grid.thread, 40), do(*op))), [Problem.DIVERGENCE])


def test_threads_reach_different_barriers():
    grid = Grid(1, 64)
    reported(grid.program([X, Y], If(lt(grid.thread, 32), do("barrier"), do("barrier"))), [Problem.DIVERGENCE])


def test_shuffle():
    def program(threads):
        grid = Grid(1, threads)
        return grid.program([X, Y], put(Y[grid.thread], call("shuffle_xor", X[grid.thread], Const(16))))

    assert (run(program(64)) == np.arange(64) ^ 16).all()
    assert "lane" in reported(program(48), [Problem.DIVERGENCE])


def test_spins():
    grid = Grid(8, 1)
    spin = While(lt(add_atomically(Y[0], 0), 8), NOTHING)
    assert run(grid.program([X, Y], Evaluate(add_atomically(Y[0])), spin))[0] == 8
    assert "while loop" in reported(grid.program([X, Y], spin), [Problem.DEADLOCK])


def test_endless_loop(monkeypatch):
    monkeypatch.setattr(launch, "LONGEST_SPIN", 1000)
    reported(Grid(1, 1).program([X, Y], While(TRUE, put(Y[0], Y[0] + 1))), [Problem.DEADLOCK])


def test_grid_too_large_to_be_resident():
    with pytest.raises(RefusalError, match="resident"):
        run(Grid(265, 1024).program([X, Y], do("grid_barrier"), is_cooperative=True))


def test_uninitialised_local_is_fresh_in_each_iteration():
    (value, allocate), i = local("value", 1), Var("i", 2)
    body = seq([allocate, If(eq(i, 0), put(value[0], 1)), put(Y[i], value[0])])
    assert "value[0]" in reported(Grid(1, 1).program([X, Y], For(i, body)), [Problem.UNINITIALISED])


@pytest.mark.parametrize("index", [-1, 64])
def test_out_of_bounds(index):
    (tile, one), (value, two) = shared("tile", 64), local("value", 64)
    for buffer in (X, tile, value):
        for access in (put(buffer[index], 1), put(Y[0], buffer[index])):
            assert f"[{index}]" in reported(Grid(1, 1).program([X, Y], one, two, access), [Problem.OUT_OF_BOUNDS])


def test_copies():
    def program(to, source):
        return Grid(1, 1).program([X, Y], one, two, do("copy", address(to), address(source), 4))

    (tile, one), (value, two) = shared("tile", 64, offset=8), local("value", 4)
    assert list(run(program(Y[4], X[8]))[3:9]) == [0, 8, 9, 10, 11, 0]
    reported(program(Y[4], X[2]), [Problem.MISALIGNED])
    reported(program(tile[0], X[0]), [Problem.MISALIGNED])
    reported(program(Y[0], value[0]), [Problem.UNINITIALISED])
    reported(program(value[1], X[0]), [Problem.OUT_OF_BOUNDS])


def test_checked_index_faults_only_where_it_is_reached():
    def program(limit):
        grid, index = Grid(1, 64), Var("index", bounds=(0, 200))
        element = X[call("checked_index", index, Const(64))]
        return grid.program(
            [X, Y], Let(index, grid.thread * 2), If(lt(grid.thread, limit), put(Y[grid.thread], element))
        )

    assert run(program(32))[31] == 62
    with pytest.raises(RefusalError, match="64 is not in"):
        run(program(33))


def test_parallel_iterations():
    def program(*body, before=NOTHING):
        return Grid(1, 1).program([X, Y], before, For(i, seq(body), PARALLEL), put(Y[0], Y[63]))

    (value, allocate), i = local("value", 1), Var("i", 64)
    through_local = put(value[0], cast(i, "float32")), put(Y[i], value[0])
    assert list(run(program(allocate, *through_local, before=put(Y[1], 7)))[:3]) == [63, 1, 2]
    assert "iteration" in reported(program(*through_local, before=allocate), [Problem.RACE])
    reported(program(put(Y[0], Y[0] + X[i])), [Problem.RACE])


def test_transfer_is_in_flight_until_acquired(monkeypatch):
    def start(thread, to, source, count):
        thread.state["copy"] = transfer = thread.transfer("copy")
        to[0].write_many(transfer, to[1], source[0].read_many(transfer, source[1], count))

    monkeypatch.setitem(MODELS, "copy", start)
    monkeypatch.setitem(MODELS, "fence", lambda thread: thread.acquire(thread.state["copy"].release()))
    grid, copy = Grid(1, 1), do("copy", address(Y[0]), address(X[4]), 4)
    assert run(grid.program([X, Y], put(X[4], 9), copy, do("fence"), put(Y[8], Y[0])))[8] == 9
    for touch in (put(Y[8], Y[0]), put(X[4], 0)):
        assert "the copy of" in reported(grid.program([X, Y], copy, do("barrier"), touch), [Problem.RACE])


def test_seed_decides_the_interleaving():
    grid = Grid(2, 32)
    program = grid.program([X, Y], put(Y[grid.block * 32 + grid.thread], add_atomically(X[0])))
    assert sorted(run(program, 1)) == list(RAMP)
    assert (run(program, 1) == run(program, 1)).all()
    assert (run(program, 1) != run(program, 2)).any()
