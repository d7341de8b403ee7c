from installation import row_sum

from loomtune.compiler import script
from loomtune.compiler.ir.key import workload_key
from loomtune.compiler.schedule import apply_trace
from loomtune.service.names import translate

TRACE = """\
block = sch.get_block("B", func_name="main")
i, k = sch.get_loops(block)
outer, inner = sch.split(k, [None, 8])
sch.rfactor(inner, 0)
sch.cache_read(sch.get_block("B_rf"), 0, "global")
sch.parallel(sch.get_loops(sch.get_block("A_global"))[0])
"""


def test_blocks_made_by_primitives_are_translated_too():
    texts = row_sum(), row_sum(name="other", block="it's A_global", source="X")
    source, target = (script.select_function(script.parse(text), None) for text in texts)
    scheduled = apply_trace(source, TRACE)
    [translated] = translate([scheduled.trace.as_python()], *texts)
    assert workload_key(apply_trace(target, translated).function) == workload_key(scheduled.function)


def test_a_trace_that_no_longer_replays_is_left_as_it_is():
    retired = 'b0 = sch.get_sblock("B")\nsch.retired(b0)\n'
    assert translate([retired, ""], row_sum(), row_sum(block="C")) == [retired, ""]
