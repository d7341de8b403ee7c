"""Short ways to write, refuse and run TVMScript in tests."""

import re
import textwrap

import numpy as np
import pytest

from loomtune.compiler.emulator import emulate
from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import Call
from loomtune.compiler.ir.key import workload_key
from loomtune.compiler.ir.traverse import expressions, nodes
from loomtune.compiler.lower import lower
from loomtune.compiler.script import parse, print_function, select_function
from loomtune.compiler.target import CUDA


def source(params, body, above=""):
    """In `params`, `A: float32[4, n]` is short for a buffer. With nothing above, the body starts on line 3."""
    params = re.sub(r"\b(\w+)\[(.*?)\]", r'T.Buffer([\2], "\1")', params)
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return f"{textwrap.dedent(above)}@T.prim_func\ndef main({params}):\n{body}\n"


def only(text):
    return select_function(parse(text), None)


def key(text):
    return workload_key(only(text))


def read(params, body, above=""):
    """Every function that a test reads must also survive printing."""
    function = only(source(params, body, above))
    assert key(print_function(function)) == workload_key(function), print_function(function)
    return function


def refusal(text):
    with pytest.raises(RefusalError) as caught:
        parse(text)
    return caught.value


def calls(function, op):
    return [node for node in nodes(*expressions(function.body)) if isinstance(node, Call) and node.op == op]


def run(function, sizes=(), **inputs):
    """All parameters as lists, after one emulated call. Those not given start as zeros."""
    arrays = {
        param.name: np.array(inputs[param.name], param.dtype)
        if param.name in inputs
        else np.zeros([extent.low for extent in param.shape], param.dtype)
        for param in function.params
    }
    emulate(lower(function, CUDA), list(arrays.values()), sizes)
    return {name: array.tolist() for name, array in arrays.items()}
