# The sum of each row of a matrix. row_sum_schedule.py is a schedule for it.
from tvm.script import tirx as T


@T.prim_func(s_tir=True)
def row_sum(x: T.Buffer((256, 1024), "float32"), sums: T.Buffer((256,), "float32")):
    for i, j in T.grid(256, 1024):
        with T.sblock("sums"):
            row, column = T.axis.remap("SR", [i, j])
            with T.init():
                sums[row] = T.float32(0)
            sums[row] = sums[row] + x[row, column]
