"""Each primitive on awkward cases, and each of its refusals. The plain cases are in docs/primitives.md."""

import pytest

from loomtune.compiler.errors import RefusalError
from loomtune.compiler.schedule import Schedule
from support.schedules import block, program, refused, scheduled

GRID = "A: float32[5, 7], B: float32[5, 7]"
DOUBLE = block("p", "i=5 j=7", "P[i, j] = A[i, j] * 2")
FUNCTIONS = {
    "chain": program(GRID, DOUBLE, block("c", "i=5 j=7", "B[i, j] = P[i, j] + j"), P=(5, 7)),
    "flip": program(GRID, DOUBLE, block("c", "i=5 j=7", "B[i, j] = P[4 - i, 6 - j]"), P=(5, 7)),
    "stencil": program(GRID, DOUBLE, block("c", "i=4 j=7", "B[i, j] = P[i, j] - P[i + 1, j]"), P=(5, 7)),
    "fork": program(
        f"{GRID}, C: float32[5]",
        DOUBLE,
        block("c", "i=5 j=7", "B[i, j] = P[i, j] + 1"),
        block("d", "i=5", "C[i] = P[i, 0]"),
        P=(5, 7),
    ),
    "overwritten": program(
        GRID,
        DOUBLE,
        block("w", "i=5 j=7", "A[i, j] = 9"),
        block("c", "i=5 j=7", "B[i, j] = P[i, j] + A[i, j]"),
        P=(5, 7),
    ),
    "centre": program(
        GRID,
        block("p", "i=5 j=7R", "P[i] += A[i, j]", init="P[i] = 0"),
        block("c", "i=5 j=7", "B[i, j] = A[i, j] - P[i]"),
        P=(5,),
    ),
    "relu": program(
        "A: float32[5, 7], W: float32[7, 3], B: float32[5, 3]",
        block("p", "i=5 j=3 k=7R", "P[i, j] += A[i, k] * W[k, j]", init="P[i, j] = 0"),
        block("c", "i=5 j=3", "B[i, j] = T.max(P[i, j], 0.0)"),
        P=(5, 3),
    ),
    "peak": program(GRID, block("c", "i=5 j=7R", "B[i, 0] = T.max(B[i, 0], A[i, j] - 9)", init="B[i, 0] = -99")),
    "sweep": program(GRID, block("c", "i=4 j=6", "A[i + 1, j] += A[i, j + 1]")),
    "in place": program(GRID, block("c", "i=5 j=7", "B[i, j] += A[i, j]")),
    "part": program(GRID, block("c", "i=5 j=3", "B[i, j * 2] = A[i, j]", where="i_ != j_")),
    "scatter": program(f"{GRID}, X: uint8[5]", block("c", "i=5 j=7", "B[X[i], j] = A[i, j]")),
    "triangle": program(GRID, block("c", "i=5 j=i_+1R", "B[i, 0] += A[i, j]", init="B[i, 0] = 0")),
    "pad": program(GRID, block("c", "i=5 j=7", "B[i, j] = A[i, j - 1] if 1 <= j else -1.0")),
}
LOOPS = "i, j, *k = sch.get_loops('c'); "
PRODUCER = "pi, pj, *pk = sch.get_loops('p'); "
TILES = "io, ii = sch.split(i, [None, 2]); jo, ji = sch.split(j, [None, 4]); sch.reorder(io, jo, ii, ji); "
THREADS = TILES + "sch.bind(io, 'blockIdx.x'); sch.bind(ji, 'threadIdx.x'); "

