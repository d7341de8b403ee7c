"""Hand-written kernels: their grids, and the arguments and placement of their intrinsics."""

import pytest

from loomtune.compiler.ir import Evaluate, For, While
from loomtune.compiler.ir.key import workload_key
from loomtune.compiler.ir.traverse import walk
from support.scripts import calls, key, read, refusal, run, source

PARAMS = "A: int32[64], wide: uint64[8], F: float32[64]"
ENTRY = "T.device_entry()\ntx = T.thread_id([64])\nword = T.alloc_local((1,), 'int32')\n"


def grid_of(function):
    return [(stmt.thread, stmt.extent.low) for stmt in walk(function.body) if isinstance(stmt, For) and stmt.thread]


def test_both_spellings_and_launched_threads_give_one_kernel():
    body = "tile[tx] = A[bx, tx]\nT.cuda.cta_sync()\nA[bx, tx] = tile[3 - tx]"
    heads = [
        "T.device_entry()\nbx = T.cta_id([2])\ntx = T.thread_id([4])\ntile = T.alloc_shared((4,), 'int32')",
        "T.device_entry(launch=T.cuda.LaunchConfig(2, (4,)))\nbx = T.cuda.block_idx('x')\ntx = T.cuda.thread_idx('x')\n"
        "tile = T.alloc_tensor(ty_args=[T.Tensor((4,), T.int32, scope='shared')])",
        "tile = T.alloc_buffer((4,), 'int32', scope='shared')\nbx = T.launch_thread('blockIdx.x', 2)\n"
        "tx = T.launch_thread('threadIdx.x', 4)",
    ]
    kernels = [read("A: int32[2, 4]", f"{head}\n{body}") for head in heads]
    assert len(set(map(workload_key, kernels))) == 1 and kernels[0].is_handwritten
    assert run(kernels[0], A=[[1, 2, 3, 4], [5, 6, 7, 8]])["A"] == [[4, 3, 2, 1], [8, 7, 6, 5]]


def test_views_of_the_threads_agree_in_any_order():
    function = read(
        "A: int32[2, 64]",
        """
        T.device_entry()
        lane = T.lane_id([32])
        bx, by = T.cta_id([1, 2])
        tx, ty = T.thread_id([16, 4])
        warp = T.warp_id([2])
        if ty * 16 + tx >= 60:
            return
        A[by, warp * 32 + lane] = ty * 16 + tx + by
        """,
    )
    assert grid_of(function) == [("blockIdx.y", 2), ("blockIdx.x", 1), ("threadIdx.y", 4), ("threadIdx.x", 16)]
    assert run(function)["A"] == [[*range(60), 0, 0, 0, 0], [*range(1, 61), 0, 0, 0, 0]]


def test_a_cluster_divides_the_grid():
    function = read(
        "A: int32[6]",
        """
        T.device_entry()
        rank = T.cta_id_in_cluster([2])
        bx = T.cta_id([6])
        T.cuda.cluster_sync()
        A[bx - rank + 1 - rank] = bx
        """,
    )
    assert grid_of(function) == [("blockIdx.x", 3), ("cluster", 2), ("threadIdx.x", 1)]
    assert run(function)["A"] == [1, 0, 3, 2, 5, 4]


def test_each_atomic_runs_once_whatever_becomes_of_its_result():
    function = read(
        "A: int32[8], count: int32[1]",
        """
        T.device_entry()
        T.cuda.atomic_add(count.data, 1)
        unused = T.cuda.atomic_add(count.data, 1)
        A[T.cuda.atomic_add(count.data, 1)] += 5
        A[0] = T.cuda.atomic_add(count.data, 1) + T.cuda.atomic_add(count.data, 1)
        A[1 + 0 * T.cuda.atomic_add(count.data, 1)] = T.if_then_else(A[0] < 0, T.cuda.atomic_add(count.data, 100), 9)
        """,
    )
    assert run(function) == {"A": [7, 9, 5, 0, 0, 0, 0, 0], "count": [6]}


def test_a_spin_lock_tries_again_in_its_condition():
    function = read(
        "lock: int32[1], total: int32[1]",
        """
        T.device_entry()
        bx = T.cta_id([3])
        while T.cuda.atomic_cas(lock.ptr_to([0]), 0, 1) != 0:
            pass
        T.cuda.thread_fence()
        total[0] += bx + 1
        T.cuda.thread_fence()
        T.cuda.atomic_add(T.address_of(lock[0]), -1)
        """,
    )
    assert [stmt.condition.is_pure for stmt in walk(function.body) if isinstance(stmt, While)] == [False]
    assert run(function) == {"lock": [0], "total": [6]}


