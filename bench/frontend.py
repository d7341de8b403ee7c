"""Times parsing, printing and keying as modules grow, and `loomtune apply` as a whole process.

python bench/frontend.py [--functions 1 500 5000] [--repeats 3]
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from loomtune.compiler.ir.key import workload_key
from loomtune.compiler.script import parse, print_module

# A product, a bias and a ReLU, as verbose as TVM prints them for a Relax model.
FUNCTION = """
    @T.prim_func(private=True, s_tir=True)
    def dense{number}(x: T.Buffer(({m}, {k}), "float32"), weight: T.Buffer(({k}, {n}), "float32"), \
bias: T.Buffer(({n},), "float32"), relu_intermediate: T.Buffer(({m}, {n}), "float32")):
        T.func_attr({{"tirx.noalias": True}})
        # with T.sblock("root"):
        matmul_intermediate = T.sblock_alloc_buffer(({m}, {n}))
        T_add_intermediate = T.sblock_alloc_buffer(({m}, {n}))
        for i0, i1, k in T.grid({m}, {n}, {k}):
            with T.sblock("matmul"):
                v_i0, v_i1, v_k = T.axis.remap("SSR", [i0, i1, k])
                T.reads(x[v_i0, v_k], weight[v_k, v_i1])
                T.writes(matmul_intermediate[v_i0, v_i1])
                with T.init():
                    matmul_intermediate[v_i0, v_i1] = T.float32(0.0)
                matmul_intermediate[v_i0, v_i1] = matmul_intermediate[v_i0, v_i1] + x[v_i0, v_k] * weight[v_k, v_i1]
        for ax0, ax1 in T.grid({m}, {n}):
            with T.sblock("T_add"):
                v_ax0, v_ax1 = T.axis.remap("SS", [ax0, ax1])
                T.reads(matmul_intermediate[v_ax0, v_ax1], bias[v_ax1])
                T.writes(T_add_intermediate[v_ax0, v_ax1])
                T_add_intermediate[v_ax0, v_ax1] = matmul_intermediate[v_ax0, v_ax1] + bias[v_ax1]
        for i0, i1 in T.grid({m}, {n}):
            with T.sblock("relu"):
                v_i0, v_i1 = T.axis.remap("SS", [i0, i1])
                T.reads(T_add_intermediate[v_i0, v_i1])
                T.writes(relu_intermediate[v_i0, v_i1])
                relu_intermediate[v_i0, v_i1] = T.max(T_add_intermediate[v_i0, v_i1], T.float32(0.0))
"""


def module_text(functions: int) -> str:
    sizes = "T.int64({})".format
    parts = (FUNCTION.format(number=n, m=sizes(n + 1), n=sizes(n % 97 + 8), k=sizes(64)) for n in range(functions))
    return "@I.ir_module\nclass Module:" + "".join(parts)


def fastest(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def report(functions: int, repeats: int) -> None:
    text = module_text(functions)
    module = parse(text)
    stages: list[Callable[[], object]] = [
        lambda: parse(text),
        lambda: print_module(module),
        lambda: [workload_key(function) for function in module.functions.values()],
    ]
    times = "".join(f"{fastest(stage, repeats) * 1e3:12.1f}" for stage in stages)
    print(f"{functions:9}{len(text) / 1e3:10.0f}{times}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--functions", type=int, nargs="+", default=[1, 500, 5000])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("functions        kB    parse ms    print ms      key ms")
    for functions in options.functions:
        report(functions, options.repeats)
    if command := shutil.which("loomtune"):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "module.py")).write_text(module_text(1))
            apply = partial(subprocess.run, [command, "apply", path], check=True, capture_output=True)
            print(f"loomtune apply, one function, whole process: {fastest(apply, options.repeats * 3) * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
