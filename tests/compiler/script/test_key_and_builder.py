"""Workload keys, specialisation, printing of what only the IR can hold, and the Python builder."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import Evaluate
from loomtune.compiler.ir.builder import Builder
from loomtune.compiler.ir.key import block_names, specialize, workload_key
from loomtune.compiler.ir.traverse import walk
from loomtune.compiler.script import parse, print_function, print_module
from support.scripts import calls, key, only, run, source

SHARED = Path(__file__).parents[4] / "shared"
SUM = source(
    "A: float32[n, m, 3], B: float32[n + m]",
    """
    partial = T.sblock_alloc_buffer((n,))
    for i, k in T.grid(n, m):
        with T.sblock("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                B[vi] = 0.0
            B[vi] = B[vi] + A[vi, vk, (vi + vk) % 3]
    """,
)


@pytest.mark.parametrize(
    ("old", "new"),
    [("sum", "total"), ("vk", "r"), ("main", "main[m, n]"), ("vi + vk", "vk + vi"), (" 3", " T.int64(3)"), ("A", "X")],
)
def test_the_key_ignores(old, new):
    assert key(SUM.replace(old, new)) == key(SUM)


@pytest.mark.parametrize(
    ("old", "new"),
    [("0.0", "-0.0"), ("SR", "SS"), ("] + A", "] * A"), ("vi + vk", "vi - vk"), ("float32", "float16"), (" 3", " 4"),
     ("n + m]", "n + n]"), ("(n,))", "(n,), scope='shared')")],
)  # fmt: skip
def test_the_key_notices(old, new):
    assert key(SUM.replace(old, new)) != key(SUM)


def test_the_key_is_the_same_in_another_process():
    program = "import sys; from loomtune.compiler import script; from loomtune.compiler.ir.key import workload_key\n"
    program += "print(workload_key(script.parse(sys.argv[1]).functions['main']))"
    answer = subprocess.check_output([sys.executable, "-c", program, SUM], env=os.environ | {"PYTHONHASHSEED": "7"})
    assert answer.decode().strip() == key(SUM)


def test_specialising_gives_the_function_written_with_constants():
    assert workload_key(specialize(only(SUM), {"n": 5, "m": 2})) == key("n, m = 5, 2\n" + SUM)
    assert workload_key(specialize(only(SUM), {"m": 2})) == key("m = 2\n" + SUM)
    for sizes in ({"k": 1}, {"n": -1}, {"n": 2**30, "m": 2**30}):
        with pytest.raises(RefusalError):
            specialize(only(SUM), sizes)


@pytest.mark.skipif(not SHARED.exists(), reason="needs the shared modules")
def test_every_shared_module_prints_and_reads_back():
    paths = [*SHARED.glob("conformance/modules/*.py"), *SHARED.glob("board/*.py")]
    keys = {}
    for path in paths:
        module = parse(path.read_bytes())
        keys[path.stem], again = (
            [*map(workload_key, m.functions.values())] for m in (module, parse(print_module(module)))
        )
        assert keys[path.stem] == again, path
    for stem in (path.stem for path in paths if path.stem.endswith(("_old", "_py311"))):
        assert keys[stem] == keys[stem.rpartition("_")[0]]


def test_the_builder_gives_what_the_parser_does():
    b = Builder()
    n, m = b.symbol("n"), b.symbol("m")
    A, B = b.parameter("A", (n, m, 3)), b.parameter("B", (n + m,))
    b.allocate("partial", (n,))
    with b.loop("i", n) as i, b.loop("k", m) as k, b.block("sum"):
        vi, vk = b.remap("vi", "spatial", i), b.axis("vk", "reduce", m, k)
        with b.init():
            b.store(B[vi], 0)
        b.store(B[vi], B[vi] + A[vi, vk, (vi + vk) % 3])
    assert workload_key(b.finish()) == key(SUM)


def test_hostile_names_and_annotations_stay_text():
    nasty = 'a"\n    import os # def f[n](\\ é'
    b = Builder()
    A = b.parameter("range", (b.symbol("T"),), "int32")
    notes = {nasty: [nasty, 1.5, float("inf"), {"deep": True}], "none": None}
    with b.loop("for", b.symbol("T"), annotations=notes) as i, b.loop("", 1, thread="warp"), b.block(nasty, notes):
        temporary = b.allocate("range", (), "int32", "local")
        b.store(temporary[()], b.let(nasty, A[i] + 1) + b.let("0", A[i] * 2))
        b.store(A[i], temporary[()])
    again = only(print_function(function := b.finish()))
    assert workload_key(again) == workload_key(function) and again.body.annotations == notes
    assert (block_names(again), again.params[0].name, again.symbols[0].name) == ([nasty], "range", "T")


def test_a_call_with_effects_is_placed_once_whether_or_not_its_result_is_used():
    b = Builder()
    count = b.parameter("count", (2,), "int32")
    b.device_entry()
    b.evaluate(b.call("cuda.cta_sync"))
    b.call("cuda.atomic_add", b.call("address_of", count[0]), 1)
    old = b.call("cuda.atomic_add", b.call("address_of", count[0]), 1)
    b.evaluate(old)
    b.store(count[1], old + old)
    function = b.finish()
    assert [stmt.value.op for stmt in walk(function.body) if isinstance(stmt, Evaluate)] == ["barrier", "atomic_add"]
    assert run(function)["count"] == [2, 2]


def test_a_lazy_call_that_is_never_placed_is_reported():
    b = Builder()
    count = b.parameter("count", (1,), "int32")
    b.device_entry()
    b.lazily(lambda: b.call("cuda.atomic_add", count, 1))
    with pytest.raises(RefusalError, match="never placed"):
        b.finish()


def test_the_builder_checks_what_python_can_get_wrong():
    b = Builder()
    A, at = b.parameter("A", (4,)), b.parameter("at", (4,), "int32")
    with b.loop("i", 4) as i:
        with b.if_(b.call("LT", i, 3)):
            b.store(A[i + 1], A[at[i]])
        with b.else_(), pytest.raises(RefusalError, match="out of bounds"):
            b.store(A[i + 1], 0)
        with pytest.raises(RefusalError, match="needs a cast"):
            b.store(A[i], A[i] + i)
    with pytest.raises(RefusalError, match="outside its scope"):
        b.store(A[i], 0)
    assert len(calls(b.finish(), "checked_index")) == 1
