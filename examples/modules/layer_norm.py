# Layer normalisation: the mean, then the variance about it, then a scale and a shift.
from tvm.script import tirx as T


@T.prim_func(s_tir=True)
def layer_norm(
    x: T.Buffer((1024, 768), "float32"),
    scale: T.Buffer((768,), "float32"),
    shift: T.Buffer((768,), "float32"),
    y: T.Buffer((1024, 768), "float32"),
):
    total = T.sblock_alloc_buffer((1024,), "float32")
    centred = T.sblock_alloc_buffer((1024, 768), "float32")
    squares = T.sblock_alloc_buffer((1024,), "float32")
    for i, j in T.grid(1024, 768):
        with T.sblock("total"):
            row, column = T.axis.remap("SR", [i, j])
            with T.init():
                total[row] = T.float32(0)
            total[row] = total[row] + x[row, column]
    for i, j in T.grid(1024, 768):
        with T.sblock("centred"):
            row, column = T.axis.remap("SS", [i, j])
            centred[row, column] = x[row, column] - total[row] / T.float32(768)
    for i, j in T.grid(1024, 768):
        with T.sblock("squares"):
            row, column = T.axis.remap("SR", [i, j])
            with T.init():
                squares[row] = T.float32(0)
            squares[row] = squares[row] + centred[row, column] * centred[row, column]
    for i, j in T.grid(1024, 768):
        with T.sblock("y"):
            row, column = T.axis.remap("SS", [i, j])
            y[row, column] = (
                centred[row, column] * T.rsqrt(squares[row] / T.float32(768) + T.float32(1e-5)) * scale[column]
                + shift[column]
            )
