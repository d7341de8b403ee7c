"""How fast the emulator runs three kinds of kernel, each at two sizes. Usage: python bench/emulator.py"""

from __future__ import annotations

import time

import numpy as np

from loomtune.compiler.emulator import emulate
from loomtune.compiler.lower import lower
from loomtune.compiler.script import parse, select_function
from loomtune.compiler.target import CUDA

_KERNEL = """
@T.prim_func
def main(x: T.Buffer(({blocks}, 128), "float32"), y: T.Buffer(({blocks}, 128), "float32")):
    T.device_entry()
    b = T.cta_id([{blocks}])
    t = T.thread_id([128])
    tile = T.alloc_shared((128,), "float32")
    total = x[b, t]
    for k in range({steps}):
        {step}
    y[b, t] = total
"""
# What one step does, and how many each thread takes.
_KINDS = {
    "one element a thread": ("total += 1.0", 1),
    "multiply-adds": ("total += x[b, k] * x[b, t]", 128),
    "exchanges through shared memory": (
        "tile[t] = total; T.cuda.cta_sync(); total = tile[127 - t]; T.cuda.cta_sync()",
        8,
    ),
}


def main() -> None:
    for kind, (step, steps) in _KINDS.items():
        for blocks in (32, 512):
            program = lower(select_function(parse(_KERNEL.format(blocks=blocks, steps=steps, step=step)), None), CUDA)
            start = time.process_time()
            emulate(program, list(np.ones((2, blocks, 128), np.float32)))
            seconds, count = time.process_time() - start, blocks * 128 * steps
            print(f"{kind}, {blocks * 128} threads: {seconds:.3f} s, {seconds / count * 1e6:.2f} us a step")


if __name__ == "__main__":
    main()
