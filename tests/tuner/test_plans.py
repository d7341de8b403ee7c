import itertools
import math

from loomtune.compiler.ir import Var
from loomtune.compiler.ir.build import call
from loomtune.tuner.plans import size_of_expr
from loomtune.tuner.runtime.plan import evaluate


def test_extents_may_divide_towards_zero():
    symbols = n, m = Var("n"), Var("m")
    quotient, remainder = (size_of_expr(call(op, n - 5, m - 3), symbols) for op in ("div", "truncmod"))
    for sizes in itertools.product(range(11), (0, 1, 2, 4, 5, 6)):
        left, right = sizes[0] - 5, sizes[1] - 3
        assert (evaluate(quotient, sizes), evaluate(remainder, sizes)) == (int(left / right), math.fmod(left, right))