def test_a_waits_predicate_stays_whole_in_every_spelling():
    test = "T.if_then_else(A[1] != 0, {0} == 3, {0} > 0)"
    bodies = [
        ENTRY + f"T.cuda.wait_until(word[0], A.ptr_to([0]), lambda v: {test.format('v')})",
        ENTRY + f"T.cuda.wait_until(word, A.data, {test.format('word[0]')}, ptx_type='b32', backoff_ns=None)",
        'T.attr({"tirx.device_entry": T.bool(True)})\ntx = T.thread_id([64])\nword: T.int32\n'
        f'T.cuda.wait_until(word, T.address_of(A), {test.format("word")}, "gpu", "global", "", 0)',
    ]
    assert len({key(source(PARAMS, body)) for body in bodies}) == 1
    (wait,) = calls(read(PARAMS, bodies[0]), "wait_until")
    assert wait.args[2].op == "if_then_else" and [arg.low for arg in wait.args[3:]] == [2, 0]


def test_a_scalar_that_a_wait_writes_is_storage():
    function = read(
        "flag: uint64[1], seen: uint64[1]",
        """
        T.device_entry()
        word = T.uint64(0)
        T.cuda.wait_until(word, flag.data, word >= 2, scope="sys", backoff_ns=32)
        seen = word
        """,
    )
    assert run(function, flag=[7])["seen"] == [7]


def test_timers_and_nvshmem_become_one_statement_each():
    function = read(
        "A: int32[64], B: int32[64], words: uint64[9]",
        """
        T.device_entry()
        tx = T.thread_id([32])
        tag: T.uint64
        cursor = T.local_scalar("uint32")
        T.cuda.timer_init(words.data, tag.source.data, cursor.data, 1, 0)
        T.cuda.timer_start(Phase.Second, words.data, tag.data, cursor.data, 1, tx == 0)
        T.cuda.timer_end(5, words.data, tag.data, cursor.data, 1, leader=tx == 0)
        T.cuda.timer_finalize(words.data, tag.data, cursor.data, 1, tx == 0)
        peer = (T.nvshmem.my_pe() + 1) % T.nvshmem.n_pes()
        T.nvshmem.getmem_nbi.block(A.data, B.ptr_to([32]), 128, peer)
        T.nvshmem.putmem_nbi.warp(A.data, B.data, A[0], pe=peer)
        T.nvshmem.putmem_signal_nbi(A.data, B.data, 4, words.ptr_to([8]), 1, "add", peer)
        T.nvshmem.signal_op(words.ptr_to([8]), 2, "set", peer)
        T.nvshmem.wait_until(words.ptr_to([8]), "ge", 2)
        T.nvshmem.barrier_all()
        """,
        """
        from enum import Enum, auto
        class Phase(Enum):
            First = 4
            Second = auto()
        """,
    )
    placed = {stmt.value.op: stmt.value.args for stmt in walk(function.body) if isinstance(stmt, Evaluate)}
    assert len(placed) == 10 and placed["timer_start"] == placed["timer_end"]
    assert placed["nvshmem_put_warp"][2].op == "checked_index" and placed["nvshmem_get_block"][2].low == 128
    assert (placed["nvshmem_put_signal"][5].low, placed["nvshmem_wait_until"][1].low) == (1, 3)


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("w = T.warp_id([4])", "disagree"),
        ("b = T.cta_id([0])", "positive"),
        ("T.cuda.wait_until(word, wide.data, word > 0)", "as wide as its word"),
        ("T.cuda.wait_until(word, A.data, word > 0, ptx_type='b128')", "ptx_type"),
        ("T.cuda.wait_until(word, A.data, word > 0, scope='gpu; trap')", "scope must be one of"),
        ("T.cuda.wait_until(word, A.data, word > 0, backoff_ns=tx)", "constant"),
        ("T.cuda.wait_until(word, A.data, A[0] > 0)", "must read its destination"),
        ("T.cuda.wait_until(word, A.data, lambda v: v > T.cuda.atomic_add(A.data, 1))", "no side effects"),
        ("T.cuda.wait_until(A[1], A.data, A[1] > 0)", "local memory"),
        ("T.cuda.atomic_add(A.ptr_to([tx + 1]), 1)", "out of bounds"),
        ("T.cuda.atomic_cas(F.data, 0, 1)", "not float32"),
        ("T.cuda.atomic_add(tx, 1)", "expected a pointer"),
        ("T.nvshmem.getmem_nbi(A.data, F.ptr_to([tx]), 8, 0)", "length of a transfer is out of bounds"),
        ("while T.cuda.atomic_add(A.data, 1) ** 2: pass", "more than once"),
        ("A[0] = T.if_then_else(tx < 0, T.cuda.atomic_add(A.data, 1), 0)", "never placed"),
        ("T.cuda.func_call('f', source_code='int f();')", "not supported"),
        ("with T.sblock('b'): pass", "no blocks"),
    ],
)
def test_refusals(statement, reason):
    error = refusal(source(PARAMS, ENTRY + statement))
    assert reason in error.reason and error.line == 6