ACCEPTED = [
    ("chain", "sch.split(j, [None, 9])"),
    ("chain", "sch.split(j, [2, None, 3])"),
    ("chain", "sch.parallel(i); sch.split(sch.fuse(i, j), [None, 4])"),
    ("chain", "sch.split(j, sch.sample_partitioned_tile(j, 2, 1, 7))"),
    ("chain", "sch.loop_partition(j, [1, None, 2])"),
    ("chain", "sch.compute_at('p', sch.sample_compute_location('p'))"),
    ("chain", TILES + "sch.blockize(ii); sch.cache_read('c', 0, 'local')"),
    ("chain", "sch.blockize(['p', 'c'])"),
    ("chain", "sch.unsafe_set_dtype('p', 0, 'float64'); sch.storage_align('p', 0, 0, 8, 1)"),
    ("chain", "sch.transform_layout('p', ('write', 0), lambda i, j: (j // 4, i, j % 4))"),
    ("chain", "sch.reorder_block_iter_var('p', [1, 0]); sch.compute_at('p', i, preserve_unit_loops=True)"),
    ("chain", "sch.reindex_cache_write('c', 0, 'local', lambda i, j: (j, i))"),
    ("chain", "sch.reindex_cache_read('c', 0, 'shared', lambda i, j: (j * 5 + i,))"),
    ("chain", "sch.annotate(i, 'pragma_auto_unroll_max_step', 64); sch.unannotate(i, 'pragma_auto_unroll_max_step')"),
    ("chain", "sch.rolling_buffer('p', 0); sch.cache_index('p', 'local'); sch.set_axis_separator('p', 'P', [1])"),
    ("chain", "sch.annotate_buffer_access('c', 0, 'read', lambda i, j: (0, 0)); sch.compute_at('p', i)"),
    ("flip", "sch.reverse_compute_inline('c')"),
    ("flip", PRODUCER + "sch.reverse_compute_at('c', sch.split(pj, [None, 3])[0])"),
    ("flip", "sch.compute_at('p', sch.split(sch.fuse(i, j), [None, 4])[0])"),
    ("flip", THREADS + "sch.set_scope('p', 0, 'shared'); sch.compute_at('p', jo)"),
    ("stencil", "sch.compute_inline('p')"),
    ("stencil", PRODUCER + "sch.reverse_compute_at('c', pi)"),
    ("stencil", THREADS + "sch.compute_at('p', ji); sch.set_scope('p', 0, 'local')"),
    ("stencil", "sch.compute_at('p', j); sch.reorder(j, i)"),
    ("fork", "sch.compute_inline('p')"),
    ("fork", PRODUCER + "sch.merge(pi, i, *sch.get_loops('d'))"),
    ("fork", "sch.cache_read('c', 0, 'local', ['c']); sch.cache_write('p', 0, 'local', ['d'])"),
    ("overwritten", "sch.cache_read('p', 0, 'local')"),
    ("centre", "sch.compute_at('p', j)"),
    ("centre", "sch.compute_at('p', i); sch.bind(i, 'blockIdx.x'); sch.bind(j, 'threadIdx.x'); "
        "sch.bind(sch.get_loops('p')[-1], 'threadIdx.x'); sch.cache_under(i, 'p', 0, 'local')"),
    ("relu", "sch.fuse_reduction_epilogue('p', 'c')"),
    ("relu", "sch.pad_einsum('p', [4, 2, 8])"),
    ("relu", "sch.flatten_product('p', [4, 4, 4], [True, False], True)"),
    ("relu", PRODUCER + "o, ki = sch.split(*pk, [None, 4]); sch.reorder(o, pj, ki); sch.decompose_reduction('p', o)"),
    ("relu", PRODUCER + "sch.reorder(pj, pi); sch.pack(pj, 'p', 1); sch.write_at(pj, 'p', 0, 'local')"),
    ("peak", "sch.pad_einsum('c', [1, 4])"),
    ("peak", "sch.align('c', 0, 4); sch.vectorize(sch.split(j, [None, 4])[1])"),
    ("peak", "sch.transform_block_layout('c', lambda i, j: (j // 2, i, j % 2))"),
    ("peak", "sch.blockize(sch.split(j, [None, 4])[1])"),
    ("sweep", "sch.parallel(i); sch.vectorize(j)"),
    ("sweep", "sch.cache_inplace('c', 0, 'local')"),
    ("in place", "sch.cache_read('c', 0, 'local')"),
    ("in place", "sch.reverse(j); sch.persist(sch.fuse(i, j), 4)"),
    ("part", "sch.cache_write('c', 0, 'local')"),
    ("part", "sch.reindex('c', ('write', 0))"),
    ("scatter", "sch.reorder(j, i); sch.bind(j, 'threadIdx.x')"),
    ("triangle", "sch.bind(i, 'blockIdx.x'); sch.bind(sch.split(j, [None, 2])[1], 'threadIdx.x')"),
    ("pad", "sch.split(j, [None, 4]); sch.decompose_padding('c', i)"),
    ("pad", "sch.reindex('c', ('read', 0))"),
]  # fmt: skip

