from contextlib import nullcontext

import numpy as np
import pytest

from loomtune.compiler.emulator import EmulationError, Problem, emulate_pes
from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import Evaluate, Let
from loomtune.compiler.ir.builder import Builder
from loomtune.compiler.ir.construct.device import SPELLINGS, TRANSFERS
from loomtune.compiler.ir.intrinsics import INTRINSICS, Effect
from loomtune.compiler.ir.traverse import walk
from loomtune.compiler.lower import lower
from loomtune.compiler.script import parse, select_function
from loomtune.compiler.target import CUDA
from loomtune.tuner.timeline import records
from support.handwritten import CASES, case, relay, ring, timed


def run(*pes, edit=("", ""), seed=0):
    assert edit[0] in pes[0].text
    program = lower(select_function(parse(pes[0].text.replace(*edit)), None), CUDA)
    arrays = [{name: array.copy() for name, array in pe.inputs.items()} for pe in pes]
    emulate_pes(program, [list(each.values()) for each in arrays], seed=seed)
    for pe, got in zip(pes, arrays, strict=True):
        for name, want in pe.outputs.items():
            np.testing.assert_array_equal(got[name], want, name)
    return arrays[0]


def problem(*pes, edit=("", "")):
    with pytest.raises(EmulationError) as caught:
        for seed in range(3):
            run(*pes, edit=edit, seed=seed)
    return caught.value.problem


@pytest.mark.parametrize("name", CASES)
def test_results(name):
    for seed in range(2):
        run(CASES[name], seed=seed)


def test_wait_that_never_passes():
    assert problem(relay("int32", None, mode=2)) is Problem.DEADLOCK


@pytest.mark.parametrize(
    "name, edit",
    [
        ("wait-int32-None", ("T.cuda.thread_fence()", "T.evaluate(0)")),
        ("wait-int32-None", ("backoff_ns=None", 'scope="cta"')),
        ("wait-int32-None", ("T.cuda.atomic_add(flag.ptr_to([0]), T.int32(1))", "flag[0] = goal + 1")),
        ("lock-int32", ("T.cuda.thread_fence()\n    total", "total")),
        ("grid-barrier", ("grid_sync", "cta_sync")),
        ("timers", ("cursor.data, 4,", "cursor.data, 2,")),
    ],
)
def test_races(name, edit):
    assert problem(CASES[name], edit=edit) is Problem.RACE


@pytest.mark.parametrize(
    ("statement", "needs_all"),
    [
        ("T.cuda.grid_sync()", True),
        ("T.cuda.wait_until(seen, flag.data, seen[0] == 0)", True),
        ('T.nvshmem.wait_until(flag.data, "eq", 0)', True),
        ('T.cuda.wait_until(seen, flag.data, seen[0] == 0, scope="cta")', False),
    ],
)
def test_a_grid_that_waits_must_be_resident(statement, needs_all):
    body = f'seen = T.alloc_local((1,), "uint64")\n{statement}'
    waiting = case(body, {}, {"flag": np.zeros(1, "uint64")}, blocks=32 * CUDA.processors + 1)
    with pytest.raises(RefusalError, match="resident at once") if needs_all else nullcontext():
        run(waiting)


def test_the_builder_places_each_statement_intrinsic_once():
    b = Builder()
    words, data = b.parameter("words", (8,), "uint64"), b.parameter("data", (8,), "int32")
    b.device_entry()
    tag, cursor = b.allocate("tag", (1,), "uint64", "local"), b.allocate("cursor", (1,), "uint32", "local")
    timer, transfer, signal = (words, tag, cursor, 1), (data, data, 4), (words, 1, "add", 0)
    arguments = {
        "cuda.timer_init": (*timer, 0),
        "cuda.timer_start": (0, *timer, True),
        "cuda.timer_end": (0, *timer, True),
        "cuda.timer_finalize": (*timer, True),
        "cuda.wait_until": (tag, words, lambda word: b.call("LT", word, 1)),
        "cuda.atomic_add": (data, 1),
        "cuda.atomic_cas": (data, 0, 1),
        "nvshmem.signal_op": signal,
        "nvshmem.wait_until": (words, "ge", 1),
        **{name: (*transfer, *(signal if "signal" in name else [0])) for name in TRANSFERS.values()},
    }
    with_effects = [op for op in SPELLINGS if INTRINSICS[op].effect is Effect.WRITES]
    for op in with_effects:
        b.call(SPELLINGS[op], *arguments.get(SPELLINGS[op], ()))
    placed = [stmt.value.op for stmt in walk(b.finish().body) if isinstance(stmt, Evaluate | Let)]
    assert placed == with_effects


def test_timer_records():
    found = records(run(timed())["trace"])
    for block, group in np.ndindex(2, 2):
        stream = [each for each in found if (each.block, each.group) == (block, group)]
        assert [(each.event, each.kind) for each in stream] == [(0, 0), (1023, 0), (0, 1), (1023, 1), (0, 3)]
        assert (np.diff([each.nanoseconds for each in stream]) > 0).all()
    assert len(records(run(timed(words=10))["trace"])) == 9


VECTORS = np.arange(3 * 192, dtype="float32").reshape(3, 192)
RING = [ring(VECTORS[pe], VECTORS[(pe + 1) % 3]) for pe in range(3)]


def test_three_pes():
    for seed in range(3):
        run(*RING, seed=seed)


@pytest.mark.parametrize(
    "line",
    [
        "T.nvshmem.quiet()",
        "T.nvshmem.fence()",
        "T.cuda.cta_sync()  # issued",
        'T.nvshmem.wait_until(flags.ptr_to([1]), "eq", 7)',
        "T.nvshmem.barrier_all()",
    ],
)
def test_ring_needs(line):
    assert problem(*RING, edit=(line, "T.evaluate(0)")) is Problem.RACE


def test_nvshmem_misuse():
    assert problem(*RING, edit=("[128]), 256, after", "[128]), 256, tx % 3")) is Problem.DIVERGENCE
    assert problem(*RING, edit=("# read\n    if tx == 0", "\n    if tx < 2")) is Problem.MISUSE
    with pytest.raises(RefusalError, match="no PE 3"):
        run(*RING, edit=("4, after", "4, 3"))


def test_transfers_count_bytes():
    source, start = np.arange(1, 9, dtype="uint8"), np.full(2, -1, "int32")
    want = np.frombuffer(bytes([1, 2, 3, 4, 5, 255, 255, 255]), "int32")
    run(case("T.nvshmem.getmem_nbi(to.data, source.data, 5, 0)", {"source": source, "to": start}, {"to": want}))
