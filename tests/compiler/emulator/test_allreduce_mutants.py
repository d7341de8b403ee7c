"""The emulator can fail: it passes the allreduce as lowered, and reports it with any one synchronisation removed."""

import dataclasses
import itertools

import pytest

from loomtune.compiler.emulator import EmulationError, emulate
from loomtune.compiler.ir import NOTHING, Call, Evaluate
from loomtune.compiler.ir.traverse import map_children, walk
from loomtune.compiler.lower import lower
from loomtune.compiler.target import CUDA, WEBGPU
from support.allreduce import row_maximum

SYNCHRONISING = ("barrier", "warp_barrier", "cluster_barrier", "cluster_arrive", "cluster_wait", "mbarrier_wait")


def synchronises(stmt):
    return isinstance(stmt, Evaluate) and isinstance(stmt.value, Call) and stmt.value.op in SYNCHRONISING


def without(body, number):
    seen = itertools.count()

    def visit(stmt):
        return NOTHING if synchronises(stmt) and next(seen) == number else map_children(stmt, visit)

    return visit(body)


@pytest.mark.parametrize(
    "target, shape",
    [
        (CUDA, {"threads": 128}),
        (CUDA, {"threads": 80}),
        (CUDA, {"threads": 64, "groups": 2, "repeats": 3}),
        (CUDA, {"threads": 64, "cluster": 2}),
        (CUDA, {"threads": 32, "cluster": 4, "repeats": 2}),
        (WEBGPU, {"threads": 80}),
        (WEBGPU._replace(warp=8), {"threads": 48, "groups": 2, "repeats": 2}),
    ],
)
def test_every_barrier_is_missed(target, shape):
    function, arrays, want = row_maximum(**shape)
    program = lower(function, target)
    emulate(program, arrays, target=target)
    assert (arrays[1] == want).all()
    (kernel,) = program.kernels
    count = sum(map(synchronises, walk(kernel.body)))
    assert count
    for number in range(count):
        mutant = dataclasses.replace(kernel, body=without(kernel.body, number))
        with pytest.raises(EmulationError):
            emulate(dataclasses.replace(program, kernels=(mutant,)), arrays, target=target)
