import numpy as np
import pytest

from loomtune.compiler.errors import RefusalError
from loomtune.compiler.script import parse, select_function
from loomtune.tuner.timeline import chrome_trace, records, trace_buffer
from support.handwritten import CASES


def trace(blocks, groups, *marks):
    words = [mark and mark[0] << 32 | mark[1] << 12 | mark[2] << 2 | mark[3] for mark in marks]
    return np.array([groups << 32 | blocks, *words], "uint64")


def test_slices_and_names():
    words = trace(2, 2, (1000, 0, 1, 0), (1200, 3, 5, 0), 0, (3500, 0, 1, 1), (1300, 3, 5, 1))
    entries = chrome_trace(words, ["load", "store"])["traceEvents"]
    slices = [(each["ph"], each["name"], each["ts"]) for each in entries if each["ph"] != "M"]
    assert slices == [("B", "store", 0), ("B", "event 5", 0.2), ("E", "event 5", 0.3), ("E", "store", 2.5)]
    names = [each["args"]["name"] for each in entries if each["ph"] == "M"]
    assert names == ["block 0", "block 1", "group 0: store", "group 1: event 5"]


def test_clock_wraps():
    words = trace(2, 1, (5, 0, 0, 0), (2**32 - 10, 1, 0, 0), (2**32 - 1, 0, 0, 1), (20, 1, 0, 1))
    assert [record.nanoseconds for record in records(words)] == [15, 0, 2**32 + 9, 30]


def test_finalized_streams_are_over():
    words = trace(2, 1, (1, 0, 0, 3), (2, 0, 7, 0), (3, 1, 0, 3), (4, 99, 0, 0))
    assert [record.kind for record in records(words)] == [3, 3]


@pytest.mark.parametrize("words", [np.zeros(4, "uint64"), np.ones(4, "float32"), trace(1, 1, (1, 9, 0, 0))])
def test_what_is_no_trace(words):
    with pytest.raises(RefusalError):
        chrome_trace(words)


def test_finds_the_buffer():
    timed, plain = (select_function(parse(CASES[name].text), None) for name in ("timers", "grid-barrier"))
    assert trace_buffer(timed).name == "trace"
    assert trace_buffer(plain) is None
