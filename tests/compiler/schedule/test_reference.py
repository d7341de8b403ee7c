"""The examples of docs/primitives.md."""

import re

import pytest

from loomtune.compiler.schedule import apply_trace
from loomtune.compiler.schedule.trace import PRIMITIVES
from support.outline import EXAMPLE, PAGE, change, functions_of
from support.schedules import inputs_of, require_same_meaning

TEXT = PAGE.read_text()
FUNCTIONS = functions_of(TEXT)
EXAMPLES = {re.findall(r"sch\.(\w+)", found[0])[-1]: found for found in EXAMPLE.findall(TEXT)}


@pytest.mark.parametrize("primitive", EXAMPLES)
def test_an_example_shows_what_happens_and_keeps_the_meaning(primitive):
    trace, name, nests = EXAMPLES[primitive]
    function = FUNCTIONS[name]
    assert change(function, trace) == nests, "run tests/support/outline.py to bring the page up to date"
    tally = require_same_meaning(function, apply_trace(function, trace), inputs_of(function))
    assert tally["accepted", "lowering for cpu"] and tally["accepted", "lowering for cuda"]


def test_every_primitive_is_on_the_page():
    assert [name for name in PRIMITIVES if not re.search(f"`{name}[(`]", TEXT)] == []


def test_the_python_example(monkeypatch):
    monkeypatch.chdir(PAGE.parents[1])
    exec(re.search(r"```python\n(import .*?)```", TEXT, re.DOTALL)[1], names := {})
    assert 'thread="threadIdx.x"' in names["script"]
