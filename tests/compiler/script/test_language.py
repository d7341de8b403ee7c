"""What each kind of construct means, shown by running it."""

import pytest

from loomtune.compiler.ir import Block, For, Let, Store
from loomtune.compiler.ir.key import block_names
from loomtune.compiler.ir.traverse import walk
from loomtune.compiler.script import parse, print_function, select_function
from support.scripts import calls, key, only, read, refusal, run, source


def of_kind(function, kind):
    return [stmt for stmt in walk(function.body) if isinstance(stmt, kind)]


@pytest.mark.parametrize("bounds", [(7,), (2, 7), (1, 8, 3), (7, 0, -2), (5, 2), (-2, 3)])
def test_a_loop_visits_what_pythons_range_does(bounds):
    function = read("A: int32[1]", f"for i in range{bounds}:\n    A[0] = A[0] * 10 + i + 2")
    assert run(function)["A"] == [int("0" + "".join(str(i + 2) for i in range(*bounds)))]


def test_a_reduction_starts_at_the_start_of_its_axis():
    function = read(
        "A: int32[2, 6], B: int32[2], C: int32[2]",
        """
        for i in T.serial(0, 2):
            for k in T.serial(1, 6, step=2):
                with T.block("odd"):
                    vi, vk = T.axis.remap("SR", [i, k])
                    with T.init():
                        B[vi] = 100
                    B[vi] += A[vi, vk]
            for k in range(3):
                with T.block("tail"):
                    vi = T.axis.S(2, i)
                    vk = T.axis.R((3, 6), k + 3)
                    with T.init():
                        C[vi] = 0
                    C[vi] += A[vi, vk]
        """,
    )
    result = run(function, A=[[1, 2, 3, 4, 5, 6]] * 2, B=[7, 7], C=[7, 7])
    assert (result["B"], result["C"]) == ([112, 112], [15, 15])


def test_windows_whose_size_depends_on_an_outer_axis():
    function = read(
        "A: int32[4], B: int32[3]",
        """
        for i in range(3):
            with T.sblock("outer"):
                v = T.axis.spatial(3, i)
                for k in range(T.Select(v == 1, 2, 1)):
                    with T.sblock("window"):
                        w = T.axis.spatial((v, v + (1 - v)), v)
                        r = T.axis.remap("R", [k])
                        with T.init():
                            B[w] = 0
                        B[w] += A[w * 3 // 2 + r]
        """,
    )
    assert run(function, A=[1, 2, 4, 8], B=[9, 9, 9])["B"] == [1, 6, 8]
    assert [axis.kind for axis in of_kind(function, Block)[1].axes] == ["spatial", "reduce"]


def test_a_scan_runs_in_order():
    function = read(
        "A: int32[4]",
        """
        for i in range(1, 4):
            with T.sblock("scan"):
                v = T.axis.scan((1, 4), i)
                T.assume(A[v] >= 0)
                A[v] += A[v - 1]
        """,
    )
    assert run(function, A=[1, 2, 3, 4])["A"] == [1, 3, 6, 10]


def test_nested_blocks_with_matched_regions_and_their_own_storage():
    function = read(
        "A: int32[2, 4], B: int32[2, 4]",
        """
        for i, j in T.grid(2, 2):
            with T.block("outer"):
                vi, vj = T.axis.remap("SS", [i, j])
                stride = T.int32()
                pair = T.match_buffer(A[vi, vj * 2 : vj * 2 + 2], (2,), "int32", strides=[stride], offset_factor=1)
                swapped = T.alloc_buffer((2,), "int32", scope="local")
                for k in T.unroll(2):
                    with T.block("inner"):
                        vk = T.axis.spatial(2, k)
                        swapped[vk] = pair[1 - vk]
                for k in T.vectorized(2):
                    with T.block("inner"):
                        B[vi, vj * 2 + k] = swapped[k]
        """,
    )
    assert run(function, A=[[1, 2, 3, 4], [5, 6, 7, 8]])["B"] == [[2, 1, 4, 3], [6, 5, 8, 7]]
    assert block_names(function) == ["outer", "inner", "inner_1"]
    last = of_kind(function, Block)[-1]
    assert last.body.target.variables == {axis.var for axis in last.axes}


def test_views_share_their_buffers_elements():
    function = read(
        "A: int32[2, 3], B: int32[3, 2]",
        """
        flat = T.decl_buffer((5,), "int32", data=A.data, elem_offset=1)
        raw = T.allocate([6], "int32", "global")
        staged = T.Buffer((2, 3), "int32", data=raw, strides=[1, 2])
        for i in range(5):
            flat[i] = flat[i] * 10
        for i, j in T.grid(*A.shape):
            staged[i, j] = A[i, j]
        for i in range(6):
            B.view(6)[i] = staged[i % 2, i // 2]
        """,
    )
    assert run(function, A=[[1, 2, 3], [4, 5, 6]])["B"] == [[1, 40], [20, 50], [30, 60]]


