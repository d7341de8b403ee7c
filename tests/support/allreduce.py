"""Reductions whose loops are already bound to threads."""

import numpy as np

from loomtune.compiler.script import parse, select_function

_TEXT = """
@T.prim_func(s_tir=True)
def main(x: T.Buffer(({rows}, {columns}), "float32"), y: T.Buffer(({rows},), "float32")):
    for b in T.thread_binding(2, thread="blockIdx.x"):
        for r in range({repeats}):
            for g in T.thread_binding({groups}, thread="threadIdx.y"):
                for c in T.thread_binding({cluster}, thread="cluster"):
                    for t in T.thread_binding({threads}, thread="threadIdx.x"):
                        with T.sblock("y"):
                            i = T.axis.spatial({rows}, (b * {repeats} + r) * {groups} + g)
                            k = T.axis.reduce({columns}, c * {threads} + t)
                            with T.init():
                                y[i] = T.min_value("float32")
                            y[i] = T.max(y[i], x[i, k])
"""


def row_maximum(threads, groups=1, repeats=1, cluster=1):
    """The function, its arrays and the right result. All values are negative, so that a stray zero shows."""
    rows, columns = 2 * repeats * groups, cluster * threads
    text = _TEXT.format(rows=rows, columns=columns, threads=threads, groups=groups, repeats=repeats, cluster=cluster)
    if cluster == 1:
        text = text.replace('T.thread_binding(1, thread="cluster")', "range(1)")
    x = -1 - np.random.default_rng(0).random((rows, columns), "float32")
    return select_function(parse(text), None), [x, np.zeros(rows, "float32")], x.max(axis=1)
