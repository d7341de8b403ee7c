"""Names repeated subexpressions. Error bounds reuse their operands so often that, as trees, they grow exponentially."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from loomtune.compiler.ir import Call, Expr, Let, Stmt, Store, Var
from loomtune.compiler.ir.dtypes import FLOATS
from loomtune.compiler.ir.intrinsics import INTRINSICS
from loomtune.compiler.ir.stmt import seq
from loomtune.compiler.ir.traverse import nodes, rewrite

# Below this size stores are left as they are, so that reducers are still recognised.
_SMALL = 60


def tree_size(*roots: Expr | None) -> int:
    present = [root for root in roots if root is not None]
    sizes: dict[Expr, int] = {}
    for node in sorted(nodes(*present), key=lambda node: node.serial):
        sizes[node] = 1 + sum(sizes[arg] for arg in node.args)
    return sum(sizes[root] for root in present)


def _always_evaluated(roots: Sequence[Expr]) -> set[Expr]:
    found: set[Expr] = set()
    stack = list(roots)
    while stack:
        if (expr := stack.pop()) not in found:
            found.add(expr)
            lazy = INTRINSICS[expr.op].lazy if isinstance(expr, Call) else ()
            stack += [arg for position, arg in enumerate(expr.args) if position not in lazy]
    return found


def named_shares(stores: Sequence[Store]) -> Stmt:
    """No store may read what an earlier one writes, unless it is meant to see the old value."""
    values = [store.value for store in stores]
    if tree_size(*values) < _SMALL:
        return seq(stores)
    uses = Counter([*values, *(arg for node in nodes(*values) for arg in node.args)])
    shared = [node for node in _always_evaluated(values) if uses[node] > 1 and isinstance(node, Call)]
    lets: list[Stmt] = []
    done: dict[Expr, Expr] = {}
    for node in sorted(shared, key=lambda node: node.serial):
        if node.dtype in FLOATS:
            var = Var("shared", dtype=node.dtype)
            lets.append(Let(var, rewrite(node, lambda each: each, done)))
            done[node] = var
    return seq([*lets, *(Store(store.target, rewrite(store.value, lambda each: each, done)) for store in stores)])
