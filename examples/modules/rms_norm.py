# RMS normalisation of any number of rows. Tune it for the sizes that matter: --shape tokens=1,512
from typing import TypeVar

from tvm.script import tirx as T

tokens = TypeVar("tokens")


@T.prim_func(s_tir=True)
def rms_norm(
    x: T.Buffer((tokens, 1024), "float32"),
    scale: T.Buffer((1024,), "float32"),
    y: T.Buffer((tokens, 1024), "float32"),
):
    squares = T.sblock_alloc_buffer((tokens,), "float32")
    for i, j in T.grid(tokens, 1024):
        with T.sblock("squares"):
            row, column = T.axis.remap("SR", [i, j])
            with T.init():
                squares[row] = T.float32(0)
            squares[row] = squares[row] + x[row, column] * x[row, column]
    for i, j in T.grid(tokens, 1024):
        with T.sblock("y"):
            row, column = T.axis.remap("SS", [i, j])
            y[row, column] = x[row, column] * T.rsqrt(squares[row] / T.float32(1024) + T.float32(1e-6)) * scale[column]