REFUSED = [
    ("chain", "sch.get_sblock('q')", "no block named 'q' (it has p, c)"),
    ("chain", "sch.split(i, [2, 2])", "may not cover"),
    ("chain", "sch.split(i, [None, 0])", "must be positive"),
    ("chain", "sch.split(i, [None, None])", "at most one"),
    ("chain", "sch.split(i, [None, 2], disable_predication=True)", "needs a guard"),
    ("chain", "sch.split(i, [None] + [1] * 70)", "at most 64 deep"),
    ("chain", "sch.bind(i, 'blockIdx.x'); sch.split(i, [None, 2])", "already bound"),
    ("chain", "sch.annotate(i, 'a', 1); sch.fuse(i, j)", "has annotations"),
    ("chain", "sch.fuse(i, j); sch.unroll(i)", "no longer exists"),
    ("chain", "p = sch.get_sblock('p'); sch.compute_inline(p); sch.get_loops(p)", "no longer exists"),
    ("chain", "sch.fuse(j, i)", "not the whole body"),
    ("chain", "sch.reorder(i, i)", "more than once"),
    ("chain", PRODUCER + "sch.reorder(i, pi)", "not in one perfect nest"),
    ("chain", PRODUCER + "sch.merge(i, pj)", "equally deep"),
    ("chain", "sch.loop_partition(i, [2, 3])", "leave nothing"),
    ("chain", "sch.add_unit_loop('root')", "root block"),
    ("chain", "sch.bind(i, 'threadIdx.w')", "not a thread axis"),
    ("chain", "sch.bind(i, 'threadIdx.x'); sch.bind(j, 'threadIdx.x')", "both bound"),
    ("chain", "sch.bind(sch.split(j, [None, 2048])[1], 'threadIdx.x')", "exceeds the device"),
    ("chain", "sch.compute_inline('c')", "output of the function"),
    ("chain", "sch.reverse_compute_inline('p')", "no block produces"),
    ("chain", "sch.compute_at('p', i, index=3)", "index must be"),
    ("chain", "sch.compute_at('p', j); sch.compute_at('p', i)", "already under"),
    ("chain", "sch.decompose_reduction('c', i)", "no initialiser"),
    ("chain", "sch.fuse_reduction_epilogue('p', 'c')", "not a known reduction"),
    ("chain", "sch.fuse_reductions('p', 'c')", "not a reduction"),
    ("chain", "sch.cache_read('c', 1, 'local')", "no read buffer 1 (0 is P)"),
    ("chain", "sch.cache_read('c', 0, 'wmma.matrix_a')", "not a storage scope"),
    ("chain", "sch.cache_inplace('c', 0, 'local')", "does not write"),
    ("chain", "sch.cache_under(i, 'p', 0, 'local')", "not under"),
    ("chain", "sch.set_scope('c', 0, 'local')", "a parameter"),
    ("chain", "sch.storage_align('p', 0, 2, 4, 0)", "no axis 2"),
    ("chain", "sch.unsafe_set_dtype('p', 0, 'float16')", "cannot hold"),
    ("chain", "sch.transform_layout('p', 'A', lambda i, j: (j, i))", "a parameter"),
    ("chain", "sch.transform_layout('p', 'P', lambda i, j: (i + j,), assume_injective_transform=True)", "two points"),
    ("chain", "sch.transform_layout('p', 'P', lambda i, j: (i - 1, j))", "negative"),
    ("chain", "sch.transform_layout('p', 'P', lambda i: (i,))", "must take 2"),
    ("chain", "sch.reindex_cache_read('c', 0, 'local', lambda i, j: (i,))", "two points"),
    ("chain", "sch.reorder_block_iter_var('c', [0, 0])", "each of the 2 axes"),
    ("chain", "sch.decompose_padding('c', i)", "must store T.if_then_else"),
    ("chain", "sch.split(j, [None, 2]); sch.pad_einsum('c', [2, 2])", "one whole loop"),
    ("chain", "sch.unannotate(i, 'a')", "no annotation"),
    ("chain", "sch.annotate(i, 'a', j)", "not a loop"),
    ("chain", "sch.sample_categorical([1, 2], [1.0])", "one probability"),
    ("chain", "sch.sample_categorical([1, 2], [1, 1], decision=2)", "a position"),
    ("chain", "sch.sample_perfect_tile(i, 2, decision=[5])", "1 factors"),
    ("chain", "sch.sample_partitioned_tile(i, 2, 1, 3)", "nothing to choose"),
    ("chain", "sch.sample_compute_location('p', decision=2)", "from -2 to 1"),
    ("chain", "sch.tensorize(j, 'wmma_sync_16x16x16_f16f16f32')", "not an instruction"),
    ("chain", "sch.tensorize(i, 'mma')", "mma"),
    ("chain", "sch.pipeline(i, 33)", "1 to 32 stages"),
    ("chain", "sch.pack(i, 'c', 0)", "not a sum of products"),
    ("flip", PRODUCER + "sch.merge(pi, i)", "before block p has finished"),
    ("flip", "sch.pad_einsum('c', [2, 2])", "reindex it first"),
    ("stencil", PRODUCER + "sch.merge(pi, i)", "has extent 5"),
    ("stencil", "sch.reverse_compute_inline('c')", "at one of its points"),
    ("stencil", "sch.reindex('c', ('read', 0))", "at one element"),
    ("stencil", PRODUCER + "sch.reverse_compute_at('c', pi); sch.bind(pi, 'blockIdx.x')", "same element of P"),
    ("stencil", PRODUCER + "sch.reverse_compute_at('c', pi); sch.persist(pi, 2)", "order matters"),
    ("fork", "sch.compute_at('p', i)", "block d reads the output"),
    ("fork", "sch.reverse_compute_inline('c')", "only block c reads"),
    ("fork", "sch.blockize(['p', 'd'])", "consecutive"),
    ("overwritten", "sch.compute_inline('p')", "may change in the meantime"),
    ("overwritten", "sch.compute_at('p', i)", "may change in the meantime"),
    ("overwritten", "sch.unsafe_hide_buffer_access('w', 'write', [0]); sch.compute_at('p', i)", "may change"),
    ("overwritten", PRODUCER + "sch.reverse_compute_at('c', pi)", "ahead of block w"),
    ("overwritten", "sch.cache_read('p', 0, 'local', ['p', 'c'])", "other contents"),
    ("centre", "sch.compute_inline('p')", "is a reduction"),
    ("centre", PRODUCER + "sch.reverse_compute_at('c', pj)", "before its inputs are finished"),
    ("centre", PRODUCER + "sch.merge(pj, j)", "before block p has finished"),
    ("centre", "sch.flatten_product('p', [1, 1, 1])", "not a sum of products"),
    ("relu", "sch.reverse_compute_inline('c')", "is a reduction"),
    ("relu", "sch.stream_softmax('p', 1, 1)", "flatten_product"),
    ("peak", "sch.parallel(j)", "feeds a reduce axis"),
    ("peak", "sch.reverse(j)", "feeds a reduce axis"),
    ("peak", "sch.bind(j, 'blockIdx.x')", "feeds a reduce axis"),
    ("peak", "sch.bind(j, 'vthread.x')", "feeds a reduce axis"),
    ("peak", "sch.reorder(j, i); sch.decompose_reduction('c', i)", "inside reduce loop"),
    ("peak", "sch.transform_block_layout('c', lambda i, j: (i * 7 + j,))", "mixes spatial and reduce"),
    ("peak", "sch.transform_block_layout('c', lambda i, j: (i, 6 - j))", "first"),
    ("peak", "sch.reindex_cache_write('c', 0, 'local', lambda i, j: (i, j))", "only spatial axes"),
    ("sweep", "sch.reorder(j, i)", "order matters"),
    ("sweep", "sch.reverse(i)", "order matters"),
    ("sweep", "sch.persist(i, 2)", "order matters"),
    ("sweep", "sch.bind(i, 'threadIdx.x')", "same element of A"),
    ("sweep", "sch.cache_read('c', 0, 'local')", "written itself"),
    ("sweep", "sch.align('c', 0, 2)", "one element of each output"),
    ("in place", "sch.cache_write('c', 0, 'local')", "old contents"),
    ("in place", "sch.cache_under(i, 'c', 0, 'local')", "written under the loop"),
    ("scatter", "sch.cache_write('c', 0, 'local')", "one element of each output"),
    ("scatter", "sch.bind(i, 'threadIdx.x')", "same element of B"),
    ("triangle", "sch.reorder(j, i)", "would be inside it"),
    ("triangle", "sch.fuse(i, j)", "varies"),
    ("triangle", "sch.rfactor(j, 0)", "varies"),
]


