"""Scans as TVM and people write them, under the scan rule's options."""

import random

import numpy as np
import pytest

from loomtune.compiler.lower import lower
from loomtune.compiler.schedule.scans import scans_of
from loomtune.compiler.target import CUDA
from loomtune.tuner import build, toolchain
from loomtune.tuner.rules import search_space
from loomtune.tuner.workload import cost
from support.schedules import inputs_of, require_same_meaning
from support.scripts import read
from support.spaces import SMALL_CARD

FORMS = {
    "inclusive": """
        with T.sblock("scan"):
            for i in T.parallel({rows}):
                Y[i, 0] = X[i, 0]
                for k in range({length} - 1):
                    Y[i, k + 1] = Y[i, k] + X[i, k + 1]
    """,
    "exclusive, from a start": """
        for i in range({rows}):
            Y[i, 0] = 3
            for k in range(1, {length}):
                Y[i, k] = X[i, k - 1] + Y[i, k - 1]
    """,
    "down the columns": """
        for k in range({length}):
            Y[0, k] = X[0, k]
            for i in range(1, {rows}):
                Y[i, k] = T.max(Y[i - 1, k], X[i, k])
    """,
    "backwards, in a variable": """
        for i in range({rows}):
            least = X[i, 0]
            for k in range({length}):
                least = T.min(least, X[i, {length} - 1 - k] * 2)
                Y[i, {length} - 1 - k] = least - X[i, k]
    """,
    "two, one with no rows": """
        for i in range({rows}):
            Y[i, 0] = X[i, 0]
            for k in range(1, {length}):
                Y[i, k] = Y[i, k - 1] + X[i, k]
        with T.sblock("first row"):
            total = X[1, 0]
            for k in range({length}):
                total += X[0, k]
                Y[0, k] = total
    """,
}
LOOKALIKES = {
    "decays": "Y[i, k] = Y[i, k - 1] * 2 + X[i, k]",
    "subtracts": "Y[i, k] = X[i, k] - Y[i, k - 1]",
    "reads its own results": "Y[i, k] = Y[i, k - 1] + Y[i, k // 2]",
    "reads another row": "Y[i, k] = Y[0, k - 1] + X[i, k]",
    "doubles": "Y[i, k] = Y[i, k - 1] + Y[i, k - 1]",
}


def scan(body, rows, length, dtype="float32"):
    symbols = "n = T.dynamic('n')\n" * ("n" in (rows, length))
    params = f"X: {dtype}[{rows}, {length}], Y: {dtype}[{rows}, {length}]"
    return read(params, body.format(rows=rows, length=length), symbols)


@pytest.mark.parametrize("name", FORMS)
def test_options_keep_the_meaning(name, seeds=range(6)):
    for seed in seeds:
        draw = random.Random(f"{name} {seed}")
        rows, length = draw.choice([(3, 700), (4, 256), (5, 37), (70, 6), (3, 3)])
        function = scan(FORMS[name], rows, length, draw.choice(["float32", "float16", "int32"]))
        space = search_space(function, SMALL_CARD)
        assert space.parts[-1][0].rule == "scan"
        sch = space.schedule([draw.choice(part) for part in space.parts])
        tally = require_same_meaning(function, sch, inputs_of(function), seed=seed, compiles=seed == 0)
        assert tally["accepted", "lowering for cuda"]


def test_each_scan_of_a_function_is_found():
    found = scans_of(scan(FORMS["two, one with no rows"], 4, 9))
    assert [len(each.rows) for each in found.values()] == [1, 0]


@pytest.mark.parametrize("size", [1, 45, 300])
def test_a_symbolic_length(size):
    function = scan(FORMS["inclusive"], 3, "n")
    space = search_space(function, SMALL_CARD, {"n": 100})
    sch = space.schedule([space.parts[0][0]])
    assert require_same_meaning(function, sch, inputs_of(function, [size]), [size])["accepted", "lowering for cuda"]


def test_an_infinity_reaches_only_later_totals():
    function, values = scan(FORMS["inclusive"], 1, 600), np.ones((1, 600))
    values[0, [301, 450]] = np.inf, -np.inf
    space = search_space(function, SMALL_CARD)
    option = max(space.parts[0], key=lambda option: option.knobs["parts"])
    assert option.knobs["parts"] > 1
    require_same_meaning(function, space.schedule([option]), inputs_of(function, X=values))


@pytest.mark.parametrize("name", LOOKALIKES)
def test_other_recurrences_are_not_scans(name):
    body = f"for i in range(3):\n    Y[i, 0] = X[i, 0]\n    for k in range(1, 9):\n        {LOOKALIKES[name]}"
    assert not scans_of(scan(body, 3, 9))


def test_rows_that_share_an_output_are_not_a_scan():
    assert not scans_of(scan(FORMS["inclusive"].replace("Y[i,", "Y[i // 2,"), 4, 9))


def test_many_rows_are_read_once_in_vectors_with_no_workspace():
    function = scan(FORMS["inclusive"], 4096, 4096)
    space = search_space(function, CUDA)
    program = lower(space.schedule([space.parts[0][0]]).function, CUDA)
    assert len(program.kernels) == 1 and not program.workspace
    assert "uint4" in (source := build.emit(program, CUDA))
    assert toolchain.compile_cuda(source, CUDA).startswith(b"\x7fELF")
    assert cost(function).bytes == 2 * 4096 * 4096 * 4
