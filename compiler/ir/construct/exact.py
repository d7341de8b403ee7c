"""Exact answers about bounds, from isl. A query takes milliseconds, so this comes after the cheap proofs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from enum import Enum

from loomtune.compiler.ir.dtypes import INDEX
from loomtune.compiler.ir.expr import Affine, Call, Const, Expr, Var

# Bounds isl's work on one query, which is exponential at worst.
_OPERATIONS = 100_000
_LONGEST_QUERY = 8_000
_RELATIONS = {"lt": ("<", ">="), "le": ("<=", ">"), "eq": ("=", "!="), "ne": ("!=", "=")}


class Verdict(Enum):
    INSIDE = "inside"
    # For all sizes at which the statement runs at all, some iteration is out of range.
    OUTSIDE = "outside"
    UNKNOWN = "unknown"


class _Translation:
    """Anything that isl cannot express becomes a free variable within its bounds, which loses exactness."""

    def __init__(self, symbols: Collection[Var], values: Mapping[Var, Expr | None]) -> None:
        self._symbols = symbols
        self._values = values
        self._names: dict[Expr, str] = {}
        self.parameters: list[str] = []
        self.dimensions: list[str] = []
        self.constraints: list[str] = []
        self.is_exact = True

    def index(self, index: Expr) -> str:
        if isinstance(index, Const):
            return f"({index.low})"
        if isinstance(index, Affine):
            terms = [
                f"{factor}*{self.index(atom)}" for atom, factor in zip(index.args, index.coefficients, strict=True)
            ]
            return f"({' + '.join(terms)} + {index.offset})"
        if index not in self._names:
            name = self._names[index] = f"v{len(self._names)}"
            (self.parameters if index in self._symbols else self.dimensions).append(name)
            self.constraints.append(self._definition(name, index))
        return self._names[index]

    def _definition(self, name: str, atom: Expr) -> str:
        if isinstance(atom, Var) and atom.extent is not None:
            value = self._values.get(atom)
            self.is_exact &= value is not None or atom not in self._values
            return f"0 <= {name} < {self.index(atom.extent)}" + (f" and {name} = {self.index(value)}" if value else "")
        if isinstance(atom, Call):
            first, last = atom.args[0], atom.args[-1]
            if atom.op in ("floordiv", "floormod") and isinstance(last, Const):
                dividend = self.index(first)
                return f"{name} = " + (
                    f"floor({dividend}/{last.low})" if atom.op == "floordiv" else f"{dividend} mod {last.low}"
                )
            if atom.op in ("min", "max"):
                return f"{name} = {atom.op}({self.index(first)}, {self.index(last)})"
            if atom.op in ("select", "if_then_else"):
                then = f"{self.fact(first)} and {name} = {self.index(atom.args[1])}"
                return f"(({then}) or ({self.fact(first, holds=False)} and {name} = {self.index(last)}))"
        self.is_exact &= atom in self._symbols
        return f"{atom.low} <= {name} <= {atom.high}"

    def fact(self, fact: Expr, holds: bool = True) -> str:
        if isinstance(fact, Const):
            return "0 = 0" if bool(fact.value) == holds else "0 = 1"
        if isinstance(fact, Call) and fact.args:
            first, last = fact.args[0], fact.args[-1]
            if fact.op == "not":
                return self.fact(first, not holds)
            if fact.op in ("and", "or"):
                joint = "and" if (fact.op == "and") == holds else "or"
                return f"({self.fact(first, holds)} {joint} {self.fact(last, holds)})"
            if fact.op in _RELATIONS and first.dtype == INDEX:
                return f"{self.index(first)} {_RELATIONS[fact.op][not holds]} {self.index(last)}"
        self.is_exact = False
        return "0 = 0"


def decide(
    index: Expr, extent: Expr, facts: Sequence[Expr], symbols: Collection[Var], values: Mapping[Var, Expr | None]
) -> Verdict:
    """Whether `0 <= index < extent` wherever the facts hold. A variable in `values` is not free: None if unknown."""
    import islpy

    model = _Translation(symbols, values)
    value, limit = model.index(index), model.index(extent)
    known = " and ".join(["0 = 0", *map(model.fact, facts)] + model.constraints)  # noqa: RUF005
    if len(known) > _LONGEST_QUERY:
        return Verdict.UNKNOWN
    space = f"[{', '.join(model.parameters)}] -> {{ [{', '.join(model.dimensions)}] : "
    context = islpy.Context()
    context.set_max_operations(_OPERATIONS)
    try:
        runs = islpy.Set(f"{space}{known} }}", context=context)
        outside = runs.intersect(islpy.Set(f"{space}{value} < 0 or {value} >= {limit} }}", context=context))
        if outside.is_empty():
            return Verdict.INSIDE
        return Verdict.OUTSIDE if model.is_exact and runs.params().is_subset(outside.params()) else Verdict.UNKNOWN
    except islpy.Error:
        return Verdict.UNKNOWN
