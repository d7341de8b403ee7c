"""What must be known of a body before it is read: which names change, and which statements jump."""

from __future__ import annotations

import ast
import re
from bisect import bisect_left
from functools import cached_property

BREAK, CONTINUE, RETURN = "break", "continue", "return"
_JUMP_CALLS = {"break_loop": BREAK, "continue_loop": CONTINUE, "thread_return": RETURN, "ret": RETURN}
_JUMP_NODES: dict[type, str] = {ast.Break: BREAK, ast.Continue: CONTINUE, ast.Return: RETURN}
_SIZED = {"range", "serial", "grid", "parallel", "vectorized", "unroll", "thread_binding", "launch_thread", "cta_id"}
_SIZED |= {"Buffer", "Tensor", "match_buffer", "decl_buffer", "LaunchConfig", "cluster_id"}


def _callee(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else node.value if isinstance(node, ast.Subscript) else None
    return (
        function.attr if isinstance(function, ast.Attribute) else function.id if isinstance(function, ast.Name) else ""
    )


def jump_of(stmt: ast.stmt) -> str | None:
    if type(stmt) is not ast.Expr:
        return _JUMP_NODES.get(type(stmt))
    call = stmt.value
    if isinstance(call, ast.Call) and _callee(call) == "evaluate" and call.args:
        call = call.args[0]
    return _JUMP_CALLS.get(_callee(call))


class Survey:
    def __init__(self, function: ast.FunctionDef) -> None:
        self._function = function
        self._assigned: dict[str, list[tuple[int, int]]] = {}
        # For each statement that has some, the jumps that leave it.
        self.escapes: dict[ast.stmt, set[str]] = {}
        self._scan(function.body)

    def _scan(self, suite: list[ast.stmt]) -> set[str]:
        leaving: set[str] = set()
        for stmt in suite:
            if isinstance(stmt, ast.Assign | ast.AugAssign):
                for target in stmt.targets if isinstance(stmt, ast.Assign) else [stmt.target]:
                    for name in target.elts if isinstance(target, ast.Tuple | ast.List) else [target]:
                        if isinstance(name, ast.Name):
                            self._assigned.setdefault(name.id, []).append((stmt.lineno, stmt.col_offset))
                continue
            if isinstance(stmt, ast.For | ast.While):
                jumps = self._scan(stmt.body) & {RETURN}
            elif isinstance(stmt, ast.If | ast.With):
                jumps = self._scan(stmt.body) | self._scan(getattr(stmt, "orelse", []))
            else:
                jumps = {jump} if (jump := jump_of(stmt)) else set()
            if jumps:
                self.escapes[stmt] = jumps
                leaving |= jumps
        return leaving

    def changes(self, name: str, after: ast.stmt, last: ast.stmt) -> bool:
        """Whether the name is assigned, or has its address taken, between one statement and the end of another."""
        start, end = (after.lineno, after.col_offset + 1), (last.end_lineno or 0, last.end_col_offset or 0)
        for positions in (self._assigned.get(name, []), self._addressed.get(name, [])):
            if (at := bisect_left(positions, start)) < len(positions) and positions[at] < end:
                return True
        return False

    @cached_property
    def _addressed(self) -> dict[str, list[tuple[int, int]]]:
        """Only calls that stand as statements can write through an address of a local scalar."""
        found: dict[str, list[tuple[int, int]]] = {}
        stack = self._function.body[::-1]
        while stack:
            stmt = stack.pop()
            stack += [*getattr(stmt, "body", []), *getattr(stmt, "orelse", [])][::-1]
            if isinstance(stmt, ast.Expr) and _callee(stmt.value) not in ("reads", "writes", "remap"):
                for node in ast.walk(stmt):
                    if isinstance(name := _addressed_in(node), ast.Name):
                        found.setdefault(name.id, []).append((stmt.lineno, stmt.col_offset))
        return found

    @cached_property
    def sizes(self) -> set[str]:
        """Names that appear in a shape or in a loop's extent."""
        found: set[str] = set()
        stack: list[tuple[ast.AST, bool]] = [(self._function, False)]
        while stack:
            node, is_sizing = stack.pop()
            if is_sizing and isinstance(node, ast.Name):
                found.add(node.id)
            elif is_sizing and isinstance(node, ast.Constant) and isinstance(node.value, str):
                found.update(re.findall(r"\w+", node.value))
            is_sizing = is_sizing or _callee(node) in _SIZED or "alloc" in _callee(node)
            stack += ((child, is_sizing) for child in ast.iter_child_nodes(node))
        return found


def _addressed_in(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.Attribute) and node.attr in ("data", "source", "buffer"):
        return node.value
    if isinstance(node, ast.Call) and _callee(node) in ("wait_until", "address_of"):
        return node.args[0] if node.args else next((each.value for each in node.keywords if each.arg == "dst"), None)
    return None
