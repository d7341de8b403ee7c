# relu(x @ weight.T + bias) on half-precision operands, summed in float32: a matmul with an epilogue.
from tvm.script import tirx as T


@T.prim_func(s_tir=True)
def linear_relu(
    x: T.Buffer((256, 512), "float16"),
    weight: T.Buffer((1024, 512), "float16"),
    bias: T.Buffer((1024,), "float16"),
    y: T.Buffer((256, 1024), "float16"),
):
    product = T.sblock_alloc_buffer((256, 1024), "float32")
    for i, j, k in T.grid(256, 1024, 512):
        with T.sblock("product"):
            row, column, depth = T.axis.remap("SSR", [i, j, k])
            with T.init():
                product[row, column] = T.float32(0)
            product[row, column] = product[row, column] + T.Cast("float32", x[row, depth]) * T.Cast(
                "float32", weight[column, depth]
            )
    for i, j in T.grid(256, 1024):
        with T.sblock("y"):
            row, column = T.axis.remap("SS", [i, j])
            y[row, column] = T.Cast(
                "float16", T.max(product[row, column] + T.Cast("float32", bias[column]), T.float32(0))
            )
