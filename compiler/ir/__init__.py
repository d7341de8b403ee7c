"""The IR's nodes. Constructors are in `build` and `index`, and traversals in `traverse`."""

from loomtune.compiler.ir.expr import FALSE, ONE, TRUE, ZERO, Affine, Buffer, Call, Const, Expr, Load, Var
from loomtune.compiler.ir.stmt import (
    NOTHING,
    Allocate,
    Axis,
    Block,
    Evaluate,
    For,
    Function,
    If,
    Let,
    Module,
    Seq,
    Stmt,
    Store,
    While,
)

__all__ = [
    "FALSE", "NOTHING", "ONE", "TRUE", "ZERO", "Affine", "Allocate", "Axis", "Block", "Buffer", "Call", "Const",
    "Evaluate", "Expr", "For", "Function", "If", "Let", "Load", "Module", "Seq", "Stmt", "Store", "Var", "While",
]  # fmt: skip
