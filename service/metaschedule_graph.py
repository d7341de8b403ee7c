"""Writes a module that TVM saved as a graph of nodes back as TVMScript, which is then read like any other."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from loomtune.compiler.errors import RefusalError

_OPERATORS = {
    "Add": "+", "Sub": "-", "Mul": "*", "FloorDiv": "//", "FloorMod": "%", "EQ": "==", "NE": "!=", "LT": "<",
    "LE": "<=", "GT": ">", "GE": ">=", "And": "and", "Or": "or",
}  # fmt: skip
_LOOPS = {0: "serial", 1: "parallel", 2: "vectorized", 3: "unroll", 4: "thread_binding"}
_AXES = {0: "spatial", 2: "reduce", 3: "scan", 4: "opaque"}
# Nodes may be shared, so a small graph can stand for an enormous text.
_MOST_VISITS = 500_000


class _Node:
    """Its kind is its type without the namespace, which changes between TVM's releases."""

    def __init__(self, nodes: Sequence[Mapping[str, Any]], index: int) -> None:
        self._nodes, self.index = nodes, index
        self.kind: str = nodes[index]["type"].rpartition(".")[2]
        self.data: Any = nodes[index].get("data")

    def __bool__(self) -> bool:
        return self.kind != "None"

    def has(self, field: str) -> bool:
        return field in self.data and bool(self[field])

    def __getitem__(self, field: str) -> _Node:
        return _Node(self._nodes, self.data[field])

    def __iter__(self) -> Iterator[_Node]:
        return (_Node(self._nodes, index) for index in self.data or ())

    def either(self, *fields: str) -> _Node:
        return self[next((field for field in fields if field in self.data), fields[0])]

    def pairs(self) -> list[tuple[_Node, _Node]]:
        items = list(self)
        return list(zip(items[::2], items[1::2], strict=True))

    @property
    def dtype(self) -> str:
        dtype = self.data.get("dtype")
        return dtype if isinstance(dtype, str) else self.either("dtype", "ty").dtype

    @property
    def number(self) -> int | float:
        """Of an immediate. Since TVM 0.27 an integer's value is a node of its own."""
        is_boxed = self.kind == "IntImm" and "ty" in self.data
        value = self["value"].data if is_boxed else self.data["value"]
        return int(value) if self.kind == "IntImm" else float(value)


def _word(text: str) -> str:
    return re.sub(r"\W", "_", text, flags=re.ASCII)


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items).rstrip()})"


def _unsupported(what: str) -> RefusalError:
    return RefusalError(f"the workload holds {what}, which cannot be imported", code="unsupported")


