"""A function's loop nests in brief, as docs/primitives.md shows them: axes are replaced by their values.

`python tests/support/outline.py` brings the page's nests up to date.
"""

import re
from pathlib import Path

from loomtune.compiler.ir import TRUE, Block, For, If
from loomtune.compiler.ir.stmt import SERIAL, statements
from loomtune.compiler.ir.traverse import Rewriter, walk
from loomtune.compiler.schedule import apply_trace
from loomtune.compiler.script import parse
from loomtune.compiler.script.print_expr import ExprPrinter, Names

PAGE = Path(__file__).parents[2] / "docs/primitives.md"
# The trace, its function and its nests.
EXAMPLE = re.compile(r'```python\n(sch.work_on\("(\w+)"\)\n[^`]*)```\n```text\n([^`]*)```')


class _Spelling(dict):
    def __missing__(self, owner):
        return owner.name


def _text(expr):
    spelled = ExprPrinter(Names(_Spelling())).text(expr).replace("T.", "")
    spelled = re.sub(r"float\d+\((.*?)(\.0)?\)", r"\1", spelled).replace("-3.4028234663852886e+38", "lowest")
    return re.sub(r"(\.\d{4})\d+", r"\1", spelled)


def _loop(loop):
    marks = [loop.thread or loop.kind] * (loop.kind != SERIAL) + [f"{k}={v}" for k, v in loop.annotations.items()]
    return f"{loop.var.name} in {_text(loop.extent)}" + f" ({', '.join(marks)})" * bool(marks)


def _simple(stmt):
    if isinstance(stmt, If):
        return f"if {_text(stmt.condition)}: {_simple(stmt.then)}"
    lines = []
    for each in statements(stmt):
        target, value = _text(each.target if hasattr(each, "target") else each.var), _text(each.value)
        rest = value.removeprefix(f"{target} + ")
        lines.append(
            f"{target} = {value}" if rest == value or " + " in re.sub(r"\[.*?\]", "", rest) else f"{target} += {rest}"
        )
    return "; ".join(lines)


def _lines(body):
    for stmt in statements(body):
        if isinstance(stmt, For):
            loops = [stmt]
            while isinstance(loops[-1].body, For):
                loops.append(loops[-1].body)
            head, inner = f"for {', '.join(map(_loop, loops))}:", list(_lines(loops[-1].body))
        elif not isinstance(stmt, Block):
            yield _simple(stmt)
            continue
        elif any(isinstance(each, Block) for each in walk(stmt.body)):
            axes = ", ".join(f"{axis.var.name} = {_text(axis.value)}" for axis in stmt.axes)
            head, inner = f"block {stmt.name}({axes}):", list(_lines(stmt.body))
        else:
            change = Rewriter({axis.var: axis.value for axis in stmt.axes}).stmt
            parts = [f"if {_text(stmt.guard)}:"] * (stmt.guard is not TRUE)
            parts += [f"(first {_simple(change(stmt.init))})"] if stmt.init else []
            yield " ".join([*parts, _simple(change(stmt.body))])
            continue
        is_short = len(inner) == 1 and len(head) + len(inner[0]) < 100
        yield from [f"{head} {inner[0]}"] if is_short else [head, *(f"    {line}" for line in inner)]


def outline(function):
    scoped = [f"{each.name}: {each.scope}" for each in function.temporaries if each.scope != "global"]
    return "\n".join([f"# {', '.join(scoped)}"] * bool(scoped) + list(_lines(function.body)))


def change(function, trace):
    """The nests before and after the trace's last line."""
    before, after = (apply_trace(function, text).function for text in (trace.rstrip().rpartition("\n")[0], trace))
    return f"{outline(before)}\n->\n{outline(after)}\n"


def functions_of(page):
    return parse(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1]).functions


def refreshed(page):
    functions = functions_of(page)
    return EXAMPLE.sub(lambda m: f"```python\n{m[1]}```\n```text\n{change(functions[m[2]], m[1])}```", page)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text()))