@pytest.mark.parametrize(("name", "trace"), ACCEPTED)
def test_the_meaning_is_kept(name, trace):
    scheduled(FUNCTIONS[name], LOOPS + trace)


@pytest.mark.parametrize(("name", "trace", "reason"), REFUSED)
def test_a_refusal_gives_its_reason(name, trace, reason):
    assert reason in refused(FUNCTIONS[name], LOOPS + trace)


def test_queries():
    sch = Schedule(FUNCTIONS["fork"])

    def names(handles):
        return "".join(sch.get(handle).name for handle in handles)

    assert names(sch.get_child_blocks("root")) == "pcd" and names(sch.get_output_blocks("root")) == "cd"
    assert names(sch.get_consumers("p")) == "cd" and names(sch.get_producers("d")) == "p"
    assert names(sch.get_child_blocks(sch.get_loops("c")[0])) == "c"


def test_a_refusal_halfway_through_changes_nothing():
    sch = Schedule(FUNCTIONS["fork"])
    (loop,) = sch.get_loops("d")
    function, trace = sch.function, sch.trace.as_python()
    with pytest.raises(RefusalError, match=r"read_at: .* not under"):
        sch.read_at(loop, "c", 0, "local")
    assert sch.function is function and sch.trace.as_python() == trace


def test_a_copy_is_independent_and_a_stranger_refuses_its_handles():
    sch = Schedule(FUNCTIONS["chain"])
    loops = sch.get_loops("c")
    sch.copy().fuse(*loops)
    assert sch.function is FUNCTIONS["chain"] and sch.get(loops[1]).extent.low == 7
    with pytest.raises(RefusalError, match="another function or schedule"):
        Schedule(FUNCTIONS["chain"]).fuse(*loops)