class _Writer:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._symbols: list[str] = []
        self._names: dict[int, str] = {}
        self._taken = {"T", "I", "range", *keyword.kwlist}
        self._depth = self._visits = 0

    def function(self, name: str, function: _Node) -> str:
        buffers = (
            {var.index: each for var, each in function["buffer_map"].pairs()} if "buffer_map" in function.data else {}
        )
        params = []
        for var in function["params"]:
            buffer = buffers.get(var.index, var)
            if buffer.kind == "Buffer" or ("ty" in buffer.data and buffer["ty"].kind == "BufferType"):
                params.append(f"{self._declare(buffer)}: T.Buffer({self._type_of(buffer)})")
            else:
                params.append(f"{self._declare(var)}: T.{_word(var.dtype)}")
        with self._suite(f"def {_word(name)}({', '.join(params)})"):
            root = function["body"]
            if root.kind.endswith("BlockRealize") and root["block"]["name_hint"].data == "root":
                self._contents(root["block"])
            else:
                self._statement(root)
        return "\n".join([*self._symbols, "@T.prim_func(s_tir=True)", *self._lines, ""])

    def _visit(self) -> None:
        self._visits += 1
        if self._visits > _MOST_VISITS:
            raise _unsupported(f"more than {_MOST_VISITS} nodes")

    def _line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def _suite(self, head: str) -> Iterator[None]:
        self._line(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1

    def _declare(self, node: _Node) -> str:
        """Names are kept where they can be, because traces look blocks up by names that are made from buffers'."""
        name = plain = re.sub(r"^(?![A-Za-z_])", "v", _word(node.either("name", "name_hint").data))
        if name in self._taken:
            name = f"{plain}_{node.index}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        self._names[node.index] = name
        return name

    def _type_of(self, buffer: _Node) -> str:
        described = buffer if buffer.kind == "Buffer" else buffer["ty"]
        if described["strides"].data:
            raise _unsupported("a buffer with strides")
        return f"{_tuple(map(self._value, described['shape']))}, {described.dtype!r}"

    def _element(self, buffer: _Node, subscripts: Iterable[str]) -> str:
        return f"{self._names[buffer.index]}[{', '.join(subscripts) or '()'}]"

    def _bounds(self, span: _Node) -> tuple[str, str]:
        start, extent = self._value(span["min"]), self._value(span["extent"])
        return start, extent if span["min"].kind == "IntImm" and not span["min"].number else f"{start} + {extent}"

    def _region(self, region: _Node) -> str:
        return self._element(region.either("source", "buffer"), map(":".join, map(self._bounds, region["region"])))

    def _annotations(self, node: _Node) -> dict[str, object]:
        """Those that hold buffers only guide TVM's own rules."""
        pairs = ((key.data, self._plain(each)) for key, each in node["annotations"].pairs())
        return {key: value for key, value in pairs if value is not None}

    def _plain(self, node: _Node) -> object:
        self._visit()
        if node.kind == "Array":
            return None if None in (items := list(map(self._plain, node))) else items
        return node.number if node.kind == "IntImm" else node.data if node.kind in ("String", "int", "bool") else None

    def _value(self, node: _Node) -> str:
        self._visit()
        match node.kind:
            case "IntImm":
                return str(node.number) if node.dtype == "int32" else f"T.{_word(node.dtype)}({node.number})"
            case "FloatImm":
                return f"T.{_word(node.dtype)}({node.number if math.isfinite(node.number) else str(node.number)!r})"
            case "Var" | "SizeVar":
                if node.index not in self._names:
                    self._symbols.append(f"{(name := self._declare(node))} = T.dynamic({name!r}, {node.dtype!r})")
                return self._names[node.index]
            case "TensorLoad" | "BufferLoad":
                return self._element(node.either("source", "buffer"), map(self._value, node["indices"]))
            case "Cast":
                return f"T.Cast({node.dtype!r}, {self._value(node['value'])})"
            case "Select":
                return (
                    f"T.Select{_tuple(self._value(node[part]) for part in ('condition', 'true_value', 'false_value'))}"
                )
            case "Call" if node["op"].kind == "Op":
                op, args = _word(node["op"].data.rpartition(".")[2]), list(node["args"])
                if op == "large_uint_imm":
                    return f"T.uint64({int(args[0].number) + (int(args[1].number) << 32)})"
                return f"T.{op}{_tuple([repr(node.dtype)] * (op == 'reinterpret') + list(map(self._value, args)))}"
        if not isinstance(node.data, dict) or "a" not in node.data:
            raise _unsupported(f"a value of the kind {node.kind}")
        operands = [self._value(node[side]) for side in "ab" if side in node.data]
        if node.kind in _OPERATORS:
            return f"({f' {_OPERATORS[node.kind]} '.join(operands)})"
        return f"T.{_word(node.kind)}({', '.join(operands)})"

    def _statement(self, node: _Node) -> None:
        self._visit()
        match node.kind:
            case "SeqStmt":
                for each in node["seq"]:
                    self._statement(each)
            case "BufferStore":
                target = self._element(node["buffer"], map(self._value, node["indices"]))
                self._line(f"{target} = {self._value(node['value'])}")
            case "For":
                self._loop(node)
            case "SBlockRealize" | "BlockRealize":
                self._block(node)
            case "Bind" | "LetStmt":
                value = self._value(node["value"])
                self._line(f"{self._declare(node['var'])}: T.let[T.{_word(node['var'].dtype)}] = {value}")
                if node.has("body"):
                    self._statement(node["body"])
            case "IfThenElse":
                with self._suite(f"if {self._value(node['condition'])}"):
                    self._statement(node["then_case"])
                if node["else_case"]:
                    with self._suite("else"):
                        self._statement(node["else_case"])
            case "AttrStmt" if node["attr_key"].data.startswith("pragma_"):
                self._statement(node["body"])
            case "Evaluate":
                self._line(f"T.evaluate({self._value(node['value'])})")
            case _:
                raise _unsupported(f"a statement of the kind {node.kind}")

    def _loop(self, loop: _Node) -> None:
        if loop.has("step") and (loop["step"].kind != "IntImm" or loop["step"].number != 1):
            raise _unsupported("a loop with a step")
        arguments = list(self._bounds(loop))
        if loop["thread_binding"]:
            arguments.append(f"thread={loop['thread_binding']['thread_tag'].data!r}")
        if annotations := self._annotations(loop):
            arguments.append(f"annotations={annotations!r}")
        var = self._declare(loop["loop_var"])
        with self._suite(f"for {var} in T.{_LOOPS[loop.data['kind']]}({', '.join(arguments)})"):
            self._statement(loop["body"])
        self._taken.remove(var)

    def _block(self, realize: _Node) -> None:
        block, names = realize["block"], []
        with self._suite(f"with T.sblock({block['name_hint'].data!r})"):
            for axis, value in zip(block["iter_vars"], realize["iter_values"], strict=True):
                arguments = f"{_tuple(self._bounds(axis['dom']))}, {self._value(value)}"
                names.append(self._declare(axis["var"]))
                self._line(f"{names[-1]} = T.axis.{_AXES[axis.data['iter_type']]}({arguments})")
            if (guard := realize["predicate"]).kind != "IntImm" or not guard.number:
                self._line(f"T.where({self._value(guard)})")
            for role in ("reads", "writes"):
                self._line(f"T.{role}({', '.join(map(self._region, block[role]))})")
            self._contents(block)
        self._taken.difference_update(names)

    def _contents(self, block: _Node) -> None:
        if block["match_buffers"].data:
            raise _unsupported("a block that matches a buffer")
        if annotations := self._annotations(block):
            self._line(f"T.sblock_attr({annotations!r})")
        for buffer in block["alloc_buffers"]:
            scope = (buffer["data"]["type_annotation"] if buffer.kind == "Buffer" else buffer["ty"])["storage_scope"]
            arguments = f"{self._type_of(buffer)}, scope={scope.data or 'global'!r}"
            self._line(f"{self._declare(buffer)} = T.sblock_alloc_buffer({arguments})")
        if block["init"]:
            with self._suite("with T.init()"):
                self._statement(block["init"])
        self._statement(block["body"])


def script_of(graph: Any) -> str:
    """The one function of a MetaSchedule workload."""
    try:
        if "root" in graph:
            raise RefusalError("the workload is in the format of an old TVM: load it in a new one and save it again")
        functions = _Node(graph["nodes"], graph["root_index"])["functions"].pairs()
        functions = [(name, each) for name, each in functions if each.kind == "PrimFunc"]
        if len(functions) != 1:
            raise _unsupported(f"{len(functions)} tensor functions")
        ((name, function),) = functions
        return _Writer().function(name["name_hint"].data, function)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError):
        raise RefusalError("the workload is not a module as TVM saves one") from None
