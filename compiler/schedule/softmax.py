"""Online softmax through a product, as in flash attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from loomtune.compiler.arith.digits import depends_only_on
from loomtune.compiler.arith.image import is_size
from loomtune.compiler.arith.prove import prove
from loomtune.compiler.arith.region import for_all
from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import (
    FALSE,
    NOTHING,
    ONE,
    TRUE,
    ZERO,
    Axis,
    Block,
    Buffer,
    Call,
    Const,
    Expr,
    For,
    Load,
    Stmt,
    Store,
    Var,
)
from loomtune.compiler.ir.build import all_of, call, cast, conjuncts, is_ordering, lt, product, unflatten
from loomtune.compiler.ir.dtypes import FLOATS, HALVES, lowest
from loomtune.compiler.ir.products import as_product, unwidened
from loomtune.compiler.ir.reducers import SUM, Reduction
from loomtune.compiler.ir.stmt import REDUCE, SPATIAL, moving_axes, nest, seq
from loomtune.compiler.ir.traverse import is_safe_anywhere, rewrite, substitute
from loomtune.compiler.schedule.blocks import domain, require_pure
from loomtune.compiler.schedule.fusion import is_shifted_exponential, operands_of, renamed, whole_reduction
from loomtune.compiler.schedule.handles import BlockHandle, BlockRef
from loomtune.compiler.schedule.leaves import Leaf, leaves, readers, writers
from loomtune.compiler.schedule.state import State, primitive
from loomtune.compiler.schedule.tree import edited, own_nest

# A mask below this gives a weight of exactly zero beside any score that half-precision operands can make.
_SURELY_MASKED = -1e30
_CHOICES = ("if_then_else", "select")


def _sole_writer(sch: State, buffer: Buffer) -> Leaf:
    found = writers(sch.function.body, buffer)
    if len(found) != 1 or buffer in sch.function.params:
        raise RefusalError(f"{buffer} must be a temporary that one block writes")
    return found[0]


def _reduction_behind(sch: State, element: Expr, column: Var) -> tuple[Leaf, Reduction, Expr]:
    """The reduction that makes the element, restated over `column`, and its length."""
    if not isinstance(element, Load) or column in element.variables:
        raise RefusalError("the weights are not exp(x - max(x)) / sum(exp(x - max(x))) along the product's depth")
    leaf, found = whole_reduction(sch, _sole_writer(sch, element.buffer).block.name)
    values = {ours: at for ours, at in zip(found.targets[0].args, element.args, strict=True) if isinstance(ours, Var)}
    axes = moving_axes(leaf.block, REDUCE)
    extents = [axis.extent for axis in axes if axis.extent]
    found = renamed(found, {**values, **dict(zip(axes, unflatten(column, extents), strict=True))})
    if found.targets != (element,):
        raise RefusalError(f"{leaf} must write one buffer, at its axes")
    return leaf, found, product(extents)


def _in_float32(score: Expr) -> Expr:
    """Scores are accumulated in float32, and rounding each to a half would take longer than its exponential."""
    if not isinstance(score, Call) or score.dtype not in FLOATS:
        return cast(score, "float32")
    first = score.args[0]
    if score.op == "sqrt" and isinstance(first, Const) and first.value >= 0:
        return Const(math.sqrt(first.value), "float32")
    if score.op == "cast" and (first.dtype in HALVES or (first.dtype == "float32" and isinstance(first, Load))):
        return _in_float32(first)
    if score.op in ("add", "sub", "mul", "div") and score.dtype != "float64":
        return call(score.op, *map(_in_float32, score.args))
    if score.op in _CHOICES:
        return call(score.op, first, *map(_in_float32, score.args[1:]))
    return cast(score, "float32")


def _chosen(value: Expr) -> tuple[Expr, Expr]:
    """The condition and the value, if it is zero where the condition fails."""
    if isinstance(value, Call) and value.op in _CHOICES and value.args[2] is Const(0, value.dtype):
        return value.args[0], value.args[1]
    return TRUE, value


def _unscaled(score: Expr) -> tuple[Expr, float]:
    """A positive constant factor moves out of the maximum, and into the exponent's own factor."""
    if isinstance(score, Call) and score.op in _CHOICES and score.args[2] is Const(-math.inf, score.dtype):
        inner, scale = _unscaled(score.args[1])
        return call(score.op, score.args[0], inner, score.args[2]), scale
    if isinstance(score, Call) and score.op in ("mul", "div") and isinstance(factor := score.args[1], Const):
        scale = factor.value if score.op == "mul" or not factor.value else 1 / factor.value
        if 2**-20 < scale <= 1:
            return score.args[0], scale
    return score, 1.0