def test_a_binding_holds_a_value_and_a_meta_var_an_expression():
    function = read(
        "A: int32[4]",
        """
        held = A[0]
        alias = T.meta_var(A[0])
        with T.LetStmt(A[0] + 1) as more:
            A[0] = 5
            A[1], A[2], A[3] = held, alias, more
        A[0], A[1] = A[1], A[0]
        """,
    )
    assert run(function, A=[1, 0, 0, 0])["A"] == [1, 5, 5, 2]


def test_names_for_indices_are_inlined():
    function = read("A: int32[8]", "for i in range(4):\n    at: T.int32 = i * 2\n    odd = at + 1\n    A[odd] = at")
    assert not of_kind(function, Let) and not calls(function, "checked_index")
    assert run(function)["A"] == [0, 0, 0, 2, 0, 4, 0, 6]


def test_while_elif_and_mutable_scalars():
    function = read(
        "A: int32[3], steps: int32[3]",
        """
        for i in range(3):
            x = A[i]
            count: T.int32 = 0
            while x != 1:
                before = x
                if x % 2 == 0:
                    x //= 2
                elif T.likely(x > 0):
                    x = 3 * before + 1
                else:
                    x = 1
                count += 1
            steps[i] = count
        """,
    )
    assert run(function, A=[6, 1, -3])["steps"] == [8, 0, 1]


@pytest.mark.parametrize("jump", ["break", "continue", "return"])
@pytest.mark.parametrize("before", ["", "A[3] += 100; "])
@pytest.mark.parametrize("loop", ["for j in range(4):", "while A[0] < 4 * i + 4:"])
def test_jumps_do_what_they_do_in_python(jump, before, loop):
    body = f"""
        for i in range(2):
            {loop}
                A[0] += 1
                if A[0] % 3 == 2:
                    {before}{jump}
                A[1] += 1
            A[2] += 1
        A[3] += 1
        """
    scope, expected = {}, [0] * 4
    exec(source("A", body).removeprefix("@T.prim_func"), scope)
    scope["main"](expected)
    assert run(read("A: int32[4]", body))["A"] == expected


def test_loop_bounds_are_read_once():
    function = read(
        "ends: int32[3], X: int32[5], Y: int32[2]",
        """
        for row in range(2):
            for j in range(ends[row], ends[row + 1]):
                Y[row] += X[j]
                ends[row] = 0
        """,
    )
    assert run(function, ends=[1, 3, 5], X=[1, 2, 4, 8, 16])["Y"] == [6, 24]


def test_a_scalar_parameter_is_a_symbol_if_it_sizes_something():
    function = read(
        "a: T.handle, scale: T.float32, shift: T.int32, n: T.int32",
        """
        A = T.match_buffer(a, (n,), strides=["step"], elem_offset="start")
        for i in range(n):
            A[i] = A[i] * scale + shift
        """,
    )
    assert [symbol.name for symbol in function.symbols] == ["n"]
    assert run(function, [2], A=[1, 2], scale=0.5, shift=3) == {"A": [3.5, 4.0], "scale": 0.5, "shift": 3}


def test_constants_helpers_and_macros():
    function = read(
        "A: float32[*SHAPE], B: float32[ROWS]",
        """
        for i in range(T.ceildiv(len(SHAPE) + 1, 2)):
            if ROWS > 5:
                B[99] = 0
            accumulate(B, i, cube(A[i, 1]) + half(A[i, 0]) * math.sqrt(4))
        """,
        """
        import math
        ROWS = 2**1
        SHAPE = (ROWS,) + (2,)
        half = lambda x: x / 2
        def cube(x, scale=1):
            square = x * x
            return square * x * scale
        @T.macro
        def accumulate(out, at, value):
            out[at] += value
        """,
    )
    assert run(function, A=[[1, 2], [3, 4]])["B"] == [9, 67]


def test_launched_threads_are_bound_loops():
    function = read(
        "A: int32[2, 3]",
        """
        tx = T.env_thread("threadIdx.x")
        bx = T.launch_thread("blockIdx.x", 2)
        with T.launch_thread(tx, 3):
            A[bx, tx] = bx * 10 + tx
        """,
    )
    assert [loop.thread for loop in of_kind(function, For)] == ["blockIdx.x", "threadIdx.x"]
    assert run(function)["A"] == [[0, 1, 2], [10, 11, 12]]


