"""Writes TVMScript from index notation, so that a workload takes a line or two."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

_STAGE = re.compile(r"(\w+)\[(.*?)\](?::(\w+))? (=|\+=|max=|min=|scan=) (.*)")
_UPDATES = {"+=": "{} + {}", "max=": "T.max({}, {})", "min=": "T.min({}, {})"}
_STARTS = {"+=": 'T.Cast("{}", 0)', "max=": 'T.min_value("{}")', "min=": 'T.max_value("{}")'}


def write_module(inputs: str, stages: str, extents: Mapping[str, int | str], dtype: str = "float32") -> str:
    """Inputs are like `x[i, k] scale[k]`. A stage is like `top[i] max= x[i, k]` or `y[i]:int32 = 1`; `;` parts them.

    Axes that appear only on the right are reduced, and what no later stage reads is an output. Inputs have type
    `dtype`, as does a stage marked `:same`. An extent that is a name is a symbolic size. `scan=` keeps a running
    sum along the last axis.
    """

    def shape(axes: Sequence[str]) -> str:
        return f"({''.join(f'{extents[axis]}, ' for axis in axes)})"

    declared = [(name, f'{shape(axes.split(", "))}, "{dtype}"') for name, axes in re.findall(r"(\w+)\[(.*?)\]", inputs)]
    temporaries, nests = [], []
    parsed = [match.groups() for stage in stages.split(";") if (match := _STAGE.fullmatch(stage.strip()))]
    for name, subscripts, own_type, operator, value in parsed:
        spatial = re.findall(r"\w+", subscripts)
        reduced = [word for word in extents if word not in spatial and re.search(rf"\b{word}\b(?!\[)", value)]
        axes, kind, target = (
            spatial + reduced,
            dtype if own_type == "same" else own_type or "float32",
            f"{name}[{subscripts or '()'}]",
        )
        buffer = f'{shape(spatial)}, "{kind}"'
        if any(re.search(rf"\b{name}\[", later[-1]) for later in parsed):
            temporaries.append(f"    {name} = T.alloc_buffer({buffer})")
        else:
            declared.append((name, buffer))
        if operator == "scan=":
            *rows, last = (f"for {axis} in range({extents[axis]}):" for axis in axes)
            steps = ["total = T.float32(0)", last, f"    total += {value}", f'    {target} = T.Cast("{kind}", total)']
            nests += [f"{'    ' * min(depth, len(axes))}{line}" for depth, line in enumerate([*rows, *steps], 1)]
            continue
        lines = [f"{'    ' * depth}for {axis}_ in range({extents[axis]}):" for depth, axis in enumerate(axes, 1)]
        body = [
            f"{axis} = T.axis.{'reduce' if axis in reduced else 'spatial'}({extents[axis]}, {axis}_)" for axis in axes
        ]
        if operator != "=":
            body += ["with T.init():", f"    {target} = {_STARTS[operator].format(kind)}"]
            value = _UPDATES[operator].format(target, f"({value})")
        indent = "    " * (len(axes) + 1)
        nests += [*lines, f'{indent}with T.block("{name}"):', *(f"{indent}    {line}" for line in body)]
        nests.append(f"{indent}    {target} = {value}")
    head = ["@T.prim_func", f"def main({', '.join(f'{name}_handle: T.handle' for name, _ in declared)}):"]
    head += [f"    {size} = T.int64()" for size in dict.fromkeys(extents.values()) if isinstance(size, str)]
    head += [f"    {name} = T.match_buffer({name}_handle, {buffer})" for name, buffer in declared]
    return "\n".join([*head, *temporaries, *nests, ""])
