"""Files as people write and paste them, and as older releases print them."""

import pytest

from support.scripts import key, read, refusal, run, source

PARAMS = "A: float32[8], B: float32[8]"
BODY = "for i in range(8):\n    B[i] = A[i] * 2"
PLAIN = source(PARAMS, BODY)


def indented(text):
    return "".join(f"    {line}" for line in text.splitlines(True))


SAME_AS_PLAIN = {
    "fenced": f"```python\n{PLAIN}```\n",
    "hard spaces": PLAIN.replace("    ", "\xa0" * 4),
    "in a test": f"def test_double():\n{indented(PLAIN)}    tvm.build(main)\n",
    "under main": f"if __name__ == '__main__':\n{indented(PLAIN)}",
    "factory": f"def make(n):\n{indented(PLAIN.replace('8', 'n'))}    return main\nf = make(8)",
    "factory with defaults": f"def make(n=8):\n{indented(PLAIN.replace('8', 'n'))}",
    "class of constants": "class Sizes:\n    n = 8\n" + PLAIN.replace("8", "Sizes.n"),
    "dictionary": "sizes = {'n': 8}\n" + PLAIN.replace("8", "sizes['n']"),
    "updated constant": "N = 4\nN *= 2\n" + PLAIN.replace("8", "N"),
    "comprehension": PLAIN.replace("[8]", "[2 ** (3 + k) for k in range(1)] * 1"),
    "numpy": "import numpy as np\n" + PLAIN.replace('"float32"', "np.float32").replace("* 2", "* np.sqrt(4)"),
    "short dtype": PLAIN.replace('"float32"', '"float"'),
    "f-string": PLAIN.replace('"float32"', 'f"float{4 * 8}"'),
    "typed handle": source("a: T.handle('float32'), B: float32[8]", "A = T.match_buffer(a, 8)\n" + BODY),
    "flat data": source(PARAMS, "for i in range(8):\n    B.data[i] = A.data[i] * 2"),
    "load and store": source(PARAMS, "for i in range(8):\n    T.store(B.data, i, T.load('float32', A.data, i) * 2)"),
    "starred grid": source(PARAMS, "for (*at,) in T.grid(8):\n    B[at] = A[at] * 2"),
    "hints": source(PARAMS, f"T.func_name('f')\nT.realize(B[0:8], '')\n{BODY}\n...\nT.evaluate(T.ret(0))\nB[0] = 0"),
    "let": source(PARAMS, "x = T.float32()\nfor i in range(8):\n    B[i] = T.Let(x * 2, where={x: A[i]})"),
}  # fmt: skip


@pytest.mark.parametrize("name", SAME_AS_PLAIN)
def test_a_spelling_gives_the_plain_function(name):
    assert key(SAME_AS_PLAIN[name]) == key(PLAIN)


@pytest.mark.parametrize("head", ["T.let(x, A[0])", "T.LetStmt(A[0], var=x)"])
def test_old_bindings_hold_their_value(head):
    function = read("A: float32[2]", f"x = T.var('float32')\nwith {head}:\n    A[0] = 5\n    A[1] = x")
    assert run(function, A=[3, 0])["A"] == [5, 3]


def test_allocated_constants():
    body = """
        raw = T.allocate_const([1, 2, 3, 4], "int32", [2, 2])
        table = T.Buffer((4,), "int32", data=raw)
        for at in T.grid(2, 2):
            A[at] = table[3 - at[0] * 2 - at[1]]
        """
    assert run(read("A: int32[2, 2]", body))["A"] == [[4, 3], [2, 1]]


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("X[0] // 2", -4),
        ("X[0] % 2", 0.5),
        ("pow(X[0], 2) + round(X[0])", 48.25),
        ("T.Select(condition=X[0] > 0, true_value=1, false_value=T.Cast(dtype='int32', value=X[0]))", -7),
        ("T.q_multiply_shift_per_axis(100, 1 << 30, 2, 1, 31, True, True)", 100),
        ("T.q_multiply_shift_per_axis(100, 1 << 30, 2, 1, 31, False, True)", 25),
    ],
)
def test_values(expression, value):
    assert run(read("X: float32[1], Y: float32[]", f"Y[()] = {expression}"), X=[-7.5])["Y"] == value


def test_blocks_inside_a_kernel_with_its_own_barriers():
    body = """
        for t in T.thread_binding(4, thread="threadIdx.x"):
            with T.block("outer"):
                vt = T.axis.spatial(4, t)
                tile = T.alloc_buffer((4,), "int32", scope="shared")
                tile[vt] = A[vt]
                T.tvm_storage_sync("shared")
                for k in range(4):
                    with T.block("sum"):
                        vk = T.axis.reduce(4, k)
                        T.where(k <= vt)
                        with T.init():
                            A[vt] = 0
                        A[vt] += tile[vk]
        """
    assert run(read("A: int32[4]", body), A=[1, 2, 4, 8])["A"] == [1, 3, 7, 15]


def test_a_remainder_that_the_guard_makes_idle_is_dropped():
    body = """
        for o, i in T.grid(3, 4):
            with T.block("b"):
                v = T.axis.spatial(8, {})
                T.where(o * 4 + i < {})
                B[v] = A[v]
        """
    assert key(source(PARAMS, body.format("(o * 4 + i) % 7", 7))) == key(source(PARAMS, body.format("o * 4 + i", 7)))
    assert run(read(PARAMS, body.format("(o * 4 + i) % 7", 8)), A=[1] * 8)["B"] == [1] * 7 + [0]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"def make(n):\n{indented(PLAIN)}", "make, which is never given arguments"),
        (f"def make(n):\n{indented(PLAIN)}make(1)\nmake(2)", "two functions are named main"),
        ("@I.ir_module\nclass M:\n" + indented(source(PARAMS, "M.other(A.data)")), "cannot call another"),
        (source(PARAMS, "B[0] = A.data[8]"), "out of bounds"),
        (source(PARAMS, "x = [0 for _ in range(1 << 40)]"), "over the limit"),
        (source(PARAMS, "x = [[[0 for a in L] for b in L] for c in L]", "L = [0] * 4000\n"), "over the limit"),
    ],
)
def test_refusals(text, reason):
    assert reason in refusal(text).reason
