"""A hand-written row sum that times its two phases in each warp."""

from enum import Enum

from tvm.script import tirx as T

ROWS, COLUMNS, WARPS = 8, 4096, 4
THREADS, STREAMS = 32 * WARPS, ROWS * WARPS


class Phase(Enum):
    Load = 0
    Combine = 1


@T.prim_func
def main(
    x: T.Buffer((ROWS, COLUMNS), "float32"),
    y: T.Buffer((ROWS,), "float32"),
    trace: T.Buffer((1 + 5 * STREAMS,), "uint64"),
):
    T.device_entry()
    row = T.cta_id([ROWS])
    tx = T.thread_id([THREADS])
    partial = T.alloc_shared((THREADS,), "float32")
    tag = T.alloc_local((1,), "uint64")
    cursor = T.alloc_local((1,), "uint32")
    T.cuda.timer_init(trace.data, tag.data, cursor.data, WARPS, tx // 32)

    T.cuda.timer_start(Phase.Load, trace.data, tag.data, cursor.data, STREAMS, tx % 32 == 0)
    total = T.float32(0)
    for k in range(COLUMNS // THREADS):
        total += x[row, k * THREADS + tx]
    partial[tx] = total
    T.cuda.timer_end(Phase.Load, trace.data, tag.data, cursor.data, STREAMS, tx % 32 == 0)

    T.cuda.timer_start(Phase.Combine, trace.data, tag.data, cursor.data, STREAMS, tx % 32 == 0)
    T.cuda.cta_sync()
    if tx == 0:
        for other in range(1, THREADS):
            total += partial[other]
        y[row] = total
    T.cuda.timer_end(Phase.Combine, trace.data, tag.data, cursor.data, STREAMS, tx % 32 == 0)
    T.cuda.timer_finalize(trace.data, tag.data, cursor.data, STREAMS, tx % 32 == 0)
