# Softmax over each row of a matrix, in the four plain steps of its definition.
from tvm.script import tirx as T


@T.prim_func(s_tir=True)
def softmax(logits: T.Buffer((512, 2048), "float32"), probabilities: T.Buffer((512, 2048), "float32")):
    largest = T.sblock_alloc_buffer((512,), "float32")
    weights = T.sblock_alloc_buffer((512, 2048), "float32")
    total = T.sblock_alloc_buffer((512,), "float32")
    for i, j in T.grid(512, 2048):
        with T.sblock("largest"):
            row, column = T.axis.remap("SR", [i, j])
            with T.init():
                largest[row] = T.min_value("float32")
            largest[row] = T.max(largest[row], logits[row, column])
    for i, j in T.grid(512, 2048):
        with T.sblock("weights"):
            row, column = T.axis.remap("SS", [i, j])
            weights[row, column] = T.exp(logits[row, column] - largest[row])
    for i, j in T.grid(512, 2048):
        with T.sblock("total"):
            row, column = T.axis.remap("SR", [i, j])
            with T.init():
                total[row] = T.float32(0)
            total[row] = total[row] + weights[row, column]
    for i, j in T.grid(512, 2048):
        with T.sblock("probabilities"):
            row, column = T.axis.remap("SS", [i, j])
            probabilities[row, column] = weights[row, column] / total[row]