def _last_unmasked(score: Expr, row: Var, column: Var) -> Expr | None:
    """For a causal mask, how far beyond its own number a row sees."""
    if not isinstance(score, Call) or score.op not in _CHOICES:
        return None
    for seen, fill in ((score.args[0], score.args[2]), (call("not", score.args[0]), score.args[1])):
        is_masking = isinstance(fill, Const) and fill.value < _SURELY_MASKED
        for test in conjuncts(seen) if is_masking else ():
            if is_ordering(test) and is_size(reach := column - row - test.args[0] + test.args[1] - 1):
                return reach if len(conjuncts(seen)) == 1 else None
    return None


def _unmasked(score: Expr) -> tuple[Expr, list[Expr]]:
    """The score where no mask by position applies, and the conditions for that."""
    tests: list[Expr] = []

    def strip(node: Expr) -> Expr:
        if isinstance(node, Call) and node.op in _CHOICES and not node.args[0].has_load:
            condition, one, other = node.args
            for seen, kept, fill in ((condition, one, other), (call("not", condition), other, one)):
                if isinstance(fill, Const) and fill.value < _SURELY_MASKED:
                    tests.extend(conjuncts(seen))
                    return kept
        return node

    return rewrite(score, strip), tests


@primitive()
def stream_softmax(sch: State, block: BlockRef, rows: int, columns: int) -> list[BlockHandle]:
    """Fuses a softmax into the flat product that it feeds, tile by tile, so that no whole row of weights is needed.

        m = max_j x;  l = sum_j exp(x - m)            for tile of rows:
        w = exp(x - m) / l                      ->        for tile of j: raise m; rescale l and y to it
        y = sum_j w * v                                                  w = exp(x - m); l += sum w; y += sum w * v
                                                          y /= l

    The block comes from `flatten_product`, with the weights as `a`. Gives every block of the new nest, in order. Under
    a causal mask, tiles that are wholly masked are skipped, so the values there are not read. Refuses other weights, a
    maximum or sum that something else reads, and tiles that do not divide the padded extents.
    """
    mix, reduction = whole_reduction(sch, block)
    found, total = as_product(mix.block), reduction.targets[0].buffer
    axes = [axis.var for axis in mix.block.axes]
    if (
        not found
        or len(axes) != 4
        or not isinstance(found.a, Load)
        or not isinstance(found.b, Load)
        or total.dtype != "float32"
        or total in sch.function.params
    ):
        raise RefusalError(f"{mix} must be a float32 product from flatten_product")
    weights = _sole_writer(sch, found.a.buffer)
    ((stored, value),) = require_pure(weights).items()
    is_flat = found.a.args == (axes[0], axes[1], axes[3]) and reduction.init == (Const(0, total.dtype),)
    is_flat &= mix.writes[total][0][0].args == tuple(axes[:3]) and stored.args == tuple(
        axis.var for axis in weights.block.axes
    )
    if not is_flat or domain(weights) is not TRUE or len(own_nest(weights.path)) > 2 or weights.block.init:
        raise RefusalError(f"{mix} and {weights} must be as flatten_product left them")
    which, row, column = (axis.var for axis in weights.block.axes)
    inside, value = _chosen(value)
    value = value.args[0] if isinstance(value, Call) and value.op == "cast" and value.args[0].dtype in FLOATS else value
    term, norm = operands_of(value, "div") or (value, value)
    mask, term = _chosen(term)
    summing, summed, length = _reduction_behind(sch, norm, column)
    shifts = [gap[-1] for each in operands_of(term, "exp") if (gap := operands_of(each, "sub"))]
    topping, top, other_length = _reduction_behind(sch, shifts[0] if shifts else term, column)
    summed_mask, summed_term = _chosen(unwidened(summed.values[0]))
    score = top.values[0]
    is_softmax = (
        is_shifted_exponential(term, top)
        and summed.reducer is SUM
        and (summed_mask, operands_of(summed_term, "exp")) == (mask, operands_of(term, "exp"))
    )
    if mask is not TRUE:
        # TVM zeroes masked scores, and then their exponentials. The zeros only shift the rest, which cancels.
        score_mask, seen = _chosen(unwidened(score))
        is_softmax &= score_mask is mask
        score = call("select", mask, seen, Const(-math.inf, seen.dtype))
    limits = [test for test in conjuncts(inside) if column in test.variables]
    if (
        not is_softmax
        or summed.init != (Const(0, norm.dtype),)
        or length is not other_length
        or limits != conjuncts(lt(column, length))
    ):
        raise RefusalError(f"{weights} is not a softmax along the depth of {mix}")
    if top.init != (Const(lowest(top.targets[0].dtype), top.targets[0].dtype),) or not depends_only_on(
        inside, (row, column)
    ):
        raise RefusalError(f"{topping} must start from the lowest finite value")
    gone, root = [topping, summing, weights], sch.function.body
    for leaf in gone:
        if any(reader not in (*gone, mix) for buffer in leaf.writes for reader in readers(root, buffer)):
            raise RefusalError(f"another block reads the output of {leaf}")
    # A row with no weights ends as 0 / 0, so it must be padding that nothing reads.
    has_weights = all_of(test for test in conjuncts(inside) if test not in limits)
    for reader in readers(root, total):
        for load, guard in reader.reading(total) if reader is not mix else ():
            if not prove(substitute(has_weights, {row: load.args[1]}), [guard]):
                raise RefusalError(f"{reader} reads rows whose weights {weights} sets to zero")
    for leaf in leaves(root):
        if (
            topping.order < leaf.order < mix.order
            and leaf not in gone
            and any(each.touches(buffer) for each in gone for buffer in leaf.writes)
        ):
            raise RefusalError(f"{leaf} changes the scores before {mix} runs")
    batches, height, width, depth = (var.extent or ZERO for var in axes)
    if rows < 1 or columns < 1 or height % rows is not ZERO or depth % columns is not ZERO:
        raise RefusalError(f"tiles of {rows} by {columns} do not divide {height} by {depth}")

    reach = _last_unmasked(score, row, column)
    score, scale = _unscaled(_in_float32(score))
    score = call("if_then_else", inside, score, Const(-math.inf, "float32"))
    plain, tests = _unmasked(score)
    batch, band = Var("batch", batches), Var("band", height // rows)
    first_row = band * rows
    tiles = depth // columns
    if reach is not None:
        seen = (first_row + (rows - 1 + reach)) // columns + 1
        # A row that sees nothing has equal scores, so it weights every column alike.
        tiles = call("min", tiles, call("select", lt(first_row + reach, 0), tiles, call("max", seen, ONE)))
    tile, names, name = Var("tile", tiles), [], mix.block.name
    peak, previous, scaling, sums, terms = added = [
        Buffer(sch.new_buffer_name(f"{name}_{label}"), (batches, height, *extra), "float32", "local")
        for label, extra in (("peak", ()), ("previous", ()), ("scaling", ()), ("sum", ()), ("term", (depth,)))
    ]

    def step(label: str, others: str, make: Callable[..., Stmt], is_reducing: bool = False, guard: Expr = TRUE) -> Stmt:
        """A block over this band's rows, and over the result's columns (`d`) or this tile's (`j`) as asked."""
        spans: Sequence[tuple[str, Expr, Expr, Expr]] = [("i", first_row, Const(rows), height)] + [
            ("d", ZERO, width, width) if letter == "d" else ("j", tile * columns, Const(columns), depth)
            for letter in others
        ]
        loops = [Var(letter, extent) for letter, _, extent, _ in spans]
        own = [Axis(Var("v_batch", batches), SPATIAL, batch)] + [
            Axis(Var(f"v_{letter}", whole), REDUCE if is_reducing and letter == "j" else SPATIAL, start + loop)
            for (letter, start, _, whole), loop in zip(spans, loops, strict=True)
        ]
        names.append(sch.new_block_name(f"{name}_{label}") if label else name)
        return nest(loops, Block(names[-1], tuple(own), make(*(axis.var for axis in own)), guard=guard))

    def scored(*at: Expr, value: Expr | None = None) -> Expr:
        return substitute(value or score, dict(zip((which, row, column), at, strict=True)))

    # Most tiles meet no mask, so only the others pay for testing each score.
    corner = Var("i", rows), Var("j", columns)
    spanned = [scored(batch, first_row + corner[0], tile * columns + corner[1], value=test) for test in tests]
    masking = []
    if tests and is_safe_anywhere(plain) and (is_clear := for_all(spanned, corner)) not in (None, FALSE):
        added.append(kept := Buffer(sch.new_buffer_name(f"{name}_score"), terms.shape, "float32", "local"))
        masking = [
            step("score", "j", lambda *at: Store(kept[at], scored(*at, value=plain))),
            step("mask", "j", lambda *at: Store(kept[at], scored(*at)), guard=call("not", is_clear)),
        ]
        score = kept[which, row, column]

    def decayed(gap: Expr) -> Expr:
        return call("exp2_flush", gap * (scale * math.log2(math.e)))

    def update(buffer: Buffer, at: tuple[Var, ...], op: str, operand: Expr) -> Stmt:
        return Store(buffer[at], call(op, buffer[at], operand))

    def weighted(b: Var, i: Var, d: Var, j: Var) -> Stmt:
        a, v = (cast(substitute(side, dict(zip(axes, (b, i, d, j), strict=True))), "float32") for side in found[:2])
        return update(total, (b, i, d), "add", a * v)

    start = [
        step("peak_init", "", lambda *at: Store(peak[at], Const(lowest("float32"), "float32"))),
        step("sum_init", "", lambda *at: Store(sums[at], Const(0, "float32"))),
        step("init", "d", lambda *at: Store(total[at], Const(0, "float32"))),
    ]
    each = [
        *masking,
        step("previous", "", lambda *at: Store(previous[at], peak[at])),
        step("peak", "j", lambda *at: update(peak, at[:2], "max", scored(*at)), True),
        step("scaling", "", lambda *at: Store(scaling[at], decayed(previous[at] - peak[at]))),
        step("sum_rescale", "", lambda *at: update(sums, at, "mul", scaling[at])),
        step("term", "j", lambda *at: Store(terms[at], decayed(scored(*at) - peak[at[:2]]))),
        step("sum", "j", lambda *at: update(sums, at[:2], "add", terms[at]), True),
        step("weight", "j", lambda *at: Store(stored.buffer[at], cast(terms[at], stored.dtype))),
        step("rescale", "d", lambda *at: update(total, at, "mul", scaling[at[:2]])),
        step("", "dj", weighted, True),
    ]

    def normalised(*at: Var) -> Stmt:
        one = Const(1, "float32")
        return update(total, at, "mul", call("select", lt(0, length), one / sums[at[:2]], one))

    finish = step("normalise", "d", normalised)
    streamed = nest([batch, band], seq([*start, For(tile, seq(each)), finish]))
    removed = [buffer for leaf in (topping, summing) for buffer in leaf.writes]
    sch.commit(edited((own_nest(mix.path), streamed), *((leaf.path, NOTHING) for leaf in gone)), added, removed)
    return [sch.block_handle(each) for each in names]
