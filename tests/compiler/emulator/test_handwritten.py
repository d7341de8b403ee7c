import numpy as np
import pytest

from loomtune.compiler.emulator import EmulationError, Problem, emulate_pes
from loomtune.compiler.errors import RefusalError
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
