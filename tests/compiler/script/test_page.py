"""The examples and tables of docs/language.md."""

import re
from pathlib import Path

import numpy as np

from loomtune.compiler.ir.construct import limits
from support.scripts import only, read, refusal, run

TEXT = (Path(__file__).parents[3] / "docs/language.md").read_text()
NORM, OUT_OF_BOUNDS, BUILDER = re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)


def test_the_first_example():
    x = np.arange(128.0).reshape(2, 64)
    expected = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(run(only(NORM), [2], x=x, y=x)["y"], expected, rtol=1e-5)


def test_the_refusal_shown():
    assert f"```text\n{refusal(OUT_OF_BOUNDS)}\n```" in TEXT


def test_the_python_example():
    exec(BUILDER, names := {})
    assert run(names["function"], A=range(8))["A"] == list(range(0, 16, 2))


def test_every_listed_math_function_is_read():
    names = re.search(r"Math, after `T.` \| `(.*?)`", TEXT)[1].split()
    for name in names:
        operands = ["A[0]"] * (2 if names.index(name) >= names.index("pow") else 1)
        assert read("A: float32[1]", f"A[0] = T.{name}({', '.join(operands)})").body.value.has_load


def test_the_listed_limits_are_the_real_ones():
    table = TEXT[TEXT.index("## Limits") : TEXT.index("## From Python")]
    small = {name: value for name, value in vars(limits).items() if name.isupper() and value <= 10**6}
    assert [name for name, value in small.items() if not re.search(rf"\b{value:,}\b", table)] == []
    assert f"{limits.SOURCE_BYTES >> 20} MiB" in table and f"2^{limits.BUFFER_BYTES.bit_length() - 1} bytes" in table