MIXED = "H: float16[4], B: bfloat16[4], C: int8[4], D: uint8[4], N: int32[4], U: uint32[4], W: float64[4], Q: bool[4]"


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        ("H[0] * 2", "float16"), ("H[0] * 2.0", "float32"), ("H[0] + B[0]", "float32"), ("C[0] + 1", "int32"),
        ("C[0] + D[0]", "uint8"), ("D[0] & 15", "uint8"), ("N[0] + U[0]", "uint32"), ("N[0] * 0.5", "float32"),
        ("N[0] + 3000000000", "int64"), ("N[0] + narrow", "int32"), ("N[0] + wide", "int64"), ("Q[0] + 1", "int32"),
        ("N[0] * (narrow + T.int64(1))", "int64"), ("Q[0] ^ Q[1]", "bool"), ("T.exp(N[0])", "float32"),
        ("T.Select(Q[0], 1, 0)", "int32"), ("T.exp(H[0], dtype='float16')", "float16"), ("W[0] * 0.1", "float64"),
    ],
)  # fmt: skip
def test_promotion(expression, dtype):
    function = read(MIXED, f"for narrow, wide in T.grid(4, T.int64(4)):\n    x = {expression}")
    assert of_kind(function, Let)[0].var.dtype == dtype


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("N[0] // 2", -4), ("T.truncdiv(N[0], 2)", -3), ("N[0] % 4", 1), ("T.truncmod(N[0], 4)", -3), ("0.1", 0.1),
        ("T.reinterpret('float32', N[1])", 1.0), ("N[0] ** 2", 49), ("-8 < N[0] < -6", 1),
        ("T.Mul(0, 16) + 1 / 2", 0.5),
        ("T.q_multiply_shift(N[0] * 100, N[1], 30, -2)", -174), ("N[0].astype('uint8')", 249), ("abs(N[0])", 7),
    ],
)  # fmt: skip
def test_values(expression, value):
    assert run(read("N: int32[2], W: float64[]", f"W[()] = {expression}"), N=[-7, 0x3F800000])["W"] == value


def test_signed_data_in_a_subscript_is_simplified_as_an_index():
    function = read(
        "at: int64[7], A: int32[5, 7]",
        """
        for j in range(T.int64(7)):
            A[(j + at[j] * T.int64(7)) // T.int64(7), (j + at[j] * T.int64(7)) % T.int64(7)] = 1
        """,
    )
    assert "A[at[j], j] = 1" in print_function(function)
    assert of_kind(function, Store)[0].target.args[0].op == "checked_index"


OLD = """
import tvm
from tvm.script import tir as tir_script

@tvm.script.ir_module
class Old:
    @tir_script.prim_func
    def total(a: tir_script.handle, out: tir_script.Buffer[(), "float32"]) -> None:
        '''Adds up.'''
        tir_script.func_attr({"tir.noalias": True, "target": tir_script.target("cuda")})
        rows = tir_script.var("int32")
        X = tir_script.match_buffer(a, [rows + 1])
        with tir_script.block("root"):
            tir_script.reads()
            for r in tir_script.serial(rows):
                with tir_script.block("total"):
                    vr = tir_script.axis.R(rows, r)
                    tir_script.reads([X[vr]])
                    with tir_script.init():
                        out[()] = 0.0
                    out[()] += X[vr]
"""
NEW = """\
@T.prim_func(s_tir=True)
def main[n](I: T.Buffer((n + T.int64(1),), "float32"), T: T.Buffer((), "float32", elem_offset=T.int64(0))):
    for k in range(n):
        with T.sblock("sum"):
            v_k = T.axis.remap("R", [k])
            T.reads(I[v_k])
            T.writes(
                T[()])
            with T.init():
                T[()] = T.float32(0.0)
            T[()] = T[()] + I[v_k]
"""


@pytest.mark.parametrize(
    "text",
    [
        OLD,
        'n = TypeVar("n")\n' + NEW.replace("[n]", "").replace("(n + T.int64(1),)", '("n + 1",)'),
        'n = T.dynamic("n")\nsize = n + 1\n' + NEW.replace("[n]", "").replace("n + T.int64(1)", "size"),
        NEW.replace("prim_func(s_tir=True)", "function").replace('Buffer((), "float32"', "Tensor((), T.float32"),
        NEW.partition("\n")[2],
        "# pasted\n" + "".join("  " + line for line in NEW.splitlines(True)),
        b"\xef\xbb\xbf" + NEW.replace("\n", "\r\n").replace("    ", "\t").encode(),
        NEW + 'if __name__ == "__main__":\n    print(main.script())\n',
        print_function(only(NEW)),
    ],
)
def test_spellings_of_one_function_have_one_key(text):
    assert key(text) == key(NEW)


def test_relax_functions_and_driver_code_are_skipped_with_a_notice(tmp_path):
    relax = "@R.function\ndef forward[n](x: R.Tensor((n,))):\n    return metadata['relax.expr.Constant'][0]\n"
    module = parse(NEW + relax + f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    assert list(module.functions) == ["main"] and not list(tmp_path.iterdir())
    assert "Relax function forward" in module.notices[0] and module.notices[1].startswith("line 15")


def test_selecting_among_several_functions():
    module = parse(OLD + NEW.replace("main", "other"))
    assert select_function(module, "other").name == "other"
    for name in (None, "absent"):
        with pytest.raises(Exception, match="total, other"):
            select_function(module, name)


def test_constants_can_be_replaced():
    text = source("A: int32[DOUBLE]", "A[0] = WIDTH", "WIDTH = 4\nDOUBLE = WIDTH * 2\n")
    assert run(parse(text, {"WIDTH": 1}).functions["main"])["A"] == [1, 0]
    with pytest.raises(type(refusal("")), match="no constant named DEPTH"):
        parse(text, {"DEPTH": 1})
