"""Loops without blocks: random ones keep their meaning or stay as they are, and common ones reach the rules."""

import random
import textwrap

import pytest

from loomtune.compiler.errors import RefusalError
from loomtune.compiler.lower import lower
from loomtune.compiler.schedule import Schedule
from loomtune.compiler.target import CPU, CUDA
from loomtune.tuner.rules import default_schedule, search_space
from loomtune.tuner.rules.stages import stages_of
from support.schedules import inputs_of, require_same_meaning
from support.scripts import read

PARAMS = "X: float32[5, 5], Y: float32[5, 5], S: float32[5], at: int32[5]"
WRITTEN = {
    "product": """
        for i, j in T.grid(5, 5):
            Y[i, j] = 0.0
            for k in range(5):
                Y[i, j] += X[i, k] * X[k, j]
    """,
    "softmax": """
        for i in range(5):
            top = T.min_value("float32")
            total = T.float32(0)
            for k in range(5):
                top = T.max(top, X[i, k])
            for k in range(5):
                term = T.exp(X[i, k] - top)
                total += term
            for k in range(5):
                Y[i, k] = T.exp(X[i, k] - top) / total
    """,
    "argmax": """
        for i in range(5):
            S[i] = T.min_value("float32")
            at[i] = -1
            for k in range(5):
                if X[i, k] > S[i]:
                    S[i] = X[i, k]
                    at[i] = k
    """,
    "whole sum": """
        total = T.float32(0)
        for i, k in T.grid(5, 5):
            total += X[i, k]
        S[0] = total
    """,
}


@pytest.mark.parametrize("name", WRITTEN)
def test_common_loops_become_stages_that_start_afresh(name):
    function = read(PARAMS, WRITTEN[name])
    sch = default_schedule(function, CUDA)
    require_same_meaning(function, sch, inputs_of(function))
    (sch := Schedule(function)).separate_loops()
    reductions = [stage for stage in stages_of(sch.function) if stage.is_reduction]
    assert reductions and all(stage.block.init for stage in reductions)
    for target in (CPU, CUDA):
        space = search_space(function, target)
        assert space.parts[0][0].rule not in ("as written", "plain")
        require_same_meaning(function, space.schedule([part[0] for part in space.parts]), inputs_of(function))


SCATTER = """
    with T.sblock("scatter"):
        for v in T.parallel(25):
            Y[v // 5, v % 5] = X[v // 5, v % 5]
        for i in range(5):
            for j in range(5):
                Y[at[i], j] = Y[at[i], j] * 2.0 + S[j]
"""


def test_a_scatters_copy_is_a_stage_and_its_columns_get_a_thread_each():
    function = read(PARAMS, SCATTER)
    space = search_space(function, CUDA)
    sch = space.schedule([option for option, *_ in space.parts])
    assert space.parts[0][0].rule == "flat"
    assert lower(sch.function, CUDA).kernels[1].thread.high > 0
    require_same_meaning(function, sch, inputs_of(function, at=[3, 1, 3, 0, 3]))


def random_body(draw, loops=(), scalars=()):
    def index():
        return draw.choice([*loops * 6, *(f"4 - {var}" for var in loops), *(f"({var} + 1) % 5" for var in loops), "0"])

    def element():
        own = ", ".join([*loops, "0", "0"][:2])
        return draw.choice([f"Y[{own}]", f"Y[{index()}, {index()}]", f"S[{index()}]", *scalars * 2])

    def value():
        return draw.choice([f"X[{index()}, {index()}]"] * 2 + ["T.float32(1)", element()])

    lines = []
    for _ in range(draw.choice([1, 1, 2, 2, 3]) if loops else 2):
        kind = draw.random() if loops else draw.choice([0, 0, 0, 0.5])
        if kind < 0.35 and len(loops) < 3:
            var = "ijk"[len(loops)]
            inner = random_body(draw, (*loops, var), scalars)
            lines += [f"for {var} in range({draw.choice([1, 4, 5])}):", textwrap.indent(inner, "    ")]
        elif kind < 0.55:
            lines.append(f"{(name := f't{draw.randrange(10**6)}')} = {value()}")
            scalars = (*scalars, name)
        else:
            target = element()
            update = f"{target} = {draw.choice([value(), f'{target} + {value()}', f'T.max({target}, {value()})'])}"
            lines.append(update if kind < 0.9 else f"if {value()} > 0:\n    {update}")
    return "\n".join(lines)


def test_random_loops_keep_their_meaning(seeds=range(150)):
    accepted = 0
    for seed in seeds:
        body = random_body(random.Random(seed))
        function = read(PARAMS, body if seed % 3 else f'with T.sblock("all"):\n{textwrap.indent(body, "    ")}')
        try:
            (sch := Schedule(function)).separate_loops()
        except RefusalError:
            continue
        accepted += 1
        require_same_meaning(function, sch, inputs_of(function), seed=seed)
    assert len(seeds) / 10 < accepted < len(seeds) * 4 / 5


def test_unbound_random_loops_share_threads_only_where_that_is_safe(seeds=range(150)):
    spread = 0
    for seed in seeds:
        body = textwrap.indent(random_body(random.Random(seed), ("i", "j")), "    ")
        function = read(PARAMS, f"for i, j in T.grid(5, 4):\n{body}")
        spread += lower(function, CUDA).kernels[0].thread.high > 0
        require_same_meaning(function, Schedule(function), inputs_of(function), seed=seed)
    assert len(seeds) / 20 < spread < len(seeds) * 4 / 5
