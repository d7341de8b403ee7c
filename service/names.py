"""Carries a trace from one function to another that differs only in its names."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from loomtune.compiler import script
from loomtune.compiler.ir.key import block_names
from loomtune.compiler.ir.stmt import Function


def translate(schedules: Sequence[str], source_text: str, target_text: str) -> list[str]:
    source, target = (script.select_function(script.parse(text), None) for text in (source_text, target_text))
    return [_translate(schedule, source, target) for schedule in schedules]


def _matched(source: Function, target: Function) -> dict[str, str]:
    return dict(zip(block_names(source), block_names(target), strict=True))


def _translate(schedule: str, source: Function, target: Function) -> str:
    """A stored trace has one instruction on each line, and only lookups and `work_on` hold names."""
    from loomtune.compiler.schedule import apply_trace

    lines, done = schedule.split("\n"), list[str]()
    for line in lines:
        tree = ast.parse(line)
        texts = _names_in(tree)
        if "block" in texts:
            # A primitive names the blocks that it makes after blocks and buffers, so both are brought to this point.
            before, after = "\n".join(lines[: len(done)]), "\n".join(done)
            pair = (apply_trace(source, before).function, apply_trace(target, after).function) if done else None
            name = str(texts["block"].value)
            texts["block"].value = _matched(*pair or (source, target)).get(name, name)
        if "function" in texts:
            texts["function"].value = target.name
        done.append(ast.unparse(tree) if texts else line)
    return "\n".join(done)


def _names_in(tree: ast.AST) -> dict[str, ast.Constant]:
    roles = {"get_block": ("block", "function"), "get_sblock": ("block", "function"), "work_on": ("function",)}
    keywords = {"name": "block", "func_name": "function"}
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.func.attr in roles:
            given = dict(zip(roles[call.func.attr], call.args, strict=False))
            given |= {keywords[each.arg]: each.value for each in call.keywords if each.arg in keywords}
            return {role: node for role, node in given.items() if isinstance(node, ast.Constant) and node.value}
    return {}
