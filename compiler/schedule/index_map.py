"""Maps from old indices to new ones, given as functions and kept as expressions."""

from __future__ import annotations

import functools
import inspect
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any

from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import ZERO, Affine, Call, Const, Expr, Var
from loomtune.compiler.ir.construct import limits
from loomtune.compiler.ir.dtypes import INDEX
from loomtune.compiler.ir.expr import LARGEST_SIZE
from loomtune.compiler.ir.index import terms_of
from loomtune.compiler.ir.traverse import Rewriter
from loomtune.compiler.schedule.handles import Sample

Mapper = Callable[..., Any]

_SIGNS = {"floordiv": "//", "floormod": "%", "mul": "*"}
_NODE_OPERATIONS = {"Add": "add", "Sub": "sub", "Mul": "mul", "FloorDiv": "floordiv", "FloorMod": "mod"}
_NODE_KINDS = {"floordiv": "FloorDiv", "floormod": "FloorMod", "mul": "Mul"}


class IndexMap:
    """Sums, products, quotients and remainders of its parameters and of the function's symbolic sizes."""

    def __init__(self, mapper: Mapper, rank: int, symbols: Sequence[Var]) -> None:
        self.params = [Var(f"_i{number}", LARGEST_SIZE) for number in range(rank)]
        try:
            inspect.signature(mapper).bind(*self.params)
        except TypeError:
            raise RefusalError(f"the index map must take {rank} indices") from None
        results = mapper(*self.params)
        results = results if isinstance(results, list | tuple) else [results]
        self.results = [Const(each) if isinstance(each, int) else each for each in results]
        for each in self.results:
            if not (isinstance(each, Expr) and each.dtype == INDEX and each.variables <= {*self.params, *symbols}):
                raise RefusalError("an index map gives indices made of its parameters, integers and symbolic sizes")
        limits.require(len(self.results), limits.RANK, "the number of an index map's results")
        listed = ", ".join(map(_text, self.results))
        self._text = f"lambda {', '.join(var.name for var in self.params)}: [{listed}]"

    def __call__(self, *indices: Expr) -> tuple[Expr, ...]:
        return tuple(map(Rewriter(dict(zip(self.params, indices, strict=True))).expr, self.results))

    def __str__(self) -> str:
        return self._text

    def as_graph(self) -> str:
        """TVM's serialised form."""
        nodes: list[dict[str, Any]] = [{"type": "None"}]

        def add(kind: str, data: Any) -> int:
            nodes.append({"type": kind, "data": data})
            return len(nodes) - 1

        typed = {"span": 0, "ty": add("ir.PrimType", {"span": 0, "dtype": "int64"})}

        def combine(kind: str, left: int, right: int) -> int:
            return add(f"prim.{kind}", {**typed, "a": left, "b": right})

        @functools.cache
        def node(index: Expr) -> int:
            if isinstance(index, Var):
                return add("ir.Var", {**typed, "name": add("ffi.String", index.name)})
            if isinstance(index, Call):
                return combine(_NODE_KINDS[index.op], *map(node, index.args))
            if not isinstance(index, Affine):
                return add("ir.IntImm", {**typed, "value": add("int", index.low)})
            terms = [combine("Mul", node(atom), node(Const(step))) for atom, step in terms_of(index)[0].items()]
            return functools.reduce(functools.partial(combine, "Add"), terms, node(Const(index.offset)))

        initial, final = (add("ffi.Array", list(map(node, side))) for side in (self.params, self.results))
        root = add("tirx.IndexMap", {"initial_indices": initial, "final_indices": final, "inverse_index_map": 0})
        return json.dumps({"root_index": root, "nodes": nodes, "metadata": {"tvm_version": "0.27.0"}})


def _text(index: Expr) -> str:
    if isinstance(index, Affine):
        terms = zip(map(_operand, index.args), index.coefficients, strict=True)
        parts = [atom if factor == 1 else f"{atom} * {factor}" for atom, factor in terms]
        return " + ".join([*parts, *[str(index.offset)] * bool(index.offset)])
    if isinstance(index, Var | Const):
        return repr(index)
    if not (isinstance(index, Call) and index.op in _SIGNS):
        raise RefusalError("an index map may use only +, -, *, // and %")
    return f" {_SIGNS[index.op]} ".join(map(_operand, index.args))


def _operand(index: Expr) -> str:
    return f"({_text(index)})" if index.args else _text(index)


def arithmetic(op: str, left: Any, right: Any) -> Any:
    """One step of a map or a trace that came as text, which may be out to grow without bound."""
    left, right = (side.value if isinstance(side, Sample) else side for side in (left, right))
    if not (isinstance(left, int | Expr) and isinstance(right, int | Expr)):
        raise RefusalError("arithmetic in a schedule needs integers or indices")
    if op in ("floordiv", "mod") and (right == 0 or right is ZERO):
        raise RefusalError("division by zero")
    result = getattr(operator, op)(Const(left) if isinstance(left, int) and isinstance(right, Expr) else left, right)
    if isinstance(result, Expr):
        limits.require(max(-result.low, result.high).bit_length(), 200, "the number of bits in an index map's result")
        limits.require(len(_text(result)), 2000, "the length of an index map's result")
    return result


def from_graph(text: Any, symbols: Callable[[str], object]) -> Mapper:
    """The map that TVM saved as a graph of nodes, whose fields are the positions of other nodes."""

    def mapper(*indices: Expr) -> list[Any]:
        try:
            graph = json.loads(text)
            nodes = graph["nodes"]
            root = nodes[graph["root_index"]]["data"]
            known: dict[int, Any] = dict(zip(nodes[root["initial_indices"]]["data"], indices, strict=True))

            def value(place: int) -> Any:
                if place not in known:
                    kind, data = nodes[place]["type"].rpartition(".")[2], nodes[place]["data"]
                    if kind in _NODE_OPERATIONS:
                        known[place] = arithmetic(_NODE_OPERATIONS[kind], value(data["a"]), value(data["b"]))
                    elif kind == "Var":
                        known[place] = symbols(nodes[data["name"]]["data"])
                    else:
                        known[place] = operator.index(data) if kind == "int" else value(data["value"])
                return known[place]

            return list(map(value, nodes[root["final_indices"]]["data"]))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise RefusalError(f"the index map is not TVM's graph of a map from {len(indices)} indices") from None

    return mapper
