"""Traces as Python lines and as TVM's JSON."""

import json
import random
import re

import pytest

from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir.key import workload_key
from loomtune.compiler.schedule import apply_to_module, apply_trace
from loomtune.compiler.script import parse, print_function
from support.outline import EXAMPLE, PAGE, functions_of
from support.schedules import block, program, scheduled
from support.scripts import only, source

SUM = block("s", "i=6 k=24R", "S[i] += A[i, k]", init="S[i] = 0")
FUNCTION = program("A: float32[6, 24], S: float32[6]", SUM)
LINES = """\
b0 = sch.get_sblock("s")
l1, l2 = sch.get_loops(b0)
v3, v4 = sch.sample_perfect_tile(l2, 2, decision=[6, 4])
l5, l6 = sch.split(l2, [v3, v4])
b7 = sch.rfactor(l6, 0)
sch.bind(l1, "threadIdx.x")
"""
JSON = [
    [
        ["GetSBlock", [], ["s", "main"], ["b0"]],
        ["GetLoops", ["b0"], [], ["l1", "l2"]],
        ["SamplePerfectTile", ["l2"], [2, 16], ["v3", "v4"]],
        ["Split", ["l2", "v3", "v4"], [True, False], ["l5", "l6"]],
        ["RFactor", ["l6"], [0], ["b7"]],
        ["Bind", ["l1"], ["threadIdx.x"], []],
    ],
    [[2, [6, 4]]],
]
BY_HAND = """
import tvm
sch = tvm.tir.Schedule(Module, debug_mask="all")
loops = [loop for loop in sch.get_loops(sch.get_block("s"))]
for n, loop in enumerate(reversed(loops)):
    pass
*_, inner = sch.split(loops[len(loops) - 1], factors=[None] + [T.int64(2) * 2] * 1)
sch.rfactor(loop=inner, factor_axis=0)
for loop, axis in zip(loops, ["threadIdx.x"]):
    sch.bind(loop, thread_axis=axis)
sch.remove_rv(inner)
print(sch.mod.script())
"""
SHUFFLE = """k = sch.fuse(*sch.get_loops(sch.cache_read("s", 0, "local")))
for _ in range(200):
    a, b = sch.split(k, [None, 7]); sch.reorder(b, a); k = sch.fuse(b, a)
"""
SPELLINGS = {
    "json": json.dumps(JSON),
    "old json": json.dumps(JSON).replace("GetSBlock", "GetBlock").replace("[true, false]", "[1]"),
    "saved json": "\ufeff" + json.dumps(JSON, indent=2).replace("\n", "\r\n"),
    "function": "def apply_trace(sch: tir.Schedule) -> None:\n" + "".join(f"  {line}\n" for line in LINES.splitlines()),
    "pasted": ("\ufeff" + "".join(f"\t{line}\r\n" for line in LINES.splitlines())).encode(),
    "by hand": BY_HAND,
}  # fmt: skip


def test_both_forms_are_written_as_tvm_writes_them():
    trace = scheduled(FUNCTION, LINES).trace
    assert trace.as_python() == LINES and trace.as_json() == JSON


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    assert workload_key(apply_trace(FUNCTION, SPELLINGS[name]).function) == workload_key(
        apply_trace(FUNCTION, LINES).function
    )


def test_an_index_map_as_metaschedule_prints_it():
    trace = """
        copy = sch.cache_read("s", 0, "global")
        v = sch.sample_categorical([2, 4], [0.5, 0.5], decision=1)
        sch.transform_layout(block=copy, buffer=("write", 0), index_map=tvm.tirx.IndexMap.from_func(
            lambda i, k: (T.Cast("int64", k) // (v * 2), i, k % (v * T.int64(2)),), inverse_index_map=lambda *x: x))
        """
    assert [extent.low for extent in scheduled(FUNCTION, trace).function.temporaries[0].shape] == [3, 6, 8]


def test_samples_follow_the_seed_and_a_replay_draws_nothing():
    text = "sch.sample_perfect_tile(sch.get_loops('s')[1], 3, 2)"
    drawn = {apply_trace(FUNCTION, text, seed).trace.as_python() for seed in range(20)}
    assert len(drawn) > 3 and all(re.search(r"decision=\[\d+, \d+, [12]\]", each) for each in drawn)
    assert {apply_trace(FUNCTION, each, 99).trace.as_python() for each in drawn} == drawn
    assert (
        apply_trace(FUNCTION, f"sch.seed(7); {text}").trace.as_json() == apply_trace(FUNCTION, text, 7).trace.as_json()
    )
    assert apply_trace(FUNCTION, LINES, decide=lambda legal, written: legal[0]).trace.as_json()[1] == [[2, [24, 1]]]


