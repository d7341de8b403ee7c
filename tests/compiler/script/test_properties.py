"""Random text against Python's own evaluation, against its printed form, and against crashes."""

import ast
import itertools
import operator
import random
import re
from pathlib import Path

import pytest

from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import Affine, Const, For, Store, Var
from loomtune.compiler.ir.key import workload_key
from loomtune.compiler.ir.traverse import nodes, walk
from loomtune.compiler.script import parse, print_function, print_module
from support.scripts import calls, key, only, read, source

ROOT = Path(__file__).parents[3]
OPERATIONS = {
    "mul": operator.mul, "floordiv": lambda a, b: b and a // b, "floormod": lambda a, b: b and a % b, "min": min,
    "max": max, "lt": operator.lt, "eq": operator.eq, "ne": operator.ne, "not": operator.not_,
    "and": lambda a, b: a and b, "or": lambda a, b: a or b, "if_then_else": lambda c, a, b: a if c else b,
    "bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor, "cast": lambda a: a,
}  # fmt: skip
seeds = pytest.mark.parametrize("seed", range(3))


def random_index(draw, depth, is_affine=False):
    """Valid both as TVMScript and as Python."""
    if depth == 0:
        return draw.choice(["i", "j", "k", "i", "j", str(draw.randint(-5, 9))])
    a, b = (random_index(draw, draw.randrange(depth), is_affine) for _ in range(2))
    c, d = (draw.choice([1, 2, 2, 3, 4, 4, 6, 8, 12, -1, -2, -3]) for _ in range(2))
    forms = [f"{a} + {b}", f"{a} - {b}", f"{a} * {c} + {b}", f"{a} // {c}", f"{a} % {c}", f"-{a}"] * 2
    forms += [f"({a} * {c * d} + {b}) // {c}", f"({a} * {c} + {b}) % {c * d}", f"min({a}, {b})", f"max({a}, {b})"]
    forms += [f"{a} // {c} * {c * d} + {a} % {c} * {d}", f"{a} // {c} % {d} * {c} + {a} % {c}", f"{a} >> 1", f"~{a}"]
    if not is_affine:
        forms += [f"{a} * {b}", f"{a} & {b}", f"{a} ^ {b}", f"{a} | {b}", f"{a} << 2", f"{a} // (k + 1)"]
        forms += [f"{a} % (j + 1)", f"{a} % (-1 - j)", f"abs({a})", f"{a} if {random_test(draw, depth - 1)} else {b}"]
    return f"({draw.choice(forms)})"


def random_test(draw, depth):
    a, b = (random_index(draw, depth, is_affine=True) for _ in range(2))
    test = f"{a} {draw.choice(['<', '<=', '>', '>=', '==', '!='])} {b}"
    return draw.choice([test, test, f"not {test}", f"{test} and i > 0", f"({test} or j == 1)"])


def evaluate(expr, point):
    if isinstance(expr, Var | Const):
        return point[expr.name] if isinstance(expr, Var) else expr.value
    args = [evaluate(arg, point) for arg in expr.args]
    if isinstance(expr, Affine):
        return sum(map(operator.mul, args, expr.coefficients)) + expr.offset
    return OPERATIONS[expr.op](*args)


def random_space(draw):
    extents = [draw.randint(1, 5) for _ in range(3)]
    points = [dict(zip("ijk", point, strict=True)) for point in itertools.product(*map(range, extents))]
    return f"for i, j, k in T.grid{tuple(extents)}:", points