def test_a_trace_picks_among_functions():
    text = source("A: float32[6, 24], S: float32[6]", SUM)
    module = parse(text.replace("main", "f") + text.replace("main", "g"))
    for trace in ("sch.work_on('g')\n" + LINES, LINES.replace('"s"', '"s", func_name="g"')):
        functions = apply_to_module(module, trace).functions
        assert functions["f"] is module.functions["f"] and functions["g"].temporaries
    with pytest.raises(RefusalError, match="say which function"):
        apply_to_module(module, LINES)


@pytest.mark.parametrize(
    ("text", "reason", "line"),
    [
        (LINES + "sch.explode(l1)", "no primitive named 'explode'", 7),
        (LINES + "sch.split(b0, [2])", "loop must be a loop, not a block", 7),
        (LINES + "sch.unroll(l99)", "l99 is not defined", 7),
        (LINES + "sch.unroll()", "missing a required argument", 7),
        (LINES.replace("l1, l2 =", "l1, l2, l3 ="), "3 names for 2 results", 2),
        ("__import__('os').system('true')", "may use only primitives", 1),
        ("while True: pass", "holds only calls", 1),
        ("x = [1]\n" + "x = x + x\n" * 40, "over the limit", 19),
        ("x = range(10 * 1000 * 1000)", "over the limit", 1),
        ("for n in range(30000): sch.enter_postproc()", "over the limit of 20,000", 1),
        ("for n in range(5000): sch.cache_read('s', 0, 'local')", "number of blocks", 1),
        (SHUFFLE, "operations in a scheduled index", 3),
        (json.dumps(JSON)[:-2], "not valid JSON", 1),
        (json.dumps(JSON).replace('["l6"]', '["l9"]'), "instruction 4: 'l9' is not the result", None),
        (json.dumps(JSON).replace("RFactor", "Factor"), "no primitive of kind", None),
        ("[" * 5000, "nested too deeply", None),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_bad_traces(text, reason, line):
    with pytest.raises(RefusalError) as caught:
        apply_trace(FUNCTION, text)
    assert reason in caught.value.reason and caught.value.line == line


ODD = ["0", "-1", "1", "3", "65", "1.5", "[]", "[0]", "[[1]]", '""', '"root"', '"local"', "{}", "1e999"]
ODD += [str(2**63), str(-(2**40))]
ODD_PYTHON = [*ODD, "None", "True", "()", "(lambda: 0)", "(lambda *i: i)", "(lambda i, j: i * j)", "*[1]", "(1, 2)"]


def mutate(draw, text, pool, odd):
    tokens, lines = re.findall(r'"[^"\n]*"|\w+|\s+|.', text), text.splitlines(True)
    words = [at for at, token in enumerate(tokens) if re.match(r'[\w"]', token)]
    match draw.randrange(8):
        case 0:
            lines.insert(draw.randrange(len(lines) + 1), draw.choice(draw.choice(pool).splitlines(True)))
            return "".join(lines)
        case 1:
            tokens[draw.randrange(len(tokens))] = draw.choice("()[]:,=+-*/%\"'\\\0é")
        case 2 | 3:
            tokens[draw.choice(words)] = draw.choice(re.findall(r'"\w*"|\w+', draw.choice(pool)))
        case 4:
            tokens[draw.choice(words)] = tokens[draw.choice(words)]
        case _:
            tokens[draw.choice(words[len(words) // 2 :])] = draw.choice(odd)
    return "".join(tokens)


@pytest.mark.parametrize("form", ["python", "json"])
def test_a_mutated_trace_is_refused_or_gives_a_function_that_prints_and_replays(form):
    draw, page, accepted = random.Random(0), PAGE.read_text(), 0
    functions = functions_of(page)
    cases = [(FUNCTION, LINES), *((functions[name], trace) for trace, name, _ in EXAMPLE.findall(page))]
    if form == "json":
        cases = [(function, json.dumps(apply_trace(function, text).trace.as_json())) for function, text in cases]
    pool, odd = [text for _, text in cases], [*ODD, "null", "true"] if form == "json" else ODD_PYTHON
    for _ in range(2500):
        function, text = draw.choice(cases)
        text = mutate(draw, text, pool, odd)
        try:
            sch = apply_trace(function, text)
        except RefusalError:
            continue
        only(print_function(sch.function))
        for again in (sch.trace.as_python(), json.dumps(sch.trace.as_json())):
            assert workload_key(apply_trace(function, again).function) == workload_key(sch.function), text
        accepted += 1
    assert accepted > 100