@seeds
def test_simplified_indices_keep_their_values_and_bounds(seed):
    draw = random.Random(seed)
    for _ in range(150):
        (loops, points), text = random_space(draw), random_index(draw, 5)
        function = read("A: int64[]", f"{loops}\n    A[()] = {text}")
        (store,) = (stmt for stmt in walk(function.body) if isinstance(stmt, Store))
        code = compile(text, "index", "eval")
        for point in points:
            assert evaluate(store.value, point) == eval(code, dict(point)), (text, point)
        for node, point in itertools.product(nodes(store.value), points[:: len(points) // 8 + 1]):
            assert node.low <= evaluate(node, point) <= node.high, (text, node)


@seeds
def test_an_affine_access_is_refused_exactly_when_it_leaves_its_buffer(seed):
    draw, refused = random.Random(seed), 0
    for _ in range(80):
        (loops, points), index, test = random_space(draw), random_index(draw, 3, is_affine=True), random_test(draw, 1)
        reached = [eval(index, dict(point)) for point in points if eval(test, dict(point))] or [0]
        low, high = min(reached) + (draw.random() < 0.2), max(reached) - (draw.random() < 0.2)
        text = source(f"A: int32[{max(high - low + 1, 0)}]", f"{loops}\n    if {test}:\n        A[{index} - {low}] = 1")
        if any(eval(test, dict(point)) for point in points) and (low, high) != (min(reached), max(reached)):
            with pytest.raises(RefusalError, match="out of bounds"):
                parse(text)
            refused += 1
        else:
            assert not calls(only(text), "checked_index"), text
    assert refused > 5


DTYPES = ["bool", "int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "bfloat16", "float32", "float64"]


def random_value(draw, depth):
    dtype = draw.choice(DTYPES)
    if depth == 0:
        leaves = [f"{dtype}_in[i]"] * 6 + ["i", "j + n", "3", "-2", "0.1", "True", f"T.{dtype}(1)", "T.int64(7)"]
        return f"({draw.choice([*leaves, f'T.min_value({dtype!r})', 'T.float32(-0.0)', 'math.inf'])})"
    a, b, c = (random_value(draw, draw.randrange(depth)) for _ in range(3))
    infix = draw.choice("+ + - - * * / // % < <= > == != & | ^ << >> and or".split())  # noqa: SIM905
    unary = draw.choice(["-", "~", "not ", "T.abs", "T.exp", "T.floor", "T.isnan", "T.popcount"])
    binary = draw.choice(["T.max", "T.min", "T.pow", "T.truncdiv", "T.truncmod", "T.ceildiv"])
    forms = [f"{a} {infix} {b}"] * 5 + [f"{unary}{a}", f"{binary}({a}, {b})", f"T.Cast({dtype!r}, {a})"]
    forms += [
        f"T.Select({a}, {b}, {c})",
        f"T.if_then_else({a}, {b}, {c})",
        f"{dtype}_in[{a}]",
        f"{dtype}_in[{a} + {b}]",
    ]
    return f"({draw.choice([*forms, f'T.reinterpret({dtype!r}, {a})'])})"


@seeds
def test_printed_expressions_of_any_type_read_back_the_same(seed):
    draw, accepted = random.Random(seed), 0
    params = ", ".join(f"{dtype}_in: {dtype}[n]" for dtype in DTYPES)
    for _ in range(250):
        text = source(params, f"for i, j in T.grid(n, 4):\n    {draw.choice(DTYPES)}_in[i] = {random_value(draw, 4)}")
        try:
            function = only(text)
        except RefusalError:
            continue
        assert key(print_function(function)) == workload_key(function), text.splitlines()[-1]
        accepted += isinstance(function.body, For)
    assert accepted > 80


def samples():
    """The examples, and every function that the tests of the language spell out."""
    texts = [path.read_text() for path in sorted((ROOT / "examples/modules").glob("*.py")) if "sched" not in path.name]
    for name in ("test_language.py", "test_handwritten.py"):
        for node in ast.walk(ast.parse(Path(__file__).with_name(name).read_text())):
            is_read = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "read"
            if is_read and all(isinstance(arg, ast.Constant) for arg in node.args):
                texts.append(source(*(arg.value for arg in node.args)))
    return texts


ODD_WORDS = [
    "0", "-1", "None", "1.5", "1e999", "()", "[]", "{}", '""', '"n"', "T", "True", "(1, 2)", "10**30", "1 << 62", "...",
    "b'x'", "1j", "(lambda: 0)", "T.int64()", "T.handle", "[[0]]", "T.sblock('x')", "T.cuda.cta_sync()", "*[1]",
]  # fmt: skip


def keys(module):
    return [workload_key(function) for function in module.functions.values()]


def mutate(draw, text, pool):
    tokens = re.findall(r'T\.[\w.]+|"[^"\n]*"|\w+|\s+|.', text)
    words = [at for at, token in enumerate(tokens) if re.match(r'[\w"]', token)]
    lines, at, line = text.splitlines(True), draw.choice(words), draw.randrange(text.count("\n"))
    match draw.randrange(8):
        case 0:
            return "".join(lines[:line] + lines[line + 1 :])
        case 1:
            indent = re.match(" *", lines[line])[0]
            return "".join(
                [*lines[:line], indent + draw.choice(draw.choice(pool).splitlines()).strip(), "\n", *lines[line:]]
            )
        case 2:
            tokens[draw.randrange(len(tokens))] = draw.choice("()[]:,=+-*/%@\"'\\\t\0é")
        case 3 | 4:
            tokens[at] = draw.choice(ODD_WORDS)
        case 5:
            tokens[at] = draw.choice(re.findall(r"T\.[\w.]+", draw.choice(pool)))
        case _:
            tokens[at] = tokens[draw.choice(words)]
    return "".join(tokens)


@seeds
def test_mutated_text_is_read_or_refused_and_what_is_read_prints(seed):
    draw, pool, accepted = random.Random(seed), samples(), 0
    for _ in range(1000):
        text = mutate(draw, draw.choice(pool), pool)
        try:
            module = parse(text)
        except RefusalError:
            continue
        again = parse(print_module(module))
        assert keys(again) == keys(module), text
        accepted += 1
    assert accepted > 50
